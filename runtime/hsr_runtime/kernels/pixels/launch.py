"""One launch of a pixel kernel: what its code depends on, and the numbers that it is given."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import DTypeLike

from hsr_runtime.arrays import Array
from hsr_runtime.kernels.code import Code, Index, Int
from hsr_runtime.kernels.pixels.planes import Place, Planes
from hsr_runtime.kernels.tensor import Tensor

PixelKernel = Callable[..., None]
Operand = Tensor | int | None
Kind = tuple[np.dtype[Any], bool] | str | None
"""A tensor's type and whether its rows are contiguous; "int"; or None for an absent operand."""

_TENSOR_NUMBERS = 7


def plane_by_plane(kernel: PixelKernel) -> PixelKernel:
    """Have the CPU finish each plane in turn, which suits a kernel that reads rows nearby."""
    kernel.__dict__["plane_by_plane"] = True
    return kernel


class Processor(Protocol):
    """The CPU, or one stream of a GPU. A `name` stands for one tensor at a time."""

    def empty(self, name: str, shape: Sequence[int], dtype: DTypeLike = np.float32) -> Tensor: ...

    def put(self, name: str, array: Array | Tensor) -> Tensor:
        """The array where the kernels can read it."""

    def get(self, tensor: Tensor) -> Array:
        """A copy on the host, once all launches have run."""

    def launch(
        self, kernel: PixelKernel, over: Sequence[int], *operands: Operand, **constants: int
    ) -> None:
        """Run `kernel` over (planes, rows, columns). `constants` are compiled into it."""


@dataclass(frozen=True, repr=False)
class Variant:
    """A pixel kernel for operands of certain kinds."""

    kernel: PixelKernel
    kinds: tuple[Kind, ...]
    constants: tuple[tuple[str, int], ...]

    def __repr__(self) -> str:
        return f"{self.kernel.__module__}.{self.kernel.__name__}{self.kinds}{self.constants}"

    @property
    def number_count(self) -> int:
        tensors = sum(isinstance(kind, tuple) for kind in self.kinds)
        return 3 + _TENSOR_NUMBERS * tensors + self.kinds.count("int")

    def writer(self, code: Code, lanes: int, numbers: Sequence[Int]) -> Callable[..., None]:
        """What writes the kernel for a plane, a row and a column."""
        remaining = iter(numbers[3:])
        operands = [_operand(code, lanes, kind, remaining) for kind in self.kinds]
        return lambda *at: self.kernel(Place(code, lanes, *at), *operands, **dict(self.constants))


def _operand(code: Code, lanes: int, kind: Kind, numbers: Iterator[Int]) -> Planes | Int | None:
    if not isinstance(kind, tuple):
        return None if kind is None else next(numbers)
    dtype, (address, *sizes) = kind[0], (next(numbers) for _ in range(_TENSOR_NUMBERS))
    strides: list[Index] = [*sizes[3:5], dtype.itemsize if kind[1] else sizes[5]]
    return Planes(code, lanes, dtype, address, sizes[:3], strides)


def describe_launch(
    kernel: PixelKernel, over: Sequence[int], operands: Sequence[Operand], constants: dict[str, int]
) -> tuple[Variant, Array]:
    """The code to run, and its numbers: the range, and then those of each operand."""
    kinds: list[Kind] = []
    numbers = list(over)
    for operand in operands:
        if isinstance(operand, Tensor):
            shape, strides, dtype = operand.shape, operand.strides, operand.dtype
            kinds.append((dtype, strides[-1] == dtype.itemsize or shape[-1] == 1))
            if absent := 3 - len(shape):
                shape, strides = (1,) * absent + shape, (0,) * absent + strides
            numbers += operand.address, *shape, *strides
        elif operand is None:
            kinds.append(None)
        else:
            kinds.append("int")
            numbers.append(operand)
    return Variant(kernel, tuple(kinds), tuple(constants.items())), np.array(numbers, np.int64)
