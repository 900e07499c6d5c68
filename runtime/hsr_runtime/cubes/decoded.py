"""Cubes whose pixels must be decoded or fetched a block at a time.

Tiles overlap, run across strips, and follow a survey, so any cache that forgets would decode a
wide scene many times. Each block is therefore kept: the first in memory, the rest in a temporary
file, which is at most a quarter of the size of the result.
"""

import mmap
import os
import shutil
import tempfile
import threading
import weakref
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from itertools import groupby, product
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from hsr_runtime.arrays import Array, Shape
from hsr_runtime.cubes.cube import Cube
from hsr_runtime.cubes.metadata import Metadata
from hsr_runtime.errors import InputError
from hsr_runtime.windows import Window, round_up

MEMORY_BYTES = 128 << 20
BATCH_BYTES = 64 << 20
_PIECE_SIDE = 256
# Below these, a piece's bookkeeping outweighs its pixels.
_LEAST_ROWS, _LEAST_PIECE_BYTES = 16, 128 << 10
_GROWN_CELL_BYTES = 16 << 20
_PAIRED_BYTES = 384 << 20


class _Spill:
    """A temporary file, which lasts for as long as a piece in it is in use."""

    def __init__(self) -> None:
        self.file, self.process = tempfile.TemporaryFile(), os.getpid()  # noqa: SIM115
        self.size, self.limit = 0, shutil.disk_usage(tempfile.gettempdir()).free // 2
        weakref.finalize(self, self.file.close)


class _Spilled:
    """An array in a temporary file. It is written by whole bands, and mapped only while read."""

    def __init__(self, spill: _Spill, shape: Shape, dtype: np.dtype[Any]) -> None:
        self._spill, self._shape, self._dtype, self._offset = spill, shape, dtype, spill.size
        self._band_bytes = prod(shape[1:]) * dtype.itemsize
        spill.size += round_up(shape[0] * self._band_bytes, mmap.ALLOCATIONGRANULARITY)

    def __setitem__(self, bands: slice, values: Array) -> None:
        try:
            self._spill.file.seek(self._offset + bands.start * self._band_bytes)
            self._spill.file.write(np.ascontiguousarray(values, self._dtype).data)
            self._spill.file.flush()
        except OSError as error:
            raise InputError(
                f"cannot keep decoded pixels in {tempfile.gettempdir()} ({error.strerror}): "
                "set TMPDIR to a folder with more room"
            ) from error

    def __getitem__(self, where: Any) -> Array:
        number, size = self._spill.file.fileno(), self._shape[0] * self._band_bytes
        pages = mmap.mmap(number, size, access=mmap.ACCESS_READ, offset=self._offset)
        part: Array = np.ndarray(self._shape, self._dtype, pages)[where]
        return part


class _Piece(NamedTuple):
    window: Window
    layers: list[Array | _Spilled]
    """The values, and then the mask if there is one."""


class Store:
    """The decoded pieces of one cube, or of all the files that make up one."""

    def __init__(self) -> None:
        self.pieces: dict[tuple[int, int, int], _Piece] = {}
        self._lock = threading.Lock()
        self._in_memory = 0
        self._spill: _Spill | None = None

    def allocate(self, shape: Shape, dtype: np.dtype[Any]) -> Array | _Spilled:
        with self._lock:
            if self._in_memory + (size := prod(shape) * dtype.itemsize) <= MEMORY_BYTES:
                self._in_memory += size
                return np.empty(shape, dtype)
            if not self._spill or self._spill.process != os.getpid():  # Forks would write over it.
                self._spill = _Spill()
            return _Spilled(self._spill, shape, dtype)

    def fill(self, layer: Array | _Spilled, bands: slice, values: Array) -> None:
        with self._lock:
            layer[bands] = values

    def make_room(self) -> None:
        """Start again rather than take more than half of the disk's free space."""
        if self._spill and self._spill.size > self._spill.limit:
            self.clear()

    def clear(self) -> None:
        with self._lock:
            self.pieces, self._in_memory, self._spill = {}, 0, None


