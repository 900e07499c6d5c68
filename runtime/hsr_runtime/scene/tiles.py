"""What a backend is given, and what it gives back: stored pixels, and their windows."""

from dataclasses import dataclass
from typing import NamedTuple

from hsr_runtime.arrays import Array, Floats, Mask
from hsr_runtime.kernels.tensor import Tensor
from hsr_runtime.model.spec import BICUBIC, ModelSpec
from hsr_runtime.resample import BICUBIC_REACH
from hsr_runtime.scene.encoding import Encoding
from hsr_runtime.scene.nodata import FILL_REACH, Decoding
from hsr_runtime.scene.survey import Survey
from hsr_runtime.windows import Window, round_up

BACK_PROJECTION_REACH = 2 * BICUBIC_REACH
BALANCE_REACH = 2
"""How far away the blocks are whose detail decides a block's mean."""
LEVEL_REACH = 6
"""How far away the keys are that decide a key's level."""
READ_REACH = LEVEL_REACH + FILL_REACH + 1
"""How much more than the network sees is read. The last pixel shows whether a value repeats."""
DEBLUR_REACH = 6
"""How much more again, where a blur is corrected."""


def finish_margin(back_project: bool) -> int:
    """How many input pixels away the finish step still reads the detail."""
    return BALANCE_REACH + BACK_PROJECTION_REACH * back_project


def tile_halo(spec: ModelSpec, *, back_project: bool) -> int:
    """How far beyond a tile's core the network must see."""
    return round_up(spec.halo + finish_margin(back_project), spec.size_multiple)


def launch_side(tile: int, halo: int) -> int:
    """What a GPU's network sees of a tile of this side, in the eights that tensor cores take."""
    return round_up(tile + 2 * halo, 8)


class TileWindows(NamedTuple):
    """All are in the scene's input pixels, and each holds the one before."""

    wanted: Window
    """The part of the core that was asked for."""
    core: Window
    """What this tile answers for."""
    seen: Window
    """What the network sees."""
    read: Window
    is_usual: bool = False
    """Whether `seen` has the shape that the tiles of all large scenes have."""


@dataclass(frozen=True)
class Halo:
    """What is read round each tile of a scene."""

    scene: Window
    pixels: int
    multiple: int
    side: int | None = None
    """If given, the network sees this much of every tile: at an edge, it slides inward."""
    slides_within: Window | None = None
    deblurs: bool = False

    def around(self, core: Window, asked: Window) -> TileWindows:
        bounds = self.slides_within or self.scene
        needed = core.grown(self.pixels, bounds).relative_to(bounds)
        row, height = self._span(needed.row, needed.bottom, bounds.height)
        col, width = self._span(needed.col, needed.right, bounds.width)
        seen = Window(bounds.row + row, bounds.col + col, height, width)
        read = seen.grown(READ_REACH + DEBLUR_REACH * self.deblurs, self.scene)
        is_usual = self.side is not None and min(height, width) >= self.side
        return TileWindows(core.intersection(asked), core, seen, read, is_usual)

    def _span(self, start: int, stop: int, length: int) -> tuple[int, int]:
        start -= start % self.multiple
        if self.side is None:
            return start, stop - start
        size = max(self.side, stop - start)
        # The last tile must end with the scene, and still start on the network's grid.
        size = min(size + (length - size) % self.multiple, length)
        return min(start, length - size), size


@dataclass(frozen=True)
class TileSettings:
    """What all the tiles of a scene share."""

    survey: Survey
    decoding: Decoding
    encoding: Encoding
    back_project: bool = False
    layout: str = "chw"
    """The order in memory of results that have no `out`."""
    conserve: bool = False
    trained_blur: tuple[str, float] = BICUBIC

    @property
    def faint_bands(self) -> Mask | None:
        """Those that the guards must keep from being rounded away, if there are any."""
        guards, is_rounded = self.survey.guards, self.encoding.dtype.kind != "f"
        return guards.faint if guards and is_rounded and guards.faint.any() else None

    @property
    def kernel_choices(self) -> tuple[object, ...]:
        """All but the types that decides which kernels run."""
        guards = self.survey.guards
        guarded = guards and (guards.largest_key, len(guards.fills.spectra) > 0)
        absent = (
            self.survey.pedestal is None,
            self.survey.correction is None,
            self.faint_bands is None,
        )
        return self.back_project, self.conserve, guarded, absent


@dataclass(frozen=True)
class TileJob:
    """Self-contained, so that any thread, device or machine can do it."""

    windows: TileWindows
    stored: Array | Tensor
    """The pixels of `read`, as the cube holds them. They may be masked, or on a GPU."""
    detail: Floats | None = None
    """The detail of `seen`, where it is known already."""
    out: Array | Tensor | None = None
    """Where the result of `wanted` goes. Without it, each strip is a fresh array."""


class Strip(NamedTuple):
    """A finished part of a job. A job's strips come in order, and cover what is wanted."""

    job: TileJob
    window: Window
    pixels: Array | Tensor
    """(bands, scale x height, scale x width), in the stored type."""

    @property
    def on_host(self) -> Array:
        """The pixels of a job with no `out` on a GPU."""
        assert not isinstance(self.pixels, Tensor)
        return self.pixels

    @property
    def is_last(self) -> bool:
        wanted = self.job.windows.wanted
        return (self.window.bottom, self.window.right) == (wanted.bottom, wanted.right)
