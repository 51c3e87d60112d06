"""The copy thread behind vLLM's `SimpleCPUOffloadConnector`.

As with the other offloader, a copy takes up to three steps, and its bytes move at the last moment.
"""

from functools import cache
from importlib import import_module
from types import SimpleNamespace
from typing import Any

import torch

from conformance.backends import streams
from conformance.backends.cpu_v1 import transfers
from conformance.backends.patching import replace


class _Copy(streams.Event):
    def __init__(
        self, pairs: list[tuple[Any, Any]], sources: list[int], targets: list[int]
    ) -> None:
        self._pairs, self._sources, self._targets = pairs, list(sources), list(targets)
        self._due = transfers.step_of_arrival(len(sources))

    def synchronize(self) -> None:
        with torch.inference_mode():
            while self._pairs:
                source, target = self._pairs.pop()
                target[self._targets] = source[self._sources]

    def query(self) -> bool:
        if transfers.has_come(self._due):
            self.synchronize()
        return not self._pairs


class _Copier:
    def init(self, on_device: dict[str, Any], on_host: dict[str, Any], *_: object) -> None:
        self._tensors = [(on_device[name], on_host[name]) for name in on_device]

    def launch_copy(
        self,
        sources: list[int],
        targets: list[int],
        is_store: bool,
        event_idx: int,
        events_list: list[tuple[int, _Copy]],
        wait_event: object = None,
    ) -> None:
        pairs = [pair if is_store else (pair[1], pair[0]) for pair in self._tensors]
        events_list.append((event_idx, _Copy(pairs, sources, targets)))

    def shutdown(self) -> None:
        """There is no thread to end."""


class _Stream(streams.Stream):
    @staticmethod
    def priority_range() -> tuple[int, int]:
        return 0, 0


@cache
def install() -> None:
    cuda = SimpleNamespace(Stream=_Stream, current_stream=_Stream)
    replace(
        import_module("vllm.v1.simple_kv_offload.worker"),
        DmaCopyBackend=_Copier,
        torch=SimpleNamespace(**{**vars(torch), "Event": streams.Event, "cuda": cuda}),
    )
