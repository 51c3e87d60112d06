"""Drive `AsyncLLM` over several data-parallel ranks.

One operation may move several ranks, or none. So it is observed in parts, each of which is one call
to one rank. A step that waits in a collective is observed once the other ranks have let it end.
"""

import asyncio
import pickle
from collections import deque
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from vllm.v1.engine import EngineCoreRequestType

from conformance.drive.setup import Setup
from conformance.drive.topology import ranks_in
from conformance.drive.v1.async_front import AsyncAdapter
from conformance.drive.v1.core_control import CALL
from conformance.drive.v1.ranks.balancer import Balancer
from conformance.drive.v1.ranks.coordinator import Coordinator
from conformance.drive.v1.ranks.rank_control import RankControl, Report
from conformance.errors import EngineError
from conformance.observation.calls import (
    FROM_COORDINATOR,
    FROM_FRONT,
    FROM_OPERATOR,
    TO_COORDINATOR,
    TO_FRONT,
)
from conformance.observation.events import Called, Event, Failed, Observation, Received
from conformance.observation.ranks import IDLE, READY, RanksSeen, RankState
from conformance.observation.snapshot import Census, Snapshot, joined
from conformance.observation.tokens import Tokens
from conformance.probes.hooks import watch
from conformance.probes.v1.worker import WorkerOptions
from conformance.trace.ops import (
    Add,
    DelayMessages,
    Deliver,
    DeliverMessages,
    ForEveryRank,
    Op,
    Pause,
    Step,
    as_call,
)

# It polls by the clock until the wave has ended, which only the trace can bring about.
_NEVER_RETURNS = "wait_for_requests_to_drain"


@dataclass
class _Rank:
    number: int
    snapshot: Snapshot = Snapshot((), ())  # noqa: RUF009
    state: RankState = RankState(IDLE, False, False, 0)  # noqa: RUF009
    doing: Op | None = None  # what it has begun, and has not been observed to end
    events: list[Event] = field(default_factory=list)
    failure: Failed | None = None
    has_mail: bool = False  # the front end has sent it something since it last reported
    has_call: bool = False
    for_coordinator: deque[bytes] = field(default_factory=deque)
    outputs: list[Any] = field(default_factory=list)  # on their way to the front end


class _RankFailed(Exception):
    pass


