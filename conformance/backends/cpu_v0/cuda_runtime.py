"""One make-believe GPU, as NVML, `torch.cuda` and NCCL would show it.

Work on the CPU is done when its call returns, so streams and events have nothing to wait for.
"""

import contextlib
import importlib
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch

from conformance.backends.patching import provide_module, replace
from conformance.backends.streams import Event, Stream

_NAME = "CPU stand-in"
# The oldest that has FlashAttention. Newer ones bring in more kernels.
_CAPABILITY = (8, 0)
_MEMORY_BYTES = 16 << 30


def install() -> None:
    # torch's compiler, which vLLM imports, inspects the real `torch.cuda` as it loads.
    importlib.import_module("torch._dynamo")
    _install_nvml()
    _install_torch_cuda()
    _install_process_group()


def _returning(value: object) -> Callable[..., Any]:
    # A new function each time: torch's compiler refuses one object that has two names.
    def answer(*_args: object, **_kwargs: object) -> object:
        return value

    return answer


def _install_nvml() -> None:
    answers = {
        "nvmlInit": None,
        "nvmlShutdown": None,
        "nvmlDeviceGetCount": 1,
        "nvmlDeviceGetHandleByIndex": 0,
        "nvmlDeviceGetName": _NAME,
        "nvmlDeviceGetCudaComputeCapability": _CAPABILITY,
        "nvmlDeviceGetMemoryInfo": SimpleNamespace(total=_MEMORY_BYTES),
    }
    functions = {name: _returning(value) for name, value in answers.items()}
    provide_module("pynvml", __file__=__file__, **functions)
    # Later releases carry their own copy.
    copy = provide_module("vllm.third_party.pynvml", **functions)
    provide_module("vllm.third_party", pynvml=copy)


def _install_torch_cuda() -> None:
    major, minor = _CAPABILITY
    answers = {
        "current_device": "cpu",
        "current_stream": Stream(),
        "device_count": 1,
        "empty_cache": None,
        "get_device_capability": _CAPABILITY,
        "get_device_name": _NAME,
        "get_device_properties": SimpleNamespace(
            name=_NAME, major=major, minor=minor, total_memory=_MEMORY_BYTES
        ),
        "is_available": True,
        # Otherwise each seed is queued, with a stack trace, for when CUDA starts.
        "manual_seed_all": None,
        "max_memory_allocated": 0,
        "mem_get_info": (_MEMORY_BYTES, _MEMORY_BYTES),
        "memory_reserved": 0,
        "memory_stats": {},
        "reset_peak_memory_stats": None,
        "set_device": None,
        "stream": contextlib.nullcontext(),
        "synchronize": None,
    }
    for name, value in answers.items():
        replace(torch.cuda, **{name: _returning(value)})
    replace(torch.cuda, Stream=Stream)
    replace(torch.cuda, Event=Event)


def _install_process_group() -> None:
    """A lone worker never communicates, so torch's do-nothing backend serves, with no sockets."""
    from torch.testing._internal.distributed import fake_pg

    init_process_group = torch.distributed.init_process_group
    new_group = torch.distributed.new_group

    def init_alone(*, world_size: int, rank: int, **_nccl_options: object) -> None:
        if world_size != 1:
            raise ValueError(f"the cpu backend has one device, but vLLM asked for {world_size}")
        init_process_group("fake", store=fake_pg.FakeStore(), world_size=1, rank=rank)

    def new_group_alone(ranks: list[int], **_nccl_options: object) -> Any:
        return new_group(ranks, backend="fake")

    replace(torch.distributed, init_process_group=init_alone)
    replace(torch.distributed, new_group=new_group_alone)
