"""Which of the short checks, in templates/checks, shows which finding."""

import re
from typing import NamedTuple

from conformance.engines.precision import TOLERANCES
from conformance.findings.violations import Signature
from conformance.observation.profile import Feature, Profile
from conformance.trace.errors import BadInput

_SLOTS = ("Mamba slots", "worker rows")
_SEEN_IN_OUTPUTS = ("late-output", "never-ended", "rewritten", "stray-output", "wrong-ending")
_LOCAL_ATTENTION = ("sliding window", "chunked local")
_RAISED = re.compile(r": (\w+) in (\w+)$")


class Check(NamedTuple):
    template: str
    values: dict[str, object]


def no_script(signature: Signature, why: str) -> BadInput:
    return BadInput(
        f"no short script can show this finding ({'; '.join(signature)}): {why}. "
        "Report it with its trace, which `vllm-conformance replay` runs"
    )


def check_for(signature: Signature, profile: Profile) -> Check:
    invariant, kind, cause = signature
    match invariant, kind:
        case "finished-id-delivery", _:
            return Check("delivery", {})
        case "single-free", "repeated-call":
            return Check("repeated_free", {})
        case "slot-count" | "single-free", _ if profile.offloads:
            raise no_script(signature, "it takes a record of the transfers that hold blocks")
        case "slot-count" | "single-free", _:
            return Check("slots" if cause.startswith(_SLOTS) else "blocks", {})
        case "no-crash", "exception" if raised := _RAISED.search(cause):
            return Check("exception", {"raised": raised.groups()})
        case "no-crash", "hang":
            return Check("hang", {})
        case "no-crash", "not-refused":
            return Check("overlong", {})
        case "no-crash", "exit" | "memory":
            raise no_script(signature, "the process that would report it is the one that dies")
        case "request-records", "abort-ignored":
            return Check("abort", {})
        case "request-records", "kept":
            return Check("kept", {"table": cause.removeprefix("in ").rpartition(".")[::2]})
        case "request-records", _ if kind in _SEEN_IN_OUTPUTS:
            return Check("outputs", {})
        case "state-provenance", "foreign":
            raise no_script(signature, "it takes a record of the salt and adapter of each block")
        case "state-provenance", "stale":
            raise no_script(signature, "it takes a record of when each block was written")
        case "state-provenance", _ if cause.startswith("append after speculation"):
            raise no_script(signature, "it takes a model of where each draft's state is kept")
        case "state-provenance", _ if cause.startswith("append"):
            return Check("rewound_state", {})
        case "state-provenance", _ if cause.startswith("preemption"):
            return Check("never_computed", {})
        # With no shadow memory, any other wrong state shows in what is computed from it.
        case "state-provenance" | "output-isolation", _:
            if Feature.LOGPROBS not in profile.features:
                raise no_script(signature, "it takes logprobs, which only cpu and gpu compute")
            return Check("logprobs", {"tolerances": TOLERANCES})
        case "progress", _:
            return Check("progress", {})
        case "bounded-hold", _ if cause.startswith(_LOCAL_ATTENTION):
            raise no_script(signature, "it takes a record of the steps that are in flight")
        case "bounded-hold", _:
            return Check("hold", _allowances(profile))
    raise no_script(signature, "export has no check for this kind")


def _allowances(profile: Profile) -> dict[str, object]:
    """No stricter than `bounded-hold`, so that a script never fails an engine that it passes."""
    moving = [group for group in profile.groups if group.kind == "moving state"]
    per_decision = 2 if any(group.details for group in moving) else 1
    return {
        "ahead": profile.lookahead + profile.in_flight,
        "state_blocks": profile.lookahead + (2 + profile.in_flight * per_decision if moving else 1),
        "for_sessions": profile.lookahead if moving else 0,
    }
