"""hsr-infer, from file to file."""

import os
import re
import shutil
import signal
import subprocess
import sys
import threading
from importlib.util import find_spec

import h5py
import numpy as np
import pytest
import rasterio
import scipy.io
import spectral
from affine import Affine
from PIL import Image

from commands import fail, succeed
from hsr_runtime import CancelledError, InputError, OutputError, Upscaler
from hsr_runtime.cli.infer import main as infer
from hsr_runtime.cubes import decoded as decoded_blocks
from hsr_runtime.cubes.formats.raster import RasterCube
from hsr_runtime.resample import shrink
from hsr_runtime.runs import file_run
from scene_files import NORTH_UP, read_raster, write_geotiff
from tiny_models import radiance

CUBE = radiance(40, 50, dtype=np.int16)


@pytest.fixture
def scene(tmp_path):
    return write_geotiff(tmp_path / "scene.tif", CUBE)


@pytest.fixture
def tiny(exported):
    return "--model", exported("pudpn-keys")


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def test_the_built_in_model_runs_by_default(scene, tmp_path, builtin):
    output = succeed(infer, scene, "-o", tmp_path / "out.tif", "--preview", tmp_path / "p.png")
    assert "7x160x200" in output
    np.testing.assert_array_equal(read_raster(tmp_path / "out.tif"), builtin.upscale(CUBE))
    assert Image.open(tmp_path / "p.png").size == (1208, 510)
    assert names(tmp_path) == ["out.tif", "p.png", "scene.tif"]


def test_other_readers_see_the_same_pixels(scene, tmp_path, tiny):
    for name in ("out.tif", "out.hdr", "out.mat", "out.npy"):
        succeed(infer, scene, "-o", tmp_path / name, *tiny, "--tile", 20)
    expected = read_raster(tmp_path / "out.tif")
    envi = spectral.open_image(str(tmp_path / "out.hdr")).open_memmap(interleave="bsq")
    (matlab,) = (v for v in scipy.io.loadmat(tmp_path / "out.mat").values() if np.ndim(v) == 3)
    for pixels in (envi, matlab.transpose(2, 0, 1), np.load(tmp_path / "out.npy")):
        np.testing.assert_array_equal(pixels, expected)


@pytest.mark.parametrize("window", [(0, 0, 40, 50), (7, 11, 25, 30)])
def test_a_rotated_scene_keeps_its_footprint_and_a_blob_its_place(tmp_path, window):
    rows, columns = np.mgrid[:40, :50] + 0.5
    blob = np.exp(-((rows - 19.3) ** 2 + (columns - 24.8) ** 2) / 8)
    transform = NORTH_UP * Affine.rotation(37)
    cube = (1 + blob * np.arange(1, 6)[:, None, None]).astype(np.float32)
    source = write_geotiff(tmp_path / "in.tif", cube, transform)
    succeed(infer, source, "-o", tmp_path / "out.tif", "--window", *window)
    with rasterio.open(tmp_path / "out.tif") as result:
        to_input, weights = ~transform * result.transform, result.read(5) - 1.0
    top, left, height, width = window
    for x, y in [(0, 0), (width, 0), (0, height), (width, height)]:
        assert to_input * (4 * x, 4 * y) == pytest.approx((left + x, top + y), abs=1e-6)
    weights = np.maximum(weights - 0.05, 0)
    rows, columns = np.mgrid[: 4 * height, : 4 * width] + 0.5
    centre = to_input * (np.average(columns, weights=weights), np.average(rows, weights=weights))
    assert centre == pytest.approx((24.8, 19.3), abs=0.05)


def test_nothing_is_overwritten_unasked_and_the_input_never(scene, tmp_path, tiny):
    (tmp_path / "out.tif").write_text("precious")
    assert "--overwrite" in fail(infer, scene, "-o", tmp_path / "out.tif", *tiny)
    assert (tmp_path / "out.tif").read_text() == "precious"
    assert "input" in fail(infer, scene, "-o", scene, "--overwrite", *tiny)
    assert "input" in fail(infer, scene, "-o", tmp_path, "--overwrite", *tiny)
    np.testing.assert_array_equal(read_raster(scene), CUBE)
    succeed(infer, scene, "-o", tmp_path / "out.tif", "--overwrite", *tiny)


