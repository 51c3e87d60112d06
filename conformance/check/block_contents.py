"""What each block holds: for each position, the tokens that lead up to it.

A block points into the tokens of the sequence that wrote it, so writing copies and hashes nothing.
Two sequences' tokens are compared when one reads what the other wrote, and then only once.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from conformance.observation.facts import Image, Inset
from conformance.observation.tokens import IMAGE_TOKEN


class Span(NamedTuple):
    """Each position from `start` up to `end` was computed from these tokens up to there."""

    start: int
    end: int
    tokens: list[int]  # a sequence's own, which only ever grow


class Content(NamedTuple):
    group: int
    spans: tuple[Span, ...]  # in order. A position in none holds nothing that anyone may read
    writes: tuple[str, ...] = ()  # what its last writer saved there in that step, if it says


NOTHING = Content(-1, ())
_PAST_ANY_TOKEN, _PAST_ANY_KEY = 1 << 32, 1 << 96


def keyed(tokens: Iterable[int], key: int, insets: Iterable[Inset] = ()) -> list[int]:
    """A key goes into the first token, so that sequences under two keys share no prefix.

    Each part of an image, and each row of embeddings, goes into the token that stands for it.
    """
    own = list(tokens)
    if own:
        own[0] += key * _PAST_ANY_TOKEN
    for inset in insets:
        size = inset.tokens if isinstance(inset, Image) else 1
        first = (inset.id * _PAST_ANY_TOKEN + size) * _PAST_ANY_TOKEN
        for part in range(min(inset.tokens, len(own) - inset.at)):
            own[inset.at + part] += (first + part) * _PAST_ANY_KEY
    return own


class Table:
    """One sequence's blocks in one cache group."""

    __slots__ = ("blocks", "column", "sound")

    def __init__(self) -> None:
        self.blocks: list[int] = []
        self.column = 0  # where its state is, if the group keeps one state
        self.sound = 0  # so many blocks are not read, or were found right and are unchanged since

    def block(self, column: int) -> int:
        """0 is the null block, which holds nothing."""
        return self.blocks[column] if 0 <= column < len(self.blocks) else 0


class Sequence:
    """One sequence, as the worker has it."""

    __slots__ = ("_agreed", "computed", "name", "tables", "tokens")

    def __init__(self, name: str, tokens: list[int], computed: int, groups: int) -> None:
        self.name, self.tokens, self.computed = name, tokens, computed
        self.tables = [Table() for _ in range(groups)]
        # By identity. The tokens are kept, or another list could come to have their identity.
        self._agreed: dict[int, tuple[int, list[int]]] = {}

    def begins_as(self, other: list[int], length: int) -> bool:
        if other is self.tokens:
            return True
        known, _ = self._agreed.get(id(other), (0, other))
        if known < length:
            if other[known:length] != self.tokens[known:length]:
                return False
            self._agreed[id(other)] = length, other
        return True

    def other_key_of(self, span: Span) -> str | None:
        """What differs, if the span was computed from the same tokens and is still not its own."""
        own, other = self.tokens[: span.end], span.tokens[: span.end]
        gaps = [(a, a - b) for a, b in zip(own, other, strict=False) if a != b]
        if not gaps or len(own) != len(other) or any(gap % _PAST_ANY_TOKEN for _, gap in gaps):
            return None
        token, gap = gaps[0]
        if gap % _PAST_ANY_KEY:
            return "salt or adapter"
        return "image" if token % _PAST_ANY_TOKEN == IMAGE_TOKEN else "embedding"


class Clash(NamedTuple):
    block: int
    names: tuple[str, str]


class Memory:
    def __init__(self) -> None:
        self.clashes: list[Clash] = []
        # Told of each block that changes, and of the block that its content came from, or 0.
        self.on_change: Callable[[int, int], None] | None = None
        self._contents: dict[int, Content] = {}
        self._writers: dict[int, str] = {}
        self._relied_on: dict[int, dict[Table, int]] = {}

    def content(self, block: int) -> Content:
        return self._contents.get(block, NOTHING)

    def contents(self) -> Iterable[Content]:
        return self._contents.values()

    def begin_step(self) -> None:
        self._writers, self.clashes = {}, []

    def put(self, block: int, content: Content, source: int = 0) -> None:
        self._contents[block] = content
        if block in self._relied_on:
            for table, column in self._relied_on.pop(block).items():
                table.sound = min(table.sound, column)
        if self.on_change:
            self.on_change(block, source)

    def write(self, writer: str, block: int, content: Content, source: int = 0) -> None:
        """As the model does. No two requests may write to one block in one step."""
        if (first := self._writers.setdefault(block, writer)) != writer:
            self.clashes.append(Clash(block, (first, writer)))
        self.put(block, content, source)

    def has(self, block: int, group: int, reader: Sequence, start: int, end: int) -> bool:
        """Whether it holds these positions of the reader, as far as its tokens are known."""
        owner, spans, _ = self._contents.get(block, NOTHING) if block else NOTHING
        if owner != group:
            return False
        own = reader.tokens
        if end > len(own):
            end = len(own)
        for first, last, tokens in spans:
            if start >= end or first > start:
                break
            if last > start:
                if tokens is not own and not reader.begins_as(tokens, min(last, end)):
                    return False
                start = last
        return start >= end

    def rely_on(self, table: Table) -> None:
        """Its next block was found right, and need not be read again until it changes."""
        self._relied_on.setdefault(table.blocks[table.sound], {}).setdefault(table, table.sound)
        table.sound += 1

    def forget(self, sequence: Sequence) -> None:
        for table in sequence.tables:
            for block in self._relied_on.keys() & table.blocks:
                self._relied_on[block].pop(table, None)
