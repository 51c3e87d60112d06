"""What the prefix cache owes. It passes events on to the models of hits, loads and eviction."""

from collections.abc import Iterable, Mapping

from conformance.check.prefix_cache.calm_hits import CalmHits
from conformance.check.prefix_cache.eviction import EvictionOrder, LostHit, is_followed
from conformance.check.prefix_cache.owed_hits import OwedHits
from conformance.check.prefix_cache.owed_loads import OwedLoads
from conformance.check.requests import Request
from conformance.check.transition import Transition
from conformance.observation.calls import (
    EngineCall,
    FailCopy,
    MethodCalled,
    Pause,
    ResetPrefixCache,
)
from conformance.observation.events import Acquired, Evicted, Published, Work
from conformance.observation.profile import Feature, Profile


def can_follow(profile: Profile) -> bool:
    has_known_keys = profile.key_lookahead or not profile.has_drafter_cache
    return bool(
        Feature.PROVENANCE in profile.features and profile.caches_prefixes and has_known_keys
    )


def _empties_the_host(op: EngineCall) -> bool:
    if type(op) is ResetPrefixCache:
        return op.offloaded
    return (type(op) is Pause and op.clears) or (type(op) is MethodCalled and bool(op.discards))


class Reuse:
    def __init__(self, profile: Profile) -> None:
        self.hits, self.calm = OwedHits(profile), CalmHits()
        self.loads = OwedLoads(profile) if profile.host_blocks else None
        self._evictions = EvictionOrder(profile) if is_followed(profile) else None
        self._has_connector = bool(profile.connector)

    def called(self, op: EngineCall, is_at_rest: bool) -> None:
        """Only where there is a model of loads."""
        loads = self.loads
        assert loads
        if type(op) is FailCopy:
            loads.give_up()
        elif _empties_the_host(op):
            loads.forget_all()
        elif is_at_rest:
            loads.rest()

    def admitted(self, request: Request, admission: Work, last: Transition) -> None:
        self.calm.admitted(request, admission)
        if (owed := self.hits.owed(request, admission)) > admission.start:
            last.short_repeats += (LostHit(request.name, admission.start, owed),)
        if self.loads and (owed := self.loads.owed(request, admission)) > admission.start:
            last.short_reloads += (LostHit(request.name, admission.start, owed),)

    def acquired(self, event: Acquired, last: Transition) -> None:
        if not self._evictions:
            return
        if not event.are_new:
            self._evictions.hold(event.units)
        elif early := self._evictions.out_of_turn(event.units):
            last.early_evictions += (early,)

    def released(self, units: Iterable[int], references: Mapping[int, int]) -> None:
        if self._evictions:
            self._evictions.release([unit for unit in units if not references.get(unit)])

    def published(self, event: Published) -> None:
        if self._evictions:
            self._evictions.publish(event)
        self.hits.publish(block for block, _ in event.ends or event.parts)
        if self.loads:
            self.loads.take_room(len(event.units))

    def evicted(self, event: Evicted) -> None:
        if event.are_reused or self._has_connector:
            self.calm.is_calm &= not self.hits.reuse(event.units)
        if self._evictions:
            self._evictions.evict(event.units)

    def cleared(self, op: EngineCall, is_idle: bool) -> None:
        if self._evictions:
            self._evictions.clear()
        self.hits.clear()
        self.calm.cleared(is_idle)
        if self.loads and type(op) is ResetPrefixCache and op.offloaded and is_idle:
            self.loads.empty_host()
