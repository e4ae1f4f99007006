"""Finds the stages that treat each item of a batch by itself, for the CPU to run in vector lanes.

They become one launch. Their buffers hold a vector for each element of one item, and whatever
enters or leaves by item is copied. A reduction over the batch leaves a result for each chunk of
items, and an ordinary stage joins those.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import product as combinations
from math import ceil, prod
from typing import Any, NamedTuple

from rlx_splat.kernels.tensor import terms
from rlx_splat.kernels.tensor.batch import (
    ACROSS,
    ITEM,
    Batch,
    BatchProgram,
    differing,
    in_lanes,
    vector_lanes,
)
from rlx_splat.kernels.tensor.product import as_product
from rlx_splat.kernels.tensor.source import cpu_cores
from rlx_splat.kernels.tensor.stage import Axis, Stage, Store, flat_position, merge_axes, unroll
from rlx_splat.kernels.tensor.terms import TRUE, Buffer, Term
from rlx_splat.runtime.packing import Launch, launch_of
from rlx_splat.symbolic import Dim, symbol, symbols_in

_FEWEST_ITEMS = 16
_MOST_STAGES = 64
# In the average stage that has any. Fewer are not worth the longer compile.
_LEAST_PRODUCTS = 1 << 20
# A copy in or out moves one lane at a time. It takes this many products to make up for it, and
# fewer in a convolution, which would have to write its windows out for BLAS.
_PRODUCTS_PER_COPY, _WINDOWED_PER_COPY = 64, 8
_PRODUCTS_PER_WORKER = 1 << 22
_LONG_WAIT = 1 << 26  # products; for fewer, idle cores cost less than waking them for each stage
_WIDE = 64  # BLAS is faster for matrices that are this wide in every direction
_LONGEST_SUM = 1 << 14  # longer serial sums lose digits
_SHORTEST_SUM = 8  # joining the lanes would take longer than a shorter one
_FEW_PARTIALS, _MOST_PARTIALS = 1 << 16, 1 << 24
_LARGEST_ITEM = 1 << 16  # elements in a buffer; sixteen such items are far beyond a core's cache
_MOST_UNROLLED_TERMS = 720

About = Callable[[Dim], int]


class _Member(NamedTuple):
    """A stage, and its axis that runs over the items. That may be a reduced one."""

    stage: Stage
    axis: Axis

    @property
    def joins_items(self) -> bool:
        return self.axis in self.stage.over

    @property
    def parts(self) -> list[Term]:
        """The terms that the lanes compute."""
        return terms.walk(self.stage.reductions) if self.joins_items else self.stage.parts

    def by_item(self, load: Term) -> bool:
        return self.axis.name in terms.names_in(load)

    def within_item(self, load: Term) -> Dim | None:
        """The offset within an item's share of the buffer, if the load keeps to that share."""
        buffer, offset = load.args
        share = buffer.size // self.axis.extent
        rest = offset - share * self.axis.position
        own = self.by_item(load) and all(x.name != self.axis.name for x in symbols_in(rest))
        return rest if own and share * self.axis.extent == buffer.size else None

    def lanes_agree(self, made: set[Buffer]) -> bool:
        """Whether all items take the same path, and none needs what the batch made for another."""
        places = [] if self.joins_items else [store.place for store in self.stage.stores]
        vectors = differing(self.parts, self.by_item)
        for part in [*self.parts, *places]:
            if part.op == "load" and self.by_item(part):
                agrees = self.within_item(part) is not None
            elif part.op == "load":
                agrees = part.args[0] not in made and part not in places
            elif part.op in ("integer", "at_least"):
                agrees = not self.by_item(part)
            else:
                choosing = {"guard": part.args[:1], "let": part.args[1:2]}.get(part.op, ())
                agrees = vectors.isdisjoint(choosing)
            if not agrees:
                return False
        return True

    def suits_lanes(self, about: About) -> bool:
        stage, items = self.stage, about(self.axis.extent)
        depth = about(stage.depth) // (items if self.joins_items else 1)
        if self.joins_items:
            partials = about(stage.size) * items // vector_lanes()
            if partials > (_FEW_PARTIALS if depth < _SHORTEST_SUM else _MOST_PARTIALS):
                return False
        shares = [x.args[0].size for x in self.parts if x.op == "load" and self.by_item(x)]
        if max(map(about, [stage.size, *shares])) > _LARGEST_ITEM * items:
            return False
        found = as_product(stage)
        wide = found and min(map(about, (found.left.size, found.right.size, stage.depth))) >= _WIDE
        return depth <= _LONGEST_SUM and (not wide or _has_windows(stage, about))


