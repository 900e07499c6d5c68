"""A flaw stays where it is: whatever one part of a scene holds, the rest loses under 0.1 dB."""

import numpy as np
import pytest
from scipy.ndimage import binary_dilation, gaussian_filter

from hsr_runtime.resample import shrink
from real_scenes import VALIDATION, band_gains, blocks, real_scene

SCENES = VALIDATION[:5]
UNITS = 1e-4, 1.0, 3e5


def random_shape(random, side):
    """A spot, a column, a row, a block or a swath's corner, all near one edge of the scene."""
    rows, columns = np.indices((side, side))
    row, column, size = random.integers(side), random.integers(side // 5), random.integers(1, 5)
    shape = [
        (abs(rows - row) < size / 2) & (abs(columns - column) < size / 2),
        columns == column,
        (abs(rows - row) < side // 4) & (columns <= column + 2),
        rows + random.uniform(1, 2) * columns < side // 2,
    ][random.integers(4)]
    return np.rot90(shape, random.integers(4))


def plant_flaw(random, coarse):
    """A copy with a fill, damaged values or a cloud in some bands, and where that is."""
    count, side, _ = coarse.shape
    where, flawed = random_shape(random, side), coarse.copy()
    bands = [
        np.arange(count),
        random.integers(count, size=1),
        np.flatnonzero(random.random(count) < 0.3),
    ]
    bands = bands[random.choice(3, p=[0.5, 0.25, 0.25])]
    strength = coarse.max() * 10 ** random.uniform(-1, 4)
    planes = flawed[bands]
    kind = random.choice(["zero", "fill", "fill by band", "damage", "cloud"])
    if kind == "cloud":
        cover = np.clip(2 * gaussian_filter(1.0 * where, 0.7, radius=1), 0, 1)
        texture = 1 + gaussian_filter(random.normal(size=where.shape), 1)
        planes[...], where = planes + cover * (strength * texture - planes), cover > 0
    else:
        size = {"damage": planes[:, where].shape, "fill by band": (len(bands), 1)}.get(kind)
        planes[:, where] = (kind != "zero") * strength * random.uniform(-1, 1, size)
    flawed[bands] = planes
    return flawed, where, kind


@pytest.mark.parametrize("seed", range(30))
def test_a_random_flaw_spares_the_rest(trained, real_data, seed):
    check_random_flaw(trained, real_data, seed)


@pytest.mark.parametrize("seed", range(30, 50))
def test_a_random_flaw_spares_the_rest_when_a_blur_is_undone(trained, real_data, seed):
    check_random_flaw(trained, real_data, seed, sigma=0.55)


@pytest.mark.parametrize("rows", [4, 12])
def test_a_strip_of_noise_does_not_damp_the_correction_elsewhere(builtin, real_data, rows):
    truth = real_scene(real_data, "overhead/naip_chico_2018_16.tif")
    coarse, far = shrink(truth, 4, "gaussian", 0.55), np.indices(truth.shape[1:])[0] >= 128
    flawed = coarse.copy()
    flawed[:, :rows] = np.random.default_rng(1).normal(coarse.mean(), 60, flawed[:, :rows].shape)
    results = (builtin.upscale(each, sigma=0.55) for each in (flawed, coarse))
    assert band_gains(*results, truth, far).mean() > -0.1


def test_a_chequered_strip_does_not_take_bands_out_of_the_keys(builtin, real_data):
    truth = real_scene(real_data, VALIDATION[0])
    coarse, (rows, columns) = shrink(truth, 4), np.indices((64, 64))
    flawed = coarse + coarse.max() * ((rows + columns) % 2 * (rows < 13)).astype(np.float32)
    results = (builtin.upscale(each) for each in (flawed, coarse))
    assert band_gains(*results, truth, blocks(rows >= 32, 4)).mean() > -0.1


def check_random_flaw(trained, real_data, seed, sigma=None):
    random = np.random.default_rng(seed)
    truth = real_scene(real_data, SCENES[seed % len(SCENES)], side=192)
    truth = truth[:: -(-len(truth) // 48)] * np.float32(random.choice(UNITS))
    coarse = shrink(truth, 4, "gaussian", sigma) if sigma else shrink(truth, 4)
    flawed, where, kind = plant_flaw(random, coarse)
    near = min(trained.spec.halo, len(where) // 3)  # where the network itself sees the flaw
    rest = blocks(~binary_dilation(where, np.ones((3, 3)), iterations=near), 4)
    assert rest.mean() > 0.2
    results = (trained.upscale(each, sigma=sigma) for each in (flawed, coarse))
    gains = band_gains(*results, truth, rest)
    assert gains.mean() > -0.1, kind
