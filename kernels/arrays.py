"""Arrays that stay on a device."""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from rlx_splat.errors import RlxError
from rlx_splat.kernels.memory import HOST_MEMORY, RUNTIME_LOCK, Block

LONG = np.dtype(np.int64)


def as_bytes(array: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


class DeviceArray:
    """A contiguous array in a device's memory. It follows the work to whichever device uses it."""

    __slots__ = ("block", "dtype", "shape", "size")

    def __init__(self, block: Block, shape: tuple[int, ...], dtype: np.dtype) -> None:
        self.block = block
        self.shape = shape
        self.dtype = dtype
        self.size = math.prod(shape)

    def __repr__(self) -> str:
        return f"DeviceArray({self.shape}, {self.dtype}, on {self.device})"

    def __reduce__(self) -> tuple[Callable[[np.ndarray], "DeviceArray"], tuple[np.ndarray]]:
        """Copies and pickles go through the host."""
        return on_host, (self.numpy(),)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.numpy(), dtype)

    @property
    def device(self) -> str:
        """Where the values are now."""
        return self.block.memory.name

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def reshape(self, shape: tuple[int, ...]) -> "DeviceArray":
        """The same memory under another shape."""
        if math.prod(shape) != self.size:
            raise RlxError(f"cannot reshape {self.shape} to {shape}")
        return DeviceArray(self.block, tuple(shape), self.dtype)

    def after(self, skipped: int) -> "DeviceArray":
        """The rest, flat, for CPU and CUDA kernels only. Negative indices reach the skipped."""
        memory = self.block.memory
        handle = memory.after(self.block.handle, skipped * self.dtype.itemsize)
        return DeviceArray(Block(memory, handle, 0, self.block), (self.size - skipped,), self.dtype)

    def numpy(self) -> np.ndarray:
        """A copy of the values. This waits for the work that computes them."""
        with RUNTIME_LOCK:
            try:
                data = self.block.memory.read(self.block.handle, self.nbytes)
            except MemoryError:
                size = self.nbytes / 2**20
                raise RlxError(f"out of memory on the host: {size:,.0f} MiB is needed") from None
        return data.view(self.dtype).reshape(self.shape)

    def head(self, count: int) -> np.ndarray:
        """A copy of the first elements."""
        return DeviceArray(self.block, (count,), self.dtype).numpy()

    def host_view(self) -> np.ndarray:
        """The values themselves, in host memory, for NumPy to work on between CPU kernels."""
        if self.block.memory is not HOST_MEMORY:
            self.block.move_to(HOST_MEMORY, self.nbytes)
        return self.block.handle[0][: self.nbytes].view(self.dtype).reshape(self.shape)

    def write(self, values: ArrayLike) -> None:
        """Replace the values."""
        array = np.asarray(values, self.dtype)
        if array.shape != self.shape:
            raise RlxError(f"cannot write shape {array.shape} to an array of shape {self.shape}")
        with RUNTIME_LOCK:
            self.block.memory.write(self.block.handle, as_bytes(array))


def on_host(array: np.ndarray) -> DeviceArray:
    """`array` itself, until a GPU uses it."""
    return DeviceArray(HOST_MEMORY.borrow(as_bytes(array)), array.shape, array.dtype)
