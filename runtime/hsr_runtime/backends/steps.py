"""A tile's way round the network, on any processor.

stored pixels -> prepare -> network -> finish and encode -> stored pixels
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hsr_runtime.backends.tables import Tables
from hsr_runtime.errors import BackendError
from hsr_runtime.kernels.pixels import deblur, fills, gains, levels, prepare, stencils
from hsr_runtime.kernels.pixels.balance import SCRATCH_SETS, find_balance
from hsr_runtime.kernels.pixels.copying import Scratch, bordered, copy, mirror
from hsr_runtime.kernels.pixels.encode import Target
from hsr_runtime.kernels.pixels.finish import Means, Sources, correct, finish
from hsr_runtime.kernels.pixels.launch import Processor
from hsr_runtime.kernels.tensor import Tensor
from hsr_runtime.resample import BICUBIC_REACH
from hsr_runtime.scene.nodata import FILL_REACH, SIDE_WEIGHT
from hsr_runtime.scene.precision import is_wide
from hsr_runtime.scene.tiles import TileJob, TileSettings, TileWindows, finish_margin
from hsr_runtime.windows import Window

BACK_PROJECTED_BANDS = 32
"""Bands whose results wait in float32 at a time."""


class GuardedKeys(NamedTuple):
    """Of the pixels that the network sees."""

    plain: Tensor
    levels: Tensor
    structure: gains.Structure

    @classmethod
    def of(
        cls, processor: Processor, values: Tensor, windows: TileWindows, tables: Tables, most: int
    ) -> "GuardedKeys":
        near = windows.seen.grown(levels.LEVEL_REACH, windows.read)
        plain = bordered(
            processor, "plain keys", (tables.mix.shape[1], *near[2:]), levels.LEVEL_REACH
        )
        prepare.project(processor, values.crop(near.relative_to(windows.read)), tables.keys, plain)
        mirror(processor, plain, levels.LEVEL_REACH)
        plain = plain.crop(windows.seen.relative_to(near))
        found = levels.find_levels(processor, plain, most)
        return cls(plain, found, gains.find_structure(processor, plain))


class Finishable(NamedTuple):
    """The finish step's sources for `area`, which has a margin round the part that they serve."""

    sources: Sources
    area: Window


