"""A stage is one parallel loop nest. The functions here reshape its loops without changing it."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

from rlx_splat.kernels.tensor import terms
from rlx_splat.kernels.tensor.terms import REDUCTIONS, TRUE, Buffer, Term
from rlx_splat.symbolic import (
    Dim,
    Shape,
    Symbolic,
    ceil_div,
    never_negative,
    product,
    ravel,
    substitute,
    symbol,
    terms_of,
    unravel,
)


class Axis(NamedTuple):
    name: str  # not an identifier, so that it differs from the name of every size
    extent: Dim

    @property
    def position(self) -> Dim:
        return 0 if self.extent == 1 else symbol(self.name, self.extent)


def make_axes(prefix: str, shape: Shape) -> tuple[Axis, ...]:
    return tuple(Axis(f"{prefix}.{number}", extent) for number, extent in enumerate(shape))


def positions(axes: Sequence[Axis]) -> Shape:
    return tuple(axis.position for axis in axes)


def extents(axes: Sequence[Axis]) -> Shape:
    return tuple(axis.extent for axis in axes)


def flat_position(axes: Sequence[Axis]) -> Dim:
    return ravel(positions(axes), extents(axes))


def spread(offset: Dim, axes: Sequence[Axis]) -> dict[str, Dim]:
    """The position on each axis, at an offset into all of them."""
    return dict(zip((axis.name for axis in axes), unravel(offset, extents(axes)), strict=True))


class Store(NamedTuple):
    place: Term  # a load of the element to set
    value: Term
    where: Term = TRUE
    adds: bool = False  # atomically, to what an earlier stage left there

    @property
    def buffer(self) -> Buffer:
        place = self.place
        while place.op == "let":
            place = place.args[2]
        return place.args[0]


@dataclass(frozen=True)
class Stage:
    """For every position on `axes`, do the stores. Reductions in them run over `over`."""

    axes: tuple[Axis, ...]
    over: tuple[Axis, ...]
    stores: tuple[Store, ...]
    schedule: Any = None

    @property
    def size(self) -> Dim:
        return product(extents(self.axes))

    @property
    def depth(self) -> Dim:
        return product(extents(self.over))

    @cached_property
    def parts(self) -> list[Term]:
        """Every term that is computed."""
        return terms.walk(part for store in self.stores for part in (store.value, store.where))

    @cached_property
    def loads(self) -> list[Term]:
        return [part for part in self.parts if part.op == "load"]

    @cached_property
    def reductions(self) -> list[Term]:
        return [part for part in self.parts if part.op in REDUCTIONS]

    @cached_property
    def reads(self) -> list[Buffer]:
        return list(dict.fromkeys(part.args[0] for part in self.loads))

    @cached_property
    def writes(self) -> list[Buffer]:
        return list(dict.fromkeys(store.buffer for store in self.stores))

    @cached_property
    def indices(self) -> set[Symbolic]:
        """Every index expression."""
        parts = [*self.parts, *terms.walk(store.place for store in self.stores)]
        return {arg for part in parts for arg in part.args if isinstance(arg, Symbolic)}

    def description(self) -> bytes:
        """The same in every process, and different for a stage that does anything else."""
        parts = terms.walk(part for store in self.stores for part in store[:3])
        numbers: dict[Any, str] = {part: f"#{number}" for number, part in enumerate(parts)}
        rows = [(part.op, part.dtype, *part.args) for part in parts] + list(self.stores)
        lines = [[numbers.get(item, item) for item in row] for row in rows]
        return repr((self.axes, self.over, self.schedule, lines)).encode()

    def rewritten(
        self, known: Mapping[str, Dim], change: Callable[[Term], Term] | None = None, **fields: Any
    ) -> Stage:
        rewrite = terms.rewriter(known, change)
        stores = tuple(
            Store(rewrite(place), rewrite(value), rewrite(where), adds)
            for place, value, where, adds in self.stores
        )
        return replace(self, stores=stores, **fields)


def stride(offset: Dim, axis: Axis) -> Dim:
    """How far an offset moves with the first step along an axis."""
    return substitute(offset, {axis.name: 1}) - substitute(offset, {axis.name: 0})


def merge_axes(stage: Stage) -> Stage:
    """Drop axes of one position, and join neighbours that every index runs through as one."""

    def complexity(dims: Sequence[Dim]) -> int:
        """How many divisions it takes."""
        found = [atom for dim in dims for atoms, _ in terms_of(dim) for atom in atoms]
        inner = [atom.dividend for atom in found if atom.kind != "symbol"]
        return len(inner) + complexity(inner) if inner else 0

    for group in ("axes", "over"):
        axes = [axis for axis in getattr(stage, group) if axis.extent != 1]
        for place in reversed(range(len(axes) - 1)):
            pair = axes[place : place + 2]
            joined = Axis(pair[0].name, product(extents(pair)))
            known, before = spread(joined.position, pair), list(stage.indices)
            if complexity([substitute(index, known) for index in before]) <= complexity(before):
                axes[place : place + 2] = [joined]
                stage = stage.rewritten(known)
        stage = replace(stage, **{group: tuple(axes)})
    return stage


def flatten_reduction(stage: Stage) -> Stage:
    joined = Axis("r.0", stage.depth)
    return stage.rewritten(spread(joined.position, stage.over), over=(joined,))


def unroll(stage: Stage, axis: Axis, factor: int) -> Stage:
    """Each iteration does `factor` positions of an axis, which then share what they load."""
    outer = Axis(axis.name, axis.extent // factor)
    copies = [stage.rewritten({axis.name: outer.position * factor + n}) for n in range(factor)]
    axes = tuple(outer if other == axis else other for other in stage.axes)
    return replace(stage, axes=axes, stores=sum((copy.stores for copy in copies), ()))


def cut_at_borders(stage: Stage) -> list[Stage]:
    """The last axis in up to three runs. The middle one needs no test of its place on that axis."""
    *others, (name, extent) = stage.axes
    if not isinstance(extent, int):
        return [stage]

    def doubtful(value: Dim, inwards: range) -> int:
        """For how many positions `value` may be negative. A wrong count only costs speed."""
        return bisect_left(
            inwards, True, key=lambda x: never_negative(substitute(value, {name: x}))
        )

    first, end = 0, extent
    for value in (part.args[0] for part in stage.parts if part.op == "at_least"):
        step = stride(value, stage.axes[-1])
        if isinstance(step, int) and step > 0:
            first = max(first, doubtful(value, range(extent)))
        elif isinstance(step, int) and step < 0:
            end = min(end, extent - doubtful(value, range(extent)[::-1]))
    if end - first < extent / 2:
        return [stage]
    runs = [(start, Axis(name, stop - start)) for start, stop in pairwise((0, first, end, extent))]
    return [
        stage.rewritten({name: start + run.position}, axes=(*others, run))
        for start, run in runs
        if run.extent
    ]


def split_reduction(stage: Stage, length: Dim) -> tuple[Stage, Stage]:
    """One stage that reduces pieces of the first reduced axis, and one that joins the pieces."""
    whole, *others = stage.over
    pieces, within = Axis("piece.0", ceil_div(whole.extent, length)), Axis(whole.name, length)
    position = pieces.position * length + within.position
    rewrite, inside = terms.rewriter({whole.name: position}), terms.inside(position, whole.extent)
    joining = Axis("r.0", pieces.extent)
    stores, joined = [], {}
    for reduction in stage.reductions:
        op, dtype = reduction.op, reduction.dtype
        partial = Buffer(dtype, pieces.extent * stage.size)
        value, neutral = rewrite(reduction.args[0]), terms.neutral(op, dtype)
        if (op, value.op) == ("sum", "mul"):  # a product stays one
            value = terms.term("mul", dtype, *(terms.guard(inside, x, neutral) for x in value.args))
        else:
            value = terms.guard(inside, value, neutral)
        place = terms.load(partial, flat_position((pieces, *stage.axes)))
        stores.append(Store(place, terms.term(op, dtype, value)))
        piece = terms.load(partial, flat_position((joining, *stage.axes)))
        joined[reduction] = terms.term(op, dtype, piece)
    first = Stage((pieces, *stage.axes), (within, *others), tuple(stores))
    return first, stage.rewritten({}, lambda part: joined.get(part, part), over=(joining,))
