"""vLLM's source, as far as the search follows it: its functions' lines, and what has changed."""

import re
from collections.abc import Collection, Mapping
from functools import cache
from inspect import CO_NEWLOCALS
from pathlib import Path
from typing import NamedTuple

from conformance.findings.results import Coverage
from conformance.patching.hunks import hunks, lines_of
from conformance.patching.sources import nested_code
from conformance.run.line_tracer import WATCHED, Line

# The condition that a changed line runs under is mostly among so many before it.
_LINES_BEFORE = 5


class Changes(NamedTuple):
    lines: Mapping[str, Collection[int]] = {}  # of functions: new, different or after a deletion
    words: frozenset[str] = frozenset()  # in and just before all that has changed


def changes(root: str, base: str) -> Changes:
    changed, words = dict[str, set[int]](), set[str]()
    for hunk in hunks(root, base):
        path = Path(root, hunk.file)
        near = *lines_of(path)[max(0, hunk.start - _LINES_BEFORE) : hunk.end], *hunk.was
        words.update(re.findall(r"\w+", " ".join(near)))
        if lines := set().union(*_functions(path).values()).intersection(hunk.lines):
            changed.setdefault(hunk.file, set()).update(lines)
    return Changes(changed, frozenset(words))


def coverage_of(
    root: str, run: Collection[Line], changed: Mapping[str, Collection[int]]
) -> dict[str, Coverage]:
    """For each function that is watched or has changed."""
    places = (Path(root).glob(f"{at}**/*.py" if at.endswith("/") else at) for at in WATCHED)
    watched = {str(path.relative_to(root)) for paths in places for path in paths}
    found = {}
    for file in sorted(watched | changed.keys()):
        for name, lines in _functions(Path(root, file)).items():
            new = tuple(sorted(lines.intersection(changed.get(file, ()))))
            if new or (file in watched and not name.endswith("__init__")):
                missed = tuple(sorted(line for line in lines if (file, line) not in run))
                found[f"{file}:{name}"] = Coverage(len(lines), missed, new)
    return found


@cache
def _functions(path: Path) -> dict[str, set[int]]:
    found: dict[str, set[int]] = {}
    try:
        module = compile(path.read_bytes(), path, "exec", dont_inherit=True)
    except (OSError, SyntaxError):
        return found
    for code in nested_code(module):
        lines = {line for _, _, line in code.co_lines() if line} - {code.co_firstlineno}
        if code.co_flags & CO_NEWLOCALS and lines:
            found.setdefault(code.co_qualname.partition(".<locals>")[0], set()).update(lines)
    return found
