"""Adapt an edit to a source tree that has renamed names or rewrapped lines.

A name counts as renamed if it is gone, and one new name has the same neighbouring tokens. That is
looser than the probes' `rename_detection`, since the edit's text must still match afterwards.
"""

import keyword
import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from functools import cache

# Attributes and function names get a leading dot, which tells them from variables.
_WORD = re.compile(r"(?:\.|\bdef )?\w+|\S")
_COMMENT = re.compile(r"#.*")
_LAST_COMMA = re.compile(r",(?=\s*[)\]}])")
_NEIGHBOURS = 2


@cache
def renamed(before: str, after: str, *, attributes: bool) -> Mapping[str, str]:
    """The renamed attributes, as {".old": ".new"}, or else the renamed variables."""
    old, new = _words(before), _words(after)
    changed = {word for word in {*old} ^ {*new} if word.lstrip(".").isidentifier()}
    changed -= set(keyword.kwlist)
    gone, fresh = (_places(words, changed) for words in (old, new))
    found = {}
    for name, places in gone.items():
        candidates = [
            other
            for other, theirs in fresh.items()
            if 2 * (places & theirs).total() > max(places.total(), theirs.total())
            and name.startswith(".") == other.startswith(".") == attributes
        ]
        if len(candidates) == 1:
            found[name] = candidates[0]
    return found


def _words(text: str) -> list[str]:
    plain = _LAST_COMMA.sub("", _COMMENT.sub("", text))
    return [word.replace("def ", ".") for word in _WORD.findall(plain)]


def _places(words: list[str], changed: set[str]) -> dict[str, Counter[tuple[str, ...]]]:
    places: defaultdict[str, Counter[tuple[str, ...]]] = defaultdict(Counter)
    for at, word in enumerate(words):
        if word in changed:
            around = words[max(0, at - _NEIGHBOURS) : at + _NEIGHBOURS + 1]
            places[word][tuple("?" if each in changed else each for each in around)] += 1
    return places


def with_names(piece: str, names: Mapping[str, str]) -> str:
    return _WORD.sub(lambda word: names.get(word[0], word[0]), piece)


def place_of(piece: str, text: str) -> slice | None:
    """The first exact match of `piece`, or else its only match that ignores line breaks."""
    if (at := text.find(piece)) >= 0:
        return slice(at, at + len(piece))
    words = _WORD.findall(_LAST_COMMA.sub("", piece))
    gap, last_comma = r"\s*(?:#.*\n\s*)*", r"(?:,\s*)?"
    parts = (
        "[\"']" if word in "\"'" else last_comma * (at > 0 and word in ")]}") + re.escape(word)
        for at, word in enumerate(words)
    )
    found = list(re.finditer(gap.join(parts), text))
    return slice(*found[0].span()) if len(found) == 1 else None
