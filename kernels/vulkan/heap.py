"""Carves buffers out of Vulkan's allocations, which are slow to make and may be few."""

import bisect
from ctypes import byref, c_uint64, c_void_p

from rlx_splat.kernels.vulkan import api
from rlx_splat.kernels.vulkan.queue import Queue

HOST_SHARED, HOST_CACHED = 2 | 4, 8  # shared memory is visible and coherent
_SLAB = 32 << 20
_LARGEST_SHARER = _SLAB // 8
_USAGE = 0x1 | 0x2 | 0x10 | 0x20  # copies both ways, uniforms and storage


class Slab:
    """One allocation, with one buffer over all of it."""

    def __init__(self, queue: Queue, size: int, needed: int, liked: int) -> None:
        self._calls = calls = queue.calls
        self.size = size
        self.gaps = [(0, size)]
        self.buffer = calls.create("CreateBuffer", api.BufferInfo(size=size, usage=_USAGE))
        self._memory, self.mapped, needs = c_void_p(), c_void_p(), api.MemoryNeeds()
        calls.GetBufferMemoryRequirements(calls.device, self.buffer, byref(needs))
        types = queue.adapter.memory_types
        usable = [k for k, has in enumerate(types) if needs.types >> k & 1 and not needed & ~has]
        best = max(usable, key=lambda k: types[k] & liked)
        try:
            self._memory = calls.create(
                "AllocateMemory", api.MemoryInfo(size=needs.size, type=best)
            )
            api.check(calls.BindBufferMemory(calls.device, self.buffer, self._memory, c_uint64()))
            if needed & HOST_SHARED:
                whole = self._memory, c_uint64(), c_uint64(size), 0
                api.check(calls.MapMemory(calls.device, *whole, byref(self.mapped)))
        except MemoryError:
            self.destroy()
            raise

    def destroy(self) -> None:
        self._calls.DestroyBuffer(self._calls.device, self.buffer, None)
        self._calls.FreeMemory(self._calls.device, self._memory, None)

    def carve(self, size: int) -> int | None:
        """The offset of the first gap that is large enough."""
        for k, (start, end) in enumerate(self.gaps):
            if start + size <= end:
                self.gaps[k : k + 1] = [(start + size, end)] * (start + size < end)
                return start
        return None

    def give_back(self, start: int, end: int) -> None:
        k = bisect.bisect(self.gaps, (start, end))
        if k < len(self.gaps) and self.gaps[k][0] == end:
            end = self.gaps.pop(k)[1]
        if k and self.gaps[k - 1][1] == start:
            k -= 1
            start = self.gaps.pop(k)[0]
        self.gaps.insert(k, (start, end))


class Region:
    """Part of a slab."""

    __slots__ = ("descriptor", "offset", "size", "slab")

    def __init__(self, slab: Slab, offset: int, size: int) -> None:
        self.slab, self.offset, self.size = slab, offset, size
        self.descriptor = bytes(api.BufferRange(slab.buffer, offset, size))

    @property
    def address(self) -> int:
        """On the host, for memory that is shared with it."""
        return (self.slab.mapped.value or 0) + self.offset

    def after(self, skipped: int) -> "Region":
        return Region(self.slab, self.offset + skipped, self.size - skipped)


class Heap:
    """Memory with the `needed` property flags, and if possible the `liked` one.

    Sizes must be multiples of 256, which keeps every region aligned for any use.
    """

    def __init__(self, queue: Queue, needed: int, liked: int) -> None:
        self._queue, self._flags = queue, (needed, liked)
        self._shared: list[Slab] = []

    def allocate(self, size: int) -> Region:
        if size > _LARGEST_SHARER:
            slab = Slab(self._queue, size, *self._flags)
            slab.carve(size)
            return Region(slab, 0, size)
        for slab in self._shared:
            if (offset := slab.carve(size)) is not None:
                return Region(slab, offset, size)
        self._shared.append(Slab(self._queue, _SLAB, *self._flags))
        return self.allocate(size)

    def free(self, region: Region) -> None:
        slab = region.slab
        slab.give_back(region.offset, region.offset + region.size)
        if slab.gaps == [(0, slab.size)]:
            self._queue.synchronize()
            if slab in self._shared:
                self._shared.remove(slab)
            slab.destroy()
