"""The invariants, one to a file.

Each file's docstring is its specification. A check is a pure function of the ledger and what
the engine showed.
"""

from collections.abc import Callable, Iterator

from conformance.check.invariants import (
    bounded_hold,
    cache_reuse,
    connector_contract,
    fair_scheduling,
    finished_id_delivery,
    no_crash,
    output_isolation,
    progress,
    request_records,
    single_free,
    slot_count,
    state_provenance,
)
from conformance.check.ledger import Ledger
from conformance.check.transition import Drained
from conformance.check.violations import Violation
from conformance.observation.profile import Feature, Profile
from conformance.observation.snapshot import Snapshot

# Causes come before their effects, since a later violation is put down to an earlier one.
# These read events alone, and so still hold good when the engine has failed half-way.
ON_EVENTS: tuple[Callable[[Ledger], Iterator[Violation]], ...] = (
    connector_contract.check,
    single_free.check,
    state_provenance.check_images,
    state_provenance.check_bad_loads,
    no_crash.check,
)
ON_SNAPSHOT: tuple[Callable[[Ledger, Snapshot], Iterator[Violation]], ...] = (
    single_free.check_free_lists,
    no_crash.check_refusal,
    request_records.check,
    finished_id_delivery.check,
    slot_count.check,
    state_provenance.check,
    bounded_hold.check,
    connector_contract.check_silence,
    progress.check,
    output_isolation.check,
    cache_reuse.check,
    fair_scheduling.check,
)
AFTER_DRAIN: tuple[Callable[[Ledger, Drained], Iterator[Violation]], ...] = (
    slot_count.check_drained,
    request_records.check_drained,
)

# Where an invariant lacks several, the last is given as the reason.
_NEEDS = (
    ("state-provenance", Feature.PROVENANCE),
    ("cache-reuse", Feature.PROVENANCE),
    ("fair-scheduling", Feature.TURNS),
    ("output-isolation", Feature.TRUE_STATE),
    ("output-isolation", Feature.STEADY_LOGPROBS),
    ("output-isolation", Feature.LOGPROBS),
)


def skipped(profile: Profile) -> dict[str, str]:
    """The invariants that cannot be checked on this engine, and why."""
    return {
        name: f"this engine lacks {feature}"
        for name, feature in _NEEDS
        if feature not in profile.features
    }
