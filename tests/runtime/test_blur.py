"""Undoing a sensor's blur: what it gains, what it must not break, and when it is assumed."""

import logging
from copy import copy
from dataclasses import replace

import numpy as np
import pytest
from affine import Affine
from scipy.ndimage import rotate

from commands import fail, succeed
from hsr_runtime import Upscaler
from hsr_runtime.cli.infer import main as infer
from hsr_runtime.cubes import ArrayCube, Geolocation, Metadata, open_cube
from hsr_runtime.errors import InputError, ModelError
from hsr_runtime.model.spec import ModelSpec
from hsr_runtime.resample import enlarge, shrink
from hsr_runtime.scene.blur import choose_blur
from hsr_runtime.scene.noise import measure_roughness
from hsr_runtime.scene.statistics import measure_bands
from hsr_runtime.scene.survey import Survey
from real_scenes import VALIDATION, band_gains, real_scene
from scene_files import read_raster, write_geotiff
from tiny_models import detail_error, sharp_radiance

TRUTH = sharp_radiance(128, 160, bands=5).astype(np.float32)
SENSED = shrink(TRUTH, 2, "gaussian", 0.55)
ENMAP = "ENMAP01-____L2A-DT0000001-SPECTRAL_IMAGE.TIF"
ENMAP_SIGMA = (-2 * np.log(0.25) * 0.75) ** 0.5 / np.pi


@pytest.fixture(scope="module")
def x2():
    with Upscaler(scale=2, backend="cpu") as upscaler:
        yield upscaler


def trained_on(upscaler, *blur):
    backend = copy(upscaler.backend)
    backend.spec = replace(backend.spec, blur=blur)
    return Upscaler(backend=backend)


def noisy(coarse, white=0.0, stripes=0.0):
    random, (bands, _, width) = np.random.default_rng(0), coarse.shape
    noise = random.normal(0, white, coarse.shape) + random.normal(0, stripes, (bands, 1, width))
    return (coarse + noise * coarse.std(axis=(1, 2), keepdims=True)).astype(np.float32)


def gain(result, over, truth=TRUTH):
    return band_gains(result, over, truth).mean()


