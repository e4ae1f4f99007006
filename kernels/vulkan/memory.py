"""Vulkan memory. It comes from the driver, so it outlives Taichi's runtime."""

import atexit
from collections.abc import Callable
from ctypes import byref, c_uint64
from functools import cache

import numpy as np

from rlx_splat.kernels.memory import LARGEST_SHADER_BLOCK, RUNTIME_LOCK, Block, Memory
from rlx_splat.kernels.pinned import Mailboxes, PinnedMemory
from rlx_splat.kernels.vulkan import api
from rlx_splat.kernels.vulkan.adapter import DEVICE_LOCAL
from rlx_splat.kernels.vulkan.heap import HOST_CACHED, HOST_SHARED, Heap, Region
from rlx_splat.kernels.vulkan.queue import DEPTH, Queue

ARGUMENT_BYTES = 4096  # of one launch
_TEMPORARY_BYTES = 1 << 20
_SMALL_WRITE = 64 << 10  # as much as one command may carry
_PIECE = 16 << 20  # of a large copy


class _Pinned(PinnedMemory):
    def __init__(self, queue: Queue) -> None:
        super().__init__()
        self._heap = Heap(queue, HOST_SHARED, HOST_CACHED)

    def allocate(self, size: int) -> Region:
        return self._heap.allocate(size)

    def free(self, handle: Region) -> None:
        self._heap.free(handle)

    def address(self, handle: Region) -> int:
        return handle.address


class VulkanMemory(Memory):
    """A handle is a Region."""

    name = "vulkan"
    largest_block = LARGEST_SHADER_BLOCK

    def __init__(self, queue: Queue) -> None:
        super().__init__()
        self.queue = queue
        self._heap = Heap(queue, 0, DEVICE_LOCAL)
        self._pinned = _Pinned(queue)
        self._mailboxes = Mailboxes(self, self._pinned, queue.busy)
        self.temporaries = self.allocate(_TEMPORARY_BYTES)  # that a kernel's loops hand on
        room = self._pinned.allocate(DEPTH * ARGUMENT_BYTES)
        self.arguments = [  # for each of the queue's turns
            Region(room.slab, room.offset + turn * ARGUMENT_BYTES, ARGUMENT_BYTES)
            for turn in range(DEPTH)
        ]

    def allocate(self, size: int) -> Region:
        return self._heap.allocate(size)

    def free(self, handle: Region) -> None:
        self._heap.free(handle)

    def after(self, handle: Region, skipped: int) -> Region:
        return handle.after(skipped)

    def synchronize(self) -> None:
        self.queue.synchronize()

    def _copy(self, target: Region, source: Region, size: int) -> None:
        """Copy, and wait for it."""
        span = api.BufferCopy(source.offset, target.offset, size)
        buffers = source.slab.buffer, target.slab.buffer
        self.queue.calls.CmdCopyBuffer(self.queue.next_command(), *buffers, 1, byref(span))
        self.queue.synchronize()

    def write(self, handle: Region, data: np.ndarray) -> None:
        if len(data) > _SMALL_WRITE:
            for start in range(0, len(data), _PIECE):
                piece = data[start : start + _PIECE]
                staged, view = self._pinned.array(len(piece))
                view[:] = piece
                self._copy(handle.after(start), staged, len(piece))
        elif len(data):  # it goes with the next launch, so that a new camera waits for nothing
            words = data.tobytes() + bytes(-len(data) % 4)
            place = handle.slab.buffer, c_uint64(handle.offset), c_uint64(len(words))
            self.queue.calls.CmdUpdateBuffer(self.queue.next_command(), *place, words)

    def _read_pinned(self, handle: Region, size: int) -> np.ndarray:
        staged, view = self._pinned.array(size)
        self._copy(staged, handle, size)
        return view

    def read(self, handle: Region, size: int) -> np.ndarray:
        if size and self._pinned.has_room(size):
            return self._read_pinned(handle, size)
        data = np.empty(size, np.uint8)
        for start in range(0, size, _PIECE):
            piece = data[start : start + _PIECE]
            piece[:] = self._read_pinned(handle.after(start), len(piece))
        return data

    def mailbox(self) -> tuple[Block, Callable[[], int]]:
        return self._mailboxes.next()


@cache
def vulkan_memory() -> VulkanMemory:
    queue = Queue()

    @atexit.register
    def finish() -> None:
        """A driver must not be unloaded under running work."""
        if RUNTIME_LOCK.acquire(timeout=5):
            queue.synchronize()
            RUNTIME_LOCK.release()

    return VulkanMemory(queue)
