"""Wide types in a float32 runtime: a band's level is taken off first, and put back last."""

import numpy as np

from hsr_runtime.arrays import Array, Mask
from hsr_runtime.errors import InputError
from hsr_runtime.scene.statistics import quantiles, spread_evenly

FLOAT32_STEP = 2.0**-23
HIGHEST_LEVEL = 2.0**13
"""In usual steps between neighbours. Float32 then still cuts such a step into a thousand."""
MOST_LOST = 0.05
PAIRS = 1024
FEW_COUNTS = 64
"""As a band's limit, which lies eight ranges beyond its values: these then stay under about 8."""


def is_wide(dtype: np.dtype[np.generic]) -> bool:
    """Whether float32 cannot hold every value of this type."""
    return np.result_type(dtype, np.float32) != np.float32


def have_few_counts(low: Array, high: Array, pedestal: Array | None) -> Mask:
    """The bands, with these limits, whose mean would show the rounding of a result to integers."""
    reach = np.abs(np.array([low, high]) + (0 if pedestal is None else pedestal))
    return np.asarray(reach.max(axis=0) <= FEW_COUNTS)


def find_pedestal(stored: Array, known: Array, zero: Array, name: str) -> Array | None:
    """What to take from each band of stored patches, besides `zero`, if anything.

    `known` is False where a value is missing.
    """
    stored, known = np.ma.getdata(stored).reshape(len(stored), -1), known.reshape(len(stored), -1)
    places = spread_evenly(np.flatnonzero(known.any(axis=0)), PAIRS)
    if not places.size:
        return None
    values, beside = (
        np.where(known[:, at], stored[:, at].astype(np.float64), np.nan) - zero[:, None]
        for at in (places, np.maximum(places - 1, 0))
    )
    steps = np.abs(beside - values)
    steps[~(steps > 1e-14 * np.abs(values))] = np.nan  # float64's own rounding
    varying = quantiles(np.where(np.isnan(steps), np.nan, values), 0.5)
    level = np.nan_to_num(np.where(np.isnan(varying), quantiles(values, 0.5), varying))
    usual = np.nan_to_num(quantiles(steps, 0.5))
    pedestal = np.where(np.abs(level) > HIGHEST_LEVEL * usual, level, 0)
    resolution = FLOAT32_STEP * np.abs(values - pedestal[:, None])
    lost = (steps >= usual[:, None] / 2) & (resolution > steps)
    if (shares := lost.mean(axis=1)).max() > MOST_LOST:
        band = int(shares.argmax())
        raise InputError(
            f"band {band + 1} of {name} has steps of about {usual[band]:.3g} on levels from "
            f"{np.nanmin(values[band]):.3g} to {np.nanmax(values[band]):.3g}, which is more than "
            "float32 arithmetic keeps: upscale each level apart, with the others as nodata"
        )
    return pedestal if pedestal.any() else None
