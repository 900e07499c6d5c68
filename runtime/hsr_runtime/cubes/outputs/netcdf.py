"""NetCDF-4 files, which are HDF5 with dimension scales."""

import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from hsr_runtime.arrays import Shape
from hsr_runtime.cubes.formats.envi_geo import NO_CRS
from hsr_runtime.cubes.formats.hdf5 import create_contiguous
from hsr_runtime.cubes.metadata import Metadata
from hsr_runtime.cubes.outputs import Container, Staged, cf
from hsr_runtime.cubes.outputs.chunks import Chunking
from hsr_runtime.cubes.outputs.hdf5 import add_geolocation
from hsr_runtime.system.disk import check_room

# How the NetCDF library marks a dimension that has no coordinates.
_BARE_DIMENSION = "This is a netCDF dimension but not a netCDF variable.{:10d}"


def _create(path: Path) -> h5py.File:
    # The format of HDF5 1.8 has room for long attributes, and is the one that NetCDF writes.
    options = {"alignment_threshold": 4096, "alignment_interval": 64, "track_order": True}
    return h5py.File(path, "w", libver=("v108", "v108"), **options)


def lay_out(path: Path, shape: Shape, dtype: np.dtype[Any], metadata: Metadata) -> Container:
    with _create(path) as file:
        data = create_contiguous(file, shape, dtype)
        _describe(data, metadata)
        return Container("chw", data.id.get_offset())


def check_options(shape: Shape, _: np.dtype[Any], options: Mapping[str, str], cog: bool) -> None:
    Chunking.of(shape, options)


def pack(staged: Staged, path: Path, options: Mapping[str, str], cog: bool) -> None:
    shape, dtype = staged.array.shape, staged.array.dtype
    chunking = Chunking.of(shape, options)
    filters = {"compression": chunking.level, "shuffle": chunking.level is not None}
    check_room(path, size := staged.array.end, claimed=size)
    with _create(path) as file:
        data = file.create_dataset(cf.DATA, shape, dtype, chunks=chunking.shape, **filters)
        _describe(data, staged.metadata)
        turn = threading.Lock()  # h5py does not take its own lock for this call.

        def store(start: Shape, chunk: bytes | memoryview) -> None:
            with turn:
                data.id.write_direct_chunk(start, chunk)

        chunking.store_all(staged, store)


def _describe(data: h5py.Dataset, metadata: Metadata) -> None:
    file, described = data.file, cf.describe(data.shape, metadata)
    if not (metadata.transform or metadata.geolocation):
        # With no grid at all, GDAL would show the rows upside down.
        identity = {"GeoTransform": "0 1 0 0 0 1", "spatial_ref": NO_CRS}
        described.variables[cf.GRID_MAPPING] = cf.Variable((), np.zeros((), np.int32), identity)
        described.data_attributes["grid_mapping"] = cf.GRID_MAPPING
    _set(file, described.attributes)
    _set(data, described.data_attributes)
    if metadata.nodata is not None:
        data.attrs["_FillValue"] = np.array([metadata.nodata]).astype(data.dtype)
    dimensions = {data.name: described.dimensions}
    for name, variable in described.variables.items():
        _set(file.create_dataset(name, data=variable.values), variable.attributes)
        if variable.dimensions != (name,):
            dimensions[name] = variable.dimensions
    if metadata.geolocation:
        add_geolocation(file, metadata.geolocation)
        dimensions |= dict.fromkeys(cf.COORDINATES, described.dimensions[1:])
    for name, length in zip(described.dimensions, data.shape, strict=True):
        if name in file:
            file[name].make_scale(name)
        else:
            file.create_dataset(name, (length,), ">f4").make_scale(_BARE_DIMENSION.format(length))
    for name, axes in dimensions.items():
        for dimension, axis in zip(file[name].dims, axes, strict=True):
            dimension.attach_scale(file[axis])


def _set(item: h5py.HLObject, attributes: Mapping[str, Any]) -> None:
    for key, value in attributes.items():
        # Text of a fixed length is NetCDF's classic kind, which every reader knows.
        is_text = isinstance(value, str)
        item.attrs[key] = np.bytes_(value.encode(errors="replace")) if is_text else np.ravel(value)
