"""A check that needs no ground truth: shrink the result again, and compare it with the input."""

from collections.abc import Callable

import numpy as np

from hsr_runtime.arrays import Array, Floats
from hsr_runtime.cubes import Cube
from hsr_runtime.metrics import spectral_angles
from hsr_runtime.model.spec import ModelSpec
from hsr_runtime.resample import BICUBIC_REACH, shrink
from hsr_runtime.scene.nodata import Decoding, sum_3x3
from hsr_runtime.scene.survey import Survey
from hsr_runtime.scene.tiles import Strip
from hsr_runtime.windows import Window

BLOCK = 28
"""Only a block of this side at the middle of each tile is compared, which keeps it cheap."""


class Consistency:
    """The distance between the input and the shrunken result, over the tiles added so far."""

    def __init__(self, cube: Cube, spec: ModelSpec, survey: Callable[[], Survey]) -> None:
        """`survey` is asked for only once a tile has come, and so it is done."""
        bands, good_bands = cube.shape[0], cube.metadata.good_bands
        self._decoding, self._scale = Decoding.of(cube), spec.scale
        self._trained_blur, self._survey = spec.blur, survey
        self._good = np.array(good_bands if good_bands and any(good_bands) else [True] * bands)
        self._blocks: dict[Window, Array] = {}
        """The results of tiles whose strips are still coming."""
        self._squared_error, self._squared_signal = np.zeros((2, bands))
        self._angle_sum, self._angle_count = 0.0, 0

    def add(self, strip: Strip) -> None:
        windows, pixels, scale = strip.job.windows, strip.on_host, self._scale
        block = windows.wanted.middle(BLOCK)
        if block not in self._blocks:
            self._blocks[block] = np.empty((len(pixels), *block.scaled(scale)[2:]), pixels.dtype)
        if (part := block.intersection(strip.window)).pixels:
            target = part.relative_to(block).scaled(scale).crop(self._blocks[block])
            target[...] = part.relative_to(strip.window).scaled(scale).crop(pixels)
        if strip.is_last:
            assert isinstance(strip.job.stored, np.ndarray)
            coarse = self._measured(block.relative_to(windows.read).crop(strip.job.stored))
            self._compare(coarse, Decoding(self._decoding.zero).values(self._blocks.pop(block)))

    def _measured(self, stored: Array) -> Floats:
        """Decoded, with NaN for the fills that the file does not declare too."""
        values, survey = self._decoding.values(stored), self._survey()
        if survey.guards and survey.guards.fills:
            as_surveyed = values
            if survey.pedestal is not None:
                as_surveyed = self._decoding.above(survey.pedestal).values(stored)
            return np.where(survey.guards.fills.matches(as_surveyed), np.float32(np.nan), values)
        return values

    def _compare(self, coarse: Floats, fine: Floats) -> None:
        missing, scale = np.isnan(coarse), self._scale
        bands = self._good & ~missing.all(axis=(1, 2))
        if not bands.any():
            return
        gaps = missing[bands].any(axis=0)
        fine = fine if bands.all() else fine[bands]
        fine[:, gaps.repeat(scale, axis=0).repeat(scale, axis=1)] = 0
        # Shrinking reads two pixels further, so pixels that near a gap or a cut are left out.
        usable = ~sum_3x3(sum_3x3(gaps))
        for axis in (0, 1):
            if usable.shape[axis] > 2 * BICUBIC_REACH:
                lines = usable.swapaxes(0, axis)
                lines[:BICUBIC_REACH] = lines[-BICUBIC_REACH:] = False
        again = self._sensed(fine, bands)[:, usable]
        given = coarse[bands][:, usable].astype(np.float64)
        self._squared_error[bands] += np.square(again - given).sum(axis=1)
        self._squared_signal[bands] += np.square(given).sum(axis=1)
        angles = spectral_angles(again, given)
        self._angle_sum += float(angles.sum())
        self._angle_count += angles.size

    def _sensed(self, fine: Floats, bands: Array) -> Array:
        """Each band shrunk with the blur that the input is taken to have."""
        scale, correction = self._scale, self._survey().correction
        sigmas = correction.sigmas.T[bands] if correction else np.zeros((len(fine), 2))
        coarse = np.empty((len(fine), fine.shape[1] // scale, fine.shape[2] // scale))
        for pair in {tuple(pair) for pair in sigmas.tolist()}:
            same, blur = (sigmas == pair).all(axis=1), ("gaussian", pair)
            some = fine if same.all() else fine[same]
            coarse[same] = shrink(some, scale, *(blur if any(pair) else self._trained_blur))
        return coarse

    @property
    def sam(self) -> float | None:
        """The mean spectral angle in degrees, or None if no pixel could be compared."""
        return self._angle_sum / self._angle_count if self._angle_count else None

    @property
    def worst_band(self) -> tuple[int, float]:
        """The band, counted from 0, and its RMS error as a share of its RMS value."""
        signal = np.where(self._squared_signal > 0, self._squared_signal, np.inf)
        errors = np.sqrt(self._squared_error / signal)
        return int(errors.argmax()), float(errors.max())
