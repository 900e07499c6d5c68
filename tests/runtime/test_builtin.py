"""The shipped models, on the real scenes that validated them."""

import numpy as np
import pytest

from hsr_runtime import Upscaler
from hsr_runtime.cubes import ArrayCube, open_cube
from hsr_runtime.evaluation.comparison import compare
from hsr_runtime.metrics import score
from hsr_runtime.model.bundle import builtin_bundle
from hsr_runtime.model.spec import SCALES
from hsr_runtime.resample import KERNELS, enlarge, shrink
from real_scenes import VALIDATION, band_gains, real_scene
from tiny_models import detail_error, radiance

LEAST_MEAN_GAINS = {2: 2.83, 3: 2.27, 4: 2.12, 8: 1.62}
"""Decibels over bicubic, on the middles of the validation scenes: 0.1 under what was measured."""
LEAST_SYNTHETIC_GAINS = {2: 2.8, 3: 1.4, 4: 0.9, 8: 0.35}

UNSEEN_SAMPLING = {(VALIDATION[0], 2), (VALIDATION[6], 2), (VALIDATION[5], 8), (VALIDATION[6], 8)}
"""Point samples that lose up to 0.6 dB: docs/guards.md says why."""
BLACK_PIXELS = VALIDATION[-1], 4, "gaussian"
"""That tile has pixels of almost zero, whose angles swing its mean by degrees either way."""


@pytest.fixture(params=VALIDATION)
def scene(request, real_data):
    return real_scene(real_data, request.param)


def gains(upscaler, truth, *parts):
    """Decibels by which the model beats bicubic on each part of `truth`."""
    coarse = shrink(truth, 4)
    ours, bicubic = (np.square(x - truth) for x in (upscaler.upscale(coarse), enlarge(coarse, 4)))
    return [10 * np.log10(bicubic[part].mean() / ours[part].mean()) for part in parts]


def test_all_four_fit_in_15_megabytes():
    files = [path for scale in SCALES for path in builtin_bundle(scale).iterdir()]
    assert 1e6 < sum(path.stat().st_size for path in files) <= 15e6


@pytest.mark.parametrize("scale", SCALES)
def test_each_bundle_matches_its_checkpoint_and_beats_bicubic(scale):
    truth = radiance(96, 120, bands=20)
    coarse = shrink(truth, scale)
    graphs, pytorch = (Upscaler(scale=scale, backend=name) for name in ("cpu", "torch"))
    assert graphs.backend.model_id == pytorch.backend.model_id
    assert detail_error(graphs.upscale(coarse), pytorch.upscale(coarse), coarse) < 1e-3
    scores = compare(graphs, ArrayCube(truth)).scores(with_ssim=False)
    assert scores.model.mpsnr > scores.bicubic.mpsnr + LEAST_SYNTHETIC_GAINS[scale]


