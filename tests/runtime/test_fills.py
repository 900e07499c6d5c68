"""A fill that the file does not declare keeps its value, and never rings into its neighbours."""

import numpy as np
import pytest

from hsr_runtime import Upscaler
from hsr_runtime.cubes import open_cube
from hsr_runtime.resample import shrink
from real_scenes import VALIDATION, band_gains, blocks, real_scene
from scene_files import write_geotiff
from tiny_models import sharp_radiance

FINE = sharp_radiance(160, 160, bands=12)
COARSE = shrink(FINE, 4)
ROWS, COLUMNS = np.indices((40, 40))
SHAPES = {
    "border": ROWS + 2 * COLUMNS < 40,
    "most of the scene": ROWS + COLUMNS > 25,
    "dead column": COLUMNS == 17,
    "dropped row": ROWS == 9,
    "block": (abs(ROWS - 6.5) < 2) & (abs(COLUMNS - 6.5) < 2),
}
VALUES = {"zero": 0, "-9999": -9999, "huge": 1e30, "by band": np.linspace(-60, -40, 12)[:, None]}


def check_as_if_declared(upscaler, cube, is_fill, **options):
    """The rest is what it is when the fill is nodata, and the fill has its own value."""
    result, fine = upscaler.upscale(cube, **options), blocks(is_fill, 4)
    np.testing.assert_array_equal(result[fine], blocks(cube, 4)[fine])
    declared = upscaler.upscale(np.ma.masked_array(cube, is_fill), **options).data
    np.testing.assert_allclose(result[~fine], declared[~fine], rtol=1e-5)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("value", VALUES)
def test_a_fill_of_any_value_and_shape(builtin, caplog, shape, value):
    cube = COARSE.copy()
    cube[:, SHAPES[shape]] = VALUES[value]
    check_as_if_declared(builtin, cube, np.broadcast_to(SHAPES[shape], cube.shape))
    (line,) = caplog.messages
    assert "does not declare" in line
    assert "\n" not in line


@pytest.mark.parametrize("dtype", ["uint16", "int32", "float64"])
def test_a_border_and_a_column_that_is_dead_in_one_band(builtin, caplog, dtype):
    cube, is_fill = COARSE.astype(dtype), np.zeros(COARSE.shape, bool)
    is_fill[:, SHAPES["border"]] = is_fill[4, :, 30] = True
    cube[:, SHAPES["border"]], cube[4, :, 30] = 7, 65535
    check_as_if_declared(builtin, cube, is_fill)
    assert "(7; 65535 in band 5)" in caplog.text


@pytest.mark.parametrize("bands", [slice(None), 4])
def test_the_trust_figure_leaves_a_fill_out(builtin, tmp_path, bands):
    cube = COARSE.copy()
    cube[bands, SHAPES["border"]] = -50
    write_geotiff(source := tmp_path / "scene.tif", cube)
    found = builtin.upscale_file(source, tmp_path / "a.tif").consistency
    declared = builtin.upscale_file(source, tmp_path / "b.tif", nodata=-50).consistency
    assert found.sam == pytest.approx(declared.sam, rel=1e-3)
    assert found.worst_band == pytest.approx(declared.worst_band, rel=1e-3)


def test_a_fill_is_not_nodata(builtin):
    cube = COARSE.round().astype(np.int16)
    cube[:, SHAPES["border"]], cube[:, :, 35:] = 0, -1
    result = builtin.upscale(cube, nodata=-1, dtype="float32")
    assert ((result == -1) == blocks(cube == -1, 4)).all()
    assert ((result == 0) == blocks(cube == 0, 4)).all()


@pytest.mark.parametrize(("dtype", "extreme"), [("u2", 65535), ("i2", -32768)])
def test_a_fill_never_takes_the_value_that_marks_a_masks_gaps(builtin, dtype, extreme):
    cube = np.ma.masked_array(COARSE.astype(dtype), False)
    cube[:, SHAPES["border"]], cube[:, -1, -1] = extreme, np.ma.masked
    result = builtin.upscale(cube)
    np.testing.assert_array_equal(result.mask, blocks(cube.mask, 4))
    assert (result[:, :4, :4] == extreme - np.sign(extreme)).all()


