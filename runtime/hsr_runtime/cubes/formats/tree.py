"""Files of named arrays with attributes: HDF5, NetCDF and Zarr, in one form."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from hsr_runtime.arrays import Array
from hsr_runtime.cubes.cube import Cube
from hsr_runtime.cubes.decoded import DecodedCube
from hsr_runtime.cubes.layouts import chw_shape, spare_axes, stored_slices, to_chw
from hsr_runtime.cubes.metadata import Metadata
from hsr_runtime.cubes.raw import RawArray, open_raw
from hsr_runtime.cubes.variables import Variables, is_small, text_of
from hsr_runtime.cubes.virtual import is_packed
from hsr_runtime.windows import Window

_MOST_MAPPED_ARRAYS = 32  # Each holds a file handle.


@dataclass(eq=False)
class Node:
    """An array in a file. `array` has a shape and a dtype, and reads what is sliced from it."""

    key: str
    array: Any
    attrs: dict[str, Any] = field(default_factory=dict)
    chunks: tuple[int, ...] | None = None
    offset: int | None = None
    """Where its values start, if they lie in the file plainly and in order."""
    name_dimensions: Callable[[], Iterable[str]] = tuple
    """Gives the dimensions' names, which can be slow to find."""
    is_prefilled: bool = False
    """Whether pixels that were never written hold NetCDF's default fill."""
    sources: tuple[Path, ...] = ()
    """The other files that hold its values."""

    def __array__(self, *_: Any, **__: Any) -> Array:
        return np.asarray(self.array[...])

    @property
    def name(self) -> str:
        return self.key.rpartition("/")[2]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.array.shape)

    @property
    def dimensions(self) -> tuple[str, ...]:
        return tuple(self.name_dimensions()) or ("",) * len(self.shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type of the values. NetCDF-3 has no unsigned types, and says so in an attribute."""
        dtype: np.dtype[Any] = np.dtype(self.array.dtype)
        is_unsigned = dtype.kind == "i" and self.text("_Unsigned").lower() == "true"
        return np.dtype(dtype.str.replace("i", "u")) if is_unsigned else dtype

    def text(self, attribute: str) -> str:
        return text_of(self.attrs.get(attribute, ""))

    def axes(self, count: int = 3) -> list[int]:
        """The axes that are left without the spare ones of length 1."""
        spare = spare_axes(self.shape, self.dimensions if len(self.shape) > count else (), count)
        return [axis for axis in range(len(self.shape)) if axis not in spare]


@dataclass
class Tree:
    path: Path
    nodes: dict[str, Node]
    groups: dict[str, dict[str, Any]]
    """The attributes of each group. The root's key is empty."""
    close: Callable[[], None]
    is_netcdf: bool = False
    is_ordered: bool = False
    """Whether `nodes` are in the order in which they were made."""

    def nearest(self, node: Node) -> list[Node]:
        """The other arrays, from those in `node`'s own group outward."""
        own = node.key.split("/")[:-1]

        def distance(other: Node) -> tuple[int, int]:
            groups = other.key.split("/")[:-1]
            shared = sum(own[: i + 1] == groups[: i + 1] for i in range(len(own)))
            return -shared, len(groups)

        return sorted((other for other in self.nodes.values() if other is not node), key=distance)

    def inherited(self, node: Node) -> list[dict[str, Any]]:
        """The attributes of the groups above a node, from the nearest to the root."""
        parts = node.key.split("/")[:-1]
        return [self.groups.get("/".join(parts[:n]), {}) for n in range(len(parts), -1, -1)]

    def variables(self, node: Node) -> Variables:
        """Everything that may describe a node, the nearest first."""
        small = ({other.name: other} for other in self.nearest(node) if is_small(other.shape))
        return Variables(node.attrs, *small, *self.inherited(node))


class _ChunkedCube(DecodedCube):
    def __init__(self, path: Path, node: Node, layout: str, metadata: Metadata) -> None:
        self._node, self._layout, self._axes = node, layout, node.axes(len(layout))
        # Without chunks, the fastest axis is read whole.
        chunks = node.chunks or (*[1] * (len(node.shape) - 1), node.shape[-1])
        depth, rows, cols = _as_chw(node, layout, chunks)
        super().__init__(
            str(path),
            _as_chw(node, layout, node.shape),
            node.dtype,
            metadata,
            [path, *node.sources],
            block=(rows, cols),
            depth=depth,
            sequential=is_packed(path) and layout[0] == "c",
        )

    def _decode(self, bands: slice, window: Window) -> Array:
        layout = _with_bands(self._layout)
        slices = stored_slices(window, layout, bands)
        where = dict(zip(self._axes, slices[-len(self._axes) :], strict=True))
        index = tuple(where.get(axis, slice(0, 1)) for axis in range(len(self._node.shape)))
        values = np.asarray(self._node.array[index]).astype(self.dtype, copy=False)
        return to_chw(values.reshape([part.stop - part.start for part in slices]), layout)


def _with_bands(layout: str) -> str:
    return layout if "c" in layout else f"c{layout}"


def _as_chw(node: Node, layout: str, lengths: tuple[int, ...]) -> tuple[int, int, int]:
    kept = [lengths[axis] for axis in node.axes(len(layout))]
    return chw_shape([1, *kept][-3:], _with_bands(layout))


def node_cube(path: Path, node: Node, layout: str, metadata: Metadata, among: int = 1) -> Cube:
    """A cube over one of `among` nodes. A layout of two axes, such as "hw", gives one band."""
    if node.offset is None or among > _MOST_MAPPED_ARRAYS:
        return _ChunkedCube(path, node, layout, metadata)
    # HDF5 reads a window of a contiguous dataset in many small pieces, one thread at a time.
    shape = _as_chw(node, layout, node.shape)
    return open_raw(RawArray(shape, node.dtype, _with_bands(layout), node.offset), metadata, [path])
