"""Streams, events and transfers of a device that finishes its work as soon as it is given it."""

import copy
from importlib import import_module
from typing import Any

import torch
from vllm.utils import torch_utils

from conformance.backends.patching import replace
from conformance.backends.streams import Event, Stream


def install() -> None:
    replace(torch, Event=Event, Stream=Stream)
    # Each is a function of its own, because torch's compiler keys its rules on their identity.
    replace(
        torch.cuda,
        Event=Event,
        Stream=Stream,
        current_stream=lambda device=None: Stream(),
        set_stream=lambda stream: None,
        stream=lambda stream: Stream(),
    )
    replace(
        torch.accelerator,
        synchronize=lambda device=None: None,
        current_stream=lambda device=None: Stream(),
        set_stream=lambda stream: None,
        empty_cache=lambda: None,
    )
    if hasattr(torch.accelerator, "empty_host_cache"):
        replace(torch.accelerator, empty_host_cache=lambda: None)
    replace(torch.Tensor, record_stream=lambda tensor, stream: None)
    _copy_on_upload()
    replace(import_module("vllm.v1.worker.gpu.buffer_utils").UvaBuffer, __init__=_shared_with_host)


def _shared_with_host(buffer: Any, size: Any, dtype: torch.dtype) -> None:
    """For the releases that cannot do without memory that both host and device address."""
    buffer.cpu = buffer.uva = torch.zeros(size, dtype=dtype)
    buffer.np = buffer.cpu.numpy()


def _copy_on_upload() -> None:
    """Moving a host buffer to `cpu` would alias it, where a GPU gets a copy."""
    upload = torch_utils.async_tensor_h2d

    def upload_a_copy(data: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
        snapshot = data.clone() if isinstance(data, torch.Tensor) else copy.copy(data)
        return upload(snapshot, *args, **kwargs)

    replace(torch_utils, async_tensor_h2d=upload_a_copy)
