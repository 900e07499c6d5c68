"""What is usual in each band of a sample, whatever glints, clouds and gaps it has."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from hsr_runtime.arrays import Array, Floats, Mask
from hsr_runtime.scene.nodata import SIDE_WEIGHT, fill_gaps

CLIP_MARGIN = 8.0
"""Values this many times a band's range beyond that range are outliers."""
WIDEST = 1e9
"""So are those this many deviations from the mean."""
MOST_OUTLIERS = 40, 0.005
"""A count and a share. More than both are the scene itself, such as thin lines on dark ground."""
USUAL = 0.7, 6.0
"""A share of the pixels, and how many times their distance from the median is still usual."""
FLAT = 1e-6
"""A band that varies by less than this share of its level holds only rounding error."""
NOISE = 0.13
"""A band whose neighbouring pixels agree less than this, a correlation of 0.25, shows no scene."""
SPOTS = 600
"""How many pixels give the quantiles, and show which bands are noise."""
FEWEST_PAIRS = 100
CACHED_VALUES = 1 << 16


@dataclass(frozen=True)
class BandStatistics:
    """One value per band. They describe the usual part of the scene."""

    mean: Array
    deviation: Array
    """Zero for a flat or dead band."""
    low: Array
    high: Array
    is_noise: Array
    """Whether neighbouring pixels are unrelated, as in a band that the atmosphere absorbs."""


