"""Whose turn it is: who should have been admitted, preempted or run in a decision."""

from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import NamedTuple

from conformance.model.caches import caches_of
from conformance.model.requests import Phase, Request
from conformance.observation.events import Work
from conformance.observation.profile import Profile

OVERTAKEN, WRONG_VICTIM, UNDONE, PASSED_OVER = "overtaken", "wrong-victim", "undone", "passed-over"
_MOST_COMPARED = 64  # of a long queue, so that a step's cost does not grow with it


class OutOfTurn(NamedTuple):
    kind: str
    wronged: Request
    favoured: Request | None = None


class Turns:
    def __init__(self, profile: Profile, in_phase: dict[Phase, dict[Request, None]]) -> None:
        self._profile, self._in_phase = profile, in_phase
        self._by_priority = profile.policy == "priority"
        self._admissions = 0
        # Mamba's chunks end on block boundaries, so less than a block of budget may be of no use.
        self._least_chunk = max(
            group.block_size if group.kind == "moving state" else 1 for group in profile.groups
        )

    def of_preemption(self, victim: Request) -> Iterator[OutOfTurn]:
        if not victim.call.add.resumable:
            others = (each for each in self._running() if not each.call.add.resumable)
            last = max(islice(others, _MOST_COMPARED), key=self._seniority, default=victim)
            if self._seniority(last) > self._seniority(victim):
                yield OutOfTurn(WRONG_VICTIM, victim, last)

    def of_admissions(self, admitted: list[Request], decision: int) -> Iterator[OutOfTurn]:
        """Before their phases change."""
        for request in admitted:
            request.place = self._admissions = self._admissions + 1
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

    def of_batch(self, batch: tuple[Work, ...], free: int) -> Iterator[OutOfTurn]:
        """For a decision that neither preempted nor was paused, and left so many blocks."""
        profile = self._profile
        spent = sum(work.length for work in batch) + profile.lookahead * (len(batch) + 1)
        if profile.token_budget - spent < self._least_chunk or profile.lets_requests_rest:
            return
        names = {work.name for work in batch}
        for request in self._running():
            add = request.call.add
            last = min(add.prompt + add.max_tokens, profile.max_model_len) - 1
            last = add.prompt if profile.pools else last
            is_plain = not (add.resumable or add.images)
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
        return sum(
            -(-(tokens + profile.lookahead) // cache.block_size) + 1
            if cache.grows
            else cache.most_blocks(request)
            for cache in caches_of(profile)
        )

    def _running(self) -> Iterable[Request]:
        return chain(self._in_phase[Phase.DECODE], self._in_phase[Phase.PREFILL])

    def _seniority(self, request: Request) -> tuple[int, int]:
        """The greatest is the first to go."""
        call = request.call
        return (call.add.priority, call.number) if self._by_priority else (0, request.place)

    def _waits_plainly(self, request: Request, decision: int) -> bool:
        """vLLM steps over others on purpose, and over one whose last output is still to come."""
        add = request.call.add
        is_settled = not request.preemptions or (
            decision - request.preempted_in > self._profile.in_flight
        )
        return is_settled and not (add.adapter or add.grammar or add.images or add.resumable)

    def _is_ahead(self, one: Request, other: Request) -> bool:
        if self._by_priority:
            return self._seniority(one) < self._seniority(other)
        # A preempted request goes back to the front, where arrival no longer counts.
        if one.preemptions or other.preemptions:
            return not other.preemptions
        return one.call.number < other.call.number