class DecodedCube(Cube):
    """Decodes each `block` once. `depth` bands are decoded together; by default, all of them.

    A file that is `sequential`, as in a zip, is decoded in the order in which it is stored.
    """

    def __init__(
        self,
        name: str,
        shape: Shape,
        dtype: DTypeLike,
        metadata: Metadata,
        files: Sequence[Path],
        *,
        block: tuple[int, int],
        depth: int | None = None,
        masked: bool = False,
        sequential: bool = False,
    ) -> None:
        super().__init__(name, shape, dtype, metadata, files)
        self.block = min(block[0], shape[1]), min(block[1], shape[2])
        self.store = Store()
        self._depth = min(depth or shape[0], shape[0])
        self._types = [self.dtype, np.dtype(bool)] if masked else [self.dtype]
        self._pixel_bytes = shape[0] * self.dtype.itemsize
        self._decoding = threading.Lock()
        self._subsets: dict[tuple[int, ...], _SomeBands] = {}
        rows, cols = self.block
        if sequential:
            is_whole = self._depth < shape[0] or prod(shape) * self.dtype.itemsize <= BATCH_BYTES
            rows, cols = shape[1] if is_whole else rows, shape[2]
        self._cell = self._grown(rows, cols)

    def _grown(self, rows: int, cols: int) -> tuple[int, int]:
        """A cell: the whole blocks that are decoded or not as one."""
        _, height, width = self.shape
        while 2 * rows * cols * self._pixel_bytes <= _GROWN_CELL_BYTES:
            is_small = rows * min(cols, _PIECE_SIDE) * self._pixel_bytes < _LEAST_PIECE_BYTES
            can_deepen = rows < min(height, _PIECE_SIDE)
            if is_small and cols < min(width, _PIECE_SIDE) and (cols < rows or not can_deepen):
                cols *= 2
            elif can_deepen and (is_small or rows < _LEAST_ROWS):
                rows *= 2
            else:
                break
        return min(rows, height), min(cols, width)

    def _pair_blocks(self) -> bool:
        """Decode large blocks two at a time unless they are too large, and say if they will be."""
        rows, cols = self._cell
        if _GROWN_CELL_BYTES < rows * cols * self._pixel_bytes <= _PAIRED_BYTES // 2:
            _, height, width = self.shape
            pair = (rows, 2 * cols) if cols < width else (2 * rows, cols)
            self._cell = min(pair[0], height), min(pair[1], width)
        return self._cell != (rows, cols)

    @abstractmethod
    def _decode(self, bands: slice, window: Window) -> Array:
        """These bands of a window of whole blocks. One call runs at a time."""

    def _rest(self) -> None:
        """Called after the last `_decode` of a read."""

    @property
    def _has_mask(self) -> bool:
        return len(self._types) > 1

    def _read(self, window: Window) -> Array:
        shape = self.shape[0], window.height, window.width
        layers = [np.empty(shape, dtype) for dtype in self._types]
        for piece in self._pieces(window):
            common = piece.window.intersection(window)
            source = (slice(None), *common.relative_to(piece.window).slices)
            for layer, kept in zip(layers, piece.layers, strict=True):
                common.relative_to(window).crop(layer)[...] = kept[source]
        return np.ma.MaskedArray(layers[0], layers[1]) if self._has_mask else layers[0]

    def _read_bands(self, window: Window, bands: list[int]) -> Array:
        count, depth = self.shape[0], self._depth
        groups = {band // depth for band in bands}
        kept = tuple(band for band in range(count) if band // depth in groups)
        if len(kept) == count:
            return super()._read_bands(window, bands)
        some = self._subsets.get(kept) or self._subsets.setdefault(kept, _SomeBands(self, kept))
        values: Array = some._read(window)[np.searchsorted(kept, bands)]
        return values

    def _pieces(self, window: Window) -> list[_Piece]:
        keys = [(id(self), part.row, part.col) for part in self._cut(window)]
        found = {key: self.store.pieces.get(key) for key in keys}
        if None in found.values():
            with self._decoding:
                self.store.make_room()
                found = {key: piece or self.store.pieces.get(key) for key, piece in found.items()}
                rows, cols = self._cell
                cells = {(k[1] // rows, k[2] // cols) for k, piece in found.items() if not piece}
                try:
                    for batch in self._batches(sorted(cells)):
                        found |= self._keep(batch)
                finally:
                    self._rest()
        return [piece for key in keys if (piece := found[key])]

    def _cut(self, window: Window) -> Iterator[Window]:
        """The pieces that a window touches. A large cell is kept as several."""

        def spans(part: slice, cell: int, length: int, side: int) -> Iterator[tuple[int, int]]:
            for first in range(part.start - part.start % cell, part.stop, cell):
                end, skipped = min(first + cell, length), max(0, part.start - first) // side * side
                for start in range(first + skipped, min(end, part.stop), side):
                    yield start, min(side, end - start)

        # The wider a scene of strips, the fewer rows its cells have, so their pieces grow wider.
        usual_bytes = min(self._cell[0], _PIECE_SIDE) * _PIECE_SIDE * self._pixel_bytes
        sides = _PIECE_SIDE, _PIECE_SIDE * max(1, _LEAST_PIECE_BYTES // usual_bytes)
        down, across = map(spans, window.slices, self._cell, self.shape[1:], sides)
        return (Window(r, c, height, width) for (r, height), (c, width) in product(down, across))

    def _batches(self, cells: list[tuple[int, int]]) -> list[Window]:
        """Neighbouring cells as rectangles, which a decoder can share between its threads."""
        rows, cols = self._cell
        most = max(1, BATCH_BYTES // (rows * cols * self._depth * self.dtype.itemsize))
        batches: list[Window] = []
        for _, group in groupby(enumerate(cells), lambda item: (item[1][0], item[1][1] - item[0])):
            run = [cell for _, cell in group]
            for start in range(0, len(run), most):
                new = Window(*run[start], 1, min(most, len(run) - start))
                last = batches[-1] if batches else new
                continues = (last.bottom, last.col, last.width) == (new.row, new.col, new.width)
                if continues and last.pixels + new.pixels <= most:
                    new = batches.pop()._replace(height=last.height + 1)
                batches.append(new)
        scaled = (Window(r * rows, c * cols, h * rows, w * cols) for r, c, h, w in batches)
        return [batch.intersection(self.extent) for batch in scaled]

    def _keep(self, batch: Window) -> dict[tuple[int, int, int], _Piece]:
        count, store = self.shape[0], self.store
        pieces = [
            _Piece(part, [store.allocate((count, *part[2:]), dtype) for dtype in self._types])
            for part in self._cut(batch)
        ]
        fitting = BATCH_BYTES // (batch.pixels * self._depth * self.dtype.itemsize)
        step = self._depth * max(1, fitting)
        for first in range(0, count, step):
            bands = slice(first, min(first + step, count))
            values = self._decode(bands, batch)
            decoded = [np.ma.getdata(values)]
            if self._has_mask:
                decoded.append(np.ma.getmaskarray(values))
            for piece in pieces:
                for layer, source in zip(piece.layers, decoded, strict=True):
                    store.fill(layer, bands, piece.window.relative_to(batch).crop(source))
        kept = {(id(self), piece.window.row, piece.window.col): piece for piece in pieces}
        store.pieces.update(kept)
        return kept

    def close(self) -> None:
        self.store.clear()
        super().close()


class _SomeBands(DecodedCube):
    """Those bands that are decoded with the chosen ones. The others are never fetched."""

    def __init__(self, whole: DecodedCube, bands: tuple[int, ...]) -> None:
        shape, self._whole, self._bands = (len(bands), *whole.shape[1:]), whole, bands
        super().__init__(
            whole.name, shape, whole.dtype, Metadata(), (), block=whole.block, depth=whole._depth
        )
        self.store, self._decoding = whole.store, whole._decoding
        self._types, self._cell = whole._types, whole._cell

    def _decode(self, bands: slice, window: Window) -> Array:
        chosen = np.array(self._bands[bands])
        runs = np.split(chosen, np.flatnonzero(np.diff(chosen) > 1) + 1)
        parts = [self._whole._decode(slice(int(r[0]), int(r[-1]) + 1), window) for r in runs]
        join = np.ma.concatenate if self._has_mask else np.concatenate
        return parts[0] if len(parts) == 1 else join(parts)

    def _rest(self) -> None:
        self._whole._rest()
