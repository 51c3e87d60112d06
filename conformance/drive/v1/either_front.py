"""What the adapters of V1's two fronts do alike."""

from collections.abc import Callable
from typing import Any

from vllm.v1.engine.output_processor import OutputProcessor
from vllm.v1.metrics.loggers import StatLoggerManager

from conformance.drive.adapter import Adapter
from conformance.drive.setup import Setup
from conformance.drive.v1 import front, images
from conformance.drive.v1.front_state import Adapters, watch_loggers
from conformance.observation.events import Event, Metrics, Shown
from conformance.observation.plain import as_plain
from conformance.observation.tokens import Tokens
from conformance.probes.v1 import statistics
from conformance.probes.v1.worker import WorkerOptions
from conformance.trace.ops import Add, CallMethod, Pause
from conformance.trace.surface import CALLS


class V1Adapter(Adapter):
    _engine: Any
    _recipes: dict[type, Callable[[], Any]]

    def __init__(self, setup: Setup, options: WorkerOptions) -> None:
        super().__init__()
        self._adapters, self._renders = Adapters(), images.renders(setup)
        self._outputs.is_shown = options.is_shown
        self._made_anew: tuple[type, ...] = (OutputProcessor,)
        if setup.settings.get("disable_log_stats") is False:
            self._made_anew += (StatLoggerManager,)

    def _renew_front(self) -> None:
        self._engine.output_processor = self._recipes[OutputProcessor]()
        if StatLoggerManager in self._recipes:
            self._engine.logger_manager = self._recipes[StatLoggerManager]()
            watch_loggers(self._engine.logger_manager, self._note_logged, self._outputs.is_shown)
        front.restart_suffixes()

    def _note_logged(self, event: Event) -> None:
        self.events.append(event)

    def _prompt_of(self, tokens: Tokens, add: Add) -> dict[str, object]:
        return front.prompt_of(tokens, add, self._engine, self._renders)

    def _before_core_pauses(self, op: Pause) -> None:
        """The front end's own calls empty its images with the core's, and so must we."""
        if op.clear_cache and self._renders:
            self._engine.renderer.clear_mm_cache()

    def _call_method(self, op: CallMethod) -> Any:
        return getattr(self._engine, op.method)(*CALLS[op.method].arguments)

    def _note_answer(self, method: str, answer: Any) -> None:
        if method == "get_metrics":
            metrics = answer if type(answer) is Metrics else statistics.metrics_in(answer)
            self.events.append(metrics)
            answer = metrics.values
        if self._outputs.is_shown and method != "get_tokenizer":
            self.events.append(Shown("answer", {method: as_plain(answer)}))
