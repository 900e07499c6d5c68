"""How a scene's bands become the network's, and how the network's detail returns to them."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from hsr_runtime.arrays import Array, Floats
from hsr_runtime.cubes import Metadata
from hsr_runtime.kernels.tensor import Tensor
from hsr_runtime.model.spec import ModelSpec
from hsr_runtime.scene.nodata import physical_step
from hsr_runtime.scene.statistics import BandStatistics

logger = logging.getLogger(__name__)

SAME_UNITS = 1 / 200, 30
"""How much darker or brighter than a training set a scene in its units can be."""
FEWEST_CLEAR = 0.05
"""Where no more than this share of the bands show a scene, the sample is mostly sea or the like,
and what little it holds may be in any band."""


@dataclass(frozen=True)
class BandMap:
    """keys = to_keys (x - mean) for x from low to high, and x's detail = mix (the keys')."""

    mean: Floats
    low: Floats
    high: Floats
    to_keys: Floats
    mix: Floats

    @property
    def spread(self) -> Array:
        """About each band's deviation; 0 for a band that takes no detail."""
        return np.asarray(np.abs(self.mix).sum(axis=1))

    def keys(self, filled: Floats) -> Floats:
        """What the network sees of (bands, ...)."""
        from hsr_runtime.kernels.pixels.host import Host
        from hsr_runtime.kernels.pixels.prepare import KeyTables, project

        values = np.asarray(filled, np.float32).reshape(len(filled), 1, -1)
        keys = np.empty((len(self.to_keys), *values.shape[1:]), np.float32)
        tables = KeyTables(*map(Tensor.of, (self.mean, self.low, self.high, self.to_keys)))
        project(Host(), Tensor.of(values), tables, Tensor.of(keys))
        return keys.reshape(-1, *filled.shape[1:])


def key_weights(
    statistics: BandStatistics, keys: int, good_bands: Sequence[bool] | None = None
) -> Array:
    """W (keys, bands): each key is the mean of a run of useful bands. Too few are repeated."""
    useful = statistics.deviation > 0
    if good_bands is not None and (good := useful & np.array(good_bands, bool)).any():
        useful = good
    if (clear := useful & ~statistics.is_noise).sum() > FEWEST_CLEAR * useful.sum():
        useful = clear
    indices = np.flatnonzero(useful)
    weights = np.zeros((keys, len(useful)))
    edges = np.arange(keys + 1) * len(indices) // keys
    for key in range(keys if len(indices) else 0):
        run = indices[edges[key] : max(edges[key] + 1, edges[key + 1])]
        weights[key, run] = 1 / len(run)
    return weights


def _reciprocal(deviation: Array) -> Array:
    return np.asarray(np.divide(1, deviation, out=np.zeros(len(deviation)), where=deviation != 0))


def _trained_statistics(
    mean: Array, deviation: Array, spec: ModelSpec, metadata: Metadata
) -> Array:
    """An all-bands model's mean and deviation, in the scene's stored units."""
    trained = np.array([spec.band_mean, spec.band_deviation]) / physical_step(metadata, spec.bands)
    level, trained_level = np.hypot(mean, deviation).sum(), np.hypot(*trained).sum()
    ratio = level / trained_level if level and trained_level else 1.0
    if SAME_UNITS[0] < ratio < SAME_UNITS[1]:
        return np.asarray(trained)
    # Units mostly differ by powers of ten, and so no cloud or shadow moves this.
    ratio = 10.0 ** round(np.log10(ratio))
    logger.warning(
        "the scene's values are about %g times those that this model was trained on, so they are "
        "taken to be in other units, and scaled to fit for the network",
        ratio,
    )
    return np.asarray(trained * ratio)


def band_map(
    stats: BandStatistics,
    spec: ModelSpec,
    metadata: Metadata,
    fit: Callable[[Array], Array] = np.linalg.pinv,
    pedestal: Array | None = None,
) -> BandMap:
    """The map for a scene with these statistics. `fit` finds A from W."""
    if spec.uses_key_bands:
        mean, deviation = stats.mean, stats.deviation
        weights = key_weights(stats, spec.bands, metadata.good_bands)
        detail = fit(weights)
    else:
        below = 0 if pedestal is None else pedestal
        mean, deviation = _trained_statistics(stats.mean + below, stats.deviation, spec, metadata)
        mean -= below
        weights = detail = np.eye(spec.bands)
    to_keys = weights * _reciprocal(deviation)
    mix = detail * (deviation * (stats.deviation > 0))[:, None]
    parts = mean, stats.low, stats.high, to_keys, mix
    return BandMap(*(np.ascontiguousarray(part, np.float32) for part in parts))
