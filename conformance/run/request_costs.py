"""What an example's requests cost the engine, to hold against what they cost another build."""

from collections.abc import Mapping
from typing import NamedTuple

from conformance.check.ledger import Ledger


class Cost(NamedTuple):
    """Each may be the cause of those after it."""

    preemptions: int
    tokens: int  # that were computed
    steps: int  # from its add to its end


Bill = Mapping[str, Cost]  # by each request's label


def bill_of(ledger: Ledger) -> Bill:
    """Of the requests that ran to their end. A faster build does more for one that is aborted."""
    return {
        request.label: Cost(
            request.preemptions, request.computed, request.ended_after - request.admitted_after
        )
        for call in ledger.calls
        for request in call.requests
        if request.ended_by in ("length", "stop")
    }


def totals(*bills: Bill) -> list[Cost]:
    """Over the requests that all of them have."""
    shared = [label for label in bills[0] if all(label in bill for bill in bills)]
    nothing = Cost(0, 0, 0)
    return [
        Cost(*map(sum, zip(nothing, *map(bill.__getitem__, shared), strict=True))) for bill in bills
    ]


def exceeds(one: Cost, other: Cost) -> bool:
    """In some way, and it is less in none."""
    return one != other and all(a >= b for a, b in zip(one, other, strict=True))
