"""The CPU's schedule for a batch: each vector lane takes one item through a run of stages.

All lanes follow the same indices, so every stage fills its vectors, whatever its windows, strides
and padding. A thread keeps its items' values in its cache, and never waits for another thread.

The vectors are LLVM's own. Its vectoriser would use four lanes on a processor newer than itself.
"""

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np

from rlx_splat.kernels.language import Value, ti
from rlx_splat.kernels.tensor import scalars, terms
from rlx_splat.kernels.tensor.kernel import Program
from rlx_splat.kernels.tensor.loops import accumulate, reduce_over
from rlx_splat.kernels.tensor.scalars import COMPUTED_AS, STORED_AS, Expr, hold
from rlx_splat.kernels.tensor.stage import Axis, Stage, Store
from rlx_splat.kernels.tensor.terms import FLOAT, REDUCTIONS, Term
from rlx_splat.kernels.tensor.trace import Trace, assign, element
from rlx_splat.symbolic import Dim, ceil_div, symbol

CHUNK = "chunk.0"  # the items that a thread has in its lanes
ITEM = "item.0"  # an index into an ordinary array that differs from lane to lane
ACROSS = "across"  # the op that finishes a reduction by joining its lanes

# Taichi generates code for few ops on vectors. The rest run in a loop over the lanes.
_ON_VECTORS = {"add", "sub", "mul", "relu", "select", "equal", "not_equal", "less", "less_equal"}
_ON_VECTORS |= {"greater", "greater_equal", "logical_and", "logical_or", "logical_not"}
_ON_FLOAT_VECTORS = _ON_VECTORS | {"div", "sqrt", "floor", "ceil", "isnan"}
_PREFERS = {"minimum": operator.lt, "maximum": operator.gt}


@cache
def vector_lanes() -> int:
    """Sixteen floats with AVX-512, and otherwise eight, which may be two registers."""
    found = np.show_config(mode="dicts")["SIMD Extensions"].get("found", [])
    return 16 if any(name.startswith(("AVX512", "X86_V4")) for name in found) else 8


def in_lanes(dtype: np.dtype, lanes: int) -> np.dtype:
    """The type of a buffer that has a vector for each element."""
    return np.dtype((dtype, (lanes,)))


def differing(parts: Sequence[Term], differs: Callable[[Term], bool]) -> set[Term]:
    """The terms that differ from lane to lane, given that for loads. Arguments must come first."""
    found: set[Term] = set()
    for part in parts:
        inherited = part.op in REDUCTIONS or not found.isdisjoint(part.args)
        if part.op != ACROSS and (differs(part) if part.op == "load" else inherited):
            found.add(part)
    return found


@dataclass(frozen=True)
class Batch:
    items: Dim
    lanes: int
    workers: int

    @property
    def chunks(self) -> Axis:
        return Axis(CHUNK, ceil_div(self.items, self.lanes))


@dataclass(frozen=True)
class BatchProgram(Program):
    """Its stages describe one item. They all have the same `Batch` as their schedule."""

    def emit(self, arguments: Sequence[Value]) -> None:
        batch: Batch = self.stages[0].schedule
        whole = self.trace(arguments, self.stages[0])

        def each_chunk(trace: Trace) -> None:
            numbers = {name: trace.known[name] for name in (CHUNK, "worker.0")}
            trace.known["zero.0"] = hold(-trace.hidden_zero())
            for stage in self.stages:
                own = self.trace(arguments, stage)
                call = own.apart(stage.description(), partial(_emit_stage, stage), **numbers)
                call()
                # LLVM inlines a function that is called once, and takes a minute over many stages
                # in one. So there is a second call, which never runs.
                with trace.when(terms.at_least(symbol("zero.0"), 1)):
                    call()

        whole.cores(batch.chunks, batch.workers, None, each_chunk)


def _emit_stage(stage: Stage, outer: Trace) -> None:
    trace = _LaneTrace(outer.arrays, outer.known, stage)
    with trace.loops(stage.axes):
        reduce_over(trace, stage, stage.over)
        trace.store(stage.stores)


