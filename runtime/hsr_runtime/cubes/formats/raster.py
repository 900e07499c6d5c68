"""Any raster that GDAL opens."""

import os
import re
import struct
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from rasterio.enums import ColorInterp, MaskFlags

from hsr_runtime.arrays import Array
from hsr_runtime.cubes import names, vsi
from hsr_runtime.cubes.content import not_measurements
from hsr_runtime.cubes.cube import Cube, check_length, check_limits
from hsr_runtime.cubes.decoded import BATCH_BYTES, DecodedCube
from hsr_runtime.cubes.formats import offline
from hsr_runtime.cubes.formats.gdal import open_dataset, read_metadata
from hsr_runtime.cubes.metadata import Metadata
from hsr_runtime.cubes.variables import numbers_of
from hsr_runtime.cubes.views import described
from hsr_runtime.cubes.virtual import (
    VirtualPath,
    as_path,
    is_packed,
    is_remote,
    is_subdataset,
    size_of,
)
from hsr_runtime.errors import InputError
from hsr_runtime.windows import Window

_ALPHA_SAMPLE_SIDE = 64


def block_span(dataset: Any, band: int, row: int, col: int) -> tuple[int, int]:
    """A TIFF block's first byte and the byte after it, or zeros if the file leaves it out."""
    start, size = (
        int(dataset.get_tag_item(f"BLOCK_{item}_{col}_{row}", "TIFF", band) or 0)
        for item in ("OFFSET", "SIZE")
    )
    return start, start + size


def _area(window: Window) -> tuple[tuple[int, int], ...]:
    return tuple((part.start, part.stop) for part in window.slices)


