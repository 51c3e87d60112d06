"""What the prefix cache owes. It passes events on to the models of hits, loads and eviction."""

from conformance.check.prefix_cache.eviction import EvictionOrder, LostHit, is_followed
from conformance.check.prefix_cache.owed_hits import Repeats
from conformance.check.prefix_cache.owed_loads import Reloads
from conformance.check.requests import Request
from conformance.check.transition import Transition
from conformance.observation.events import Acquired, Evicted, Published, Work
from conformance.observation.profile import Feature, Profile
from conformance.trace.ops import FailCopy, Op, Pause, ResetPrefixCache


def can_follow(profile: Profile) -> bool:
    has_known_keys = profile.key_lookahead or not profile.has_drafter_cache
    return bool(
        Feature.PROVENANCE in profile.features and profile.caches_prefixes and has_known_keys
    )


class Reuse:
    def __init__(self, profile: Profile) -> None:
        self.repeats = Repeats(profile)
        self._reloads = Reloads(profile) if profile.host_blocks else None
        self._evictions = EvictionOrder(profile) if is_followed(profile) else None
        self._has_connector = bool(profile.connector)

    def called(self, op: Op, is_at_rest: bool) -> None:
        if not (reloads := self._reloads):
            return
        if type(op) is FailCopy:
            reloads.give_up()
        elif (type(op) is Pause and op.clears) or (type(op) is ResetPrefixCache and op.offloaded):
            reloads.forget_all()
        elif is_at_rest:
            reloads.rest()

    def admitted(self, request: Request, admission: Work, last: Transition) -> None:
        if (owed := self.repeats.owed(request, admission)) > admission.start:
            last.short_repeats += (LostHit(request.name, admission.start, owed),)
        if self._reloads and (owed := self._reloads.owed(request, admission)) > admission.start:
            last.short_reloads += (LostHit(request.name, admission.start, owed),)

    def acquired(self, event: Acquired, last: Transition) -> None:
        if not self._evictions:
            return
        if not event.are_new:
            self._evictions.hold(event.units)
        elif early := self._evictions.out_of_turn(event.units):
            last.early_evictions += (early,)

    def released(self, units: list[int]) -> None:
        """Those that nobody holds now."""
        if self._evictions:
            self._evictions.release(units)

    def published(self, event: Published) -> None:
        if self._evictions:
            self._evictions.publish(event)
        self.repeats.publish(block for block, _ in event.ends or event.parts)
        if self._reloads:
            self._reloads.take_room(len(event.units))

    def evicted(self, event: Evicted) -> None:
        if event.are_reused or self._has_connector:
            self.repeats.reuse(event.units)
        if self._evictions:
            self._evictions.evict(event.units)

    def cleared(self, op: Op, is_idle: bool) -> None:
        if self._evictions:
            self._evictions.clear()
        self.repeats.clear()
        if self._reloads and type(op) is ResetPrefixCache and op.offloaded and is_idle:
            self._reloads.empty_host()
