"""CUDA memory. It comes from the driver, so it outlives Taichi's runtime."""

import ctypes
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np

from rlx_splat.kernels.cuda_driver import cuda_driver
from rlx_splat.kernels.memory import Block, HostMemory, Memory

# Results arrive ten times faster in pinned memory. It cannot be paged out, so callers who keep
# many results get ordinary memory past this many bytes.
_MOST_PINNED = 512 << 20
_SMALL_WRITE = 64 << 10
_DATA_POINTER = 1  # its place in the struct that stands for an array argument
_MAILBOXES = 4096  # more than the driver queues, so no kernel writes to one that is reused


class _PinnedMemory(HostMemory):
    def allocate(self, size: int) -> Any:
        return cuda_driver().allocate_pinned(size)

    def free(self, handle: Any) -> None:
        cuda_driver().free_pinned(handle)

    def array(self, size: int) -> np.ndarray:
        """An array whose block returns to the pool once it and all its views are dropped."""
        block = self.take(size)
        view: Any = (ctypes.c_uint8 * block.size).from_address(block.handle)
        view.block = block
        return np.frombuffer(view, np.uint8, size)


class CudaMemory(Memory):
    """A handle is a device address."""

    name = "cuda"

    def __init__(self) -> None:
        super().__init__()
        self._driver = cuda_driver()
        self._pinned = _PinnedMemory()
        self._mail = self._pinned.array(8 * _MAILBOXES).view(np.int64).data
        self._mail_address = np.frombuffer(self._mail).ctypes.data
        self._mailbox = 0

    def allocate(self, size: int) -> int:
        return self._driver.allocate(size)

    def free(self, handle: int) -> None:
        self._driver.free(handle)

    def write(self, handle: int, data: np.ndarray) -> None:
        # The driver reads pinned memory later, when the caller may have changed it. A small array
        # is copied aside, so that a new camera waits for nothing; a large one is waited for.
        if len(data) <= _SMALL_WRITE:
            self._driver.send(handle, data.tobytes())
        else:
            self._driver.copy(handle, data.ctypes.data, len(data))
            self._driver.synchronize()

    def read(self, handle: int, size: int) -> np.ndarray:
        pin = self._pinned.used_bytes() + size <= _MOST_PINNED
        data = self._pinned.array(size) if pin else np.empty(size, np.uint8)
        self._driver.copy(data.ctypes.data, handle, size)
        self._driver.synchronize()
        return data

    def mailbox(self) -> tuple[Block, Callable[[], int]]:
        """The word is in the host's memory, so the wait skips any work that is queued later."""
        if self._mail[self._mailbox] < 0:  # a kernel has yet to write there
            self._mailbox = (self._mailbox + 1) % _MAILBOXES
        mail, place = self._mail, self._mailbox
        mail[place] = -1

        def wait() -> int:
            while mail[place] < 0 and self._driver.busy():
                pass
            return mail[place]

        return Block(self, self._mail_address + 8 * place, 0), wait

    def bind(self, context: Any, slots: Sequence[tuple[int]], arrays: Sequence[Any]) -> None:
        # Straight into each argument's pointer. Taichi would ask the driver where the array lives.
        set_pointer = context.set_struct_arg_uint
        for (slot,), array in zip(slots, arrays, strict=True):
            set_pointer((slot, _DATA_POINTER), array.block.handle)


@cache
def cuda_memory() -> CudaMemory:
    return CudaMemory()