class RasterCube(DecodedCube):
    """`drivers` are those to try. One of `many` files holds no handle between reads."""

    def __init__(self, path: Path, drivers: list[str] | None = None, *, many: bool = False) -> None:
        self._path, self._many, self._fetch = path, many, offline.may_fetch(path)
        self._drivers = drivers or (None if self._fetch else offline.local_drivers())
        self._dataset: Any = None
        self._opener, self._cached_bytes = os.getpid(), 0
        self._direct, self._least_threads = False, 1
        self._lock = threading.RLock()
        if drivers is None:
            with vsi.settings():
                offline.check_sources(path, self._fetch)
        try:
            with self.opened() as dataset:
                self._describe(dataset)
        except BaseException:
            self._release()
            raise
        if many or self._direct or self._least_threads > 1:
            self._release()

    def _describe(self, dataset: Any) -> None:
        path = self._path
        self.driver, self.subdatasets = dataset.driver, dataset.subdatasets
        self._drivers = [self.driver]
        if not dataset.count:
            listing = ", ".join(self.subdatasets[:20]) or "none"
            raise InputError(f"{path} holds no bands itself: name one of its rasters ({listing})")
        types = {kind.replace("complex_int16", "complex64") for kind in dataset.dtypes}
        dtype = np.result_type(*types)
        check_limits(str(path), (dataset.count, *dataset.shape), dtype)
        block, is_tiff = dataset.block_shapes[0], dataset.driver == "GTiff"
        if is_tiff and not is_remote(path) and path.is_file():
            last = [(side - 1) // step for side, step in zip(dataset.shape, block, strict=True)]
            check_length(path, size_of(path), block_span(dataset, dataset.count, *last)[1])
        if dataset.driver == "JP2OpenJPEG" and not isinstance(path, VirtualPath):
            _check_boxes(path)
        _refuse_classes(path, dataset)
        self._check_mask_file()
        self._alpha = _alpha_band(dataset)
        self._bands = [band for band in dataset.indexes if band != self._alpha]
        metadata = read_metadata(dataset, self._bands)
        flags = dataset.mask_flag_enums
        shared = MaskFlags.per_dataset in flags[0] and MaskFlags.alpha not in flags[0]
        differ = len({repr(dataset.nodatavals[band - 1]) for band in self._bands}) > 1
        self._masks = "shared" if shared else "own" if differ or [] in flags else None
        self._mixed = len(types) > 1
        self.geolocation_tags: dict[str, str] = dataset.tags(ns="GEOLOCATION")
        structure = dataset.tags(ns="IMAGE_STRUCTURE")
        # GDAL keeps the last block that it decoded, so its bands can be taken a few at a time.
        self._is_one_block = is_tiff and block == dataset.shape
        by_band = structure.get("INTERLEAVE") == "BAND"
        own = as_path(dataset.files[0]) if is_subdataset(path) and dataset.files else path
        super().__init__(
            str(path),
            (len(self._bands), dataset.height, dataset.width),
            dtype,
            replace(metadata, nodata=None) if differ else metadata,
            list(dict.fromkeys([own, *_files_behind(dataset, {path.resolve()})])),
            block=_source_block(dataset) or block,
            depth=1 if by_band or self._is_one_block else None,
            masked=bool(self._alpha or self._masks),
            sequential=is_packed(path) and dataset.driver != "JP2OpenJPEG",
        )
        # Given two blocks, GDAL shares them between threads, and sorts their bands thrice as fast.
        if is_tiff and not by_band and not isinstance(path, VirtualPath):
            self._least_threads = 2 if self._pair_blocks() else 1  # That holds on one core too.
        self.coded_block = self.block
        is_coded = structure.keys() & {"COMPRESSION", "NBITS"} or self._has_mask
        self.is_plain = is_tiff and not (is_coded or isinstance(path, VirtualPath))
        """Whether this is a local TIFF that holds just the cube's values, as they are."""
        if self.is_plain and not self._many and block[1] < dataset.width:
            self._direct, self.block = True, (1, 1)

    def _check_mask_file(self) -> None:
        """GDAL would open a mask beside the file with any driver."""
        for mask in names.existing(names.appended(self._path, end) for end in (".msk", ".MSK")):
            if not self._fetch:
                open_dataset(mask, driver="GTiff").close()

    @contextmanager
    def opened(self) -> Iterator[Any]:
        is_tiff = self._drivers == ["GTiff"]
        rules = {} if self._fetch or is_tiff else offline.RULES
        if is_tiff and is_remote(self._path) and not re.search("/vsi(g?zip|tar)", str(self._path)):
            # Otherwise GDAL asks the server for forty sidecars, one after another.
            endings = f"{self._path.suffix},.aux.xml,.msk,.rpb,_rpc.txt,.tfw"
            rules = {"CPL_VSIL_CURL_ALLOWED_EXTENSIONS": endings} if self._path.suffix else {}
        guard = vsi.on_this_thread(rules) if rules else nullcontext()
        # Plain pixels can be read directly, past GDAL's cache. That is settled on opening.
        direct = self._direct or is_packed(self._path)
        with self._lock, vsi.settings(GTIFF_DIRECT_IO=direct), guard:
            if self._opener != os.getpid():  # A fork would share the file's position.
                self._dataset, self._opener = None, os.getpid()
            if self._dataset is None:
                # On a server or in a zip the bytes come in turn, and threads print their failures.
                is_local = not isinstance(self._path, VirtualPath)
                is_threaded = is_tiff and is_local and not (self._many or self._direct)
                options: dict[str, Any] = {}
                if is_threaded:
                    options["num_threads"] = vsi.threads(self._least_threads)
                self._dataset = open_dataset(self._path, driver=self._drivers, **options)
            yield self._dataset

    def _read(self, window: Window) -> Array:
        if not self._direct:
            return super()._read(window)
        with self.opened() as dataset:
            values: Array = dataset.read(self._bands, window=_area(window))
        return values

    def _read_bands(self, window: Window, bands: list[int]) -> Array:
        return self._read(window)[bands] if self._direct else super()._read_bands(window, bands)

    def _decode(self, bands: slice, window: Window) -> Array:
        chosen, area = self._bands[bands], _area(window)
        with self.opened() as dataset:
            if self._mixed:
                planes = [dataset.read(band, window=area, out_dtype=self.dtype) for band in chosen]
                values: Array = np.stack(planes)
            else:
                values = dataset.read(chosen, window=area)
            valid = [dataset.read(self._alpha, window=area)] if self._alpha else []
            if self._masks:
                valid.append(
                    dataset.read_masks(
                        chosen[: 1 if self._masks == "shared" else None], window=area
                    )
                )
        # GDAL's cache belongs to the whole process, but closing a file frees its part.
        self._cached_bytes += values.nbytes
        is_midway = self._is_one_block and bands.stop < self.shape[0]
        # Opened again, a file in a zip would be inflated again from its start.
        if self._cached_bytes > BATCH_BYTES // 2 and not (is_midway or is_packed(self._path)):
            self._release()
        if not valid:
            return values
        missing = np.zeros(values.shape, bool)
        for plane in valid:
            missing |= plane == 0
        return np.ma.MaskedArray(values, missing)

    def _rest(self) -> None:
        if self._many:
            self._release()

    def _release(self) -> None:
        with self._lock:
            if self._dataset is not None:
                self._dataset.close()
            self._dataset, self._cached_bytes = None, 0

    def close(self) -> None:
        self._release()
        super().close()


def _files_behind(dataset: Any, seen: set[Path]) -> Iterator[Path]:
    """GDAL lists a VRT's sources, but not theirs."""
    for file in map(as_path, dataset.files[1:]):
        yield file
        is_local_vrt = file.suffix.lower() == ".vrt" and not isinstance(file, VirtualPath)
        if is_local_vrt and file.is_file() and file.resolve() not in seen:
            seen.add(file.resolve())
            with open_dataset(file, driver="VRT") as source:
                yield from _files_behind(source, seen)


def _check_boxes(path: Path) -> None:
    """GDAL finds a JPEG 2000 file cut short only when it decodes, on threads that print."""
    size, start = size_of(path), 0
    with path.open("rb") as file:
        while file.seek(start) + 16 <= size:
            length, kind, long_length = struct.unpack(">I4sQ", file.read(16))
            length = long_length if length == 1 else length
            if length < 8 or (start == 0 and kind != b"jP  "):  # It runs to the end, or is bare.
                return
            check_length(path, size, start := start + length)


def _source_block(dataset: Any) -> tuple[int, int] | None:
    """A VRT's own blocks say nothing of what its sources decode together."""
    if dataset.driver == "VRT" and len(files := dataset.files) > 1:
        with suppress(OSError), open_dataset(as_path(files[1])) as source:
            return next(iter(source.block_shapes), None)
    return None


def _with_label(cube: RasterCube) -> Cube:
    """GDAL passes over the wavelengths in a PDS label."""
    with cube.files[0].open("rb") as file:
        label = file.read(1 << 18).decode("latin-1")
    found = dict(re.findall(r"BAND_BIN_(CENTER|WIDTH|UNIT)\s*=\s*(\([^)]*|\S+)", label))
    centres, widths = (
        re.findall(r"\d[\d.]*(?:[eE][-+]?\d+)?", found.get(k, "")) for k in ("CENTER", "WIDTH")
    )
    unit = found.get("UNIT", "").strip('"') or None
    return described(cube, Metadata(numbers_of(centres), unit, numbers_of(widths)))


def _refuse_classes(path: Path, dataset: Any) -> None:
    if dataset.colorinterp[0] == ColorInterp.palette:
        colours = dataset.colormap(1)
        if any(colour[:3] != (index,) * 3 for index, colour in colours.items()):
            raise not_measurements(path, "a palette image")
    tags = dataset.tags(1)
    if tags.get("LAYER_TYPE") == "thematic" or "flag_meanings" in tags:
        raise not_measurements(path, "a class map")


def _alpha_band(dataset: Any) -> int | None:
    """GDAL calls any fourth 8-bit band alpha, but near infrared is not just clear or opaque."""
    roles: tuple[Any, ...] = dataset.colorinterp
    band = roles.index(ColorInterp.alpha, 1) + 1 if ColorInterp.alpha in roles[1:] else None
    if band is None or "wavelength" in dataset.tags(band):
        return None
    extent, side = Window(0, 0, *dataset.shape), _ALPHA_SAMPLE_SIDE
    for count in (3, 9):  # A narrow swath may miss the coarser grid.
        starts = ({max(0, n - side) * i // (count - 1) for i in range(count)} for n in extent[2:])
        windows = [Window(r, c, side, side).intersection(extent) for r, c in product(*starts)]
        sample = np.concatenate([dataset.read(band, window=_area(w)).ravel() for w in windows])
        if (seen := sample[sample != 0]).size:
            return band if np.isin(seen, (255, 32767, 65535)).mean() > 0.8 else None
    return band


def open_raster(path: Path, layout: str | None, variable: str | None) -> Cube:
    """Whatever GDAL knows. The pixels of a PDS product are opened through their label."""
    labels = (path.with_suffix(end) for end in (".lbl", ".LBL", ".xml") if path.name)
    for candidate in (path, *names.existing(labels)):
        try:
            cube = RasterCube(candidate)
            return _with_label(cube) if cube.driver in ("PDS", "ISIS2") else cube
        except OSError as error:
            if not re.search("not recognized as", str(error)):
                raise
    if path.suffix.lower() in ("", *names.ENVI_SUFFIXES):
        raise InputError(f"{path} has no ENVI header: put {path.stem}.hdr beside it")
    raise InputError(
        f"{path} is not in a known format, or needs the network ({offline.CONSENT}=1 allows "
        f"that): give {names.READABLE}"
    )