@pytest.mark.parametrize("is_fill", [SHAPES["block"], (ROWS == 20) & (COLUMNS == 20)])
def test_a_wild_fill_that_the_survey_missed(builtin, is_fill):
    cube = np.where(is_fill, np.float32(-99999), COARSE)
    survey = builtin.survey(COARSE)
    check_as_if_declared(builtin, cube, np.broadcast_to(is_fill, cube.shape), survey=survey)


def test_a_fill_is_no_change_of_units(builtin, caplog):
    cube = np.where(SHAPES["most of the scene"], np.float32(-9999), COARSE / 4000)
    survey = builtin.survey(cube)
    caplog.clear()
    builtin.upscale(cube, survey=survey)
    assert not caplog.records


def test_tiles_and_layouts_agree_across_a_fill(builtin):
    cube = np.where(SHAPES["border"] | SHAPES["dead column"], np.float32(0), COARSE)
    tiled = Upscaler(backend=builtin.backend, tile=16).upscale(
        cube.transpose(1, 2, 0).copy(), "hwc"
    )
    np.testing.assert_allclose(tiled.transpose(2, 0, 1), builtin.upscale(cube), rtol=1e-4)


def test_a_real_flat_area_is_no_fill(builtin, caplog):
    fine = FINE.copy()
    fine[:, np.hypot(*np.indices((160, 160)) - 80.0) < 45] = 300
    result = builtin.upscale(shrink(fine, 4))
    assert not caplog.records
    assert np.ptp(result[:, 64:96, 64:96]) == 0


@pytest.mark.parametrize("name", VALIDATION)
def test_a_clean_scene_has_none(builtin, real_data, name):
    fills = builtin.survey(real_scene(real_data, name)).guards.fills
    assert not fills.describe(0)


@pytest.mark.parametrize("kind", ["9999", "aviris", "avirisng-real"])
def test_files_that_users_reported(builtin, real_data, kind):
    (header,) = (real_data / f"reported/undeclared-fill-{kind}").glob("*.hdr")
    with open_cube(header) as file:
        cube = np.asarray(file.read())
    spectra, counts = np.unique(cube.reshape(len(cube), -1), axis=1, return_counts=True)
    is_fill = (cube == spectra[:, counts.argmax(), None, None]).all(axis=0)
    assert is_fill.sum() in (168, 60)
    check_as_if_declared(builtin, cube, np.broadcast_to(is_fill, cube.shape))


@pytest.mark.parametrize(
    ("area", "in_one_band"),
    [(np.s_[5:9, 5:9], False), (np.s_[:, :3], False), (np.s_[:, 4], False), (np.s_[:, 4], True)],
)
@pytest.mark.parametrize(
    ("name", "band"), [("aviris/abu-airport-4.mat", 90), ("cave_8band/flowers_ms", 4)]
)
def test_the_far_side_of_a_real_scene_is_spared(builtin, real_data, name, band, area, in_one_band):
    truth = real_scene(real_data, name, side=192) * np.float32(1e-4)
    coarse = shrink(truth, 4)
    flawed = coarse.copy()
    flawed[(band if in_one_band else ..., *area)] = -9999
    far = blocks(np.indices(coarse.shape[1:])[1] >= 0.55 * coarse.shape[2], 4)
    gains = band_gains(builtin.upscale(flawed), builtin.upscale(coarse), truth, far)
    assert gains.mean() > -0.1
    assert gains[band] > -0.1


@pytest.mark.parametrize("column", [4, 5, 6])
def test_lines_that_cross_a_dead_column_stay_sharp(builtin, real_data, column):
    truth = real_scene(real_data, "aviris/abu-airport-4.mat")[::6]
    coarse, columns = shrink(truth, 4), np.indices((25, 25))[1]
    results = (builtin.upscale(x) for x in (np.where(columns == column, np.nan, coarse), coarse))
    assert band_gains(*results, truth, blocks(columns >= column + 10, 4)).min() > -0.1
