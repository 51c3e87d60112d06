"""A comparison of two builds, as text and as JSON."""

import json
import math
from typing import Any

from conformance.findings.results import COMPARED, Difference, Outcome
from conformance.printable import one_line
from conformance.report import text, wording
from conformance.report.excerpts import shorten
from conformance.report.json_result import FORMAT
from conformance.trace.write import dumps

_WIDTH, _MOST_LINES = 300, 40


def compared(outcome: Outcome) -> int:
    return outcome.result.reached.get(COMPARED, 0)


def verdict(outcome: Outcome) -> str:
    if outcome.result.differences:
        return "differs"
    return "alike" if compared(outcome) and outcome.problem is None else "incomplete"


def as_json(outcome: Outcome) -> str:
    result = outcome.result
    differences = [
        {
            "what": each.what,
            "here": _for_json(each.here),
            "baseline": _for_json(each.baseline),
            "trace": str(each.path),
            "ops": len(each.trace.ops),
            "count": each.count,
        }
        for each in result.differences
    ]
    document = {
        "format": FORMAT,
        "verdict": verdict(outcome),
        **{key: getattr(result, key) for key in ("vllm", "baseline", "backend", "model")},
        "seed": outcome.seed,
        "transitions": compared(outcome),
        "seconds": round(result.seconds, 1),
        "differences": differences,
        "changed_and_run": result.changed_and_run,
        "changed_and_never_run": result.changed_and_never_run,
        "varies": result.varies,
        "combinations": wording.combinations(result),
        "reached": dict(sorted(result.reached.items())),
        "notes": result.notes,
        "problem": outcome.problem,
    }
    return json.dumps(document, indent=1)


def _for_json(value: Any) -> object:
    if isinstance(value, dict):
        return {name: _for_json(item) for name, item in value.items()}
    if isinstance(value, tuple | list):
        return list(map(_for_json, value))
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    return value.hex() if isinstance(value, bytes) else value


def describe(outcome: Outcome) -> str:
    result = outcome.result
    parts = [_describe_one(each) for each in result.differences]
    lists = {
        "Changed lines that ran": wording.line_lists(result.changed_and_run),
        wording.NEVER_RUN: wording.line_lists(result.changed_and_never_run),
        "Compared loosely, since they vary between two runs of one build": result.varies,
    }
    parts += [
        "\n  ".join(map(one_line, [f"{title}:", *lines])) for title, lines in lists.items() if lines
    ]
    transitions = wording.counted(compared(outcome), "transition")
    closing = {
        "differs": f"Differs: {wording.counted(len(result.differences), 'kind')} of difference",
        "alike": f"Alike: no difference in {transitions}",
        "incomplete": f"Incomplete: {outcome.problem or 'nothing could be compared'}",
    }[verdict(outcome)]
    run = f"{text.engine_line(result)}, seed {outcome.seed}: {transitions} compared"
    return "\n\n".join([*parts, "\n".join(map(one_line, [*wording.remarks(result), run, closing]))])


def _describe_one(difference: Difference) -> str:
    trace = dumps(difference.trace).splitlines()[1:]
    lines = [
        f"{difference.what} differs, in {wording.counted(difference.count, 'example')}",
        f"  here:     {shorten(json.dumps(_for_json(difference.here)), _WIDTH)}",
        f"  baseline: {shorten(json.dumps(_for_json(difference.baseline)), _WIDTH)}",
        *(f"    {line}" for line in trace[:_MOST_LINES] if line),
        f"  Trace: {difference.path}",
    ]
    return "\n".join(map(one_line, lines))
