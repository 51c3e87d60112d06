"""Where two transcripts of one trace differ.

A difference is named by its path, such as `work.work.start`. A
field that only one build has is passed over. Which paths vary by themselves, as times do, is learnt
by running one build twice. Of those, numbers are then compared by their sign, or not at all.
"""

import math
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from conformance.observation.plain import as_plain
from conformance.run.transcript import STEERING, Transcript

_BY_SIGN, _IGNORED = 1, 2


class Divergence(NamedTuple):
    what: str
    here: object
    there: object
    operations: int  # begun by then. 0 for the start, and for the findings of a whole run

    @property
    def steers(self) -> bool:
        return self.what.partition(".")[0] in STEERING


class Differ:
    def __init__(self) -> None:
        self.noise: Counter[str] = Counter()

    def learn(self, once: Transcript, again: Transcript) -> bool:
        """From two runs on one build. False if they took different courses, and teach nothing."""
        while found := self.between(once, again):
            if any(each.steers or each.what == "findings" for each in found):
                return False
            self.noise.update(each.what for each in found)
        return True

    def between(
        self, here: Transcript, there: Transcript, tolerance: float = 0
    ) -> list[Divergence]:
        """The first of each kind, up to where the two take different courses."""
        found: dict[str, Divergence] = {}
        for (operations, ours), (_, theirs) in zip(here.moments, there.moments, strict=False):
            if ours == theirs:
                continue
            for part in dict.fromkeys([*STEERING, *ours, *theirs]):
                if (one := ours.get(part, [])) == (other := theirs.get(part, [])):
                    continue
                if part in STEERING or part == "tokens":
                    one, other = as_plain(one), as_plain(other)
                for each in self._within(part, _unwrapped(one), _unwrapped(other), tolerance):
                    found.setdefault(each[0], Divergence(*each, operations))
                    if part in STEERING:
                        return list(found.values())
        if here.findings != there.findings and not (here.is_cut_short or there.is_cut_short):
            own, its = ([": ".join(each) for each in side.findings] for side in (here, there))
            found["findings"] = Divergence("findings", own, its, operations=0)
        return list(found.values())

    def _within(
        self, path: str, one: Any, other: Any, tolerance: float
    ) -> Iterator[tuple[str, Any, Any]]:
        # What a table is called is not behaviour.
        if one == other or self.noise[path] >= _IGNORED or path == "pools.pools.table":
            return
        if type(one) is type(other) is dict:
            for name in filter(other.__contains__, one):
                yield from self._within(f"{path}.{name}", one[name], other[name], tolerance)
        elif type(one) is type(other) is tuple and len(one) == len(other) and _is_nested(one):
            for pair in zip(one, other, strict=True):
                yield from self._within(path, *pair, tolerance)
        elif not _is_alike(one, other, tolerance, by_sign=self.noise[path] == _BY_SIGN):
            yield path, one, other


def _unwrapped(values: Any) -> Any:
    return values[0] if len(values) == 1 else tuple(values)


def _is_nested(values: tuple[object, ...]) -> bool:
    return any(type(each) is dict or type(each) is tuple for each in values)


def _is_alike(one: Any, other: Any, tolerance: float, by_sign: bool) -> bool:
    if type(one) is type(other) is tuple and len(one) == len(other):
        return all(_is_alike(*pair, tolerance, by_sign) for pair in zip(one, other, strict=True))
    if type(one) is type(other) is float:
        if by_sign or math.isnan(one + other):
            return (one > 0, one < 0) == (other > 0, other < 0)
        return math.isclose(one, other, rel_tol=0, abs_tol=tolerance)
    return bool(one == other or (by_sign and type(one) is type(other) in (str, bytes)))
