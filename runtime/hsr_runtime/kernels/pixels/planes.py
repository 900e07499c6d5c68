"""What a pixel kernel sees: its place in the range, and its operands as typed planes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numpy.typing import DTypeLike

from hsr_runtime.kernels.code import FLOAT, WORD, Code, Condition, Index, Int, Pointer, Vector
from hsr_runtime.kernels.layer import LINE_BYTES

_FLOATS = {2: ir.HalfType(), 4: FLOAT, 8: ir.DoubleType()}
_BYTE = ir.IntType(8)
PLACES_AHEAD = 2


def _element(dtype: np.dtype[Any]) -> Any:
    return _FLOATS[dtype.itemsize] if dtype.kind == "f" else ir.IntType(8 * dtype.itemsize)


def converted(values: Vector, source: DTypeLike, target: DTypeLike) -> Vector:
    """To or from a float type. A value that the target cannot hold becomes anything at all."""
    source, target, builder = np.dtype(source), np.dtype(target), values.code.builder
    if source == target:
        return values
    if source.kind != "f":
        convert = builder.sitofp if source.kind == "i" else builder.uitofp
    elif target.kind != "f":
        convert = builder.fptosi if target.kind == "i" else builder.fptoui
    else:
        convert = builder.fpext if target.itemsize > source.itemsize else builder.fptrunc
    return Vector(values.code, convert(values.value, ir.VectorType(_element(target), values.lanes)))


def exact_float(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The narrower of float32 and float64 that holds this type's values."""
    return np.result_type(dtype, np.float32)


