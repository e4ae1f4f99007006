"""Calls kernels through Taichi's launch context, without the checks of a call from Python.

Those checks cost 8 microseconds an array, which is more than a small render can spare. This
reaches into Taichi's Python internals, which is why its version is pinned.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rlx_splat.kernels import lanes
from rlx_splat.kernels.compiler import Compiled, compile_kernel
from rlx_splat.kernels.language import Longs, Words, ti
from rlx_splat.kernels.signature import Binder, Signature, read_signature
from rlx_splat.kernels.vulkan.memory import VulkanMemory


def _example(kind: Any, value: Any) -> Any:
    """What stands for an argument while its kernel compiles."""
    if not isinstance(kind, ti.types.ndarray):
        return value
    if kind is Longs or (kind is Words and value.dtype == np.int64):
        return np.empty(1, np.float64 if lanes.target.float_longs else np.int64)
    return np.empty(
        1, value.dtype if kind.dtype is None else ti.lang.util.to_numpy_type(kind.dtype)
    )


def examples_for(kernel: Any, args: Sequence[Any]) -> list[Any]:
    return list(map(_example, [argument.annotation for argument in kernel._primal.arguments], args))


class Launcher:
    """Compiles and launches kernels on the runtime that was current when it was made."""

    def __init__(self, vulkan: VulkanMemory | None = None) -> None:
        runtime = ti.lang.impl.get_runtime()
        runtime.materialize()  # must happen on the thread that started the runtime
        self._program = runtime.prog
        self._vulkan = vulkan
        self._signatures: dict[Any, Signature] = {}
        self.compiled: dict[tuple[Any, ...], Compiled] = {}

    @property
    def alive(self) -> bool:
        """False once anyone has called `ti.init` or `ti.reset` again."""
        return ti.lang.impl.get_runtime().prog is self._program

    def _compile(self, kernel: Any, args: Sequence[Any]) -> Compiled:
        return compile_kernel(self._program, kernel, examples_for(kernel, args), self._vulkan)

    def find(self, kernel: Any, args: tuple[Any, ...]) -> Compiled:
        """The variant of a kernel that these arguments call for."""
        signature = self._signatures.get(kernel)
        if signature is None:
            signature = self._signatures[kernel] = read_signature(kernel)
        key = kernel, *signature.pick_static(args)
        for position in signature.untyped_arrays:
            key += (args[position].dtype,)
        compiled = self.compiled.get(key)
        if compiled is None:
            compiled = self.compiled[key] = self._compile(kernel, args)
        return compiled

    def launch(self, kernel: Any, args: tuple[Any, ...], bind: Binder) -> Any:
        """Returns Taichi's context, which holds anything that the kernel returns."""
        compiled = self.find(kernel, args)
        return compiled.launch(args, compiled.pick_arrays(args), bind)
