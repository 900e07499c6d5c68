"""Surveying a scene with a backend."""

import logging
from dataclasses import replace
from functools import partial

import numpy as np

from hsr_runtime.arrays import Array, Floats, Mask
from hsr_runtime.backends import Backend
from hsr_runtime.cubes import Cube
from hsr_runtime.errors import BackendError, InputError
from hsr_runtime.model.spec import ModelSpec
from hsr_runtime.scene.aliasing import judge_sampling
from hsr_runtime.scene.blur import Blur, is_confirmed
from hsr_runtime.scene.deblurring import Correction
from hsr_runtime.scene.detail_fit import fit_detail
from hsr_runtime.scene.fills import Fills, take_fills
from hsr_runtime.scene.guards import LARGEST_KEY, LARGEST_TRAINED_KEY, Guards
from hsr_runtime.scene.key_bands import band_map
from hsr_runtime.scene.nodata import SIDE_WEIGHT, Decoding, fill_gaps
from hsr_runtime.scene.noise import measure_roughness
from hsr_runtime.scene.precision import find_faint_bands, find_pedestal, is_wide
from hsr_runtime.scene.sample import PATCH_SIDE, SAMPLE_PATCHES, mosaic, sample_stored
from hsr_runtime.scene.statistics import measure_bands
from hsr_runtime.scene.survey import Survey
from hsr_runtime.scene.warping import find_repeats
from hsr_runtime.system.memory import available_memory

logger = logging.getLogger(__name__)

SOUND_ENOUGH = 32
"""Patches whose counts of flawed pixels differ by less keep their order in the mosaic."""
WHOLE_SURVEY_PIXELS = 1024 * 1024


def is_surveyed_whole(cube: Cube, spec: ModelSpec, asked: bool) -> bool:
    pixels = cube.extent.pixels
    if pixels <= spec.survey_side**2:
        return True
    if asked:
        needed = pixels * (spec.bytes_per_pixel * spec.has_pools + 16 * cube.shape[0])
        if pixels > WHOLE_SURVEY_PIXELS or needed > available_memory():
            raise InputError(
                f"{cube.name} is too large to survey whole: it has {pixels:,} pixels and needs "
                f"{needed / 1e9:.1f} GB, and the limit is {WHOLE_SURVEY_PIXELS:,} pixels within "
                "the free memory; use the sampled survey"
            )
    return asked


def _take_fills(patches: Floats, plain: bool) -> Fills:
    return Fills.none(len(patches)) if plain else take_fills(patches)


def _measure(
    stored: Array, cube: Cube, backend: Backend, plain: bool, blur: Blur | None
) -> tuple[Survey, Floats, Mask]:
    """The survey but for its context, the filled patches, and where they are sound."""
    spec, decoding, pedestal = backend.spec, Decoding.of(cube), None
    patches = decoding.values(stored)
    if is_wide(stored.dtype):
        pedestal = find_pedestal(stored, ~np.isnan(patches), decoding.zero, cube.name)
    if pedestal is not None:
        decoding = decoding.above(pedestal)
        patches = decoding.values(stored)
    fills = _take_fills(patches, plain)
    missing = np.isnan(patches) if blur else np.zeros(0, bool)
    stats, ordinary = measure_bands(patches, usual_only=not plain)
    sensed, correction, faint = patches, None, np.zeros(len(patches), bool)
    if blur:
        correction = Correction.fit(blur.sigmas, spec, *measure_roughness(sensed, ordinary, stats))
        patches = correction.applied(sensed, missing, pedestal)
    if stored.dtype.kind != "f" and pedestal is None:
        faint = find_faint_bands(sensed, patches, stats.mean, decoding.zero, spec.scale)
        if correction:  # It would only sharpen their rounding.
            correction.weights[:, faint], patches[faint] = 0, sensed[faint]
    fit = partial(fit_detail, patches, ordinary, stats, usual_only=not plain)
    bands, guards, trust = band_map(stats, spec, cube.metadata, fit, pedestal), None, 1.0
    if not plain:
        trust, key_noise = judge_sampling(bands.keys(sensed), ordinary)
    if blur and not blur.assumption:
        trust = 1.0  # Aliasing is a guess, which a known blur overrules.
    elif blur or not plain:
        repeats = find_repeats(sensed, ordinary)
        trust = repeats.trust(trust)
        if blur and not is_confirmed(blur.assumption, cube.name, repeats.share > 0, trust):
            return _measure(stored, cube, backend, plain, None)
    if not plain:
        largest = LARGEST_KEY if spec.uses_key_bands else LARGEST_TRAINED_KEY
        guards = Guards(fills, faint, key_noise, trust, largest)
        _report(guards, decoding, cube.name)
    context = np.zeros((1, 1), np.float32)
    return Survey(bands, context, backend.model_id, guards, pedestal, correction), patches, ordinary


def _report(guards: Guards, decoding: Decoding, name: str) -> None:
    if fills := guards.fills.describe(decoding.zero):
        logger.warning(
            "%s has a fill that it does not declare (%s): those pixels keep their value, and are "
            "left out of their neighbours'",
            *(name, fills),
        )
    if guards.trust < 0.5:
        logger.info(
            "the finest structure of %s looks like aliasing, noise or a nearest-neighbour warp, so "
            "it takes %.0f%% of the network's detail",
            *(name, 100 * guards.trust),
        )


def survey_scene(
    backend: Backend, cube: Cube, whole: bool, plain: bool = False, blur: Blur | None = None
) -> tuple[Survey, Floats | None]:
    """The survey and, where it saw the whole scene, the detail that the same pass gave."""
    spec = backend.spec
    whole = is_surveyed_whole(cube, spec, whole)
    measured_whole = whole or cube.extent.pixels <= SAMPLE_PATCHES * PATCH_SIDE**2
    sample = partial(
        sample_stored, cube, max(SAMPLE_PATCHES, (spec.survey_side // PATCH_SIDE) ** 2)
    )
    stored = cube.read(cube.extent)[:, None] if measured_whole else sample()
    survey, patches, sound = _measure(stored, cube, backend, plain, blur)
    if not spec.has_pools:
        return survey, None
    if measured_whole:
        patches = survey.decoding(cube).values(stored if whole else sample())
        _take_fills(patches, plain)
        missing = np.isnan(patches)
        sound = np.asarray(~missing[~missing.all(axis=(1, 2, 3))].any(axis=0))
        fill_gaps(patches, missing, survey.bands.mean, 1 if plain else SIDE_WEIGHT)
        if survey.correction:
            patches = survey.correction.applied(patches, missing, survey.pedestal)
    soundest_first = np.argsort(-sound.sum(axis=(1, 2)) // SOUND_ENOUGH, kind="stable")
    keys = survey.keys(mosaic(patches, spec.survey_side, soundest_first))
    context, detail = backend.survey(keys[None])
    if not np.isfinite(context).all():
        raise BackendError(f"the survey of {cube.name} is not finite: check the model")
    return replace(survey, context=context), detail[0] if whole else None
