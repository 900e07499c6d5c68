"""Each block is decoded once, whatever the order of the reads and however small the memory."""

import multiprocessing
import resource
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import h5py
import numpy as np
import pytest
import rasterio
from hypothesis import given
from hypothesis import strategies as st

from cube_files import UTM, hdf5, mixture, raster
from hsr_runtime.cubes import Metadata, decoded, from_chw, open_cube
from hsr_runtime.cubes.raw import RawArray, RawCube
from hsr_runtime.cubes.selection import BandView
from hsr_runtime.cubes.views import Stack
from hsr_runtime.windows import Window, plan_tiles

VALUES = np.random.default_rng(0).integers(0, 999, (5, 300, 600), "i2")


class Counting(decoded.DecodedCube):
    def __init__(self, **layout):
        super().__init__("a", VALUES.shape, "i2", Metadata(), (), **layout)
        self.counts = np.zeros(VALUES.shape, int)

    def _decode(self, bands, window):
        assert (window.row % self.block[0], window.col % self.block[1]) == (0, 0)
        window.crop(self.counts[bands])[...] += 1
        return np.ma.masked_less(window.crop(VALUES[bands]), 9)


@given(
    st.tuples(st.sampled_from([1, 7, 64, 300]), st.sampled_from([1, 16, 290, 600])),
    st.sampled_from([1, 2, None]),
    st.sampled_from([0, 500_000, 1 << 30]),
    st.booleans(),
    st.randoms(),
)
def test_any_order_of_reads(block, depth, memory, masked, random):
    with pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor(3) as threads:
        patch.setattr(decoded, "MEMORY_BYTES", memory)
        patch.setattr(decoded, "BATCH_BYTES", 300_000)
        cube = Counting(block=block, depth=depth, masked=masked)
        windows = [tile.grown(9, cube.extent) for tile in plan_tiles(cube.extent, 130)]
        random.shuffle(windows)
        for window, part in zip(windows, threads.map(cube.read, windows), strict=True):
            assert (np.ma.getdata(part) == window.crop(VALUES)).all()
            assert (np.ma.getmaskarray(part) == (masked & (window.crop(VALUES) < 9))).all()
    assert (cube.counts == 1).all()


@given(st.sampled_from([1, 2, None]), st.lists(st.integers(0, 4), min_size=1), st.booleans())
def test_only_the_blocks_of_the_chosen_bands_are_decoded(depth, bands, masked):
    cube = Counting(block=(64, 290), depth=depth, masked=masked)
    for window in plan_tiles(cube.extent, 200):
        part, expected = BandView(cube, bands).read(window), window.crop(VALUES)[bands]
        assert (np.ma.getdata(part) == expected).all()
        assert (np.ma.getmaskarray(part) == (masked & (expected < 9))).all()
    groups = np.arange(5) // (depth or 5)
    assert (np.isin(groups, groups[bands]) == cube.counts.T).all()


def test_strips_too_long_to_be_joined_are_not_kept_in_tiny_pieces(monkeypatch):
    monkeypatch.setattr(decoded, "_GROWN_CELL_BYTES", 0)
    cube = Counting(block=(1, 600))
    assert (np.ma.getdata(cube.read(Window(3, 250, 9, 300))) == VALUES[:, 3:12, 250:550]).all()
    assert len(cube.store.pieces) == 9


def test_a_stack_reads_only_the_parts_with_the_chosen_bands():
    parts = [Counting(block=(64, 290), depth=1) for _ in range(3)]
    stack = Stack("stack", parts, range(14, 0, -1))
    np.testing.assert_array_equal(stack.read(None, [13, 0, 2, 0]), VALUES[[1, 4, 2, 4]])
    assert [part.counts.max(axis=(1, 2)).nonzero()[0].tolist() for part in parts] == [
        [1],
        [],
        [2, 4],
    ]


def test_a_full_disk_costs_only_time(monkeypatch):
    monkeypatch.setattr(decoded, "MEMORY_BYTES", 0)
    monkeypatch.setattr(decoded.shutil, "disk_usage", lambda _: SimpleNamespace(free=600_000))
    cube = Counting(block=(128, 128))
    for window in plan_tiles(cube.extent, 100):
        np.testing.assert_array_equal(cube.read(window), window.crop(VALUES))
        assert cube.store._spill.size < VALUES.nbytes * 0.6


FILES = {
    "one strip": (lambda p: raster(p, VALUES, compress="deflate", blockysize=300), (300, 600)),
    "one strip a band": (
        lambda p: raster(p, VALUES, compress="deflate", blockysize=300, interleave="band"),
        (300, 600),
    ),
    "strips": (lambda p: raster(p, VALUES, compress="lzw", blockysize=2), (2, 600)),
    "tiles": (lambda p: raster(p, VALUES, "COG", compress="zstd", blocksize=256), (256, 256)),
    "planes": (
        lambda p: hdf5(p, {"v": VALUES}, chunks=(1, 300, 600), compression="gzip"),
        (300, 600),
    ),
}


