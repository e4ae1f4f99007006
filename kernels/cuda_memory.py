"""CUDA memory. It comes from the driver, so it outlives Taichi's runtime."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np

from rlx_splat.kernels.cuda_driver import cuda_driver
from rlx_splat.kernels.memory import Block, Memory
from rlx_splat.kernels.pinned import Mailboxes, PinnedMemory

_SMALL_WRITE = 64 << 10
_DATA_POINTER = 1  # its place in the struct that stands for an array argument


class _Pinned(PinnedMemory):
    def allocate(self, size: int) -> int:
        return cuda_driver().allocate_pinned(size)

    def free(self, handle: int) -> None:
        cuda_driver().free_pinned(handle)

    def address(self, handle: int) -> int:
        return handle


class CudaMemory(Memory):
    """A handle is a device address."""

    name = "cuda"

    def __init__(self) -> None:
        super().__init__()
        self._driver = cuda_driver()
        self._pinned = _Pinned()
        self._mailboxes = Mailboxes(self, self._pinned, self._driver.busy)

    def allocate(self, size: int) -> int:
        return self._driver.allocate(size)

    def free(self, handle: int) -> None:
        self._driver.free(handle)

    def after(self, handle: int, skipped: int) -> int:
        return handle + skipped

    def synchronize(self) -> None:
        self._driver.synchronize()

    def write(self, handle: int, data: np.ndarray) -> None:
        # The driver reads pinned memory later, when the caller may have changed it. A small array
        # is copied aside, so that a new camera waits for nothing; a large one is waited for.
        if len(data) <= _SMALL_WRITE:
            self._driver.send(handle, data.tobytes())
        else:
            self._driver.copy(handle, data.ctypes.data, len(data))
            self._driver.synchronize()

    def read(self, handle: int, size: int) -> np.ndarray:
        pin = self._pinned.has_room(size)
        data = self._pinned.array(size)[1] if pin else np.empty(size, np.uint8)
        self._driver.copy(data.ctypes.data, handle, size)
        self._driver.synchronize()
        return data

    def mailbox(self) -> tuple[Block, Callable[[], int]]:
        return self._mailboxes.next()

    def bind(self, context: Any, slots: Sequence[tuple[int]], arrays: Sequence[Any]) -> None:
        # Straight into each argument's pointer. Taichi would ask the driver where the array lives.
        set_pointer = context.set_struct_arg_uint
        for (slot,), array in zip(slots, arrays, strict=True):
            set_pointer((slot, _DATA_POINTER), array.block.handle)


@cache
def cuda_memory() -> CudaMemory:
    return CudaMemory()
