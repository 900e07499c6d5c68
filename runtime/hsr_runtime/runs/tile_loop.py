"""The way of one scene through a backend: its survey, and then its tiles."""

import logging
import math
import traceback
from collections.abc import Collection, Generator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Protocol

import numpy as np

from hsr_runtime.arrays import Array, Floats
from hsr_runtime.backends import Backend
from hsr_runtime.cubes import Cube, to_chw
from hsr_runtime.cubes.layouts import parse_layout, stored_shape
from hsr_runtime.cubes.selection import BandChoice, select_bands
from hsr_runtime.cubes.views import Crop
from hsr_runtime.cubes.virtual import is_remote
from hsr_runtime.errors import CancelledError, InputError, OutOfMemoryError
from hsr_runtime.kernels.tensor import Tensor, cropped
from hsr_runtime.runs.plan import Options, Plan, make_plan
from hsr_runtime.runs.surveying import survey_scene
from hsr_runtime.scene.resident import ResidentCube
from hsr_runtime.scene.survey import Survey
from hsr_runtime.scene.tiles import Strip, TileJob, TileSettings
from hsr_runtime.system.memory import SMALLEST_TILE, available_memory
from hsr_runtime.system.properties import cached_property
from hsr_runtime.system.stopwatch import Stopwatch
from hsr_runtime.windows import Window

logger = logging.getLogger(__name__)


def chosen_bands(cube: Cube, choice: BandChoice) -> Cube:
    chosen = select_bands(cube, choice)
    if chosen is not cube and isinstance(cube, ResidentCube):
        raise InputError("bands cannot be chosen from an array on a GPU: index it first")
    return chosen


class BackendOwner(Protocol):
    """What can be sent to another process, and has a backend there."""

    backend: Backend
    tile: int | None


