"""COG, creation options, NetCDF and Zarr, as other tools read them."""

import os
import subprocess
import sys
from dataclasses import replace

import netCDF4
import numpy as np
import pytest
import rasterio
import rioxarray  # noqa: F401 (gives xarray its .rio)
import tifffile
import xarray
from affine import Affine

from cube_files import mixture
from hsr_runtime.cubes import ControlPoint, Metadata, check_output, create_cube, open_cube
from hsr_runtime.errors import OutputError
from hsr_runtime.windows import Window, plan_tiles
from scene_files import NORTH_UP, names_in

pytestmark = pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")
PLACED = Metadata(
    wavelengths=(450.5, 550.0, 650.0),
    wavelength_units="nm",
    fwhm=(5.0, 6.0, 7.0),
    good_bands=(True, False, True),
    band_names=("blå", "<green>", "red"),
    scales=(1 / 3,) * 3,
    offsets=(-0.5,) * 3,
    value_units=("W/m2/sr",) * 3,
    nodata=-9999.0,
    crs=rasterio.CRS.from_epsg(32633).to_wkt(),
    transform=NORTH_UP[:6],
    tags={"site": "Test & <co>", "hsr_scale": "4"},
)
VALUES = np.random.default_rng(0).integers(0, 4000, (3, 70, 131), np.int16)
VALUES[:, :9, :9] = -9999
CHUNKED = {"compress": "deflate", "blocksize": "2,32,50"}


def write(path, values=VALUES, metadata=PLACED, **options):
    writer = create_cube(path, values.shape, values.dtype, metadata, **options)
    for window in reversed(plan_tiles(Window(0, 0, *values.shape[1:]), 50)):
        writer.write(window.crop(values), window)
    writer.commit()
    return path


def labelled(path, **options):
    engine = "zarr" if path.suffix == ".zarr" else "netcdf4"
    with xarray.open_dataset(path, engine=engine, decode_coords="all", **options) as file:
        return file.load()


def test_a_cog_has_its_layout_and_overviews_that_skip_nodata(tmp_path):
    values = np.tile(VALUES[:, :68, :128], (1, 5, 2))
    cache = rasterio.env.get_gdal_config("GDAL_CACHEMAX")
    path = write(tmp_path / "a.tif", values, cog=True, creation_options={"blocksize": 128})
    assert names_in(tmp_path) == ["a.tif"]
    assert rasterio.env.get_gdal_config("GDAL_CACHEMAX") == cache
    with tifffile.TiffFile(path) as file:
        pages = list(file.pages)
        assert [page.shape for page in pages] == [(340, 256, 3), (170, 128, 3), (85, 64, 3)]
        starts = [page.dataoffsets[0] for page in pages]
        # All directories come first, and then the smallest overview.
        assert max(page.offset for page in pages) < starts[2] < starts[1] < starts[0]
        np.testing.assert_array_equal(pages[0].asarray().transpose(2, 0, 1), values)
        half = pages[1].asarray().transpose(2, 0, 1)
    means = np.ma.masked_equal(values, -9999).reshape(3, 170, 2, 128, 2).mean(axis=(2, 4))
    np.testing.assert_allclose(half, means.filled(-9999), atol=0.5)


@pytest.mark.parametrize(
    "options",
    [
        {"cog": True},
        {"cog": True, "creation_options": {"BLOCKSIZE": 128, "compress": "zstd"}},
        {"creation_options": {"compress": "lzw", "tiled": True}},
    ],
)
@pytest.mark.parametrize(
    "place",
    [
        {"transform": (NORTH_UP * Affine.rotation(20))[:6], "pixel_is_point": True},
        {"transform": None, "pixel_is_point": True, "gcps": (ControlPoint(1, 2, 3, 4),) * 3},
        {"crs": "+proj=eqearth +lon_0=10 +datum=WGS84"},
    ],
)
def test_a_packed_tiff_holds_what_a_plain_one_does(tmp_path, options, place):
    metadata = replace(PLACED, **place)
    with (
        open_cube(write(tmp_path / "plain.tif", VALUES, metadata)) as plain,
        open_cube(write(tmp_path / "a.tif", VALUES, metadata, **options)) as packed,
    ):
        np.testing.assert_array_equal(packed.read(), VALUES)
        assert packed.metadata == plain.metadata
    with rasterio.open(tmp_path / "a.tif") as file:
        wanted = options.get("creation_options", {}).get("compress", "deflate")
        assert (file.profile["compress"], file.profile["tiled"]) == (wanted, True)
        assert file.tags(1, ns="IMAGERY")["CENTRAL_WAVELENGTH_UM"] == "0.4505"


