"""The few CUDA driver calls that Taichi does not expose. It shares Taichi's context and stream."""

import contextlib
import ctypes
import sys
import threading
from collections.abc import Sequence
from ctypes import byref, c_int, c_size_t, c_void_p
from functools import cache
from typing import Any

from rlx_splat.errors import OutOfMemory, RlxError

_OUT_OF_MEMORY = 2
_NOT_READY = 600
_SHARED_BYTES = 81


class CudaDriver:
    """The first CUDA device. Raises RlxError if there is none."""

    def __init__(self) -> None:
        try:
            self._library = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
        except OSError:
            raise RlxError("no NVIDIA driver is installed") from None
        # Calls that do not wait keep the GIL, as getting it back from a busy thread takes 5 ms.
        self._quick = ctypes.PyDLL(self._library._name)
        self._call("cuInit", 0)
        self._device = c_int()
        self._call("cuDeviceGet", byref(self._device), 0)
        self._context = c_void_p()

    def _call(self, function: str, *args: object) -> None:
        self._check(function, getattr(self._library, function)(*args))

    def _check(self, function: str, status: int) -> None:
        if status == _OUT_OF_MEMORY:
            raise OutOfMemory("out of memory on cuda")
        if status:
            text = ctypes.c_char_p()
            self._library.cuGetErrorString(status, byref(text))
            raise RlxError(f"{function} failed: {(text.value or b'unknown error').decode()}")

    def _call_in_context(self, function: str, *args: object) -> None:
        if not self._context:
            self._call("cuDevicePrimaryCtxRetain", byref(self._context), self._device)
        self._call("cuCtxSetCurrent", self._context)  # each thread has its own current context
        self._call(function, *args)

    def _create(self, function: str, argument: object) -> int:
        handle = c_void_p()
        self._call_in_context(function, byref(handle), argument)
        return handle.value or 0

    def name(self) -> str:
        text = ctypes.create_string_buffer(256)
        self._call("cuDeviceGetName", text, len(text), self._device)
        return text.value.decode()

    def shared_bytes(self) -> int:
        """The shared memory of one multiprocessor."""
        size = c_int()
        self._call("cuDeviceGetAttribute", byref(size), _SHARED_BYTES, self._device)
        return size.value

    def free_bytes(self) -> int:
        free, total = c_size_t(), c_size_t()
        self._call_in_context("cuMemGetInfo_v2", byref(free), byref(total))
        return free.value

    def allocate(self, size: int) -> int:
        return self._create("cuMemAlloc_v2", c_size_t(size))

    def free(self, address: int) -> None:
        self._call_in_context("cuMemFree_v2", c_void_p(address))

    def allocate_pinned(self, size: int) -> int:
        return self._create("cuMemAllocHost_v2", c_size_t(size))

    def free_pinned(self, address: int) -> None:
        self._call_in_context("cuMemFreeHost", c_void_p(address))

    def copy(self, target: int, source: int, size: int) -> None:
        """Queue a copy. Host memory that is not pinned is done with when this returns."""
        self._call_in_context(
            "cuMemcpyAsync", c_void_p(target), c_void_p(source), c_size_t(size), None
        )

    def synchronize(self) -> None:
        self._call_in_context("cuStreamSynchronize", None)

    def busy(self) -> bool:
        """Whether queued work remains. Call it on a thread that has launched some."""
        if self._library.cuStreamQuery(None) == _NOT_READY:
            return True
        self.synchronize()  # raises any error of that work
        return False

    def load_module(self, ptx: str) -> int:
        return self._create("cuModuleLoadData", ptx.encode())

    def prepare_launch(
        self, module: int, name: str, blocks: int, threads: int, parameter: Any
    ) -> tuple[Any, ...]:
        """What `launch` needs for a function of one parameter."""
        function = c_void_p()
        self._call_in_context(
            "cuModuleGetFunction", byref(function), c_void_p(module), name.encode()
        )
        parameters = ctypes.pointer(ctypes.pointer(parameter))
        return function, blocks, 1, 1, threads, 1, 1, 0, None, parameters, None

    def send(self, target: int, data: bytes) -> None:
        """Queue a copy of a few bytes."""
        quick, size = self._quick, c_size_t(len(data))
        status = quick.cuCtxSetCurrent(self._context)
        if status := status or quick.cuMemcpyHtoDAsync_v2(c_void_p(target), data, size, None):
            self._check("cuMemcpyHtoDAsync", status)

    def launch(self, launches: Sequence[tuple[Any, ...]]) -> None:
        quick = self._quick
        status = quick.cuCtxSetCurrent(self._context)
        for launch in launches:
            status = status or quick.cuLaunchKernel(*launch)
        if status:
            self._check("cuLaunchKernel", status)


@cache
def cuda_driver() -> CudaDriver:
    return CudaDriver()


def wake_in_background() -> None:
    """Start the driver and its context, which take tenths of a second, while the caller goes on."""

    def wake() -> None:
        with contextlib.suppress(RlxError, MemoryError):  # the device's first use reports these
            cuda_driver().free_bytes()

    threading.Thread(target=wake).start()
