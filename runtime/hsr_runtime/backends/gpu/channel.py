"""One stream of a GPU with memory of its own, as a processor for pixel kernels."""

import copy
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

import numpy as np
from numpy.typing import DTypeLike

from hsr_runtime.arrays import Array
from hsr_runtime.backends.gpu.device import Device, Event, Memory, Stream
from hsr_runtime.kernels.pixels import copying
from hsr_runtime.kernels.pixels.launch import Operand, PixelKernel, describe_launch
from hsr_runtime.kernels.streaming import copy_uncached
from hsr_runtime.kernels.tensor import Tensor, memory_order, undone

Turn = AbstractContextManager[object]
_ANY_TIME = nullcontext()


class Channel:
    """One thread uses it at a time, with its device current. Between waits, use a name once."""

    def __init__(self, device: Device, *, urgent: bool = False) -> None:
        self.device, self.stream, self.done = device, Stream(device, urgent=urgent), Event(device)
        self.memory = Memory(device, before_free=self.stream.drain)
        self.pinned = Memory(device, pinned=True, before_free=self.stream.drain)
        self._prefix = ""

    def named(self, prefix: str) -> "Channel":
        """The same channel, whose names stand for other tensors."""
        other = copy.copy(self)
        other._prefix = prefix
        return other

    def empty(self, name: str, shape: Sequence[int], dtype: DTypeLike = np.float32) -> Tensor:
        return self.memory.tensor(self._prefix + name, shape, dtype)

    def put(self, name: str, array: Array | Tensor) -> Tensor:
        """An array travels in its own type and order, and an axis that repeats travels once."""
        if isinstance(array, Tensor):
            return array
        once = array[tuple(slice(None if stride else 1) for stride in array.strides)]
        order = memory_order(once)
        shape = [once.shape[axis] for axis in order]
        staged = self.pinned.tensor(self._prefix + name, shape, array.dtype)
        copy_uncached(once.transpose(order), staged.on_host())
        self.stream.upload(staged, sent := self.empty(name, staged.shape, array.dtype))
        sent = sent.transpose(undone(order))
        pairs = zip(sent.strides, array.strides, strict=True)
        strides = tuple(stride if given else 0 for stride, given in pairs)
        return Tensor(sent.address, array.shape, array.dtype, strides)

    def like(self, name: str, array: Array) -> Tensor:
        """Fresh memory for the array's values, packed, with its axes in the same order."""
        order = memory_order(array)
        packed = self.empty(name, [array.shape[axis] for axis in order], array.dtype)
        return packed.transpose(undone(order))

    def deliver(self, source: Tensor, target: Array, turn: Turn = _ANY_TIME) -> None:
        """Bring down a tensor that is `like` its target. A pinned target is filled directly.

        For any other, the host's copy waits for its `turn`.
        """
        order = memory_order(target)
        source, target = source.transpose(order), target.transpose(order)
        if self.stream.can_download_to(destination := Tensor.of(target)):
            self.stream.download(source, destination)
            self.wait()
        else:
            self.stream.download(source, staged := self.pinned.like("delivery", source))
            self.wait()
            with turn:
                copy_uncached(staged.on_host(), target)

    def get(self, tensor: Tensor) -> Array:
        result = np.zeros(tensor.shape, tensor.dtype)
        if not tensor.is_packed:
            copying.copy(self, tensor, tensor := self.memory.like("packed", tensor))
        self.stream.download(tensor, Tensor.of(result))
        self.wait()
        return result

    def launch(
        self, kernel: PixelKernel, over: Sequence[int], *operands: Operand, **constants: int
    ) -> None:
        self.stream.launch(*describe_launch(kernel, over, operands, constants))

    def wait(self) -> None:
        self.done.mark(self.stream)
        self.done.wait()
