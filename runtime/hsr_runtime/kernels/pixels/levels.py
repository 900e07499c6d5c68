"""Keys are turned down where they are far beyond the usual, and their detail is turned up again.

A network then meets a cloud or an island at the strength that it was trained on, and the rest
of the scene need not be scaled to suit it.
"""

from functools import reduce
from itertools import product

import numpy as np

from hsr_runtime.arrays import Floats
from hsr_runtime.kernels.code import Int, Vector
from hsr_runtime.kernels.pixels.copying import bordered, grown, mirror
from hsr_runtime.kernels.pixels.host import Host
from hsr_runtime.kernels.pixels.launch import Processor
from hsr_runtime.kernels.pixels.planes import Place, Planes
from hsr_runtime.kernels.tensor import Tensor

SMOOTHING = 2
PEAK_REACH = 4
"""More than the smoothing, so that the level is even over what the network sees of an edge."""
LEVEL_REACH = PEAK_REACH + SMOOTHING


def _peak(at: Place, source: Planes, peaks: Planes, down: Int, right: Int) -> None:
    steps = range(-PEAK_REACH, PEAK_REACH + 1)
    line = (abs(source[at.plane, at.row + down * i, at.column + right * i]) for i in steps)
    peaks[at.plane, at.row, at.column] = reduce(Vector.at_least, line)


def _level(at: Place, peaks: Planes, levels: Planes, *, most: int) -> None:
    steps = list(product(range(-SMOOTHING, SMOOTHING + 1), repeat=2))
    near = (peaks[at.plane, at.row + down, at.column + right] for down, right in steps)
    total = reduce(Vector.__add__, (peak.at_least(most) for peak in near))
    levels[at.plane, at.row, at.column] = total / (most * len(steps))


def find_levels(processor: Processor, keys: Tensor, most: int) -> Tensor:
    """What to divide `keys` by to keep them within `most`. They need a border of LEVEL_REACH."""
    count, rows, columns = keys.shape
    wide = grown(keys, LEVEL_REACH, SMOOTHING)
    across = processor.empty("peaks across", wide.shape)
    processor.launch(_peak, wide.shape, wide, across, 0, 1)
    across = grown(across, -PEAK_REACH, 0)
    peaks = processor.empty("peaks", across.shape)
    processor.launch(_peak, peaks.shape, across, peaks, 1, 0)
    levels = processor.empty("levels", (count, rows, columns))
    processor.launch(_level, levels.shape, grown(peaks, -SMOOTHING), levels, most=most)
    return levels


def _divide(at: Place, keys: Planes, levels: Planes, levelled: Planes) -> None:
    here = at.plane, at.row, at.column
    levelled[here] = keys[here] / levels[here]


def apply_levels(processor: Processor, keys: Tensor, levels: Tensor, levelled: Tensor) -> None:
    processor.launch(_divide, keys.shape, keys, levels, levelled)


def levelled_on_host(keys: Floats, most: int) -> Floats:
    host = Host()
    plain = bordered(host, "plain keys", keys.shape, LEVEL_REACH)
    plain.on_host()[...] = keys
    mirror(host, plain, LEVEL_REACH)
    return np.asarray(keys / find_levels(host, plain, most).on_host())
