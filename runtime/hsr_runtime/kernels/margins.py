"""A tile's halo is cropped in the end, so each layer can leave out what no later one will read."""

from collections.abc import Mapping
from typing import NamedTuple

from hsr_runtime.model.program import Program
from hsr_runtime.windows import Window

KEEP_PLACE = "PixelConv", "Channels", "ChannelMax", "MixBands", "Pack", "Regroup"
"""Steps whose result at a pixel depends on that pixel alone."""


class Margins(NamedTuple):
    """The pixels along each edge of an image that nothing needs."""

    top: int = 0
    left: int = 0
    bottom: int = 0
    right: int = 0

    @classmethod
    def around(cls, part: Window, height: int, width: int) -> "Margins":
        return cls(part.row, part.col, height - part.bottom, width - part.right)

    def inside(self, height: int, width: int) -> Window:
        rest = height - self.top - self.bottom, width - self.left - self.right
        return Window(self.top, self.left, *rest).intersection(Window(0, 0, height, width))

    def before(self, shuffle: int, reach: int = 0) -> "Margins":
        """Those of a convolution's input."""
        return Margins(*(max(0, margin // shuffle - reach) for margin in self))


def unneeded(program: Program, of_outputs: Margins) -> Mapping[str, Margins]:
    """The margins of every value that something reads."""
    margins = dict.fromkeys(program.outputs, of_outputs)
    for step in reversed(program.steps):
        made = margins.get(step.outputs[0], Margins())
        read = [made if step.op in (*KEEP_PLACE, "Conv") else Margins()] * len(step.reads)
        if step.op == "Conv":
            read[0] = made.before(step.settings["shuffle"], step.settings["taps"] // 2)
        if step.op == "Unpack":
            read[0] = made.before(step.settings.get("shuffle", 1))
        for name, wanted in zip(step.reads, read, strict=True):
            margins[name] = Margins(*map(min, wanted, margins.get(name, wanted)))
    return margins