def test_one_bad_input_does_not_stop_the_rest(scene, tmp_path, tiny):
    (tmp_path / "bad.tif").write_text("not a TIFF")
    last = write_geotiff(tmp_path / "last.tif", CUBE[:, :9, :9])
    (tmp_path / "empty").mkdir()
    inputs = scene, tmp_path / "empty", tmp_path / "bad.tif", tmp_path / "gone.tif", last
    arguments = [sys.executable, "-c", "from hsr_runtime.cli.infer import main; main()"]
    result = subprocess.run(
        [*arguments, *inputs, "-o", tmp_path / "out", *tiny], capture_output=True, text=True
    )
    assert result.returncode == 1
    assert re.search(r"bad\.tif.*\n.*gone\.tif.*\nError: 3 of 5 inputs failed", result.stderr)
    assert names(tmp_path / "out") == ["last.tif", "scene.tif"]


def test_a_folder_keeps_its_subfolders_and_resumes_with_the_results_inside(scene, tmp_path, tiny):
    (tmp_path / "other").mkdir()
    write_geotiff(tmp_path / "other/scene.tif", CUBE[:, :9, :9])
    succeed(infer, tmp_path, "-o", tmp_path / "out", *tiny)
    assert read_raster(tmp_path / "out/scene.tif").shape == (7, 160, 200)
    assert read_raster(tmp_path / "out/other/scene.tif").shape == (7, 36, 36)
    again = succeed(infer, tmp_path, "-o", tmp_path / "out", "--resume", *tiny)
    assert again.count("is there already") == len(again.splitlines()) == 2
    succeed(infer, tmp_path / "other", "-o", tmp_path / "one", *tiny)
    assert names(tmp_path / "one") == ["scene.tif"]


def test_the_surveys_scene_is_an_input_too(scene, tmp_path, tiny):
    other = write_geotiff(tmp_path / "other.tif", CUBE)
    assert "input" in fail(infer, scene, "-o", other, "--survey-from", other, "--overwrite", *tiny)
    np.testing.assert_array_equal(read_raster(other), CUBE)


def test_a_nodata_value_that_no_pixel_could_have_is_refused(scene, tmp_path, tiny):
    assert "cannot hold" in fail(infer, scene, "-o", tmp_path / "o.tif", "--nodata", 65535, *tiny)


def test_a_dry_run_writes_nothing(scene, tmp_path, tiny):
    output = succeed(infer, scene, "-o", tmp_path / "new/out.tif", "--dry-run", *tiny)
    assert re.search(r"7x160x200 int16, 0\.4 MB.*memory, on cpu", output)
    assert names(tmp_path) == ["scene.tif"]


def test_the_trust_figure_is_the_distance_after_shrinking(builtin, tmp_path):
    cube = radiance(24, 24)
    source = write_geotiff(tmp_path / "in.tif", cube)
    plain = builtin.upscale_file(source, tmp_path / "plain.tif").consistency
    error = (shrink(read_raster(tmp_path / "plain.tif"), 4) - cube)[:, 2:-2, 2:-2]
    shares = np.sqrt((error**2).sum((1, 2)) / (cube[:, 2:-2, 2:-2] ** 2).sum((1, 2)))
    assert plain.worst_band == (shares.argmax(), pytest.approx(shares.max(), rel=1e-3))
    corrected = builtin.upscale_file(source, tmp_path / "b.tif", back_project=True).consistency
    assert 0 < corrected.sam < plain.sam < 0.015