@pytest.mark.parametrize(
    ("method", "cog", "level"),
    [("zstd", False, "zstd_level"), ("deflate", False, "zlevel"), ("zstd", True, "level")],
)
def test_compression_is_at_level_1_unless_one_is_given(tmp_path, method, cog, level):
    cube, sizes = mixture(2, 200, 200) // 64, []
    for number, more in enumerate([{}, {level: 1}, {level: 9}]):
        path, options = tmp_path / f"{number}.tif", {"compress": method, **more}
        writer = create_cube(path, cube.shape, "i2", Metadata(), cog=cog, creation_options=options)
        writer.write(cube, Window(0, 0, 200, 200))
        writer.commit()
        sizes.append(path.stat().st_size)
    assert sizes[0] == sizes[1] > sizes[2]


def test_a_sidecar_that_an_option_asks_for_is_the_outputs_own(tmp_path):
    write(tmp_path / "a.tif", creation_options={"tfw": "yes"})
    assert names_in(tmp_path) == ["a.tfw", "a.tif"]
    write(tmp_path / "a.tif")
    assert names_in(tmp_path) == ["a.tif"]


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("a.tif", {"creation_options": {"compres": "lzw"}}, "COMPRES"),
        ("a.tif", {"creation_options": {"compress": "zip"}}, "zip"),
        ("a.tif", {"creation_options": {"compress": "jpeg"}}, "JPEG"),
        ("a.tif", {"cog": True, "creation_options": {"blocksize": "big"}}, "big"),
        ("a.tif", {"cog": True, "creation_options": {"blocksize": "0"}}, "BLOCKSIZE=0"),
        ("a.nc", {"creation_options": {"zlevel": 10}}, "ZLEVEL=1 to 9"),
        ("a.zarr", {"creation_options": {"tiled": True}}, "TILED=YES"),
        ("a.img", {"creation_options": {"compress": "lzw"}}, "ENVI takes no --co"),
        ("a.nc", {"cog": True}, "GeoTIFF"),
    ],
)
def test_a_bad_option_is_refused_before_any_work(tmp_path, capfd, name, options, cause):
    with pytest.raises(OutputError, match=cause):
        check_output(tmp_path / name, VALUES.shape, "i2", overwrite=False, inputs=(), **options)
    assert (names_in(tmp_path), capfd.readouterr().err) == ([], "")


@pytest.mark.parametrize("name", ["a.nc", "a.zarr"])
@pytest.mark.parametrize("options", [None, CHUNKED])
def test_xarray_sees_the_pixels_the_place_and_the_bands(tmp_path, name, options):
    scene = labelled(write(tmp_path / name, creation_options=options))
    data = scene["data"]
    np.testing.assert_allclose(data, np.where(VALUES == -9999, np.nan, VALUES / 3 - 0.5))
    assert (data.rio.crs.to_epsg(), data.rio.transform()) == (32633, NORTH_UP)
    assert (float(data.x[0]), float(data.y[0])) == NORTH_UP * (0.5, 0.5)
    assert scene.spatial_ref.grid_mapping_name == "transverse_mercator"
    assert (tuple(data.wavelength.values), data.wavelength.units) == (PLACED.wavelengths, "nm")
    assert (tuple(scene.fwhm.values), scene.hsr_scale, data.units) == (PLACED.fwhm, "4", "W/m2/sr")


