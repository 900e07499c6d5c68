"""The finish step: the bicubic image plus each band's share of the detail, stored in one pass.

A place is the blocks of a run of input pixels, in a group of bands.
"""

import math
from collections.abc import Callable, Sequence
from enum import IntEnum
from functools import reduce
from typing import NamedTuple

from hsr_runtime.kernels.code import Index, Int, Pointer, Variable, Vector
from hsr_runtime.kernels.pixels.encode import Encoder, Target
from hsr_runtime.kernels.pixels.launch import Processor
from hsr_runtime.kernels.pixels.planes import Place, Planes, nearby, separated, total
from hsr_runtime.kernels.pixels.prepare import TOGETHER
from hsr_runtime.kernels.pixels.stencils import crossed, weighted
from hsr_runtime.kernels.tensor import Tensor
from hsr_runtime.resample import BICUBIC_REACH, enlarging_taps
from hsr_runtime.windows import Window

OFFSETS = range(-BICUBIC_REACH, BICUBIC_REACH + 1)


class Means(IntEnum):
    """What each block of the result averages."""

    FREE = 0
    BALANCED = 1
    """What the sources' balance says."""
    EXACT = 2
    """Its input pixel, after rounding too."""


class Sources(NamedTuple):
    """What the finish step reads, all of one window."""

    values: Tensor
    """Filled, with a border of two."""
    detail: Tensor
    mix: Tensor
    pedestal: Tensor | None = None
    """How far above physical zero each band's values count from."""
    faint: Tensor | None = None
    """1 for each band of so few counts that rounding would lose its signal. Its means are EXACT."""
    predicted: Tensor | None = None
    """If given, `detail` holds stencils, which filter this, and `mix` is not read."""
    gains: Tensor | None = None
    """Each band's share of what they give."""
    smooth: Tensor | None = None
    """What bicubic enlarges, if not `values`."""
    excess: Tensor | None = None
    wealth: Tensor | None = None
    rates: Tensor | None = None
    """A block's mean is its pixel, plus its excess, less its wealth times the 3x3 rates."""

    @property
    def scale(self) -> int:
        return self.detail.shape[1] // self.values.shape[1]

    def of_bands(self, bands: slice) -> "Sources":
        names = "values", "mix", "pedestal", "faint", "predicted", "gains", "smooth"
        given = {name: each for name in names if (each := getattr(self, name)) is not None}
        return self._replace(**{name: each[bands] for name, each in given.items()})

    def crop(self, window: Window) -> "Sources":
        detail = self.detail.crop(window.scaled(self.scale))
        others = (None if each is None else each.crop(window) for each in self[5:])
        return Sources(self.values.crop(window), detail, *self[2:5], *others)


def interpolated(line: Sequence[Vector], taps: Sequence[Vector | float]) -> Vector:
    """Taken from the middle value, so that a line of one value keeps it exactly."""
    value = middle = line[BICUBIC_REACH]
    for offset, other, tap in zip(OFFSETS, line, taps, strict=True):
        if offset and tap:
            value = value.plus_product(other - middle, tap)
    return value


def around(at: Place, planes: Planes, band: Int) -> list[list[Vector]]:
    """The columns of input pixels that bicubic reads."""
    row, column = at.row, at.column
    return [[planes[band, row + down, column + right] for down in OFFSETS] for right in OFFSETS]


def floor_under(darkest: Vector, pedestal: Planes | None, band: Int) -> Vector:
    """Ringing would drive a dark pixel beside a bright one negative, and ruin its spectrum."""
    height = darkest if pedestal is None else darkest + pedestal.entry(band)
    return darkest.plus_product(abs(height), -0.5)


