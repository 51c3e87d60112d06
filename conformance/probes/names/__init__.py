"""Tell which of the private names in table.toml the vLLM in this process has.

Use `has`, and never `hasattr`: that would take a name that a build has lost for one that its
release never had. A build that has lost a name is refused before any engine starts. One that is
watched loses only the probes that need that name.
"""

import json
import os
from collections.abc import Callable
from functools import cache
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path
from types import CodeType

from conformance.errors import EngineError
from conformance.probes.names import lock_files
from conformance.probes.names.loaded import Loaded
from conformance.probes.names.outlines import Sources
from conformance.probes.names.survey import Rename, Subject, Survey, refusal, survey
from conformance.probes.names.table import OWNERS

# Passed in the environment, since a spawned process (as on a GPU) inherits nothing else.
RENAMES_VARIABLE, VERSION_VARIABLE = "VLLM_CONFORMANCE_RENAMES", "VLLM_CONFORMANCE_TREE_VERSION"
_NAMES = frozenset(f"{key}.{name}" for key, owner in OWNERS.items() for name in owner.uses)


class _Build:
    def __init__(self) -> None:
        spec, installed = find_spec("vllm"), PathFinder.find_spec("vllm")
        assert spec and spec.origin
        files = base = Sources(Path(spec.origin).parent)
        if installed and installed.origin and installed.origin != spec.origin:
            base = Sources(Path(installed.origin).parent)
        release, own = base.version, os.environ.get(VERSION_VARIABLE)
        if lock_files.names_no_release(release):
            release = _nearest_release(files)
        self.subject = Subject(files, base, *lock_files.around(release, own or release), given())
        self.survey = survey(self.subject)
        self.loaded: Loaded | None = None
        self.refuses_late = False


def _nearest_release(files: Sources) -> str:
    found = survey(Subject(files, files, None, None, ())).present

    def distance(version: str) -> int:
        entries = lock_files.load(version).entries
        return len(found ^ {f"{key}.{name}" for key in entries for name in entries[key].has})

    return min(reversed(lock_files.versions()), key=distance)


_build = cache(_Build)


def given() -> list[Rename]:
    return [Rename(*each) for each in json.loads(os.environ.get(RENAMES_VARIABLE) or "[]")]


def subject() -> Subject:
    return _build().subject


def current() -> Survey:
    return _build().survey


def before_a_patch(text_of: Callable[[CodeType], str | None]) -> None:
    build = _build()
    places = list(build.survey.places.values())
    build.loaded = build.loaded or Loaded(build.subject.files, places, text_of)


def after_a_patch() -> None:
    build = _build()
    build.survey = survey(build.subject, build.loaded)


def refuse_when_asked() -> None:
    """From now on, `has` raises for a name that the build has lost."""
    _build().refuses_late = True


def has(name: str) -> bool:
    """`name` is `OWNER.NAME`: a section of table.toml, and a name listed in it."""
    assert name in _NAMES, f"{name} is not in the table of names"
    build = _build()
    if build.refuses_late and (lost := [x for x in build.survey.lost if name in x.listed_as]):
        raise EngineError(refusal(build.subject, lost))
    return name in build.survey.present


def whichever(owner: str, *names: str) -> str:
    """The first of these that the build has, where releases differ."""
    return next((name for name in names if has(f"{owner}.{name}")), names[-1])


def is_exactly(thing: object, owner: str) -> bool:
    """Whether `thing` is an instance of that class itself, and not of a subclass."""
    place, kind = current().places.get(owner), type(thing)
    return str(place) == f"{kind.__module__}.{kind.__qualname__}"


def is_released_cache_class(name: str) -> bool:
    build = subject()
    near = list(filter(None, (build.lock, build.next_lock)))
    return not near or any(name in lock.cache_classes for lock in near)
