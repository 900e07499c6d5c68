"""Wide types in a float32 runtime: a band's level is taken off first, and put back last."""

import numpy as np

from hsr_runtime.arrays import Array, Floats, Mask
from hsr_runtime.errors import InputError
from hsr_runtime.resample import enlarge
from hsr_runtime.scene.statistics import quantiles, spread_evenly

FLOAT32_STEP = 2.0**-23
HIGHEST_LEVEL = 2.0**13
"""In usual steps between neighbours. Float32 then still cuts such a step into a thousand."""
MOST_LOST = 0.05
PAIRS = 1024
FEW_COUNTS = 4
"""Rounding moves a band's mean by a fiftieth of a count or so, which only shows below this."""
MOST_ROUNDED = 0.005


def is_wide(dtype: np.dtype[np.generic]) -> bool:
    """Whether float32 cannot hold every value of this type."""
    return np.result_type(dtype, np.float32) != np.float32


def find_faint_bands(sensed: Floats, sharp: Floats, means: Array, zero: Array, scale: int) -> Mask:
    """The bands of so few counts that rounding a result would move their mean.

    `sharp` is the same patches with their blur corrected.
    """
    faint = np.zeros(len(sensed), bool)
    for band in np.flatnonzero(np.abs(means) < FEW_COUNTS):
        if not (values := sensed[band]).any():
            continue
        fine = enlarge(sharp[band], scale)
        if values.min() >= 0:  # as the floor and the balance would leave it
            fine = fine.clip(0) * (values.mean() / fine.clip(0).mean())
        fine += np.float32(zero[band] % 1)
        moved = (np.rint(fine) - fine).mean(dtype=float)
        faint[band] = abs(moved) > MOST_ROUNDED * np.abs(values).mean()
    return faint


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