def in_batches(work: Sequence[Any], results: Sequence[Buffer], about: About) -> list[Any]:
    """`work`, with launches in place of the stages that gain by them."""
    done: list[Any] = []
    rest = list(work)
    for items in dict.fromkeys(item.axes[0].extent for item in work if _products(item, about)):
        while about(items) >= _FEWEST_ITEMS:
            before, members, after = _divide(rest, items, about)
            if not members:
                break
            done += before
            rest = after
            if batched := _launch(members, {*results, *_used(after)}, about):
                done += batched
            else:
                done += [member.stage for member in members]
        done, rest = [], done + rest
    return rest


def _used(work: Iterable[Any]) -> set[Buffer]:
    return {buffer for item in work for buffer in (*item.reads, *item.writes)}


def _products(item: Any, about: About) -> int:
    counted = isinstance(item, Stage) and item.axes and as_product(item)
    return about(item.size * item.depth) if counted else 0


def _has_windows(stage: Stage, about: About) -> bool:
    """Whether a load visits more positions than its buffer has elements."""
    axes = stage.axes + stage.over
    return any(
        prod(about(x.extent) for x in axes if x.name in terms.names_in(load))
        > about(load.args[0].size)
        for load in stage.loads
    )


def _divide(work: Sequence[Any], items: Dim, about: About) -> tuple[list, list[_Member], list]:
    """The first batch in `work`, with what must run before it and what can run after it."""
    before, after = [], []
    members: list[_Member] = []
    made: set[Buffer] = set()
    late: set[Buffer] = set()
    for item in work:
        used = _used([item])
        free = used.isdisjoint(late) and len(members) < _MOST_STAGES
        if free and (member := next(_memberships(item, items, made, about), None)):
            members.append(member)
            (late if member.joins_items else made).update(item.writes)
        elif used.isdisjoint(made) and used.isdisjoint(late):
            before.append(item)
        else:
            after.append(item)
            late.update(item.writes)
    return before, members, after


def _memberships(item: Any, items: Dim, made: set[Buffer], about: About) -> Iterator[_Member]:
    if isinstance(item, Stage) and all(s.where is TRUE and not s.adds for s in item.stores):
        for axis in (*item.axes[:1], *item.over):
            member = _Member(item, axis)
            if axis.extent == items and member.lanes_agree(made) and member.suits_lanes(about):
                yield member


