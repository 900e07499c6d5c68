"""Threads that share a run of layers. Each takes a chunk of an image through all of them."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hsr_runtime.arrays import Floats
from hsr_runtime.kernels.code import Code, Variable
from hsr_runtime.kernels.compiler import Kernel, compiled
from hsr_runtime.kernels.layer import BLOCK, LINE, Size
from hsr_runtime.windows import round_up


class Operand(NamedTuple):
    """An address, and how many floats it moves for each image, unit and thread."""

    address: int
    per_image: int = 0
    per_unit: int = 0
    per_thread: int = 0


class Call(NamedTuple):
    address: int
    operands: Sequence[Operand]


@dataclass(frozen=True)
class _ChunkLoop(Kernel):
    """Takes chunks of a job until none is left.

    Its `first` is the thread's number. The first `count` floats of its scratch list the addresses
    of a layer's operands.
    """

    def write(self, code: Code) -> None:
        job, thread = code.operands, code.first
        images, units, chunk, calls = (job.int_at(i) for i in range(1, 5))
        per_image = (units + chunk - 1) // chunk
        with code.forever() as leave_unless:
            leave_unless((task := job.count_up()) < images * per_image)
            image, first = task // per_image, task % per_image * chunk
            cursor = Variable(code.int(5))
            with code.loop(calls):
                kernel, operands = job.int_at(cursor.get()), job.int_at(cursor.get() + 1)
                with code.loop(operands) as index:
                    entry = cursor.get() + 2 + index * len(Operand._fields)
                    moves = enumerate((image, first, thread), 1)
                    offset = sum(job.int_at(entry + i) * times for i, times in moves)
                    (code.scratch + 2 * index).store(job.pointer_at(entry) + offset)
                count, scratch = (units - first).at_most(chunk), code.scratch + code.count
                code.call(kernel, code.scratch, code.sizes, first, count, scratch)
                cursor.set(cursor.get() + 2 + operands * len(Operand._fields))


class Job(NamedTuple):
    calls: Sequence[Call]
    sizes: tuple[Size, Size]
    images: int
    units: int
    most_units: int
    memory: object
    """Whatever owns the operands. A helper holds it, as an interrupted caller may let go first."""

    @property
    def listing(self) -> int:
        """The floats of scratch that the loop itself needs."""
        return round_up(2 * max(len(call.operands) for call in self.calls), LINE)


class Team:
    """Several callers may share one. Each works too, so a busy helper holds up nobody."""

    def __init__(self, threads: int) -> None:
        self._threads, self._loop = threads, compiled(_ChunkLoop()).call
        self._pools: dict[int, ThreadPoolExecutor] = {}

    @property
    def _helpers(self) -> ThreadPoolExecutor:
        """A forked process inherits its parent's pool, but none of the threads."""
        if (process := os.getpid()) not in self._pools:
            self._pools = {process: ThreadPoolExecutor(max(1, self._threads - 1), "hsr-kernel")}
        return self._pools[process]

    def run(self, job: Job, scratch: Floats) -> None:
        """Do `job` with one thread for each row of `scratch`."""
        shares = max(-(-job.units // job.most_units), -(-len(scratch) // job.images))
        chunk = round_up(-(-job.units // shares), BLOCK)
        numbers = [0, job.images, job.units, chunk, len(job.calls)]
        for address, operands in job.calls:
            numbers += [address, len(operands), *(n for operand in operands for n in operand)]
        table, sizes = np.array(numbers, np.int64), np.array(job.sizes, np.int64)

        def work(thread: int, _: object = job.memory) -> None:
            own = scratch[thread].ctypes.data
            self._loop(table.ctypes.data, sizes.ctypes.data, thread, job.listing, own)

        threads = min(len(scratch), job.images * -(-job.units // chunk))
        helping = [self._helpers.submit(work, thread) for thread in range(1, threads)]
        work(0)
        for helper in helping:
            if not helper.cancel():
                helper.result()
