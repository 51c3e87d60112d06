"""Empty V1's core between two examples, and keep its model."""

from collections.abc import Callable
from typing import Any

from conformance.drive.v1.grammars import HeldCompiler
from conformance.errors import LeftUnfit
from conformance.probes.names import has
from conformance.probes.v1.core import CoreProbe
from conformance.trace.ops import FailCopy


class Emptier:
    """The first example has the scheduler that vLLM made. Each later one has one made alike."""

    def __init__(self, core: Any, new_scheduler: Callable[[], Any], probe: CoreProbe) -> None:
        self._core, self._new_scheduler, self._probe = core, new_scheduler, probe
        self._is_used = self._has_failing_copy = False
        self._unset: list[str] = []
        self._weight_version = has("EngineCore.set_weight_version") and core.get_weight_version()
        self.compiler = HeldCompiler(core)

    def fail_copy(self, op: FailCopy) -> None:
        self._has_failing_copy = True
        self._core.model_executor.collective_rpc("fail_next_copy", args=(op.loads, op.lasting))

    def empty(self) -> None:
        core = self._core
        if not self._is_used:
            self._unset = [name for name, value in vars(core).items() if value is None]
        elif left := [name for name in self._unset if getattr(core, name) is not None]:
            # Such as a step that waits for its grammar. The supervisor then starts the engine anew.
            raise LeftUnfit(f"the last example has left the core's {', '.join(left)}")
        else:
            while core.batch_queue:
                core.batch_queue.pop()[0].result()
            if core.model_executor.is_sleeping:
                core.model_executor.wake_up()
            core.resume_scheduler()
            if has("EngineCore.set_weight_version"):
                core.set_weight_version(self._weight_version)
            if self._has_failing_copy:
                self._has_failing_copy = False
                core.model_executor.collective_rpc("fail_no_copy")
            core.aborts_queue.queue.clear()
            core.num_executed_steps = 0
            core.scheduler.shutdown()
            core.scheduler = self._new_scheduler()
            if core.scheduler.connector:
                # It counts the workers that have reported each transfer.
                core.model_executor.init_kv_output_aggregator(core.scheduler.connector)
            self._probe.watch_scheduler()
        self.compiler.shutdown()
        self._probe.workers.reset()
        if self._is_used and core.scheduler.connector:
            core._set_kv_connector_handshake_metadata()
        self._is_used = True
