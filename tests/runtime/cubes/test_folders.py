"""Which files of a folder are bands, cubes or neither."""

import os
import resource
import shutil
import time
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from rasterio.transform import Affine

from cube_files import UTM, envi, mixture, raster
from hsr_runtime.cubes import find_cubes, open_cube
from hsr_runtime.errors import InputError

CUBE = mixture(dtype="uint16")


@pytest.mark.parametrize(
    "names",
    [
        ["B7.png", "B8.png", "B8A.png", "B9.png", "B11.png"],
        ["x_B8_a.png", "x_B8A_a.png", "x_B11_a.png"],
        ["rgb_camera_1.png", "rgb_camera_2.png"],
        ["blue.png", "green.png", "red.png", "rededge1.png", "nir.png", "swir16.png"],
    ],
)
def test_no_band_is_skipped(tmp_path, names):
    for name, band in zip(names, CUBE, strict=False):
        Image.fromarray(band).save(tmp_path / name)
    with open_cube(tmp_path) as cube:
        np.testing.assert_array_equal(cube.read(), CUBE[: len(names)])


def test_what_is_left_out_is_said(tmp_path, caplog):
    caplog.set_level("INFO", "hsr_runtime")
    for name in "bands/1.png", "bands/2.png", "bands/pan.png":
        (tmp_path / "bands").mkdir(exist_ok=True)
        Image.fromarray(CUBE[0]).save(tmp_path / name)
    cubes = [raster(tmp_path / name, CUBE) for name in ("browse_area.tif", "field_rgb_nir.tif")]
    raster(tmp_path / "quicklook.tif", CUBE[:3].astype("u1"))
    assert find_cubes([tmp_path]) == [tmp_path / "bands", *cubes]
    assert "leaving out quicklook.tif" in caplog.text
    assert "leaving out pan.png" in caplog.text


def test_images_of_different_places_are_not_bands(tmp_path):
    def save(number, east):
        place = {**UTM, "transform": UTM["transform"] @ Affine.translation(east, 0)}
        return raster(tmp_path / f"part_{number}.tif", CUBE[:1], **place)

    paths = [save(number, 28 * number) for number in (1, 2, 3)]
    assert find_cubes([tmp_path]) == paths
    with pytest.raises(InputError, match="holds 3 cubes"):
        open_cube(tmp_path)
    save(2, 28)
    with pytest.raises(InputError, match=r"part_3\.tif lies elsewhere"):
        open_cube(tmp_path)


def test_an_archive_of_several_cubes(tmp_path):
    for name in "a.tif", "deep/b.tif":
        raster(tmp_path / "in" / name, CUBE)
    archive = Path(shutil.make_archive(tmp_path / "both", "gztar", tmp_path / "in"))
    found = find_cubes([archive])
    assert [path.stem for path in found] == ["a", "b"]
    with open_cube(found[1]) as cube:
        np.testing.assert_array_equal(cube.read(), CUBE)
        assert cube.files == (archive,)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["both.tar.gz", "in"]


def test_more_band_files_than_may_be_open(tmp_path):
    first = raster(tmp_path / "b0.tif", CUBE[:1], compress="deflate")
    for number in range(1, 120):
        shutil.copy(first, tmp_path / f"b{number}.tif")
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(
        resource.RLIMIT_NOFILE, (len(list(Path("/dev/fd").iterdir())) + 60, limits[1])
    )
    try:
        with open_cube(tmp_path) as cube:
            np.testing.assert_array_equal(cube.read(), CUBE[:1].repeat(120, 0))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_a_folder_is_not_listed_again_for_each_scene(tmp_path, monkeypatch):
    for number in range(30):
        envi(tmp_path / f"s{number}", CUBE[:2]).rename(tmp_path / f"s{number}.cube")
    os.utime(tmp_path, (time.time() - 9,) * 2)
    listings = []
    for name, listed in ("listdir", os.listdir), ("scandir", os.scandir):
        monkeypatch.setattr(os, name, lambda at, f=listed: listings.append(str(at)) or f(at))
    for path in (found := find_cubes([tmp_path])):
        open_cube(path).close()
    assert (len(found), listings.count(str(tmp_path))) == (30, 2)
    envi(tmp_path / "new", CUBE[:2]).rename(tmp_path / "new.cube")
    open_cube(tmp_path / "new.hdr").close()


@pytest.mark.parametrize("kind", ["zip", "tar", "gztar", "jp2"])
def test_half_a_download_is_never_fewer_bands(tmp_path, kind, capfd):
    if kind == "jp2":
        options = {"blockxsize": 64, "blockysize": 64, "quality": 100}
        path = raster(tmp_path / "a.jp2", np.tile(CUBE, (1, 5, 5)), "JP2OpenJPEG", **options)
    else:
        for number, band in enumerate(CUBE):
            raster(tmp_path / f"in/b{number}.tif", band[None])
        path = Path(shutil.make_archive(tmp_path / "a", kind, tmp_path / "in"))
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(InputError, match="truncated"):
        open_cube(path)
    assert capfd.readouterr().err == ""


def test_a_folder_of_pictures_that_are_too_large_says_so(tmp_path, monkeypatch):
    for band in 1, 2:
        Image.new("L", (30, 30)).save(tmp_path / f"b{band}.png")
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    with pytest.raises(InputError, match="too large to decode"):
        open_cube(tmp_path)
