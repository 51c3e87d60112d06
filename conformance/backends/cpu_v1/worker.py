"""vLLM's GPU worker, less the steps that prepare and measure a GPU."""

import contextlib
import gc
from types import SimpleNamespace
from typing import Any

import torch
from vllm.distributed import parallel_state
from vllm.distributed.kv_transfer import ensure_kv_transfer_shutdown
from vllm.model_executor.layers.fused_moe import layer as experts_layer
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.platforms import current_platform
from vllm.utils.torch_utils import set_random_seed
from vllm.v1.worker.gpu import model_runner
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.gpu_worker import Worker, init_worker_distributed_environment
from vllm.v1.worker.worker_base import CompilationTimes
from vllm.v1.worker.workspace import init_workspace_manager

from conformance.backends.cpu_v1 import block_copies, graphs, simple_offload, transfers
from conformance.backends.patching import replace
from conformance.probes.names import has
from conformance.probes.stand_in_errors import Lacks

_DEFAULT_POOL_REQUESTS = 4
_INDEXERS = ("Indexer", "SparseAttnIndexer")  # DeepSeek V3.2's, which have a stand-in


def _refuse_experts_with_adapters(runner: Any) -> None:
    adapt = runner.load_lora_model

    def load_lora_model(model: Any, *arguments: object) -> Any:
        if any(name.endswith(".experts") for name, _ in model.named_modules()):
            raise Lacks("enable_lora", "the cpu kernels for experts take no adapters")
        return adapt(model, *arguments)

    runner.load_lora_model = load_lora_model


def _keep_all_experts() -> None:
    """No token goes to another rank, so each has the model that a single engine has."""
    replace(experts_layer, get_dp_group=lambda: SimpleNamespace(world_size=1))
    nothing = SimpleNamespace(support_fault_tolerance=False)
    replace(model_runner, get_ep_all2all_manager=lambda: nothing)


class StandInWorker(Worker):
    computes = True

    def init_device(self) -> None:
        # Frees the engine before this one, which is full of reference cycles.
        # One that was refused half-way leaves its connector, which vLLM would use again.
        ensure_kv_transfer_shutdown()
        gc.collect()
        self.device = torch.device("cpu")
        if self.vllm_config.kv_transfer_config:
            transfers.install()
            self.fail_no_copy()
            if "SimpleCPUOffloadConnector" in str(self.vllm_config.kv_transfer_config):
                simple_offload.install()
        if self.parallel_config.data_parallel_size > 1:
            _keep_all_experts()
        if self.model_config.is_moe and parallel_state._EP is None:
            # Engines share their process groups, and a dense model has made none for experts.
            parallel_state.destroy_model_parallel()
        init_worker_distributed_environment(
            self.vllm_config,
            self.rank,
            self.distributed_init_method,
            self.local_rank,
            current_platform.dist_backend,
        )
        set_random_seed(self.model_config.seed)
        if has("Worker._init_workspace_and_model_runner"):
            self._init_workspace_and_model_runner()
        else:
            init_workspace_manager(self.device)
            self.model_runner = GPUModelRunner(self.vllm_config, self.device)

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        if self.computes and self.lora_config:
            _refuse_experts_with_adapters(self.model_runner)
        is_eager = self.model_config.enforce_eager
        with contextlib.nullcontext() if is_eager else graphs.uncompiled(self.vllm_config):
            super().load_model(*args, **kwargs)
        if not self.computes:
            return
        # Importing the kernels takes time, which `sim` need not spend.
        from conformance.backends.cpu_v1.kernels import STATE_LAYERS, TAKE_NO_DRAFTS, install_for

        for layer in self.get_model().modules():
            install_for(kind := type(layer).__name__)
            if self.speculative_config and kind in TAKE_NO_DRAFTS:
                raise Lacks("speculative_config", f"the cpu kernels for {kind} take no drafts")
            lacks_state = isinstance(layer, MambaBase) and kind not in STATE_LAYERS
            if lacks_state or (kind.endswith("Indexer") and kind not in _INDEXERS):
                raise NotImplementedError(
                    f"the cpu backend has no kernels for this model's {kind}; "
                    "the sim backend needs none"
                )

    def initialize_from_config(self, kv_cache_config: Any) -> None:
        super().initialize_from_config(kv_cache_config)
        for cache in self.model_runner.kv_caches if block_copies.HAS_CUDA_BRANCH else ():
            transfers.allow_copies(cache)

    def execute_model(self, scheduler_output: Any) -> Any:
        transfers.next_step()
        return super().execute_model(scheduler_output)

    def fail_next_copy(self, loads: bool, lasting: bool) -> None:
        transfers.failing[loads] = lasting or transfers.failing.get(loads, False)

    def fail_no_copy(self) -> None:
        transfers.failing.clear()

    def sleep(self, level: int = 1) -> None:
        """A device gives the caches' memory back. At level 1 the weights return as they were."""
        with torch.inference_mode():
            for cache in self.model_runner.kv_caches:
                cache.zero_()

    def discard(self, tags: object) -> None:
        self.sleep()

    def wake_up(self, tags: object = None) -> None:
        """No memory has to be mapped again."""

    def determine_available_memory(self) -> int:
        """Room for a few requests of the greatest length, unless the settings name a size."""
        if self.cache_config.kv_cache_memory_bytes:
            return int(self.cache_config.kv_cache_memory_bytes)
        if has("Worker.get_kv_cache_layer_configs"):
            layers = list(self.get_kv_cache_layer_configs().values())
            specs = [layer.spec for layer in layers]
        else:
            layers = specs = list(self.get_kv_cache_spec().values())
        longest = sum(layer.max_memory_usage_bytes(self.vllm_config) for layer in layers)
        one_block = sum(spec.page_size_bytes for spec in specs)
        # Mamba state does not grow with the length: leave each request a few blocks of its own.
        spare_blocks = 1 + 2 * self.scheduler_config.max_num_seqs
        room = torch.tensor(_DEFAULT_POOL_REQUESTS * longest + spare_blocks * one_block)
        # Stages share one pool, so one with few layers needs as many blocks as the others.
        torch.distributed.all_reduce(room, torch.distributed.ReduceOp.MAX)
        return int(room)

    def compile_or_warm_up_model(self) -> CompilationTimes:
        # vLLM's adapters in plain torch take no padding. With no graph captured, it runs eagerly.
        if self.computes and not (self.model_config.enforce_eager or self.lora_config):
            self.model_runner.capture_model()
        set_random_seed(self.model_config.seed)
        return CompilationTimes(language_model=0.0, encoder=0.0)

    def _maybe_get_memory_pool_context(self, tag: str) -> contextlib.nullcontext[None]:
        return contextlib.nullcontext()
