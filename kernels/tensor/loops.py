"""The plain schedules: every iteration computes its own results, alone or with a few lanes."""

from collections.abc import Sequence
from dataclasses import dataclass

from rlx_splat.kernels.block import sync
from rlx_splat.kernels.language import Value
from rlx_splat.kernels.tensor import terms
from rlx_splat.kernels.tensor.scalars import hold
from rlx_splat.kernels.tensor.stage import Axis, Stage, cut_at_borders, spread
from rlx_splat.kernels.tensor.terms import REDUCTIONS, TRUE, Term
from rlx_splat.kernels.tensor.trace import Trace, assign, element
from rlx_splat.symbolic import Dim, ceil_div, product


def accumulate(trace: Trace, reduction: Term, total: Value, value: Value) -> None:
    dtype = reduction.dtype
    assign(total, trace.apply(REDUCTIONS[reduction.op], dtype, dtype, total, value))


def reduce_over(
    trace: Trace, stage: Stage, loops: Sequence[Axis], where: Term = TRUE, ways: int = 1
) -> None:
    """Run the stage's reductions through these serial loops, and make their results known.

    The last loop keeps `ways` separate totals, which can fill a vector or wait for memory together.
    """
    starts = [terms.neutral(part.op, part.dtype) for part in stage.reductions]
    totals = [list(map(trace.variable, starts, stage.reductions)) for _ in range(ways)]

    def visit(places: Sequence[dict[str, Dim]]) -> None:
        for place, own in zip(places, totals, strict=False):
            rewrite = terms.rewriter(place)
            for reduction, start, total in zip(stage.reductions, starts, own, strict=True):
                value = trace.value(rewrite(terms.guard(where, reduction.args[0], start)))
                accumulate(trace, reduction, total, value)

    with trace.loops(loops[: -1 if ways > 1 else None]):
        if ways == 1:
            visit([{}])
        else:
            name, extent = loops[-1]
            groups, rest = Axis(name, extent // ways), Axis(name, extent % ways)
            with trace.loop(groups):
                visit([{name: groups.position * ways + way} for way in range(ways)])
            if rest.extent != 0:
                with trace.loop(rest):
                    visit([{name: groups.extent * ways + rest.position}])
    while len(totals) > 1:
        half = len(totals) // 2
        for kept, spent in zip(totals[:half], totals[half:], strict=True):
            for reduction, total, value in zip(stage.reductions, kept, spent, strict=True):
                accumulate(trace, reduction, total, value)
        totals = totals[:half]
    trace.known.update(zip(stage.reductions, totals[0], strict=True))


@dataclass(frozen=True)
class CpuLoops:
    """The last `inner` axes are serial loops, and the others are shared among the workers."""

    workers: int
    inner: int
    vectorised: bool
    ways: int = 1

    def emit(self, trace: Trace, stage: Stage) -> None:
        cut = len(stage.axes) - self.inner
        task = Axis("task.0", product(axis.extent for axis in stage.axes[:cut]))
        stage = stage.rewritten(spread(task.position, stage.axes[:cut]))

        runs = cut_at_borders(stage) if self.inner and self.vectorised else [stage]

        def work(trace: Trace) -> None:
            with trace.loops(stage.axes[cut:-1]):
                for run in runs:
                    with trace.loops(run.axes[cut:][-1:]):
                        reduce_over(trace, run, run.over, ways=self.ways)
                        trace.store(run.stores)

        trace.cores(task, self.workers, stage.description() if self.vectorised else None, work)


@dataclass(frozen=True)
class GpuLoops:
    """`lanes` threads share each iteration, and take turns along its first reduced axis.

    They are neighbours if that axis runs through memory, and otherwise as far apart as can be.
    """

    threads: int = 128
    lanes: int = 1
    adjacent: bool = True
    ways: int = 1

    def emit(self, trace: Trace, stage: Stage) -> None:
        teams = self.threads // self.lanes
        block, thread = Axis("block.0", ceil_div(stage.size, teams)), Axis("thread.0", self.threads)
        if self.adjacent:
            team, lane = thread.position // self.lanes, thread.position % self.lanes
        else:
            team, lane = thread.position % teams, thread.position // teams
        # These two stand for sums that may overshoot, and are only used where they do not.
        item, step = Axis("item.0", stage.size), Axis("step.0", 1)
        item_position = block.position * teams + team
        live = terms.inside(item_position, stage.size)
        known = spread(item.position, stage.axes)
        loops, within = stage.over, TRUE
        if self.lanes > 1:
            first, *others = stage.over
            step = Axis(step.name, ceil_div(first.extent, self.lanes))
            known[first.name] = step.position * self.lanes + lane
            loops, within = (step, *others), terms.inside(known[first.name], first.extent)
        stage = stage.rewritten(known)

        def work(trace: Trace, *rows: Value) -> None:
            trace.known[item.name] = trace.index(item_position)
            if self.lanes == 1:
                with trace.when(live):
                    reduce_over(trace, stage, loops, ways=self.ways)
                    trace.store(stage.stores)
                return
            reduce_over(trace, stage, loops, terms.both(live, within), self.ways)
            self._join_lanes(trace, stage.reductions, rows, thread.position, lane)
            with trace.when(terms.both(live, terms.at_least(0, lane))):
                trace.store(stage.stores)

        shared = [(self.threads, part.dtype) for part in stage.reductions if self.lanes > 1]
        trace.blocks(block, thread, shared, work)

    def _join_lanes(
        self, trace: Trace, reductions: list[Term], rows: Sequence[Value], thread: Dim, lane: Dim
    ) -> None:
        """Leave the totals with the first lane, by an eight-way tree in shared memory."""
        apart = 1 if self.adjacent else self.threads // self.lanes
        active = self.lanes
        while active > 1:
            with trace.when(terms.at_least(active - 1, lane)):
                for reduction, row in zip(reductions, rows, strict=True):
                    assign(element(row, trace.index(thread)), trace.known[reduction])
            sync()
            branches = min(active, 8)
            active //= branches
            with trace.when(terms.at_least(active - 1, lane)):
                for reduction, row in zip(reductions, rows, strict=True):
                    for branch in range(1, branches):
                        other = element(row, trace.index(thread + branch * active * apart))
                        accumulate(trace, reduction, trace.known[reduction], hold(other))
        sync()  # the block may go on to more work, and write to the rows again
