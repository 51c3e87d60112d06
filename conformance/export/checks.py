"""Choose, by a finding's signature, the checks in parts/checks/ that may reproduce it."""

import re
from typing import NamedTuple

from conformance.check.violations import Signature
from conformance.observation.profile import Feature, Profile
from conformance.probes.precision import TOLERANCES

_SLOTS = ("Mamba slots", "worker rows")
_SEEN_IN_OUTPUTS = ("late-output", "never-ended", "rewritten", "stray-output", "wrong-ending")
_LOCAL_ATTENTION = ("sliding window", "chunked local")
_RAISED = re.compile(r": (\w+) in (\w+)$")
_NEED_ONLY_A_SCHEDULER = (
    *("batches", "blocks", "copies", "exception", "hold", "kept", "never_computed", "progress"),
    *("repeated_free", "rewound_state", "told_twice", "untold"),
)


class Check(NamedTuple):
    part: str
    given: dict[str, object]

    @property
    def needs_only_a_scheduler(self) -> bool:
        return self.part in _NEED_ONLY_A_SCHEDULER


def checks_for(signature: Signature, profile: Profile, is_v0: bool) -> list[Check]:
    """The candidate checks, the most specific first. Only running one tells whether it works."""
    invariant, kind, cause = signature
    copies = [] if is_v0 else [Check("copies", {})]
    match invariant, kind:
        case "finished-id-delivery", _:
            return [Check("untold" if kind in ("lost", "late") else "told_twice", {})]
        case "single-free", "repeated-call":
            return [Check("repeated_free", {})]
        case "slot-count" | "single-free", _ if not profile.connector:
            blocks = "blocks_v0" if is_v0 else "blocks"
            return [Check("slots" if cause.startswith(_SLOTS) else blocks, {})]
        case "no-crash", "exception" if raised := _RAISED.search(cause):
            # The exception may come from an invalid block copy that the scheduler sent.
            return [Check("exception", {"RAISED": raised.groups()}), *copies]
        case "no-crash", "impossible-batch":
            return [Check("batches", {})]
        case "no-crash", "not-refused":
            return [Check("overlong", {})]
        case "request-records", "abort-ignored":
            return [Check("abort", {})]
        case "request-records", "kept":
            owner, _, table = cause.removeprefix("in ").rpartition(".")
            return [Check("kept", {"OWNER": owner, "TABLE": table})]
        case "request-records", _ if kind in _SEEN_IN_OUTPUTS:
            return [Check("outputs", {})]
        case "output-isolation", "foreign-logprobs":
            return [Check("own_logprobs", {})]
        case "state-provenance" | "output-isolation", _:
            by_batches = [Check("never_computed", {}), *copies]
            if any(group.kind.endswith("state") for group in profile.groups):
                by_batches.append(Check("rewound_state", {}))
            is_seen_in_batches = invariant == "state-provenance" and not profile.connector
            # A script has no shadow memory, so it sees other wrong state only in the logprobs.
            by_output = [Check("logprobs", {"TOLERANCES": TOLERANCES})]
            return by_batches * (is_seen_in_batches and not is_v0) + by_output * (
                Feature.LOGPROBS in profile.features
            )
        case "progress", _:
            return [Check("progress", {})]
        case "bounded-hold", _ if not cause.startswith(_LOCAL_ATTENTION):
            return [Check("hold", _allowances(profile))]
    return []


def _allowances(profile: Profile) -> dict[str, object]:
    """The limits of `bounded-hold`, or looser, so that a script passes wherever that does."""
    moving = [group for group in profile.groups if group.kind == "moving state"]
    per_decision = 2 if any(group.details for group in moving) else 1
    return {
        "AHEAD": profile.lookahead + profile.in_flight,
        "STATE_BLOCKS": profile.lookahead + (2 + profile.in_flight * per_decision if moving else 1),
        "FOR_SESSIONS": profile.lookahead if moving else 0,
    }
