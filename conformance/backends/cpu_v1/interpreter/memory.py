"""Pointers into the process's memory.

A store outside the tensor that its pointer came from raises, since it would otherwise corrupt the
heap and fail some later example. vLLM also passes kernels tables of raw addresses, which cannot be
checked so.
"""

from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from conformance.probes.stand_in_errors import breach

ELEMENT_TYPES: dict[torch.dtype, type[np.generic]] = {
    torch.bool: np.bool_,
    torch.int8: np.int8,
    torch.int16: np.int16,
    torch.int32: np.int32,
    torch.int64: np.int64,
    torch.uint8: np.uint8,
    torch.uint16: np.uint16,
    torch.uint32: np.uint32,
    torch.uint64: np.uint64,
    torch.float16: np.float16,
    torch.float32: np.float32,
    torch.float64: np.float64,
}

# NumPy takes an address of 0 to mean that there is no data.
_ORIGIN = 1


def _address_space(element: type[np.generic]) -> Any:
    """An array with an element at every byte address. It is a view, and allocates nothing."""
    interface = {
        "version": 3,
        "data": (_ORIGIN, False),
        "shape": (2**57,),
        "strides": (1,),
        "typestr": np.dtype(element).str,
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))


_MEMORY = {element: _address_space(element) for element in ELEMENT_TYPES.values()}
_SIZE = {element: np.dtype(element).itemsize for element in ELEMENT_TYPES.values()}


class Pointer:
    """An address, or with `offsets`, in elements from that address, a block of them."""

    __slots__ = ("address", "bounds", "element", "offsets")
    # Makes `array + pointer` come here, instead of giving an array of pointers.
    __array_ufunc__ = None

    def __init__(
        self, address: int, offsets: Any, element: type[np.generic], bounds: range | None = None
    ) -> None:
        self.address = address
        self.offsets = offsets
        self.element = element
        self.bounds = bounds

    @classmethod
    def into(cls, tensor: torch.Tensor) -> "Pointer":
        storage = tensor.untyped_storage()
        first = storage.data_ptr() - _ORIGIN
        bounds = range(first, first + storage.nbytes())
        return cls(tensor.data_ptr(), None, ELEMENT_TYPES[tensor.dtype], bounds)

    @classmethod
    def at(cls, address: Any, element: type[np.generic]) -> "Pointer":
        if not isinstance(address, np.ndarray):
            return cls(int(address), None, element)
        offsets, misaligned = np.divmod(address.astype(np.int64), _SIZE[element])
        if misaligned.any():
            raise breach(ValueError(f"misaligned address for {element.__name__}"))
        return cls(0, offsets, element)

    def __add__(self, step: Any) -> "Pointer":
        if not isinstance(step, np.ndarray):
            address = self.address + int(step) * _SIZE[self.element]
            return Pointer(address, self.offsets, self.element, self.bounds)
        if self.offsets is not None:
            step = np.add(self.offsets, step, dtype=np.int64)
        return Pointer(self.address, step, self.element, self.bounds)

    __radd__ = __add__

    def __sub__(self, step: Any) -> "Pointer":
        return self.__add__(-step)

    def __getitem__(self, axes: Any) -> "Pointer":
        return Pointer(self.address, self.offsets[axes], self.element, self.bounds)

    def load(self, mask: Any = None, other: Any = None, **cache_hints: object) -> Any:
        memory = _MEMORY[self.element]
        if self.offsets is None and not isinstance(mask, np.ndarray):
            if mask is None or mask:
                return memory[self.address - _ORIGIN]
            return self.element(0 if other is None else other)
        offsets, mask = self._lanes(mask)
        values = np.zeros(mask.shape, self.element)
        if other is not None:
            values[...] = other
        values[mask] = memory[self._locate(offsets[mask])]
        return values

    def store(self, value: Any, mask: Any = None, **cache_hints: object) -> None:
        memory = _MEMORY[self.element]
        if self.offsets is None and not isinstance(mask, np.ndarray):
            if mask is None or mask:
                self._require_inside(self.address - _ORIGIN)
                memory[self.address - _ORIGIN] = self.element(value)
            return
        offsets, mask = self._lanes(mask)
        if isinstance(value, np.ndarray):
            value = (value if value.shape == mask.shape else np.broadcast_to(value, mask.shape))[
                mask
            ]
        places = self._locate(offsets[mask])
        if places.size:
            self._require_inside(int(places.min()), int(places.max()))
        memory[places] = value

    def atomic_add(self, value: Any, mask: Any = None, **ordering: object) -> Any:
        """Lane by lane, since several may share a place. Programs already run in turn."""
        offsets, mask = self._lanes(mask)
        before, values = np.zeros(mask.shape, self.element), np.broadcast_to(value, mask.shape)
        for lane in map(tuple, np.argwhere(mask)):
            place = Pointer(self.address, None, self.element, self.bounds) + offsets[lane]
            before[lane] = place.load()
            place.store(before[lane] + values[lane])
        return before[()]

    def _require_inside(self, *places: int) -> None:
        if self.bounds is not None and any(place not in self.bounds for place in places):
            raise breach(IndexError("illegal memory access: a kernel stores outside its tensor"))

    def _lanes(self, mask: Any) -> tuple[Any, Any]:
        """The offsets and the mask, in one shape."""
        offsets = np.int64(0) if self.offsets is None else self.offsets
        if not isinstance(mask, np.ndarray):
            return offsets, np.full(offsets.shape, mask is None or bool(mask))
        if offsets.shape != mask.shape:
            offsets, mask = np.broadcast_arrays(offsets, mask)
        return offsets, mask.astype(np.bool_, copy=False)

    def _locate(self, offsets: Any) -> Any:
        return offsets.astype(np.int64) * _SIZE[self.element] + (self.address - _ORIGIN)
