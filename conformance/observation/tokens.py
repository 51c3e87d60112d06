"""Tokens, and those that `sim` makes up."""

from collections.abc import Iterable, Sequence

Tokens = tuple[int, ...]

EMBEDDED_TOKEN, STOP_TOKEN, IMAGE_TOKEN = 0, 3, 4
_BEGINNING, _END_OF_TEXT = 1, 2
# The presets' two tokenizers agree from this token on.
SHARED_TOKENS = 128
# Both penalties, at the least that vLLM takes. Counts that are another request's then change the
# answer, and answers repeat themselves, so that n-gram drafts are accepted.
PENALTY = -2.0

# The constants of Python's hash of a tuple, which is xxHash's.
_PRIME_1, _PRIME_2 = 11400714785074694791, 14029467366897019727
_LENGTH_SALT = 2870177450012600261 ^ 3527539
_BITS = (1 << 64) - 1


class GrowingHash:
    """`hash(tuple(numbers))` of numbers that come one by one, each of which is read once."""

    __slots__ = ("_state", "length")

    def __init__(self, numbers: Iterable[int]) -> None:
        whole = tuple(numbers)
        self.length = len(whole)
        self._state = (hash(whole) - (self.length ^ _LENGTH_SALT)) & _BITS

    def add(self, number: int) -> None:
        mixed = (self._state + hash(number) * _PRIME_2) & _BITS
        self._state = (mixed << 31 | mixed >> 33) * _PRIME_1 & _BITS
        self.length += 1

    def value(self) -> int:
        unsigned = (self._state + (self.length ^ _LENGTH_SALT)) & _BITS
        return unsigned - (unsigned >> 63 << 64)


def grammatical(token: int, place: int) -> int:
    """The nearest that the one grammar allows at this place in an answer: even, then odd."""
    return token & ~1 | place & 1


def telling(answer: Iterable[int]) -> Tokens:
    """A prompt with these in it gets that answer on `sim`. No parser can read them there."""
    return _BEGINNING, _BEGINNING, *(token | SHARED_TOKENS for token in answer), _END_OF_TEXT


def told_in(prompt: Sequence[int]) -> list[int]:
    """The answer that a prompt is to get, with its end of text."""
    if _END_OF_TEXT not in prompt:
        return []
    before = prompt[: prompt.index(_END_OF_TEXT)]
    for start in range(len(before) - 1):
        if before[start] == before[start + 1] == _BEGINNING:
            return [*(token % SHARED_TOKENS for token in before[start + 2 :]), _END_OF_TEXT]
    return []


class MadeUpTokens(GrowingHash):
    """What `sim` samples after some tokens. Stored traces rely on this never changing."""

    __slots__ = ()

    def __init__(self, seed: int, before: Iterable[int]) -> None:
        super().__init__((seed, *before))

    def following(self) -> int:
        return 8 + self.value() % 248
