"""An array by its address, in the host's memory or a GPU's."""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from hsr_runtime.arrays import Array
from hsr_runtime.windows import Window


@dataclass(frozen=True, slots=True)
class Tensor:
    address: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    strides: tuple[int, ...]
    """In bytes."""
    owner: object = field(default=None, compare=False, repr=False)
    """Whatever keeps the memory alive."""

    @classmethod
    def packed(cls, address: int, shape: Sequence[int], dtype: DTypeLike = np.float32) -> "Tensor":
        dtype = np.dtype(dtype)
        sizes = [*accumulate(shape[::-1], operator.mul, initial=dtype.itemsize)]
        return cls(address, tuple(shape), dtype, tuple(sizes[-2::-1]))

    @classmethod
    def of(cls, array: Array) -> "Tensor":
        return cls(array.ctypes.data, array.shape, array.dtype, array.strides, array)

    @property
    def nbytes(self) -> int:
        return self.dtype.itemsize * math.prod(self.shape)

    @property
    def is_packed(self) -> bool:
        packed = Tensor.packed(self.address, self.shape, self.dtype).strides
        pairs = zip(self.shape, self.strides, packed, strict=True)
        return all(length == 1 or stride == usual for length, stride, usual in pairs)

    def may_overlap(self, other: "Tensor") -> bool:
        def bounds(tensor: Tensor) -> tuple[int, int]:
            ends = [(n - 1) * step for n, step in zip(tensor.shape, tensor.strides, strict=True)]
            first = tensor.address + sum(min(end, 0) for end in ends)
            return first, first + sum(map(abs, ends)) + tensor.dtype.itemsize

        (start, stop), (other_start, other_stop) = bounds(self), bounds(other)
        return start < other_stop and other_start < stop

    def __getitem__(self, index: int | slice | tuple[int | slice, ...]) -> "Tensor":
        parts = index if isinstance(index, tuple) else (index,)
        parts += (slice(None),) * (len(self.shape) - len(parts))
        address, shape, strides = self.address, [], []
        for part, length, stride in zip(parts, self.shape, self.strides, strict=True):
            if isinstance(part, slice):
                taken = range(length)[part]
                shape.append(len(taken))
                strides.append(taken.step * stride)
                address += taken.start * stride
            else:
                address += range(length)[part] * stride
        return Tensor(address, tuple(shape), self.dtype, tuple(strides), self.owner)

    def crop(self, window: Window) -> "Tensor":
        """A window of (planes, rows, columns)."""
        (planes, rows, columns), (_, down, across) = self.shape, self.strides
        row, column, height, width = window.intersection(Window(0, 0, rows, columns))
        address = self.address + row * down + column * across
        return Tensor(address, (planes, height, width), self.dtype, self.strides, self.owner)

    def transpose(self, axes: Sequence[int]) -> "Tensor":
        shape, strides = (tuple(each[axis] for axis in axes) for each in (self.shape, self.strides))
        return Tensor(self.address, shape, self.dtype, strides, self.owner)

    def on_host(self) -> Array:
        """The array itself, which must lie where the host can reach it."""
        described: dict[str, Any] = {
            "shape": self.shape,
            "strides": self.strides,
            "typestr": self.dtype.str,
        }
        described |= {"data": (self.address, False), "version": 3}
        return np.asarray(SimpleNamespace(__array_interface__=described, owner=self.owner))


def memory_order(array: Array | Tensor) -> list[int]:
    """The axes, from the one that runs slowest in memory."""
    return sorted(range(len(array.shape)), key=lambda axis: -abs(array.strides[axis]))


def undone(order: Sequence[int]) -> list[int]:
    """The transposition that undoes this one."""
    return sorted(range(len(order)), key=order.__getitem__)


def cropped(pixels: Array | Tensor, window: Window) -> Array | Tensor:
    return pixels.crop(window) if isinstance(pixels, Tensor) else window.crop(pixels)
