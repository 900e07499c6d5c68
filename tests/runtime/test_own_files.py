"""A run touches only its own files, and what it reports as written is what was asked for."""

import os
import random
import signal
import sys
import threading
from itertools import count
from pathlib import Path

import numpy as np
import pytest
import rasterio
from click.testing import CliRunner

from commands import fail, succeed
from hsr_runtime import CancelledError, OutputError, Upscaler
from hsr_runtime.cli.infer import main as infer
from hsr_runtime.cubes import Metadata, create_cube, open_cube
from hsr_runtime.runs import file_run
from hsr_runtime.windows import Window
from scene_files import names_in, read_raster, write_geotiff
from tiny_models import radiance

pytestmark = pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")
CUBE = radiance(16, 40, bands=4, dtype=np.int16)
SEEDS = 16
WORLD_FILE = "5\n0\n0\n-5\n100\n200\n"
HEADER = "ENVI\nsamples = 40\nlines = 16\nbands = 4\ndata type = 2\ninterleave = bsq\n"


@pytest.fixture(autouse=True)
def _scene(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(file_run, "SECONDS_BETWEEN_SAVES", 0)
    write_geotiff(Path("in.tif"), CUBE)


@pytest.fixture(scope="module")
def tiled(builtin):
    return Upscaler(backend=builtin.backend, tile=16)


@pytest.fixture(scope="module")
def expected(tiled):
    return tiled.upscale(CUBE)


def contents(folder="."):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {path.as_posix(): path.read_bytes() for path in files}


def plant(files):
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())


def save(name, cube=CUBE):
    writer = create_cube(name, cube.shape, cube.dtype, Metadata())
    writer.write(cube, Window(0, 0, *cube.shape[1:]))
    writer.commit()
    return name


def pixels(name):
    if Path(name).suffix == ".hdr":
        name = Path(name).with_suffix(".img")
    with open_cube(name) as cube:
        return cube.read()


def interrupt(upscaler, output, after=1, **options):
    cancel, tiles = threading.Event(), count()
    with pytest.raises(CancelledError):
        upscaler.upscale_file(
            "in.tif",
            output,
            cancel=cancel,
            progress=lambda *_: next(tiles) == after and cancel.set(),
            **options,
        )


def refused(*arguments):
    """The command's one line, once it is seen to have changed nothing."""
    before = contents()
    line = fail(infer, *arguments)
    assert contents() == before
    return line


@pytest.mark.parametrize("is_ours", [True, False])
def test_a_header_with_no_data_does_not_claim_a_namesake(is_ours):
    succeed(infer, "in.tif", "-o", "site.hdr") if is_ours else save("site.hdr")
    Path("site.img").unlink()
    plant({"site.xlsx": (sheet := b"accounts" * 1000)})
    succeed(infer, "in.tif", "-o", "site.hdr", "--overwrite")
    assert Path("site.xlsx").read_bytes() == sheet
    assert read_raster("site.img").shape == (4, 64, 160)


@pytest.mark.parametrize(
    ("files", "output"),
    [
        ({"in.hdr": HEADER, "in.tfw": WORLD_FILE}, "in.hdr"),
        ({"in.tfw": WORLD_FILE}, "in.tiff"),
        ({"in.RPB": "SpecId"}, "in.tiff"),
        ({}, "in.tif.hdr"),
        ({"o.hdr": HEADER, "o.cube": CUBE.tobytes()}, "o.hdr"),
        ({"o.hdr": HEADER, "o": CUBE.tobytes()}, "o.img"),
        ({"o.hdr": HEADER, "o.bil": CUBE.tobytes()}, "o.hdr"),
        ({"o.tif": "old", "o.jp2": "image", "o.wld": WORLD_FILE}, "o.tif"),
        ({"o.tfw": WORLD_FILE}, "o.tif"),
        ({"o.tif.partial": "a download"}, "o.tif"),
        ({"o.tif.resume": "my career"}, "o.tif"),
        ({"o.zarr/notes.txt": "mine"}, "o.zarr/"),
        ({"o.zarr/.zgroup": "{}", "o.zarr/data/notes.txt": "mine"}, "o.zarr"),
    ],
)
def test_overwrite_does_not_reach_anothers_files(files, output):
    plant(files)
    assert "--overwrite" not in refused("in.tif", "-o", output, "--overwrite")


@pytest.mark.parametrize(
    "stale", ["o.tfw", "o.TFW", "o.wld", "o.RPB", "o_RPC.TXT", "o.hdr", "o.tif.msk", "o.tif.geoloc"]
)
def test_an_earlier_outputs_sidecars_go_with_it(stale):
    text = "ENVI\nfile type = TIFF\n" if stale == "o.hdr" else WORLD_FILE
    save("plain.tif"), save("o.tif"), plant({stale: text})
    succeed(infer, "plain.tif", "-o", "o.tif", "--overwrite")
    assert sorted(contents()) == ["in.tif", "o.tif", "plain.tif"]
    with rasterio.open("o.tif") as result:
        assert result.transform.is_identity


