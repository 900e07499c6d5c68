"""What real scenes hold must not harm the rest of the scene."""

import numpy as np
import pytest

from hsr_runtime import BackendError, Upscaler
from hsr_runtime.cubes import ArrayCube, Metadata
from hsr_runtime.metrics import score
from hsr_runtime.resample import enlarge, shrink
from hsr_runtime.scene.sample import sample_patches
from hsr_train.backends.reference import TorchBackend
from tiny_models import detail_error, radiance, sharp_radiance, tiny_checkpoint

FINE = sharp_radiance(160, 160, bands=48)
COARSE = shrink(FINE, 4)


def mpsnr(output, where=...):
    reference = np.full_like(FINE, np.nan)
    reference[where] = FINE[where]
    return score(output, reference, FINE.max(), 4, with_ssim=False).mpsnr


@pytest.fixture(scope="module")
def clean(trained):
    return trained.upscale(COARSE)


def swath(height, width):
    rows, columns = np.mgrid[:height, :width]
    return np.abs(rows - columns) > height // 3


@pytest.mark.parametrize("side", [1, 3])
def test_a_hot_pixel_or_glint_spares_the_rest(trained, clean, side):
    cube = COARSE.copy()
    cube[:, 10 : 10 + side, 10 : 10 + side] = 50 * COARSE.max()
    rest = np.ones(FINE.shape, bool)
    rest[:, 28 : 52 + 4 * side, 28 : 52 + 4 * side] = False
    assert mpsnr(trained.upscale(cube), rest) > mpsnr(clean, rest) - 0.1


def test_constant_bands_stay_constant_and_spare_the_rest(trained, clean):
    constant = np.broadcast_to(
        np.linspace(0, 7.7, 40, dtype=np.float32)[:, None, None], (40, 40, 40)
    )
    output = trained.upscale(np.concatenate([constant[:25], COARSE, constant[25:]]))
    assert mpsnr(output[25:73]) == pytest.approx(mpsnr(clean), abs=1e-3)
    assert (np.concatenate([output[:25], output[73:]]) == constant[:, :1, :1]).all()


@pytest.mark.parametrize("unit", [1e-8, 1e12])
def test_units_do_not_matter(trained, clean, unit):
    output = trained.upscale(COARSE * np.float32(unit)) / np.float32(unit)
    np.testing.assert_allclose(output, clean, rtol=1e-4)


def test_every_nodata_value_gives_the_same_valid_pixels(trained):
    cube = COARSE[:9].round()
    gaps = swath(40, 40)
    fine_gaps = np.kron(gaps, np.ones((4, 4), bool))
    results = []
    for nodata in (-9999, -32768, np.nan):
        output = trained.upscale(np.where(gaps, np.float32(nodata), cube), nodata=nodata)
        np.testing.assert_array_equal(output[:, fine_gaps], np.float32(nodata))
        results.append(output[:, ~fine_gaps])
    np.testing.assert_array_equal(results[0], results[1])
    np.testing.assert_array_equal(results[0], results[2])
    edge = ~fine_gaps & np.kron(np.roll(gaps, 1, 0) | np.roll(gaps, -1, 0), np.ones((4, 4), bool))
    error, bicubic_error = (
        np.abs(x - FINE[:9])[:, edge].mean() for x in (output, enlarge(cube, 4))
    )
    assert error < 1.5 * bicubic_error  # bicubic has seen the true neighbours


def test_a_huge_fill_value_is_nodata_even_if_misrounded_or_undeclared(builtin):
    cube = np.where(swath(20, 20), np.nan, COARSE[:5, :20, :20])
    expected, filled = builtin.upscale(cube), np.nan_to_num(cube, nan=np.finfo(np.float32).min)
    np.testing.assert_array_equal(builtin.upscale(filled), expected)
    declared = builtin.upscale(filled, nodata=-3.40282e38)
    np.testing.assert_array_equal(declared, np.nan_to_num(expected, nan=filled.min()))


def test_an_all_bands_model_takes_any_units(caplog):
    upscaler, cube = Upscaler(backend=TorchBackend(tiny_checkpoint("pudpn-all"))), radiance(12, 12)
    expected = upscaler.upscale(cube)
    for metadata in (Metadata(scales=(257.0,) * 7), Metadata(full_range=255)):
        result = upscaler.upscale(ArrayCube(cube / 257, "chw", metadata))
        np.testing.assert_allclose(result * 257, expected, rtol=1e-4)
    assert not caplog.records
    undeclared = upscaler.upscale(cube * np.float32(1e-4))
    assert detail_error(undeclared * 1e4, expected, cube) < 1e-3
    assert "other units" in caplog.text


def test_tiles_agree_across_gaps(exported):
    cube = np.where(swath(60, 60), np.nan, radiance(60, 60))
    with Upscaler(exported("pudpn-keys")) as upscaler:
        tiled = Upscaler(backend=upscaler.backend, tile=16).upscale(cube)
        np.testing.assert_allclose(tiled, upscaler.upscale(cube), rtol=1e-4)


def test_dead_bands_stay_nodata_and_blank_nothing(trained):
    cube = COARSE[:20].round().astype(np.int16)
    with_dead = np.insert(cube, [5, 5, 12], -32768, axis=0)
    output = trained.upscale(with_dead, nodata=-32768)
    assert (output[[5, 6, 14]] == -32768).all()
    assert np.abs(np.delete(output, [5, 6, 14], axis=0) - trained.upscale(cube)).max() <= 1


