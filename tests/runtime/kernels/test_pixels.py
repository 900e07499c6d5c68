"""The steps round the network: on the CPU's vectors, in their GPU form, and through ptxas."""

import subprocess
from contextlib import contextmanager
from dataclasses import replace
from importlib.metadata import files

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import settings as limited
from hypothesis import strategies as st

from hsr_runtime import BackendError, Survey, Window
from hsr_runtime.backends.gpu.channel import Channel
from hsr_runtime.backends.gpu.device import Device
from hsr_runtime.backends.proofs import run_plain_steps, run_steps
from hsr_runtime.kernels.pixels.host import Host
from hsr_runtime.kernels.pixels.launch import describe_launch
from hsr_runtime.kernels.pixels.prepare import brightest
from hsr_runtime.kernels.pixels.ptx import ptx_of
from hsr_runtime.resample import shrink
from hsr_runtime.scene.deblurring import Correction
from hsr_runtime.scene.encoding import Encoding
from hsr_runtime.scene.fills import Fills
from hsr_runtime.scene.guards import Guards
from hsr_runtime.scene.key_bands import BandMap
from hsr_runtime.scene.nodata import Decoding
from hsr_runtime.scene.tiles import TileJob, TileSettings, TileWindows
from hsr_train.backends.finish import Finish
from pixel_reference import keys_of, result_of
from stand_in_gpu import Machine

KEYS = 3
CASES = {
    "int16 with nodata": ("i2", -9999, "i2", 4, ""),
    "float32, back-projected": ("f4", None, "f4", 2, "back_project"),
    "masked uint16 to float64": ("u2", "mask", "f8", 3, ""),
    "float64 to uint8": ("f8", -1e30, "u1", 8, ""),
    "float32, plain": ("f4", None, "f4", 4, "plain"),
    "int16 to float32, conserved": ("i2", -9999, "f4", 2, "conserve"),
    "float32, deblurred and back-projected": ("f4", None, "f4", 2, "deblur"),
}
every_case = pytest.mark.parametrize("case", CASES)
every_processor = pytest.mark.parametrize("kind", ["8 lanes", "16 lanes", "gpu"])


@contextmanager
def processor_of(kind):
    if kind != "gpu":
        yield Host(lanes=int(kind.split()[0]))
        return
    with pytest.MonkeyPatch.context() as patch:
        Machine(patch)
        device = Device(0)
        with device.current():
            yield Channel(device)
        device.close()