def test_both_names_of_an_envi_output_share_one_journal(tiled, expected):
    interrupt(tiled, "o.hdr", after=2)
    with pytest.raises(OutputError, match="was interrupted"):
        tiled.upscale_file("in.tif", "o.img")
    interrupt(tiled, "o.img", overwrite=True)
    tiled.upscale_file("in.tif", "o.hdr", resume=True)
    np.testing.assert_array_equal(read_raster("o.img"), expected)
    assert sorted(contents()) == ["in.tif", "o.hdr", "o.img"]


@pytest.mark.parametrize("other", ["o.bil", "o.hdr", "link.img"])
def test_outputs_with_a_file_in_common_cannot_run_at_once(tiled, other):
    Path("link.img").symlink_to("o.img")

    def start_another(*_):
        with pytest.raises(OutputError, match="another run"):
            tiled.upscale_file("in.tif", other, overwrite=True)

    tiled.upscale_file("in.tif", "o.img", progress=start_another)


def test_a_batch_gives_each_input_its_own_files():
    save("x/s.hdr"), save("y/s.img", CUBE[:, :8]), save("z/s.bil", CUBE[:, :9])
    succeed(infer, "x/s.hdr", "y/s.img", "z/s.bil", "-o", "out/", "--overwrite")
    heights = [read_raster(f"out/{name}").shape[1] for name in ("x/s.img", "y/s.img", "z/s.bil")]
    assert heights == [64, 32, 36]


@pytest.mark.parametrize(
    ("output", "newcomer"),
    [("o.tif", "o.tif"), ("o.img", "o.hdr"), ("o.npy", "o.npy.json"), ("o.zarr", "o.zarr/.zgroup")],
)
def test_a_file_that_appears_during_a_run_stays(tiled, expected, output, newcomer):
    with pytest.raises(OutputError, match=r"appeared during the run.*--resume"):
        tiled.upscale_file("in.tif", output, progress=lambda *_: plant({newcomer: "mine"}))
    assert Path(newcomer).read_text() == "mine"
    Path(Path(newcomer).parts[0]).rename("moved")
    calls = []
    tiled.upscale_file("in.tif", output, resume=True, progress=lambda *call: calls.append(call))
    assert set(calls) == {(640, 640)}
    np.testing.assert_array_equal(pixels(output), expected)


@pytest.mark.parametrize("extension", ["tif", "hdr", "h5", "mat", "npy", "nc", "zarr"])
def test_a_resumed_batch_keeps_only_what_it_would_have_made(extension):
    batch = "in.tif", "-o", "out/", "--format", extension, "--resume"
    succeed(infer, *batch, "--scale", 2)
    assert "is there already" in succeed(infer, *batch, "--scale", 2, "--tile", 16)
    assert "made with another scale" in refused(*batch, "--scale", 4)
    assert "another choice of options" in refused(*batch, "--scale", 2, "--dtype", "float32")
    write_geotiff(Path("in.tif"), CUBE + 1)
    assert "another input" in refused(*batch, "--scale", 2)
    save(f"out/in.{extension}")
    assert "does not say what made it" in refused(*batch, "--scale", 2)


@pytest.mark.parametrize("output", ["s3://b/o.tif", "gs://b/", "/vsis3/b/o.tif", "/vsimem/o.tif"])
def test_a_remote_output_is_refused(builtin, output):
    assert "local disk" in refused("in.tif", "-o", output)
    with pytest.raises(OutputError, match="local disk"):
        builtin.upscale_file("in.tif", output)
    assert names_in(Path()) == ["in.tif"]


@pytest.mark.parametrize("by_link", [True, False])
@pytest.mark.parametrize("extension", ["tif", "img", "npy", "zarr"])
def test_overwriting_keeps_a_link_and_a_mode(tiled, expected, extension, by_link):
    real, link = Path(save(f"store/real.{extension}")), Path(f"latest.{extension}")
    real.chmod(mode := 0o700 if real.is_dir() else 0o600)
    link.symlink_to(real)

    def check_partial(*_):
        assert Path(f"{real}.partial").stat().st_mode & 0o77 == 0

    tiled.upscale_file("in.tif", link if by_link else real, overwrite=True, progress=check_partial)
    assert (link.is_symlink(), real.stat().st_mode & 0o777) == (True, mode)
    for name in {real, link if by_link else real}:
        np.testing.assert_array_equal(pixels(name), expected)


@pytest.mark.parametrize("resume", [False, True])
def test_a_run_whose_partial_file_was_deleted_starts_afresh(tiled, expected, resume):
    interrupt(tiled, "o.tif")
    Path("o.tif.partial").unlink()
    tiled.upscale_file("in.tif", "o.tif", resume=resume)
    np.testing.assert_array_equal(read_raster("o.tif"), expected)
    assert sorted(contents()) == ["in.tif", "o.tif"]


