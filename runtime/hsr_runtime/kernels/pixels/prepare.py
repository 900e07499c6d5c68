"""From stored pixels to what the network and the finish step read."""

import math
from functools import reduce
from itertools import product
from typing import NamedTuple

import numpy as np

from hsr_runtime.kernels.code import Condition, Int, Variable, Vector
from hsr_runtime.kernels.pixels.launch import Processor, plane_by_plane
from hsr_runtime.kernels.pixels.planes import Place, Planes, converted, exact_float
from hsr_runtime.kernels.tensor import Tensor
from hsr_runtime.windows import Window

HUGE = 1e36
"""No measurement is this large. Fill values are, and headers often omit or misround them."""
UNFILLED = 255
"""A pixel's depth is 0 if it is valid, or the pass that filled it from its neighbours, or this."""
TOGETHER = 16
"""Keys or bands that one place takes on."""


class Stored(NamedTuple):
    """Pixels as a file holds them, and how to read them."""

    pixels: Tensor
    mask: Tensor | None
    nodata: Tensor | None
    """One value of the pixels' type."""
    zero: Tensor
    """float64: the stored value that means zero, for each band."""

    @property
    def can_have_gaps(self) -> bool:
        return self.pixels.dtype.kind == "f" or self.mask is not None or self.nodata is not None

    def crop(self, window: Window) -> "Stored":
        mask = None if self.mask is None else self.mask.crop(window)
        return self._replace(pixels=self.pixels.crop(window), mask=mask)


def decoded(
    at: Place, band: Int, pixels: Planes, mask: Planes | None, nodata: Planes | None, zero: Planes
) -> tuple[Vector, Condition]:
    """A band's value in float32, counted from physical zero, and whether it is missing."""
    stored, exact = pixels[band, at.row, at.column], exact_float(pixels.dtype)
    value = converted(stored, pixels.dtype, exact)
    missing = ~(abs(value) <= HUGE) if pixels.dtype.kind == "f" else at.constant(1) < 0
    if nodata is not None:
        missing |= stored.equals(nodata.entry(0))
    if mask is not None:
        missing |= ~mask[band, at.row, at.column].equals(0)
    return converted(value - zero.entry(band, dtype=exact), exact, np.float32), missing


def _decode(
    at: Place,
    pixels: Planes,
    mask: Planes | None,
    nodata: Planes | None,
    zero: Planes,
    stand_in: Planes,
    values: Planes,
    depth: Planes | None,
) -> None:
    value, missing = decoded(at, at.plane, pixels, mask, nodata, zero)
    values[at.plane, at.row, at.column] = missing.either(stand_in.entry(at.plane), value)
    if depth is not None:
        depth[at.plane, at.row, at.column] = missing.either(UNFILLED, at.constant(0, np.uint8))


def decode(
    processor: Processor, stored: Stored, stand_in: Tensor, values: Tensor, depth: Tensor | None
) -> None:
    """A missing pixel takes its band's `stand_in`, and is UNFILLED in `depth`."""
    processor.launch(_decode, values.shape, *stored, stand_in, values, depth)


def _brightest(
    at: Place,
    pixels: Planes,
    mask: Planes | None,
    nodata: Planes | None,
    zero: Planes,
    result: Planes,
) -> None:
    first, most = at.plane * TOGETHER, Variable(at.constant(-math.inf))
    with at.code.loop((first + TOGETHER).at_most(pixels.shape[0]), start=first) as band:
        value, missing = decoded(at, band, pixels, mask, nodata, zero)
        most.set(missing.either(most.get(), value.at_least(most.get())))
    result[at.plane, at.row, at.column] = most.get()


def brightest(processor: Processor, stored: Stored) -> Tensor:
    """(1, h, w): each pixel's greatest value over the bands, or -inf if it is missing in all."""
    bands, *size = stored.pixels.shape
    groups = math.ceil(bands / TOGETHER)
    result = processor.empty(f"brightest of {groups}", (groups, *size))
    processor.launch(_brightest, result.shape, *stored, result)
    if groups == 1:
        return result
    zeros = processor.put(f"{groups} zeros", np.zeros(groups))
    return brightest(processor, Stored(result, None, None, zeros))


@plane_by_plane
def _fill_pass(at: Place, values: Planes, depth: Planes, turn: Int, side_weight: Int) -> None:
    """It works in place, since what this pass fills does not yet count as known."""
    code, here, now = at.code, (at.plane, at.row, at.column), at.spread(turn, np.uint8)
    waiting = depth[here].equals(UNFILLED)
    with code.when(waiting.anywhere(), likely=False):
        side = converted(at.spread(side_weight, np.int32), np.int32, np.float32)
        known, weights = {}, {}
        for down, right in filter(any, product((-1, 0, 1), repeat=2)):
            there = at.plane, at.row + down, at.column + right
            weights[there] = at.constant(1) if down and right else side
            known[there] = (depth[there] < now) & at.has_neighbour(down, right, depth)
        reached = waiting & reduce(Condition.__or__, known.values())
        with code.when(reached.anywhere(), likely=False):
            total = count = nothing = at.constant(0)
            for there, is_known in known.items():
                total += is_known.either(values[there] * weights[there], nothing)
                count += is_known.either(weights[there], nothing)
            values[here] = reached.either(total / count, values[here])
            depth[here] = reached.either(now, depth[here])


def fill(processor: Processor, values: Tensor, depth: Tensor, reach: int, side_weight: int) -> None:
    """Spread valid values `reach` pixels into each gap. Both tensors need a border of one."""
    for turn in range(1, reach + 1):
        processor.launch(_fill_pass, values.shape, values, depth, turn, side_weight)


class KeyTables(NamedTuple):
    """keys = weights (x - mean), for x from low to high."""

    mean: Tensor
    low: Tensor
    high: Tensor
    weights: Tensor


def _project(
    at: Place,
    values: Planes,
    mean: Planes,
    low: Planes,
    high: Planes,
    weights: Planes,
    keys: Planes,
) -> None:
    chosen = [(at.plane * TOGETHER + i).at_most(keys.shape[0] - 1) for i in range(TOGETHER)]
    totals = [Variable(at.constant(0)) for _ in chosen]
    with at.code.loop(values.shape[0]) as band:
        values.fetch_ahead(band, at.row, at.column, at.lanes)
        value, least, most = values[band, at.row, at.column], low.entry(band), high.entry(band)
        limited = value.at_least(least).at_most(most)
        # The wilder an outlier, the less the network sees of it, so that it does not ring.
        middle = (least + most) * 0.5
        limit = limited - middle
        faded = middle.plus_product(limit, limit / (value - middle))
        centred = limited.equals(value).either(value, faded) - mean.entry(band)
        for key, total in zip(chosen, totals, strict=True):
            total.set(total.get().plus_product(centred, weights.entry(key, band)))
    for key, total in zip(chosen, totals, strict=True):
        keys[key, at.row, at.column] = total.get()


def project(processor: Processor, values: Tensor, tables: KeyTables, keys: Tensor) -> None:
    """What the network sees of filled values."""
    count, *size = keys.shape
    processor.launch(_project, (math.ceil(count / TOGETHER), *size), values, *tables, keys)
