"""Chooses how each stage runs on a device."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from rlx_splat.kernels.lanes import target
from rlx_splat.kernels.tensor import terms
from rlx_splat.kernels.tensor.blas import BlasPlanner, as_view
from rlx_splat.kernels.tensor.loops import CpuLoops, GpuLoops
from rlx_splat.kernels.tensor.product import Factor, Product, as_product, run_length
from rlx_splat.kernels.tensor.source import cpu_cores
from rlx_splat.kernels.tensor.stage import (
    Axis,
    Stage,
    extents,
    flatten_reduction,
    merge_axes,
    split_reduction,
    stride,
    unroll,
)
from rlx_splat.kernels.tensor.terms import Term
from rlx_splat.kernels.tensor.tiling import Operand, Problem, best_tiling
from rlx_splat.symbolic import Dim, product, symbols_in, terms_of, value_of

_BUSY_THREADS = 1 << 18  # enough to fill a large GPU
_SHARED_FLOATS, _CUDA_SHARED_FLOATS = 8192, 8448  # the first is Metal's limit
_LEAST_TILED = 1 << 21  # products; fewer are done by the time that a launch takes anyway
_LEAST_FOR_BLAS = 1 << 17
_MOST_WRITTEN_FOR_BLAS = 1 << 28
_LONGEST_CPU_SUM = 4096  # longer serial sums lose digits
_CPU_WORK_PER_WORKER = 400_000  # terms; less is not worth waking a thread for
_LEAST_UNROLLED = 1 << 16  # terms; less is not worth a longer compile for
_MOST_UNROLLED_TERMS = 720


def _power_of_two_below(value: float) -> int:
    return 1 << max(int(value).bit_length() - 1, 0)


class Scheduler(ABC):
    """`hints` has a typical value for each symbolic size. It affects speed, and never results."""

    def __init__(self, hints: Mapping[str, int]) -> None:
        self._hints = hints

    def about(self, dim: Dim) -> int:
        return max(value_of(dim, self._hints), 1)

    @abstractmethod
    def schedule(self, stage: Stage) -> list[Any]:
        """Work that does the same: stages, each with its schedule, and calls of BLAS."""

    def along_depth(self, factor: Factor, stage: Stage) -> bool:
        """Whether a factor lies in memory along the summed axes, more than along its own."""
        summed, own = (self.about(run_length(factor.value, a)) for a in (stage.over, factor.axes))
        return summed > own

    def reduces_along_memory(self, stage: Stage) -> bool:
        """Whether the load that covers the most elements runs along the last reduced axis."""

        def rank(load: Term) -> tuple[int, bool]:
            names = terms.names_in(load)
            covered = product(axis.extent for axis in stage.axes + stage.over if axis.name in names)
            return self.about(covered), stride(load.args[1], stage.over[-1]) == 1

        loads = [part for part in terms.walk(stage.reductions) if part.op == "load"]
        return max(map(rank, loads), default=(0, False))[1]


class GpuScheduler(Scheduler):
    def schedule(self, stage: Stage) -> list[Any]:
        stage = merge_axes(stage)
        if not stage.over:
            return [replace(stage, schedule=GpuLoops())]
        found = as_product(stage)
        if found and found.left.axes and self.about(stage.size * stage.depth) >= _LEAST_TILED:
            return self._tiled(stage, found) or self._in_lanes(stage)
        return self._in_lanes(stage)

    def problem(self, stage: Stage, found: Product) -> Problem:
        left, right = (
            Operand(
                self.about(factor.size),
                self.along_depth(factor, stage),
                4 + min(len(terms.walk([factor.value])), 6),
            )
            for factor in (found.left, found.right)
        )
        period = self.about(product(extents(stage.over[1:])))
        batch = self.about(product(extents(found.batch)))
        room = _CUDA_SHARED_FLOATS if target.name == "cuda" else _SHARED_FLOATS
        return Problem(
            batch, left, right, self.about(stage.depth), period if period <= 32 else 1, room
        )

    def _tiled(self, stage: Stage, found: Product) -> list[Any]:
        tiling = best_tiling(self.problem(stage, found))
        if tiling is None:
            return []
        if tiling.piece is None:
            return [replace(stage, schedule=tiling.tiles)]
        first, second = split_reduction(flatten_reduction(stage), tiling.piece)
        return [replace(first, schedule=tiling.tiles), *self.schedule(second)]

    def _in_lanes(self, stage: Stage) -> list[Any]:
        size, depth = self.about(stage.size), self.about(stage.depth)
        adjacent = size < 8 or self.reduces_along_memory(stage)
        stage = flatten_reduction(stage)
        wanted = max(_BUSY_THREADS // size, 32 if adjacent else 1, depth // 1024)
        lanes = _power_of_two_below(min(wanted, depth // 4, 256 if adjacent else 32))
        later = []
        if depth > 64 * lanes and wanted >= 4 * lanes and size * depth > _BUSY_THREADS:
            length = lanes * max(8, _power_of_two_below(depth / wanted))
            (stage, second), depth = split_reduction(stage, length), length
            later = self.schedule(second)
        ways = 4 if depth >= 8 * lanes else 1
        return [replace(stage, schedule=GpuLoops(256, lanes, adjacent, ways)), *later]


class CpuScheduler(Scheduler):
    def __init__(self, hints: Mapping[str, int]) -> None:
        super().__init__(hints)
        self._blas = BlasPlanner(self.along_depth)

    def schedule(self, stage: Stage) -> list[Any]:
        stage = merge_axes(stage)
        if (found := as_product(stage)) and self._suits_blas(stage, found):
            return [
                step
                for item in self._blas.plan(stage, found)
                for step in (self.schedule(item) if isinstance(item, Stage) else [item])
            ]
        if stage.over and self.about(stage.depth) > 2 * _LONGEST_CPU_SUM:
            inner = self.about(stage.depth) // self.about(stage.over[0].extent)
            if inner > _LONGEST_CPU_SUM:
                stage, inner = flatten_reduction(stage), 1
            first, second = split_reduction(stage, _power_of_two_below(_LONGEST_CPU_SUM / inner))
            return [*self.schedule(first), *self.schedule(second)]
        work = self.about(stage.size * stage.depth) * len(stage.parts)
        vectorised = work >= _LEAST_UNROLLED
        along = vectorised and bool(stage.over) and self.reduces_along_memory(stage)
        if vectorised and stage.axes:
            stage = _unrolled_for_vectors(stage, along)
        workers = max(1, min(cpu_cores(), work // _CPU_WORK_PER_WORKER))
        inner, tasks = 0, self.about(stage.size)
        for axis in reversed(stage.axes[1:]):
            tasks //= self.about(axis.extent)
            inner += tasks >= 4 * workers or workers == 1
        ways = min(16, _power_of_two_below(self.about(stage.over[-1].extent) / 2)) if along else 1
        return [replace(stage, schedule=CpuLoops(workers, inner, vectorised, ways))]

    def _suits_blas(self, stage: Stage, found: Product) -> bool:
        """Writing a factor out pays only if each of its elements is then used several times."""
        batch, depth = self.about(product(extents(found.batch))), self.about(stage.depth)
        for factor, other in ((found.left, found.right), (found.right, found.left)):
            written = batch * depth * self.about(factor.size)
            costly = self.about(other.size) < 3 or written > _MOST_WRITTEN_FOR_BLAS
            if costly and not as_view(factor.value, found.batch, factor.axes, stage.over):
                return False
        products = self.about(stage.size) * depth
        return bool(found.right.axes) and products >= max(_LEAST_FOR_BLAS, 2048 * batch)


def _unrolled_for_vectors(stage: Stage, along: bool) -> Stage:
    """Write out a few steps of the last axis, where LLVM could not vectorise its loop as it is."""
    axis = stage.axes[-1]
    most = min(_MOST_UNROLLED_TERMS // len(stage.parts), 32)
    if not isinstance(axis.extent, int):
        return stage
    if stage.over:
        factors = [] if along else [16, 8, 4, axis.extent]
    else:
        factors = [axis.extent, _period(stage, axis)]
    factor = next((n for n in factors if 1 < n <= most and axis.extent % n == 0), None)
    return merge_axes(unroll(stage, axis, factor)) if factor else stage


def _period(stage: Stage, axis: Axis) -> int:
    """After how many steps the quotients and remainders of an axis repeat their pattern."""
    atoms = [atom for index in stage.indices for atoms, _ in terms_of(index) for atom in atoms]
    divisors = [
        atom.divisor
        for atom in atoms
        if isinstance(atom.divisor, int)
        and axis.name in {x.name for x in symbols_in(atom.dividend)}
    ]
    return math.lcm(*divisors)
