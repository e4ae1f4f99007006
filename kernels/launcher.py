"""Calls kernels through Taichi's launch context, without the checks of a call from Python.

Those checks cost 8 microseconds an array, which is more than a small render can spare. This
reaches into Taichi's Python internals, which is why its version is pinned.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from rlx_splat.kernels.compiler import compile_kernel
from rlx_splat.kernels.language import ti

Binder = Callable[[Any, tuple[int], Any], None]


class _Signature(NamedTuple):
    """Where each kind of argument stands in a call; and for most, its slot in the context."""

    static: list[int]
    untyped_arrays: list[int]
    arrays: list[tuple[int, tuple[int]]]
    integers: list[tuple[int, tuple[int]]]
    reals: list[tuple[int, tuple[int]]]


def _read_signature(kernel: Any) -> _Signature:
    signature = _Signature([], [], [], [], [])
    for position, argument in enumerate(kernel._primal.arguments):
        kind = argument.annotation
        place = position, (position - len(signature.static),)
        if isinstance(kind, ti.template):
            signature.static.append(position)
        elif isinstance(kind, ti.types.ndarray):
            signature.arrays.append(place)
            if kind.dtype is None:
                signature.untyped_arrays.append(position)
        elif any(kind is real for real in (float, ti.f32)):
            signature.reals.append(place)
        elif any(kind is integer for integer in (int, ti.i32, ti.i64)):
            signature.integers.append(place)
        else:
            raise TypeError(f"{kernel.__name__}: cannot pass {argument.name} of type {kind}")
    return signature


class Launcher:
    """Compiles and launches kernels on the runtime that was current when it was made."""

    def __init__(self) -> None:
        runtime = ti.lang.impl.get_runtime()
        runtime.materialize()  # must happen on the thread that started the runtime
        self._program = runtime.prog
        self._signatures: dict[Any, _Signature] = {}
        self.compiled: dict[tuple[Any, ...], tuple[Any, Any]] = {}

    @property
    def alive(self) -> bool:
        """False once anyone has called `ti.init` or `ti.reset` again."""
        return ti.lang.impl.get_runtime().prog is self._program

    def _compile(self, kernel: Any, args: Sequence[Any], signature: _Signature) -> tuple[Any, Any]:
        primal, examples = kernel._primal, list(args)
        for position, _ in signature.arrays:
            dtype = primal.arguments[position].annotation.dtype
            dtype = args[position].dtype if dtype is None else ti.lang.util.to_numpy_type(dtype)
            examples[position] = np.empty(1, dtype)
        return compile_kernel(self._program, kernel, examples)

    def launch(self, kernel: Any, args: Sequence[Any], bind: Binder) -> Any:
        """Returns the context, which holds anything that the kernel returns."""
        signature = self._signatures.get(kernel)
        if signature is None:
            signature = self._signatures[kernel] = _read_signature(kernel)
        key = (
            kernel,
            *[args[position] for position in signature.static],
            *[args[position].dtype for position in signature.untyped_arrays],
        )
        compiled = self.compiled.get(key)
        if compiled is None:
            compiled = self.compiled[key] = self._compile(kernel, args, signature)
        context = compiled[0].make_launch_context()
        for position, slot in signature.arrays:
            bind(context, slot, args[position])
        for position, slot in signature.integers:
            context.set_arg_int(slot, args[position])
        for position, slot in signature.reals:
            context.set_arg_float(slot, args[position])
        self._program.launch_kernel(compiled[1], context)
        return context
