"""CUDA graphs, for an engine with `enforce_eager = false`.

vLLM picks the sizes, pads each batch and fills the graphs' buffers. A whole graph is replayed by
calling again what was captured, with the metadata of that time, so it sees only what was written to
those buffers since. A piecewise graph is the model itself, on the padded batch.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cache, partial
from types import SimpleNamespace
from typing import Any

import torch
from vllm.config import CompilationMode
from vllm.v1.worker.gpu import cudagraph_utils

from conformance.backends.patching import replace, replace_function

_Forward = Callable[..., None]


class _Graph:
    being_captured: "_Graph | None" = None

    def __init__(self) -> None:
        self.calls: list[Callable[[], None]] = []

    def replay(self) -> None:
        for call in self.calls:
            call()


@contextmanager
def _capturing(graph: _Graph, *pool: object, **stream: object) -> Iterator[None]:
    _Graph.being_captured = graph
    try:
        yield
    finally:
        _Graph.being_captured = None


def _run_and_record(forward: _Forward, *arguments: object) -> None:
    if graph := _Graph.being_captured:
        graph.calls.append(partial(forward, *arguments))
    forward(*arguments)


@cache
def _install() -> None:
    capture = cudagraph_utils.CudaGraphManager.capture

    def recording(manager: Any, create: Callable[..., _Forward], *args: Any, **kwargs: Any) -> None:
        def create_recorded(*given: object, **named: object) -> _Forward:
            return partial(_run_and_record, create(*given, **named))

        capture(manager, create_recorded, *args, **kwargs)

    replace(
        cudagraph_utils.CudaGraphManager,
        capture=recording,
        run_pw_graph=lambda manager, model, inputs: model(**inputs),
    )
    replace_function(cudagraph_utils, "has_compiled_submodule", lambda model: True)
    # It would prepare the ranks' communicators, which it takes to be CUDA's.
    on_a_stream = nullcontext(SimpleNamespace(stream=torch.cuda.Stream()))
    replace(cudagraph_utils, graph_capture=lambda *_, **__: on_a_stream)
    replace(torch.cuda, CUDAGraph=_Graph, graph=_capturing)
    replace(torch.accelerator, get_memory_info=lambda device=None: (0, 0))


@contextmanager
def uncompiled(vllm_config: Any) -> Iterator[None]:
    """A model that is built inside is never compiled, though the rest of vLLM takes it to be."""
    _install()
    config = vllm_config.compilation_config
    mode, config.mode = config.mode, CompilationMode.NONE
    try:
        yield
    finally:
        config.mode = mode