def test_a_band_with_gaps_of_its_own_leaves_the_others_whole(trained, clean):
    cube = COARSE.copy()
    cube[7, 3:] = np.nan
    output = trained.upscale(cube)
    assert np.isnan(output).sum() == np.isnan(output[7, 12:]).sum() == 148 * 160
    others = np.arange(48) != 7
    assert mpsnr(output, others) > mpsnr(clean, others) - 0.1


def test_an_empty_scene_stays_empty(builtin):
    assert np.isnan(builtin.upscale(np.full((3, 120, 100), np.nan, np.float32))).all()


def test_the_sample_finds_a_small_valid_area():
    cube = np.full((2, 900, 2500), np.nan, np.float32)
    cube[:, 700:720, 2300:2320] = 1
    assert np.nansum(sample_patches(ArrayCube(cube))) >= 2 * 16 * 16


def test_scaled_integers_and_floats_give_the_same_physical_result(builtin):
    counts = COARSE[:12].round().astype(np.int16)
    counts[:, :, :20] = 302  # dark water, where the floor holds
    scaled = Metadata(scales=(1e-4,) * 12, offsets=(-0.03,) * 12)
    from_counts = builtin.upscale(ArrayCube(counts, "chw", scaled)) * 1e-4 - 0.03
    from_floats = builtin.upscale((counts * 1e-4 - 0.03).astype(np.float32))
    np.testing.assert_allclose(from_counts, from_floats, atol=0.51e-4)


def test_dark_pixels_beside_bright_ones_stay_positive(trained):
    cube = COARSE[:8].copy()
    cube[:, :, :20] *= 0.002
    assert enlarge(cube, 4).min() < 0 < trained.upscale(cube).min()
    assert trained.upscale(cube, back_project=True).min() > 0


def test_negative_values_and_values_over_one_survive(builtin):
    cube = (COARSE[:8] - 1000) / 50
    output = builtin.upscale(cube)
    assert output.min() < cube.min() / 2 < -1
    assert output.max() > cube.max() / 2 > 1
    assert output.mean() == pytest.approx(cube.mean(), abs=0.05)


def test_gaps_get_a_value_that_the_output_type_can_hold(builtin):
    cube = np.where(swath(12, 12), np.float32(-9999), COARSE[:3, :12, :12])
    output = builtin.upscale(cube, nodata=-9999, dtype="uint16")
    assert ((output == 65535) == np.kron(swath(12, 12), np.ones((4, 4), bool))).all()


def test_a_result_that_is_not_finite_is_an_error(builtin):
    survey = builtin.survey(COARSE[:3])
    survey.bands.mix[1, 0] = np.nan
    with pytest.raises(BackendError, match="NaN or infinite"):
        builtin.upscale(COARSE[:3], survey=survey, dtype="int16")


def test_an_island_in_a_wide_sea_gets_its_detail(trained, clean):
    sea = np.random.default_rng(0).normal(40, 1, (48, 700, 900)).astype(np.float32)
    sea[:, 333:373, 517:557] = COARSE
    inner = np.s_[:, 24:-24, 24:-24]
    bicubic = mpsnr(enlarge(COARSE, 4), inner)
    output = Upscaler(backend=trained.backend, tile=64).upscale(sea, window=(333, 517, 40, 40))
    assert mpsnr(output, inner) - bicubic > 0.5 * (mpsnr(clean, inner) - bicubic) > 0


def test_one_band_with_a_swell_does_not_make_all_the_keys_of_a_noisy_sea(builtin):
    sea = np.random.default_rng(0).normal(40, 1, (48, 60, 60)).astype(np.float32)
    sea[6] += 2 * np.sin(np.arange(60) / 5)
    assert builtin.survey(sea).bands.to_keys.any(axis=0).all()


def test_a_band_of_noise_spares_its_neighbours(trained):
    cube = COARSE[::6].copy()
    cube[3] = np.random.default_rng(0).normal(1000, 100, (40, 40))
    errors = (
        np.square(x - FINE[::6]).mean((1, 2)) for x in (trained.upscale(cube), enlarge(cube, 4))
    )
    assert np.delete(np.divide(*errors), 3).max() < 1


def test_an_undeclared_border_stays_exact(trained):
    cube = COARSE[:8].copy()
    cube[:, :, 25:] = 0
    assert not trained.upscale(cube)[:, :, 4 * 25 :].any()


def test_a_survey_that_does_not_suit_the_values_is_pointed_out(builtin, caplog):
    cube = COARSE[:3, :8, :8]
    builtin.upscale(cube, dtype="int16", survey=builtin.survey(3 * cube))
    assert not caplog.records
    builtin.upscale(cube / 1e4, survey=builtin.survey(cube))
    assert "same units" in caplog.text


def test_thin_lines_on_dark_ground_are_not_taken_for_outliers(trained):
    fine = np.random.default_rng(0).normal(10, 0.3, (4, 160, 160)).astype(np.float32)
    rows, columns = np.indices((160, 160))
    fine[:, (rows + columns // 3) % 53 < 3] = 1000
    coarse = shrink(fine, 4)
    ours, bicubic = (
        np.square(x - fine).mean() for x in (trained.upscale(coarse), enlarge(coarse, 4))
    )
    assert ours < 0.7 * bicubic