@pytest.mark.parametrize("kind", FILES)
def test_files_in_column_order(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(decoded, "MEMORY_BYTES", 0)
    monkeypatch.setattr(decoded, "_GROWN_CELL_BYTES", 500_000)  # The tiles then go in pairs.
    build, block = FILES[kind]
    with open_cube(build(tmp_path / "a"), layout="chw") as cube:
        sizes, decode = [], cube._decode
        cube._decode = lambda *area: sizes.append((part := decode(*area)).size) or part
        for tile in sorted(plan_tiles(cube.extent, 64), key=lambda tile: tile.col):
            window = tile.grown(8, cube.extent)
            np.testing.assert_array_equal(cube.read(window), window.crop(VALUES))
    assert (cube.block, sum(sizes)) == (block, VALUES.size)


@pytest.mark.parametrize(
    "options",
    [
        {"tiled": True},
        {"blockysize": 7, "endianness": "big"},
        {"blockysize": 7, "interleave": "band"},
        {"blockysize": 1, "interleave": "band", "bigtiff": "yes"},
    ],
)
def test_uncompressed_tiff_has_no_blocks(tmp_path, options):
    values = np.concatenate([VALUES, VALUES // 2])
    with open_cube(raster(tmp_path / "a.tif", values, **options)) as cube:
        assert cube.block == (1, 1)
        np.testing.assert_array_equal(cube.read(Window(250, 3, 50, 400)), values[:, 250:, 3:403])


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_cube_can_be_read_on_both_sides_of_a_fork(tmp_path, monkeypatch):
    monkeypatch.setattr(decoded, "MEMORY_BYTES", 0)
    with open_cube(raster(tmp_path / "a.tif", VALUES, compress="lzw")) as cube:
        top, middle, bottom = (Window(row, 0, 40, 600) for row in (0, 130, 260))
        cube.read(top), cube.read(middle)
        context = multiprocessing.get_context("fork")
        written = context.Event()

        def child():
            written.wait()
            np.testing.assert_array_equal(cube.read(), VALUES)

        process = context.Process(target=child, daemon=True)
        process.start()
        cube.read(bottom)
        written.set()
        process.join(30)
        assert process.exitcode == 0
        np.testing.assert_array_equal(cube.read(), VALUES)


def test_strips_out_of_order(tmp_path):
    options = {"blockysize": 150, "interleave": "band", "sparse_ok": True}
    path = raster(tmp_path / "a.tif", 0 * VALUES, **options, **UTM)
    for band in 3, 1, 2, 5, 4:
        with rasterio.open(path, "r+") as file:
            file.write(VALUES[band - 1], band)
    with open_cube(path) as cube:
        np.testing.assert_array_equal(cube.read(), VALUES)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap")
def test_a_huge_header_costs_no_memory(tmp_path):
    for name, shape in ("within.h5", (16384, 200_000, 200_000)), ("past.h5", (9, 9, 1 << 40)):
        with h5py.File(tmp_path / name, "w") as file:
            file.create_dataset("v", shape, "f4", chunks=(8, 8, 8))
    code = """
from hsr_runtime.cubes import open_cube
print(open_cube("within.h5", layout="chw").shape)
open_cube("past.h5", layout="chw")"""
    result = subprocess.run(
        [sys.executable, "-c", code],
        cwd=tmp_path,
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (1 << 30, 1 << 30)),
    )
    assert result.stdout == "(16384, 200000, 200000)\n"
    assert "pixels a side" in result.stderr.splitlines()[-1]


@pytest.mark.parametrize("layout", ["chw", "hcw", "cwh"])
def test_long_lines_are_not_mapped_again_for_each_tile(tmp_path, monkeypatch, layout):
    pixels = mixture(3, *((6400, 20) if layout == "cwh" else (20, 6400)))
    from_chw(pixels, layout).tofile(path := tmp_path / "a.raw")
    reads, read = [], RawArray.read
    monkeypatch.setattr(RawArray, "read", lambda *given: reads.append(1) or read(*given))
    with RawCube(RawArray(pixels.shape, pixels.dtype, layout), Metadata(), [path]) as cube:
        windows = [tile.grown(8, cube.extent) for tile in plan_tiles(cube.extent, 100)]
        for window in windows:
            np.testing.assert_array_equal(values := cube.read(window), window.crop(pixels))
            values[...] = 0
        assert len(reads) <= len(windows) / 6
        for window in windows[::-3]:
            np.testing.assert_array_equal(cube.read(window), window.crop(pixels))
