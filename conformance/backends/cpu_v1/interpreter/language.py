"""The part of `triton.language` that vLLM's runner uses, over NumPy scalars and arrays.

Types combine by NumPy's rules. They are Triton's, except that NumPy picks a wider type for a
signed with an unsigned integer, and for an integer with a float.
"""

import functools
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np

from conformance.backends.cpu_v1.interpreter.memory import ELEMENT_TYPES, Pointer

# The launch that is running, by axis.
grid: list[np.int32] = []
position: list[np.int32] = []


@dataclass(frozen=True)
class PointerType:
    element_ty: type[np.generic]


def type_of(value: Any) -> Any:
    return PointerType(value.element) if isinstance(value, Pointer) else value.dtype.type


def cast(value: Any, dtype: Any) -> Any:
    if isinstance(value, Pointer):
        address = np.int64(value.address)
        if value.offsets is not None:
            address = address + value.offsets.astype(np.int64) * np.dtype(value.element).itemsize
        return cast(address, dtype)
    if isinstance(dtype, PointerType):
        return Pointer.at(value, dtype.element_ty)
    return value.astype(dtype) if isinstance(value, np.ndarray) else dtype(value)


def remainder(a: Any, b: Any) -> Any:
    """`%`, which takes the sign of the dividend, as in C."""
    result = np.fmod(a, b)
    return result.item() if _are_literals(a, b) else result


def quotient(a: Any, b: Any) -> Any:
    """`//`, which rounds towards zero, as in C."""
    return (a - remainder(a, b)) // b


def invert(value: Any) -> Any:
    """`~`, which for Python's True would be -2."""
    return not value if isinstance(value, bool) else ~value


def _are_literals(a: object, b: object) -> bool:
    """Python's numbers must stay Python's: they take on the type of what they meet."""
    return isinstance(a, int | float) and isinstance(b, int | float)


@functools.cache
def _arange(start: int, end: int) -> Any:
    block = np.arange(start, end, dtype=np.int32)
    block.flags.writeable = False
    return block


def _range(*bounds: Any, **compiler_hints: object) -> range:
    return range(*bounds)


def _max(block: Any, axis: int | None = None, return_indices: bool = False) -> Any:
    greatest = np.fmax.reduce(block, axis=axis)
    return (greatest, _argmax(block, axis)) if return_indices else greatest


def _argmax(block: Any, axis: int | None) -> Any:
    return block.argmax(axis=axis).astype(np.int32)


def _sum(block: Any, axis: int | None = None) -> Any:
    widened = block.dtype.kind in "biu" and block.dtype.itemsize < 4
    return block.sum(axis=axis, dtype=np.int32 if widened else block.dtype)


tl = SimpleNamespace(
    **{np.dtype(element).name: element for element in ELEMENT_TYPES.values()},
    int1=np.bool_,
    pointer_type=PointerType,
    cast=cast,
    program_id=lambda axis: position[axis],
    num_programs=lambda axis: grid[axis],
    load=Pointer.load,
    store=Pointer.store,
    atomic_add=Pointer.atomic_add,
    arange=_arange,
    zeros=lambda shape, dtype: np.zeros(shape, dtype)[()],
    zeros_like=lambda block: np.zeros_like(block)[()],
    full=lambda shape, value, dtype: np.full(shape, value, dtype)[()],
    range=_range,
    static_range=_range,
    where=lambda condition, x, y: np.where(condition, x, y)[()],
    cdiv=lambda x, div: quotient(x + div - 1, div),
    # A GPU's minimum and maximum pass over NaN.
    minimum=np.fmin,
    maximum=np.fmax,
    min=lambda block, axis=None: np.fmin.reduce(block, axis=axis),
    max=_max,
    argmax=_argmax,
    sum=_sum,
    cumsum=lambda block, axis=0: block.cumsum(axis=axis, dtype=block.dtype),
    exp=np.exp,
    log=np.log,
    multiple_of=lambda value, divisor: value,
    debug_barrier=lambda: None,
)