def flawed_job(case, bands, height, width):
    """A whole small scene with gaps, outliers, fills and a flat area, and its settings."""
    stored, nodata, result, scale, option = CASES[case]
    random, window = np.random.default_rng(width), Window(0, 0, height, width)
    pixels = random.uniform(20, 200, (height, width, bands)).transpose(2, 0, 1)
    pixels = pixels / 8 + 90 + 80 * np.sin(np.add.outer(np.arange(height), np.arange(width)))
    pixels[:, : height // 2, : width // 3] = 77
    pixels[:, -1, ::9], pixels[0, :, width // 4], pixels[-1, 0, -3:] = 33, 44, 2000
    pixels[-1, -1, width // 2] = 3000
    gaps = random.random(pixels.shape) < 0.05
    gaps[0, :, width // 2 + 1 :] = True
    gaps[:, : height // 2, : width // 3] = False
    pixels = pixels.astype(stored, order="K" if scale == 3 else "C")
    if nodata == "mask":
        pixels, nodata = np.ma.MaskedArray(pixels, gaps), None
    else:
        pixels[gaps] = np.nan if nodata is None else nodata
    tables = [np.full(bands, value) for value in (100, -50, 400)]
    tables += [random.normal(0, 0.02, (KEYS, bands)), random.normal(0, 9, (bands, KEYS))]
    tables[-1] = np.linalg.pinv(tables[-2]) + tables[-1] / 9
    zero = np.arange(bands) / 2
    fills = Fills(np.float32([33 - zero]), np.float32([44, *[np.nan] * (bands - 1)]))
    guards = None if option == "plain" else Guards(fills, zero < 0, 0.003, 0.9, 1)
    survey = Survey(BandMap(*(table.astype("f4") for table in tables)), np.zeros(1), "", guards)
    encoding = Encoding(np.dtype(result), {"i2": nodata, "u1": 255}.get(result))
    options = {"back_project": option == "back_project", "conserve": option == "conserve"}
    if option == "deblur":
        weights = random.uniform(0.5, 1, (2, bands, 3)) * [-0.5, 0.15, -0.04]
        units = random.uniform(0.02, 0.2, (2, bands))
        survey = replace(survey, correction=Correction(units, *map(np.float32, (weights, units))))
        options = {"back_project": True, "trained_blur": ("gaussian", 0.4)}
    settings = TileSettings(survey, Decoding(zero, nodata), encoding, **options)
    detail = random.standard_normal((KEYS, scale * height, scale * width), np.float32) / 3
    return TileJob(TileWindows(window, window, window, window), pixels, detail), settings, scale


@every_case
@every_processor
@limited(max_examples=12)
@given(st.sampled_from([1, 5, 35]), st.integers(1, 12), st.sampled_from([1, 2, 7, 16, 21, 40]))
def test_the_steps_agree_with_numpy(case, kind, bands, height, width):
    job, settings, scale = flawed_job(case, bands, height, width)
    with processor_of(kind) as processor:
        keys, result = run_steps(processor, job, settings, scale)
    np.testing.assert_allclose(keys, keys_of(job.stored, settings), atol=1e-4)
    expected, encoding = result_of(job.stored, job.detail, settings), settings.encoding
    gaps = np.isnan(expected)
    assert result.dtype == encoding.dtype
    np.testing.assert_array_equal(result[gaps], encoding.gap_value)
    if result.dtype == np.uint8:
        expected = expected.clip(0, 254)
    rounding = 0 if result.dtype.kind == "f" else 0.5
    np.testing.assert_allclose(result[~gaps], expected[~gaps], atol=rounding + 2e-3, rtol=0)


def faint_job():
    """Its last band has few counts."""
    job, settings, scale = flawed_job("int16 with nodata", 5, 9, 21)
    job.stored[-1] = np.random.default_rng(0).integers(2, 5, (9, 21))
    settings.survey.guards.faint[-1] = True
    return job, settings, scale


@every_processor
def test_a_band_of_few_counts_keeps_each_blocks_sum(kind):
    job, settings, scale = faint_job()
    with processor_of(kind) as processor:
        result = run_steps(processor, job, settings, scale)[1]
    np.testing.assert_array_equal(shrink(result[-1], scale, "area"), job.stored[-1])
    expected = result_of(job.stored, job.detail, settings)[:-1]
    assert np.nanmax(np.abs(result[:-1] - expected)) < 0.502


@every_processor
def test_the_brightest_band_leaves_out_what_is_missing(kind):
    job, settings, _ = flawed_job("int16 with nodata", 35, 3, 40)
    job.stored[:, 1, 5] = -9999
    values = np.where(job.stored == -9999, -np.inf, job.stored - np.arange(35)[:, None, None] / 2)
    with processor_of(kind) as processor:
        found = processor.get(brightest(processor, settings.decoding.put(processor, job.stored)))
    np.testing.assert_array_equal(found[0], values.max(axis=0))


def test_ptxas_assembles_every_kernel(tmp_path):
    class Collector(Host):
        def launch(self, kernel, over, *operands, **constants):
            variants.add(describe_launch(kernel, over, operands, constants)[0])

    variants = set()
    (ptxas,) = (file.locate() for file in files("nvidia-cuda-nvcc") if file.name == "ptxas")
    for case in CASES:
        job, settings, scale = flawed_job(case, 5, 4, 6)
        run_steps(Collector(), job, settings, scale)
    run_steps(Collector(), job, replace(settings, encoding=Encoding(np.dtype("f2"), None)), scale)
    survey = replace(settings.survey, pedestal=np.ones(5))
    run_steps(
        Collector(),
        job,
        replace(settings, survey=survey, encoding=Encoding(np.dtype("i4"), None)),
        scale,
    )
    run_steps(Collector(), *faint_job())
    brightest(Collector(), settings.decoding.put(Host(), job.stored))
    assert len({variant.kernel for variant in variants}) >= 20
    for variant in variants:
        (tmp_path / "kernel.ptx").write_bytes(ptx_of(variant))
        line = [ptxas, "-arch=sm_90", "-v", "kernel.ptx"]
        done = subprocess.run(line, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, (variant, done.stderr)
        assert " 0 bytes stack frame, 0 bytes spill stores" in done.stderr, variant


@pytest.mark.parametrize("lanes", [8, 16])
@given(st.sampled_from([2, 3, 4, 8]), st.integers(1, 5), st.integers(1, 4), st.integers(1, 40))
def test_the_finish_step_matches_pytorch_on_views_of_any_size(lanes, scale, bands, height, width):
    random = np.random.default_rng(0)
    inputs = {
        "raw": random.standard_normal((bands, height + 7, width + 4), np.float32)[:, 2:-1],
        "detail": random.standard_normal((3, scale * height, scale * width + 5), "f")[..., 5:],
        "mix": random.standard_normal((3, bands), np.float32).T.copy(),
    }
    expected = Finish(scale)(*map(torch.from_numpy, inputs.values())).numpy()
    np.testing.assert_allclose(run_plain_steps(Host(lanes=lanes), **inputs)[1], expected, atol=1e-5)


@pytest.mark.parametrize(("detail", "mix"), [((3, 8, 7), (2, 3)), ((3, 8, 8), (2, 4))])
def test_the_finish_step_refuses_sizes_that_disagree(detail, mix):
    with pytest.raises(BackendError, match=r"cannot finish|detail must be"):
        run_plain_steps(Host(), np.zeros((2, 6, 6)), np.zeros(detail), np.zeros(mix))


def encoded(values, dtype, nodata=None):
    """Each value as a band of one pixel."""
    zeros, window = np.zeros((len(values), 1), np.float32), Window(0, 0, 1, 1)
    survey = Survey(BandMap(*[zeros[:, 0]] * 3, zeros.T, zeros), zeros, "")
    settings = TileSettings(
        survey, Decoding(np.zeros(len(values))), Encoding(np.dtype(dtype), nodata)
    )
    pixels, detail = np.array(values, np.float32)[:, None, None], np.zeros((1, 2, 2), np.float32)
    job = TileJob(TileWindows(window, window, window, window), pixels, detail)
    return run_steps(Host(), job, settings, 2)[1][:, 1, 1].tolist()


def test_integers_round_and_saturate():
    assert encoded([-3, 0.4, 0.6, 254.7, 300], np.uint8) == [0, 0, 1, 255, 255]
    assert encoded([-1e12, 1e12], np.int32) == [-(2**31), 2**31 - 1]
    assert encoded([-1e30, 1e30], np.uint64) == [0, 2**64 - 2048]
    assert encoded([-1e6, 1e6], np.float16) == [-65504, 65504]


def test_a_valid_pixel_never_takes_the_nodata_value():
    assert encoded([-5, 0.2, 7], np.uint8, nodata=0) == [1, 1, 7]
    assert encoded([254.9, 999], np.uint8, nodata=255) == [254, 254]
    assert encoded([-0.3, 0.3], np.int16, nodata=0) == [-1, 1]
    assert encoded([-1e9], np.int16, nodata=-32768) == [-32767]
    assert encoded([-9999], np.float32, nodata=-9999) == [pytest.approx(-9998.992, abs=1e-3)]