class RanksAdapter(AsyncAdapter):
    _control = RankControl
    _first_mailed: _Rank | None = None  # in this call
    _call_of_operator: Op | None  # the latest
    _calling: asyncio.Future[Any] | None

    def __init__(self, setup: Setup, base: dict[str, object], options: WorkerOptions) -> None:
        self._ranks: list[_Rank] = [_Rank(number) for number in range(ranks_in(setup.settings))]
        self._rank = self._ranks[0]  # the one that is being observed
        super().__init__(setup, base, options)
        methods = tuple(each for each in self.profile.methods if each != _NEVER_RETURNS)
        self.profile = self.profile._replace(ranks=len(self._ranks), methods=methods)
        self._run(self._ask_all("take_over"))
        self._balancer = Balancer(self._client)
        self._run(self._balancer.connect())
        self._coordinator: Coordinator | None = None
        watch(self._client, "_send_input_message", before=self._note_mail)

    def turn_to(self, engine: int) -> "RanksAdapter":
        self._rank = self._ranks[engine]
        return self

    def close(self) -> None:
        self._balancer.close()
        super().close()

    def apply(self, op: Op, tokens: Tokens) -> Observation:
        parts: list[Observation] = []
        if isinstance(op, Step | Deliver | DelayMessages | DeliverMessages | ForEveryRank):
            beginning = self._begin(op)
        else:
            parts.append(self._observed(op, tokens))
            beginning = asyncio.sleep(0)
        rank: _Rank | None
        try:
            self._run(beginning)
            while all(part.snapshot for part in parts) and (rank := self._run(self._next_done())):
                self._rank, done, rank.doing = rank, rank.doing, None
                parts.append(self._observed(done or DeliverMessages(), ()))
        except Exception as error:  # noqa: BLE001 - of the coordinator, or a rank has died
            parts.append(Observation((Called(as_call(op)), self._failure(error)), None))
        if not parts:
            parts.append(Observation((Called(DeliverMessages()),), self._ranks[0].snapshot))
        *earlier, last = parts
        return last._replace(earlier=tuple(earlier), ranks=self._as_it_stands())

    async def _census_of_cores(self) -> Census:
        return joined(await self._ask_all("census"))

    def _observed(self, op: Op, tokens: Tokens) -> Observation:
        seen, number = super().apply(op, tokens), self._rank.number
        if isinstance(op, Add) and (seen.snapshot is None or Failed not in map(type, seen.events)):
            self._homes[op.id] = number
        events = (e for e in seen.events if type(e) is not Received or self._homes[e.id] == number)
        return seen._replace(events=tuple(events), rank=number)

    async def _begin(self, op: Op) -> None:
        match op:
            case Step():
                for rank in self._ranks if op.rank is None else [self._ranks[op.rank]]:
                    if not rank.state.is_blocked:
                        rank.doing = Step(hold=op.hold)
                    if rank.state.at == READY:
                        await self._go_on(rank, steps=True)
            case Deliver():
                await self._deliver(op.link, self._ranks[op.rank])
            case DelayMessages():
                self._is_delaying = True
            case DeliverMessages():
                self._is_delaying, self._awaits_heartbeat = False, True
            case _ if isinstance(op, ForEveryRank):
                self._call_of_operator = op
                self._calling = asyncio.ensure_future(self._operate(op))
                self._background += [self._calling] * isinstance(op, Pause)
                await self._come_to_rest()
                for rank in self._ranks:
                    # A call that the front end answers or refuses itself is observed all the same.
                    rank.doing = None if rank.has_call else op

    async def _next_done(self) -> _Rank | None:
        """Let all go on that the trace does not hold, until a rank has something to observe."""
        while not any(rank.failure for rank in self._ranks):
            await self._come_to_rest()
            places = {(rank.state.at, rank.state.collective) for rank in self._ranks}
            if len(places) == 1 and self._ranks[0].state.is_blocked:
                await asyncio.gather(*map(self._go_on, self._ranks))
                continue
            free = [rank for rank in self._ranks if not rank.state.is_blocked]
            is_awaited = not isinstance(self._call_of_operator, Pause)
            # Each rank's part in a call ends as the caller hears, so all must have had it first.
            if is_awaited and (called := [rank for rank in free if rank.has_call]):
                await self._deliver(FROM_OPERATOR, called[0])
            elif done := [rank for rank in free if rank.doing or rank.events]:
                return done[0]
            elif mailed := [rank for rank in free if rank.has_mail]:
                await self._go_on(mailed[0], requests=True)
            elif not self._is_delaying and (links := self._in_transit_now()):
                await self._deliver(links[0][0], self._ranks[links[0][1]])
            elif self._awaits_heartbeat and self._coordinator:
                self._awaits_heartbeat = False
                self._coordinator.time_out()
            else:
                return None
        return next(rank for rank in self._ranks if rank.failure)

    def _in_transit_now(self) -> list[tuple[str, int]]:
        """The links on which a message could arrive now."""
        coordinator = self._coordinator
        assert coordinator
        links = [(TO_COORDINATOR, rank.number) for rank in self._ranks if rank.for_coordinator]
        for rank in (each for each in self._ranks if not each.state.is_blocked):
            links += [(FROM_COORDINATOR, rank.number)] * bool(coordinator.to_ranks[rank.number])
            links += [(FROM_OPERATOR, rank.number)] * rank.has_call
        links += [(FROM_FRONT, 0)] * self._balancer.has_message()
        return links + [(TO_FRONT, 0)] * bool(coordinator.to_front or coordinator.has_news)

    async def _deliver(self, link: str, rank: _Rank) -> None:
        coordinator = self._coordinator
        assert coordinator
        if link == TO_COORDINATOR:
            coordinator.receive(rank.for_coordinator.popleft())
        elif link == FROM_FRONT:
            coordinator.receive(self._balancer.message(), from_front=True)
        elif link == FROM_COORDINATOR:
            await self._go_on(rank, told=[coordinator.to_ranks[rank.number].popleft()])
        elif link == FROM_OPERATOR:
            rank.doing = self._call_of_operator
            await self._go_on(rank, calls=True)
        else:
            if not coordinator.to_front:
                coordinator.time_out()
            await self._balancer.hear(coordinator.to_front.popleft())

    async def _go_on(
        self,
        rank: _Rank,
        requests: bool = False,
        calls: bool = False,
        told: Collection[object] = (),
        steps: bool = False,
    ) -> None:
        rank.has_mail &= not requests
        self._take_report(rank, await self._ask_one(rank, "go_on", requests, calls, told, steps))

    def _take_report(self, rank: _Rank, report: Report) -> None:
        if isinstance(report.failure, EngineError):
            raise report.failure
        rank.state, rank.has_call = report.state, report.has_call
        rank.snapshot = report.snapshot or rank.snapshot
        rank.failure = rank.failure or report.failure
        rank.events += report.events
        rank.for_coordinator += report.for_coordinator

    def _as_it_stands(self) -> RanksSeen:
        calling = self._calling
        has_answer = calling and calling.done() and not calling.exception()
        return RanksSeen(
            tuple(rank.state for rank in self._ranks),
            tuple(self._in_transit_now()),
            bool(calling and not calling.done()),
            calling.result() is True if calling and has_answer else None,
            self._balancer.loads,
            self._client.dp_engines_running(),
        )

    # What follows is how `AsyncAdapter` makes one call, here to the rank that is being observed.

    async def _act(self, op: Op, tokens: Tokens) -> None:
        if isinstance(op, ForEveryRank):
            calling = self._calling
            assert calling
            if calling.done() and (error := calling.exception()):
                raise error
            self._note_operated(op, calling.result() if calling.done() else None)
        elif not isinstance(op, DeliverMessages):
            self._first_mailed = None
            await super()._act(op, tokens)
            await self._come_to_rest()
            if isinstance(op, Add):
                self._rank = self._first_mailed or self._rank

    async def _ask(self, method: str, *arguments: object) -> Any:
        rank = self._rank
        if method == "attach":
            return (await self._ask_all(method, *arguments))[0]
        if method not in ("step", "observe") or arguments == (True,):
            return await self._ask_one(rank, method, *arguments)
        if rank.has_mail and not (rank.failure or rank.state.is_blocked):
            await self._go_on(rank, requests=True)
        if rank.failure:
            raise _RankFailed
        events, rank.events = rank.events, []
        return events, rank.snapshot

    async def _ask_one(self, rank: _Rank, method: str, *arguments: object) -> Any:
        engine, message = self._client.core_engines[rank.number], pickle.dumps((method, arguments))
        call = self._client._call_utility_async(CALL, message, engine=engine)
        return pickle.loads(await self._while_alive(call))

    async def _ask_all(self, method: str, *arguments: object) -> list[Any]:
        return await asyncio.gather(*(self._ask_one(r, method, *arguments) for r in self._ranks))

    def _note_mail(self, message: tuple[Any, ...], engine: bytes) -> None:
        rank = self._ranks[int(self._client.core_engines.index(engine))]
        if message[0] != EngineCoreRequestType.UTILITY.value:
            rank.has_mail = True
            self._first_mailed = self._first_mailed or rank
        elif CALL.encode() not in bytes(message[1]):
            rank.has_call = True

    def _before_send(self, request: Any) -> None:
        if self.profile.pools:
            # `encode` takes no rank, and the balancer could have picked this one.
            request.data_parallel_rank = self._streams[request.external_req_id].add.rank
        super()._before_send(request)

    def _hand_over_outputs(self) -> None:
        for outputs in self._in_transit:
            self._ranks[outputs.engine_index].outputs.append(outputs)
        self._in_transit.clear()
        while self._rank.outputs:
            self._hand_over(self._rank.outputs.pop(0))

    def _snapshot(self) -> Snapshot:
        return self._rank.snapshot

    def _cores_failure(self) -> Failed | None:
        rank = self._rank
        self.events += rank.events
        rank.events, failure, rank.failure = [], rank.failure, None
        return failure

    async def _reset_cores(self) -> None:
        if self._coordinator:
            self._coordinator.close()
        self._coordinator = Coordinator(len(self._ranks), bool(self.profile.wave_interval))
        self._ranks = [_Rank(rank.number) for rank in self._ranks]
        self._rank = self._ranks[0]
        for rank, report in zip(self._ranks, await self._ask_all("restart"), strict=True):
            self._take_report(rank, report)
        _, self._seen = await self._ask_one(self._rank, "observe", True)
        self._balancer.forget()
        self._homes: dict[str, int] = {}
        self._call_of_operator = self._calling = None
        self._is_delaying = self._awaits_heartbeat = False

    async def _from_every_core(self, call: Any) -> Any:
        answer = asyncio.ensure_future(call)
        await self._come_to_rest()
        for rank in self._ranks:
            await self._go_on(rank, requests=True, calls=True)
            rank.events.clear()
        return await self._while_alive(answer)
