"""The copy engine behind vLLM's offloading to host memory.

A copy takes up to three steps, by its size, so a trace replays alike. Its bytes move at the last
moment: when vLLM sees that it is over, or waits for it. A device is free to do just that.

vLLM hands over bare addresses. Each must lie inside a live tensor. The copy keeps that alive, since
vLLM drops its host tensors, as it shuts down, before it waits for its last loads.
"""

import contextlib
import ctypes
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, partial
from importlib import import_module
from types import SimpleNamespace
from typing import Any

import torch

from conformance.backends import streams
from conformance.backends.patching import replace
from conformance.probes.names import has
from conformance.probes.stand_in_errors import breach

_LONGEST_STEPS = 3
_now = SimpleNamespace(step=0, stream=None, is_instant=False)
# The next store, under False, and the next load, under True: whether the later ones fail too.
failing: dict[bool, bool] = {}
_storages: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


@dataclass
class _Copy:
    due: int
    spans: list[tuple[int, int, int]]  # target, source, bytes. None are left once it has run
    storages: list[Any]


class Stream(streams.Stream):
    def __init__(self) -> None:
        self.copies: list[_Copy] = []

    def wait_event(self, event: Any) -> None:
        self.copies = [copy for copy in (*self.copies, *event.copies) if copy.spans]


class Event(streams.Event):
    copies: tuple[_Copy, ...] = ()

    def record(self, stream: Any = None) -> None:
        self.copies = tuple(copy for copy in stream.copies if copy.spans)

    def synchronize(self) -> None:
        for copy in self.copies:
            while copy.spans:
                ctypes.memmove(*copy.spans.pop())

    def query(self) -> bool:
        if any(copy.spans and not has_come(copy.due) for copy in self.copies):
            return False
        self.synchronize()
        return True

    def elapsed_time(self, end: object) -> float:
        return 1.0


def copy_at_once(is_instant: bool) -> None:
    """The other thing that a device is free to do."""
    _now.is_instant = is_instant


def step_of_arrival(parts: int) -> int:
    return int(_now.step) + parts % (_LONGEST_STEPS + 1)


def has_come(step: int) -> bool:
    return bool(step <= _now.step)


def next_step() -> None:
    _now.step += 1


@cache
def install() -> None:
    if has("v1.kv_offload.cpu.platforms"):
        import_module(f"{__package__}.copy_engine").install()
        return
    spec = import_module("vllm.v1.kv_offload.cpu.spec").CPUOffloadingSpec
    worker = import_module("vllm.v1.kv_offload.cpu.gpu_worker")
    # All that is left out is its demand for CUDA.
    replace(spec, get_worker=_create_worker)
    replace(
        worker,
        torch=SimpleNamespace(**{**vars(torch), "Event": Event}),
        ops=SimpleNamespace(swap_blocks_batch=start_copy),
        current_platform=SimpleNamespace(
            Stream=Stream,
            current_stream=Stream,
            stream=on_stream,
            is_xpu=lambda: False,
            is_cuda_alike=lambda: False,
        ),
    )


def _create_worker(spec: Any, kv_caches: Any) -> Any:
    worker = spec.create_worker(kv_caches)
    on_device = [each.tensor for each in kv_caches.tensors]
    for tensor in (*on_device, *worker._store_handler.cpu_tensors):
        allow_copies(tensor)
    for loads, handler in ((False, worker._store_handler), (True, worker._load_handler)):
        replace(handler, _swap_blocks_batch=partial(start_unless_failing, loads))
    return worker


def start_unless_failing(loads: bool, *arguments: Any, **options: object) -> None:
    if loads in failing:
        if not failing[loads]:
            del failing[loads]
        raise RuntimeError("the trace has made this copy fail")
    start_copy(*arguments, **options)


def allow_copies(tensor: torch.Tensor) -> None:
    storage = tensor.untyped_storage()
    _storages[id(storage)] = storage


def storage_at(address: int, size: int) -> Any:
    for storage in _storages.values():
        if 0 <= address - storage.data_ptr() <= storage.nbytes() - size:
            return storage
    # Not a RuntimeError, which vLLM would take for a copy that has failed, and go on.
    raise breach(IndexError("illegal memory access: a copy reaches outside every live tensor"))


@contextlib.contextmanager
def on_stream(stream: Stream) -> Iterator[None]:
    _now.stream = stream
    yield


def start_copy(
    sources: torch.Tensor, targets: torch.Tensor, sizes: torch.Tensor, **_: object
) -> None:
    spans = list(zip(targets.tolist(), sources.tolist(), sizes.tolist(), strict=True))
    storages = [storage_at(address, size) for *ends, size in spans for address in ends]
    while _now.is_instant and spans:
        ctypes.memmove(*spans.pop())
    _now.stream.copies.append(_Copy(step_of_arrival(len(spans)), spans, storages))
