"""Host memory that a GPU can reach, through which results and counts come back."""

import ctypes
from abc import abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np

from rlx_splat.kernels.memory import Block, HostMemory, Memory

# Results arrive ten times faster in pinned memory. It cannot be paged out, so callers who keep
# many results get ordinary memory past this many bytes.
_MOST_PINNED = 512 << 20
_MAILBOXES = 4096  # more than a driver queues, so no kernel writes to one that is reused
_MAILBOX_BYTES = 256  # Vulkan may bind a buffer only at such steps
_LOW_HALF = 2**32 - 1


class PinnedMemory(HostMemory):
    @abstractmethod
    def address(self, handle: Any) -> int: ...

    def has_room(self, size: int) -> bool:
        return self.used_bytes() + size <= _MOST_PINNED

    def array(self, size: int) -> tuple[Any, np.ndarray]:
        """A handle, and its bytes. They return to the pool once all views of them are dropped."""
        block = self.take(size)
        view: Any = (ctypes.c_uint8 * block.size).from_address(self.address(block.handle))
        view.block = block
        return block.handle, np.frombuffer(view, np.uint8, size)


class Mailboxes:
    """Words in the host's memory, so that a wait for one skips any work that is queued later."""

    def __init__(self, memory: Memory, pinned: PinnedMemory, busy: Callable[[], bool]) -> None:
        self._memory, self._busy = memory, busy
        self._handle, data = pinned.array(_MAILBOXES * _MAILBOX_BYTES)
        self._words = data.view(np.int64)[:: _MAILBOX_BYTES // 8].data
        self._move_to(0)

    def _move_to(self, place: int) -> None:
        handle = self._memory.after(self._handle, place * _MAILBOX_BYTES)
        self._place, self._block = place, Block(self._memory, handle, 0)

    def next(self) -> tuple[Block, Callable[[], int]]:
        """See `Memory.mailbox`."""
        words, busy = self._words, self._busy
        if words[self._place] < 0:  # a kernel has yet to write there
            self._move_to((self._place + 1) % _MAILBOXES)
        place = self._place
        words[place] = -1

        def wait() -> int:
            # The two halves may arrive apart.
            while ((word := words[place]) < 0 or word & _LOW_HALF == _LOW_HALF) and busy():
                pass
            return words[place]

        return self._block, wait
