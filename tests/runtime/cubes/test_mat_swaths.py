"""A MAT cube keeps the latitudes and longitudes that lie beside it."""

import numpy as np
import pytest
import scipy.io

from cube_files import hdf5, mixture
from hsr_runtime.cubes import open_cube

CUBE = mixture(4, 12, 16)
ROWS, COLUMNS = np.mgrid[:12, :16]
PLACE = {"lat": 50 - ROWS / 100, "Longitude": 8 + COLUMNS / 100}
SAVERS = {
    "v5": scipy.io.savemat,
    "v7.3": lambda path, arrays: hdf5(path, {key: each.T for key, each in arrays.items()}),
}
SIZE = {"nRow": np.array([[12]]), "nCol": np.array([[16]])}
FILES = {
    "hwc": {"data": CUBE.transpose(1, 2, 0), **PLACE},
    "whc": {"data": CUBE.T, **{key: each.T for key, each in PLACE.items()}},
    None: {"Y": CUBE.transpose(0, 2, 1).reshape(4, -1), **SIZE, **PLACE},
}


@pytest.mark.parametrize("layout", FILES)
@pytest.mark.parametrize("version", SAVERS)
def test_the_result_is_a_swath(builtin, tmp_path, version, layout):
    SAVERS[version](tmp_path / "a.mat", FILES[layout])
    builtin.upscale_file(tmp_path / "a.mat", tmp_path / "o.nc", layout=layout)
    with open_cube(tmp_path / "o.nc") as result:
        degrees = result.metadata.geolocation.read(result.extent)
    rows, columns = (np.mgrid[:48, :64] + 0.5) / 4 - 0.5
    np.testing.assert_allclose(degrees, [50 - rows / 100, 8 + columns / 100])


@pytest.mark.parametrize("version", SAVERS)
def test_latitudes_of_another_grid_are_reported(tmp_path, caplog, version):
    coarse = {key: each[::2, ::2] for key, each in PLACE.items()}
    SAVERS[version](tmp_path / "a.mat", FILES["hwc"] | coarse)
    with open_cube(tmp_path / "a.mat") as cube:
        assert cube.metadata.geolocation is None
    assert "not given for each pixel" in caplog.text
