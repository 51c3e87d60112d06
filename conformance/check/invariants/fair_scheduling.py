"""Requests are admitted, run and preempted in the order of the scheduling policy.

Under `fcfs` a request is admitted after those that came before it and those that were preempted,
and the victim is the last that was admitted. Under `priority` both go by priority and then arrival.
A running request with tokens left gets some in each decision that has budget and blocks to spare.
With no Mamba alignment to keep, a prompt is cut only by the budget or the threshold. A request is
admitted if there is a row, budget and blocks for whichever is first in line. None is preempted if
the pool has room for its next token, or is admitted again in the same decision. Without
speculation, none gets a step beyond its `max_tokens`. With it, a request that decodes gets its
drafts if there is room for them, and the drafter is skipped only where no request can use any.

A decision keeps to the token budget, `long_prefill_token_threshold`, `max_num_active_seqs`,
`watermark`, `scheduler_reserve_full_isl`, `disable_chunked_mm_input`, `max_async_kv_loads_per_step`
and `max_num_inflight_kv_loads`, and the async front to `max_num_queued_reqs`.

All are warnings: they cost time, and change no output. That a preemption frees its blocks is
`slot-count`'s part.

Not checked: V0. Sessions. Admission, for requests with an adapter, a grammar, images or audio, for
one whose last output is still in flight, and on engines with a connector, MTP, EAGLE or cache-aware
admission. Running, for requests with images, and on engines with a connector, pipeline stages or
`prefill_schedule_interval`. vLLM steps over requests on purpose in each of those. Whether a
preemption was needed is judged only for a lone victim that decodes, with no speculation, connector
or `prefix_match_unit`, in a decision that leaves out no running prompt. The room that an admission
leaves is not judged with a connector.
"""

from collections.abc import Iterator

from conformance.check.ledger import Ledger
from conformance.check.registry import on_snapshot
from conformance.check.scheduling_order import (
    KEPT_WAITING,
    LOST_DRAFTS,
    NEEDLESS,
    OVERRUN,
    OVERTAKEN,
    PASSED_OVER,
    SHORT_CHUNK,
    UNDONE,
    WRONG_VICTIM,
)
from conformance.check.violations import Signature, Violation
from conformance.observation.profile import Feature
from conformance.observation.snapshot import Snapshot

NEEDS = (Feature.TURNS,)
_WHAT = {
    OVERTAKEN: 'was left waiting, and "{}", which is behind it, was admitted',
    WRONG_VICTIM: 'was preempted, and "{}", which should go first, was not',
    UNDONE: "was preempted and admitted again in one decision",
    PASSED_OVER: "is running, and got no token in a decision that had room to spare",
    NEEDLESS: "was preempted, though the pool had room for all that ran and for its next token",
    KEPT_WAITING: "was left waiting by a decision that had a row, the budget and the blocks for it",
    LOST_DRAFTS: "goes without drafts, though it and the step have room for them",
    OVERRUN: "got a step after the one that samples its last token",
    SHORT_CHUNK: "got less of its prompt than it may, in a decision that had budget to spare",
}


@on_snapshot(order=120)
def check(ledger: Ledger, seen: Snapshot) -> Iterator[Violation]:
    for kind, wronged, favoured in ledger.last.out_of_turn:
        who = "a preempted request" if kind == OVERTAKEN and wronged.preemptions else "a request"
        yield Violation(
            Signature("fair-scheduling", kind, f"{ledger.profile.policy}: {who}"),
            f'"{wronged.label}" {_WHAT[kind].format(favoured and favoured.label)}',
            (wronged.label, favoured.label) if favoured else (wronged.label,),
            severity="warning",
        )
    for setting, what, request in ledger.last.excesses:
        yield Violation(
            Signature("fair-scheduling", "over-limit", setting),
            f"a decision {what}",
            (request.label,),
            severity="warning",
        )
