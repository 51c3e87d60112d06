"""Outcomes for the reports to render, made up so that no engine is needed."""

from pathlib import Path

from conformance.check.violations import Signature, Violation
from conformance.findings.results import Finding, KnownEntry, Outcome, Result
from conformance.findings.timeline import Lane, Row
from conformance.trace.model import Trace
from conformance.trace.ops import Add, Step

MARKUP = (
    '<script>alert(1)</script><img src=x onerror="y">]]>&amp; {{7*7}} **b** [l](x) @team `` ` | '
    "\n```\n# h\n</pre></details>\r\x00\x1b[2J\u202e\ufffe\ud800日本"
)


def row(op, *lanes, pending=(), delivered=()):
    live = tuple(lane.label for lane in lanes if lane.phase != "ended")
    slots, blocks = (sum(lane.held[pool] for lane in lanes) for pool in (0, 1))
    pools = (("Mamba slots", slots, 512), ("cache blocks", blocks, 4096))
    sort = "add" if isinstance(op, Add) else "step"
    return Row(op, sort, False, live, pending, delivered, (), pools, lanes)


def leak(cause="kept", *, name="a", severity="error", detail="", **fields):
    add = Add(name, 5, 1)
    rows = (
        row(add, Lane(name, "waiting", 0, (0, 0))),
        row(Step(), Lane(name, "decoding", 5, (1, 2))),
        row(Step(), Lane(name, "ended", 1, (1, 0)), pending=(name,)),
        row(Step(), Lane(name, "ended", 0, (1, 0))),
    )
    signature = Signature("slot-count", "leaked", cause)
    violation = Violation(signature, f'"{name}" leaked', (name,), severity, detail)
    fields = {"timeline": rows, "path": Path("out/leak.toml"), **fields}
    return Finding(violation, Trace((add, Step(3)), model="jamba"), **fields)


def long_finding(transitions, requests):
    """An unshrunk trace. "r7" is preempted half-way, and is what the finding is about."""
    lanes, rows = {}, []
    for index in range(transitions):
        if index < 2 * requests and index % 2 == 0:
            op = Add(name := f"r{index // 2}", 1 + index, 9)
            lanes[name] = Lane(name, "waiting", 0, (0, 0))
        else:
            op = Step()
            lanes[name] = Lane(name, "decoding", 1, (1, 3))
        if index == transitions // 2:
            lanes["r7"] = Lane("r7", "preempted", 0, (1, 0))
        rows.append(row(op, *lanes.values()))
    stacks = "\n".join(f'  File "core.py", line {line} in step' for line in range(20_000))
    violation = Violation(Signature("progress", "stuck", "step"), "stuck", ("r7",), detail=stacks)
    return Finding(violation, Trace(tuple(each.op for each in rows)), timeline=tuple(rows))


def outcome_of(*findings, transitions=100, reached=(), skipped=(), notes=(), **fields):
    result = Result("0.7.3", "cpu", "jamba", list(findings), transitions, 60.0)
    result.reached, result.skipped, result.notes = dict(reached), dict(skipped), list(notes)
    return Outcome(result, 7, "2026-01-31T22:00:00Z", **fields)


def hostile_outcome(words=MARKUP):
    """`words` stand wherever a user or vLLM chooses the text."""

    def found(**fields):
        path = Path("out") / words.replace("/", "").replace("\ud800", "\udc80")
        texts = dict.fromkeys(("name", "detail", "confirmation", "since"), words)
        return leak(words, path=path, **texts, **fields)

    outcome = outcome_of(
        found(),
        found(known_as=words, timeline=()),
        reached={words: 0},
        skipped={"output-isolation": words},
        notes=[words],
        replay_flags=("--model", words),
        problem=words,
        quiet_entries=[KnownEntry(Signature("progress", words, words), words, (words,))],
        gone=[found()],
    )
    outcome.result.model = outcome.result.vllm = words
    return outcome
