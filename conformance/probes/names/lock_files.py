"""Read and write the lock files, which record the names of table.toml that each release has."""

import re
import textwrap
import tomllib
from functools import cache
from os.path import commonpath
from pathlib import Path
from typing import Any, NamedTuple

from conformance.probes.names.outlines import Members, Outline, Sources
from conformance.probes.names.table import OWNERS, Place

FOLDER = Path(__file__).with_name("locks")
_HEADER = "# Generated from vLLM {0} by `python -m conformance.releases.write_locks {0}`.\n"
_RELEASE = re.compile(r"([0-9]+)\.([0-9]+)\.([0-9]+)(.*)")


class Entry(NamedTuple):
    """What a release has and lacks of one class or module."""

    place: Place
    has: Members
    lacks: frozenset[str]
    # If a build's source files have this digest, the entry holds without parsing them.
    digest: str = ""
    other_modules: tuple[str, ...] = ()


class Lock(NamedTuple):
    version: str
    entries: dict[str, Entry]
    cache_classes: dict[str, str]  # each class and its base


def locate(sources: Sources, place: Place, base: Sources | None = None) -> Outline | None:
    """If a class has moved, look in the nearest module that newly defines one of that name."""
    if (outline := sources.outline(place)) or not place.cls:
        return outline
    outermost, home = place.cls.partition(".")[0], place.module.replace(".", "/")
    modules = sources.modules_defining(outermost)
    modules -= base.modules_defining(outermost) if base and modules else set()
    nearness = {each: len(commonpath([each.replace(".", "/"), home])) for each in modules}
    nearest = [each for each in modules if nearness[each] == max(nearness.values())]
    return sources.outline(place._replace(module=nearest[0])) if len(nearest) == 1 else None


def lock_of(sources: Sources, version: str) -> Lock:
    entries = {}
    for key, owner in OWNERS.items():
        entries[key] = Entry(owner.place, {}, frozenset(owner.uses))
        if outline := locate(sources, owner.place):
            has = {name: outline.members[name] for name in owner.uses if name in outline.members}
            place, lacks = outline.place, frozenset(owner.uses.keys() - has)
            others = tuple(sorted({each.module for each in outline.lineage} - {place.module}))
            entries[key] = Entry(place, has, lacks, sources.digest(place, others), others)
    return Lock(version, entries, sources.cache_classes())


def dumps(lock: Lock) -> str:
    kinds = [f"{name}({base})" if base else name for name, base in lock.cache_classes.items()]
    text = _HEADER.format(lock.version) + _row("cache_classes", kinds)
    for key, entry in lock.entries.items():
        has = [n if each is None else f"{n}({','.join(each)})" for n, each in entry.has.items()]
        text += f'\n["{key}"]\n' if "." in key else f"\n[{key}]\n"
        text += _row("in", [entry.place.module] if entry.place != OWNERS[key].place else [])
        text += _row("has", has) + _row("lacks", sorted(entry.lacks))
        text += _row("read", [entry.digest, *entry.other_modules] if entry.digest else [])
    return text


def _row(key: str, words: list[str]) -> str:
    lines = textwrap.wrap(" ".join(words), 88, break_long_words=False, break_on_hyphens=False)
    if len(lines) > 1:
        return "\n".join((f'{key} = """', *lines)) + '"""\n'
    return f'{key} = "{lines[0]}"\n' if lines else ""


@cache
def load(version: str) -> Lock:
    rows = tomllib.loads((FOLDER / f"{version}.toml").read_text("utf-8"))
    kinds = (word.rstrip(")").partition("(") for word in rows["cache_classes"].split())
    entries = {key: _entry(owner.place, rows.get(key, {})) for key, owner in OWNERS.items()}
    return Lock(version, entries, {name: base for name, _, base in kinds})


def _entry(place: Place, rows: dict[str, Any]) -> Entry:
    has: Members = {}
    for name, is_called, rest in (word.partition("(") for word in rows.get("has", "").split()):
        has[name] = tuple(filter(None, rest.rstrip(")").split(","))) if is_called else None
    digest, *others = rows.get("read", "").split() or [""]
    place = place._replace(module=rows.get("in", place.module))
    return Entry(place, has, frozenset(rows.get("lacks", "").split()), digest, tuple(others))


def versions() -> list[str]:
    return sorted((path.stem for path in FOLDER.glob("*.toml")), key=_order)


def _order(version: str) -> tuple[int, ...]:
    """Empty if it names no release. `packaging` may be missing where vLLM runs."""
    if not (parts := _RELEASE.fullmatch(version.partition("+")[0])):
        return ()
    numbers, rest = tuple(map(int, parts.groups()[:3])), parts[4]
    stage = 0 if not rest else 1 if rest.startswith(".post") else -1
    return (*numbers, stage) if numbers[:2] > (0, 1) else ()


def names_no_release(version: str) -> bool:
    return not _order(version)


def around(release: str, own: str) -> tuple[Lock | None, Lock | None]:
    """The base release's lock and, if the build lies between two releases, the other one's."""
    known = versions()
    if not (earlier := [each for each in known if _order(each) <= _order(release)]):
        return None, None
    at, base = len(earlier) - 1, _order(earlier[-1])
    there = at + (_order(own) > base) - (() < _order(own) < base)
    has_next = there != at and there in range(len(known))
    return load(known[at]), load(known[there]) if has_next else None
