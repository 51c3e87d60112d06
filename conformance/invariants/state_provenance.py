"""State that a request resumes from was written, by a step that ran, for exactly that prefix.

Shadow memory built from what the worker was sent decides this, for attention blocks and Mamba
states alike. Not checked: whether the worker and its kernels then do as they were told, which
is `output-isolation`'s part; and V0, whose Mamba state is outside its block tables.
"""

from collections.abc import Iterator

from conformance.findings.violations import Signature, Violation
from conformance.model.ledger import Ledger
from conformance.model.shadow import BadRead
from conformance.observation.snapshot import Snapshot


def check(ledger: Ledger, seen: Snapshot) -> Iterator[Violation]:
    for read in ledger.shadow.bad_reads if ledger.shadow else ():
        label = ledger.label(read.name)
        state = "keys and values" if read.group.kind == "attention" else "Mamba state"
        place = f"block {read.block}" if read.block else "the null block"
        yield Violation(
            Signature("state-provenance", *_kind_and_cause(ledger, read)),
            f'"{label}" takes the {state} of its first {read.length} tokens from {place}, '
            "where no step has left them",
            (label,),
        )


def _kind_and_cause(ledger: Ledger, read: BadRead) -> tuple[str, str]:
    layer = "attention" if read.group.kind == "attention" else "Mamba"
    request = ledger.latest_request[read.name]
    call, published = request.call, read.publication
    if read.checkpoint_landed_on_it:
        return "overwritten", "prefill: its checkpoint and its last state share a block"
    if not read.on_admission:
        return "overwritten", f"running: {layer} block {'changed' if read.block else 'missing'}"
    # A session that has kept its blocks loads nothing, whatever they once held.
    if read.suspect and (request.preemptions or not call.answered):
        return "unwritten", f"offloading: {read.suspect}"
    if call.answered:
        profile = ledger.profile
        sort = "append with a step in flight" if profile.in_flight > 1 else "append"
        sort = "append after speculation" if profile.lookahead else sort
        return "unwritten", f"{sort}: {layer} block does not match the session"
    if published is None:
        return "unwritten", f"admission: {layer} block was never cached"
    if published.then_preempted:
        return "unwritten", f"preemption: cached by {published.by} for a chunk that never ran"
    if published.copied_too_soon:
        return "unwritten", f"same step: {layer} block copied from one that awaits its own copy"
    when = "same step" if read.published_this_step else "prefix hit"
    return "unwritten", f"{when}: {layer} block cached by {published.by}"