class _Blocks:
    """Local room for some blocks, a row at a time."""

    def __init__(self, at: Place, count: int, scale: int) -> None:
        self._room, self._lanes, self._scale = at.local(count * scale**2), at.lanes, scale

    def _row(self, row: Index) -> list[Pointer]:
        return [self._room + (row * self._scale + i) * self._lanes for i in range(self._scale)]

    def __getitem__(self, row: Index) -> list[Vector]:
        return [place.load(self._lanes) for place in self._row(row)]

    def __setitem__(self, row: Index, subpixels: Sequence[Vector]) -> None:
        for place, values in zip(self._row(row), subpixels, strict=True):
            place.store(values)


def _detail_reader(
    at: Place, detail: Planes, scale: int, keys: int
) -> Callable[[Index, Index], list[Vector]]:
    """What gives a row of a key's blocks."""

    def read(key: Index, row: Index) -> list[Vector]:
        line = detail.load(key, at.row * scale + row, at.column * scale, lanes=scale * at.lanes)
        return separated(line, scale)

    if at.code.address_space:  # a GPU's thread has no room for them all
        return read
    # Every band reads this detail, whose planes would fight over the same cache sets.
    blocks = _Blocks(at, keys, scale)
    with at.code.loop(keys) as key, at.code.loop(scale) as row:
        blocks[row * keys + key] = read(key, row)
    return lambda key, row: blocks[row * keys + key]


def _bands_at_once(at: Place, scale: int) -> int:
    """As many as leave their sums in registers."""
    room = 64 // scale**2 if at.code.address_space else max(at.lanes, 8) // scale
    return 4 if room >= 4 else max(1, min(room, 2))


def _mix_into(
    blocks: _Blocks,
    at: Place,
    read: Callable[[Index, Index], list[Vector]],
    mix: Planes,
    bands: Sequence[Int],
    scale: int,
    keys: int,
) -> None:
    for row in at.each(scale):
        sums = [[Variable(at.constant(0)) for _ in range(scale)] for _ in bands]
        with at.code.loop(keys) as key:
            parts = read(key, row)
            for band, totals in zip(bands, sums, strict=True):
                share = mix.entry(band, key)
                for each, part in zip(totals, parts, strict=True):
                    each.set(each.get().plus_product(part, share))
        for index, totals in enumerate(sums):
            blocks[row + index * scale] = [each.get() for each in totals]


def _settling(
    lack: Vector, mean: Vector, top: Vector, floor: Vector, ceiling: Vector | None
) -> tuple[Vector, Vector, Vector]:
    """Each value v of a block moves by a + b (v - c), which adds `lack` within the bounds."""
    nothing, is_scaled, bound = lack * 0, lack < 0, floor
    if ceiling is not None:
        is_scaled, bound = is_scaled | (top + lack > ceiling), is_scaled.either(floor, ceiling)
    slope = lack / (mean - bound)
    slope = (is_scaled & (slope < 0)).either(slope.at_least(-1), nothing)
    return is_scaled.either(nothing, lack), slope, bound


