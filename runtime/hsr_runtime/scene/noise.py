"""What a sharpening filter would amplify in each band: white noise, and stripes along each axis."""

from collections.abc import Callable

import numpy as np

from hsr_runtime.arrays import Array, Floats, Mask
from hsr_runtime.scene.nodata import sum_3x3
from hsr_runtime.scene.statistics import BandStatistics, quantiles, spread_evenly

PLACES = 1000
FEWEST_PLACES = 30
STRIPE_LENGTH = 8
"""Pixels this far apart share a stripe, and little of a scene's fine structure."""
OWN_SHARE = 0.8
"""Of what a neighbouring band cannot explain. The rest is that band's noise."""
SHARED_STRIPES = 0.5
"""Lines that the bands share count this much, since they may be roads."""
USUAL = 0.8, 20.0
"""A share of the steps between pixels, and how many times their size a step may count for. With
less, a few edges on flat ground would pass for noise, and be left blurred."""
MOST_SWAY = 4.0
"""Times the median. Larger values do not count in how one band follows the next."""
CLOUD, CLOUD_BANDS = 6.0, 8
"""Pixels this many deviations from the mean, in any of this many bands, tell of no noise."""
_QUARTILE, _MEDIAN = 0.3186, 0.6745
"""A quarter, and a half, of a Gaussian lies within this many deviations."""


def _white_noise(values: Array) -> Array:
    """From each row's quietest quarter, which texture reaches last."""
    # A saturated area has no noise to tell of. Where most of a band is flat, it has none at all.
    is_flat = values == 0
    is_flat &= is_flat.mean(axis=1, keepdims=True) < 0.5
    return np.asarray(quantiles(np.where(is_flat, np.nan, np.abs(values)), 0.25) / _QUARTILE)


def _stripes(values: Array) -> Array:
    """The deviation of what the two halves of each row have in common."""
    near, far = np.split(values, 2, axis=1)
    alike, unlike = (quantiles(np.abs(x), 0.5) / _MEDIAN for x in (near + far, near - far))
    chance = 1 + 5 / near.shape[1] ** 0.5  # one and a half standard errors of their ratio
    return np.asarray(np.sqrt(np.maximum(alike**2 - chance * unlike**2, 0)) / 2)


def _usual_size(values: Array) -> Array:
    """Each row's RMS, which a cloud or a damaged area cannot rule."""
    most = USUAL[1] * quantiles(np.abs(values), USUAL[0])
    return np.asarray(np.sqrt(np.square(np.minimum(np.abs(values), most[:, None])).mean(axis=1)))


def _whole_and_own(measure: Callable[[Array], Array], values: Array) -> tuple[Array, Array]:
    """Each band's measure, and that of its own part: bands share texture, and not noise."""
    whole = measure(values)
    least = whole.copy()
    # A few damaged pixels would rule the slope, and leave the texture in the rest.
    size = np.hypot(values[1:], values[:-1])
    usual = np.maximum(MOST_SWAY * quantiles(size, 0.5), np.finfo(float).tiny)[:, None]
    sway = np.where(size > usual, 0, 1)
    for own, other in (np.s_[1:], np.s_[:-1]), (np.s_[:-1], np.s_[1:]):
        energy = (sway * np.square(values[other])).sum(axis=1)
        alike = (sway * values[own] * values[other]).sum(axis=1)
        slope = alike / np.where(energy > 0, energy, np.inf)
        rest = values[own] - slope[:, None] * values[other]
        # A band that is a copy of the next says nothing of their noise.
        is_copy = np.square(rest).sum(axis=1) <= 1e-10 * slope**2 * energy
        least[own] = np.minimum(least[own], np.where(is_copy, np.inf, OWN_SHARE * measure(rest)))
    return whole, least


def _inside(pixels: Mask) -> Mask:
    """The pixels whose whole 5x5 is among these."""
    inside = ~sum_3x3(sum_3x3(~pixels))
    inside[:, :2] = inside[:, -2:] = inside[..., :2] = inside[..., -2:] = False
    return np.asarray(inside)


def measure_roughness(
    patches: Floats, ordinary: Mask, stats: BandStatistics
) -> tuple[Array, Array]:
    """(axis, band): the deviation of noise and stripes, and the RMS step between pixels."""
    bands, _, _, width = patches.shape
    rows, lag, clear = patches.reshape(bands, -1), STRIPE_LENGTH, ordinary.copy()
    for band in spread_evenly(np.flatnonzero(stats.deviation), CLOUD_BANDS):
        clear &= (
            np.abs(patches[band] - np.float32(stats.mean[band])) <= CLOUD * stats.deviation[band]
        )
    usable = _inside(clear)

    def filtered(places: Array, offsets: Array, taps: Array) -> Array:
        """White noise keeps its deviation."""
        middle = rows.take(places, axis=1)
        near = rows.take(places + offsets.reshape(-1, 1), axis=1) - middle[:, None]
        weights = (taps.ravel() / np.linalg.norm(taps)).astype(np.float32)
        return np.asarray(np.einsum("t,btp->bp", weights, near), np.float64)

    def stripes(is_pair: Mask, across: int, along: int) -> Array:
        places = spread_evenly(np.ravel_multi_index(np.nonzero(is_pair), usable.shape), PLACES)
        if len(places) < FEWEST_PLACES:
            return np.zeros(bands)
        # The scene's own lines passed through the blur, so the finest ones are the sensor's.
        ends, taps = np.concatenate([places, places + lag * along]), np.array([1, -4, 6, -4, 1])
        whole, own = _whole_and_own(_stripes, filtered(ends, across * np.arange(-2, 3), taps))
        return np.asarray(np.maximum(own, SHARED_STRIPES * whole))

    if not len(places := spread_evenly(np.flatnonzero(usable), PLACES)):
        return np.zeros((2, bands)), np.zeros((2, bands))
    line, taps = np.arange(-1, 2), np.array([1, -2, 1])
    chequer = filtered(places, np.add.outer(line * width, line), np.outer(taps, taps))
    white = _whole_and_own(_white_noise, chequer)[1]
    of_rows = stripes(usable[..., :-lag] & usable[..., lag:], width, 1)
    of_columns = stripes(usable[:, :-lag] & usable[:, lag:], 1, width)
    # Bright objects say nothing of the noise, but they are where the most is to be gained.
    places = spread_evenly(np.flatnonzero(_inside(ordinary)), PLACES)
    steps = [_usual_size(filtered(places, np.array(step), np.ones(1))) for step in (width, 1)]
    return np.hypot(white, [of_rows, of_columns]), np.array(steps)
