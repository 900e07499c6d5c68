"""What each block of the result must average, for no signal to be made or lost.

Bicubic only moves signal between blocks. What a block gets from the detail, the floor or a filled
gap is a debt, which that block and its neighbours pay. So sums hold over a few pixels.
"""

from functools import reduce
from itertools import product
from typing import cast

from hsr_runtime.kernels.code import Condition, Variable, Vector
from hsr_runtime.kernels.pixels.copying import Scratch, mirror
from hsr_runtime.kernels.pixels.finish import OFFSETS, Sources, around, floor_under, interpolated
from hsr_runtime.kernels.pixels.launch import Processor, plane_by_plane
from hsr_runtime.kernels.pixels.planes import Place, Planes, nearby, total
from hsr_runtime.kernels.pixels.stencils import CROSS, crossed, weighted
from hsr_runtime.kernels.tensor import Tensor
from hsr_runtime.resample import enlarging_taps

SCRATCH_SETS = 6
MOST_LENT = 0.75
"""The share of a pixel's height above its floor that its block may give to others."""
KEPT = 0.5
"""The share that it keeps of what bicubic moves in. That pays for the ring beyond, which is cut."""
MOST_BORROWED = 0.75
"""The share of its neighbours' mean height that a block may take, beyond what bicubic moves."""


def _bicubic_mean(at: Place, planes: Planes, scale: int) -> Vector:
    taps = enlarging_taps(scale).mean(axis=0).tolist()
    return interpolated([interpolated(line, taps) for line in around(at, planes, at.plane)], taps)


def _traded(at: Place, values: Planes, depth: Planes, moved: Vector, scale: int) -> Vector:
    """The part of what bicubic `moved` into each block that came from valid pixels."""
    band, row, column = here = at.plane, at.row, at.column
    # Two long vectors cover all five columns.
    columns = OFFSETS if at.lanes < len(OFFSETS) else (OFFSETS[0], OFFSETS[-1])
    gaps = (~depth[band, row + y, column + x].equals(0) for y, x in product(OFFSETS, columns))
    traded, taps = Variable(moved), enlarging_taps(scale).mean(axis=0).tolist()
    with at.code.when(reduce(Condition.__or__, gaps).anywhere(), likely=False):
        for (y, down), (x, across) in product(zip(OFFSETS, taps, strict=True), repeat=2):
            there = band, row + y, column + x
            less = traded.get().plus_product(values[here] - values[there], down * across)
            traded.set(depth[there].equals(0).either(traded.get(), less))
    return cast(Vector, traded.get())


@plane_by_plane
def _find_debts(
    at: Place,
    values: Planes,
    smooth: Planes | None,
    means: Planes,
    predicted: Planes,
    gains: Planes,
    pedestal: Planes | None,
    ceilings: Planes | None,
    depth: Planes,
    excess: Planes,
    debts: Planes,
    wealth: Planes,
    *,
    scale: int,
) -> None:
    here, square = (at.plane, at.row, at.column), nearby(at, values, at.plane)
    moved = _bicubic_mean(at, values, scale) - square[4]
    darkest, brightest = reduce(Vector.at_most, square), reduce(Vector.at_least, square)
    floor = floor_under(darkest, pedestal, at.plane)
    height, usual_height = square[4] - floor, total(square) * (1 / len(square)) - floor
    weights = [means[place, at.row, at.column] for place in range(len(CROSS))]
    added = weighted(at.constant(0), weights, crossed(at, predicted, at.plane)) * gains[here]
    if smooth is not None:
        added += _bicubic_mean(at, smooth, scale) - square[4] - moved
    extra = moved + added.at_most(usual_height * MOST_BORROWED)
    extra = extra.at_least(moved.at_least(0) * KEPT - height * MOST_LENT)
    room = height + extra
    if ceilings is not None:  # What would saturate goes to neighbours that have room for it.
        headroom = ceilings.entry(at.plane) - square[4]
        extra = extra.at_most(headroom)
        room = (height + extra).at_most(headroom - extra).at_least(0)
    excess[here], debt = extra, extra - _traded(at, values, depth, moved, scale)
    # Blocks pay by their contrast, so calm ground beside an edge is left alone.
    means_to_pay = (brightest - darkest + abs(debt)).at_most(room)
    is_valid = depth[here].equals(0)
    debts[here] = is_valid.either(debt, at.constant(0))
    wealth[here] = is_valid.either(means_to_pay, at.constant(0))


@plane_by_plane
def _find_rates(at: Place, debts: Planes, wealth: Planes, rates: Planes) -> None:
    here, payers = (at.plane, at.row, at.column), total(nearby(at, wealth, at.plane))
    rates[here] = (payers > 0).either(debts[here] / payers, at.constant(0))


def find_balance(
    processor: Processor,
    sources: Sources,
    means: Tensor,
    ceilings: Tensor | None,
    depth: Tensor,
    scratch: Scratch,
) -> Sources:
    """`sources` with their balance, which is right but for two pixels from a cut.

    `means` are the stencils', and `depth` needs a border of two. The first two of `scratch` are
    left alone.
    """
    shape = sources.values.shape
    excess, debts, wealth, rates = (scratch[index] for index in range(2, SCRATCH_SETS))
    detail, limits = (means, sources.predicted, sources.gains), (sources.pedestal, ceilings, depth)
    operands = sources.values, sources.smooth, *detail, *limits, excess, debts, wealth
    processor.launch(_find_debts, shape, *operands, scale=sources.scale)
    mirror(processor, wealth, 1)
    processor.launch(_find_rates, shape, debts, wealth, rates)
    mirror(processor, rates, 1)
    return sources._replace(excess=excess, wealth=wealth, rates=rates)
