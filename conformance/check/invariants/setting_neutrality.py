"""No setting of the scheduler or the cache changes a greedy answer, nor does what came before.

That is so of prefix caching, a connector, chunking, async scheduling, speculation and parallelism.
The reference is the request alone, on a new engine that has none of them. The two must agree as
`output-isolation` has it, whose lone run shares any fault that spoils every request alike.

A search does this for the first example of one engine in three. Not checked: `sim`, where
`request-records` already holds each token to what follows from its prompt, and the requests that
`output-isolation` leaves out.
"""

from collections.abc import Iterator
from dataclasses import replace

from conformance.check.invariants import output_isolation
from conformance.check.violations import Signature, Violation
from conformance.observation.events import Output
from conformance.observation.profile import Feature

NEEDS = Feature.CENSUS, *output_isolation.NEEDS


def compare(
    request: output_isolation.Comparable, reference: Output, tolerance: float
) -> Iterator[Violation]:
    signature = Signature("setting-neutrality", "differs", "from a plain engine's answer")
    for violation in output_isolation.compare(request, reference, tolerance):
        yield replace(
            violation, signature=signature, message=f"{violation.message}, on a plain engine"
        )