@dataclass(frozen=True)
class SceneRun:
    """One plan carried out on one backend. No work is done until its strips are asked for."""

    backend: Backend
    cube: Cube
    plan: Plan
    options: Options = field(default_factory=Options)
    """As they were asked for."""
    stopwatch: Stopwatch = field(default_factory=Stopwatch)
    _unfinished: dict[Window, Window] = field(default_factory=dict, init=False)
    """For each core, the part whose strips are yet to come."""

    @classmethod
    def of(cls, backend: Backend, cube: Cube, tile: int | None, options: Options) -> "SceneRun":
        chosen = chosen_bands(cube, options)
        return cls(backend, chosen, make_plan(backend, chosen, tile, options), options)

    def following(self, plan: Plan) -> "SceneRun":
        return replace(self, plan=plan)

    @property
    def pending(self) -> Collection[Window]:
        """While strips are coming, the cores whose last one has not."""
        return self._unfinished.keys()

    @cached_property
    def _surveyed(self) -> tuple[Survey, Floats | None]:
        plan = self.plan
        if not isinstance(plan.survey, Survey):
            with self.stopwatch.timing("survey"):
                whole = plan.survey == "whole"
                return survey_scene(
                    self.backend, self._surveyed_part(), whole, plan.plain, plan.blur
                )
        if plan.is_survey_given and plan.cores:
            plan.survey.warn_if_unlike(self.cube, plan.cores[0].middle(64))
        return replace(plan.survey, guards=None) if plan.plain else plan.survey, None

    def _surveyed_part(self) -> Cube:
        """A sample of a whole remote scene would fetch most of it, however small the window."""
        plan = self.plan
        if plan.survey == "whole" or not any(map(is_remote, self.cube.files)):
            return self.cube
        part = Window.around([plan.windows(core).read for core in plan.cores])
        return Crop(self.cube, part) if part.pixels > plan.spec.survey_side**2 else self.cube

    @cached_property
    def settings(self) -> TileSettings:
        """Asking for them surveys the scene, unless a survey was given."""
        plan, survey = self.plan, self._surveyed[0]
        decoding, encoding = survey.decoding(self.cube), plan.encoding
        if encoding.dtype != self.cube.dtype:
            encoding.check_keeps(survey.bands.mean + decoding.zero, survey.bands.spread, self.cube)
        options = plan.back_project, plan.layout, plan.conserve, plan.spec.blur
        return TileSettings(survey, decoding, encoding, *options)

    def place(self, window: Window) -> Window:
        """Where some of the scene's pixels go in the result."""
        return window.relative_to(self.plan.window).scaled(self.plan.spec.scale)

    def into_array(self, layout: str, out: Array | None = None) -> Array:
        """Do all the tiles into `out`, or into a new array with that layout."""
        shape = stored_shape(self.plan.output_shape, parse_layout(layout))
        dtype = self.plan.encoding.dtype
        if out is None:
            if (size := math.prod(shape) * dtype.itemsize) > available_memory():
                raise OutOfMemoryError(
                    f"the result takes {size / 1e9:.1f} GB, more than is free: use upscale_file, "
                    "tiles, or a memory map as `out`"
                )
            out = np.empty(shape, dtype)
        elif not out.flags.writeable:
            raise InputError(f"`out` must be a writable {dtype} array of shape {shape}")
        self.fill(to_chw(np.ma.getdata(out), layout), layout)
        return out

    def fill(self, out: Array | Tensor, layout: str) -> None:
        """Do all the tiles into `out`, which is a view, bands first, of an array with `layout`."""
        shape, dtype, order = self.plan.output_shape, self.plan.encoding.dtype, parse_layout(layout)
        if (out.shape, out.dtype) != (shape, dtype):
            given = stored_shape((out.shape[0], out.shape[1], out.shape[2]), order)
            raise InputError(
                f"`out` must be a writable {dtype} array of shape {stored_shape(shape, order)}, "
                f"not {out.dtype} {given}"
            )
        for _ in self.strips(out):
            pass

    def strips(self, out: Array | Tensor | None = None) -> Generator[Strip, None, None]:
        """Do the plan's tiles, in any order, and straight into `out` if there is one."""
        plan, unfinished = self.plan, self._unfinished
        report, total = self.options.get("progress") or (lambda *_: None), plan.window.pixels
        done = total - sum(core.intersection(plan.window).pixels for core in plan.cores)
        report(done, total)
        self._stop_if_cancelled()
        settings = self.settings
        while True:
            unfinished.clear()
            unfinished.update({core: core.intersection(plan.window) for core in plan.cores})
            try:
                with (
                    closing(self._read_ahead(plan, out)) as jobs,
                    closing(self.backend.upscale_tiles(jobs, settings)) as strips,
                ):
                    for strip in self.stopwatch.each("compute", strips):
                        self._strike_off(strip)
                        yield strip
                        done += strip.window.pixels
                        if strip.is_last:
                            report(done, total)
                        if unfinished:
                            self._stop_if_cancelled()
                return
            except (OutOfMemoryError, MemoryError) as error:
                plan = self._with_halved_tiles(plan, error)

    def _strike_off(self, strip: Strip) -> None:
        core, done = strip.job.windows.core, strip.window
        if strip.is_last:
            del self._unfinished[core]
            return
        rest = self._unfinished[core]
        is_rows = done.width == rest.width
        beyond = rest._replace(row=done.bottom) if is_rows else rest._replace(col=done.right)
        self._unfinished[core] = beyond.intersection(rest)

    def _job(self, plan: Plan, core: Window, out: Array | Tensor | None) -> TileJob:
        windows, cube, detail = plan.windows(core), self.cube, self._surveyed[1]
        with self.stopwatch.timing("read"):
            stored = (cube.view if isinstance(cube, ResidentCube) else cube.read)(windows.read)
        if detail is not None:
            detail = windows.seen.scaled(plan.spec.scale).crop(detail)
        if out is not None:
            out = cropped(out, self.place(windows.wanted))
        return TileJob(windows, stored, detail, out)

    def _read_ahead(self, plan: Plan, out: Array | Tensor | None) -> Generator[TileJob, None, None]:
        if len(plan.cores) < 2:
            yield from (self._job(plan, core, out) for core in plan.cores)
            return
        with ThreadPoolExecutor(1, "hsr-read") as reader:
            ahead = reader.submit(self._job, plan, plan.cores[0], out)
            for core in plan.cores[1:]:
                job, ahead = ahead.result(), reader.submit(self._job, plan, core, out)
                yield job
            yield ahead.result()

    def _with_halved_tiles(self, plan: Plan, error: Exception) -> Plan:
        # The failed tile's arrays would live on in these frames, until the collector next ran.
        traceback.clear_frames(error.__traceback__)
        largest = max(max(core[2:]) for core in self._unfinished)
        if largest <= SMALLEST_TILE:
            raise OutOfMemoryError(
                f"out of memory even with {largest}-pixel tiles: free some, or use a smaller model"
            ) from error
        tile = max(SMALLEST_TILE, min(largest // 2 + plan.spec.size_multiple, largest - 1))
        logger.warning("out of memory: trying again with %d-pixel tiles", tile)
        return plan.recut(self._unfinished.values(), tile)

    def _stop_if_cancelled(self) -> None:
        if (cancel := self.options.get("cancel")) is not None and cancel.is_set():
            raise CancelledError(f"the upscaling of {self.cube.name} was cancelled")
