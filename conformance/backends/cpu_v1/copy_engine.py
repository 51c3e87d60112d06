"""From 0.36.0 vLLM's offloading asks a platform's runtime for its copies. This is the stand-in's.

vLLM's own engine for torch devices runs, on the streams and events of `transfers`.
"""

import dataclasses
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from vllm.platforms import current_platform
from vllm.v1.kv_offload.cpu.engines import torch as engines
from vllm.v1.kv_offload.cpu.platforms.base import DeviceRuntime, RuntimeCapabilities
from vllm.v1.kv_offload.cpu.platforms.factory import DeviceRuntimeFactory
from vllm.v1.kv_offload.cpu.spec import CPUOffloadingSpec
from vllm.v1.kv_offload.tiering.spec import TieringOffloadingSpec

from conformance.backends import streams
from conformance.backends.cpu_v1 import transfers
from conformance.backends.patching import replace


class _ComputeStream(streams.Stream):
    def wait_event(self, event: Any) -> None:
        """What the model does next happens at once, so the copies must be over."""
        event.synchronize()


class Runtime(DeviceRuntime):
    capabilities = RuntimeCapabilities(cpu_offload=True)

    def create_copy_engine(self, *, device_to_cpu: bool, **_: object) -> Any:
        device = SimpleNamespace(Stream=transfers.Stream, stream=transfers.on_stream)
        start = partial(transfers.start_unless_failing, not device_to_cpu)
        config = engines.TorchEngineConfig(device, start)
        return engines.TorchCopyEngine(config, device_to_cpu=device_to_cpu)


def install() -> None:
    DeviceRuntimeFactory.register(current_platform._enum, __name__, Runtime.__name__)
    accelerator = SimpleNamespace(current_stream=_ComputeStream)
    stand_ins = {"Event": transfers.Event, "accelerator": accelerator}
    replace(engines, torch=SimpleNamespace(**vars(torch) | stand_ins))
    for spec in (CPUOffloadingSpec, TieringOffloadingSpec):
        replace(spec, create_worker=_allowing_copies(spec.create_worker))


def _allowing_copies(create_worker: Any) -> Any:
    def allowing_copies(spec: Any, kv_caches: Any) -> Any:
        worker = create_worker(spec, kv_caches)
        on_device = [each.tensor for each in kv_caches.tensors]
        for tensor in (*on_device, *worker._endpoint._cpu_tensors):
            transfers.allow_copies(tensor)
        # vLLM stops on purpose if a synchronous load fails.
        synchronous = worker._expedited_load_handler._engine
        synchronous.config = dataclasses.replace(synchronous.config, copy_fn=transfers.start_copy)
        return worker

    return allowing_copies
