"""Whether a scene was warped by nearest neighbour, as many orthorectified products are.

That puts two equal spectra side by side, even on busy ground, and all over the scene.
"""

from typing import NamedTuple

import numpy as np

from hsr_runtime.arrays import Array, Floats, Mask
from hsr_runtime.scene.sample import PATCH_SIDE
from hsr_runtime.scene.statistics import quantiles, spread_evenly
from hsr_runtime.windows import round_up

COMPARED_BANDS, COMPARED_STEPS = 8, 4096
FEWEST_REPEATS = 2, 0.002
"""A count, and a share of the busy pixels, beyond those that chance would give."""
MOST_REPEATED = 0.3
"""Beyond this, the scene was enlarged, and its pixels are blocks."""
BUSY_CELL, MOST_CELLS = 40, 0.6
"""Of the cells with this many busy pixels, a warp reaches over this share, and no flaw does."""
WARPED_TRUST = 0.4
"""Each pixel is up to half a pixel from its place. With this share of the detail, that gains."""


class Repeats(NamedTuple):
    share: float = 0.0
    """Of the busy pixels; 0 unless there are more than chance would give."""
    is_everywhere: bool = False

    def trust(self, otherwise: float) -> float:
        """The share of the detail to keep. A warp looks aliased or not by its angle alone."""
        if not self.is_everywhere:
            return otherwise
        return WARPED_TRUST if self.share <= MOST_REPEATED else min(otherwise, WARPED_TRUST)


def _busy_steps(planes: Floats, ordinary: Mask) -> Floats:
    """From each spectrum to the next across, where the steps on both sides are large; or NaN."""
    steps = np.abs(np.diff(planes)).sum(axis=0)
    steps[~(ordinary[..., 1:] & ordinary[..., :-1])] = np.nan
    beside = np.minimum(steps[..., :-2], steps[..., 2:])
    varying = spread_evenly(beside[beside > 0], COMPARED_STEPS)
    usual = quantiles(varying[None], 0.5) if varying.size else np.inf
    return np.where(beside > usual, steps[..., 1:-1], np.float32(np.nan))


def _in_cells(found: Mask, shape: tuple[int, ...]) -> Array:
    """How many of `_busy_steps` are found in each square of patches with this shape."""
    whole = np.zeros((shape[0], *(round_up(side, PATCH_SIDE) for side in shape[1:])), bool)
    whole[:, : found.shape[1], : found.shape[2]] = found
    cells = whole.reshape(-1, PATCH_SIDE, whole.shape[2] // PATCH_SIDE, PATCH_SIDE)
    return np.asarray(cells.sum(axis=(1, 3)).ravel())


def find_repeats(patches: Floats, ordinary: Mask) -> Repeats:
    some = patches[spread_evenly(np.arange(len(patches)), COMPARED_BANDS)]
    across = _busy_steps(some, ordinary)
    down = _busy_steps(some.swapaxes(2, 3), ordinary.swapaxes(1, 2)).swapaxes(1, 2)
    steps = np.concatenate([each[each == each] for each in (across, down)])
    count = np.count_nonzero(steps == 0)
    if count > FEWEST_REPEATS[0]:
        # Small integers are equal by chance, and are then more often a count or two apart.
        differences = np.abs(np.diff(some[len(some) // 2]))[ordinary[..., 1:] & ordinary[..., :-1]]
        least = differences[differences > 0].min(initial=np.inf)
        count -= np.count_nonzero((steps > 0) & (steps < 3.5 * least))
    if count <= max(FEWEST_REPEATS[0], FEWEST_REPEATS[1] * len(steps)):
        return Repeats()
    busy = sum(_in_cells(each == each, ordinary.shape) for each in (across, down))
    reached = np.array([_in_cells(each == 0, ordinary.shape) > 0 for each in (across, down)])
    reached = reached[:, busy >= BUSY_CELL]
    is_everywhere = reached.size > 0 and (
        reached.any(axis=0).mean() > MOST_CELLS and reached.mean(axis=1).min() > MOST_CELLS / 2
    )
    return Repeats(float(count / len(steps)), bool(is_everywhere))