def test_a_preview_replaces_nothing_unasked(monkeypatch):
    write = file_run.FileRun.write

    def write_and_plant(*arguments, **options):
        plant({"p.png": "mine"})
        return write(*arguments, **options)

    assert "local disk" in refused("in.tif", "-o", "o.tif", "--preview", "s3://b/p.png")
    monkeypatch.setattr(file_run.FileRun, "write", write_and_plant)
    assert "appeared" in fail(infer, "in.tif", "-o", "o.tif", "--preview", "p.png")
    assert Path("p.png").read_text() == "mine"


OUTPUTS = {
    "o.tif": ["o.tif"],
    "o.hdr": ["o.hdr", "o.img"],
    "o.bip": ["o.bip", "o.hdr"],
    "o.npy": ["o.npy", "o.npy.json"],
    **{name: [name] for name in ("o.h5", "o.mat", "o.nc", "o.zarr")},
}
HARMLESS = (
    *("o", "o.xlsx", "o.png", "o.prj", "o.tab", "o.aux", "o.json", "o.xml", "o.partial", "o.lock"),
    *("o.resume", "o.tif.bak", "o.img.txt", ".o.tif.lock", "o2.tif", "o.v2.hdr", "o.hdr.partial"),
    *("o.npy.json.partial", "o.zarr.zip", "o.d/o.tif", "O.txt"),
)
# A run may have to refuse on account of these, but must never harm them.
RIVALS = (
    {"o.tiff": "image", "o.tfw": WORLD_FILE},
    {"o.jp2": "image", "o.RPB": "SpecId"},
    {"o.dat": CUBE.tobytes(), "o.hdr": HEADER},
    {"o.cube": CUBE.tobytes(), "o.hdr": HEADER},
    {f"{name}.partial": "mine" for name in (*OUTPUTS, "o.img")},
)


def plant_bystanders(chance, folder, rivals):
    files = {name: "my notes\n" * chance.randrange(999) for name in chance.sample(HARMLESS, 12)}
    files |= chance.choice(RIVALS) if rivals else {}
    plant({f"{folder}/{name}": content for name, content in files.items()})
    return contents(folder)


def killed_at(step, work):
    """Do `work` in a process that dies before its `step`th change to a file's name or size."""
    if not (child := os.fork()):
        signal.alarm(30)
        steps = count()
        changes = "os.rename", "os.remove", "os.link", "os.mkdir", "os.rmdir", "os.chmod"
        sys.addaudithook(
            lambda event, _: (
                event in changes and next(steps) == step and os.kill(os.getpid(), signal.SIGKILL)
            )
        )
        try:
            work()
        finally:
            os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) in (0, -signal.SIGKILL)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork and signals")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("seed", range(SEEDS))
def test_bystanders_outlive_overwrites_kills_and_resumes(tiled, expected, seed):
    chance, name = random.Random(seed), list(OUTPUTS)[seed % len(OUTPUTS)]
    if name == "o.zarr":
        pytest.importorskip("zarr")
    bystanders = plant_bystanders(chance, "out", rivals=seed % 3 == 2)
    output, storage = f"out/{name}", {"cog": name == "o.tif" and seed % 16 > 0}

    def run(**options):
        tiled.upscale_file("in.tif", output, overwrite=True, **storage, **options)

    try:
        run(window=(0, 0, 4, 4))
    except OutputError:
        assert seed % 3 == 2
        assert contents("out") == bystanders
        return
    for _ in range(2):
        killed_at(chance.randrange(50), lambda: run(resume=chance.random() < 0.7))
        assert bystanders.items() <= contents("out").items()
        if Path(output).exists() and all(Path("out", part).exists() for part in OUTPUTS[name]):
            held = pixels(output)  # The old result or the new one, and never a mixture.
            np.testing.assert_array_equal(held, expected[:, : held.shape[1], : held.shape[2]])
    run(resume=True)
    np.testing.assert_array_equal(pixels(output), expected)
    assert bystanders.items() <= contents("out").items()
    assert set(names_in(Path("out"))) == {
        *(Path(name).parts[1] for name in bystanders),
        *OUTPUTS[name],
    }


@pytest.mark.parametrize("seed", range(6))
def test_bystanders_outlive_a_batch(seed):
    chance = random.Random(seed)
    bystanders = plant_bystanders(chance, "out", rivals=True)
    names = chance.sample(["o.tif", "o.hdr", "o.bip", "o.npy", "o.h5"], 3)
    sources = [save(f"{i}/{name}", CUBE[:, : 4 + i, :4]) for i, name in enumerate(names)]
    for option in "--quiet", "--resume", "--overwrite":
        result = CliRunner().invoke(infer, [*sources, "-o", "out/", option], catch_exceptions=False)
        assert bystanders.items() <= contents("out").items()
    written = [line.split()[1:3] for line in result.stdout.splitlines()]
    assert len(written) + result.stderr.count(": out/") == 3
    for path, shape in written:
        assert shape == f"({'x'.join(map(str, pixels(path).shape))})"
