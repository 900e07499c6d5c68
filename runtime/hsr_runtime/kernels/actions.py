"""Each step of a program as something to run, with its weights laid out and its kernel compiled.

Every size that a kernel relies on is worked out or checked here, never taken from the file.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from hsr_runtime.arrays import Array, Floats
from hsr_runtime.kernels.compiler import Registers, compiled
from hsr_runtime.kernels.convolutions import Conv, PixelConv
from hsr_runtime.kernels.geometry import Double, Halve, Shuffling, Transposition
from hsr_runtime.kernels.layer import BINARY, UNARY, ChannelLayout, Epilogue, Layer, padded_to
from hsr_runtime.kernels.pixelwise import ChannelMax, Channels, MixBands
from hsr_runtime.kernels.stages import Bound, Image, Run, Stage, as_table, transpose
from hsr_runtime.model.program import Step
from hsr_runtime.system.onnx_sessions import cpu_runner

LAYERS: dict[str, Callable[..., Layer]] = {
    kind.__name__: kind for kind in (Conv, PixelConv, Channels, ChannelMax, MixBands, Halve, Double)
}
Action = Callable[[Run], None]


def _setting(value: Any, least: int = 1) -> Any:
    if isinstance(value, list):
        return tuple(_setting(part, least=0) for part in value)
    if not isinstance(value, int) or value < least:
        raise ValueError(f"{value!r} cannot be a size")
    return value


def _fits(operand: ChannelLayout, result: ChannelLayout) -> bool:
    return all(size in (1, full) for size, full in zip(operand, result, strict=True))


class Actions:
    """Takes a program's steps in order."""

    def __init__(self, constants: Mapping[str, Array], threads: int, registers: Registers) -> None:
        self._constants, self._threads, self._registers = constants, threads, registers
        self._layouts: dict[str, ChannelLayout] = {}

    def of(self, step: Step) -> Action:
        if not self._layouts.keys().isdisjoint(step.outputs):
            raise ValueError(f"{step.outputs} is made twice")
        if step.op in LAYERS:
            return Stage([self._bound(step)])
        others = {
            "Onnx": self._onnx,
            "Pack": self._pack,
            "Unpack": self._unpack,
            "Regroup": self._regroup,
            "Pool": self._pool,
        }
        return others[step.op](step)

    def _bound(self, step: Step) -> Bound:
        sources = [name for name in step.inputs if name in self._layouts]
        epilogue = tuple(self._epilogue(*each) for each in step.epilogue)
        layouts = tuple(self._layouts[name] for name in sources)
        settings = {name: _setting(value) for name, value in step.settings.items()}
        layer = LAYERS[step.op](self._registers, layouts, epilogue, **settings)
        made = self._layouts[step.outputs[0]] = layer.output

        def weights(*parameters: Floats) -> list[Floats]:
            tables = zip(layer.tables(*parameters), layer.table_floats, strict=True)
            return [as_table(*each) for each in tables]

        def gate(values: Floats) -> list[Floats]:
            each = np.broadcast_to(values.reshape(len(values), -1), (len(values), made.channels))
            return [as_table(padded_to(each, made.padded), made.padded)]

        others: list[Any] = [self._tables(weights, step.inputs[len(sources) :])]
        for (_, name), (_, _, layout, is_gate) in zip(step.epilogue, epilogue, strict=True):
            if layout and not _fits(layout, made):
                raise ValueError(f"{name} does not fit {step.outputs[0]}")
            if layout or is_gate:
                others.append(name if layout else self._tables(gate, [str(name)]))
        return Bound(layer, sources, others, step.outputs[0])

    def _epilogue(self, op: str, operand: str | float | None) -> Epilogue:
        if op not in (UNARY if operand is None else BINARY):
            raise ValueError(f"no step is {op} with {operand}")
        if isinstance(operand, str):
            return Epilogue(op, image=self._layouts.get(operand), gate=operand not in self._layouts)
        return Epilogue(op, number=operand)

    def _tables(
        self, prepare: Callable[..., Sequence[Floats]], names: Sequence[str]
    ) -> Callable[[Mapping[str, Any]], Sequence[Floats]]:
        """Constant tables are prepared once, and others in each run."""
        if all(name in self._constants for name in names):
            ready = prepare(*(self._constants[name] for name in names))
            return lambda _: ready
        return lambda values: prepare(*(values[name] for name in names))

    def _onnx(self, step: Step) -> Action:
        # Each fragment has threads of its own, and most only make a few gates.
        threads = self._threads if step.settings["on_images"] else 1
        runner = cpu_runner(self._constants[step.settings["graph"]].tobytes(), threads)
        return lambda run: run.values.update(runner({n: run.values[n] for n in step.inputs}))

    def _transposition(self, layout: ChannelLayout, *, to_planes: bool) -> Transposition:
        layer = Transposition(self._registers, (layout,), (), to_planes)
        compiled(layer)
        return layer

    def _pack(self, step: Step) -> Action:
        (source,), (made,) = step.inputs, step.outputs
        layout = self._layouts[made] = ChannelLayout(*map(_setting, step.settings["axes"]))
        layer = self._transposition(layout, to_planes=False)

        def pack(run: Run) -> None:
            planes: Array = np.ascontiguousarray(run.values[source], np.float32)
            if list(planes.shape[1:-2]) != step.settings["axes"] or not planes.size:
                raise ValueError(f"{source} cannot have the shape {planes.shape}")
            image = run.values[made] = Image.new(
                run.buffers, len(planes), planes.shape[-2:], layout
            )
            transpose(run, layer, planes, image)

        return pack

    def _unpack(self, step: Step) -> Action:
        (source,), (made,) = step.inputs, step.outputs
        layout, shuffle = self._layouts[source], _setting(step.settings.get("shuffle", 1))
        if shuffle == 1:
            layer = self._transposition(layout, to_planes=True)
        elif layout.bands == 1 and layout.channels % shuffle**2 == 0:
            compiled(layer := Shuffling(self._registers, (layout,), (), True, shuffle))
        else:
            raise ValueError(f"{source} cannot be shuffled by {shuffle}")

        def unpack(run: Run) -> None:
            image: Image = run.values[source]
            planes = np.empty((image.batch, *image.layout, *image.size), np.float32)
            transpose(run, layer, planes, image)
            size = (shuffle * side for side in image.size)
            run.values[made] = planes.reshape(image.batch, *step.settings["axes"], *size)

        return unpack

    def _regroup(self, step: Step) -> Action:
        def regroup(run: Run) -> None:
            planes = run.values[step.inputs[0]]
            shape = -1, *step.settings["axes"], *planes.shape[-2:]
            run.values[step.outputs[0]] = planes.reshape(shape)

        return regroup

    def _pool(self, step: Step) -> Action:
        def pool(run: Run) -> None:
            image: Image = run.values[step.inputs[0]]
            if step.settings["kind"] == "ReduceMax":
                pooled = image.pixels.max(axis=1)
            else:
                # Row by row, so that a large image's sum keeps its precision.
                rows = image.pixels.reshape(image.batch, *image.size, *image.layout[::-1]).sum(
                    axis=2
                )
                pooled = rows.sum(axis=1) / math.prod(image.size)
            shape = image.batch, *step.settings["axes"], 1, 1
            run.values[step.outputs[0]] = np.ascontiguousarray(pooled.swapaxes(1, 2)).reshape(shape)

        return pool
