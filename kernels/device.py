"""A started Taichi runtime, with its memory."""

import atexit
import contextlib
import io
import math
import os
import shutil
import tempfile
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from rlx_splat.cores import usable_cores
from rlx_splat.errors import RlxError
from rlx_splat.kernels import lanes
from rlx_splat.kernels.arrays import LONG, DeviceArray, as_bytes, on_host
from rlx_splat.kernels.cuda_memory import cuda_memory
from rlx_splat.kernels.language import ti
from rlx_splat.kernels.launcher import Launcher
from rlx_splat.kernels.memory import HOST_MEMORY, RUNTIME_LOCK, Memory
from rlx_splat.kernels.shader_memory import ShaderMemory
from rlx_splat.kernels.vulkan.adapter import best_adapter
from rlx_splat.kernels.vulkan.memory import vulkan_memory

MOST_ELEMENTS = 2**31 - 1  # kernels index with 32-bit integers
_LONGEST_LOCK_SECONDS = 600

_spare_folders: list[str] = []


def _start_taichi(name: str) -> None:
    overruling = os.environ.pop("TI_ARCH", None)
    try:
        with contextlib.redirect_stdout(io.StringIO()):  # ti.init prints a greeting
            ti.init(
                arch=getattr(ti, name),
                enable_fallback=False,
                log_level=ti.ERROR,
                # LLVM and SPIR-V have their own optimisers. Taichi's are slow, and they move
                # shared-memory accesses as if no other thread could see them.
                advanced_optimization=False,
                cpu_max_num_threads=usable_cores(),
                # Threads take blocks of a loop as they come free. Taichi would otherwise ignore
                # `block_dim`, and give any loop of up to 512 iterations to one thread.
                make_cpu_multithreading_loop=False,
                default_cpu_block_dim=512,
                unrolling_limit=0,
            )
    except RuntimeError as error:
        raise RlxError(f"device {name} did not start: {error}") from None
    finally:
        if overruling is not None:
            os.environ["TI_ARCH"] = overruling


def _drives_vulkan() -> bool:
    return best_adapter().can_open and not os.environ.get("RLX_SPLAT_TAICHI_VULKAN")


def _prepare_cache() -> None:
    config = ti.lang.impl.current_cfg()
    try:
        os.makedirs(config.offline_cache_file_path, exist_ok=True)
    except OSError:  # Taichi would fail as its runtime ends, even with the cache turned off
        with contextlib.suppress(OSError):
            config.offline_cache_file_path = tempfile.mkdtemp()
            _spare_folders.append(config.offline_cache_file_path)
    # A process that is killed as it holds the cache's lock would turn the cache off for good.
    lock = os.path.join(config.offline_cache_file_path, "ticache.lock")
    with contextlib.suppress(OSError):
        if time.time() - os.path.getmtime(lock) > _LONGEST_LOCK_SECONDS:
            os.remove(lock)


@atexit.register
def _save_kernel_cache() -> None:
    """Taichi writes its cache as its runtime ends, which a launcher would keep it from doing."""
    if RUNTIME_LOCK.acquire(timeout=5):  # a daemon thread may be rendering
        ti.reset()
        RUNTIME_LOCK.release()
    for folder in _spare_folders:
        shutil.rmtree(folder, ignore_errors=True)


class Device:
    """Get one from `use_device`, and use it only inside that block."""

    def __init__(self, name: str, software: bool) -> None:
        _start_taichi(name)
        _prepare_cache()
        self.name = name
        self.is_gpu = name != "cpu"
        self.software = software
        vulkan = vulkan_memory() if name == "vulkan" and _drives_vulkan() else None
        self.launcher = Launcher(vulkan)
        self.memory: Memory
        if name == "cpu":
            self.memory = HOST_MEMORY
        elif name == "cuda":
            self.memory = cuda_memory()
        else:
            self.memory = vulkan or ShaderMemory(name, self.launcher)
        self.lanes = lanes.describe_target(self, vulkan.queue.adapter if vulkan else None)

    def close(self) -> None:
        """Save what would be lost with the runtime."""
        if self.launcher.alive:
            self.synchronize()
            if isinstance(self.memory, ShaderMemory):
                self.memory.evacuate()
        self.memory.trim()

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike = np.float32) -> DeviceArray:
        dtype = np.dtype(dtype)
        return DeviceArray(self.memory.take(math.prod(shape) * dtype.itemsize), shape, dtype)

    def upload(self, array: np.ndarray) -> DeviceArray:
        """A copy of `array` on this device."""
        result = self.empty(array.shape, array.dtype)
        self.memory.write(result.block.handle, as_bytes(array))
        return result

    def borrow(self, array: np.ndarray) -> DeviceArray:
        """`array` for kernels to read. The CPU uses it in place, so it must not change."""
        if self.is_gpu:
            return self.upload(array)
        return on_host(array)

    def mailbox(self) -> tuple[DeviceArray, Callable[[], int]]:
        """`Longs` in which the next kernel leaves one count, and a call that waits for it."""
        block, wait = self.memory.mailbox()
        return DeviceArray(block, (1,), LONG), wait

    def launch(self, kernel: Any, *args: Any) -> None:
        """Queue a kernel. It sees each DeviceArray flat, with the element type that it declares.

        A kernel's `shape` of an array is not its size on every device: pass sizes as scalars.
        """
        compiled, memory = self.launcher.find(kernel, args), self.memory
        arrays = compiled.pick_arrays(args)
        for array in arrays:
            if array.size > MOST_ELEMENTS:
                raise RlxError(f"an array may have {MOST_ELEMENTS:,} elements, not {array.size:,}")
            if array.block.memory is not memory:
                array.block.move_to(memory, array.nbytes)
        compiled.launch(args, arrays, memory.bind)

    def synchronize(self) -> None:
        self.memory.synchronize()
