"""CUDA memory. It comes from the driver, so it outlives Taichi's runtime."""

import ctypes
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from rlx_splat.kernels.cuda_driver import cuda_driver
from rlx_splat.kernels.memory import HostMemory, Memory

# Results arrive ten times faster in pinned memory. It cannot be paged out, so callers who keep
# many results get ordinary memory past this many bytes.
_MOST_PINNED = 512 << 20
_SMALL_WRITE = 64 << 10
_DATA_POINTER = 1  # its place in the struct that stands for an array argument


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
        self._event = self._driver.create_event()

    def allocate(self, size: int) -> int:
        return self._driver.allocate(size)

    def free(self, handle: int) -> None:
        self._driver.free(handle)

    def write(self, handle: int, data: np.ndarray) -> None:
        # The driver reads pinned memory later, when the caller may have changed it. A small array
        # is copied aside, so that a new camera waits for nothing; a large one is waited for.
        small = len(data) <= _SMALL_WRITE
        source = data.copy() if small else data
        self._driver.copy(handle, source.ctypes.data, len(data))
        if not small:
            self._driver.record(self._event)
            self._driver.wait(self._event)

    def read(self, handle: int, size: int) -> np.ndarray:
        return self.read_later(handle, size)()

    def read_later(self, handle: int, size: int) -> Callable[[], np.ndarray]:
        pin = self._pinned.used_bytes() + size <= _MOST_PINNED
        data = self._pinned.array(size) if pin else np.empty(size, np.uint8)
        self._driver.copy(data.ctypes.data, handle, size)
        self._driver.record(self._event)

        def wait() -> np.ndarray:
            self._driver.wait(self._event)
            return data

        return wait

    def bind(self, context: Any, slot: tuple[int], handle: int, length: int) -> None:
        # Straight into the argument's pointer. Taichi would ask the driver where each array lives.
        context.set_struct_arg_uint((slot[0], _DATA_POINTER), handle)


@cache
def cuda_memory() -> CudaMemory:
    return CudaMemory()
