"""Tiles through one GPU. Only stored pixels cross the bus, and the host only copies them.

Each batch, and each strip of a result, has a channel and a sleeping thread to itself:

    batch 0   upload, prepare | network | guards | strips: finish and encode, download, copy
    batch 1                     upload, prepare | network | guards | strips: ...
"""

import logging
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import NamedTuple

import numpy as np

from hsr_runtime.arrays import Floats
from hsr_runtime.backends.gpu.channel import Channel, Turn
from hsr_runtime.backends.gpu.device import Device
from hsr_runtime.backends.gpu.model import GpuModel
from hsr_runtime.backends.gpu.runner import GraphRunner
from hsr_runtime.backends.proofs import prove_against_cpu, prove_steps
from hsr_runtime.backends.scheduling import Finishing, cut_strips, destination
from hsr_runtime.backends.steps import Finishable, PreparedTile, check_finite
from hsr_runtime.backends.tables import Tables
from hsr_runtime.errors import BackendError, OutOfMemoryError
from hsr_runtime.kernels.tensor import Tensor
from hsr_runtime.model.signatures import CHECKSUM, LaunchShape
from hsr_runtime.scene.tiles import Strip, TileJob, TileSettings
from hsr_runtime.system.cores import usable_cores
from hsr_runtime.windows import Window

logger = logging.getLogger(__name__)

LARGEST_STRIP, PINNED_BYTES = 64 << 20, 288 << 20
"""A strip's copy must far outlast its calls, but all those on their way are pinned at once."""


