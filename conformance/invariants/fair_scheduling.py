"""Requests are admitted, run and preempted in the order of the scheduling policy.

Under `fcfs` a request is admitted after those that came before it and those that were preempted,
and the victim is the last that was admitted. Under `priority` both go by priority and then arrival.
A running request with tokens left gets some in each decision that has budget and blocks to spare.
No request is preempted and admitted again in one decision. All are warnings: they cost time, and
change no output. That a preemption frees its victim's blocks is `slot-count`'s part.

Not checked: V0. Sessions. Admission, for requests with an adapter, a grammar or images, for one
whose last output is still in flight, and on engines with a connector, MTP, EAGLE or cache-aware
admission. Running, for requests with images, and on engines with a connector, pipeline stages or
`prefill_schedule_interval`. vLLM steps over requests on purpose in each of those.
"""

from collections.abc import Iterator

from conformance.findings.violations import Signature, Violation
from conformance.model.ledger import Ledger
from conformance.model.turns import OVERTAKEN, PASSED_OVER, UNDONE, WRONG_VICTIM
from conformance.observation.snapshot import Snapshot

_WHAT = {
    OVERTAKEN: 'was left waiting, and "{}", which is behind it, was admitted',
    WRONG_VICTIM: 'was preempted, and "{}", which should go first, was not',
    UNDONE: "was preempted and admitted again in one decision",
    PASSED_OVER: "is running, and got no token in a decision that had room to spare",
}


def check(ledger: Ledger, seen: Snapshot) -> Iterator[Violation]:
    for kind, wronged, favoured in ledger.last.out_of_turn:
        who = "a preempted request" if kind == OVERTAKEN and wronged.preemptions else "a request"
        yield Violation(
            Signature("fair-scheduling", kind, f"{ledger.profile.policy}: {who}"),
            f'"{wronged.label}" {_WHAT[kind].format(favoured and favoured.label)}',
            (wronged.label, favoured.label) if favoured else (wronged.label,),
            severity="warning",
        )
