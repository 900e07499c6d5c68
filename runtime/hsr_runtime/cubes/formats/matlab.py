"""MAT files. A cube is rows x columns x bands, or a matrix of pixels beside nRow and nCol."""

import logging
import re
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from hsr_runtime.arrays import Array
from hsr_runtime.cubes.content import layout_by_pixels
from hsr_runtime.cubes.cube import ArrayCube, Cube, check_length, check_limits
from hsr_runtime.cubes.formats.tree import Node, node_cube
from hsr_runtime.cubes.layouts import chw_shape, describe_shape, settle_layout, squeezed
from hsr_runtime.cubes.metadata import Metadata
from hsr_runtime.cubes.variables import OWN_NAMES, Variables, choose_variable, is_small, text_of
from hsr_runtime.cubes.virtual import size_of
from hsr_runtime.errors import InputError

logger = logging.getLogger(__name__)

CLASSES = {
    "double": "float64",
    "single": "float32",
    **{f"{sign}int{bits}": f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)},
}
_BEST_DEFLATION = 1032
"""No byte of a file holds more values, so a header that asks for more is not given the memory."""
_Shapes = Mapping[str, tuple[int, ...]]


def open_mat(path: Path, layout: str | None, variable: str | None) -> Cube:
    with path.open("rb") as file:
        title = file.read(128)
    # Python's tools often save version 7.3 without MATLAB's title.
    if title.startswith(b"\x89HDF") or title[124:] in (b"\x00\x02IM", b"\x02\x00MI"):
        return _open_v73(path, layout, variable, is_ours=b"hsr-toolkit" in title)
    return _open_v5(path, layout, variable)


def _described_by(small: Mapping[str, Any], is_ours: bool) -> Variables:
    return Variables({k: v for k, v in small.items() if is_ours or k.lower() not in OWN_NAMES})


