"""State that a request resumes from was written, by a step that ran, for that prefix and key.

A request's key is its salt, its adapter, and its images or embeddings so far. Shadow memory built
from what the worker was sent decides this, for attention blocks and Mamba states alike. A step that
computes an image's tokens also finds that image's output in the worker's encoder cache. No hit is
on state from before a reset that succeeded, since a reset is how new weights are made to count.

A block that held a Mamba state is zeroed before attention fills a part of it. The kernels read
whole blocks, and a state's bytes may be NaNs as keys and values.

A request that has run on a block that failed to load ends, or is preempted. vLLM's model runner
keeps each request's position and tokens itself, and goes back only when it is sent one afresh.

Not checked: whether the worker and its kernels then do as they were told, which
is `output-isolation`'s part; V0, whose Mamba state is outside its block tables; any drafter but
n-grams, MTP and EAGLE; that a head's entry was also computed from the right token after it; and
resets where there is a connector.
"""

from collections.abc import Iterator

from conformance.check import causes
from conformance.check.ledger import Ledger
from conformance.check.registry import on_events, on_snapshot
from conformance.check.violations import Signature, Violation
from conformance.observation.profile import Feature
from conformance.observation.snapshot import Snapshot

NEEDS = (Feature.PROVENANCE,)


@on_snapshot(order=60)
def check(ledger: Ledger, seen: Snapshot) -> Iterator[Violation]:
    for read in ledger.last.bad_reads:
        label = ledger.label(read.name)
        place = f"block {read.block}" if read.block else "the null block"
        by = f"a request with another {read.other_key}" if read.other_key else "no step"
        if read.outlived_reset:
            by = "a step from before the prefix cache was reset"
        yield Violation(
            Signature("state-provenance", *causes.of_bad_read(ledger, read)),
            f'"{label}" takes the {read.cache.holds} of its first {read.length} tokens from '
            f"{place}, where {by} has left them",
            (label,),
        )
    for name, block in ledger.last.unzeroed:
        label = ledger.label(name)
        yield Violation(
            Signature("state-provenance", "not-zeroed", "attention block that held a Mamba state"),
            f'"{label}" fills a part of block {block}, and the rest still holds a Mamba state',
            (label,),
        )


@on_events(order=40, where=lambda profile: profile.connector)
def check_bad_loads(ledger: Ledger) -> Iterator[Violation]:
    for request in ledger.last.ran_on_bad_load:
        if request.is_running and not ledger.last.failure:
            yield Violation(
                Signature("state-provenance", "unwritten", "connector: goes on past a failed load"),
                f'"{request.label}" has run on a block that failed to load, and the worker is not '
                "sent it afresh",
                (request.label,),
            )


@on_events(order=30, where=lambda profile: profile.encoder_cache)
def check_images(ledger: Ledger) -> Iterator[Violation]:
    for name, image, was_encoded in ledger.last.encoding.missing if ledger.last.encoding else ():
        label, what = ledger.label(name), "was dropped" if was_encoded else "was never computed"
        yield Violation(
            Signature("state-provenance", "unwritten", f"encoder: an image's output {what}"),
            f'"{label}" is run over {image.name}, whose encoder output {what}',
            (label,),
        )
