"""The order of a backend's work: tiles start ahead, and their strips are finished side by side."""

import math
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future, wait
from contextlib import ExitStack
from itertools import islice
from typing import Any

import numpy as np

from hsr_runtime.arrays import Array
from hsr_runtime.cubes.layouts import stored_shape, to_chw
from hsr_runtime.kernels.tensor import Tensor, cropped, memory_order
from hsr_runtime.scene.tiles import Strip, TileJob, TileSettings, finish_margin
from hsr_runtime.windows import Window

LEAST_STRIP_BYTES = 1 << 20

Submit = Callable[..., Future[Any]]
Finishing = Callable[[], Strip]
Start = Callable[[ExitStack], Sequence[Finishing]]
"""Prepares tiles and runs their network. The stack closes once all their strips are done."""


def cut_strips(
    job: TileJob, settings: TileSettings, scale: int, threads: int, most_bytes: int
) -> list[Window]:
    """Runs of whole rows or, for a result that is stored column by column, of whole columns."""
    wanted, (bands, *_) = job.windows.wanted, job.stored.shape
    order = memory_order(job.out) if job.out is not None else map("chw".index, settings.layout)
    by_rows = next(axis for axis in order if axis) == 1
    size = bands * wanted.pixels * scale**2 * settings.encoding.dtype.itemsize
    count = min(threads * math.ceil(size / most_bytes / threads), size // LEAST_STRIP_BYTES)
    # Margins must stay a small share, and a strip of columns must fill a vector.
    least = max(6 * finish_margin(settings.back_project), 1 if by_rows else 16)
    step = max(least, math.ceil((wanted.height if by_rows else wanted.width) / max(count, 1)))
    if by_rows:
        tops = range(wanted.row, wanted.bottom, step)
        return [wanted._replace(row=top, height=step).intersection(wanted) for top in tops]
    lefts = range(wanted.col, wanted.right, step)
    return [wanted._replace(col=left, width=step).intersection(wanted) for left in lefts]


def destination(job: TileJob, settings: TileSettings, strip: Window, scale: int) -> Array | Tensor:
    """The strip's part of the job's `out`, or else a fresh array."""
    part = strip.relative_to(job.windows.wanted).scaled(scale)
    if job.out is None:
        shape = stored_shape((job.stored.shape[0], part.height, part.width), settings.layout)
        return to_chw(np.empty(shape, settings.encoding.dtype), settings.layout)
    return cropped(job.out, part)


def _at_once(work: Callable[..., Any], *arguments: object) -> Future[Any]:
    """With nothing to do meanwhile, waking another thread would only add to the wait."""
    done: Future[Any] = Future()
    done.set_result(work(*arguments))
    return done


def run_in_order(
    submit: Submit, starts: Iterable[Start], ahead: int, threads: int
) -> Generator[Strip, None, None]:
    """Keep `ahead` starts and `threads` strips going. No lock is held at a yield."""
    starts = iter(starts)
    started: deque[tuple[Future[Sequence[Finishing]], ExitStack]] = deque()
    finishing: deque[tuple[Future[Strip], ExitStack | None]] = deque()
    leases: set[ExitStack] = set()

    def begin(count: int, run: Submit = submit) -> None:
        for start in islice(starts, count):
            leases.add(lease := ExitStack())
            started.append((run(start, lease), lease))

    def collect() -> Strip:
        strip, lease = finishing[0][0].result(), finishing.popleft()[1]
        if lease:
            leases.remove(lease)
            lease.close()
        return strip

    try:
        begin(ahead, _at_once if ahead == 1 else submit)
        while started or finishing:
            if finishing and not (started and started[0][0].done()):
                yield collect()
                continue
            tasks, lease = deque(started[0][0].result()), started.popleft()[1]
            while tasks:
                task = tasks.popleft()
                finishing.append((submit(task), None if tasks else lease))
                del task  # or it would keep its tile's memory through the next one's network
                if len(finishing) > threads:
                    yield collect()
            begin(1)
    finally:
        # They write into the caller's arrays.
        running: list[Future[Any]] = [future for future, _ in started]
        running += [future for future, _ in finishing]
        wait([future for future in running if not future.cancel()])
        for lease in leases:
            lease.close()