def _finish(
    at: Place,
    values: Planes,
    detail: Planes,
    mix: Planes,
    pedestal: Planes | None,
    faint: Planes | None,
    predicted: Planes | None,
    gains: Planes | None,
    smooth: Planes | None,
    surplus: Planes | None,
    wealth: Planes | None,
    rates: Planes | None,
    pixels: Planes,
    *encoding: Planes | None,
    scale: int,
    keys: int,
    means: int,
) -> None:
    encoder, first = Encoder(at, scale, pixels, *encoding), at.plane * TOGETHER
    read = _detail_reader(at, detail, scale, keys)
    count = 1 if predicted else _bands_at_once(at, scale)
    blocks, last = _Blocks(at, count, scale), values.shape[0] - 1

    def finish_band(band: Int, top: Index) -> None:
        here, columns = (band, at.row, at.column), around(at, values, band)
        own = values[here]
        if predicted and gains:
            structure = [value * gains[here] for value in crossed(at, predicted, band)]
        darkest = reduce(Vector.at_most, (v for column in columns[1:-1] for v in column[1:-1]))
        floor, ceiling = floor_under(darkest, pedestal, band), None
        if means and (limits := encoder.limits(band)):
            floor, ceiling = floor.at_least(limits[0]), limits[1]
        # Across first, as that is the same for every row.
        lines = list(zip(*(around(at, smooth, band) if smooth else columns), strict=True))
        across = [[interpolated(line, x) for line in lines] for x in enlarging_taps(scale).tolist()]
        excess, highest = at.constant(0), floor
        for row, down in enumerate(enlarging_taps(scale).tolist()):
            parts = [interpolated(line, down) for line in across]
            if predicted:
                stencils = zip(parts, *(read(place, row) for place in range(keys)), strict=True)
                parts = [weighted(part, weights, structure) for part, *weights in stencils]
            else:
                parts = [x + y for x, y in zip(parts, blocks[top + row], strict=True)]
            parts = [part.at_least(floor) for part in parts]
            if ceiling is not None:
                parts = [part.at_most(ceiling) for part in parts]
                highest = reduce(Vector.at_least, parts).at_least(highest)
            blocks[top + row] = parts
            excess += reduce(Vector.__add__, (part - own for part in parts))
        extra = excess * scale**-2

        def store(lack: Vector, remainder: Variable | None = None) -> None:
            step, slope, bound = _settling(lack, own + extra, highest, floor, ceiling)
            for line in at.each(scale):
                parts = blocks[top + line]
                if means:
                    parts = [(part + step).plus_product(part - bound, slope) for part in parts]
                encoder.store(band, line, parts, remainder)

        def store_exact() -> None:
            store(extra * -1, encoder.remainder() if means else None)

        def store_balanced() -> None:
            assert surplus
            assert wealth
            assert rates
            store(surplus[here] - wealth[here] * total(nearby(at, rates, band)) - extra)

        if means != Means.BALANCED:
            store_exact()
        elif faint is None:
            store_balanced()
        else:
            with at.code.when(is_faint := (faint.entry(band) > 0).anywhere(), likely=False):
                store_exact()
            with at.code.when(~is_faint):
                store_balanced()

    with at.code.loop((first + TOGETHER).at_most(last + 1), count, start=first) as start:
        bands = [(start + index).at_most(last) for index in range(count)]
        if not predicted:
            _mix_into(blocks, at, read, mix, bands, scale, keys)
        for index in at.each(count):
            finish_band((start + index).at_most(last), index * scale)
    encoder.close()


def finish(processor: Processor, sources: Sources, target: Target, means: Means) -> None:
    bands, *size = sources.values.shape
    constants = {"scale": sources.scale, "keys": sources.detail.shape[0], "means": int(means)}
    processor.launch(_finish, (math.ceil(bands / TOGETHER), *size), *sources, *target, **constants)


def _correct(
    at: Place, values: Planes, fine: Planes, taps: Planes, corrected: Planes, *, scale: int
) -> None:
    given = values[at.plane, at.row, at.column]
    lack = Variable(at.constant(0))
    with at.code.loop(len(OFFSETS) * scale) as index:
        row, line = (at.row - BICUBIC_REACH) * scale + index, at.constant(0)
        for right in OFFSETS:
            block = fine.load(at.plane, row, (at.column + right) * scale, lanes=scale * at.lanes)
            for tap, part in enumerate(separated(block, scale), (right + BICUBIC_REACH) * scale):
                line = line.plus_product(given - part, taps.entry(tap))
        lack.set(lack.get().plus_product(line, taps.entry(index)))
    # A dark pixel beside a bright one must keep some of its signal.
    step = (given < 0).either(lack.get(), lack.get().at_least(given * -0.5))
    corrected[at.plane, at.row, at.column] = given + step


def correct(
    processor: Processor, values: Tensor, fine: Tensor, taps: Tensor, corrected: Tensor
) -> None:
    """Twice the input less the shrunken result, which needs a border of two input pixels."""
    scale = fine.shape[1] // values.shape[1]
    processor.launch(_correct, corrected.shape, values, fine, taps, corrected, scale=scale)
