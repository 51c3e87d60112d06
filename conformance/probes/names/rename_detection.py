"""Detect which members of a vLLM class or module a build has renamed from its base release.

A rename is certain if the new name appears in exactly the statements that the old one did, or if
its function's body is the same. Anything less is a guess, which the user must confirm.
"""

import re
from collections import Counter
from difflib import SequenceMatcher
from typing import NamedTuple

from conformance.probes.names.outlines import Outline

_WORD = re.compile(r"\w+")
# The least similarity, of two names or two functions, that supports a guess.
_ALIKE = 0.6


class Renames(NamedTuple):
    certain: dict[str, str]  # by the old name
    likely: dict[str, str]
    split_from: dict[str, str]  # each new function that has one caller, and that caller


class _Uses(NamedTuple):
    """Where and how one name is used, with every changed name masked."""

    statements: Counter[str]
    function: list[str]
    place: tuple[str, int]  # the nearest unchanged member before it, and its distance


def compare(base: Outline, build: Outline, changed: set[str]) -> Renames:
    """`changed` has every name added or removed anywhere, since a statement may use several."""
    gone = _uses(base, build, changed)
    new = _uses(build, base, changed)
    pairs = [(old, name) for old in gone for name in new]
    proven = [(old, name) for old, name in pairs if _is_same(gone[old], new[name])]
    times = Counter(name for pair in proven for name in pair)
    certain = {old: name for old, name in proven if times[old] == times[name] == 1}
    taken = dict(certain)
    scores = {(old, name): _likeness(old, gone[old], name, new[name]) for old, name in pairs}
    for old, name in sorted(pairs, key=lambda pair: -scores[pair]):
        if scores[old, name] and old not in taken and name not in taken.values():
            taken[old] = name
    likely = {old: name for old, name in taken.items() if old not in certain}
    texts, split_from = build.texts() if new else {}, {}
    for name in (name for name in new if name in texts and name not in taken.values()):
        use = _use_of(name, build)
        callers = [each for each, text in texts.items() if each != name and use.search(text)]
        if len(callers) == 1 and callers[0]:
            split_from[name] = callers[0]
    return Renames(certain, likely, split_from)


def _use_of(name: str, outline: Outline) -> re.Pattern[str]:
    if not outline.place.cls:
        return re.compile(rf"(?<![.\w]){name}\b")
    return re.compile(rf"(?:\bself\.|\bcls\.|\bsuper\(\)\.|\bdef |^){name}\b")


def _uses(own: Outline, other: Outline, changed: set[str]) -> dict[str, _Uses]:
    """The uses of each member of `own` that `other` lacks."""

    def masked(line: str, use: re.Pattern[str]) -> str:
        marked = use.sub("@", line).strip()
        return _WORD.sub(lambda word: "?" if word[0] in changed else word[0], marked)

    uses, place = {}, ("", 0)
    texts: dict[str, str] = {}
    for name in own.members:
        if name in other.members:
            place = name, 0
        elif not name.startswith("__"):
            use, texts = _use_of(name, own), texts or own.texts()
            lines = (line for text in texts.values() if name in text for line in text.splitlines())
            statements = Counter(masked(line, use) for line in lines if use.search(line))
            function = [masked(line, use) for line in texts.get(name, "").splitlines()]
            place = place[0], place[1] + 1
            uses[name] = _Uses(statements, function, place)
    return uses


def _is_same(old: _Uses, new: _Uses) -> bool:
    # A single statement, or a function of one line, could match by chance.
    if old.statements.total() > 1 and old.statements == new.statements:
        return True
    return len(old.function) > 2 and old.function == new.function


def _likeness(old_name: str, old: _Uses, new_name: str, new: _Uses) -> float:
    """A score for this rename. 0 if there is no sign of it."""
    every = (old.statements | new.statements).total()
    shared = (old.statements & new.statements).total() / (every or 1)
    spelling = SequenceMatcher(None, old_name, new_name).ratio()
    code = SequenceMatcher(None, old.function, new.function).ratio() if old.function else 0.0
    is_in_its_place = old.place == new.place and bool(old.function) == bool(new.function)
    if not (shared or is_in_its_place or max(spelling, code) >= _ALIKE):
        return 0.0
    return 2 * (shared + code) + is_in_its_place + spelling