def band_runs(patches: Array) -> Iterator[slice]:
    """As many bands at a time as stay in the processor's cache."""
    step = max(1, CACHED_VALUES // patches[0].size)
    return (slice(first, first + step) for first in range(0, len(patches), step))


def spread_evenly(places: Array, count: int) -> Array:
    """At most `count` of them. Golden steps fall in with no row length or period."""
    if len(places) <= count:
        return places
    shares = np.arange(count) * (5**0.5 - 1) / 2 % 1
    return np.asarray(places[np.sort((shares * len(places)).astype(int))])


def quantiles(values: Array, share: float) -> Array:
    """Of each row's values other than NaN, or NaN if it has none. `np.nanquantile` is slow."""
    ordered, counts = np.sort(values), np.count_nonzero(values == values, axis=1)
    return np.asarray(ordered[np.arange(len(values)), (share * counts).astype(int)])


def _spots(patches: Floats, known: Array) -> Array:
    """(3, bands, spots): `known` pixels, and those below and beside them or NaN beyond an edge."""
    _, height, width = known.shape
    places = spread_evenly(np.flatnonzero(known), SPOTS) if known.any() else np.zeros(1, int)
    beyond = np.array(
        [places < 0, places // width % height == height - 1, (places + 1) % width == 0]
    )
    steps = np.array([0, width, 1])[:, None] * ~beyond
    spots = patches.reshape(len(patches), -1).take(places + steps, axis=1)
    spots[:, beyond] = np.nan
    return np.asarray(spots.swapaxes(0, 1))


def _median_3x3(rows: Floats, width: int) -> Floats:
    """The median of three medians, of flattened images: at an edge, it takes in the next row."""
    for step in 1, width:
        if rows.shape[1] > 4 * step:
            a, b, c = rows[:, : -2 * step], rows[:, step:-step], rows[:, 2 * step :]
            most = np.maximum(a, b)
            rows = np.maximum(np.minimum(a, b), np.minimum(most, c, out=most), out=most)
    return rows


def _widened(least: Array, most: Array) -> Array:
    reach = CLIP_MARGIN * (most.astype(np.float64) - least)
    return np.array([least - reach, most + reach]).astype(np.float32)


def _limits(rows: Floats, width: int) -> tuple[Array, Mask | None]:
    """What the network may see of these flattened bands, and the values beyond that, if any."""
    smooth = _median_3x3(rows, width)
    low, high = limits = _widened(smooth.min(axis=1), smooth.max(axis=1))
    if (rows.min(axis=1) >= low).all() and (rows.max(axis=1) <= high).all():
        return limits, None
    few = max(MOST_OUTLIERS[0], int(MOST_OUTLIERS[1] * rows.shape[1]))
    for band, values in enumerate(rows):
        if max(np.count_nonzero(values < low[band]), np.count_nonzero(values > high[band])) > few:
            limits[:, band] = _widened(*np.sort(values)[[few, -1 - few]])
    return limits, (rows < low[:, None]) | (rows > high[:, None])


def _moments(
    rows: Floats, median: Floats, unit: Floats, reach: Array, left_out: Mask | None
) -> tuple[Array, Array]:
    """The mean and deviation of the values within `reach` of the median."""
    centred = rows - median[:, None]
    counted = np.abs(centred) <= reach[:, None]
    if left_out is not None:
        counted &= ~left_out
    count = np.array([max(1, np.count_nonzero(band)) for band in counted])
    if (count < rows.shape[1]).any():
        centred *= counted
    centred /= unit[:, None]  # or the squares of tiny or huge units would leave float32
    mean = centred.sum(axis=1) / count
    variance = np.square(centred, out=centred).sum(axis=1) / count - mean**2
    return median + unit * mean, unit * np.sqrt(np.maximum(variance, 0))


def _are_noise(normal: Floats) -> Mask:
    """Which bands are only noise, from z-scored spots."""
    own, next_ = normal[0], normal[1:]
    energy = own * own + next_ * next_
    # Each pair has one vote, from -1 to 1, so that no flaw can outweigh the rest.
    votes = np.divide(2 * own * next_, energy, out=np.zeros_like(energy), where=energy > 0)
    pairs = np.count_nonzero(energy > 0, axis=-1)
    # The smoother direction counts, where there is enough of it to tell.
    is_judged = pairs >= FEWEST_PAIRS
    is_rough = votes.sum(axis=-1) < NOISE * pairs
    return np.asarray(is_judged.any(axis=0) & (is_rough | ~is_judged).all(axis=0))


def measure_bands(patches: Floats, *, usual_only: bool = True) -> tuple[BandStatistics, Mask]:
    """Statistics of patches (bands, count, h, w), and which pixels are ordinary in every band.

    The patches' gaps are filled in place. Without `usual_only`, the mean and the deviation count
    all but the outliers.
    """
    missing, bands = np.isnan(patches), len(patches)
    has_gaps = np.asarray(missing.any(axis=(1, 2, 3)))
    spots = _spots(patches, np.asarray(~missing.all(axis=0)))
    median = quantiles(spots[0], 0.5)
    for band in np.flatnonzero(np.isnan(median)):
        values = patches[band][~missing[band]]
        median[band] = np.median(values) if values.size else 0
    distance = np.abs(spots[0] - median[:, None])
    # An area of one value says nothing of how much the rest varies.
    typical = quantiles(np.where(distance > 0, distance, np.float32(np.nan)), USUAL[0])
    reach = np.nan_to_num(USUAL[1] * typical if usual_only else typical * np.inf, nan=np.inf)
    if has_gaps.any():
        fill_gaps(patches, missing, median, SIDE_WEIGHT if usual_only else 1)

    rows, gaps = patches.reshape(bands, -1), missing.reshape(bands, -1)
    mean, deviation, low, high = np.zeros((4, bands))
    flaws = np.zeros(rows.shape[1], np.int32)
    for run in band_runs(patches):
        (low[run], high[run]), left_out = _limits(rows[run], patches.shape[-1])
        if has_gaps[run].any():
            left_out = gaps[run] if left_out is None else left_out | gaps[run]
        unit = np.where(typical[run] > 0, typical[run], high[run] - low[run]).astype(np.float32)
        unit[unit == 0] = 1
        mean[run], deviation[run] = _moments(rows[run], median[run], unit, reach[run], left_out)
        deviation[run] *= (deviation[run] > FLAT * np.abs(mean[run])) & (low[run] < high[run])
        if left_out is not None:
            flaws += left_out[deviation[run] > 0].sum(axis=0, dtype=np.int32)

    # Even a large area of wild values must leave the keys' squares within float32.
    widest = np.where(deviation > 0, WIDEST * deviation, np.inf)
    low, high = np.maximum(low, mean - widest), np.minimum(high, mean + widest)
    scale = np.where(deviation > 0, deviation, np.inf).astype(np.float32)[:, None]
    is_noise = _are_noise(
        ((spots - mean.astype(np.float32)[:, None]) / scale).clip(-WIDEST, WIDEST)
    )
    # A band that is missing over most of the scene must not leave the fit with no pixels.
    fewest = min(np.quantile(flaws, 0.1, method="lower"), np.count_nonzero(deviation) - 1)
    statistics = BandStatistics(mean, deviation, low, high, is_noise)
    return statistics, (flaws <= fewest).reshape(patches.shape[1:])
