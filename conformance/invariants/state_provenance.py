"""State that a request resumes from was written, by a step that ran, for that prefix and key.

A request's key is its salt and its adapter. Shadow memory built from what the worker was sent
decides this, for attention blocks and Mamba states alike.

Not checked: whether the worker and its kernels then do as they were told, which
is `output-isolation`'s part; V0, whose Mamba state is outside its block tables; any drafter but
n-grams and MTP; and that an MTP head's entry was also computed from the right token after it.
"""

from collections.abc import Iterator

from conformance.findings.violations import Signature, Violation
from conformance.model.ledger import Ledger
from conformance.observation.snapshot import Snapshot
from conformance.triage import causes


def check(ledger: Ledger, seen: Snapshot) -> Iterator[Violation]:
    for read in ledger.last.bad_reads:
        label = ledger.label(read.name)
        place = f"block {read.block}" if read.block else "the null block"
        by = "a request with another salt or adapter" if read.is_of_other_key else "no step"
        yield Violation(
            Signature("state-provenance", *causes.of_bad_read(ledger, read)),
            f'"{label}" takes the {read.cache.holds} of its first {read.length} tokens from '
            f"{place}, where {by} has left them",
            (label,),
        )
