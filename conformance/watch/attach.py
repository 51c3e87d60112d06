"""Have each scheduler, worker and front end of this process watched, from its first request on."""

import os
import runpy
import sys
from collections.abc import Callable
from functools import cache, wraps
from typing import Any

from conformance.probes import names, renames
from conformance.watch import PATCH_VARIABLE
from conformance.watch.guard import Guard
from conformance.watch.reporter import reporter

_WATCHER = "_conformance_watcher"  # the attribute in which each of vLLM's objects has its own


@cache
def attach() -> None:
    if spelled := os.environ.get(PATCH_VARIABLE):
        path, _, argument = spelled.partition("::")
        runpy.run_path(path, {"ARGUMENT": argument}, run_name="__patch__")
    reporter().save()
    Guard("every probe").run(_attach)


def _attach() -> None:
    names.refuse_when_asked()
    renames.install(names.given(), names.current())
    for probe, hook in {
        "the scheduler's probe": _hook_schedulers,
        "the worker's probe": _hook_workers,
        "the front end's probe": _hook_front_ends,
        "the metrics": _hook_metrics,
    }.items():
        Guard(probe).run(hook, probe)


def _is_new(owner: object) -> bool:
    return _WATCHER not in vars(owner)


def _hook_schedulers(probe: str) -> None:
    from vllm.v1.core.sched.scheduler import Scheduler
    from vllm.v1.engine.core import EngineCore

    from conformance.watch import by_hand
    from conformance.watch.scheduler import WatchedScheduler

    def watch(scheduler: Any, core: Any) -> None:
        guard = vars(scheduler)[_WATCHER]
        if "PYTEST_CURRENT_TEST" in os.environ and not by_hand.is_vllms_own(scheduler):
            by_hand.set_aside(guard, "replaced a part of them")
        elif not by_hand.is_unused(scheduler):
            by_hand.set_aside(guard, "changed their state directly")
        elif core:
            reporter().leave_stack_on_a_crash()
            WatchedScheduler(scheduler, core, guard)
        else:
            by_hand.Rules(scheduler, WatchedScheduler(scheduler, None, guard), guard)

    def begin(scheduler: Any, core: Any = None) -> None:
        guard = vars(scheduler)[_WATCHER] = Guard(probe)
        guard.run(watch, scheduler, core)

    def adding(core: Any, *_: object, **__: object) -> None:
        if isinstance(core, EngineCore) and _is_new(core.scheduler):
            begin(core.scheduler, core)

    Guard(probe).intercept(EngineCore, "add_request", adding)
    if "pytest" not in sys.modules:
        return
    original = Scheduler.add_request

    @wraps(original)
    def add_request(scheduler: Any, request: Any) -> Any:
        if type(scheduler).add_request is add_request and _is_new(scheduler):
            begin(scheduler)
            # Through the probes, which are now on it.
            return scheduler.add_request(request)
        return original(scheduler, request)

    Scheduler.add_request = add_request


def _to_own_watcher(
    probe: str, make: Callable[[Any], object], hook: Callable[..., Any]
) -> Callable[..., Any]:
    """For a class's method: pass each call to that object's watcher, under that one's guard."""

    def enter(owner: Any, *args: Any, **kwargs: Any) -> Any:
        if _is_new(owner):
            guard = Guard(probe)
            vars(owner)[_WATCHER] = guard, guard.run(make, owner)
        guard, watcher = vars(owner)[_WATCHER]
        leave = watcher and guard.run(hook, watcher, owner, *args, **kwargs)
        return leave and guard(leave)

    return enter


def _hook_workers(probe: str) -> None:
    from vllm.v1.worker.worker_base import WorkerWrapperBase

    from conformance.watch.worker import WatchedWorker

    def make(wrapper: Any) -> WatchedWorker | None:
        reporter().leave_stack_on_a_crash()
        if "req_states" in vars(wrapper.worker.model_runner):
            return WatchedWorker(wrapper.worker)
        reporter().note("a worker's rows are not checked, as only the V2 model runner's are known")
        return None

    def executing(watcher: WatchedWorker, _: object, scheduler_output: Any) -> Any:
        return watcher.executing(scheduler_output)

    enter = _to_own_watcher(probe, make, executing)
    Guard(probe).intercept(WorkerWrapperBase, "execute_model", enter)


def _hook_front_ends(probe: str) -> None:
    from vllm.v1.engine.output_processor import OutputProcessor

    from conformance.watch.front_end import WatchedFrontEnd

    for method, hook in {
        "add_request": WatchedFrontEnd.adding,
        "process_outputs": WatchedFrontEnd.processing,
        "abort_requests": WatchedFrontEnd.aborting,
    }.items():
        enter = _to_own_watcher(probe, lambda _: WatchedFrontEnd(), hook)  # type: ignore[arg-type]
        Guard(probe).intercept(OutputProcessor, method, enter)


def _hook_metrics(_: str) -> None:
    from conformance.watch import metrics

    metrics.publish()