def interleaved(vectors: Sequence[Vector]) -> Vector:
    """The first lane of each vector, then the second of each, and so on."""
    count, lanes = len(vectors), vectors[0].lanes
    if count == 1:
        return vectors[0]
    if count % 2 == 0:
        even, odd = interleaved(vectors[::2]), interleaved(vectors[1::2])
        return even.shuffled([i // 2 + i % 2 * even.lanes for i in range(2 * even.lanes)], odd)
    others, last = interleaved(vectors[:-1]), vectors[-1]
    widened = last.shuffled([lane % lanes for lane in range(others.lanes)])
    order = [
        others.lanes + lane if i == count - 1 else lane * (count - 1) + i
        for lane in range(lanes)
        for i in range(count)
    ]
    return others.shuffled(order, widened)


def separated(values: Vector, count: int) -> list[Vector]:
    """Undoes `interleaved`."""
    return [values.shuffled(range(first, values.lanes, count)) for first in range(count)]


class Place(NamedTuple):
    """`lanes` pixels of a row, from `column` on. A GPU's thread has one.

    At a row's end a place overlaps the one before, so doing a pixel twice must be harmless.
    """

    code: Code
    lanes: int
    plane: Int
    row: Int
    column: Int

    def constant(self, value: float, dtype: DTypeLike = np.float32) -> Vector:
        kind = ir.VectorType(_element(np.dtype(dtype)), self.lanes)
        return Vector(self.code, kind([value] * self.lanes))

    def spread(self, value: Int, dtype: DTypeLike) -> Vector:
        """An integer in every lane."""
        builder, nothing = self.code.builder, self.constant(0, dtype).value
        narrow = builder.trunc(value.value, nothing.type.element)
        first = builder.insert_element(nothing, narrow, WORD(0))
        return Vector(self.code, first).shuffled([0] * self.lanes)

    def everywhere(self, condition: Int) -> Condition:
        """One comparison's result in every lane."""
        always = self.constant(0) < 1
        return Condition(
            self.code, self.code.builder.select(condition.value, always.value, (~always).value)
        )

    def has_neighbour(self, down: int, right: int, planes: "Planes") -> Condition:
        """Whether the pixel that far away is inside `planes`."""
        code, (_, rows, columns) = self.code, planes.shape
        width = (self.row + down).indexes(rows).either(columns, code.int(0))
        steps = ir.VectorType(WORD, self.lanes)(list(range(right, right + self.lanes)))
        places = code.builder.add(self.spread(self.column, np.int32).value, steps)
        return Vector(code, places) < self.spread(width, np.int32)

    def local(self, vectors: int) -> Pointer:
        """Room for float32 vectors. It becomes registers if every index into it is a constant."""
        code, room = self.code, self.code.reserve(ir.ArrayType(FLOAT, vectors * self.lanes))
        room.align, room.type = 64, ir.PointerType()  # llvmlite would hold it to the array's type
        return Pointer(code, room)

    def each(self, count: int) -> Iterator[Index]:
        """A loop, which a GPU unrolls if it is short, so as to keep a `local` in registers."""
        if self.code.address_space and count <= 32:
            yield from range(count)
        else:
            with self.code.loop(count) as index:
                yield index


@dataclass(frozen=True, eq=False)
class Planes:
    """A tensor of three axes. One with fewer has leading axes of length 1."""

    code: Code
    lanes: int
    dtype: np.dtype[Any]
    address: Int
    shape: Sequence[Int]
    strides: Sequence[Index]
    """In bytes. The last is a constant where a row's values are adjacent."""

    def _pointer(self, index: Sequence[Index]) -> Any:
        builder, kind = self.code.builder, ir.PointerType(addrspace=self.code.address_space)
        strides = self.strides[-len(index) :]
        offset = self.code.int(sum(i * step for i, step in zip(index, strides, strict=True)))
        start = builder.inttoptr(self.address.value, kind)
        return builder.gep(start, [offset.value], source_etype=_BYTE)

    def load(self, *index: Index, lanes: int) -> Vector:
        """The values from this one on along its row, in the stored type."""
        builder, kind = self.code.builder, ir.VectorType(_element(self.dtype), lanes)
        if lanes == 1 or isinstance(self.strides[-1], int):
            return Vector(self.code, builder.load(self._pointer(index), align=self._size, typ=kind))
        gathered = kind(None)
        for lane in range(lanes):
            pointer = self._pointer([*index[:-1], index[-1] + lane])
            value = builder.load(pointer, align=self._size, typ=kind.element)
            gathered = builder.insert_element(gathered, value, WORD(lane))
        return Vector(self.code, gathered)

    def fetch_ahead(self, plane: Index, row: Index, column: Index, lanes: int) -> None:
        """Start to bring in what a later place will load. A CPU follows only a few rows itself."""
        if not self.code.address_space:
            for offset in range(0, lanes, LINE_BYTES // self._size):
                ahead = column + (PLACES_AHEAD * lanes + offset)
                Pointer(self.code, self._pointer([plane, row, ahead])).prefetch()

    @property
    def _size(self) -> int:
        return self.dtype.itemsize

    def __getitem__(self, index: tuple[Index, Index, Index]) -> Vector:
        return self.load(*index, lanes=self.lanes)

    def entry(self, *index: Index, dtype: DTypeLike | None = None) -> Vector:
        """One value of a table, in every lane."""
        value = converted(self.load(*index, lanes=1), self.dtype, dtype or self.dtype)
        return value.shuffled([0] * self.lanes)

    def __setitem__(self, index: tuple[Index, Index, Index], values: Vector) -> None:
        builder = self.code.builder
        if values.lanes == 1 or isinstance(self.strides[-1], int):
            builder.store(values.value, self._pointer(index), align=self._size)
            return
        for lane in range(values.lanes):
            pointer = self._pointer([*index[:-1], index[-1] + lane])
            builder.store(builder.extract_element(values.value, WORD(lane)), pointer, self._size)


def nearby(at: Place, planes: Planes, plane: Index, reach: int = 1) -> list[Vector]:
    """A square of pixels, row by row."""
    steps = product(range(-reach, reach + 1), repeat=2)
    return [planes[plane, at.row + down, at.column + right] for down, right in steps]


def total(vectors: Sequence[Vector]) -> Vector:
    """In pairs, so that the additions need not wait for each other."""
    half = len(vectors) // 2
    return total(vectors[:half]) + total(vectors[half:]) if half else vectors[0]
