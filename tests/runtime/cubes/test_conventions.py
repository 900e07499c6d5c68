"""NetCDF, HDF5 and Zarr files, against the libraries that define their conventions."""

import shutil

import hdf5plugin
import netCDF4
import numpy as np
import pytest
import rasterio
import rasterio.warp
import xarray
from hypothesis import example, given
from hypothesis import strategies as st
from rasterio.crs import CRS

from cube_files import PLACE, hdf5, missing, mixture, netcdf
from hsr_runtime.cubes import find_cubes, open_cube
from hsr_runtime.errors import InputError

CUBE = mixture()
X, Y = 548595.0 + 30 * np.arange(28), 4207335.0 - 30 * np.arange(24)
WKT = CRS.from_epsg(32610).to_wkt()
KINDS = "NETCDF4", "NETCDF3_CLASSIC", "NETCDF3_64BIT_OFFSET"
COUNTS = st.sampled_from([-32767, -9999, -999, -1, 0, 5, 700, 16000])


@pytest.mark.filterwarnings("ignore:.*not used since it")
@given(
    st.sampled_from(KINDS),
    st.fixed_dictionaries(
        {},
        optional={
            "_FillValue": COUNTS,
            "missing_value": st.lists(COUNTS, min_size=1, max_size=2),
            "valid_range": st.just([1, 16000]),
            "valid_min": st.just(5),
            "valid_max": st.just(700),
            "scale_factor": st.just(0.5),
            "add_offset": st.just(3.0),
        },
    ),
    st.booleans(),
)
@example("NETCDF4", {}, False)
@example("NETCDF4", {}, True)
@example("NETCDF4", {"_FillValue": -1, "missing_value": [-9999]}, False)
@example("NETCDF4", {"_FillValue": -1, "valid_range": [1, 16000]}, False)
def test_values_and_fills_agree_with_netcdf4(tmp_path_factory, kind, attributes, unsigned):
    stored = np.resize(np.int16([-32767, -9999, -999, -1, 0, 5, 700, 16000, 20000]), (2, 3, 4))
    own = {k: v if isinstance(v, float) else np.int16(v) for k, v in attributes.items()}
    if unsigned:
        own = {"_FillValue": np.int16(-1), **own, "_Unsigned": "true"}
    path = netcdf(tmp_path_factory.mktemp("cf") / "a.nc", {"v": ("band y x", stored, own)}, kind)
    with netCDF4.Dataset(path) as file, open_cube(path) as cube:
        expected, found = file["v"][...], cube.metadata
        np.testing.assert_array_equal(missing(cube), np.ma.getmaskarray(expected))
        values = np.ma.getdata(cube.read()) * (found.scales or [1])[0] + (found.offsets or [0])[0]
        np.testing.assert_array_equal(values[~missing(cube)], expected.compressed())


def test_a_range_of_unpacked_values_and_rasterio_s_fills(tmp_path):
    own = {"scale_factor": 1e-4, "valid_range": [0.0, 0.3], "nodatavals": [float(CUBE.min())] * 8}
    with open_cube(netcdf(tmp_path / "a.nc", {"v": ("band y x", CUBE, own)})) as cube:
        np.testing.assert_array_equal(missing(cube), (CUBE > 3000) | (CUBE.min() == CUBE))


LAMBERT = {
    "grid_mapping_name": "lambert_conformal_conic",
    "standard_parallel": [25.0, 60.0],
    "longitude_of_central_meridian": -100.0,
    "latitude_of_projection_origin": 42.5,
    "false_easting": 0.0,
    "false_northing": 0.0,
    "semi_major_axis": 6378137.0,
    "inverse_flattening": 298.257223563,
}


@pytest.mark.parametrize("kind", KINDS[:2])
@pytest.mark.parametrize(("unit", "metres"), [("m", 1), ("km", 1000)])
@pytest.mark.parametrize("step", [1, -1])
def test_a_grid_lies_where_gdal_puts_it(tmp_path, kind, unit, metres, step):
    def axis(name, values):
        own = {"units": unit, "standard_name": f"projection_{name}_coordinate"}
        return name, values / metres, own

    variables = {
        "v": ("band y x", CUBE[:, ::step], {"grid_mapping": "map"}),
        "x": axis("x", X),
        "y": axis("y", Y[::step]),
        "map": ("", np.int32(0), LAMBERT),
    }
    path = netcdf(tmp_path / "a.nc", variables, kind)
    with open_cube(path) as cube, rasterio.open(path) as reference:
        np.testing.assert_array_equal(cube.read(), reference.read())
        a, _, c, _, e, f = cube.metadata.transform
        ours = rasterio.warp.transform(cube.metadata.crs, "EPSG:4326", [c, c + a], [f, f + e])
        xs, ys = zip(*(reference.transform @ (i, i) for i in (0, 1)), strict=True)
        np.testing.assert_allclose(
            ours, rasterio.warp.transform(reference.crs, "EPSG:4326", xs, ys)
        )


