"""Where the network has nothing to add, its detail fades, and the result is bicubic's."""

import numpy as np
import pytest
from scipy.ndimage import rotate

from hsr_runtime import Upscaler
from hsr_runtime.resample import enlarge, shrink
from hsr_train.backends.reference import TorchBackend
from real_scenes import VALIDATION, band_gains, blocks, real_scene
from tiny_models import MODELS, radiance, sharp_radiance, tiny_checkpoint

AIRPORT = "aviris/abu-airport-4.mat"
TIE = -0.05
"""Decibels: the floor alone moves a result this little from bicubic's."""


@pytest.fixture(scope="module")
def twice():
    return Upscaler(scale=2, backend="cpu")


def gains(upscaler, truth, coarse, where=None):
    bicubic = enlarge(coarse, upscaler.spec.scale)
    return band_gains(upscaler.upscale(coarse), bicubic, truth, where)


@pytest.mark.parametrize(("ripple", "noise"), [(1e-2, 0), (1e-4, 0), (1e-4, 0.02)])
def test_calm_water_beside_land(trained, real_data, ripple, noise):
    truth = real_scene(real_data, AIRPORT)[::4]
    across = np.tensordot([0.3, 1], np.indices(truth.shape[1:]), 1)
    colour = 0.03 * truth.mean(axis=(1, 2), keepdims=True)
    truth = np.where(across < 60, colour + ripple * truth, truth)
    coarse = shrink(truth, 4)
    coarse += noise * colour * np.random.default_rng(0).standard_normal(coarse.shape, np.float32)
    assert gains(trained, truth, coarse, across < 36).mean() > TIE


def test_real_water_with_a_cloud_far_away(trained, real_data):
    truth = real_scene(real_data, "aviris/abu-beach-1.mat", side=148)[::4]
    coarse, far = shrink(truth, 4), blocks(np.indices((37, 37))[1] > 22, 4)
    cloudy = coarse.copy()
    cloudy[:, :, :9] += 30 * truth.max() * shrink(sharp_radiance(148, 36, bands=1), 4) / 1000
    assert band_gains(trained.upscale(cloudy), trained.upscale(coarse), truth, far).mean() > -0.1


@pytest.mark.parametrize("planes", [1, 8])
def test_noise_on_a_flat_field_is_not_raised(twice, builtin, planes):
    noise = np.random.default_rng(0).normal(0, 10, (planes, 40, 40))
    cube = (np.full((8, 1, 1), 1000) + noise).astype(np.float32)
    for upscaler in twice, builtin:
        assert upscaler.upscale(cube).std() < 1.01 * enlarge(cube, upscaler.spec.scale).std()


@pytest.mark.parametrize("share", [0.05, 0.15, 0.4])
@pytest.mark.parametrize("name", [AIRPORT, VALIDATION[0]])
def test_noise_that_the_bands_share(twice, real_data, name, share):
    truth = real_scene(real_data, name, side=128)
    coarse = shrink(truth := truth[:: -(-len(truth) // 24)], 2)
    noise = np.random.default_rng(0).standard_normal(coarse.shape[1:], np.float32)
    coarse += share * coarse.std(axis=(1, 2), keepdims=True) * noise
    assert gains(twice, truth, coarse).mean() > TIE


@pytest.mark.parametrize(("sigma", "angle"), [(0.3, 8), (0.45, 15), (0.35, 30)])
@pytest.mark.parametrize("name", [VALIDATION[0], "overhead/naip_chico_2018_4.tif"])
def test_a_scene_warped_by_nearest_neighbour_takes_what_detail_helps(
    twice, real_data, name, sigma, angle
):
    def turned(cube, order):
        margin = cube.shape[1] // 8
        whole = rotate(cube, angle, (1, 2), reshape=False, order=order, mode="mirror")
        return whole[:, margin:-margin, margin:-margin]

    truth = real_scene(real_data, name)[:4]
    coarse = turned(shrink(truth, 2, "gaussian", sigma), order=0)
    assert gains(twice, turned(truth, order=3), coarse).mean() > (0.1 if angle == 30 else TIE)


def test_neither_chance_nor_a_flaw_passes_for_a_warp(builtin, real_data):
    photograph, copied = real_scene(real_data, "photos/kodak_23.tif"), radiance(48, 48)
    copied[:, 1:10], copied[:, :, 21] = copied[:, :1], copied[:, :, 20]
    assert [builtin.survey(cube).guards.trust for cube in (photograph, copied)] == [1, 1]


def test_a_smooth_band_that_the_keys_do_not_explain(trained, real_data):
    truth = real_scene(real_data, AIRPORT)[::4]
    ramp = np.tensordot(np.float32([3, 5]), np.indices(truth.shape[1:], np.float32), 1)
    truth = np.concatenate([truth, 1000 + ramp[None]])
    each = gains(trained, truth, shrink(truth, 4))
    assert each.min() > -0.2
    assert each.mean() > 0.5


def test_detail_brings_no_spectrum_that_is_not_nearby(trained):
    """On two materials, every subpixel is a mixture of the two."""
    random = np.random.default_rng(0)
    spectra, share = random.uniform(500, 1500, (2, 24)), sharp_radiance(96, 96, bands=1)[0]
    share = (share - share.min()) / np.ptp(share)
    truth = np.tensordot(spectra.T, [share, 1 - share], 1).astype(np.float32)
    coarse = shrink(truth, 4)
    detail = (trained.upscale(coarse) - enlarge(coarse, 4)).reshape(len(truth), -1)
    _, stray, *_ = np.linalg.lstsq((spectra[0] - spectra[1])[:, None], detail, rcond=None)
    assert stray.sum() < 1e-4 * np.square(detail).sum()


def test_a_small_island_that_the_survey_missed(builtin):
    truth = np.random.default_rng(0).normal(40, 15, (7, 160, 160)).astype(np.float32)
    survey = builtin.survey(shrink(truth, 4))
    truth[:, 73:89, 70:86] = sharp_radiance(16, 16)
    coarse = shrink(truth, 4)
    assert band_gains(builtin.upscale(coarse, survey=survey), enlarge(coarse, 4), truth).min() > 0


@pytest.mark.parametrize("model", MODELS)
def test_the_tests_scene_keeps_its_detail(model):
    """Or every test that compares two results of it would compare bicubic with bicubic."""
    upscaler, cube = Upscaler(backend=TorchBackend(tiny_checkpoint(model))), radiance(30, 40)
    guarded, plain = (upscaler.upscale(cube, plain=x) - enlarge(cube, 4) for x in (False, True))
    assert upscaler.survey(cube).guards.trust == 1
    assert guarded.std() > 0.1 * plain.std()


def test_a_tiny_input_is_not_taken_for_an_aliased_one(builtin, real_data):
    tiles = sorted((real_data / "train" / "enmap").glob("*.tif"))
    assert len(tiles) > 10
    for tile in tiles:
        coarse = shrink(real_scene(real_data, f"enmap/{tile.name}")[::8], 4)
        assert builtin.survey(coarse).guards.trust == 1, tile.name


def test_no_band_of_jasper_ridge_loses(builtin, real_data):
    truth = real_scene(real_data, "../test/airborne/jasperRidge2_R198.mat")
    assert gains(builtin, truth, shrink(truth, 4)).min() > -0.2