@dataclass(frozen=True)
class PreparedTile:
    """A tile's values on a processor, from which come its keys and its result."""

    windows: TileWindows
    tables: Tables
    settings: TileSettings
    stored: prepare.Stored
    values: Tensor
    sharp: Tensor | None
    """Where a blur is corrected, the keys and the bicubic image come from these instead."""
    depth: Tensor | None
    guarded: GuardedKeys | None

    @classmethod
    def of(
        cls, processor: Processor, job: TileJob, settings: TileSettings, tables: Tables
    ) -> "PreparedTile":
        stored, guards = settings.decoding.put(processor, job.stored), tables.guards
        shape, sharp, depth, keys = (tables.mix.shape[0], *job.windows.read[2:]), None, None, None
        _check_shape("pixels", stored.pixels, shape)
        values = bordered(
            processor, "values", shape, deblur.RADIUS if tables.deblurring else BICUBIC_REACH
        )
        if stored.can_have_gaps or guards:
            depth = bordered(processor, "depth", shape, BICUBIC_REACH, np.uint8)
        prepare.decode(processor, stored, tables.keys.mean, values, depth)
        if depth is not None:
            if guards:
                fills.mark_fills(processor, values, depth, guards.fills, tables.keys)
            prepare.fill(processor, values, depth, FILL_REACH, SIDE_WEIGHT if guards else 1)
        if tables.deblurring:
            sharp, values = deblur.deblur(
                processor, values, depth, tables.deblurring, tables.pedestal
            )
            mirror(processor, sharp, BICUBIC_REACH)
        mirror(processor, values, BICUBIC_REACH)
        if guards and depth:
            mirror(processor, depth, BICUBIC_REACH)
            keys = GuardedKeys.of(
                processor, sharp or values, job.windows, tables, guards.largest_key
            )
        return cls(job.windows, tables, settings, stored, values, sharp, depth, keys)

    def part(self, planes: Tensor, window: Window) -> Tensor:
        return planes.crop(window.relative_to(self.windows.read))

    def make_keys(self, processor: Processor, keys: Tensor) -> None:
        seen = self.part(self.sharp or self.values, self.windows.seen)
        _check_shape("keys", keys, (self.tables.mix.shape[1], *seen.shape[1:]))
        if self.guarded:
            levels.apply_levels(processor, self.guarded.plain, self.guarded.levels, keys)
        else:
            prepare.project(processor, seen, self.tables.keys, keys)

    def find_sources(self, processor: Processor, detail: Tensor, window: Window) -> Finishable:
        """All that the result of `window` needs from the input's grid."""
        fine_size = self.windows.seen.scaled(self.tables.scale)[2:]
        _check_shape("detail", detail, (self.tables.mix.shape[1], *fine_size))
        area = window.grown(finish_margin(self.settings.back_project), self.windows.seen)
        return Finishable(self._sources(processor, detail, area), area)

    def make_result(
        self, processor: Processor, found: Finishable, window: Window, out: Tensor, broken: Tensor
    ) -> None:
        """Store the result of `window` in `out`. `broken` is set if any of it is not finite."""
        tables = self.tables
        _check_shape("result", out, (tables.mix.shape[0], *window.scaled(tables.scale)[2:]))
        by_rows = out
        if out.strides[2] != out.dtype.itemsize:
            by_rows = bordered(processor, "by rows", out.shape, 8, out.dtype)
        target = Target(by_rows, tables.zero, self._depth(window), tables.marks, broken)
        sources = found.sources.crop(window.relative_to(found.area))
        means = Means.FREE if sources.rates is None else Means.BALANCED
        finish(processor, sources, target, Means.EXACT if self.settings.conserve else means)
        if self.guarded:
            stored = self.stored.crop(window.relative_to(self.windows.read))
            flat = sources.values if is_wide(stored.pixels.dtype) else None
            fills.restore(processor, stored, flat, target)
        if by_rows is not out:
            copy(processor, by_rows, out)

    def _depth(self, window: Window) -> Tensor | None:
        return None if self.depth is None else self.part(self.depth, window)

    def _sources(self, processor: Processor, detail: Tensor, area: Window) -> Sources:
        """All that is found on the input's grid. It is wrong within the margin of a cut."""
        tables, within = self.tables, area.relative_to(self.windows.seen)
        values, detail = self.part(self.values, area), detail.crop(within.scaled(self.tables.scale))
        sharp = self.sharp and self.part(self.sharp, area)
        sources = Sources(values, detail, tables.mix, tables.pedestal, tables.faint, smooth=sharp)
        if not (self.guarded and tables.guards and self.depth):
            return self._back_projected(processor, sources)
        level = self.guarded.levels.crop(within)
        structure = gains.Structure(*(each.crop(within) for each in self.guarded.structure))
        weights, means = stencils.fit_stencils(processor, detail, level, structure.fine)
        scratch = Scratch(processor, values.shape, SCRATCH_SETS)
        predicted, gain = gains.find_gains(
            processor, sharp or values, structure, level, tables.mix, tables.guards.gains, scratch
        )
        sources = sources._replace(detail=weights, predicted=predicted, gains=gain)
        sources = self._back_projected(processor, sources)
        if self.settings.conserve:
            return sources
        depth = self.part(self.depth, area)
        return find_balance(processor, sources, means, tables.guards.ceilings, depth, scratch)

    def _back_projected(self, processor: Processor, sources: Sources) -> Sources:
        """If asked, enlarge other planes, so that the result shrinks nearer to the values."""
        if not self.settings.back_project:
            return sources
        (count, *size), scale = sources.values.shape, self.tables.scale
        corrected, border = (
            bordered(processor, "corrected", (count, *size), BICUBIC_REACH),
            BICUBIC_REACH * scale,
        )
        for first in range(0, count, BACK_PROJECTED_BANDS):
            bands = slice(first, first + BACK_PROJECTED_BANDS)
            some = sources.of_bands(bands)
            fine = bordered(
                processor, "fine", (some.mix.shape[0], *sources.detail.shape[1:]), border
            )
            finish(processor, some, Target(fine), Means.FREE)
            mirror(processor, fine, border)
            given = some.smooth or some.values
            correct(processor, given, fine, self.tables.shrinking, corrected[bands])
        mirror(processor, corrected, BICUBIC_REACH)
        return sources._replace(smooth=corrected)


def _check_shape(name: str, tensor: Tensor, shape: tuple[int, ...]) -> None:
    """Kernels trust their operands."""
    if tensor.shape != shape:
        raise BackendError(f"a tile's {name} must be {shape}, not {tensor.shape}")


def check_finite(broken: Tensor) -> None:
    """`broken` is on the host, and its finish step has run."""
    if broken.on_host().any():
        raise BackendError(
            "a tile came out with NaN or infinite values: the model has diverged, or the scene's "
            "values are too large for float32"
        )
