"""Compare one trace's replays on the two fronts."""

from conformance.findings.results import Replay


def fronts_differ(sync: Replay, other: Replay) -> str | None:
    """Where one trace delivers different finished IDs, or leaves different slots, on two fronts."""
    for number, (one, two) in enumerate(zip(sync.timeline, other.timeline, strict=False), 1):
        for what, ones, twos in (
            ("delivered", one.delivered, two.delivered),
            ("has pending", one.pending, two.pending),
            ("keeps slots for", one.slot_holders, two.slot_holders),
        ):
            if sorted(ones) != sorted(twos):
                first, second = (", ".join(names) or "nothing" for names in (ones, twos))
                return (
                    f"at transition {number} ({one.sort}) the sync front {what} {first}, "
                    f"and the async front {second}"
                )
    lengths = [sum(not row.in_drain for row in each.timeline) for each in (sync, other)]
    if lengths[0] != lengths[1]:
        return f"the sync front made {lengths[0]} transitions, and the async front {lengths[1]}"
    return None