class Delivery(NamedTuple):
    """How the results of a backend's GPUs reach the host."""

    strips: int
    """How many are on their way at once."""
    copying: Turn

    @classmethod
    def by(cls, threads: int) -> "Delivery":
        # More copies at once would only wait for each other's memory traffic, each on a busy core.
        return cls(threads + 1, threading.Semaphore(min(threads, max(1, usable_cores() // 2))))

    @property
    def strip_bytes(self) -> int:
        return min(LARGEST_STRIP, PINNED_BYTES // self.strips)


class ChannelPool:
    """There are as many channels as have ever been needed at once, so nobody waits for one."""

    def __init__(self, device: Device, *, urgent: bool = False) -> None:
        self._device, self._urgent = device, urgent
        self._idle: list[Channel] = []
        self._lock = threading.Lock()

    @contextmanager
    def lent(self) -> Iterator[Channel]:
        with self._lock, self._device.current():
            channel = self._idle.pop() if self._idle else Channel(self._device, urgent=self._urgent)
        try:
            yield channel
        finally:
            self._idle.append(channel)

    @contextmanager
    def working(self) -> Iterator[Channel]:
        with self.lent() as channel, using(channel):
            yield channel

    @property
    def idle_bytes(self) -> int:
        return sum(channel.memory.size for channel in list(self._idle))

    def release(self) -> None:
        with self._lock, self._device.current():
            for channel in list(self._idle):
                channel.memory.release()


@contextmanager
def using(channel: Channel) -> Iterator[None]:
    """With its device current. After a failure, nothing is left running."""
    with channel.device.current():
        try:
            yield
        except BaseException as error:
            channel.stream.drain()
            if isinstance(error, OutOfMemoryError):
                channel.memory.release()
            raise


class Gpu:
    def __init__(self, device: Device, model: GpuModel, delivery: Delivery) -> None:
        self.device, self._model, self._delivery = device, model, delivery
        self.tiles, self._strips = ChannelPool(device), ChannelPool(device, urgent=True)
        self._overflowed = False
        self._proven_steps: set[object] = set()
        with device.current():
            graphs = {("survey", "fp32"), ("tile", "fp32"), ("tile", model.precision)}
            self._runners = {graph: GraphRunner(device, model, *graph) for graph in graphs}

    def prove(self) -> None:
        """Load what every scene needs, and raise unless it passes the probe."""
        with self.tiles.working() as channel:
            prove_steps(channel, self._model.probe, str(self.device))
            self._prove_delivery(channel)
        if self._model.spec.has_pools:
            self._runners["survey", "fp32"].load()
        self._runners["tile", self._model.precision].load()

    def _prove_delivery(self, channel: Channel) -> None:
        planes, window = np.arange(36, dtype=np.float32).reshape(3, 3, 4), Window(1, 2, 3, 4)
        target, expected = channel.pinned.tensor("proof", (3, 5, 7)).on_host(), np.zeros((3, 5, 7))
        target[...], window.crop(expected)[...] = 0, planes
        channel.deliver(channel.put("stored", planes), window.crop(target))
        if not np.array_equal(target, expected):
            raise BackendError(f"{self.device} copies memory wrongly: update its driver")

    def prove_settings(self, stored: np.dtype, settings: TileSettings) -> None:
        """Each mix of types and options has kernels of its own."""
        marks = settings.decoding.nodata is None, settings.encoding.nodata is None
        kernels = stored, settings.encoding.dtype, marks, settings.kernel_choices
        if kernels not in self._proven_steps:
            with self.tiles.working() as channel:
                scale = self._model.spec.scale
                prove_against_cpu(channel, stored, settings, scale, str(self.device))
            self._proven_steps.add(kernels)

    @property
    def reusable_bytes(self) -> int:
        graphs = sum(runner.channel.memory.size for runner in self._runners.values())
        return graphs + self.tiles.idle_bytes + self._strips.idle_bytes

    def release_idle(self) -> None:
        self.tiles.release()
        self._strips.release()
        for runner in self._runners.values():
            runner.release()

    def run_graph(self, role: str, inputs: Mapping[str, Floats]) -> dict[str, Floats]:
        """From host to host."""
        shape = LaunchShape.of(inputs["keys"].shape)
        with self.tiles.working() as channel:
            sent = {n: channel.put(n, np.ascontiguousarray(a, "f4")) for n, a in inputs.items()}
            if role == "tile":
                outputs = {"detail": self._detail(channel, sent, shape, tuned=False)}
            else:
                outputs = self._runners[role, "fp32"].run(sent, shape, channel)
            return {name: channel.get(tensor) for name, tensor in outputs.items()}

    def _detail(
        self, channel: Channel, inputs: Mapping[str, Tensor], shape: LaunchShape, tuned: bool
    ) -> Tensor:
        """What overflows in fp16 is done again in fp32."""
        runner = self._runners["tile", self._model.precision]
        outputs = runner.run(inputs, shape, channel, tuned=tuned)
        checksums = channel.get(outputs[CHECKSUM]) if CHECKSUM in outputs else np.zeros(0)
        for index in np.flatnonzero(~np.isfinite(checksums)).tolist():
            if not self._overflowed:
                self._overflowed = True
                logger.warning("a tile overflowed fp16: such tiles are run again in fp32")
            one = {**inputs, "keys": inputs["keys"][index : index + 1]}
            again = self._runners["tile", "fp32"].run(one, shape._replace(images=1), channel)
            channel.stream.copy(again["detail"], outputs["detail"][index])
            channel.wait()
        return outputs["detail"]

    def start(
        self,
        batch: Sequence[TileJob],
        settings: TileSettings,
        shape: LaunchShape,
        tuned: bool,
        lease: ExitStack,
    ) -> list[Finishing]:
        """Prepare jobs of one shape, and find their detail. It stays on the GPU."""
        spec, channel = self._model.spec, lease.enter_context(self.tiles.lent())
        with using(channel):
            tables = Tables.of(channel, settings, spec.scale)
            own = [channel.named(f"{index} ") for index in range(len(batch))]
            tiles = [PreparedTile.of(own[i], job, settings, tables) for i, job in enumerate(batch)]
            if (known := batch[0].detail) is not None:
                details = channel.put("known detail", np.asarray(known, np.float32)[None])
            else:
                keys = channel.empty("keys", (len(batch), spec.bands, *shape[1:]))
                for index, tile in enumerate(tiles):
                    tile.make_keys(channel, keys[index])
                context = channel.put("context", np.ascontiguousarray(settings.survey.context))
                details = self._detail(channel, {"keys": keys, "context": context}, shape, tuned)
            # Once for each tile, so that a strip takes the host only two or three launches.
            found = [
                tile.find_sources(own[index], details[index], tile.windows.wanted)
                for index, tile in enumerate(tiles)
            ]
            channel.wait()
        return [
            partial(self._finish, job, settings, tile, sources, strip)
            for job, tile, sources in zip(batch, tiles, found, strict=True)
            for strip in cut_strips(job, settings, spec.scale, 1, self._delivery.strip_bytes)
        ]

    def _finish(
        self,
        job: TileJob,
        settings: TileSettings,
        tile: PreparedTile,
        found: Finishable,
        strip: Window,
    ) -> Strip:
        pixels = destination(job, settings, strip, self._model.spec.scale)
        with self._strips.working() as channel:
            broken = channel.pinned.tensor("broken", (1,))  # kernels can write to pinned memory
            broken.on_host()[...] = 0
            if isinstance(pixels, Tensor):
                tile.make_result(channel, found, strip, pixels, broken)
                channel.wait()
            else:
                result = channel.like("result", pixels)
                tile.make_result(channel, found, strip, result, broken)
                channel.deliver(result, pixels, self._delivery.copying)
            check_finite(broken)
        return Strip(job, strip, pixels)