def test_coordinates_are_unpacked_and_win_over_a_stale_transform(tmp_path):
    stale = {"transform": [30.0, 0, 1000, 0, -30, 2000], "crs": "+init=epsg:32610"}
    variables = {
        "v": ("band y x", CUBE, stale),
        "x": ("x", np.arange(28, dtype="i2"), {"scale_factor": 30.0, "add_offset": X[0]}),
        "y": ("y", Y, {}),
    }
    with open_cube(netcdf(tmp_path / "a.nc", variables)) as cube:
        assert (cube.metadata.transform, cube.metadata.crs) == (PLACE, "EPSG:32610")


def test_a_transform_among_the_file_s_attributes(tmp_path):
    root = {"geotransform": [548580, 30, 0, 4207350, 0, -30], "spatial_ref": WKT}
    with open_cube(hdf5(tmp_path / "a.h5", {"v": CUBE}, {"/": root}), layout="chw") as cube:
        assert (cube.metadata.transform, cube.metadata.crs) == (PLACE, WKT)


def test_pixel_numbers_are_no_place_and_uneven_degrees_are(tmp_path):
    axes = {"x": ("x", np.arange(28), {}), "y": ("y", np.arange(24), {})}
    with open_cube(netcdf(tmp_path / "a.nc", {"v": ("band y x", CUBE, {}), **axes})) as cube:
        np.testing.assert_array_equal(cube.read(), CUBE)
        assert cube.metadata.transform is None
    latitudes = np.arange(24.0) ** 1.2
    axes = {"lon": ("lon", np.arange(5.0, 33), {}), "lat": ("lat", latitudes, {})}
    with open_cube(netcdf(tmp_path / "b.nc", {"v": ("band lat lon", CUBE, {}), **axes})) as cube:
        assert cube.metadata.geolocation.read(cube.extent)[:, 3, 7].tolist() == [latitudes[3], 12]


@pytest.mark.parametrize(
    "axes",
    [
        {"x": ("x", (X - X[0]) ** 1.5, {}), "y": ("y", Y, {})},
        {"lat": ("a b", np.ones((3, 4)), {}), "lon": ("a b", np.ones((3, 4)), {})},
    ],
)
def test_a_place_that_is_lost_is_said(tmp_path, axes, caplog):
    open_cube(netcdf(tmp_path / "a.nc", {"v": ("band y x", CUBE, {}), **axes})).close()
    assert "the result has no place" in caplog.text


@pytest.mark.parametrize("compression", ["zlib", "zstd", "bzip2", "blosc_lz4", "szip"])
def test_compressions(tmp_path, compression):
    hdf5plugin.register(force=True)
    filters = {
        "zstd": hdf5plugin.Zstd(),
        "bzip2": hdf5plugin.BZip2(),
        "blosc_lz4": hdf5plugin.Blosc(),
    }
    options = filters.get(compression, {"compression": compression.replace("zlib", "gzip")})
    path = hdf5(tmp_path / "a.h5", {"v": CUBE}, chunks=(3, 8, 16), **options)
    with open_cube(path, layout="chw") as cube:
        np.testing.assert_array_equal(cube.read(), CUBE)
        assert cube.block == (8, 16)


def test_an_unknown_filter_is_not_called_damage(tmp_path):
    path = hdf5(tmp_path / "a.h5", {"v": CUBE}, compression=40000, allow_unknown_filter=True)
    with pytest.raises(InputError, match="filter 40000, which is not installed"):
        open_cube(path, layout="chw").read()


@pytest.mark.parametrize("axis", range(4))
@pytest.mark.parametrize("options", [{}, {"compression": "gzip"}])
def test_a_spare_axis(tmp_path, axis, options):
    arrays = {"cube": np.expand_dims(CUBE, axis), "wavelength": np.arange(400, 800, 50)}
    np.save(tmp_path / "a.npy", arrays["cube"])
    for path, layout in (
        (hdf5(tmp_path / "a.h5", arrays, **options), None),
        (tmp_path / "a.npy", "chw"),
    ):
        with open_cube(path, layout=layout) as cube:
            np.testing.assert_array_equal(cube.read(), CUBE)
    with pytest.raises(InputError, match="has 4"):
        open_cube(hdf5(tmp_path / "b.h5", {"cube": np.stack([CUBE, CUBE], axis)}))


