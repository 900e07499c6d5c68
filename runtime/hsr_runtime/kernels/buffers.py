"""Memory for images. It is used again, as fresh pages cost more than most layers do."""

import threading

import numpy as np

from hsr_runtime.arrays import Floats
from hsr_runtime.kernels.layer import LINE


def aligned(floats: int) -> Floats:
    """Uninitialised floats that start on a cache line."""
    block = np.empty(floats + LINE, np.float32)
    start = -block.ctypes.data // block.itemsize % LINE
    return block[start : start + floats]


class Buffers:
    """May be shared between threads and programs."""

    def __init__(self) -> None:
        self._spare: list[Floats] = []
        self._lock = threading.Lock()

    def take(self, floats: int) -> Floats:
        """At least this many floats, whose values mean nothing."""
        with self._lock:
            fits = [
                (b.size, i) for i, b in enumerate(self._spare) if floats <= b.size <= 3 * floats
            ]
            if fits:
                return self._spare.pop(min(fits)[1])
            # Smaller ones make way, the longest unused first, or growing tiles would pile them up.
            freed, kept = 0, []
            for buffer in self._spare:
                if freed < floats and buffer.size < floats:
                    freed += buffer.size
                else:
                    kept.append(buffer)
            self._spare = kept
        try:
            return aligned(floats)
        except MemoryError:
            with self._lock:
                self._spare = []
            return aligned(floats)

    def give_back(self, buffer: Floats) -> None:
        with self._lock:
            self._spare.append(buffer)
