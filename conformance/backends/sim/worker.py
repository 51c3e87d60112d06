"""A worker that starts as the `cpu` backend's does, and then computes nothing."""

from typing import Any

from conformance.backends.cpu_v1.worker import StandInWorker
from conformance.backends.sim.runner import SimRunner


class SimWorker(StandInWorker):
    model_runner: Any

    def initialize_from_config(self, kv_cache_config: Any) -> None:
        self.cache_config.num_gpu_blocks = kv_cache_config.num_blocks
        self.model_runner = SimRunner(self.vllm_config, self.model_runner.get_model())

    def next_kv_transfer_poll_time(self) -> None:
        """There is no connector."""

    def execute_model(self, scheduler_output: Any) -> Any:
        return self.model_runner.execute_model(scheduler_output)

    def sample_tokens(self, grammar_output: object) -> Any:
        return self.model_runner.sample_tokens()

    def reset_mm_cache(self) -> None:
        """There is no encoder."""

    def shutdown(self) -> None:
        """There is no device memory to give back."""
