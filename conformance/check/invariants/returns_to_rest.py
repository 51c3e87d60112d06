"""The same traffic, again and again with new IDs and prompts, leaves no more behind each time.

After each round, every container and gauge that vLLM's objects can reach is counted, whatever its
name and its keys. One that has moved the same way in each of six rounds is a leak. A cache may
fill up, so a table of hashes, a pool's own table and a gauge count only if a reset of the caches
does not take them back. Rounds are run only if the first has left something. What grows inside a
leaked object is part of that leak.

Not checked: V0, and traces of over 2,000 operations. A container that its class trims to a length,
and a number that its module never decrements, which is cumulative. Loggers, the secondary tiers of
offloading and the objects of a connector from another package, which store on purpose.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise

from conformance.check.violations import Signature, Violation
from conformance.observation.profile import Feature
from conformance.observation.snapshot import Census, Held

NEEDS = (Feature.CENSUS,)
ROUNDS, LONGEST_TRACE = 6, 2000
Suspects = dict[str, int]  # containers and gauges, and how far each has moved
_NOTHING = Held(0, True)


def _sizes(name: str, rounds: Sequence[Census]) -> list[int]:
    return [census.get(name, _NOTHING).size for census in rounds]


def moving(rounds: Sequence[Census]) -> list[str]:
    """What has moved away from zero in each of these rounds."""
    return [
        name
        for name in rounds[-1]
        if all(abs(after) > abs(before) for before, after in pairwise(_sizes(name, rounds)))
    ]


def suspects(rounds: Sequence[Census], after_reset: Census) -> Suspects:
    """`rounds` begins with the empty engine's."""
    return {
        name: abs(rounds[-1][name].size - _sizes(name, rounds)[0])
        for name in moving(rounds)
        if not rounds[-1][name].is_cache
        or abs(after_reset.get(name, _NOTHING).size) > abs(_sizes(name, rounds)[-2])
    }


def check(rounds: Sequence[Census], after_reset: Census) -> Iterator[Violation]:
    leaks: set[str] = set()
    for suspect in suspects(rounds, after_reset) if len(rounds) > ROUNDS else ():
        within = rounds[-1][suspect].within
        if not leaks.isdisjoint(within):
            continue
        # What holds it may have begun to grow a round later.
        leaks.add(name := next((each for each in moving(rounds[1:]) if each in within), suspect))
        sizes = ", ".join(map(str, _sizes(name, rounds)))
        yield Violation(
            Signature("returns-to-rest", "grows", f"in {name}"),
            f"as the same traffic is repeated, {name} is left at {sizes}",
        )