def _by_item(load: Term) -> bool:
    return ITEM in terms.names_in(load)


class _LaneTrace(Trace):
    """A term is traced as a vector if it differs from lane to lane, and otherwise as a number."""

    def __init__(self, arrays: Mapping[Any, Value], sizes: Mapping[str, Value], stage: Stage):
        super().__init__(arrays, sizes)
        self._batch: Batch = stage.schedule
        self._vectors = differing(stage.parts, lambda x: x.args[0].dtype.shape or _by_item(x))
        # With bounds on this, LLVM sees that no index overflows, and can step through addresses.
        worker = ti.cast(self.known["worker.0"], ti.u32)
        self.known["worker.0"] = hold(
            ti.cast(ti.min(worker, ti.cast(self._batch.workers, ti.u32)), ti.i32)
        )
        self._first = self.index(symbol(CHUNK) * self._batch.lanes)

    def _vector(self, value: Value) -> Value:
        value = Expr(value)
        if value.is_tensor():
            return value
        return hold(ti.lang.matrix.make_matrix([hold(value)] * self._batch.lanes))

    @contextmanager
    def _each_lane(self) -> Iterator[Value]:
        """A loop. The lanes beyond the end of the batch repeat its last item."""
        with self.loop(Axis("lane.0", self._batch.lanes)):
            lane = self.known["lane.0"]
            self.known[ITEM] = hold(ti.min(self._first + lane, self.index(self._batch.items - 1)))
            yield lane

    def _lane_by_lane(self, dtype: np.dtype, compute: Callable[[Value], Value]) -> Value:
        result = self._vector(self.value(terms.literal(0, dtype)))
        with self._each_lane() as lane:
            assign(element(result, lane), ti.cast(compute(lane), COMPUTED_AS[dtype]))
        return result

    def variable(self, start: Term, holds: Term) -> Value:
        value = self.value(start)
        return hold(self._vector(value) if holds in self._vectors else value)

    def apply(self, op: str, given: np.dtype, result: np.dtype, *args: Value) -> Value:
        if not any(Expr(arg).is_tensor() for arg in args):
            return super().apply(op, given, result, *args)
        vectors = list(map(self._vector, args))
        if op in _PREFERS:
            a, b = vectors
            return ti.select(_PREFERS[op](a, b), a, ti.select(a == a, b, a))
        if op in (_ON_FLOAT_VECTORS if given == FLOAT else _ON_VECTORS):
            return super().apply(op, given, result, *vectors)
        return self._lane_by_lane(
            result,
            lambda lane: scalars.apply(
                op, given, result, *(hold(element(vector, lane)) for vector in vectors)
            ),
        )

    def _compute(self, term: Term) -> Value:
        if term.op == "load" and _by_item(term):
            return self._lane_by_lane(term.dtype, lambda lane: self._place(term))
        if term.op == ACROSS:
            return self._join_lanes(term.args[0])
        return super()._compute(term)

    def _join_lanes(self, reduction: Term) -> Value:
        """Fold the upper half of the lanes onto the lower, until one is left."""
        lanes, total = self._batch.lanes, self.known[reduction]
        vector = ti.lang.matrix.make_matrix
        if self._batch.items % lanes != 0:
            live = vector(list(range(lanes))) < self.index(self._batch.items) - self._first
            neutral = self.variable(terms.neutral(reduction.op, reduction.dtype), reduction)
            assign(total, ti.select(live, total, neutral))
        for step in reversed(range(lanes.bit_length() - 1)):
            others = hold(vector([element(total, lane ^ 1 << step) for lane in range(lanes)]))
            accumulate(self, reduction, total, others)
        return element(total, 0)

    def store(self, stores: Sequence[Store]) -> None:
        for store in stores:
            self.value(store.value)
        for place, term, _, _ in stores:
            value = hold(ti.cast(self.value(term), STORED_AS[term.dtype]))
            if _by_item(place):
                with self._each_lane() as lane:
                    assign(self._place(place), element(value, lane))
            else:
                vector = place.args[0].dtype.shape
                assign(self._place(place), self._vector(value) if vector else value)
