"""Where in vLLM to look for a finding's cause, the likeliest place first.

1. For one that a change has introduced: each hunk without which the trace passes, and then the
   changed lines that it ran in hunks that could not be taken back.
2. The innermost frames of its stack.
3. The lines that last touched the state that it is about. That state is told by its names, and
   a core or a worker in another process is not followed, so these are hints.

For a known bug, it is the lines that its fix edits.
"""

import ast
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache, partial
from operator import itemgetter
from pathlib import Path

from conformance.bugs.records import fixes
from conformance.findings.results import Finding
from conformance.patching import hunks
from conformance.patching.edits import Edit
from conformance.patching.hunks import Hunk
from conformance.patching.renamed_code import place_of
from conformance.process.supervisor.supervised import SupervisedEngine
from conformance.run import line_order
from conformance.run.budget import Budget
from conformance.run.line_tracer import Line
from conformance.run.remote import RemoteRun
from conformance.run.replay import CANNOT_RUN, sightings_until, start_for
from conformance.triage.baseline import Baseline
from conformance.triage.evidence import edits_of

_MOST_PLACES, _MOST_FRAMES = 5, 3
_SECONDS_FOR_HUNKS = 40.0
# What vLLM calls the state that an invariant is about.
_BLOCKS, _CACHED = "block|ref_cnt|free|slot|indices", "hash|cached|block|computed"
_QUEUES = "waiting|running|status"
_STATE = {
    **dict.fromkeys(("slot-count", "single-free", "bounded-hold"), _BLOCKS),
    **dict.fromkeys(("state-provenance", "cache-reuse", "setting-neutrality"), _CACHED),
    **dict.fromkeys(("progress", "fair-scheduling"), _QUEUES),
    "finished-id-delivery": "finished",
    "output-isolation": f"state|{_CACHED}",
    "accounting": "stat|event|count|num_",
}
_OF_REQUESTS = "req|status|finish|output"
_FUNCTIONS = ast.FunctionDef, ast.AsyncFunctionDef
_MUTATES = re.compile(
    r"add|append|clear|discard|extend|insert|pop|prepend|push|put|remove|setdefault|update"
)


def locate(engine: SupervisedEngine, finding: Finding, baseline: Baseline | None = None) -> None:
    root = engine.build.root
    finding.where = of_fixture(root, finding.known_as)
    if finding.where:
        return
    ran = _lines_run(engine, finding)
    hints = [*_frames(root, finding.violation.detail), *_last_touches(root, finding, ran)]
    changed = []
    if baseline and finding.status == "introduced":
        order = {line: place for place, line in enumerate(dict.fromkeys([*hints, *ran]))}
        change = hunks.hunks(root, baseline.root, (file for file, _ in order))
        changed = _changed_lines(engine, finding, change, order)
    finding.where = _spelled([*changed, *hints])


@cache
def of_fixture(root: str, name: str | None) -> tuple[str, ...]:
    return _spelled(_edited_by(root, fixes()[name].edits)) if name in fixes() else ()


def _spelled(lines: Iterable[Line]) -> tuple[str, ...]:
    return tuple(f"vllm/{file}:{number}" for file, number in dict.fromkeys(lines))[:_MOST_PLACES]


def _edited_by(root: str, edits: Iterable[Edit]) -> Iterator[Line]:
    for edit in edits:
        module, _, name = edit.function.partition(":")
        stem = module.replace(".", "/")
        file = f"{stem}/__init__.py" if Path(root, stem).is_dir() else f"{stem}.py"
        span = hunks.functions_in(Path(root, file)).get(name, slice(0, 0))
        text = "".join(hunks.lines_of(Path(root, file))[span])
        if place := place_of(edit.old, text):
            yield file, span.start + 1 + text.count("\n", 0, place.start)
        elif edit.otherwise:
            yield from _edited_by(root, [edit.otherwise])


