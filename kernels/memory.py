"""Pooled memory, and its simplest kind: the host's."""

import threading
from abc import ABC, abstractmethod
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from rlx_splat.errors import RlxError

# A process has one Taichi runtime. This lock guards it and every pool.
RUNTIME_LOCK = threading.RLock()

LARGEST_SHADER_BLOCK = 1 << 31  # shaders index bytes with 32-bit integers
_SMALLEST_BLOCK = 512
_PAGE = 2 << 20
_HOST_ALIGNMENT = 128  # CPU kernels load whole vectors, of up to sixteen 64-bit integers
_ALWAYS_KEPT = 256 << 20  # idle bytes that a pool may hold, however little was ever in use


@lru_cache(maxsize=1024)
def _block_size(size: int) -> int:
    """`size` rounded up by at most an eighth, so that near sizes share blocks."""
    step = min(max(_SMALLEST_BLOCK, 1 << max(size.bit_length() - 4, 0)), _PAGE)
    return max(step, -(-size // step) * step)


class Block:
    """One allocation. It returns to its pool when the last reference to it is dropped."""

    __slots__ = ("__weakref__", "handle", "memory", "owner", "size")

    def __init__(self, memory: "Memory", handle: Any, size: int, owner: Any = None) -> None:
        self.memory = memory
        self.handle = handle
        self.size = size  # 0 for memory that belongs to someone else
        self.owner = owner  # keeps such memory alive

    def __del__(self) -> None:
        if self.size:
            self.memory.dropped.append((self.size, self.handle))

    def move_to(self, memory: "Memory", size: int) -> None:
        """Carry the first `size` bytes over to another kind of memory."""
        other = memory.take(size)
        memory.write(other.handle, self.memory.read(self.handle, size))
        for name in ("memory", "handle", "size"):
            mine, theirs = getattr(self, name), getattr(other, name)
            setattr(self, name, theirs)
            setattr(other, name, mine)
        memory.adopt(self)


class Memory(ABC):
    """Memory of one kind. Work on a device runs in order, so a dropped block is reused at once."""

    name: str
    largest_block = 16 << 30

    def __init__(self) -> None:
        # A finaliser may run on any thread at any time, so it only queues its block here.
        self.dropped: deque[tuple[int, Any]] = deque()
        self._idle: defaultdict[int, list[Any]] = defaultdict(list)
        self._idle_bytes = 0
        self.held_bytes = 0
        self.peak_bytes = 0  # the most in use at once

    @abstractmethod
    def allocate(self, size: int) -> Any:
        """A handle to `size` new bytes, or MemoryError."""

    @abstractmethod
    def free(self, handle: Any) -> None: ...

    @abstractmethod
    def write(self, handle: Any, data: np.ndarray) -> None:
        """Copy a flat uint8 array to the start of a block."""

    @abstractmethod
    def read(self, handle: Any, size: int) -> np.ndarray:
        """A new uint8 array of a block's first bytes."""

    @abstractmethod
    def synchronize(self) -> None:
        """Wait for all work on this memory."""

    def bind(self, context: Any, slots: Sequence[tuple[int]], arrays: Sequence[Any]) -> None:
        """Pass DeviceArrays that live here to a kernel that Taichi launches."""
        raise NotImplementedError(f"Taichi cannot reach this memory of {self.name}")

    def after(self, handle: Any, skipped: int) -> Any:
        """A handle for kernels, to what follows a block's first bytes."""
        raise NotImplementedError(f"a block on {self.name} cannot be split")

    def mailbox(self) -> tuple[Block, Callable[[], int]]:
        """A word in which a kernel leaves a 64-bit count, and a call that waits for it."""
        block = self.take(8)
        return block, lambda: int(self.read(block.handle, 8).view(np.int64)[0])

    def adopt(self, block: Block) -> Block:
        """Note that `block` lives here."""
        return block

    def _collect(self) -> None:
        while self.dropped:
            size, handle = self.dropped.popleft()
            self._idle[size].append(handle)
            self._idle_bytes += size

    def used_bytes(self) -> int:
        self._collect()
        return self.held_bytes - self._idle_bytes

    def take(self, size: int) -> Block:
        """A block of at least `size` bytes, with anything in it."""
        if self.dropped:
            self._collect()
        rounded = _block_size(size)
        if rounded > 8 * _PAGE and not self._idle.get(rounded):
            near = range(rounded, rounded + rounded // 8, _PAGE)
            rounded = next((size for size in near if self._idle.get(size)), rounded)
        if idle := self._idle.get(rounded):
            self._idle_bytes -= rounded
            handle = idle.pop()
        else:
            handle = self._grow(rounded)
        if (used := self.held_bytes - self._idle_bytes) > self.peak_bytes:
            self.peak_bytes = used
        return self.adopt(Block(self, handle, rounded))

    def _grow(self, size: int) -> Any:
        if size >= self.largest_block:
            raise RlxError(
                f"a buffer of {size / 2**30:.1f} GiB is needed, and the limit on {self.name} is "
                f"{self.largest_block / 2**30:g} GiB"
            )
        if self._idle_bytes > max(_ALWAYS_KEPT, self.peak_bytes):
            self.trim()
        handle = self._allocate_or_explain(size)
        self.held_bytes += size
        return handle

    def _allocate_or_explain(self, size: int) -> Any:
        try:
            return self.allocate(size)
        except MemoryError:
            if not self._idle_bytes:
                raise RlxError(
                    f"out of memory on {self.name}: {size / 2**20:,.0f} MiB more is needed, with "
                    f"{self.held_bytes / 2**20:,.0f} MiB in use"
                ) from None
        self.trim()
        return self._allocate_or_explain(size)

    def trim(self) -> None:
        """Give every idle block back to the system."""
        self._collect()
        while self._idle:
            size, handles = self._idle.popitem()
            self._idle_bytes -= size * len(handles)
            self.held_bytes -= size * len(handles)
            for handle in handles:
                self.free(handle)


class HostMemory(Memory):
    """NumPy arrays, which CPU kernels use in place. A handle is (bytes, address)."""

    name = "cpu"

    def allocate(self, size: int) -> Any:
        room = np.empty(size + _HOST_ALIGNMENT, np.uint8)
        data = room[-room.ctypes.data % _HOST_ALIGNMENT :][:size]
        return data, data.ctypes.data

    def borrow(self, data: np.ndarray) -> Block:
        return Block(self, (data, data.ctypes.data), 0)

    def free(self, handle: Any) -> None:
        """Dropping the handle frees it."""

    def after(self, handle: Any, skipped: int) -> Any:
        return None, handle[1] + skipped

    def synchronize(self) -> None:
        """A CPU kernel ends before its launch returns."""

    def write(self, handle: Any, data: np.ndarray) -> None:
        handle[0][: len(data)] = data

    def read(self, handle: Any, size: int) -> np.ndarray:
        return handle[0][:size].copy()

    def bind(self, context: Any, slots: Sequence[tuple[int]], arrays: Sequence[Any]) -> None:
        set_array = context.set_arg_external_array_with_shape
        for slot, array in zip(slots, arrays, strict=True):
            set_array(slot, array.block.handle[1], 1, (array.size,), 0)


HOST_MEMORY = HostMemory()
