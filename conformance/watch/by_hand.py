"""Tell a test that uses a scheduler as a core would from one that breaks the rules on purpose.

Only the first kind says anything of vLLM. A scheduler is set aside, whatever it does next, once
its test has changed its state directly, or has called it as no core and no worker would.
"""

import inspect
from collections import deque
from collections.abc import Sized
from typing import Any

from vllm.v1.core.sched.interface import SchedulerInterface

from conformance.watch.guard import Guard, Leaving
from conformance.watch.reporter import reporter
from conformance.watch.scheduler import WatchedScheduler

SET_ASIDE = "schedulers set aside, as a test "
_INTERFACE = [
    name
    for name, _ in inspect.getmembers(SchedulerInterface, inspect.isfunction)
    if not name.startswith("_")
]


def _outline(thing: object) -> list[object]:
    """Enough to tell that an attribute was assigned, or that a container has grown or shrunk."""
    return [
        value
        if type(value) in (int, float)
        else (id(value), isinstance(value, Sized) and len(value))
        for name, value in vars(thing).items()
        if not name.startswith("_conformance")
    ]


def is_vllms_own(scheduler: Any) -> bool:
    """Whether no part of it is a mock, or a function of the test's."""
    parts = (scheduler, scheduler.kv_cache_manager)
    kinds = [type(value) for part in parts for value in (part, *vars(part).values())]
    methods = [dict(inspect.getmembers(type(part), inspect.isfunction)) for part in parts]
    is_replaced = any(own.keys() & vars(part) for own, part in zip(methods, parts, strict=True))
    is_mocked = any(kind.__module__ == "unittest.mock" for kind in kinds)
    return type(scheduler).__module__.startswith("vllm.") and not (is_replaced or is_mocked)


def is_unused(scheduler: Any) -> bool:
    images = scheduler.encoder_cache_manager
    has_images = images.num_free_slots != images.cache_size
    return not (scheduler.requests or scheduler.finished_req_ids or has_images)


def set_aside(guard: Guard, why: str) -> None:
    guard.is_off = True
    reporter().count(f"{SET_ASIDE}{why}")


class Rules:
    def __init__(self, scheduler: Any, watched: WatchedScheduler, guard: Guard) -> None:
        self._scheduler, self._watched, self._guard = scheduler, watched, guard
        self._depth = 0
        self._decisions: deque[tuple[Any, list[object], set[str]]] = deque()
        self._added: set[str] = set()
        for method in _INTERFACE:
            guard.intercept(scheduler, method, self._entering(method))
        self._left = self._state()

    def _state(self) -> list[object]:
        scheduler = self._scheduler
        cache = scheduler.kv_cache_manager
        parts = (scheduler, cache, cache.block_pool, scheduler.encoder_cache_manager)
        parts += tuple(scheduler.requests.values())
        return [len(self._watched.events), *map(id, scheduler.running), *map(_outline, parts)]

    def _entering(self, method: str) -> Any:
        def enter(*args: Any, **kwargs: Any) -> Leaving | None:
            if self._depth:
                return None
            if why := self._breach(method, [*args, *kwargs.values()]):
                set_aside(self._guard, why)
                return None
            self._depth = 1
            return leave

        def leave(result: Any, error: BaseException | None) -> None:
            self._depth = 0
            if method == "schedule" and not error:
                requests = (self._scheduler.requests[name] for name in result.num_scheduled_tokens)
                chunked = {each.request_id for each in requests if each.is_prefill_chunk}
                self._decisions.append((result, _outline(result), chunked))
            self._left = self._state()

        return enter

    def _breach(self, method: str, arguments: list[Any]) -> str | None:
        if self._state() != self._left:
            return "changed their state directly"
        if method == "add_request":
            return self._of_add(*arguments)
        if method == "schedule" and len(self._decisions) >= self._watched.profile.in_flight:
            return "left decisions unanswered"
        return self._of_output(*arguments) if method == "update_from_output" else None

    def _of_add(self, request: Any) -> str | None:
        is_again = request.request_id in self._added and not request.resumable
        self._added.add(request.request_id)
        is_begun = request.num_computed_tokens or request.num_output_tokens
        if is_again or is_begun or not self._watched.profile.admits(request.num_prompt_tokens):
            return "added a request that no front end would"
        return None

    def _of_output(self, decision: Any, output: Any) -> str | None:
        made, outline, chunked = self._decisions.popleft() if self._decisions else (None, [], set())
        if id(decision) != id(made) or _outline(decision) != outline:
            return "answered a decision that was not the next"
        sampled = dict(zip(output.req_ids, output.sampled_token_ids, strict=False))
        for name in () if self._watched.profile.pools else decision.num_scheduled_tokens:
            most = 1 + len(decision.scheduled_spec_decode_tokens.get(name, ()))
            if len(sampled.get(name, ())) not in ((0,) if name in chunked else range(1, most + 1)):
                return "sampled what no worker would"
        return None
