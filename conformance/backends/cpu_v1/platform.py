"""What vLLM is told about the stand-in device."""

from importlib import import_module
from typing import Any

import torch
from vllm.platforms.interface import Platform, PlatformEnum

from conformance.backends.models import LATENT_ATTENTION
from conformance.probes.names import has


class StandInPlatform(Platform):
    # vLLM's own CPU platform takes other code paths than a GPU does, and needs another wheel.
    _enum = PlatformEnum.OOT
    device_name = "cpu"
    device_type = "cpu"
    dispatch_key = "CPU"
    dist_backend = "gloo"
    simple_compile_backend = "eager"

    @property
    def supported_dtypes(self) -> list[torch.dtype]:
        return [torch.float32]

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        if vllm_config.parallel_config.worker_cls == "auto":
            vllm_config.parallel_config.worker_cls = f"{__package__}.worker.StandInWorker"

    @classmethod
    def get_attn_backend_cls(
        cls, selected_backend: object, attn_selector_config: Any, *_: object, **__: object
    ) -> str:
        is_latent, is_sparse = attn_selector_config.use_mla, attn_selector_config.use_sparse
        if not (is_latent or is_sparse):
            return f"{__package__}.kernels.attention.SmallBlockBackend"
        # A layer would take the one that we have for the kind that it asked for, and crash.
        if not (is_latent and has(LATENT_ATTENTION)):
            kind = "latent attention (MLA) in this release" if is_latent else "such attention"
            raise NotImplementedError(f"the sim and cpu backends have no {kind}")
        # Only these models need the time that its imports take.
        (latent := import_module(f"{__package__}.kernels.latent")).install()
        if not is_sparse:
            return f"{latent.__name__}.LatentBackend"
        (sparse := import_module(f"{__package__}.kernels.sparse")).install()
        return f"{sparse.__name__}.SparseBackend"

    @classmethod
    def get_mla_prefill_backend_cls(cls, mla_selector_config: object) -> Any:
        return import_module(f"{__package__}.kernels.latent").PrefillBackend

    @classmethod
    def get_punica_wrapper(cls) -> str:
        """vLLM's own, in plain torch."""
        return "vllm.lora.punica_wrapper.punica_cpu.PunicaWrapperCPU"

    @classmethod
    def import_kernels(cls) -> None:
        """The compiled kernels need a CUDA driver to load."""

    @classmethod
    def set_device(cls, device: object) -> None:
        """There is but the one."""

    @classmethod
    def get_device_name(cls, device_id: int = 0) -> str:
        return "cpu"

    @classmethod
    def is_pin_memory_available(cls) -> bool:
        return False

    @classmethod
    def support_static_graph_mode(cls) -> bool:
        return True

    @classmethod
    def graph_pool_handle(cls) -> tuple[int, int]:
        return 0, 0

    @classmethod
    def support_hybrid_kv_cache(cls) -> bool:
        return True

    @classmethod
    def num_compute_units(cls, device_id: int = 0) -> int:
        return 1

    @classmethod
    def get_current_memory_usage(cls, device: object = None) -> float:
        return 0.0

    @classmethod
    def discover_numa_topology(cls) -> list[list[int]]:
        """NIXL's worker would pin the process to the cores that this names."""
        return []

    @classmethod
    def manual_seed_all(cls, seed: int) -> None:
        """There is no generator but the host's, which vLLM seeds itself."""