def _open_v5(path: Path, layout: str | None, variable: str | None) -> Cube:
    from scipy.io import loadmat, whosmat

    with path.open("rb") as file:
        listing = whosmat(file)
        classes = {key: kind for key, _, kind in listing}
        shapes = {key: squeezed(shape) for key, shape, kind in listing if kind in CLASSES}
        names = [key for key, kind in classes.items() if kind == "char"]
        names += [key for key, shape in shapes.items() if is_small(shape)]
        small = loadmat(file, variable_names=names)
        # We save the cube last, as "data", after lists with one value for each band.
        is_ours = list(classes)[-1:] == ["data"] and all(
            shapes[key] == (1, shapes["data"][-1]) for key in ("scales", "offsets") if key in shapes
        )
        variables = _described_by(small, is_ours)
        key = _choose(path, shapes, variables, variable)
        if len(shapes[key]) == 3:
            order = layout or ("hwc" if shapes[key][2] <= shapes[key][0] else "chw")
            check_limits(str(path), chw_shape(shapes[key], order), CLASSES[classes[key]])
        check_length(path, size_of(path), prod(shapes[key]) // _BEST_DEFLATION)
        array = loadmat(file, variable_names=[key])[key].reshape(shapes[key], order="F")
    # MATLAB packs whole-numbered doubles into integers, but the variable's class is its type.
    dtype = None if np.iscomplexobj(array) else CLASSES[classes[key]]
    cube = _in_memory(path, array, variables, layout, dtype)

    def plane(key: str, order: str) -> Cube:
        with path.open("rb") as file:
            return ArrayCube(loadmat(file, variable_names=[key])[key][None], f"c{order}")

    return _placed(cube, shapes, layout if array.ndim == 3 else None, plane)


class _Reversed:
    """An HDF5 dataset as MATLAB sees it: HDF5 lists the axes of its arrays backwards."""

    def __init__(self, node: Node) -> None:
        self._node, self._axes = node, node.axes()[::-1]
        self.shape, self.dtype = tuple(node.shape[axis] for axis in self._axes), node.dtype

    def __getitem__(self, slices: tuple[slice, ...]) -> Array:
        where = dict(zip(self._axes, slices, strict=True))
        index = tuple(where.get(axis, 0) for axis in range(len(self._node.shape)))
        return np.transpose(self._node.array[index])


def _open_v73(path: Path, layout: str | None, variable: str | None, is_ours: bool) -> Cube:
    from hsr_runtime.cubes.formats.hdf5 import open_tree

    with ExitStack() as stack:
        tree = open_tree(path)
        stack.callback(tree.close)
        shapes: dict[str, tuple[int, ...]] = {}
        small: dict[str, Any] = {}
        for key, node in tree.nodes.items():
            kind = text_of(node.attrs.get("MATLAB_class", "double"))
            if node.attrs.get("MATLAB_empty"):
                continue
            if kind == "char":
                small[key] = np.asarray(node, "<u2").tobytes().decode("utf-16-le", "replace")
            elif kind in CLASSES:
                shapes[key] = _Reversed(node).shape
                if is_small(node.shape):
                    small[key] = np.transpose(np.asarray(node))
        variables = _described_by(small, is_ours)
        node = tree.nodes[_choose(path, shapes, variables, variable)]
        if len(shapes[node.key]) != 3:
            cube, layout = _in_memory(path, np.transpose(np.asarray(node)), variables, layout), None
        else:
            layout = layout or ("hwc" if is_ours else _layout(path, _Reversed(node), variables))
            metadata = variables.metadata(shapes[node.key][layout.index("c")])
            cube = node_cube(path, replace(node, name_dimensions=tuple), layout[::-1], metadata)

        def plane(key: str, order: str) -> Cube:
            return node_cube(path, tree.nodes[key], order[::-1], Metadata())

        cube.own(stack.pop_all())
        stack.enter_context(cube)
        _placed(cube, shapes, layout, plane)
        stack.pop_all()
    return cube


def _placed(
    cube: Cube, shapes: _Shapes, layout: str | None, plane: Callable[[str, str], Cube]
) -> Cube:
    """A latitude and a longitude for each pixel make it a swath."""
    found = [[key for key in shapes if key[:3].lower() == kind] for kind in ("lat", "lon")]
    if cube.metadata.transform or not all(found):
        return cube
    from hsr_runtime.cubes.formats.tree_place import DEGREES, NOT_A_SWATH, geolocation_of

    order = (layout or "hw").replace("c", "")
    shape = cube.shape[1:] if order == "hw" else cube.shape[:0:-1]
    fitting = [
        [key for key in keys if shapes[key] == shape and re.fullmatch(name, key, re.I)]
        for keys, name in zip(found, DEGREES.values(), strict=True)
    ]
    if all(fitting):
        latitude, longitude = (plane(keys[0], order) for keys in fitting)
        place = geolocation_of(cube, latitude, longitude)
        cube.metadata = replace(cube.metadata, geolocation=place)
    else:
        logger.warning(NOT_A_SWATH, cube.name)
    return cube


def _image_size(variables: Variables) -> tuple[int, int] | None:
    for names in (("nRow", "nCol"), ("nRows", "nCols")):
        rows, cols = map(variables.numbers, names)
        if rows and cols:
            return int(rows[0]), int(cols[0])
    return None


def _choose(path: Path, shapes: _Shapes, variables: Variables, variable: str | None) -> str:
    cubes = [key for key, shape in shapes.items() if len(shape) == 3]
    if not cubes:
        size = _image_size(variables)
        matrices = [key for key, shape in shapes.items() if len(shape) == 2 and min(shape) > 1]
        cubes = [key for key in matrices if size is None or prod(size) in shapes[key]] or matrices
    return choose_variable(path, shapes, cubes, variable)


def _layout(path: Path, array: Any, variables: Variables) -> str:
    """Rows x columns x bands, unless the wavelengths or else the pixels say otherwise."""
    shape, bands = array.shape, len(variables.spectrum().wavelengths or ())
    if bands in set(shape[:2]) - {shape[2]}:
        return "chw" if bands == shape[0] else settle_layout(str(path), shape, bands=bands)
    if bands == shape[2] != shape[0]:
        return "hwc"
    return layout_by_pixels(str(path), array, "hwc")


def _in_memory(
    path: Path, array: Array, variables: Variables, layout: str | None, dtype: str | None = None
) -> Cube:
    if array.ndim == 3:
        layout = layout or _layout(path, array, variables)
    else:
        array, layout = _unfold(path, array, _image_size(variables), layout), "cwh"
    metadata = variables.metadata(array.shape[layout.index("c")])
    return ArrayCube(array, layout, metadata, name=str(path), files=[path], dtype=dtype)


def _unfold(path: Path, matrix: Array, size: tuple[int, int] | None, layout: str | None) -> Array:
    """Bands x columns x rows, from a matrix whose pixels run down each column in turn."""
    if matrix.ndim != 2 or size is None or prod(size) not in matrix.shape:
        raise InputError(
            f"{path} holds a {describe_shape(matrix.shape)} matrix with no image size that fits: "
            "save nRow and nCol beside it, or reshape it to rows x columns x bands"
        )
    rows, cols = size
    bands_last = matrix.shape[1] != rows * cols
    if matrix.shape[0] == matrix.shape[1] and layout:
        bands_last = layout.endswith("c")
    return (matrix.T if bands_last else matrix).reshape(-1, cols, rows)