def test_back_projection_takes_out_much_of_a_poor_models_distance(tiny, tmp_path):
    source = write_geotiff(tmp_path / "in.tif", radiance(24, 24))
    with Upscaler(tiny[1]) as upscaler:
        plain = upscaler.upscale_file(source, tmp_path / "plain.tif").consistency
        corrected = upscaler.upscale_file(source, tmp_path / "b.tif", back_project=True).consistency
    assert 0 < corrected.sam < 0.7 * plain.sam


KILLED_RUN = """
import os, signal, sys, time
from hsr_runtime import Upscaler
from hsr_runtime.runs import file_run
file_run.SECONDS_BETWEEN_SAVES = 0
def die(done, total):
    if done > total / 2:
        for _ in range(3000):
            os.path.exists(sys.argv[3] + ".resume") or time.sleep(0.01)
        os.kill(os.getpid(), signal.SIGKILL)
Upscaler(sys.argv[1], tile=16).upscale_file(sys.argv[2], sys.argv[3], progress=die)
"""


@pytest.mark.parametrize("name", ["out.tif", "out.img"])
def test_a_killed_run_resumes_to_the_same_pixels(scene, tmp_path, tiny, name):
    output = tmp_path / name
    killed = subprocess.run([sys.executable, "-c", KILLED_RUN, tiny[1], scene, output])
    assert killed.returncode == -signal.SIGKILL
    assert not output.exists()
    calls = []
    with Upscaler(tiny[1], tile=16) as upscaler:
        upscaler.upscale_file(scene, output, resume=True, progress=lambda *c: calls.append(c))
        np.testing.assert_array_equal(read_raster(output), upscaler.upscale(CUBE))
    assert 0 < calls[0][0] < 40 * 50
    assert not [left for left in names(tmp_path) if re.search("partial|resume|lock", left)]


def test_resuming_is_refused_after_a_change(scene, tmp_path, tiny, builtin, monkeypatch):
    monkeypatch.setattr(file_run, "SECONDS_BETWEEN_SAVES", 0)
    output, cancel = tmp_path / "out.tif", threading.Event()
    with Upscaler(tiny[1], tile=16) as upscaler:
        with pytest.raises(CancelledError):
            upscaler.upscale_file(
                scene, output, cancel=cancel, progress=lambda done, _: done and cancel.set()
            )
        with pytest.raises(OutputError, match="was interrupted: pass --resume"):
            upscaler.upscale_file(scene, output)
        with pytest.raises(InputError, match="the options changed"):
            upscaler.upscale_file(scene, output, resume=True, back_project=True)
        with pytest.raises(InputError, match="the model changed"):
            Upscaler(backend=builtin.backend, tile=16).upscale_file(scene, output, resume=True)
        os.utime(scene, (0, 0))
        with pytest.raises(InputError, match="the input changed"):
            upscaler.upscale_file(scene, output, resume=True)


def test_two_runs_cannot_share_an_output(scene, tmp_path, builtin):
    def start_another(done, _):
        with pytest.raises(OutputError, match="another run"):
            builtin.upscale_file(scene, tmp_path / "out.tif")

    builtin.upscale_file(scene, tmp_path / "out.tif", progress=start_another)
    np.testing.assert_array_equal(read_raster(tmp_path / "out.tif"), builtin.upscale(CUBE))


