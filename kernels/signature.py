"""How a kernel's arguments are sorted by kind, once, so that a launch need not look at them."""

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

from rlx_splat.kernels.language import Longs, ti

Slot = tuple[int]
Binder = Callable[[Any, Sequence[Slot], Sequence[Any]], None]  # context, slots, arrays
_CODES = ((float, "f"), (ti.f32, "f"), (int, "i"), (ti.i32, "i"), (ti.i64, "q"))


class Scalar(NamedTuple):
    position: int
    slot: Slot
    code: str  # as `struct` names its type


class Signature(NamedTuple):
    """Where each kind of argument stands in a call; and for most, its slot in the context."""

    pick_static: Callable[[Sequence[Any]], Sequence[Any]]
    pick_arrays: Callable[[Sequence[Any]], Sequence[Any]]
    array_slots: tuple[Slot, ...]
    untyped_arrays: list[int]
    scalars: list[Scalar]


def picker(positions: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """Unlike `itemgetter`, it gives a sequence for fewer than two positions too."""
    if len(positions) > 1:
        return itemgetter(*positions)
    return itemgetter(slice(positions[0], positions[0] + 1) if positions else slice(0))


def read_signature(kernel: Any) -> Signature:
    static: list[int] = []
    arrays, untyped, scalars = {}, [], []
    for position, argument in enumerate(kernel._primal.arguments):
        kind, slot = argument.annotation, (position - len(static),)
        if isinstance(kind, ti.template):
            static.append(position)
        elif isinstance(kind, ti.types.ndarray):
            arrays[position] = slot
            if kind.dtype is None and kind is not Longs:
                untyped.append(position)
        elif code := next((code for each, code in _CODES if each is kind), None):
            scalars.append(Scalar(position, slot, code))
        else:
            raise TypeError(f"{kernel.__name__}: cannot pass {argument.name} of type {kind}")
    slots = tuple(arrays.values())
    return Signature(picker(static), picker(list(arrays)), slots, untyped, scalars)
