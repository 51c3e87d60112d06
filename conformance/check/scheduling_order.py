"""Which requests should have been admitted, preempted or run in a decision."""

from collections.abc import Container, Iterable, Iterator
from itertools import chain, islice
from typing import NamedTuple

from conformance.check.caches import caches_of
from conformance.check.caches.cross import CrossAttention
from conformance.check.requests import Phase, Request
from conformance.observation.events import Work
from conformance.observation.profile import Profile

OVERTAKEN, WRONG_VICTIM, UNDONE, PASSED_OVER = "overtaken", "wrong-victim", "undone", "passed-over"
NEEDLESS, KEPT_WAITING, SHORT_CHUNK = "needless-preemption", "kept-waiting", "short-chunk"
OVERRUN, LOST_DRAFTS = "needless-step", "lost-drafts"
_MOST_COMPARED = 64  # of a long queue, so that a step's cost does not grow with it


class OutOfTurn(NamedTuple):
    kind: str
    wronged: Request
    favoured: Request | None = None


class SchedulingOrder:
    def __init__(self, profile: Profile, in_phase: dict[Phase, dict[Request, None]]) -> None:
        self._profile, self._in_phase = profile, in_phase
        self._by_priority = profile.policy == "priority"
        self._admissions = 0
        self._caches = caches_of(profile)
        self._decoded_to: dict[Request, int] = {}  # of the latest victims
        # Mamba's chunks end on block boundaries, so less than a block of budget may be of no use.
        self._least_chunk = max(
            group.block_size if group.kind == "moving state" else 1 for group in profile.groups
        )

    def of_preemption(self, victim: Request, reached: int) -> Iterator[OutOfTurn]:
        self._decoded_to = {victim: reached} if victim.phase is Phase.DECODE else {}
        if not victim.call.facts.resumable:
            others = (each for each in self._running() if not each.call.facts.resumable)
            last = max(islice(others, _MOST_COMPARED), key=self._seniority, default=victim)
            if self._seniority(last) > self._seniority(victim):
                yield OutOfTurn(WRONG_VICTIM, victim, last)

    def of_admissions(self, admitted: list[Request], decision: int) -> Iterator[OutOfTurn]:
        """Before their phases change."""
        # Some releases tell the worker of new requests first, whatever their order of admission.
        is_ordered = len({bool(request.preemptions) for request in admitted}) == 1
        self._admissions += 1
        for request in admitted:
            request.place = self._admissions = self._admissions + is_ordered
            if request.preempted_in == decision:
                yield OutOfTurn(UNDONE, request)
        profile = self._profile
        if profile.reorders_queue or profile.connector or profile.has_drafter_cache:
            return
        queues = self._in_phase[Phase.PREEMPTED], self._in_phase[Phase.WAITING]
        plain = [each for each in admitted if self._waits_plainly(each, decision)]
        chosen = set(admitted)
        for left in islice((r for r in chain(*queues) if r not in chosen), _MOST_COMPARED):
            if plain and self._waits_plainly(left, decision) and self._is_ahead(left, plain[-1]):
                yield OutOfTurn(OVERTAKEN, left, plain[-1])
                return

    def of_victims(self, victims: tuple[Request, ...], free: int) -> Iterator[OutOfTurn]:
        """`free` is what the decision would have left, had it taken no victim's blocks."""
        profile, (victim, *others) = self._profile, victims
        is_exact = not (profile.lookahead or profile.connector or profile.matches_inside_blocks)
        if is_exact and not others and victim in self._decoded_to and victim.preemptions == 1:
            reached = self._decoded_to.pop(victim)
            if sum(reached % cache.block_size == 0 for cache in self._caches) <= free:
                yield OutOfTurn(NEEDLESS, victim)

    def of_work(self, request: Request, work: Work, skips_drafts: bool) -> Iterator[OutOfTurn]:
        if (facts := request.call.facts).resumable or request.call.is_shortened:
            return
        # Once this step has sampled, and if every draft is accepted.
        answered = work.start + work.length + 1 - facts.prompt
        if answered > facts.max_tokens and not self._profile.speculates:
            yield OutOfTurn(OVERRUN, request)
        is_plain = not (request.preemptions or facts.prefill)
        if skips_drafts and is_plain and 0 < answered < facts.max_tokens:
            yield OutOfTurn(LOST_DRAFTS, request)

    def of_batch(
        self, batch: tuple[Work, ...], admitted: list[Request], free: int
    ) -> Iterator[OutOfTurn]:
        """For a decision that neither preempted nor was paused, and left so many blocks."""
        profile = self._profile
        spent = sum(work.length for work in batch) + profile.lookahead * (len(batch) + 1)
        if (
            spare := profile.token_budget - spent
        ) < self._least_chunk or profile.lets_requests_rest:
            return
        works = {work.name: work for work in batch}
        yield from self._passed_over(works, free)
        yield from self._kept_waiting(admitted, spare, free)
        for request in self._in_phase[Phase.DECODE] if profile.always_drafts else ():
            if (work := works.get(request.name)) and self._lacks_drafts(request, work):
                yield OutOfTurn(LOST_DRAFTS, request)
        if self._least_chunk == 1 and not profile.has_drafter_cache:
            for request in chain(self._in_phase[Phase.PREFILL], admitted):
                if (work := works.get(request.name)) and self._is_short(request, work):
                    yield OutOfTurn(SHORT_CHUNK, request)

    def _lacks_drafts(self, request: Request, work: Work) -> bool:
        facts, profile = request.call.facts, self._profile
        end = min(facts.prompt + facts.max_tokens, profile.max_model_len)
        has_room = work.start + profile.lookahead + 2 < end and profile.chunk > 1
        is_plain = not (request.preemptions or facts.resumable or facts.grammar)
        return has_room and is_plain and not work.drafts

    def _is_short(self, request: Request, work: Work) -> bool:
        call = request.call
        end = min(call.context, self._profile.max_model_len - 1)
        is_cut = work.start + work.length < end and work.length < self._profile.chunk
        return is_cut and not (call.facts.images or call.facts.resumable)

    def _kept_waiting(self, admitted: list[Request], spare: int, free: int) -> Iterator[OutOfTurn]:
        """Only where all that wait are plain, and whichever is first would fit."""
        profile, phases = self._profile, self._in_phase
        waiting = phases[Phase.WAITING]
        rows = len(phases[Phase.DECODE]) + len(phases[Phase.PREFILL]) + len(admitted)
        if not len(admitted) < len(waiting) <= _MOST_COMPARED or rows >= profile.max_num_seqs:
            return
        if profile.holds_admissions_back or profile.has_drafter_cache or profile.reorders_queue:
            return
        if phases[Phase.PREEMPTED] or phases[Phase.AWAITING] or phases[Phase.COMPILING]:
            return
        left = [each for each in waiting if each not in admitted]
        if all(self._fits(each, spare, free) for each in left):
            yield OutOfTurn(KEPT_WAITING, left[0])

    def _fits(self, request: Request, spare: int, free: int) -> bool:
        facts, profile = request.call.facts, self._profile
        has_clip = any(isinstance(cache, CrossAttention) for cache in self._caches)
        if facts.adapter or facts.grammar or facts.insets or facts.resumable or has_clip:
            return False
        # A hit on a state that this very step computes is put off.
        has_budget = facts.prompt + profile.lookahead <= spare
        if not has_budget or (
            self._least_chunk > 1 and facts.prompt > (profile.match_unit or self._least_chunk)
        ):
            return False
        return free >= self._most_blocks(request, facts.prompt)

    def _passed_over(self, names: Container[str], free: int) -> Iterator[OutOfTurn]:
        profile = self._profile
        for request in self._running():
            facts = request.call.facts
            last = min(facts.prompt + facts.max_tokens, profile.max_model_len) - 1
            # Some releases keep the last position for a sampled token. That stall is `progress`'s.
            last = min(facts.prompt, profile.max_model_len - 1) if profile.pools else last
            is_plain = not (facts.resumable or facts.images)
            if request.name not in names and is_plain and request.reached < last:
                # It may be behind one that waits for blocks.
                if all(self._blocks_for_a_step(each) <= free for each in self._running()):
                    yield OutOfTurn(PASSED_OVER, request)
                return

    def _blocks_for_a_step(self, request: Request) -> int:
        """At most."""
        profile = self._profile
        is_decoding = request.phase is Phase.DECODE and not request.preemptions
        tokens = 1 + profile.lookahead if is_decoding else profile.token_budget
        return self._most_blocks(request, tokens)

    def _most_blocks(self, request: Request, tokens: int) -> int:
        """That it may take, to compute so many more."""
        return sum(
            -(-(tokens + self._profile.lookahead) // cache.block_size) + 1
            if cache.grows
            else cache.most_blocks(request)
            for cache in self._caches
        )

    def _running(self) -> Iterable[Request]:
        return chain(self._in_phase[Phase.DECODE], self._in_phase[Phase.PREFILL])

    def _seniority(self, request: Request) -> tuple[float, ...]:
        """The greatest is the first to go."""
        call = request.call
        if not self._by_priority:
            return (request.place,)
        # The prompts of one HTTP request arrive together, and vLLM may take them in any order.
        return call.facts.priority, request.arrival or call.number

    def _waits_plainly(self, request: Request, decision: int) -> bool:
        """vLLM steps over others on purpose, and over one whose last output is still to come."""
        facts = request.call.facts
        is_settled = not request.preemptions or (
            decision - request.preempted_in > self._profile.in_flight
        )
        return is_settled and not (
            facts.adapter or facts.grammar or facts.images or facts.resumable
        )

    def _is_ahead(self, one: Request, other: Request) -> bool:
        if self._by_priority:
            return self._seniority(one) < self._seniority(other)
        # A preempted request goes back to the front, where arrival no longer counts.
        if one.preemptions or other.preemptions:
            return not other.preemptions
        return one.call.number < other.call.number
