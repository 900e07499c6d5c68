"""How much of the network's detail each band takes at each input pixel: from none to all.

Only the input's own fine structure nearby can vouch for detail.
"""

from functools import reduce
from typing import NamedTuple

from hsr_runtime.kernels.code import Variable, Vector
from hsr_runtime.kernels.pixels.copying import Scratch, bordered, grown
from hsr_runtime.kernels.pixels.launch import Processor, plane_by_plane
from hsr_runtime.kernels.pixels.planes import Place, Planes, nearby, total
from hsr_runtime.kernels.tensor import Tensor

QUIETEST = 0.005
"""Keys with less fine structure than this are blank to a network, which answers with a grid."""
NOISE_MARGIN = 3.0
"""Detail begins where the fine structure has this many times the energy of the scene's noise."""
WHITENESS = 0.5, 0.9
"""Detail fades between these ratios of the finest energy to the slopes', which is 1 for noise."""
SLACK = 1.2
"""A band that nearly follows the keys takes all their detail."""
CONTRAST_REACH, NOISE_REACH = 2, 3
_CONTRAST, _CHEQUER, _SLOPE = range(3)


class GainTables(NamedTuple):
    units: Tensor
    """One over each band's scale, which keeps its squares within float32."""
    key_noise: Tensor
    trust: Tensor


class Structure(NamedTuple):
    """Of the keys, with a border of NOISE_REACH."""

    fine: Tensor
    """Each pixel less the mean of its 3x3."""
    energies: Tensor


class Gains(NamedTuple):
    predicted: Tensor
    """Each band's fine structure, as `mix` makes it of the keys'. It has a border of one."""
    gains: Tensor


def _fine(square: list[Vector]) -> Vector:
    """Exactly zero where all nine are equal."""
    return total([square[4] - other for other in square[:4] + square[5:]]) * (1 / 9)


def _share(at: Place, values: Vector) -> Vector:
    """From 0 to 1, and 0 for the NaN of nothing over nothing."""
    return (values > 0).either(values.at_most(1), at.constant(0))


def _find_structure(at: Place, keys: Planes, fine: Planes, energies: Planes) -> None:
    sums = [Variable(at.constant(0)) for _ in range(3)]
    with at.code.loop(keys.shape[0]) as key:
        square = nearby(at, keys, key)
        fine[key, at.row, at.column] = own = _fine(square)
        above, level, below = (
            (a - b) + (c - b) for a, b, c in (square[:3], square[3:6], square[6:])
        )
        chequer = ((above - level) + (below - level)) * (1 / 6)
        across, down = (square[5] - square[3]) * 0.5, (square[7] - square[1]) * 0.5
        for kind, part in (_CONTRAST, own), (_CHEQUER, chequer), (_SLOPE, across), (_SLOPE, down):
            sums[kind].set(sums[kind].get().plus_product(part, part))
    for kind, energy in enumerate(sums):
        energies[kind, at.row, at.column] = energy.get()


def find_structure(processor: Processor, keys: Tensor) -> Structure:
    """`keys` need a border of NOISE_REACH + 1."""
    fine = bordered(processor, "fine keys", keys.shape, NOISE_REACH)
    energies = bordered(processor, "energies", (3, *keys.shape[1:]), NOISE_REACH)
    wide = [grown(each, NOISE_REACH) for each in (keys, fine, energies)]
    processor.launch(_find_structure, (1, *wide[0].shape[1:]), *wide)
    return Structure(fine, energies)


def _find_fade(
    at: Place, levels: Planes, energies: Planes, key_noise: Planes, trust: Planes, fade: Planes
) -> None:
    """The gain that all bands share."""
    blank = Variable(key_noise.entry(0) * NOISE_MARGIN)
    with at.code.loop(levels.shape[0]) as key:
        level = levels[key, at.row, at.column]
        blank.set(blank.get().plus_product(level * level, QUIETEST**2))
    square = nearby(at, energies, _CONTRAST, CONTRAST_REACH)
    contrast = total(square) * (1 / len(square))
    chequer, slope = (total(nearby(at, energies, kind, NOISE_REACH)) for kind in (_CHEQUER, _SLOPE))
    real, noise = WHITENESS
    reasons = (
        trust.entry(0),
        at.constant(1) - blank.get() / contrast,
        (at.constant(noise) - chequer / slope) * (1 / (noise - real)),
    )
    fade[0, at.row, at.column] = reduce(Vector.__mul__, (_share(at, each) for each in reasons))


def _mixed(at: Place, mix: Planes, planes: Planes, keys: int) -> Vector:
    """This place's band's share of the keys' `planes`."""
    if keys > 32:
        result = Variable(at.constant(0))
        with at.code.loop(keys) as key:
            part = planes[key, at.row, at.column]
            result.set(result.get().plus_product(part, mix.entry(at.plane, key)))
        return total([result.get()])
    sums = [at.constant(0)] * min(keys, 4)
    for each in range(keys):
        part = planes[each, at.row, at.column]
        sums[each % 4] = sums[each % 4].plus_product(part, mix.entry(at.plane, each))
    return total(sums)


@plane_by_plane
def _predict(
    at: Place,
    values: Planes,
    fine: Planes,
    mix: Planes,
    units: Planes,
    own: Planes,
    predicted: Planes,
    *,
    keys: int,
) -> None:
    here = at.plane, at.row, at.column
    own[here] = _fine(nearby(at, values, at.plane)) * units.entry(at.plane)
    predicted[here] = _mixed(at, mix, fine, keys)


@plane_by_plane
def _agree(
    at: Place, own: Planes, predicted: Planes, units: Planes, fade: Planes, gains: Planes
) -> None:
    xs, unit = nearby(at, own, at.plane), units.entry(at.plane)
    ys = [value * unit for value in nearby(at, predicted, at.plane)]
    xx = xy = yy = at.constant(0)
    for x, y in zip(xs, ys, strict=True):
        xx, xy, yy = xx.plus_product(x, x), xy.plus_product(x, y), yy.plus_product(y, y)
    # The squared correlation, times the squared ratio of the two if the band's is the weaker.
    agreement = _share(at, xy / yy * (abs(xy) / xx.at_least(yy)) * SLACK)
    gains[at.plane, at.row, at.column] = agreement * fade[0, at.row, at.column]


def find_gains(
    processor: Processor,
    values: Tensor,
    structure: Structure,
    levels: Tensor,
    mix: Tensor,
    tables: GainTables,
    scratch: Scratch,
) -> Gains:
    """A band takes detail as far as its own fine structure is what `mix` makes of the keys'.

    The result is the first two of `scratch`.
    """
    predicted, gains, own = scratch[0], scratch[1], scratch[2]
    fade = processor.empty("fade", (1, *values.shape[1:]))
    shared = levels, structure.energies, tables.key_noise, tables.trust, fade
    processor.launch(_find_fade, fade.shape, *shared)
    wide = [grown(each, 1) for each in (values, structure.fine, own, predicted)]
    operands = wide[0], wide[1], mix, tables.units, wide[2], wide[3]
    processor.launch(_predict, wide[0].shape, *operands, keys=levels.shape[0])
    processor.launch(_agree, values.shape, own, predicted, tables.units, fade, gains)
    return Gains(predicted, gains)
