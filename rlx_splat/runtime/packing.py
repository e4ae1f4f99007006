"""Packs stages into launches. Buffers that live within one launch share its scratch arrays."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rlx_splat.kernels.tensor import terms
from rlx_splat.kernels.tensor.kernel import Argument, Program
from rlx_splat.kernels.tensor.stage import Axis, Stage
from rlx_splat.kernels.tensor.terms import Buffer, Term
from rlx_splat.symbolic import Dim, ceil_div, never_negative, symbols_in

_MOST_ARRAYS = 24  # with four scratch arrays and Taichi's own, Metal's limit is 31
_MOST_STAGES = 40
_MOST_WRITTEN = 1 << 26  # elements; beside so much work, another launch costs nothing
_ALIGNMENT = 32


class Launch(NamedTuple):
    """One kernel call. It reads some of its arguments; the others are made for it."""

    program: Program
    arguments: list[Buffer]
    reads: list[Buffer]
    writes: list[Buffer]


def pack(work: Sequence[Any], results: Sequence[Buffer], about: Callable[[Dim], int]) -> list[Any]:
    """`work`, with each run of scheduled stages replaced by one or more launches."""
    last_use = {buffer: n for n, item in enumerate(work) for buffer in _buffers([item])}
    last_use.update(dict.fromkeys(results, len(work)))

    def local(start: int, end: int) -> set[Buffer]:
        return {buffer for buffer in _made(work[start:end]) if last_use[buffer] < end}

    def fits(start: int, end: int) -> bool:
        stages = work[start:end]
        return (
            len(stages) <= _MOST_STAGES
            and len(_buffers(stages)) - len(local(start, end)) <= _MOST_ARRAYS
            and sum(about(b.size) for stage in stages for b in stage.writes) <= _MOST_WRITTEN
        )

    # A long graph mostly repeats its layers. Cutting it wherever a stage repeats makes the
    # launches repeat too, and each is compiled only once.
    long = len(work) > _MOST_STAGES
    forms = [_form(item) if long and isinstance(item, Stage) else object() for item in work]
    openings = set()
    packed, start = [], 0
    while start < len(work):
        end = start + 1
        if isinstance(work[start], Stage):
            openings.add(forms[start])
            while (
                end < len(work)
                and isinstance(work[end], Stage)
                and forms[end] not in openings
                and forms[end] not in forms[start:end]
                and fits(start, end + 1)
            ):
                end += 1
        stages = work[start:end]
        packed.append(
            launch_of(stages, local(start, end)) if isinstance(stages[0], Stage) else stages[0]
        )
        start = end
    return packed


def _buffers(work: Iterable[Any]) -> list[Buffer]:
    return list(dict.fromkeys(buffer for item in work for buffer in (*item.reads, *item.writes)))


def _made(stages: Iterable[Stage]) -> set[Buffer]:
    return {store.buffer for stage in stages for store in stage.stores if not store.adds}


def _form(stage: Stage) -> Stage:
    """What is left of a stage when it no longer matters which buffers it uses."""
    return launch_of([stage], set()).program.stages[0]


def launch_of(
    stages: Sequence[Stage], local: set[Buffer], kind: type[Program] = Program, workers: int = 1
) -> Launch:
    """With several workers, each has local buffers of its own."""
    worker = Axis("worker.0", workers).position
    shared = [buffer for buffer in _buffers(stages) if buffer not in local]
    offsets, totals = _lay_out(stages, local)
    scratch = {dtype: Buffer(dtype, size * workers) for dtype, size in totals.items()}
    arguments = [*shared, *scratch.values()]
    numbered = {buffer: Argument(n, buffer.dtype) for n, buffer in enumerate(arguments)}

    def place(part: Term) -> Term:
        if part.op != "load":
            return part
        buffer, offset = part.args
        if buffer in local:
            offset += offsets[buffer] + worker * totals[buffer.dtype]
            buffer = scratch[buffer.dtype]
        return terms.load(numbered[buffer], offset)

    placed = tuple(stage.rewritten({}, place) for stage in stages)
    dims = [dim for stage in placed for dim in (*stage.indices, stage.size, stage.depth)]
    dims += [getattr(stage.schedule, "items", 0) for stage in stages]
    names = {atom.name for dim in dims for atom in symbols_in(dim) if atom.name.isidentifier()}
    made = _made(stages)
    return Launch(
        kind(placed, tuple(buffer.dtype for buffer in arguments), tuple(sorted(names))),
        arguments,
        [buffer for buffer in shared if buffer not in made],
        [*(buffer for buffer in shared if buffer in made), *scratch.values()],
    )


def _lay_out(
    stages: Sequence[Stage], local: set[Buffer]
) -> tuple[Mapping[Buffer, Dim], Mapping[np.dtype, Dim]]:
    """Each local buffer's offset, reusing the room of dead ones, and the total for each type."""
    last_use = {buffer: stage for stage in stages for buffer in _buffers([stage])}
    totals: dict[np.dtype, Dim] = {}
    rooms: dict[Buffer, tuple[np.dtype, Dim, Dim]] = {}  # type, offset and size
    vacant: list[tuple[np.dtype, Dim, Dim]] = []
    for stage in stages:
        for buffer in stage.writes:
            if buffer in local and buffer not in rooms:
                dtype, size = buffer.dtype, buffer.size
                fitting = [r for r in vacant if r[0] == dtype and never_negative(r[2] - size)]
                if fitting:
                    rooms[buffer] = next((r for r in fitting if r[2] == size), fitting[0])
                    vacant.remove(rooms[buffer])
                else:
                    rooms[buffer] = dtype, totals.get(dtype, 0), size
                    padded = ceil_div(size, _ALIGNMENT) * _ALIGNMENT
                    totals[dtype] = totals.get(dtype, 0) + padded
        vacant += [rooms[b] for b in _buffers([stage]) if b in local and last_use[b] is stage]
    return {buffer: room[1] for buffer, room in rooms.items()}, totals
