"""Running layers. Those in a stage go chunk by chunk, so what passes between them stays cached."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from hsr_runtime.arrays import Array, Floats
from hsr_runtime.kernels.buffers import Buffers, aligned
from hsr_runtime.kernels.compiler import compiled
from hsr_runtime.kernels.geometry import Transposition
from hsr_runtime.kernels.layer import BLOCK, LINE, ChannelLayout, Layer, Size
from hsr_runtime.kernels.margins import Margins
from hsr_runtime.kernels.threads import Call, Job, Operand, ThreadTeam
from hsr_runtime.system.properties import cached_property
from hsr_runtime.windows import round_up


def _image_floats(size: Size, layout: ChannelLayout) -> int:
    return round_up(math.prod(size), BLOCK) * layout.floats


class Image(NamedTuple):
    buffer: Floats
    batch: int
    size: Size
    layout: ChannelLayout

    @classmethod
    def new(cls, buffers: Buffers, batch: int, size: Size, layout: ChannelLayout) -> "Image":
        return cls(buffers.take(batch * _image_floats(size, layout)), batch, size, layout)

    @property
    def floats(self) -> int:
        """From one image of the batch to the next."""
        return _image_floats(self.size, self.layout)

    @property
    def pixels(self) -> Floats:
        """(batch, pixels, bands, channels), without the spare places."""
        shape = self.batch, -1, self.layout.bands, self.layout.padded
        padded = self.buffer[: self.batch * self.floats].reshape(shape)
        return padded[:, : math.prod(self.size), :, : self.layout.channels]

    def operand(self, by_pixel: bool) -> Operand:
        return Operand(self.buffer.ctypes.data, self.floats, self.layout.floats * by_pixel)


@dataclass
class Run:
    """One call of a program."""

    values: dict[str, Any]
    """Images, and arrays in ONNX's layout."""
    unneeded: Mapping[str, Margins]
    team: ThreadTeam
    threads: int
    buffers: Buffers

    def do(self, job: Job, scratch_floats: int) -> None:
        each = round_up(job.listing + scratch_floats, LINE)
        scratch = self.buffers.take(self.threads * each)
        self.team.run(job, scratch[: self.threads * each].reshape(self.threads, each))
        self.buffers.give_back(scratch)


def as_table(array: Array, floats: int) -> Floats:
    rows = np.ascontiguousarray(array, np.float32).reshape(len(array), floats)
    if rows.ctypes.data % (LINE * rows.itemsize) == 0:
        return rows
    table = aligned(rows.size).reshape(rows.shape)
    table[...] = rows
    return table


@dataclass
class Bound:
    """A layer, and the names of the images that it reads and makes."""

    layer: Layer
    sources: list[str]
    others: list[str | Callable[[Mapping[str, Any]], Sequence[Floats]]]
    """In the order of its operands: an image's name, or what gives some of its tables."""
    output: str

    def __post_init__(self) -> None:
        self.address = compiled(self.layer).address

    @property
    def images(self) -> list[str]:
        return [*self.sources, *(other for other in self.others if isinstance(other, str))]


@dataclass
class Stage:
    """One layer that reads neighbouring pixels, or several that go pixel by pixel on one grid."""

    layers: list[Bound]
    slots: dict[str, int] = field(default_factory=dict)
    """For each image that never leaves the stage, the slot where a thread keeps its chunk."""

    @property
    def by_pixel(self) -> bool:
        return self.layers[0].layer.by_pixel

    def keep_local(self, needed_later: set[str]) -> None:
        last_reader = {name: i for i, bound in enumerate(self.layers) for name in bound.images}
        holders: list[str] = []
        for i, bound in enumerate(self.layers):
            if self.by_pixel and bound.output not in needed_later:
                free = (s for s, name in enumerate(holders) if last_reader.get(name, 0) < i)
                slot = self.slots[bound.output] = next(free, len(holders))
                holders[slot : slot + 1] = [bound.output]

    @cached_property
    def _needs(self) -> tuple[int, int, int, int]:
        """The units in a chunk, and the floats in a slot, in all slots and in the scratch."""
        most = min(bound.layer.most_units for bound in self.layers)
        widest = max(b.layer.output.floats * (b.output in self.slots) for b in self.layers)
        scratch = max(bound.layer.scratch for bound in self.layers)
        slot = round_up(most * widest, LINE) + LINE
        return most, slot, slot * (max(self.slots.values(), default=0) + 1), scratch

    def __call__(self, run: Run) -> None:
        first, (most, slot_floats, per_thread, scratch) = self.layers[0], self._needs
        source: Image = run.values[first.sources[0]]
        size = first.layer.output_size(*(run.values[name].size for name in first.sources))
        local = run.buffers.take(run.threads * per_thread)
        tables: list[Floats] = []

        def image(name: str, expected: Size | None) -> Operand:
            if name in self.slots:
                return Operand(
                    local[self.slots[name] * slot_floats :].ctypes.data, 0, 0, per_thread
                )
            found: Image = run.values[name]
            if found.batch != source.batch or expected not in (None, found.size):
                raise ValueError(f"the image {name} has the wrong size")
            return found.operand(self.by_pixel)

        def table(values: Floats) -> Operand:
            if len(values) not in (1, source.batch):
                raise ValueError("a table is for another batch")
            tables.append(values)
            return Operand(values.ctypes.data, values.shape[1] * (len(values) > 1))

        calls = []
        for bound in self.layers:
            operands = [image(n, size if self.by_pixel else None) for n in bound.sources]
            for other in bound.others:
                if isinstance(other, str):
                    operands.append(image(other, size))
                else:
                    operands += map(table, other(run.values))
            if bound.output not in self.slots:
                made = Image.new(run.buffers, source.batch, size, bound.layer.output)
                run.values[bound.output] = made
            calls.append(Call(bound.address, [*operands, image(bound.output, size)]))
        part = first.layer.part(source.size, size, run.unneeded.get(first.output, Margins()))
        units, memory = first.layer.units(part), (dict(run.values), tables, local)
        run.do(Job(calls, (*source.size, *part), source.batch, units, most, memory), scratch)
        run.buffers.give_back(local)


def transpose(run: Run, layer: Transposition, planes: Floats, image: Image) -> None:
    operands = [Operand(planes.ctypes.data, planes[0].size), image.operand(by_pixel=False)]
    call = Call(compiled(layer).address, operands[::-1] if layer.to_planes else operands)
    sizes, units = image.size, math.prod(image.size)
    run.do(Job([call], sizes, image.batch, units, layer.most_units, (planes, image)), layer.scratch)
