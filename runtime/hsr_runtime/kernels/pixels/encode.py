"""From float results to stored pixels: the offset, rounding, saturation and the nodata value."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from hsr_runtime.kernels.code import Condition, Index, Int, Variable, Vector
from hsr_runtime.kernels.pixels.planes import (
    Place,
    Planes,
    converted,
    exact_float,
    interleaved,
    separated,
)
from hsr_runtime.kernels.tensor import Tensor


class Target(NamedTuple):
    """Where a result goes, and how it is stored. `Encoder` takes these in this order."""

    pixels: Tensor
    zero: Tensor | None = None
    """float64: the stored value that means zero, for each band."""
    depth: Tensor | None = None
    """On the input's grid: not 0 where the result is missing."""
    marks: Tensor | None = None
    """The nodata value, and those just below and above it, which a valid pixel takes instead."""
    broken: Tensor | None = None
    """One float32, which is set to 1 if any result is not finite."""


def _saturation(dtype: np.dtype[Any]) -> tuple[float, float]:
    if dtype.kind == "f":
        return float(np.finfo(dtype).min), float(np.finfo(dtype).max)
    least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
    # The widest integers' limits round up in float64, and would wrap.
    return least, most if float(most) <= most else float(np.nextafter(float(most), 0))


class Encoder:
    """Stores the results of one place, which is the blocks of a run of input pixels."""

    def __init__(self, at: Place, scale: int, pixels: Planes, *others: Planes | None) -> None:
        self._at, self._scale, self._pixels = at, scale, pixels
        self._zero, self._depth, self._marks, self._broken = others
        self._exact = exact_float(pixels.dtype)
        self._nothing = Variable(at.constant(0))
        """Zero times every result: NaN once any is not finite."""

    def is_gap(self, band: Int) -> Condition:
        at = self._at
        if self._depth is None:
            return at.constant(1) < 0
        return ~self._depth[band, at.row, at.column].equals(0)

    def limits(self, band: Int) -> tuple[Vector, Vector] | None:
        """The least and the greatest result that an integer type holds."""
        if self._pixels.dtype.kind == "f" or self._zero is None:
            return None
        zero = self._zero.entry(band)
        least, most = (
            converted(self._at.constant(float(limit), np.float64) - zero, np.float64, np.float32)
            for limit in _saturation(self._pixels.dtype)
        )
        return least, most

    def remainder(self) -> Variable | None:
        """For `store` to carry what rounding loses on to the next value, which keeps the sum."""
        return (
            None if self._pixels.dtype.kind == "f" else Variable(self._at.constant(0, self._exact))
        )

    def store(
        self, band: Int, row: Index, subpixels: Sequence[Vector], remainder: Variable | None = None
    ) -> None:
        """One row of the blocks."""
        at, results = self._at, []
        for subpixel in subpixels:
            values = converted(subpixel, np.float32, self._exact)
            if self._zero is not None:
                values += self._zero.entry(band, dtype=self._exact)
            if remainder is not None:
                values += remainder.get()
            results.append(self._encoded(values))
            if remainder is not None:
                remainder.set(values - converted(results[-1], self._pixels.dtype, self._exact))
        if self._depth is not None and self._marks is not None:
            missing = self.is_gap(band)
            results = [missing.either(self._marks.entry(0), values) for values in results]
        place = band, at.row * self._scale + row, at.column * self._scale
        self._pixels.fetch_ahead(*place, self._scale * at.lanes)
        self._pixels[place] = interleaved(results)
        if self._broken is not None:
            self._nothing.set(self._nothing.get().plus_product(sum(subpixels[1:], subpixels[0]), 0))

    def repeat(self, band: Int, given: Vector, dtype: np.dtype[Any], where: Condition) -> None:
        """Fill some of the blocks with input pixels as they were stored."""
        at, scale, pixels = self._at, self._scale, self._pixels
        if dtype != pixels.dtype:
            given = self._encoded(converted(given, dtype, self._exact))
        elif self._marks is not None:  # a mask's gaps take a value that the input may hold too
            given = given.equals(self._marks.entry(0)).either(self._marks.entry(1), given)
        with at.code.loop((at.row + 1) * scale, start=at.row * scale) as row:
            place = band, row, at.column * scale
            line = separated(pixels.load(*place, lanes=scale * at.lanes), scale)
            pixels[place] = interleaved([where.either(given, values) for values in line])

    def _encoded(self, values: Vector) -> Vector:
        dtype, exact = self._pixels.dtype, self._exact
        if dtype != exact:
            least, most = _saturation(dtype)
            values = values.at_least(least).at_most(most)
        stored = converted(values if dtype.kind == "f" else values.rounded(), exact, dtype)
        if self._marks is None:
            return stored
        nodata, below, above = (self._marks.entry(index) for index in range(3))
        beside = (values < self._marks.entry(0, dtype=exact)).either(below, above)
        return stored.equals(nodata).either(beside, stored)

    def close(self) -> None:
        if self._broken is not None:
            with self._at.code.when((~self._nothing.get().equals(0)).anywhere(), likely=False):
                self._broken[0, 0, 0] = self._at.code.vector([1])