@pytest.mark.parametrize("name", ["a.nc", "a.zarr"])
@pytest.mark.parametrize("options", [None, CHUNKED])
@pytest.mark.parametrize(
    "place",
    [
        PLACED,
        Metadata(crs="EPSG:4326", transform=(0.01, 0, 10, 0, -0.02, 50)),
        Metadata(crs="EPSG:2263", transform=(10, 0, 1e6, 0, -10, 2e5)),
        Metadata(),
    ],
    ids=["utm", "degrees", "feet", "nowhere"],
)
def test_gdal_sees_the_pixels_and_the_place(tmp_path, name, options, place):
    with rasterio.open(write(tmp_path / name, VALUES, place, creation_options=options)) as file:
        np.testing.assert_array_equal(file.read(), VALUES, strict=True)
        assert file.transform[:6] == pytest.approx(place.transform or Affine.identity()[:6])
        assert file.nodata == place.nodata
        assert not place.crs or file.crs == rasterio.CRS.from_user_input(place.crs)


def test_a_rotated_grid_is_placed_or_refused(tmp_path):
    rotated = replace(PLACED, transform=(NORTH_UP * Affine.rotation(37))[:6])
    with rasterio.open(write(tmp_path / "a.nc", VALUES, rotated)) as file:
        np.testing.assert_array_equal(file.read(), VALUES)
        assert file.transform[:6] == pytest.approx(rotated.transform)
    assert labelled(tmp_path / "a.nc").rio.transform()[:6] == pytest.approx(rotated.transform)
    with pytest.raises(OutputError, match=r"rotated.*--ortho"):
        write(tmp_path / "a.zarr", VALUES, rotated)


@pytest.mark.parametrize("name", ["a.nc", "a.zarr"])
@pytest.mark.parametrize("dtype", ["u1", "i1", "u2", "i4", "i8", "f4", "f8"])
def test_every_type_keeps_its_values_and_its_fill(tmp_path, name, dtype):
    values = (VALUES[:, :20, :20] % 100).astype(dtype)
    values[:, 0, 0] = nodata = np.nan if dtype[0] == "f" else 101
    path = write(tmp_path / name, values, Metadata(nodata=nodata))
    np.testing.assert_array_equal(labelled(path, mask_and_scale=False)["data"], values, strict=True)
    assert int(labelled(path)["data"].isnull().sum()) == 3


def test_the_netcdf_library_can_add_to_our_file(tmp_path):
    with netCDF4.Dataset(write(tmp_path / "a.nc"), "a") as file:
        file.createVariable("index", "f4", ("y", "x"))[:] = 7
    assert labelled(tmp_path / "a.nc")["index"].shape == (70, 131)


@pytest.mark.skipif(os.name != "posix", reason="needs resource limits")
def test_a_disk_that_fills_while_packing_loses_no_work(tmp_path):
    code = """
import resource, sys, numpy as np
from hsr_runtime import OutputError, Window
from hsr_runtime.cubes import Metadata, create_cube
values = np.random.default_rng(0).integers(0, 9999, (2, 600, 300), "i2")
zipped = {"creation_options": {"compress": "deflate"}}
for name, options in ("a.tif", {"cog": True}), ("b.tif", zipped), ("a.nc", zipped), ("a.zarr", {}):
    arguments = f"{sys.argv[1]}/{name}", values.shape, "i2", Metadata()
    writer = create_cube(*arguments, **options)
    writer.write(values, Window(0, 0, 600, 300))
    resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, resource.RLIM_INFINITY))
    try:
        writer.commit()
    except OutputError as error:
        print(error)
    resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
    create_cube(*arguments, resume=True, **options).commit()
"""
    result = subprocess.run([sys.executable, "-Bc", code, tmp_path], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert ["disk" in line for line in result.stdout.splitlines()] == [True] * 4
    assert names_in(tmp_path) == ["a.nc", "a.tif", "a.zarr", "b.tif"]
    values = np.random.default_rng(0).integers(0, 9999, (2, 600, 300), "i2")
    for path in tmp_path.iterdir():
        with rasterio.open(path) as file:
            np.testing.assert_array_equal(file.read(), values)


def test_threads_that_store_many_small_chunks_do_not_damage_a_netcdf_file(tmp_path):
    values = np.random.default_rng(0).integers(0, 9999, (8, 200, 200), np.int16)
    path = write(tmp_path / "a.nc", values, Metadata(), creation_options={"blocksize": "1,4,4"})
    with open_cube(path) as cube:
        np.testing.assert_array_equal(cube.read(), values)
