"""Put a gate before each collective in which a rank would wait for the others."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from vllm.config import ParallelConfig
from vllm.distributed import get_dp_group

_Function = Callable[..., Any]


def gate_those_of_cores(wait: Callable[[str], None]) -> None:
    """`wait` is given vLLM's name for it."""

    def gated(function: _Function) -> _Function:
        @wraps(function)
        def waiting(*args: Any, **kwargs: Any) -> Any:
            wait(function.__name__)
            return function(*args, **kwargs)

        return waiting

    for name, declared in list(vars(ParallelConfig).items()):
        function = declared.__func__ if isinstance(declared, staticmethod) else declared
        if inspect.isfunction(function) and "dp_group" in inspect.signature(function).parameters:
            held = gated(function)
            setattr(ParallelConfig, name, held if function is declared else staticmethod(held))


def gate_those_of_runner(meets: Callable[[str], bool]) -> None:
    """`meets` is given what the ranks must agree on, and says whether the others take part."""
    ranks = get_dp_group()

    def gated(function: _Function, is_own: bool) -> _Function:
        @wraps(function)
        def waiting(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            is_among_ranks = is_own or kwargs.get("group") in (ranks.cpu_group, ranks.device_group)
            if is_among_ranks and not meets(f"{function.__qualname__} of {tuple(tensor.shape)}"):
                return tensor
            return function(tensor, *args, **kwargs)

        return waiting

    torch.distributed.all_reduce = gated(torch.distributed.all_reduce, is_own=False)
    for name in vars(type(ranks)):
        if name.startswith("cpu_all_reduce"):
            setattr(ranks, name, gated(getattr(ranks, name), is_own=True))
