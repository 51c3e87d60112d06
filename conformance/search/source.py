"""vLLM's source, as far as the search follows it: its functions' lines, and what has changed."""

from collections.abc import Collection, Iterable, Mapping
from difflib import SequenceMatcher
from filecmp import cmp
from functools import cache
from inspect import CO_NEWLOCALS
from pathlib import Path

from conformance.findings.results import Coverage
from conformance.patching.sources import nested_code
from conformance.run.novelty import WATCHED, Branch, Novelty


def changed_lines(root: str, base: str) -> dict[str, set[int]]:
    """The lines of V1's functions that are new or differ, or that follow a deletion."""
    changed: dict[str, set[int]] = {}
    for path in sorted(Path(root, "v1").rglob("*.py")):
        old = Path(base, file := str(path.relative_to(root)))
        if old.exists() and cmp(path, old, shallow=False):
            continue
        before = old.read_bytes().splitlines() if old.exists() else []
        edits = SequenceMatcher(None, before, path.read_bytes().splitlines()).get_opcodes()
        places = (range(at, max(end, at + 1)) for how, _, _, at, end in edits if how != "equal")
        lines = {place + 1 for each in places for place in each}
        if lines := lines & set().union(*_functions(path).values()):
            changed[file] = lines
    return changed


def coverage_of(
    root: str, reached: Iterable[Novelty], changed: Mapping[str, Collection[int]]
) -> dict[str, Coverage]:
    """For each function that is watched or has changed."""
    run = {(each.file, each.target) for each in reached if isinstance(each, Branch)}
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
