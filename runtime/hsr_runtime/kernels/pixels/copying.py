"""Moving pixels between layouts, and mirroring a border round them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import cast

import numpy as np
from numpy.typing import DTypeLike

from hsr_runtime.kernels.code import Int, Variable
from hsr_runtime.kernels.pixels.launch import Processor, plane_by_plane
from hsr_runtime.kernels.pixels.planes import Place, Planes
from hsr_runtime.kernels.tensor import Tensor, memory_order
from hsr_runtime.windows import Window


def _copy(at: Place, source: Planes, target: Planes) -> None:
    target[at.row, at.plane, at.column] = source[at.row, at.plane, at.column]


def copy(processor: Processor, source: Tensor, target: Tensor) -> None:
    """Between two tensors of one shape and type, in the order of the target's memory."""
    order = memory_order(target)
    source, target = source.transpose(order), target.transpose(order)
    outer, middle, inner = target.shape
    processor.launch(_copy, (middle, outer, inner), source, target)


def bordered(
    processor: Processor,
    name: str,
    shape: Sequence[int],
    border: int,
    dtype: DTypeLike = np.float32,
) -> Tensor:
    """Fresh planes, with room for kernels to reach `border` pixels beyond every side."""
    planes, rows, columns = shape
    # An odd number of rows keeps the planes from fighting over the same cache sets.
    whole = processor.empty(name, (planes, (rows + 2 * border) | 1, columns + 2 * border), dtype)
    return whole.crop(Window(border, border, rows, columns))


class Scratch:
    """Several sets of planes with a border of one, in one block, which the allocator then keeps."""

    def __init__(self, processor: Processor, shape: Sequence[int], count: int) -> None:
        self._planes = shape[0]
        self._block = bordered(processor, "scratch", (count * shape[0], *shape[1:]), 1)

    def __getitem__(self, index: int) -> Tensor:
        return self._block[index * self._planes : (index + 1) * self._planes]


def grown(planes: Tensor, rows: int, columns: int | None = None) -> Tensor:
    """Planes with this much of their border on every side, or with less if it is negative."""
    columns = rows if columns is None else columns
    count, height, width = planes.shape
    address = planes.address - rows * planes.strides[1] - columns * planes.strides[2]
    return replace(planes, address=address, shape=(count, height + 2 * rows, width + 2 * columns))


def _reflected(index: Int, length: Int) -> Int:
    """Where a place in a line's border falls, as in `b a | a b c`."""
    turned = Variable(index.at_least(index * -1 - 1))
    with index.code.when(~(turned.get() < 2 * length), likely=False):  # a division is slow
        turned.set(turned.get() % (2 * length))
    return cast(Int, turned.get().at_most(2 * length - 1 - turned.get()))


def _beyond(index: Int, length: Int, border: Int) -> Int:
    """The places of a line's two borders, counted as one run."""
    return (index < border).either(index - border, index - border + length)


@plane_by_plane
def _mirror_rows(at: Place, planes: Planes, border: Int) -> None:
    rows, column = planes.shape[1], at.column - border
    row = _beyond(at.row, rows, border)
    planes[at.plane, row, column] = planes[at.plane, _reflected(row, rows), column]


@plane_by_plane
def _mirror_columns(at: Place, planes: Planes, border: Int) -> None:
    with at.code.loop(2 * border) as step:
        column = _beyond(step, planes.shape[2], border)
        inside = _reflected(column, planes.shape[2])
        planes[at.plane, at.row, column] = planes[at.plane, at.row, inside]


def mirror(processor: Processor, planes: Tensor, border: int) -> None:
    """Fill the border of `bordered` planes."""
    count, rows, columns = planes.shape
    processor.launch(_mirror_columns, (count, rows, 1), planes, border)
    processor.launch(_mirror_rows, (count, 2 * border, columns + 2 * border), planes, border)
