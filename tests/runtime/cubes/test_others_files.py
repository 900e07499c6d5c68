"""Files that an output must spare, though only their contents say whose they are."""

import gzip
import struct

import h5py
import numpy as np
import pytest
import tifffile

from cube_files import UTM, envi, hdf5, mixture, raster
from hsr_runtime import InputError, OutputError
from hsr_runtime.cubes import open_cube

CUBE = mixture(3, 12, 12)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def gzipped(folder):
    envi(folder / "o", CUBE, "file compression = 1\n").write_bytes(gzip.compress(CUBE.tobytes()))


def with_trailer(folder):
    envi(folder / "o", CUBE).rename(folder / "o.cube").write_bytes(CUBE.tobytes() + b"the end")


def esri_grid(folder):
    raster(folder / "o.flt", CUBE[:1].astype("f4"), "EHdr")


def radiance_picture(folder):
    (folder / "o.hdr").write_bytes(b"#?RADIANCE\nFORMAT=32-bit_rle_rgbe\n\n-Y 1 +X 1\nabcd")


@pytest.mark.parametrize("make", [gzipped, with_trailer, esri_grid, radiance_picture])
def test_a_geotiff_leaves_the_hdr_file_of_its_stem_to_its_owner(builtin, tmp_path, make):
    make(tmp_path)
    before = contents(tmp_path)
    for overwrite in False, True:
        source = raster(tmp_path / "in.tif", CUBE, **UTM)
        builtin.upscale_file(source, tmp_path / "o.tif", overwrite=overwrite)
    assert before.items() <= contents(tmp_path).items()


@pytest.mark.parametrize("make", [gzipped, with_trailer, esri_grid])
def test_envi_does_not_take_another_file_s_header(builtin, tmp_path, make):
    make(tmp_path)
    source, before = raster(tmp_path / "in.tif", CUBE, **UTM), contents(tmp_path)
    with pytest.raises(OutputError, match=r"o\.hdr describes"):
        builtin.upscale_file(source, tmp_path / "o.img", overwrite=True)
    assert contents(tmp_path) == before


def vrt(path, source):
    path.write_text(
        '<VRTDataset rasterXSize="12" rasterYSize="12"><VRTRasterBand dataType="Float32" band="1">'
        f'<SimpleSource><SourceFilename relativeToVRT="1">{source.name}</SourceFilename>'
        "</SimpleSource></VRTRasterBand></VRTDataset>"
    )
    return path


def nested_vrt(folder):
    held = raster(folder / "a.tif", CUBE, **UTM)
    return vrt(folder / "c.vrt", vrt(folder / "b.vrt", held)), held


def virtual_dataset(folder):
    layout = h5py.VirtualLayout(CUBE.shape, CUBE.dtype)
    layout[...] = h5py.VirtualSource("a.h5", "v", CUBE.shape)
    with h5py.File(folder / "b.h5", "w") as file:
        file.create_virtual_dataset("v", layout)
    return folder / "b.h5", hdf5(folder / "a.h5", {"v": CUBE})


def external_storage(folder):
    (held := folder / "a.raw").touch()
    return hdf5(folder / "b.h5", {"v": CUBE}, external=[(held, 0, CUBE.nbytes)]), held


def second_page(folder):
    pages = np.stack([CUBE[::-1], CUBE])
    tifffile.imwrite(folder / "a.tif", pages, photometric="rgb", planarconfig="separate")
    return f"GTIFF_DIR:2:{folder / 'a.tif'}", folder / "a.tif"


@pytest.mark.parametrize("make", [nested_vrt, virtual_dataset, external_storage, second_page])
def test_an_input_that_only_names_its_pixels_is_read_and_spared(builtin, tmp_path, make):
    source, held = make(tmp_path)
    builtin.upscale_file(source, tmp_path / "o.npy", layout="chw", conserve=True)
    assert np.load(tmp_path / "o.npy")[0].mean() == pytest.approx(CUBE[0].mean())
    before = contents(tmp_path)
    with pytest.raises(OutputError, match="would replace the input's"):
        builtin.upscale_file(source, held, layout="chw", overwrite=True)
    assert contents(tmp_path) == before


def test_a_mat_file_far_smaller_than_its_header_says_is_given_no_memory(tmp_path):
    flags, sizes = struct.pack("<4I", 6, 8, 10, 0), struct.pack("<6I", 5, 12, 9000, 9000, 20, 0)
    matrix = flags + sizes + struct.pack("<2H4s2I", 1, 4, b"data", 3, 9000 * 9000 * 20 * 2)
    title = b"MATLAB 5.0 MAT-file".ljust(124) + b"\0\1IM"
    (tmp_path / "a.mat").write_bytes(title + struct.pack("<2I", 14, len(matrix)) + matrix)
    with pytest.raises(InputError, match="is truncated: its header needs"):
        open_cube(tmp_path / "a.mat")
