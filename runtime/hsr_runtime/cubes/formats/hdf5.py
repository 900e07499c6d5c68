"""HDF5 files, NetCDF-4 among them."""

import os
from contextlib import ExitStack, suppress
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from hsr_runtime.arrays import Shape
from hsr_runtime.cubes.formats.cf import default_fill
from hsr_runtime.cubes.formats.tree import Node, Tree
from hsr_runtime.cubes.variables import text_of
from hsr_runtime.cubes.virtual import VirtualPath
from hsr_runtime.errors import InputError
from hsr_runtime.extras import install_hint

_OWN_FILTERS = {*range(256), h5py.h5z.FILTER_LZF}


def open_tree(path: Path) -> Tree:
    # netCDF4 puts filters there that suit only its own HDF5. They cannot be replaced once in use.
    if "netCDF4" in os.environ.get("HDF5_PLUGIN_PATH", ""):
        _register_filters()
    with ExitStack() as stack:
        source = stack.enter_context(path.open("rb")) if isinstance(path, VirtualPath) else path
        file = stack.enter_context(h5py.File(source, "r"))
        tree = Tree(path, {}, {}, stack.close)
        tree.is_netcdf = "_NCProperties" in file.attrs or path.suffix.lower().startswith(".nc")
        tree.is_ordered = bool(file["/"].id.get_create_plist().get_link_creation_order())
        _visit(tree, file["/"], "", set())
        tree.close = stack.pop_all().close
    return tree


def _visit(tree: Tree, group: h5py.Group, key: str, seen: set[Any]) -> None:
    seen.add(group.id)
    tree.groups[key] = _attributes(group)
    for name in group:
        # Other links lead to what is listed anyway, or out of the file.
        if name.startswith("#") or not isinstance(group.get(name, getlink=True), h5py.HardLink):
            continue
        item, own = group[name], f"{key}/{name}".lstrip("/")
        if isinstance(item, h5py.Group) and item.id not in seen:
            _visit(tree, item, own, seen)
        elif isinstance(item, h5py.Dataset) and item.shape is not None:
            attributes = _attributes(item)
            # NetCDF stores a dimension with no coordinates as a dataset of zeros.
            if "not a netCDF variable" not in text_of(attributes.get("NAME", "")):
                tree.nodes[own] = _node(tree, own, item, attributes)


def _node(tree: Tree, key: str, dataset: h5py.Dataset, attributes: dict[str, Any]) -> Node:
    is_numeric = dataset.dtype.kind in "iuf"
    is_plain = is_numeric and dataset.id.get_type() == h5py.h5t.py_create(dataset.dtype)
    offset = dataset.id.get_offset() if is_plain and not dataset.chunks else None
    if offset is not None and not dataset.id.get_storage_size():
        offset = None
    is_prefilled = is_numeric and bool(dataset.fillvalue == default_fill(dataset.dtype))
    options = dataset.id.get_create_plist()
    filters = [options.get_filter(i)[0] for i in range(options.get_nfilters())]
    array: Any = dataset
    if set(filters) - _OWN_FILTERS:
        _register_filters()
        if missing := [number for number in filters if not h5py.h5z.filter_avail(number)]:
            array = _Undecodable(tree.path, dataset, missing[0])
    dimensions = partial(_dimensions, dataset)
    sources = _sources(tree.path, dataset)
    return Node(key, array, attributes, dataset.chunks, offset, dimensions, is_prefilled, sources)


def _sources(path: Path, dataset: h5py.Dataset) -> tuple[Path, ...]:
    """HDF5 looks for a virtual dataset's files beside it, and in the working folder."""
    if isinstance(path, VirtualPath):
        return ()
    named = [part.file_name for part in dataset.virtual_sources()] if dataset.is_virtual else []
    named += [name for name, _, _ in dataset.external or ()]
    places = (folder / name for name in named for folder in (path.parent, Path()))
    return tuple(dict.fromkeys(place.resolve() for place in places if place.is_file()))


@cache
def _register_filters() -> None:
    """Zstandard, Blosc, LZ4 and others."""
    with suppress(ModuleNotFoundError, RuntimeError):  # A filter that is in use stays.
        import hdf5plugin

        hdf5plugin.register(force=True)


class _Undecodable:
    def __init__(self, path: Path, dataset: h5py.Dataset, number: int) -> None:
        self.shape, self.dtype = dataset.shape, dataset.dtype
        self._message = f"{path} is compressed with HDF5 filter {number}, which is not installed: "
        if find_spec("hdf5plugin"):
            self._message += "set HDF5_PLUGIN_PATH to it, or save the file with gzip"
        else:
            self._message += install_hint("hdf5-filters")

    def __getitem__(self, _: object) -> None:
        raise InputError(self._message)


def _dimensions(dataset: h5py.Dataset) -> list[str]:
    if dataset.is_scale and dataset.ndim == 1:
        return [dataset.name.rpartition("/")[2]]
    return [
        text_of(axis.label) or (axis[0].name.rpartition("/")[2] if len(axis) else "")
        for axis in dataset.dims
    ]


def _attributes(item: h5py.HLObject) -> dict[str, Any]:
    """The attributes that hold numbers or text."""
    return {
        key: item.attrs[key]
        for key in item.attrs
        if (attribute := item.attrs.get_id(key)).shape is not None
        and (attribute.dtype.kind in "iuf" or h5py.check_string_dtype(attribute.dtype))
    }


def create_contiguous(file: h5py.File, shape: Shape, dtype: np.dtype[Any]) -> h5py.Dataset:
    """The dataset `data`, with its place in the file fixed and nothing written there."""
    options = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    options.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
    options.set_fill_time(h5py.h5d.FILL_TIME_NEVER)
    kind, space = h5py.h5t.py_create(dtype), h5py.h5s.create_simple(shape)
    return h5py.Dataset(h5py.h5d.create(file.id, b"data", kind, space, options))
