"""The network's detail, as a filter of the input's own fine structure.

A subpixel is made of the materials round it. So its detail is fitted, over all the keys, as a
weighted sum of the fine structure at its pixel and the four beside it. What is left is a change
of spectrum that nothing nearby vouches for, which is mostly error, and is dropped.
"""

from collections.abc import Callable, Sequence
from itertools import combinations_with_replacement
from typing import NamedTuple

from hsr_runtime.kernels.code import Index, Variable, Vector
from hsr_runtime.kernels.pixels.launch import Processor
from hsr_runtime.kernels.pixels.planes import Place, Planes, interleaved, separated, total
from hsr_runtime.kernels.tensor import Tensor

CROSS = (0, 0), (0, 1), (0, -1), (1, 0), (-1, 0)
RIDGE = 0.002
"""As a share of the energy of the fine structure there."""
_BLANK = 1e-20
"""An energy that keeps flat keys from being divided by zero."""


class Stencils(NamedTuple):
    """A plane for each place of the cross."""

    weights: Tensor
    """On the result's grid."""
    means: Tensor
    """Of each block of those."""


def crossed(at: Place, planes: Planes, plane: Index) -> list[Vector]:
    return [planes[plane, at.row + down, at.column + right] for down, right in CROSS]


def weighted(start: Vector, weights: Sequence[Vector], values: Sequence[Vector]) -> Vector:
    for weight, value in zip(weights, values, strict=True):
        start = start.plus_product(weight, value)
    return start


def _solver(upper: dict[tuple[int, int], Vector]) -> Callable[[list[Vector]], list[Vector]]:
    """Gaussian elimination of a positive definite matrix, which needs no pivoting."""
    count, pivots, factors = len(CROSS), [], {}
    for first in range(count):
        pivots.append(1 / upper[first, first])
        for row in range(first + 1, count):
            factors[first, row] = factor = upper[first, row] * pivots[first] * -1
            for column in range(row, count):
                upper[row, column] = upper[row, column].plus_product(upper[first, column], factor)

    def solve(values: list[Vector]) -> list[Vector]:
        for (first, row), factor in factors.items():
            values[row] = values[row].plus_product(values[first], factor)
        values = [value * pivot for value, pivot in zip(values, pivots, strict=True)]
        for (first, row), factor in reversed(factors.items()):
            values[first] = values[first].plus_product(values[row], factor)
        return values

    return solve


def _fit(
    at: Place,
    detail: Planes,
    levels: Planes,
    fine: Planes,
    weights: Planes,
    means: Planes,
    *,
    scale: int,
) -> None:
    def levelled(key: Index) -> list[Vector]:
        """As the network saw it, so that a wild key does not rule the fit."""
        dimming = 1 / levels[key, at.row, at.column]
        return [value * dimming for value in crossed(at, fine, key)]

    def zeros(count: int) -> list[Variable]:
        return [Variable(at.constant(0)) for _ in range(count)]

    def accumulate(sum_: Variable, one: Vector, other: Vector) -> None:
        sum_.set(sum_.get().plus_product(one, other))

    places, keys = range(len(CROSS)), detail.shape[0]
    pairs = list(combinations_with_replacement(places, 2))
    gram = dict(zip(pairs, zeros(len(pairs)), strict=True))
    with at.code.loop(keys) as key:
        structure = levelled(key)
        for (one, other), entry in gram.items():
            accumulate(entry, structure[one], structure[other])
    ridge = total([gram[place, place].get() for place in places]) * RIDGE + _BLANK
    for place in places:
        gram[place, place].set(gram[place, place].get() + ridge)
    solve, sums = _solver({pair: entry.get() for pair, entry in gram.items()}), zeros(len(CROSS))

    with at.code.loop((at.row + 1) * scale, start=at.row * scale) as row:
        products = [zeros(len(CROSS)) for _ in range(scale)]
        with at.code.loop(keys) as key:
            structure = levelled(key)
            detail.fetch_ahead(key, row, at.column * scale, scale * at.lanes)
            line = detail.load(key, row, at.column * scale, lanes=scale * at.lanes)
            for part, entries in zip(separated(line, scale), products, strict=True):
                for entry, value in zip(entries, structure, strict=True):
                    accumulate(entry, part, value)
        solved = [solve([entry.get() for entry in entries]) for entries in products]
        for place, subpixels in enumerate(zip(*solved, strict=True)):
            weights[place, row, at.column * scale] = interleaved(subpixels)
            sums[place].set(sums[place].get() + total(subpixels))
    for place in places:
        means[place, at.row, at.column] = sums[place].get() * scale**-2


def fit_stencils(processor: Processor, detail: Tensor, levels: Tensor, fine: Tensor) -> Stencils:
    """`fine` is the keys' fine structure, with a border of one."""
    size, fine_size = levels.shape[1:], detail.shape[1:]
    stencils = Stencils(
        processor.empty("stencils", (len(CROSS), *fine_size)),
        processor.empty("stencil means", (len(CROSS), *size)),
    )
    scale = fine_size[0] // size[0]
    processor.launch(_fit, (1, *size), detail, levels, fine, *stencils, scale=scale)
    return stencils
