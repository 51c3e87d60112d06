"""Runs vLLM's Triton kernels from their own source, faster than Triton's interpreter does.

The runner keeps its books in small kernels of a few loads and stores each. Triton's interpreter
type-checks every one of those operations each time it runs, which is nearly all of a step's
time. Here a kernel is a Python function over NumPy values. A kernel that needs more of the
language than `language.py` has is left to Triton's interpreter.
"""

import contextlib
import itertools
from typing import Any

import numpy as np
import torch
from triton.runtime.interpreter import InterpretedFunction
from vllm.v1.worker import mamba_utils

from conformance.backends.cpu_v1.interpreter import language
from conformance.backends.cpu_v1.interpreter.memory import ELEMENT_TYPES, Pointer
from conformance.backends.cpu_v1.interpreter.translate import Unsupported, translate
from conformance.backends.patching import replace

run_with_triton = InterpretedFunction.run


def install() -> None:
    replace(InterpretedFunction, run=run)
    # vLLM spreads each copy of a Mamba state over many programs to keep a GPU busy.
    replace(mamba_utils, _TEMPORAL_TILES=1)


def run(kernel: InterpretedFunction, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> None:
    if warmup:
        return
    with contextlib.suppress(Unsupported):
        run_with_numpy(kernel, *args, grid=grid, **kwargs)
        return
    run_with_triton(kernel, *args, grid=grid, warmup=False, **kwargs)


def run_with_numpy(kernel: InterpretedFunction, *args: Any, grid: Any, **kwargs: Any) -> None:
    """Run each program of the grid in turn, or raise `Unsupported` before any has run."""
    program = translate(kernel)
    # Keywords that are not parameters, such as num_warps, are for the compiler.
    given = {**program.defaults, **dict(zip(program.parameters, args, strict=False)), **kwargs}
    values = [
        _argument(given[name], constant=name in program.constants) for name in program.parameters
    ]
    sizes = (*(grid(given) if callable(grid) else grid), 1, 1)[:3]
    language.grid[:] = map(np.int32, sizes)
    # As on a GPU, integers wrap and floats become infinite without complaint.
    with np.errstate(all="ignore"):
        for index in itertools.product(*(np.arange(size, dtype=np.int32) for size in sizes)):
            language.position[:] = index
            program.function(*values)


def _argument(value: object, *, constant: bool) -> object:
    if isinstance(value, torch.Tensor):
        if value.dtype in ELEMENT_TYPES:
            return Pointer.into(value)
    elif value is None or (constant and isinstance(value, int | float | str)):
        return value
    elif isinstance(value, bool):
        return np.bool_(value)
    elif isinstance(value, int):
        return np.int32(value) if -(2**31) <= value < 2**31 else np.int64(value)
    elif isinstance(value, float):
        return np.float32(value)
    raise Unsupported(f"an argument of type {type(value).__name__}")