class _Rewriter:
    """Turns members into stages for one item."""

    def __init__(self, batch: Batch) -> None:
        self._batch = batch
        self.stages: list[Stage] = []
        self.finishing: list[Stage] = []
        self.own: dict[Buffer, Buffer] = {}  # what holds a buffer's elements for one chunk

    def _buffer_for(self, buffer: Buffer) -> Buffer:
        dtype, share = in_lanes(buffer.dtype, self._batch.lanes), buffer.size // self._batch.items
        return self.own.setdefault(buffer, Buffer(dtype, share))

    def copy(self, buffer: Buffer, *, inwards: bool) -> None:
        own = self._buffer_for(buffer)
        axis = Axis("i.0", own.size)
        inside = terms.load(own, axis.position)
        outside = terms.load(buffer, symbol(ITEM) * own.size + axis.position)
        store = Store(inside, outside) if inwards else Store(outside, inside)
        self.stages.append(Stage((axis,), (), (store,)))

    def add(self, member: _Member) -> None:
        for part in member.parts:
            if part.op == "load" and member.by_item(part) and part.args[0] not in self.own:
                self.copy(part.args[0], inwards=True)

        def move(part: Term) -> Term:
            offset = member.within_item(part) if part.op == "load" else None
            return part if offset is None else terms.load(self._buffer_for(part.args[0]), offset)

        stage = self._by_chunks(member.stage) if member.joins_items else member.stage
        axes, over = (tuple(x for x in xs if x != member.axis) for xs in (stage.axes, stage.over))
        self.stages.append(stage.rewritten({}, move, axes=axes, over=over))

    def _by_chunks(self, stage: Stage) -> Stage:
        chunks = self._batch.chunks
        joining, stores, joined = Axis("r.0", chunks.extent), [], {}
        for reduction in stage.reductions:
            partial = Buffer(reduction.dtype, chunks.extent * stage.size)
            place = terms.load(partial, flat_position((chunks, *stage.axes)))
            stores.append(Store(place, terms.term(ACROSS, reduction.dtype, reduction)))
            piece = terms.load(partial, flat_position((joining, *stage.axes)))
            joined[reduction] = terms.term(reduction.op, reduction.dtype, piece)
        self.finishing.append(stage.rewritten({}, lambda x: joined.get(x, x), over=(joining,)))
        return replace(stage, stores=tuple(stores))


def _launch(members: Sequence[_Member], wanted: set[Buffer], about: About) -> list[Launch | Stage]:
    """The launch and the stages that finish its reductions, or nothing if it would not pay."""
    counts = [count for member in members if (count := _products(member.stage, about))]
    products = sum(counts)
    if not counts or products < _LEAST_PRODUCTS * len(counts):
        return []
    items, lanes, cores = members[0].axis.extent, vector_lanes(), cpu_cores()
    chunks = ceil(about(items) / lanes)
    batch = Batch(items, lanes, min(cores, chunks, ceil(products / _PRODUCTS_PER_WORKER)))
    busiest = products * ceil(chunks / batch.workers) * lanes / about(items)
    if busiest > max(_LONG_WAIT, 1.5 * products / cores):
        return []
    rewriter = _Rewriter(batch)
    for member in members:
        rewriter.add(member)
    wanted = wanted | _used(rewriter.finishing)
    made = [x for member in members if not member.joins_items for x in member.stage.writes]
    for buffer in made:
        if buffer in wanted:
            rewriter.copy(buffer, inwards=False)
    copied = sum(about(x.size) for x in rewriter.own if x in wanted or x not in made)
    paid_for = sum(
        _products(stage, about)
        / (_WINDOWED_PER_COPY if _has_windows(stage, about) else _PRODUCTS_PER_COPY)
        for stage, _ in members
    )
    if copied > paid_for:
        return []
    stages = [replace(_tiled(merge_axes(x), batch.lanes), schedule=batch) for x in rewriter.stages]
    launch = launch_of(stages, set(rewriter.own.values()), BatchProgram, batch.workers)
    return [launch, *rewriter.finishing]


def _tiled(stage: Stage, registers: int) -> Stage:
    """Reduce for several positions at once: they share loads, and their additions overlap."""
    if not stage.over:
        return stage
    most = min(registers // len(stage.reductions), _MOST_UNROLLED_TERMS // len(stage.parts))
    parts = [terms.names_in(x) for x in terms.walk(stage.reductions) if x.op != "literal"]
    choices = [
        [1, *(n for n in range(2, most + 1) if axis.extent % n == 0)] for axis in stage.axes[-4:]
    ]

    def cost(factors: tuple[int, ...]) -> float:
        """Instructions for each position, with a little against long code."""
        sizes = dict(zip((axis.name for axis in stage.axes[-4:]), factors, strict=True))
        count = sum(prod(sizes.get(name, 1) for name in names) for names in parts)
        return max(count, 16) / prod(factors) + prod(factors) / 100

    fitting = (factors for factors in combinations(*choices) if prod(factors) <= max(most, 1))
    for axis, factor in zip(stage.axes[-4:], min(fitting, key=cost), strict=True):
        stage = unroll(stage, axis, factor)
    return stage
