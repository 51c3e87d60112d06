"""What should be true, worked out from events alone: the client's calls, and what the probes saw.

Nothing here is copied from a counter or table that an invariant checks. A transition costs time in
proportion to its events, however many requests there are. The `*_events` files keep it current.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Mapping
from zlib import crc32

from conformance.check.accounts import Accounts, Router
from conformance.check.block_contents import Memory
from conformance.check.caches import caches_of
from conformance.check.caches.local import Local
from conformance.check.encoder import EncoderCache
from conformance.check.prefix_cache.reuse import Reuse, can_follow
from conformance.check.requests import Call, Phase, Request
from conformance.check.scheduling_order import SchedulingOrder
from conformance.check.shadow_memory import Awaiting, Shadow
from conformance.check.transfers import transfers_of
from conformance.check.transition import Transition
from conformance.observation.calls import LoadAdapter, Pause, Step
from conformance.observation.clients import Waiting
from conformance.observation.facts import RequestFacts
from conformance.observation.profile import Feature, Profile
from conformance.observation.snapshot import Pool, Snapshot
from conformance.observation.tokens import Tokens


def _key_of(loaded: LoadAdapter) -> int:
    """vLLM shares a prefix between two IDs that have the same name and the same weights."""
    name, weights = loaded.identity
    return weights if name == f"adapter-{weights}" else crc32(repr(loaded.identity).encode())


class Ledger:
    def __init__(self, profile: Profile, empty: Snapshot, mark: str = "") -> None:
        """`mark` ends each label, to tell one engine's requests from another's."""
        self.profile, self.mark = profile, mark
        self.caches = caches_of(profile)
        self.local_caches = [cache for cache in self.caches if isinstance(cache, Local)]
        self.transfers = transfers_of(profile)
        self.snapshot = empty
        self.last = Transition(Step(), empty)
        self.calls: list[Call] = []
        self.first_call: dict[str, Call] = {}
        self.latest_call: dict[str, Call] = {}
        self.latest_request: dict[str, Request] = {}
        self.latest_on_worker: dict[str, Request] = {}
        # Live requests, and ended ones whose ID is pending, in order of arrival.
        self.unsettled: dict[Request, None] = {}
        self.in_phase: dict[Phase, dict[Request, None]] = {phase: {} for phase in Phase}
        self.unsettled_uses: dict[str, list[Request]] = {}
        self.settled: deque[Call] = deque()  # those with no unsettled request left, oldest first
        self._calls_so_far = 0
        self.runnable = 0
        self.paused = False
        self.clearing: Pause | None = None  # a pause whose reset is still to come
        self.asleep: frozenset[str] = frozenset()  # the parts of its memory that are gone
        self.rejects_adds = False  # by a pause of generation
        self.adapters: dict[int, LoadAdapter] = {}  # what was last loaded under each ID
        self.accounts = Accounts() if Feature.STATISTICS in profile.features else None
        self.router: Router | None = None
        self.forgotten = False  # any call
        self.holds_outputs = False
        self.clients: Mapping[str, Waiting] = {}
        self.decisions = 0
        self.executed_decision = 0
        self.steps_without_work = 0
        self.steps_without_advance = 0
        self.steps_transferring = 0
        self.steps_awaiting_trace = 0
        self.loads_in_vain = 0  # for requests that had one before, since anything last advanced
        is_shadowed = Feature.PROVENANCE in profile.features
        self.shadow = Shadow(profile, self.transfers) if is_shadowed else None
        self.for_shadow: Callable[[Awaiting], None] = (
            self.shadow.note if self.shadow else lambda _: None
        )
        # For each pool and unit, the decisions begun when it was last taken.
        self.acquired_after: dict[str, dict[int, int]] = defaultdict(dict)
        self.reuse = Reuse(profile) if can_follow(profile) else None
        self.order = (
            SchedulingOrder(profile, self.in_phase) if Feature.TURNS in profile.features else None
        )
        self.encoder: EncoderCache | None = None
        self._uses: Counter[str] = Counter()
        self.references: dict[str, Counter[int]] = defaultdict(Counter)  # to a pool's units
        self.decision_carried: tuple[str, ...] = ()

    def drop_shadow(self) -> None:
        self.shadow, self.for_shadow = None, lambda _: None
        self.transfers.attach(Memory())

    def live(self) -> list[Request]:
        return [request for request in self.unsettled if request.phase is not Phase.ENDED]

    def running(self) -> list[Request]:
        return [*self.in_phase[Phase.DECODE], *self.in_phase[Phase.PREFILL]]

    @property
    def is_transferring(self) -> bool:
        return self.snapshot.is_transferring or bool(self.transfers.in_use)

    def calls_of(self, client: str) -> list[Call]:
        """Over HTTP one request may make several."""
        names = self.clients[client].calls if client in self.clients else (client,)
        return list(filter(None, map(self.latest_call.get, names)))

    def is_in_use(self, client: str) -> bool:
        call = self.latest_call.get(client)
        return client in self.clients or bool(call and call.is_open)

    def label(self, name: str) -> str:
        return self.latest_request[name].label if name in self.latest_request else name

    def holder(self, pool: Pool, name: str) -> Request | None:
        """Where a name is used again, the worker holds for the use that it last saw."""
        on_worker = self.latest_on_worker.get(name) if pool.on_worker else None
        return on_worker or self.latest_request.get(name)

    def begin_call(self, facts: RequestFacts, tokens: Tokens) -> None:
        uses, last = self._uses[facts.id], self.last
        label = f"{facts.id}#{uses + 1}" if uses else facts.id
        if (loaded := self.adapters.get(facts.adapter)) and loaded != LoadAdapter(facts.adapter):
            facts = facts._replace(adapter_key=_key_of(loaded))
        last.may_be_refused = bool(facts.params or self.rejects_adds or self.profile.may_refuse)
        last.call = Call(facts, label + self.mark, tokens, self._calls_so_far)
        last.legal = self.profile.admits(facts.prompt)
        if facts.images:
            last.legal &= self.profile.admits_images(facts.images)

    def keep_call(self, call: Call) -> None:
        """Its add has returned."""
        self._uses[name := call.facts.id] += 1
        self._calls_so_far += 1
        self.calls.append(call)
        self.latest_call[name] = call
        self.first_call.setdefault(name, call)

    def move(self, request: Request, phase: Phase) -> None:
        if phase is not request.phase:
            del self.in_phase[request.phase][request]
            self.runnable -= request.is_runnable
            request.phase = phase
            self.in_phase[phase][request] = None
            self.runnable += request.is_runnable
            self.last.changed_rights = True

    def settle(self) -> None:
        """An ended request has settled once the worker has been told, or never will be."""
        pending = self.snapshot.pending_finished
        for request in self.last.in_question:
            if request.deliveries or request.name not in pending:
                del self.unsettled[request], self.in_phase[Phase.ENDED][request]
                uses = self.unsettled_uses[request.name]
                uses.remove(request)
                if not uses:
                    del self.unsettled_uses[request.name]
                if self.unsettled.keys().isdisjoint(request.call.requests):
                    self.settled.append(request.call)
            else:
                request.was_pending = True

    def forget(self, calls: Iterable[Call]) -> None:
        """They have settled. Whatever comes for one of them later is for an unknown request."""
        gone, self.forgotten = set(calls), True
        self.calls = [call for call in self.calls if call not in gone]
        for call in gone:
            if self.first_call.get(name := call.facts.id) is call:
                del self.first_call[name]
            if self.latest_call.get(name) is call:
                del self.latest_call[name], self._uses[name]
            for request in call.requests:
                self._forget(request)

    def _forget(self, request: Request) -> None:
        self.transfers.unused_loads.discard(request)
        if self.reuse:
            self.reuse.hits.forget(request)
        if self.latest_request.get(name := request.name) is request:
            del self.latest_request[name]
            self.latest_on_worker.pop(name, None)
            if self.shadow:
                self.shadow.forget(name)
            if self.encoder:
                self.encoder.forget(name)
