"""Turning a sensor's blur into the one that the model was trained on, one axis at a time.

The filter is written as flows between neighbouring pixels. However a flow is damped or limited,
what one pixel gains the next one loses, so the signal is conserved.
"""

from functools import reduce
from typing import NamedTuple

from hsr_runtime.kernels.code import Vector
from hsr_runtime.kernels.pixels.copying import bordered, mirror
from hsr_runtime.kernels.pixels.finish import floor_under
from hsr_runtime.kernels.pixels.launch import Processor, plane_by_plane
from hsr_runtime.kernels.pixels.planes import Place, Planes, nearby, total
from hsr_runtime.kernels.tensor import Tensor

RADIUS = 3
"""Of the filter, which has 7 taps. A flow has this many weights, and values need this border."""
STEEPEST = 3.0
"""A flow is at most this many times the steps at its place, so an edge does not ring afar."""
CALMING = 0.15
"""The most that flows downhill where there is only noise, as a share of the step there."""


class DeblurTables(NamedTuple):
    """As in `scene.deblurring.Correction`."""

    weights: Tensor
    units: Tensor


class Deblurred(NamedTuple):
    sharp: Tensor
    """It rings beside a bright object, as the model's training inputs did."""
    floored: Tensor
    """The same, but that no dark pixel gives more than it has."""


@plane_by_plane
def _find_flows(
    at: Place,
    values: Planes,
    depth: Planes | None,
    weights: Planes,
    flows: Planes,
    *,
    down: int,
    right: int,
) -> None:
    """What each pixel takes from the next one."""
    band, row, column = here = at.plane, at.row, at.column
    line = [values[band, row + down * i, column + right * i] for i in range(1 - RADIUS, RADIUS + 1)]
    step = {i + 1 - RADIUS: line[i + 1] - line[i] for i in range(len(line) - 1)}
    flow = step[0] * weights.entry(band, 0)
    for far in range(1, RADIUS):
        flow = flow.plus_product(step[-far] + step[far], weights.entry(band, far))
    most = (abs(step[0]) + abs(step[-1]).at_most(abs(step[1]))) * STEEPEST
    is_open = at.has_neighbour(down, right, values)
    if depth is not None:
        is_open &= depth[here].equals(0) & depth[band, row + down, column + right].equals(0)
    flows[here] = is_open.either(flow.at_most(most).at_least(most * -1), at.constant(0))


@plane_by_plane
def _damp(at: Place, flows: Planes, weights: Planes, units: Planes, damped: Planes) -> None:
    """Where the flows are no stronger than noise would make them, they turn back, and calm it."""
    square, unit = nearby(at, flows, at.plane), units.entry(at.plane)
    energy = total([(flow * unit) * (flow * unit) for flow in square])
    share = (at.constant(1) - at.constant(len(square)) / energy).at_least(0)
    weight = weights.entry(at.plane, 0)
    back = (weight < 0).either((at.constant(CALMING) / weight).at_least(-1), at.constant(0))
    damped[at.plane, at.row, at.column] = square[4] * share.plus_product(
        at.constant(1) - share, back
    )


@plane_by_plane
def _move(
    at: Place,
    sharp: Planes,
    values: Planes,
    flows: Planes,
    pedestal: Planes | None,
    sharper: Planes,
    moved: Planes,
    *,
    down: int,
    right: int,
) -> None:
    def along(planes: Planes, step: int) -> Vector:
        return planes[at.plane, at.row + down * step, at.column + right * step]

    nothing, line = at.constant(0), {i: along(values, i) for i in range(-2, 3)}
    flow = {
        i: at.has_neighbour(down * i, right * i, values).either(along(flows, i), nothing)
        for i in range(-2, 2)
    }

    def floor(i: int) -> Vector:
        darkest = reduce(Vector.at_most, (line[i - 1], line[i], line[i + 1]))
        return floor_under(darkest, pedestal, at.plane)

    def paid(i: int) -> Vector:
        """The share of its outflows that a pixel can afford, above its floor."""
        room = line[i] - floor(i)
        owed = flow[i - 1].at_least(0) - flow[i].at_most(0)
        return (owed > room).either(room / owed, at.constant(1))

    before, own, after = paid(-1), paid(0), paid(1)
    taken = flow[0] * (flow[0] > 0).either(after, own)
    given = flow[-1] * (flow[-1] > 0).either(own, before)
    moved[at.plane, at.row, at.column] = (line[0] + (taken - given)).at_least(floor(0))
    sharper[at.plane, at.row, at.column] = along(sharp, 0) + (flow[0] - flow[-1])


def deblur(
    processor: Processor,
    values: Tensor,
    depth: Tensor | None,
    tables: DeblurTables,
    pedestal: Tensor | None,
) -> Deblurred:
    """Filled `values` need a border of RADIUS, and `depth` of one. Nothing flows through a gap."""
    shape = values.shape
    flows, damped = (bordered(processor, name, shape, 2) for name in ("flows", "damped flows"))
    planes = Deblurred(values, values)
    for axis in (0, 1):
        way, weights = {"down": 1 - axis, "right": axis}, tables.weights[axis]
        names = (f"{name} {axis}" for name in Deblurred._fields)
        moved = Deblurred(*(bordered(processor, name, shape, RADIUS) for name in names))
        mirror(processor, planes.sharp, RADIUS)
        if axis:
            mirror(processor, planes.floored, RADIUS)
        processor.launch(_find_flows, shape, planes.sharp, depth, weights, flows, **way)
        mirror(processor, flows, 1)
        processor.launch(_damp, shape, flows, weights, tables.units[axis], damped)
        processor.launch(_move, shape, *planes, damped, pedestal, *moved, **way)
        planes = moved
    return planes
