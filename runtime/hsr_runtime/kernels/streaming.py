"""Copying rows past the cache. An ordinary store first reads the line that it is to replace."""

from dataclasses import dataclass

import numpy as np

from hsr_runtime.arrays import Array
from hsr_runtime.kernels.code import INT, POINTER, WORD, Code, Int, Pointer
from hsr_runtime.kernels.compiler import Kernel, compiled
from hsr_runtime.kernels.layer import LINE, LINE_BYTES

ROWS_AHEAD = 3
LEAST_BYTES = 1 << 20
"""A smaller copy may well be read again while it is still in the cache."""


@dataclass(frozen=True)
class _StreamRows(Kernel):
    """Its units are planes. A row has at least two cache lines."""

    def write(self, code: Code) -> None:
        rows, length, *numbers = (code.operands.int_at(i) for i in range(8))
        builder = code.builder
        streamed = code.module.add_metadata([WORD(1)])

        def at(address: Int) -> Pointer:
            return Pointer(code, builder.inttoptr(address.value, POINTER))

        with code.loop(code.count) as plane, code.loop(rows) as row:
            source, target = (
                start + plane * down + row * across
                for start, down, across in (numbers[:3], numbers[3:])
            )
            for edge in 0, length - LINE_BYTES:
                at(target + edge).store(at(source + edge).load(LINE))
            first = (target * -1) & Int(code, INT(LINE_BYTES - 1))
            with code.loop(length - (LINE_BYTES - 1), LINE_BYTES, first) as offset:
                at(source + offset + numbers[2] * ROWS_AHEAD).prefetch()
                line = at(source + offset).load(LINE).value
                store = builder.store(line, at(target + offset).value, align=LINE_BYTES)
                store.set_metadata("nontemporal", streamed)
        builder.fence("seq_cst")


def copy_uncached(source: Array, target: Array) -> None:
    """`target[...] = source`, for arrays of one shape and type that do not overlap."""
    length = target.shape[-1] * target.itemsize
    has_whole_rows = source.strides[-1] == target.strides[-1] == target.itemsize
    if (
        target.ndim != 3
        or target.nbytes < LEAST_BYTES
        or not has_whole_rows
        or length < 8 * LINE_BYTES
    ):
        target[...] = source
        return
    assert (source.shape, source.dtype) == (target.shape, target.dtype)
    places = (n for array in (source, target) for n in (array.ctypes.data, *array.strides[:2]))
    numbers = np.array([target.shape[1], length, *places], np.int64)
    compiled(_StreamRows()).call(numbers.ctypes.data, 0, 0, len(target), 0)
