"""The GPU schedule for products: tiles in shared memory, and a patch of results in each thread.

A factor is any term, so that a convolution's windows are cut out as its tile is loaded.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from rlx_splat.kernels.block import sync
from rlx_splat.kernels.language import Value, ti
from rlx_splat.kernels.tensor import terms
from rlx_splat.kernels.tensor.product import Product, as_product
from rlx_splat.kernels.tensor.scalars import Expr, hold
from rlx_splat.kernels.tensor.stage import Axis, Stage, Store, extents, spread
from rlx_splat.kernels.tensor.terms import FLOAT, Term
from rlx_splat.kernels.tensor.trace import Trace, assign, element
from rlx_splat.symbolic import Dim, ceil_div, never_negative, product, unravel

_EPILOGUE_FLOATS = 4608  # results pass through shared memory in rounds of about this many
_RESULTS_AT_ONCE = 4


class Side(NamedTuple):
    """How one factor's own axes are tiled: `threads` threads take `patch` positions each."""

    patch: int
    threads: int
    along_depth: bool = False  # neighbouring threads load along the summed axes

    @property
    def length(self) -> int:
        return self.patch * self.threads

    @property
    def width(self) -> int:
        """A patch comes in runs of this length, which one instruction can read."""
        return next(width for width in (4, 2, 1) if self.patch % width == 0)

    def place(self, thread: Dim, item: Dim) -> Dim:
        return (item // self.width * self.threads + thread) * self.width + item % self.width


@dataclass(frozen=True)
class GpuTiles:
    """A block sums `depth` terms between barriers, and `slices` groups of threads share those."""

    left: Side
    right: Side
    depth: int
    slices: int = 1

    @property
    def threads(self) -> int:
        return self.left.threads * self.right.threads * self.slices

    def pitch(self, side: Side) -> int:
        """The floats between a tile's rows, chosen against bank conflicts."""
        warp_spans_rows = self.left.threads * self.right.threads < 16
        return side.length | 1 if warp_spans_rows else (side.length + 3) // 4 * 4 + 4

    @property
    def tile_floats(self) -> int:
        return self.depth * (self.pitch(self.left) + self.pitch(self.right))

    @property
    def round_floats(self) -> int:
        """What one row of every thread's patch takes."""
        return self.slices * self.left.threads * self.pitch(self.right)

    @property
    def rows_per_round(self) -> int:
        room = max(2 * self.tile_floats, _EPILOGUE_FLOATS) // self.round_floats
        return max(n for n in range(1, max(room, 1) + 1) if self.left.patch % n == 0)

    @property
    def shared_floats(self) -> int:
        return max(2 * self.tile_floats, self.rows_per_round * self.round_floats)

    def emit(self, trace: Trace, stage: Stage) -> None:
        found = as_product(stage)
        assert found is not None
        counts = (
            product(extents(found.batch)),
            ceil_div(found.left.size, self.left.length),
            ceil_div(found.right.size, self.right.length),
        )
        block, thread = Axis("block.0", product(counts)), Axis("thread.0", self.threads)

        def work(trace: Trace, shared: Value) -> None:
            batch, row, column = (
                trace.named(f"tile.{n}", place, counts[n])
                for n, place in enumerate(unravel(block.position, counts))
            )
            starts = row * self.left.length, column * self.right.length
            _Block(self, trace, stage, found, spread(batch, found.batch), starts).run(shared)

        trace.blocks(block, thread, [(self.shared_floats, FLOAT)], work)


class _Block:
    """Traces the work of one block."""

    def __init__(
        self,
        tiles: GpuTiles,
        trace: Trace,
        stage: Stage,
        found: Product,
        batch: dict[str, Dim],
        starts: Sequence[Dim],
    ) -> None:
        self.tiles, self.trace, self.stage, self.starts = tiles, trace, stage, starts
        self.factors, self.sides = (found.left, found.right), (tiles.left, tiles.right)
        self.batch, self.thread = batch, Axis("thread.0", tiles.threads).position
        # A warp covers 4 x 8 patches, and so reads few different values of either factor.
        near = min(tiles.right.threads, 8)
        shape = tiles.slices, tiles.right.threads // near, tiles.left.threads, near
        slice_, far, row, column = unravel(self.thread, shape)
        self.slice = trace.named("slice.0", slice_, tiles.slices)
        self.seats = (
            trace.named("seat.0", row, tiles.left.threads),
            trace.named("seat.1", far * near + column, tiles.right.threads),
        )
        self.sums = [
            [hold(Expr(0.0)) for _ in range(tiles.right.patch)] for _ in range(tiles.left.patch)
        ]

    def run(self, shared: Value) -> None:
        """While one pair of tiles is multiplied, the next is on its way from memory."""
        trace, self.shared = self.trace, shared
        step = Axis("step.0", ceil_div(self.stage.depth, self.tiles.depth))
        loaders = [*self._loaders(0), *self._loaders(1)]
        for put in [load(0) for load in loaders]:
            put(0)
        sync()
        with trace.loop(step):
            # Not a plain symbol, so that no index into shared memory is ever a constant.
            trace.known["half.0"] = hold(trace.known[step.name] & 1)
            half = Axis("half.0", 2).position
            ahead = self._clamped("ahead.0", step.position + 1, step.extent)
            arriving = [load(ahead) for load in loaders] if step.extent != 1 else []
            self._multiply(half)
            for put in arriving:
                put(1 - half)
            sync()
        self._finish()

    def _clamped(self, name: str, position: Dim, extent: Dim) -> Dim:
        if extent == 1:
            return 0
        inside = ti.min(self.trace.index(position), self.trace.index(extent - 1))
        self.trace.known[name] = hold(inside)
        return Axis(name, extent).position

    def _cell(self, half: Dim, which: int, level: Dim, place: Dim) -> Value:
        tiles = self.tiles
        start = half * tiles.tile_floats + which * tiles.depth * tiles.pitch(tiles.left)
        offset = start + level * tiles.pitch(self.sides[which]) + place
        return element(self.shared, self.trace.offset(offset))

    def _loaders(self, which: int) -> Sequence[Callable[[Dim], Callable[[Dim], None]]]:
        """For each element of a tile that this thread loads, a function of the step."""
        side, factor, tiles = self.sides[which], self.factors[which], self.tiles
        count = side.length * tiles.depth
        loaders, known = [], {}
        for first in range(0, count, tiles.threads):
            item = first + self.thread
            if side.along_depth:
                place, level = item // tiles.depth, item % tiles.depth
            else:
                level, place = item // side.length, item % side.length
            if place not in known:
                # Past the end, the last row is loaded again. Its results are never stored.
                position = self.starts[which] + place
                if len(factor.axes) > 1 or not never_negative(factor.size - 1 - position):
                    position = self._clamped(f"own.{which}.{first}", position, factor.size)
                known[place] = self.batch | spread(position, factor.axes)
            wanted = terms.inside(item, count)
            loaders.append(partial(self._load, which, known[place], level, place, wanted))
        return loaders

    def _load(
        self, which: int, known: dict[str, Dim], level: Dim, place: Dim, wanted: Term, step: Dim
    ) -> Callable[[Dim], None]:
        """Start a load. The result puts its value into one half of shared memory."""
        position = step * self.tiles.depth + level
        rewrite = terms.rewriter(known | spread(position, self.stage.over))
        inside = terms.inside(position, self.stage.depth)
        value = self.trace.value(
            terms.guard(inside, rewrite(self.factors[which].value), terms.literal(0, FLOAT))
        )

        def put(half: Dim) -> None:
            with self.trace.when(wanted):
                assign(self._cell(half, which, level, place), value)

        return put

    def _multiply(self, half: Dim) -> None:
        for first in range(0, self.tiles.depth, self.tiles.slices):
            lefts, rights = (
                [
                    hold(self._cell(half, which, first + self.slice, side.place(seat, item)))
                    for item in range(side.patch)
                ]
                for which, (side, seat) in enumerate(zip(self.sides, self.seats, strict=True))
            )
            for left, row in zip(lefts, self.sums, strict=True):
                for right, total in zip(rights, row, strict=True):
                    assign(total, total + left * right)

    def _result(self, slice_: Dim, line: Dim, column: Dim) -> Value:
        tiles = self.tiles
        lines = tiles.rows_per_round * tiles.left.threads
        offset = (line + slice_ * lines) * tiles.pitch(tiles.right) + column
        return element(self.shared, self.trace.offset(offset))

    def _finish(self) -> None:
        """The sums pass through shared memory, where the slices are added up.

        Neighbouring threads then store neighbouring results, and the epilogue is a short loop.
        """
        trace, (left, right), rows = self.trace, self.sides, self.tiles.rows_per_round
        turn = Axis("round.0", left.patch // rows)
        count = rows * left.threads * right.length
        passes = ceil_div(count, self.tiles.threads)
        together = max(n for n in range(1, _RESULTS_AT_ONCE + 1) if passes % n == 0)
        group = Axis("group.0", passes // together)
        with trace.loop(turn):
            for number in range(left.patch // rows):
                with trace.when(terms.inside(turn.position - number, 1)):
                    for row, sums in enumerate(self.sums[number * rows :][:rows]):
                        line = row * left.threads + self.seats[0]
                        for item, total in enumerate(sums):
                            column = right.place(self.seats[1], item)
                            assign(self._result(self.slice, line, column), total)
            sync()
            with trace.loop(group):
                stores: list[Store] = []
                for n in range(together):
                    result = (group.position * together + n) * self.tiles.threads + self.thread
                    stores += self._stores(n, turn.position * rows, result, count)
                trace.store(stores)
            sync()

    def _stores(self, n: int, first_row: Dim, item: Dim, count: int) -> list[Store]:
        """The stage's stores for one of a round's results."""
        trace, (left, right) = self.trace, self.sides
        live = terms.inside(item, count)
        line, column = item // right.length, item % right.length
        total, others = hold(Expr(0.0)), Axis("others.0", self.tiles.slices)
        with trace.when(live), trace.loop(others):
            assign(total, total + self._result(others.position, line, column))
        row = left.place(line % left.threads, first_row + line // left.threads)
        known = dict(self.batch)
        for which, (factor, place) in enumerate(zip(self.factors, (row, column), strict=True)):
            position = self.starts[which] + place
            if factor.size % self.sides[which].length != 0:
                live = terms.both(live, terms.at_least(factor.size - 1, position))
            known |= spread(self._clamped(f"at.{which}.{n}", position, factor.size), factor.axes)
        result = terms.term("given", FLOAT, n)
        trace.known[result] = total
        epilogue = self.stage.rewritten({}, lambda part: result if part.op == "sum" else part)
        return [store._replace(where=live) for store in epilogue.rewritten(known).stores]
