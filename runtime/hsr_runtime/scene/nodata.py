"""Stored pixels as values. Missing ones are NaN on the host, whatever marked them in the file."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from hsr_runtime.arrays import Array, Floats, Mask
from hsr_runtime.cubes import Cube, Metadata
from hsr_runtime.kernels.tensor import Tensor
from hsr_runtime.windows import Window

if TYPE_CHECKING:  # LLVM loads only once there are pixels to work on.
    from hsr_runtime.kernels.pixels.launch import Processor
    from hsr_runtime.kernels.pixels.prepare import Stored

FILL_REACH = 4
"""How far valid values spread into a gap; a tile reads this much more, so that tiles agree."""
SIDE_WEIGHT = 64
"""With the guards, a neighbour at a pixel's side counts this many times one at its corner. Equal
weights would blur each line that crosses a dead column, which a network minds from far away."""


def physical_step(metadata: Metadata, bands: int) -> Array:
    """What one stored unit stands for in each band. Band images count on the 16-bit scale."""
    if metadata.full_range:
        return np.full(bands, 65535 / metadata.full_range)
    return np.array([scale or 1.0 for scale in metadata.scales or [1.0] * bands])


@dataclass(frozen=True)
class Decoding:
    """How to read a cube's stored pixels."""

    zero: Array
    """float64: the stored value that means zero in each band."""
    nodata: float | None = None

    @classmethod
    def of(cls, cube: Cube) -> "Decoding":
        bands, metadata = cube.shape[0], cube.metadata
        scales = np.array(metadata.scales or [1.0] * bands)
        offsets = np.array(metadata.offsets or [0.0] * bands)
        zero = np.divide(-offsets, scales, out=np.zeros(bands), where=scales != 0)
        return cls(zero, metadata.nodata)

    def of_bands(self, bands: slice) -> "Decoding":
        return replace(self, zero=self.zero[bands])

    def above(self, pedestal: Array | None) -> "Decoding":
        """The same, with values counted from `pedestal`."""
        return self if pedestal is None else replace(self, zero=self.zero + pedestal)

    def put(self, processor: "Processor", stored: Array | Tensor) -> "Stored":
        """Stored pixels, which may be masked, where `processor` can decode them."""
        from hsr_runtime.kernels.pixels.prepare import Stored

        mask = nodata = None
        if isinstance(stored, np.ndarray):
            if np.ma.is_masked(stored):
                mask = processor.put("mask", np.ma.getmaskarray(stored).view(np.uint8))
            stored = np.ma.getdata(stored)
            if stored.itemsize > 8:
                stored = stored.astype(np.float64)
        if self.nodata is not None:
            nodata = processor.put("nodata", np.array([self.nodata], stored.dtype))
        zero = processor.put("zero", self.zero)
        return Stored(processor.put("stored", stored), mask, nodata, zero)

    def values(self, stored: Array) -> Floats:
        """A fresh array (bands, ..., columns), counted from zero, with NaN for what is missing."""
        from hsr_runtime.kernels.pixels.host import Host
        from hsr_runtime.kernels.pixels.prepare import decode

        shape, stored = stored.shape, stored.reshape(len(stored), -1, stored.shape[-1])
        host, values = Host(), np.empty(stored.shape, np.float32)
        stand_in = Tensor.of(np.full(len(values), np.nan, np.float32))
        decode(host, self.put(host, stored), stand_in, Tensor.of(values), None)
        return values.reshape(shape)


def read_values(cube: Cube, window: Window) -> Floats:
    return Decoding.of(cube).values(cube.read(window))


def sum_3x3(planes: Array) -> Array:
    """Each pixel plus its eight neighbours, over the last two axes ("or", for a mask)."""
    rows = planes.copy()
    rows[..., 1:, :] += planes[..., :-1, :]
    rows[..., :-1, :] += planes[..., 1:, :]
    total = rows.copy()
    total[..., 1:] += rows[..., :-1]
    total[..., :-1] += rows[..., 1:]
    return total


def fill_gaps(values: Floats, missing: Mask, band_mean: Array, side_weight: int = 1) -> None:
    """Fill (bands, ..., h, w) in place: from valid neighbours near a gap's edge, else the mean."""
    from hsr_runtime.kernels.pixels.copying import bordered
    from hsr_runtime.kernels.pixels.host import Host
    from hsr_runtime.kernels.pixels.prepare import UNFILLED, fill

    host, planes = Host(), np.nonzero(missing.any(axis=(-2, -1)))
    gaps = missing[planes]
    filled = bordered(host, "values", gaps.shape, 1)
    depth = bordered(host, "depth", gaps.shape, 1, np.uint8)
    means = band_mean.astype(np.float32)[planes[0], None, None]
    filled.on_host()[...] = np.where(gaps, means, values[planes])
    np.multiply(gaps, np.uint8(UNFILLED), out=depth.on_host())
    fill(host, filled, depth, FILL_REACH, side_weight)
    values[planes] = filled.on_host()