@pytest.mark.parametrize(
    ("bands", "others", "centres"),
    [
        (["blue", "green", "red", "nir", "swir1", "swir2"], ["qa_pixel"], None),
        (["B2", "B8", "B8A", "B11"], ["SCL"], None),
        (["Rrs_412", "Rrs_443", "Rrs_1020"], ["chlor_a", "l2_flags"], (412, 443, 1020)),
    ],
)
@pytest.mark.parametrize("time", ["", "time "])
def test_a_variable_for_each_band(tmp_path, bands, others, centres, time):
    planes = CUBE[:, None] if time else CUBE
    variables = {
        name: (f"{time}y x", planes[i], {"_FillValue": -1 - i % 2, "scale_factor": 1.0 + i})
        for i, name in enumerate([*bands, *others])
    }
    variables |= {"x": ("x", X, {}), "y": ("y", Y, {})}
    path = netcdf(tmp_path / "a.nc", variables, attributes={"crs": 32610})
    with open_cube(path) as cube:
        np.testing.assert_array_equal(cube.read(), CUBE[: len(bands)])
        found = cube.metadata
    assert (found.band_names, found.wavelengths) == (tuple(bands), centres)
    assert (found.transform, found.crs, found.scales[2]) == (PLACE, "EPSG:32610", 3)
    with open_cube(path, variable=f"{bands[2]},{bands[0]}") as cube:
        np.testing.assert_array_equal(cube.read(), CUBE[[2, 0]])


def test_two_series_of_bands_need_a_choice(tmp_path):
    names = "rhos_443", "rhos_560", "rhot_443", "rhot_560"
    path = netcdf(tmp_path / "a.nc", {n: ("y x", CUBE[i], {}) for i, n in enumerate(names)})
    with pytest.raises(InputError, match=r"--variable 'rhos_\*' or 'rhot_\*'"):
        open_cube(path)
    with open_cube(path, variable="rhot_*") as cube:
        np.testing.assert_array_equal(cube.read(), CUBE[2:4])


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
@pytest.mark.parametrize("version", [2, 3])
def test_zarr_as_xarray_writes_it(tmp_path, version):
    coordinates = {"wavelength": np.arange(400, 800, 50), "y": Y, "x": X}
    data = xarray.DataArray(CUBE.astype("f4"), coordinates, attrs={"grid_mapping": "spatial_ref"})
    scene = xarray.Dataset({"v": data, "spatial_ref": ((), 0, {"crs_wkt": WKT})})
    store, encoding = tmp_path / "a.zarr", {"v": {"chunks": (4, 16, 16), "_FillValue": -9999.0}}
    scene.to_zarr(store, zarr_format=version, encoding=encoding)
    assert find_cubes([tmp_path]) == [store]
    for path in store, shutil.make_archive(tmp_path / "b", "zip", store):
        with open_cube(path) as cube:
            np.testing.assert_array_equal(cube.read(), CUBE)
            found = cube.metadata
        assert (found.transform, found.crs, found.nodata) == (PLACE, WKT, -9999)
        assert (found.nanometres[0], cube.block) == (400, (16, 16))


def test_a_variant_that_no_library_reads_is_named(tmp_path):
    path = netcdf(tmp_path / "a.nc", {"v": ("band y x", CUBE, {})}, "NETCDF3_64BIT_DATA")
    with pytest.raises(InputError, match="64-bit data variant: convert it with nccopy"):
        open_cube(path)


def test_flags_are_refused(tmp_path):
    flags = {"flag_values": [0, 3], "flag_meanings": "water land"}
    with pytest.raises(InputError, match="nearest"):
        open_cube(netcdf(tmp_path / "a.nc", {"v": ("band y x", CUBE, flags)}))


def test_a_data_array_s_second_fill(builtin):
    values = CUBE.copy()
    values[:, :4], values[:, -4:] = -9999, -999
    fills = {"_FillValue": -9999, "missing_value": -999}
    result = builtin.upscale(xarray.DataArray(values, dims=("band", "y", "x"), attrs=fills))
    np.testing.assert_array_equal(result == -9999, (values < 0).repeat(4, 1).repeat(4, 2))


def test_a_data_array_saved_with_named_bands_and_a_time(tmp_path):
    coordinates = {"time": [0], "band": ["450 nm", "550 nm"], "y": Y, "x": X}
    xarray.DataArray(CUBE[None, :2], coordinates).to_netcdf(tmp_path / "a.nc", engine="netcdf4")
    with open_cube(tmp_path / "a.nc") as cube:
        np.testing.assert_array_equal(cube.read(), CUBE[:2])
        assert (cube.metadata.nanometres, cube.metadata.transform) == ((450, 550), PLACE)
