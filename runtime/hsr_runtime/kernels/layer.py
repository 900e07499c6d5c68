"""What all layers share: how an image lies in memory, and the elementwise steps that end a layer.

An image is (batch, pixels, bands, channels), with the channels rounded up to a whole vector and the
pixels to a whole block. What fills the spare places never reaches a real one.
"""

import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from hsr_runtime.arrays import Array, Floats
from hsr_runtime.kernels.code import Code, Index, Pointer, Vector
from hsr_runtime.kernels.compiler import Kernel, Registers
from hsr_runtime.kernels.margins import Margins
from hsr_runtime.windows import Window, round_up

NARROWEST = 8
"""Lanes in the narrowest vector."""
BLOCK = 6
"""Pixels whose sums are in registers at once."""
LINE = 16
"""Floats in a cache line."""
LINE_BYTES = 4 * LINE

Size = tuple[int, int]
Emit = Callable[[Index, Index, Index, Vector], None]
"""Takes a pixel, a band, a first channel, and the result there."""


class ChannelLayout(NamedTuple):
    """What each pixel of an image holds."""

    channels: int
    bands: int = 1

    @property
    def padded(self) -> int:
        return round_up(self.channels, NARROWEST)

    @property
    def floats(self) -> int:
        return self.bands * self.padded

    def place(self, pixel: Index, band: Index, channel: Index = 0) -> Index:
        return pixel * self.floats + (band * self.padded if self.bands > 1 else 0) + channel


class Epilogue(NamedTuple):
    """An elementwise step. Its operand is a number, another image, or a gate for each channel."""

    op: str
    number: float | None = None
    image: ChannelLayout | None = None
    gate: bool = False


def sigmoid(x: Vector) -> Vector:
    exponent = (x * -math.log2(math.e)).at_least(-120).at_most(120)
    # Adding this rounds to a whole number, and leaves it in the low bits as a biased exponent.
    magic = 1.5 * 2**23 + 127
    rounded = exponent + magic
    fraction = exponent - (rounded - magic)
    taylor = [math.log(2) ** n / math.factorial(n) for n in range(7)]
    power = fraction * taylor[-1] + taylor[-2]
    for coefficient in reversed(taylor[:-2]):
        power = power * fraction + coefficient
    return 1 / (power * rounded.bits_shifted_left(23) + 1)


BINARY: dict[str, Callable[[Vector, Vector], Vector]] = {
    "Add": lambda x, other: x + other,
    "Sub": lambda x, other: x - other,
    "SubFrom": lambda x, other: other - x,
    "Mul": lambda x, other: x * other,
    "LeakyRelu": lambda x, slope: x.at_least(x * slope),
    "PRelu": lambda x, slope: x.at_least(0) + x.at_most(0) * slope,
}
UNARY: dict[str, Callable[[Vector], Vector]] = {"Relu": lambda x: x.at_least(0), "Sigmoid": sigmoid}


def padded_to(array: Array, length: int) -> Array:
    """With zeros, along the last axis."""
    return np.pad(array, [*[(0, 0)] * (array.ndim - 1), (0, length - array.shape[-1])])


@dataclass(frozen=True)
class Layer(Kernel):
    """Its operands are its sources, its tables, those of its epilogue, and its output.

    Its sizes are the height and width of its first source, and then its `part`. A layer that
    works pixel by pixel is given operands that start at its first pixel.
    """

    registers: Registers
    sources: tuple[ChannelLayout, ...]
    epilogue: tuple[Epilogue, ...]

    by_pixel: ClassVar[bool] = True

    @property
    def output(self) -> ChannelLayout:
        return self.sources[0]

    @property
    def scratch(self) -> int:
        """Floats of working memory for each thread."""
        return 0

    def output_size(self, *sources: Size) -> Size:
        (size,) = set(sources)
        return size

    def part(self, source: Size, output: Size, unneeded: Margins) -> Window:
        """The pixels that it works through. Results elsewhere are left as they were."""
        return Window(0, 0, *output)

    def units(self, part: Window) -> int:
        """How many units of work one image is."""
        return round_up(part.pixels, BLOCK)

    @property
    def most_units(self) -> int:
        """As many units as one call should do, for the cache's sake."""
        widest = max(layout.floats for layout in (*self.sources, self.output))
        return min(max(24576 // widest // BLOCK, 1) * BLOCK, 96 * BLOCK)

    @property
    def table_floats(self) -> tuple[int, ...]:
        return ()

    def tables(self, *parameters: Floats) -> Sequence[Array]:
        """Its weights as the kernel reads them, each with a first axis of 1 or of the batch."""
        return parameters

    def lanes(self, *layouts: ChannelLayout) -> int:
        wide = self.registers.lanes
        return wide if all(layout.padded % wide == 0 for layout in layouts) else NARROWEST

    @abstractmethod
    def compute(self, code: Code, operands: Sequence[Pointer], emit: Emit) -> None:
        """Write the loops that `emit` every result. `operands` are the sources and tables."""

    def ends(self, code: Code) -> list[tuple[Pointer, ChannelLayout | None]]:
        """The operands of the epilogue and the output, each with its form if it is an image."""
        layouts = [*(step.image for step in self.epilogue if step.image or step.gate), self.output]
        first = len(self.sources) + len(self.table_floats)
        return [(code.operands.pointer_at(i), layout) for i, layout in enumerate(layouts, first)]

    def write(self, code: Code) -> None:
        own = len(self.sources) + len(self.table_floats)
        *operands, target = (pointer for pointer, _ in self.ends(code))

        def emit(pixel: Index, band: Index, channel: Index, x: Vector) -> None:
            others = iter(operands)
            for op, number, image, _ in self.epilogue:
                if op in UNARY:
                    x = UNARY[op](x)
                    continue
                if number is not None:
                    other = code.vector([number] * x.lanes)
                elif image is None:
                    other = (next(others) + channel).load(x.lanes)
                elif image.channels == 1:
                    other = (next(others) + image.place(pixel, band)).broadcast(x.lanes)
                else:
                    other = (next(others) + image.place(pixel, band, channel)).load(x.lanes)
                x = BINARY[op](x, other)
            (target + self.output.place(pixel, band, channel)).store(x)

        self.compute(code, [code.operands.pointer_at(index) for index in range(own)], emit)
