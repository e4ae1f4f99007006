"""The memory of Metal, and of older Vulkan drivers. It is Taichi's, and ends with its runtime."""

from collections.abc import Sequence
from typing import Any
from weakref import WeakSet

import numpy as np

from rlx_splat.errors import RlxError
from rlx_splat.kernels.language import FourInts, Ints, Nothing, ti
from rlx_splat.kernels.launcher import Launcher
from rlx_splat.kernels.memory import HOST_MEMORY, LARGEST_SHADER_BLOCK, Block, Memory
from rlx_splat.kernels.signature import Slot

_COPY_THREADS = 1 << 16
_FEW_WORDS = 4


@ti.kernel
def _copy_words(target: Ints, source: Ints, count: int) -> Nothing:
    for first in range(_COPY_THREADS):
        word = first
        while word < count:
            target[word] = source[word]
            word += _COPY_THREADS


@ti.kernel
def _first_words(source: Ints) -> FourInts:
    return ti.Vector([source[k] for k in ti.static(range(_FEW_WORDS))])


class ShaderMemory(Memory):
    """A handle is a Taichi ndarray of 32-bit words, which a kernel may read as any type."""

    largest_block = LARGEST_SHADER_BLOCK

    def __init__(self, name: str, launcher: Launcher) -> None:
        super().__init__()
        self.name = name
        self._launcher = launcher
        self._blocks: WeakSet[Block] = WeakSet()

    def adopt(self, block: Block) -> Block:
        self._blocks.add(block)
        return block

    def evacuate(self) -> None:
        """Move every live block to the host, before the runtime ends."""
        for block in list(self._blocks):
            if block.memory is self:
                block.move_to(HOST_MEMORY, block.size)
        self.trim()

    def allocate(self, size: int) -> Any:
        try:
            return ti.ndarray(ti.i32, size // 4)
        except RuntimeError as error:
            raise MemoryError from error

    def free(self, handle: Any) -> None:
        ti.sync()  # Taichi never frees an ndarray that is dropped while a launch still lists it

    def synchronize(self) -> None:
        ti.sync()

    def _launch(self, kernel: Any, *args: Any) -> Any:
        if not self._launcher.alive:
            raise RlxError(f"this array was lost when other code restarted Taichi on {self.name}")
        return self._launcher.launch(kernel, args, self._bind_words)

    def _bind_words(self, context: Any, slots: Sequence[Slot], arrays: Sequence[Any]) -> None:
        for slot, words in zip(slots, arrays, strict=True):
            if isinstance(words, np.ndarray):
                place = words.ctypes.data, words.nbytes, words.shape
                context.set_arg_external_array_with_shape(slot, *place, 0)
            else:
                context.set_arg_ndarray(slot, words.arr)

    def write(self, handle: Any, data: np.ndarray) -> None:
        words = (np.pad(data, (0, -len(data) % 4)) if len(data) % 4 else data).view(np.int32)
        if len(words):
            self._launch(_copy_words, handle, words, len(words))

    def read(self, handle: Any, size: int) -> np.ndarray:
        words = np.empty(-(-size // 4), np.int32)
        if len(words) > _FEW_WORDS:
            self._launch(_copy_words, words, handle, len(words))
        else:  # a return value waits for the device once, and an array twice
            context = self._launch(_first_words, handle)
            words[:] = [context.get_struct_ret_int((0, k)) for k in range(len(words))]
        return words.view(np.uint8)[:size]

    def bind(self, context: Any, slots: Sequence[Slot], arrays: Sequence[Any]) -> None:
        for slot, array in zip(slots, arrays, strict=True):
            context.set_arg_ndarray(slot, array.block.handle.arr)