@pytest.mark.parametrize("name", VALIDATION[:5])
def test_a_sigma_gains_on_real_scenes_even_if_it_is_a_little_off(x2, real_data, name):
    truth = real_scene(real_data, name, side=192)
    truth = truth[:: -(-len(truth) // 16)]
    coarse = noisy(shrink(truth, 2, "gaussian", 0.55), 0.01)
    blind = x2.upscale(coarse)
    for sigma, least in (0.55, 1.5), (0.5, 1), (0.6, 0):
        assert gain(x2.upscale(coarse, sigma=sigma), blind, truth) > least, sigma


def test_a_few_edges_on_flat_noisy_ground_are_still_corrected(x2, real_data):
    truth = real_scene(real_data, "cave_8band/clay_ms", side=384)[:, :256, :256]
    coarse = noisy(shrink(truth, 2, "gaussian", 0.55), 0.01)
    assert gain(x2.upscale(coarse, sigma=0.55), enlarge(coarse, 2), truth) > 6.8


def test_dark_water_beside_bright_land_is_corrected_in_full(builtin, real_data):
    truth = real_scene(real_data, "aviris/abu-beach-2.mat")[::4]
    told = builtin.upscale(shrink(truth, 4, "gaussian", 0.55), sigma=0.55)
    assert gain(told, builtin.upscale(shrink(truth, 4)), truth) > -0.2


def test_each_axis_takes_its_own_sigma(x2):
    coarse = shrink(TRUTH, 2, "gaussian", (0.4, 0.7))
    right, swapped = (x2.upscale(coarse, sigma=pair) for pair in [(0.4, 0.7), (0.7, 0.4)])
    assert gain(right, x2.upscale(coarse)) > 0.5
    assert gain(right, swapped) > 0.5


@pytest.mark.parametrize("flaws", [{"white": 0.15}, {"stripes": 0.15}])
def test_noise_and_stripes_damp_the_correction(x2, flaws):
    coarse = noisy(shrink(TRUTH, 2, "gaussian", 0.9), **flaws)
    assert gain(x2.upscale(coarse, sigma=0.9), x2.upscale(coarse)) > 0


def test_noise_is_told_from_texture_and_stripes_have_a_direction():
    coarse = noisy(shrink(TRUTH, 2, "gaussian", 0.9), 0.05, 0.1)
    stats, ordinary = measure_bands(coarse[:, None])
    noise, _ = measure_roughness(coarse[:, None], ordinary, stats)
    shares = (noise / coarse.std(axis=(1, 2))).mean(axis=1)
    np.testing.assert_allclose(shares, [0.05, np.hypot(0.05, 0.1)], rtol=0.35)


def test_the_signal_is_conserved_and_dark_or_flat_ground_is_kept(x2):
    truth = np.full((3, 96, 96), 2, np.float32)
    truth[:, 20:24, 21:24], truth[:, 60:, 50:] = 5000, 900
    coarse = shrink(truth, 2, "gaussian", 0.6).round()
    result = x2.upscale(coarse, sigma=0.6)
    assert result.min() > 0
    np.testing.assert_allclose(result[:, :40].mean((1, 2)), coarse[:, :20].mean((1, 2)), rtol=1e-4)
    np.testing.assert_allclose(result.mean((1, 2)), coarse.mean((1, 2)), rtol=1e-4)
    assert (result[:, :, :8] == 2).all()
    assert (result[:, 76:, 66:] == 900).all()
    assert gain(*(x[:, 40:] for x in (result, x2.upscale(coarse), truth))) > 2


@pytest.mark.parametrize("unit", [1e-20, 1e20])
def test_the_units_do_not_matter(x2, unit):
    coarse = noisy(SENSED, 0.03)
    result = x2.upscale(coarse * np.float32(unit), sigma=0.55) / np.float32(unit)
    assert detail_error(result, x2.upscale(coarse, sigma=0.55), coarse) < 0.01


@pytest.mark.parametrize("shape", [(1, 1, 1), (2, 1, 9), (3, 4, 2)])
def test_the_smallest_scenes_keep_their_mean(x2, shape):
    coarse = SENSED[tuple(map(slice, shape))]
    assert x2.upscale(coarse, sigma=0.8).mean() == pytest.approx(coarse.mean(), rel=1e-4)


@pytest.mark.parametrize("back_project", [False, True])
def test_tiles_agree_round_gaps(x2, back_project):
    coarse = noisy(SENSED, 0.02)
    coarse[:, 30:41, 20:50], coarse[1, :, 7] = np.nan, np.nan
    whole, tiled = (
        Upscaler(backend=x2.backend, tile=tile).upscale(coarse, sigma=1, back_project=back_project)
        for tile in (None, 24)
    )
    np.testing.assert_allclose(tiled, whole, atol=0.02)


def test_a_lazy_array_gets_the_same_pixels(x2):
    xarray = pytest.importorskip("xarray")
    coarse = np.tile(SENSED[:2], (1, 3, 3))
    lazy = xarray.DataArray(coarse, dims=("band", "y", "x")).chunk(100)
    result = Upscaler(backend=x2.backend, tile=128).upscale(lazy, sigma=0.55)
    expected = x2.upscale(coarse, sigma=0.55)
    np.testing.assert_allclose(result.compute(scheduler="sync"), expected, atol=0.02)


def test_a_survey_keeps_its_blur(x2, tmp_path):
    x2.survey(SENSED, sigma=0.55).save(tmp_path / "survey.npz")
    survey, expected = Survey.load(tmp_path / "survey.npz"), x2.upscale(SENSED, sigma=0.55)
    np.testing.assert_array_equal(x2.upscale(SENSED, survey=survey), expected)
    np.testing.assert_array_equal(x2.upscale(SENSED, survey=survey, sigma=0.55), expected)
    for other in {"sigma": 0.5}, {"sensor": "none"}:
        with pytest.raises(InputError, match="another blur"):
            x2.upscale(SENSED, survey=survey, **other)


def test_a_model_is_corrected_only_as_far_as_its_own_blur(x2):
    tuned = trained_on(x2, "gaussian", 0.55)
    np.testing.assert_allclose(tuned.upscale(SENSED, sigma=0.55), x2.upscale(SENSED), atol=0.01)


@pytest.mark.parametrize("is_trained", [False, True])
def test_back_projection_and_the_trust_figure_use_the_true_blur(x2, tmp_path, is_trained):
    upscaler, told = (trained_on(x2, "gaussian", 0.55), {}) if is_trained else (x2, {"sigma": 0.55})
    source, errors = write_geotiff(tmp_path / "in.tif", SENSED), []
    for back_project in False, True:
        output = tmp_path / f"{back_project}.tif"
        report = upscaler.upscale_file(source, output, back_project=back_project, **told)
        again = shrink(read_raster(output), 2, "gaussian", 0.55)
        error = np.sqrt(np.square(again - SENSED).mean((1, 2)) / np.square(SENSED).mean((1, 2)))
        assert report.consistency.worst_band[1] == pytest.approx(error.max(), rel=0.3)
        errors.append(error.max())
    assert errors[1] < errors[0] * (0.7 if is_trained else 1)


def test_a_spec_with_no_blur_was_trained_on_bicubic(x2):
    stored = x2.spec.to_dict()
    del stored["blur"]
    assert ModelSpec.from_dict(stored, "old").blur[0] == "bicubic"
    with pytest.raises(ModelError, match="damaged"):
        ModelSpec.from_dict(stored | {"blur": ("gaussian", 0)}, "bad")


def test_a_product_needs_no_option_and_its_result_is_left_alone(tmp_path, caplog):
    def run(source, name, *options):
        succeed(infer, source, "-o", tmp_path / name, "--scale", 2, "--backend", "cpu", *options)
        return read_raster(tmp_path / name)

    source = write_geotiff(tmp_path / ENMAP, SENSED)
    assumed = run(source, "assumed.tif")
    assert sum("EnMAP's MTF of 0.25" in line for line in caplog.messages) == 1
    np.testing.assert_allclose(assumed, run(source, "mtf.tif", "--mtf", "0.25,0.25"), atol=0.01)
    np.testing.assert_allclose(assumed, run(source, "sigma.tif", "--sigma", ENMAP_SIGMA), atol=0.01)
    nameless = run(write_geotiff(tmp_path / "scene.tif", SENSED), "nameless.tif")
    np.testing.assert_array_equal(run(source, "off.tif", "--sensor", "none"), nameless)
    assert gain(assumed, nameless) > 0.3
    with open_cube(tmp_path / "assumed.tif") as cube:
        assert "blur sigma 0.46" in cube.metadata.tags["hsr_options"]
    assert "model's own" in succeed(
        infer, tmp_path / "assumed.tif", "-o", tmp_path / "again.tif", "--dry-run"
    )


def swath(metres):
    def read(window):
        return np.indices(window[2:]) * (metres / 111_200)

    return Geolocation(SENSED.shape[1:], read)


def grid(side):
    return tuple(Affine.scale(side, -side))[:6]


@pytest.mark.parametrize(
    ("facts", "reason"),
    [
        ({"transform": grid(30)}, "assuming"),
        ({"geolocation": swath(31)}, "assuming"),
        ({"geolocation": swath(15)}, "resampled"),
        ({"transform": grid(10)}, "resampled"),
        ({"transform": grid(0.00027)}, "resampled"),
        ({"transform": grid(30), "tags": {"hsr_model": "any"}}, "upscaled already"),
        ({"transform": grid(30), "sensor": "DESIS"}, "no MTF is on record"),
        ({}, "nothing shows"),
    ],
)
def test_a_sensor_is_assumed_only_on_its_own_pixels(x2, caplog, facts, reason):
    cube = ArrayCube(SENSED, "chw", Metadata(**{"sensor": "PRISMA", **facts}))
    with caplog.at_level(logging.INFO, "hsr_runtime"):
        survey = x2.survey(cube)
    (line,) = (line for line in caplog.messages if "blur" in line)
    assert reason in line
    assert (survey.correction is not None) == (reason == "assuming")


@pytest.mark.parametrize("order", [0, 1])
def test_a_product_warped_by_nearest_neighbour_is_left_alone(x2, order):
    warped = rotate(SENSED, 12, (1, 2), order=order, cval=np.nan).round()
    assert (x2.survey(warped, sensor="enmap").correction is None) == (order == 0)
    assert x2.survey(warped, sigma=0.5).correction


@pytest.mark.parametrize("facts", [{"blur": ("gaussian", 0.5)}, {"format_version": 1}])
def test_no_sensor_is_assumed_for_a_model_that_may_be_tuned_for_it(x2, facts):
    cube = ArrayCube(SENSED, "chw", Metadata(sensor="PRISMA", transform=grid(30)))
    assert choose_blur(cube, x2.spec, {}, assume=True)
    assert choose_blur(cube, replace(x2.spec, **facts), {}, assume=True) is None


def test_a_scene_too_sharp_for_its_sensor_is_left_alone(x2):
    assert x2.survey(TRUTH[:, ::2, ::2], sensor="enmap").correction is None


def test_only_the_bands_on_their_own_grid_are_corrected(x2):
    metadata = Metadata((442.7, 664.6, 704.1, 864.7, 2185.7), "nm", transform=grid(20))
    cube = ArrayCube(SENSED, "chw", metadata)
    down, across = choose_blur(cube, x2.spec, {"sensor": "sentinel-2"}, assume=True).sigmas
    np.testing.assert_allclose([down, across], [[0, 0, 0.383, 0.383, 0.383]] * 2, atol=1e-3)
    assert not x2.survey(cube, sensor="sentinel-2").correction.weights[:, :2].any()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--sigma", "wide"], "takes numbers"),
        (["--sigma", "nan"], "from 0.1 to 1"),
        (["--sigma", "0.4,0.4,0.4"], "each axis"),
        (["--mtf", "30"], "from 0.01 to 0.9"),
        (["--mtf", "0.3", "--sensor", "enmap"], "only one"),
        (["--sensor", "hubble"], "EnMAP, PRISMA, Sentinel-2 or none"),
        (["--sigma", "0.5", "--conserve"], "average their area"),
    ],
)
def test_mistakes_are_named(tmp_path, options, words):
    source = write_geotiff(tmp_path / "in.tif", SENSED)
    assert words in fail(infer, source, "-o", tmp_path / "out.tif", *options)