def scored(upscaler, truth, kernel):
    """Each band's gain over bicubic, and the growth of the mean spectral angle in degrees."""
    scale = upscaler.spec.scale
    side = truth.shape[1] // scale * scale
    truth, middle = truth[:, :side, :side], np.s_[scale // 2 :: scale]
    coarse = truth[:, middle, middle] if kernel == "point" else shrink(truth, scale, kernel)
    results = upscaler.upscale(coarse), enlarge(coarse, scale)
    ours, bicubic = (score(x, truth, 1, scale, with_ssim=False).sam for x in results)
    return band_gains(*results, truth), ours - bicubic


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("scale", SCALES)
def test_no_scene_or_band_is_worse_than_bicubic(real_data, scale, kernel):
    upscaler, means = Upscaler(scale=scale, backend="cpu"), []
    for name in VALIDATION:
        bands, angle = scored(upscaler, real_scene(real_data, name, min(256, 48 * scale)), kernel)
        means.append(bands.mean())
        assert bands.mean() > -0.01, name
        assert bands.min() > -0.2, name
        assert angle < (0.4 if (name, scale, kernel) == BLACK_PIXELS else 0.001), name
    assert np.mean(means) > LEAST_MEAN_GAINS[scale] * (1 if kernel == "bicubic" else 0.45)


@pytest.mark.parametrize("name", VALIDATION)
@pytest.mark.parametrize("scale", SCALES)
def test_point_samples_are_no_worse_than_bicubic(real_data, scale, name):
    upscaler = Upscaler(scale=scale, backend="cpu")
    bands, angle = scored(upscaler, real_scene(real_data, name, 512), "point")
    if (name, scale) in UNSEEN_SAMPLING:
        assert bands.mean() > -0.6
        return
    assert bands.mean() > -0.01
    assert bands.min() > -0.2
    assert angle < 0.001


def test_the_sampled_survey_is_as_good_as_the_whole_one(builtin, real_data):
    """Each scene alone is smaller than the sample, so the three largest are put side by side."""
    cubes = [open_cube(real_data / "train" / name) for name in VALIDATION[:3]]
    joined = ArrayCube(np.concatenate([cube.read() for cube in cubes], axis=2))
    sampled, whole = (
        compare(builtin, joined, survey=kind).scores(with_ssim=False).model.mpsnr
        for kind in ("sampled", "whole")
    )
    assert 0 < abs(sampled - whole) < 0.1


def test_a_hot_pixel_constant_bands_or_tiny_units_spare_the_rest(builtin, scene):
    coarse = shrink(scene, 4)
    rest = scene.copy()
    rest[:, :24, :24] = np.nan

    def mpsnr(output):
        return score(output, rest, scene.max(), 4, with_ssim=False).mpsnr

    hot = coarse.copy()
    hot[:, 2, 2] = 50 * np.ptp(coarse)
    padded = np.concatenate([np.ones((40, *coarse.shape[1:]), np.float32), coarse])
    least = mpsnr(builtin.upscale(coarse)) - 0.1
    assert mpsnr(builtin.upscale(hot)) > least
    assert mpsnr(builtin.upscale(padded)[40:]) > least
    assert mpsnr(builtin.upscale(coarse * np.float32(1e-8)) * 1e8) > least


def test_a_rare_one_pixel_spectrum_is_seldom_worse_than_bicubic(builtin, real_data):
    """Where in a coarse pixel an object lies cannot be told, so one on an edge may lose."""
    found = []
    for name in VALIDATION:
        scene = real_scene(real_data, name)
        spectrum = scene.mean((1, 2)) * (1 + 0.8 * np.sin(np.linspace(0, 20, len(scene))))
        starts = range(12, scene.shape[1] - 11, 40)
        places = [np.s_[:, row : row + 4, col : col + 4] for row in starts for col in starts]
        for place in places:
            scene[place] = spectrum[:, None, None]
        found += (each := gains(builtin, scene, *places))
        assert np.median(each) >= 0, name
    assert np.mean(found) > 2.5
    assert np.mean(np.less(found, -0.2)) < 0.02
    assert min(found) > -1


def test_a_plume_in_three_bands_is_no_worse_than_bicubic(builtin, scene):
    at, first = scene.shape[1] // 2, 2 * len(scene) // 3
    rows, columns = np.indices(scene.shape[1:]) - at
    scene[first : first + 3] *= 1 - 0.4 * np.exp(-(rows**2 + columns**2) / 18)
    around = slice(at - 8, at + 8)
    parts = np.s_[first : first + 3, around, around], np.s_[:, around, around]
    assert min(gains(builtin, scene, *parts)) >= 0


def test_dark_water_beside_land_is_no_worse_than_bicubic(builtin, scene):
    rows, columns = np.indices(scene.shape[1:])
    water = columns + 0.3 * rows + 5 * np.sin(rows / 9) < scene.shape[2] / 2
    colour = 0.03 * scene.mean((1, 2)) * np.linspace(2, 0.3, len(scene))
    scene[:, water] = colour[:, None] + 0.01 * scene[:, water]
    assert min(gains(builtin, scene, np.s_[:, water])) >= 0
