"""Merges elementwise stages into earlier ones: epilogues, and siblings that read the same data."""

from collections.abc import Sequence
from dataclasses import replace

from rlx_splat.kernels.tensor.stage import Stage, flat_position, spread
from rlx_splat.kernels.tensor.terms import Buffer
from rlx_splat.runtime.lowering import Call

_MOST_BUFFERS = 20
_MOST_TERMS = 500
_DEEPEST_TERM = 100  # terms are walked recursively, and Python's stack is short
_NEAR = 4  # how many stages back a sibling is looked for


def fuse(work: Sequence[Stage | Call], results: Sequence[Buffer]) -> list[Stage | Call]:
    fused: list[Stage | Call] = []
    writers: dict[Buffer, int] = {}
    for item in work:
        latest = max((writers.get(buffer, -1) for buffer in item.reads), default=-1)
        near = range(max(latest + 1, len(fused) - _NEAR), len(fused))
        for place in [latest, *near] if latest >= 0 else near:
            if merged := _merge(fused[place], item):
                fused[place] = merged
                break
        else:
            place = len(fused)
            fused.append(item)
        writers.update(dict.fromkeys(item.writes, place))
    return _without_dead_stores(fused, results)


def _merge(host: Stage | Call, guest: Stage | Call) -> Stage | None:
    """`host` doing the work of `guest` too, if each iteration has all that it needs for that."""
    if isinstance(host, Call) or isinstance(guest, Call) or guest.over or guest.size != host.size:
        return None
    written, read = set(host.writes), set(guest.reads)
    if (
        host.size == 0
        or any(store.adds for store in host.stores + guest.stores)
        or (read.isdisjoint(written) and (host.over or read.isdisjoint(host.reads)))
        or len({*written, *host.reads, *read, *guest.writes}) > _MOST_BUFFERS
        or len(host.parts) + len(guest.parts) > _MOST_TERMS
    ):
        return None
    values = {store.place: store.value for store in host.stores}
    known = spread(flat_position(host.axes), guest.axes)
    moved = guest.rewritten(known, lambda part: values.get(part, part))
    if not written.isdisjoint(moved.reads) or _nesting(moved) > _DEEPEST_TERM:
        return None
    return replace(host, stores=host.stores + moved.stores)


def _nesting(stage: Stage) -> int:
    depths: dict[object, int] = {}
    for part in stage.parts:
        depths[part] = 1 + max(depths.get(arg, 0) for arg in part.args)
    return max(depths.values())


def _without_dead_stores(work: list[Stage | Call], results: Sequence[Buffer]) -> list[Stage | Call]:
    needed, kept = set(results), []
    for item in reversed(work):
        if isinstance(item, Stage):
            item = replace(item, stores=tuple(s for s in item.stores if s.buffer in needed))
        if not needed.isdisjoint(item.writes):
            needed.update(item.reads)
            kept.append(item)
    return kept[::-1]
