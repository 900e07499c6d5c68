"""People sum these pixels, so upscaling may neither make signal nor lose it."""

import numpy as np
import pytest

from commands import succeed
from hsr_runtime import InputError, Upscaler
from hsr_runtime.cli import infer
from hsr_runtime.cubes import open_cube
from hsr_runtime.model.spec import SCALES
from hsr_runtime.resample import enlarge, shrink
from hsr_runtime.scene.nodata import read_values
from hsr_train.backends.reference import TorchBackend
from real_scenes import VALIDATION, band_gains, real_scene
from scene_files import read_raster, write_geotiff
from tiny_models import MODELS, radiance, sharp_radiance, tiny_checkpoint

FINE = sharp_radiance(160, 160, bands=7)
COARSE = shrink(FINE, 4)


def block_means(result, scale):
    bands, rows, columns = result.shape
    cells = result.reshape(bands, rows // scale, scale, columns // scale, scale)
    return cells.mean(axis=(2, 4), dtype=np.float64)


@pytest.mark.parametrize("back_project", [False, True])
@pytest.mark.parametrize("side", [1, 2, 3])
@pytest.mark.parametrize("brightness", [3, 100, 1e4])
def test_a_small_bright_object_keeps_its_signal(builtin, brightness, side, back_project):
    ground = 950 + COARSE / 20
    cube, spot = ground.copy(), np.s_[:, 20 : 20 + side, 20 : 20 + side]
    cube[spot] *= brightness
    with_it, without = (builtin.upscale(x, back_project=back_project) for x in (cube, ground))
    near = np.s_[:, 15:28, 15:28]
    made = (block_means(with_it, 4) - block_means(without, 4))[near].sum(axis=(1, 2))
    np.testing.assert_allclose(made, (cube - ground).sum(axis=(1, 2)), rtol=0.01)
    assert with_it.min() > 0


@pytest.mark.parametrize("column", [10, 11])
@pytest.mark.parametrize("slant", [0, 1])
def test_a_bright_object_beside_a_gap_keeps_its_signal(builtin, slant, column):
    rows, columns = np.indices((24, 24))
    cube = np.where(columns + slant * (rows - 12) < 10, np.nan, COARSE[:, :24, :24] / 1000)
    cube[:, 12, column] *= 1000
    made = np.nansum(block_means(builtin.upscale(cube), 4), axis=(1, 2))
    np.testing.assert_allclose(made, np.nansum(cube, axis=(1, 2)), rtol=1e-4)


@pytest.mark.parametrize("sigma", [None, 0.4, 0.55, 0.9])
@pytest.mark.parametrize("scale", SCALES)
def test_points_on_black_ground_keep_their_signal_whatever_the_blur(scale, sigma):
    upscaler, random = Upscaler(scale=scale, backend="cpu"), np.random.default_rng(0)
    for count in 1, 2, 4, 9:
        cube = np.zeros((4, 24, 24), np.float32)
        rows, columns = random.integers(10, 14, (2, count))
        cube[:, rows, columns] = np.outer([7, 8, 9, 10], 10 ** random.uniform(2, 3, count))
        result = upscaler.upscale(cube, sigma=sigma)
        np.testing.assert_allclose(result.mean((1, 2)), cube.mean((1, 2)), rtol=1e-3)
        assert result.min() >= 0


@pytest.mark.parametrize("sigma", [None, 0.55])
@pytest.mark.parametrize("scale", [2, 4])
def test_a_band_of_few_counts_is_not_rounded_away(scale, sigma):
    means = np.array([0.02, 0.3, 0.7, 8, 500])[:, None, None]
    cube = np.random.default_rng(0).poisson(means, (5, 48, 48)).astype(np.uint16)
    result = Upscaler(scale=scale, backend="cpu").upscale(cube, sigma=sigma)
    np.testing.assert_allclose(result.mean((1, 2)), cube.mean((1, 2)), rtol=1e-3)
    assert (block_means(result, scale)[-1] != cube[-1]).any()


@pytest.mark.parametrize("sigma", [None, 0.55])
@pytest.mark.parametrize("side", [1, 2, 3, 6])
def test_an_object_at_the_top_of_its_type_keeps_its_signal(builtin, side, sigma):
    ground, shape = (COARSE / 40).round().astype(np.uint8), np.zeros(FINE.shape)
    shape[:, 80 : 80 + 4 * side, 80 : 80 + 4 * side] = 1
    shape = shrink(shape, 4, "gaussian", 0.55)
    cube = (ground + 230 * shape / shape.max()).round().clip(0, 255).astype(np.uint8)
    with_it, without = (builtin.upscale(x, sigma=sigma).sum(dtype=int) for x in (cube, ground))
    assert (with_it - without) / 16 == pytest.approx((cube - ground).sum(dtype=int), rel=0.01)


@pytest.mark.parametrize("model", MODELS)
def test_every_band_keeps_its_mean_whatever_the_network(model):
    upscaler = Upscaler(backend=TorchBackend(tiny_checkpoint(model)))
    speckle = np.exp(3 * np.random.default_rng(0).standard_normal((1, 24, 24), np.float32))
    for cube in radiance(24, 24) - 990, np.abs(radiance(24, 24) - 1050), speckle.repeat(7, axis=0):
        made, given = (x.mean((1, 2), dtype=np.float64) for x in (upscaler.upscale(cube), cube))
        np.testing.assert_allclose(made, given, atol=1e-6 * np.abs(cube).mean())


@pytest.mark.parametrize("name", ["formats/hdf5_neon/ex.h5", *(f"train/{n}" for n in VALIDATION)])
def test_every_real_band_keeps_its_mean(builtin, real_data, name):
    with open_cube(real_data / name) as file:
        cube = read_values(file, file.extent.middle(48))
    cube = cube[~np.isnan(cube).any(axis=(1, 2))]
    made = builtin.upscale(cube).mean(axis=(1, 2), dtype=np.float64)
    np.testing.assert_allclose(made, cube.mean(axis=(1, 2), dtype=np.float64), rtol=0.01)


@pytest.mark.parametrize("scale", SCALES)
def test_conserving_makes_each_block_average_to_its_pixel(scale):
    cube = COARSE[:, :20, :21].copy()
    cube[:, :, :7] *= 0.002
    cube[:, 3, 3], cube[2, 9:12, 9:] = 5e4, np.nan
    result = Upscaler(scale=scale, backend="cpu", tile=16).upscale(cube, conserve=True)
    np.testing.assert_allclose(block_means(result, scale), cube, rtol=1e-5)
    assert np.nanmin(result) > 0


@pytest.mark.parametrize(("dtype", "top"), [("uint8", 255), ("int16", 32767), ("uint16", 65535)])
def test_conserving_is_exact_for_integers_that_saturate(builtin, dtype, top):
    cube = np.clip((COARSE - 900) / 300 * top, 0, top).astype(dtype)
    assert (cube == 0).any()
    assert (cube == top).any()
    np.testing.assert_array_equal(block_means(builtin.upscale(cube, conserve=True), 4), cube)


def test_conserving_keeps_the_detail(builtin, real_data):
    truth = real_scene(real_data, VALIDATION[0])
    coarse = shrink(truth, 4, "area")
    exact, usual = (builtin.upscale(coarse, conserve=each) for each in (True, False))
    assert band_gains(exact, usual, truth).min() > 0
    assert band_gains(exact, enlarge(coarse, 4), truth).min() > 1


def test_the_command_conserves(tmp_path):
    cube = COARSE.round().astype(np.int16)
    succeed(
        infer.main,
        write_geotiff(tmp_path / "in.tif", cube),
        "-o",
        tmp_path / "out.tif",
        "--conserve",
    )
    np.testing.assert_array_equal(block_means(read_raster(tmp_path / "out.tif"), 4), cube)


def test_conserving_does_not_go_with_back_projection(builtin):
    with pytest.raises(InputError, match="choose one"):
        builtin.upscale(COARSE, conserve=True, back_project=True)
