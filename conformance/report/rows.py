"""Label each row of a timeline, and group the rows of a burst of adds into one line."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

from conformance.findings.timeline import Row
from conformance.observation.calls import KEEP
from conformance.observation.facts import CUMULATIVE, decoded
from conformance.report.wording import counted
from conformance.trace.ops import (
    OP_NAMES,
    Abort,
    Add,
    Append,
    CallMethod,
    Compile,
    DeliverMessages,
    FailCopy,
    LoadAdapter,
    Pause,
    RemoveAdapter,
    ResetPrefixCache,
    Resume,
    Step,
    StepPrefill,
    Transfer,
    Wait,
)


def bursts(rows: Sequence[Row]) -> list[range]:
    """The rows' indices, line by line. Adds that differ only in their ID's number share a line."""

    def likeness(index: int) -> object:
        op = rows[index].op
        if isinstance(op, Add) and op.id[-1:].isdigit():
            return replace(op, id=op.id.rstrip("0123456789"))
        return index

    groups = (list(alike) for _, alike in groupby(range(len(rows)), likeness))
    return [range(group[0], group[-1] + 1) for group in groups]


def burst_label(rows: Sequence[Row], burst: range) -> str:
    return _operation(rows[burst[0]]) + (f" and {len(burst) - 1} more" if burst[1:] else "")


def _operation(row: Row) -> str:
    match op := row.op:
        case Add():
            traits = [
                counted(op.prompt, "token"),
                f"max {op.max_tokens}",
                f"n {op.n}" * (op.n > 1),
                f"priority {op.priority}" * bool(op.priority),
                f"stop{' string' * op.stops_on_string} at {op.stop_after}" * bool(op.stop_after),
                f"{op.prefix.tokens} from {op.prefix.of}" if op.prefix else "",
                "resumable" * op.resumable,
                "never reads" * (not op.reads),
                f"salt {op.salt}" * bool(op.salt),
                f"adapter {op.adapter}" * bool(op.adapter),
                *(f"{image.name} at {image.at}" for image in op.images),
                *(f"embeddings {e.id} of {counted(e.tokens, 'row')} at {e.at}" for e in op.embeds),
                "a vector for each token" * op.per_token,
                "" if (t := op.hang_up_after) is None else f"hangs up after {counted(t, 'turn')}",
                f"{op.remote} remote, loaded {op.load}" * bool(op.remote),
                f"{counted(op.unsure, 'lookup')} unanswered" * bool(op.unsure),
                "" if op.bad_block is None else f"loaded block {op.bad_block} fails",
                "sent when it ends" * op.sends,
                "to the prefill engine" * op.prefill,
                "each send waits" * op.slow_send,
                "grammar" * op.grammar,
                "penalties" * op.penalties,
                "skips the prefix cache" * op.skips_cache,
                "hits reported as cache events" * op.reports_hits,
                f"{op.outputs} outputs" * (op.outputs != CUMULATIVE),
                f"held at its {op.held_at}" * op.is_held,
                f"after {op.held_after} that pass" * bool(op.held_after),
                f"to {op.route}" * bool(op.route),
                *(f"another prompt of {length}" for length in op.more_prompts),
                "as text" * op.as_text,
                f"the model says {op.says!r}" * bool(op.says),
                f"request ID {op.request_id}" * op.shares_id,
                "again for a whole answer" * op.twice,
                *(f"{k}={v}" for k, v in (*decoded(op.params).items(), *decoded(op.body).items())),
            ]
            text = f"add {op.id} ({', '.join(filter(None, traits))})"
        case Step():
            text = {
                "idle step": "step (nothing scheduled)",
                "multi-step": "step (same decision)",
            }.get(row.sort, "step") + ", outputs held" * op.hold
        case Abort():
            text = f"{'hang up on' if op.hang_up else 'abort'} {op.id}" + " in a step" * op.mid_step
            text += ", and the abort's send waits" * op.slow_send
        case Append():
            limit = f", max {op.max_tokens}" if op.max_tokens else ""
            text = f"append to {op.id} ({counted(op.prompt, 'token')}{limit})"
        case ResetPrefixCache():
            text = "reset_prefix_cache" + " (force)" * op.force + ", offloaded too" * op.offloaded
        case Compile():
            text = f"the grammar of {op.id} {'fails to compile' if op.fails else 'compiles'}"
        case Transfer():
            text = f"the transfer of {op.id} {'fails' if op.fails else 'ends'}"
            text += "" if op.rank is None else f" on rank {op.rank}"
        case FailCopy():
            which = "every" if op.lasting else "the next"
            text = f"{which} {'load' if op.loads else 'store'} is to fail"
        case StepPrefill():
            text = "step_prefill" + " (nothing scheduled)" * (row.sort == "idle step")
        case DeliverMessages():
            text = f"the delayed messages {'are lost' if op.lost else 'arrive'}"
        case Wait():
            text = f"wait {counted(op.seconds, 'second')}"
        case LoadAdapter() if op != LoadAdapter(op.adapter):
            text = "load_adapter {} (named {}, weights {})".format(op.adapter, *op.identity)
        case CallMethod():
            text = f"call {op.method}"
        case Resume() if op.only:
            text = f"wake the {op.only} alone"
        case LoadAdapter() | RemoveAdapter():
            text = f"{OP_NAMES[type(op)]} {op.adapter}"
        case Pause():
            text = "sleep" if op.sleep else "pause_generation" if op.generation else "pause"
            text += f" at level {op.level}" * (op.level != 1) + f" ({op.mode})" * (op.mode != KEEP)
            text += ", clearing the caches" * op.clear_cache
        case _:
            text = OP_NAMES[type(op)] + (f" {op.id}" if hasattr(op, "id") else "")
    return f"drain: {text}" if row.in_drain else text