def test_a_truncated_input_leaves_no_output(scene, tmp_path, tiny):
    os.truncate(scene, scene.stat().st_size // 2)
    assert "truncated" in fail(infer, scene, "-o", tmp_path / "out.tif", *tiny)
    assert names(tmp_path) == ["scene.tif"]


@pytest.mark.parametrize("options", [(), ("--dry-run",)])
def test_a_scene_that_no_disk_holds_is_refused_before_its_tiles_are_planned(
    tmp_path, monkeypatch, options
):
    with h5py.File(source := tmp_path / "huge.h5", "w") as file:
        file.create_dataset("v", (16384, 200_000, 200_000), "f4", chunks=(8, 8, 8))
    monkeypatch.setattr("hsr_runtime.runs.plan.plan_tiles", lambda *_: pytest.fail("planned"))
    assert "free" in fail(infer, source, "-o", tmp_path / "o.tif", "--layout", "chw", *options)
    assert names(tmp_path) == ["huge.h5"]


def test_a_write_that_finds_no_room_leaves_no_output(scene, tmp_path, tiny):
    script = (
        "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (100_000,) * 2)\n"
        "from hsr_runtime.cli.infer import main; main()"
    )
    command = [sys.executable, "-B", "-c", script, "-q", scene, "-o", tmp_path / "out.tif", *tiny]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1
    assert re.fullmatch(r"Error: cannot write .*out\.tif.*\n", result.stderr)
    assert names(tmp_path) == ["scene.tif"]


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("tile.fp32.cpu.npz", lambda path: path.write_bytes(path.read_bytes()[:-1] + b"?")),
        ("probe.npz", lambda path: path.unlink()),
        ("manifest.json", lambda path: path.write_text(path.read_text()[:200])),
        (
            "manifest.json",
            lambda path: path.write_text(path.read_text().replace('lo": ', 'lo": 1')),
        ),
    ],
)
def test_a_damaged_bundle_gives_one_line(scene, tmp_path, tiny, name, damage):
    bundle = shutil.copytree(tiny[1], tmp_path / "model.hsr")
    damage(bundle / name)
    line = fail(infer, scene, "-o", tmp_path / "out.tif", "--model", bundle)
    assert f"is damaged: {name}" in line
    assert names(tmp_path) == ["model.hsr", "scene.tif"]


def test_a_wrong_band_count_gives_one_line(tmp_path, exported):
    source = write_geotiff(tmp_path / "in.tif", CUBE[:5])
    line = fail(infer, source, "-o", tmp_path / "out.tif", "--model", exported("pudpn-all"))
    assert "has 5 bands, but this model takes exactly 7" in line


def test_a_checkpoint_runs_on_the_torch_backend(scene, tmp_path, tiny):
    succeed(infer, scene, "-o", tmp_path / "a.tif", "--model", tiny[1].with_suffix(".pt"))
    succeed(infer, scene, "-o", tmp_path / "b.tif", *tiny)
    assert np.abs(read_raster(tmp_path / "a.tif") - read_raster(tmp_path / "b.tif")).max() <= 1


def test_every_real_file_goes_through_or_says_why(real_data, tmp_path, tiny):
    from hsr_runtime.cubes import find_cubes

    refused = {
        "enmap_berlin.hdr": "no data file",
        "image.hdr": "no data file",
        "Moffet.mat": "nRow",
        "S2A_MSIL1C_20170527_T33UUB.mat": "--variable",  # It holds three cubes.
    }
    if not find_spec("zarr"):
        refused |= {path.name: "needs Python 3.11" for path in real_data.rglob("*.zarr")}
    found = find_cubes([real_data])
    assert len(found) > 60
    for index, path in enumerate(found):
        arguments = path, "-o", tmp_path / f"{index}.tif", "--window", 0, 0, 1, 1, "--tile", 16
        if path.name in refused:
            assert refused[path.name] in fail(infer, *arguments, *tiny)
        else:
            assert "x4x4)" in succeed(infer, *arguments, *tiny)


def test_compressed_strips_are_decoded_once_for_a_file_that_runs_by_column(tmp_path, builtin):
    noise = np.random.default_rng(0).integers(0, 9999, (4, 128, 320), np.int16)
    source = write_geotiff(tmp_path / "in.tif", noise, compress="deflate", blockysize=1)
    decoded, decode = [], RasterCube._decode

    def counted(cube, bands, window):
        decoded.append((values := decode(cube, bands, window)).size)
        return values

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(RasterCube, "_decode", counted)
        patch.setattr(decoded_blocks, "MEMORY_BYTES", noise.nbytes // 8)
        Upscaler(backend=builtin.backend, tile=32).upscale_file(source, tmp_path / "o.mat")
    assert sum(decoded) == noise.size
