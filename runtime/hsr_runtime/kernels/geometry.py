"""Layers that move pixels: between ONNX's layout and ours, and between resolutions."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import ClassVar

from hsr_runtime.kernels.code import Code, Int, Pointer
from hsr_runtime.kernels.layer import BLOCK, NARROWEST, Emit, Layer, Size
from hsr_runtime.kernels.winograd import weighted_sum
from hsr_runtime.windows import Window


@dataclass(frozen=True)
class _Moving(Layer):
    """Its units are the output's pixels."""

    by_pixel: ClassVar[bool] = False

    def units(self, part: Window) -> int:
        return part.pixels


@dataclass(frozen=True)
class Transposition(_Moving):
    """From planes (channels, bands, pixels) to an image, or back."""

    to_planes: bool

    @property
    def most_units(self) -> int:
        """Enough to fill several cache lines of each plane."""
        return max(super().most_units, 16 * BLOCK)

    def compute(self, code: Code, operands: Sequence[Pointer], emit: Emit) -> None:
        (layout,), source, target = self.sources, operands[0], code.operands.pointer_at(1)
        planes, image = (target, source) if self.to_planes else (source, target)
        area, together = (
            code.sizes.int_at(0) * code.sizes.int_at(1),
            min(NARROWEST, layout.channels),
        )
        with code.loop(layout.bands) as band, code.loop(layout.channels, together) as start:
            first = start.at_most(layout.channels - together)
            lines = [planes + ((first + i) * layout.bands + band) * area for i in range(together)]
            with code.loop(code.first + code.count, start=code.first) as pixel:
                for i, line in enumerate(lines):
                    pair = line + pixel, image + layout.place(pixel, band, first) + i
                    pair[not self.to_planes].store(pair[self.to_planes].load(1))


@dataclass(frozen=True)
class Shuffling(Transposition):
    """To planes `shuffle` times as fine, from an image whose channels are their subpixels."""

    shuffle: int

    def compute(self, code: Code, operands: Sequence[Pointer], emit: Emit) -> None:
        (layout,), planes, shuffle = self.sources, code.operands.pointer_at(1), self.shuffle
        height, width = code.sizes.int_at(0), code.sizes.int_at(1)
        with code.loop(code.first + code.count, start=code.first) as pixel:
            block = planes + (pixel + pixel // width * width * (shuffle - 1)) * shuffle
            with code.loop(layout.channels, shuffle**2) as first:
                for row in range(shuffle):
                    subpixels = operands[0] + layout.place(pixel, 0, first + row * shuffle)
                    line = block + (first * height + row * shuffle) * width
                    line.store(subpixels.load(shuffle))


@dataclass(frozen=True)
class _Resampling(_Moving):
    """Each result is a weighted sum of two rows and two columns. Borders repeat."""

    weights: ClassVar[tuple[float, float]]

    @abstractmethod
    def neighbours(self, index: Int) -> tuple[Int, Int]: ...

    def compute(self, code: Code, operands: Sequence[Pointer], emit: Emit) -> None:
        x, layout, lanes = operands[0], self.output, self.lanes(self.output)
        height, width, *_, across = (code.sizes.int_at(i) for i in range(6))
        weights = [down * right for down, right in product(self.weights, repeat=2)]
        with code.loop(code.first + code.count, start=code.first) as pixel:
            rows, columns = (
                [i.at_least(0).at_most(length - 1) for i in self.neighbours(index)]
                for index, length in ((pixel // across, height), (pixel % across, width))
            )
            corners = [x + layout.place(r * width + c, 0) for r, c in product(rows, columns)]
            with code.loop(layout.bands) as band, code.loop(layout.padded, lanes) as channel:
                values = [(at + layout.place(0, band, channel)).load(lanes) for at in corners]
                emit(pixel, band, channel, weighted_sum(zip(weights, values, strict=True)))


@dataclass(frozen=True)
class Halve(_Resampling):
    weights: ClassVar[tuple[float, float]] = 0.5, 0.5

    def output_size(self, *sources: Size) -> Size:
        ((height, width),) = sources
        return -(-height // 2), -(-width // 2)

    def neighbours(self, index: Int) -> tuple[Int, Int]:
        return 2 * index, 2 * index + 1


@dataclass(frozen=True)
class Double(_Resampling):
    """Bilinear, and cut to the size of its second source."""

    weights: ClassVar[tuple[float, float]] = 0.75, 0.25

    def output_size(self, *sources: Size) -> Size:
        return sources[1]

    def neighbours(self, index: Int) -> tuple[Int, Int]:
        return index // 2, index // 2 + index % 2 * 2 - 1