def _lines_run(engine: SupervisedEngine, finding: Finding) -> list[Line]:
    trace, root, signature = finding.trace, engine.build.root, finding.signature
    with suppress(*CANNOT_RUN):
        start_for(engine, trace)
        action = partial(line_order.latest_first, root=root, ops=trace.ops, signature=signature)
        return RemoteRun(engine, go_on=True).call(action) or []
    return []


def _frames(root: str, stack: str) -> list[Line]:
    frames = re.findall(rf'File "{re.escape(root)}/([^"]+)", line (\d+)', stack)
    return [(file, int(number)) for file, number in reversed(frames)][:_MOST_FRAMES]


def _last_touches(root: str, finding: Finding, ran: Sequence[Line]) -> list[Line]:
    """One for each function. A table or a function that the cause names comes first."""
    invariant, _, cause = finding.signature
    named = set(re.findall(r"\w*_\w+|(?<=\w\.)\w+|(?<=\bin )\w+$", cause))
    state = re.compile(_STATE.get(invariant, _OF_REQUESTS))
    touches_in = cache(lambda file: _touches(Path(root, file)))
    ranked: list[tuple[int, str, Line]] = []
    for file, number in ran:
        for function, attribute, is_written in touches_in(file).get(number, ()):
            is_state = is_written and bool(state.search(attribute))
            reasons = [attribute in named and is_written, function in named, attribute in named]
            if any(reasons := [*reasons, is_state]):
                ranked.append((reasons.index(True), f"{file}:{function}", (file, number)))
    by_function: dict[str, Line] = {}
    for _, function, line in sorted(ranked, key=itemgetter(0)):
        by_function.setdefault(function, line)
    return list(by_function.values())


def _touches(path: Path) -> dict[int, list[tuple[str, str, bool]]]:
    """By line: the function, each attribute that it uses, and whether it changes that."""
    found: dict[int, list[tuple[str, str, bool]]] = {}
    for function in ast.walk(hunks.parsed(path)):
        if not isinstance(function, _FUNCTIONS) or function.name.endswith("init__"):
            continue
        nodes = list(ast.walk(function))
        written = set(map(_written_by, nodes))
        for node in nodes:
            if isinstance(node, ast.Attribute):
                found.setdefault(node.lineno, []).append(
                    (function.name, node.attr, node in written)
                )
    return found


def _written_by(node: ast.AST) -> ast.AST | None:
    match node:
        case ast.Attribute(ctx=ast.Store() | ast.Del()):
            return node
        case ast.Subscript(ctx=ast.Store() | ast.Del()):
            return node.value
        case ast.Call(func=ast.Attribute(value=owner, attr=method)) if _MUTATES.match(method):
            return owner
    return None


def _changed_lines(
    engine: SupervisedEngine, finding: Finding, change: Sequence[Hunk], order: Mapping[Line, int]
) -> list[Line]:
    """Hunks that were not seen to run are tried too: they may run at start-up, or elsewhere."""

    def best_line(hunk: Hunk) -> Line:
        lines = ((hunk.file, number) for number in hunk.lines)
        return min(lines, key=lambda line: order.get(line, len(order)))

    at_fault, untried = list[Line](), list[Line]()
    budget = Budget(engine, _SECONDS_FOR_HUNKS)
    with engine.throwaway():
        for hunk in sorted(change, key=lambda each: order.get(best_line(each), len(order))):
            is_cured = None if budget.is_spent else _passes_without(engine, finding, hunk)
            if is_cured is not False:
                (at_fault if is_cured else untried).append(best_line(hunk))
    # With no hunk to blame, a change outside any function is as good a guess as any.
    return at_fault or [line for line in untried if line in order] or untried[:1]


def _passes_without(engine: SupervisedEngine, finding: Finding, hunk: Hunk) -> bool | None:
    """None if that cannot be told, as when the rest of the change does not run without it."""
    edit = hunks.taking_back(engine.build.root, hunk)
    if not edit or engine.fix((edit, *edits_of(finding.resembles))):
        return None
    with suppress(*CANNOT_RUN):
        seen = sightings_until(engine, finding.trace, finding.signature)
        if finding.signature in seen:
            return False
        return None if any(each.ends_the_run for each in seen) else True
    return None
