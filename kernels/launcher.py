"""Calls kernels through Taichi's launch context, without the checks of a call from Python.

Those checks cost 8 microseconds an array, which is more than a small render can spare. This
reaches into Taichi's Python internals, which is why its version is pinned.
"""

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from rlx_splat.kernels import lanes
from rlx_splat.kernels.compiler import compile_kernel
from rlx_splat.kernels.language import Longs, Words, ti

Slot = tuple[int]
Binder = Callable[[Any, Sequence[Slot], Sequence[Any]], None]  # context, slots, arrays


class _Signature(NamedTuple):
    """Where each kind of argument stands in a call; and for most, its slot in the context."""

    pick_static: Callable[[Sequence[Any]], Sequence[Any]]
    pick_arrays: Callable[[Sequence[Any]], Sequence[Any]]
    array_slots: tuple[Slot, ...]
    untyped_arrays: list[int]
    integers: list[tuple[int, Slot]]
    reals: list[tuple[int, Slot]]


def _picker(positions: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    if len(positions) > 1:
        return itemgetter(*positions)
    return itemgetter(slice(positions[0], positions[0] + 1) if positions else slice(0))


def _read_signature(kernel: Any) -> _Signature:
    static: list[int] = []
    arrays, untyped, integers, reals = {}, [], [], []
    for position, argument in enumerate(kernel._primal.arguments):
        kind, slot = argument.annotation, (position - len(static),)
        if isinstance(kind, ti.template):
            static.append(position)
        elif isinstance(kind, ti.types.ndarray):
            arrays[position] = slot
            if kind.dtype is None and kind is not Longs:
                untyped.append(position)
        elif any(kind is real for real in (float, ti.f32)):
            reals.append((position, slot))
        elif any(kind is integer for integer in (int, ti.i32, ti.i64)):
            integers.append((position, slot))
        else:
            raise TypeError(f"{kernel.__name__}: cannot pass {argument.name} of type {kind}")
    slots = tuple(arrays.values())
    return _Signature(_picker(static), _picker(list(arrays)), slots, untyped, integers, reals)


def _example(kind: Any, value: Any) -> Any:
    """What stands for an argument while its kernel compiles."""
    if not isinstance(kind, ti.types.ndarray):
        return value
    if kind is Longs or (kind is Words and value.dtype == np.int64):
        return np.empty(1, np.float64 if lanes.target.float_longs else np.int64)
    return np.empty(
        1, value.dtype if kind.dtype is None else ti.lang.util.to_numpy_type(kind.dtype)
    )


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

    def _compile(self, kernel: Any, args: Sequence[Any]) -> tuple[Any, Any]:
        kinds = [argument.annotation for argument in kernel._primal.arguments]
        return compile_kernel(self._program, kernel, list(map(_example, kinds, args)))

    def launch(self, kernel: Any, args: tuple[Any, ...], bind: Binder) -> Any:
        """Returns the context, which holds anything that the kernel returns."""
        signature = self._signatures.get(kernel)
        if signature is None:
            signature = self._signatures[kernel] = _read_signature(kernel)
        pick_static, pick_arrays, array_slots, untyped, integers, reals = signature
        key = kernel, *pick_static(args)
        for position in untyped:
            key += (args[position].dtype,)
        compiled = self.compiled.get(key)
        if compiled is None:
            compiled = self.compiled[key] = self._compile(kernel, args)
        context = compiled[0].make_launch_context()
        bind(context, array_slots, pick_arrays(args))
        for position, slot in integers:
            context.set_arg_int(slot, args[position])
        for position, slot in reals:
            context.set_arg_float(slot, args[position])
        self._program.launch_kernel(compiled[1], context)
        return context
