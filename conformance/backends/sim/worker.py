"""A worker that starts as the `cpu` backend's does, and then computes nothing."""

import inspect
from typing import Any

from vllm.distributed.kv_transfer import ensure_kv_transfer_shutdown

from conformance.backends.cpu_v1 import transfers
from conformance.backends.cpu_v1.worker import StandInWorker
from conformance.backends.sim.runner import SimRunner
from conformance.backends.sim.stamps import Stamps


class SimWorker(StandInWorker):
    computes = False
    model_runner: Any

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        # Layers that never run need no adapters, whose kernels this device lacks.
        self.model_runner.lora_config = None
        # Nor do they need memory, so a model of any size fits.
        self.vllm_config.load_config.device = "meta"
        super().load_model(*args, **kwargs)

    def initialize_from_config(self, kv_cache_config: Any) -> None:
        self.cache_config.num_gpu_blocks = kv_cache_config.num_blocks
        real, connector = self.model_runner, None
        if self.vllm_config.kv_transfer_config:
            # vLLM's own connector runs, and wants memory to copy.
            super().initialize_from_config(kv_cache_config)
            connector = real.kv_connector
        self.model_runner = SimRunner(self.vllm_config, real.get_model(), connector)
        if connector:
            # What it takes to make the connector anew between examples.
            wanted = {"kv_caches_by_layer", *inspect.signature(type(connector)).parameters}
            vars(self.model_runner).update((n, v) for n, v in vars(real).items() if n in wanted)
            if len(kv_cache_config.kv_cache_groups) == 1 and not kv_cache_config.has_mamba_layers:
                caches = real.kv_caches_by_layer
                self.model_runner.stamps = Stamps(caches, self.cache_config.block_size)

    def next_kv_transfer_poll_time(self) -> None:
        """A poll between steps would go by the clock, and a trace would not replay."""

    def execute_model(self, scheduler_output: Any) -> Any:
        transfers.next_step()
        return self.model_runner.execute_model(scheduler_output)

    def sample_tokens(self, grammar_output: object) -> Any:
        return self.model_runner.sample_tokens(grammar_output)

    def execute_dummy_batch(self) -> None:
        """A rank with no work runs one, to keep the others company."""
        self.model_runner.forget_batch()

    def probe_forward(self) -> None:
        """A health check runs the model once, and there is none to run."""

    def add_lora(self, lora_request: object) -> bool:
        """With no layers to adapt, there is always room."""
        return True

    def remove_lora(self, lora_id: int) -> bool:
        return True

    def pin_lora(self, lora_id: int) -> bool:
        return True

    def list_loras(self) -> set[int]:
        return set()

    def reset_mm_cache(self) -> None:
        """No encoder runs."""

    def reset_encoder_cache(self) -> None:
        """Nor is any output of one kept."""

    def shutdown(self) -> None:
        """There is no device memory to give back."""
        ensure_kv_transfer_shutdown()
