"""What every GPU backend is: a model, and the GPUs that run it."""

import weakref
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from itertools import groupby, islice
from typing import Any

import numpy as np

from hsr_runtime.arrays import Floats
from hsr_runtime.backends.base import Backend, BackendOptions
from hsr_runtime.backends.gpu import presence
from hsr_runtime.backends.gpu.device import Device
from hsr_runtime.backends.gpu.device_cube import DeviceCube
from hsr_runtime.backends.gpu.model import GpuModel
from hsr_runtime.backends.gpu.pipeline import Delivery, Gpu
from hsr_runtime.backends.gpu.shapes import LARGEST_BATCH, batch_size, check_countable, tile_side
from hsr_runtime.backends.proofs import run_plain_steps
from hsr_runtime.backends.scheduling import Finishing, Start, run_in_order
from hsr_runtime.cubes import Cube
from hsr_runtime.errors import BackendError, InputError, OutOfMemoryError
from hsr_runtime.kernels.tensor import Tensor
from hsr_runtime.model.signatures import LaunchShape
from hsr_runtime.scene.tiles import Strip, TileJob, TileSettings
from hsr_runtime.system.cores import usable_cores

COPYING_THREADS = 8
"""Copying results is bound by the host's memory, which this many threads keep busy."""
BATCHES_AHEAD = 2
"""For each GPU: one in the network, and one on its way there."""


class GpuBackend(Backend):
    """Making one runs what every scene needs on the probe, so a dud fails at once."""

    wants_one_shape = True

    def __init__(self, model: GpuModel, options: BackendOptions) -> None:
        self.model, self.name, self.precision = model, model.name, model.precision
        self.spec, self.model_id = model.spec, model.model_id
        self.threads = options.threads or min(COPYING_THREADS, usable_cores())
        self._delivery = Delivery.by(self.threads)
        self.gpus: list[Gpu] = []
        self._is_cramped = False
        """Once memory has run out, tiles go one at a time."""
        with ExitStack() as owned:
            for gpu in self._open_gpus(options, owned):
                self.gpus.append(gpu)
                gpu.prove()
            self.parallel_tiles = len(self.gpus)
            # Beside those that copy, some threads sleep until the GPU has done their work.
            threads = self._delivery.strips + BATCHES_AHEAD * len(self.gpus)
            self._pool = owned.enter_context(ThreadPoolExecutor(threads, "hsr-gpu"))
            # Dropping a backend without closing it frees its GPUs too.
            self._release = weakref.finalize(self, owned.pop_all().close)

    def _open_gpus(self, options: BackendOptions, owned: ExitStack) -> Iterator[Gpu]:
        for index in presence.chosen_gpus(options.devices):
            device = Device(index)
            owned.callback(device.close)
            yield Gpu(device, self.model, self._delivery)

    def _live_gpus(self) -> list[Gpu]:
        if not self._release.alive:
            raise BackendError(f"this {self.name} backend is closed: make a new Upscaler")
        return self.gpus

    def largest_tile(self) -> int:
        def fitting(gpu: Gpu) -> int:
            free = gpu.device.free_memory() + gpu.reusable_bytes
            return min(self.model.largest_tile(gpu.device), tile_side(self.spec, free))

        return min(map(fitting, self._live_gpus()))

    def _run_graph(self, role: str, keys: Floats, step: int, **others: Floats) -> list[Floats]:
        gpu, parts = self._live_gpus()[0], []
        check_countable(role, LaunchShape.of(keys[:step].shape), self.spec)
        for first in range(0, len(keys), step):
            parts.append(gpu.run_graph(role, {"keys": keys[first : first + step], **others}))
        return [np.concatenate([part[name] for part in parts]) for name in sorted(parts[0])]

    def survey(self, keys: Floats) -> tuple[Floats, Floats]:
        if not self.spec.has_pools:
            return self._survey_without_pools(keys)
        context, detail = self._run_graph("survey", keys, 1)
        return context, detail

    def detail(self, keys: Floats, context: Floats) -> Floats:
        return self._run_graph("tile", keys, LARGEST_BATCH, context=context)[0]

    def finish(self, raw: Floats, detail: Floats, mix: Floats) -> Floats:
        with self._live_gpus()[0].tiles.working() as channel:
            return run_plain_steps(channel, raw, detail, mix)[1]

    def open_device_array(self, array: Any, layout: str) -> Cube:
        return DeviceCube(array, layout, self._gpu_numbered(array.__dlpack_device__()[1]))

    def _gpu_numbered(self, index: int) -> Gpu:
        for gpu in self._live_gpus():
            if gpu.device.index == index:
                return gpu
        raise InputError(f"the array is on GPU {index}: give the Upscaler devices=[{index}]")

    def upscale_tiles(
        self, jobs: Iterable[TileJob], settings: TileSettings
    ) -> Generator[Strip, None, None]:
        ahead = (1 if self._is_cramped else BATCHES_AHEAD) * len(self._live_gpus())
        starts = self._starts(jobs, settings)
        try:
            yield from run_in_order(self._submit, starts, ahead, self._delivery.strips)
        except OutOfMemoryError:
            self._is_cramped = True
            for gpu in self.gpus:
                gpu.release_idle()
            raise

    def _submit(self, work: Callable[..., Any], *arguments: object) -> Future[Any]:
        self._live_gpus()
        return self._pool.submit(work, *arguments)

    def _starts(self, jobs: Iterable[TileJob], settings: TileSettings) -> Iterator[Start]:
        """Batches of one shape, each for the GPU that has the fewest waiting for its network."""
        waiting: Counter[Gpu] = Counter()
        given: Counter[Gpu] = Counter()

        def start(gpu: Gpu, *arguments: Any) -> Sequence[Finishing]:
            try:
                return gpu.start(*arguments)
            finally:
                waiting[gpu] -= 1

        memory = min(gpu.device.total_memory for gpu in self.gpus)
        for (size, is_known), alike in groupby(jobs, _kind):
            images = 1 if is_known or self._is_cramped else batch_size(*size, self.spec, memory)
            shape = None
            while batch := list(islice(alike, images)):
                shape = shape or LaunchShape(len(batch), *size)  # the last batch may be short
                stored, gpus = batch[0].stored, self._live_gpus()
                if isinstance(stored, Tensor):
                    assert isinstance(stored.owner, DeviceCube)
                    gpus = [stored.owner.gpu]
                gpu = min(gpus, key=lambda gpu: (waiting[gpu], given[gpu]))
                gpu.prove_settings(stored.dtype, settings)
                waiting[gpu] += 1
                given[gpu] += 1
                yield partial(start, gpu, batch, settings, shape, batch[0].windows.is_usual)

    @property
    def description(self) -> str:
        devices = ", ".join(str(gpu.device) for gpu in self.gpus)
        return f"{self.name} ({self.model.library}, {self.precision}) on {devices}"

    def close(self) -> None:
        self._release()


def _kind(job: TileJob) -> tuple[tuple[int, int], bool]:
    seen = job.windows.seen
    return (seen.height, seen.width), job.detail is not None
