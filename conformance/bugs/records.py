"""Read the bugs' folders. Only the standard library is used, so that an engine's process can too.

bug.toml has the prose fields of `Bug`, in Markdown, and one or more fixes:

    [[fix]]
    cures.FIXTURE = ">=0.34.0"  # each fixture that it cures, and the releases to test that on
    includes = ["FIXTURE"]      # optional: the fixes of these follow its own edits

    [[fix.edit]]                # the fields of `Edit`, with `otherwise` as [fix.edit.otherwise]
    function = "v1.core.sched.scheduler:Scheduler.schedule"
    old = "a piece of its text"
    new = "what replaces that"
"""

import json
import tomllib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from conformance.patching.edits import Edit

FOLDER = Path(__file__).parent
RECORD, IMPACT, PATCH = "bug.toml", "impact.json", "upstream.diff"


class Fix(NamedTuple):
    edits: tuple[Edit, ...]
    tested_on: tuple[str, ...]  # ranges of releases on which a test holds that it cures its fixture


class Bug(NamedTuple):
    name: str
    fixes: Mapping[str, Fix]  # for each of its fixtures
    measured: Mapping[str, Mapping[str, Any]]  # "impact" and "over_http", for some of its fixtures
    suffers: str  # what a user sees
    at_fault: str  # where in vLLM, and why
    reports: str = ""  # those that were found in vLLM's tracker
    first_met_by: str = ""
    ended: str = ""  # what changed in vLLM, if it no longer shows
    documented: str = ""  # where vLLM says that this is not supported; it is then not counted
    fix_changes_input: bool = False  # the client's, so other checks fail under the fix


class BadRecord(Exception):
    """A file in a bug's folder is wrong. The message says which, and why."""


_PROSE = ("suffers", "at_fault", "reports", "first_met_by", "ended", "documented")
_TYPE_NAMES = {str: "text", bool: "true or false", list: "a list", dict: "a table"}


@cache
def bugs() -> dict[str, Bug]:
    return read_bugs(FOLDER)


@cache
def fixes() -> dict[str, Fix]:
    """By fixture."""
    return {name: fix for bug in bugs().values() for name, fix in bug.fixes.items()}


def measured(fixture: str) -> Mapping[str, Any]:
    return next((bug.measured[fixture] for bug in bugs().values() if fixture in bug.measured), {})


def read_bugs(root: Path) -> dict[str, Bug]:
    found: dict[str, Bug] = {}
    own: dict[str, Fix] = {}
    includes: dict[str, list[str]] = {}
    for folder in sorted(root.iterdir()):
        if folder.is_dir() and folder.name != "__pycache__":
            found[folder.name] = _bug(folder, own, includes)
    for bug in found.values():
        with _reading(root / bug.name / RECORD):
            whole = {name: _with_included(name, own, includes) for name in bug.fixes}
        found[bug.name] = bug._replace(fixes=whole)
    return found


def _bug(folder: Path, own: dict[str, Fix], includes: dict[str, list[str]]) -> Bug:
    """Adds its fixtures to `own` and `includes`, as an included fix may be in a later folder."""
    fixes: dict[str, Fix] = {}
    with _reading(path := folder / RECORD):
        types = dict.fromkeys(_PROSE, str) | {"fix_changes_input": bool, "fix": list}
        record = _table(tomllib.loads(path.read_text("utf-8")), types, "suffers", "at_fault", "fix")
        for given in record.pop("fix"):
            table = _table(given, {"cures": dict, "includes": list, "edit": list}, "cures")
            if not table.get("edit") and not table.get("includes"):
                raise ValueError("a fix needs an edit, or includes")
            edits = tuple(map(_edit, table.get("edit", ())))
            for name, ranges in table["cures"].items():
                if name in own:
                    raise ValueError(f"{name!r} has a fix already")
                own[name] = fixes[name] = Fix(edits, _texts(ranges))
                includes[name] = list(_texts(table.get("includes", [])))
        if folder.name not in fixes:
            raise ValueError(f"no fix cures {folder.name!r}, the fixture that names the folder")
    with _reading(path := folder / IMPACT):
        results = json.loads(path.read_text("utf-8")) if path.exists() else {}
        for each in _table(results, dict.fromkeys(fixes, dict)).values():
            _table(each, {"impact": dict, "over_http": dict})
    return Bug(folder.name, fixes, results, **record)


def _with_included(name: str, own: dict[str, Fix], includes: dict[str, list[str]]) -> Fix:
    edits = own[name].edits
    for other in includes[name]:
        if other not in own or includes[other]:
            raise ValueError(f"includes: {other!r} must be a fixture whose fix includes no other")
        edits += own[other].edits
    return own[name]._replace(edits=edits)


def _edit(given: object) -> Edit:
    texts = ("function", "old", "new")
    table = _table(given, dict.fromkeys(texts, str) | {"otherwise": dict}, *texts)
    otherwise = _edit(table["otherwise"]) if "otherwise" in table else None
    return Edit(table["function"], table["old"], table["new"], otherwise)


def _texts(given: object) -> tuple[str, ...]:
    texts = tuple(given) if isinstance(given, list) else (given,)
    if not all(isinstance(each, str) for each in texts):
        raise ValueError(f"expected text, or a list of texts, got {given!r}")
    return tuple(map(str, texts))


def _table(given: object, types: Mapping[str, type], *required: str) -> dict[str, Any]:
    if not isinstance(given, dict):
        raise ValueError(f"expected a table, got {given!r}")
    for key, value in given.items():
        if key not in types:
            raise ValueError(f"unknown key {key!r}; choose from {', '.join(types)}")
        if not isinstance(value, types[key]):
            raise ValueError(f"{key} must be {_TYPE_NAMES[types[key]]}")
    for key in required:
        if key not in given:
            raise ValueError(f"the key {key!r} is missing")
    return given


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise BadRecord(f"{path}: cannot be read: {error.strerror}") from None
    except ValueError as error:
        raise BadRecord(f"{path}: {error}") from None
