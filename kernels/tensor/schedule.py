"""Chooses how each stage runs on a device."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from rlx_splat.kernels.language import ti
from rlx_splat.kernels.tensor import terms
from rlx_splat.kernels.tensor.loops import CpuLoops, GpuLoops
from rlx_splat.kernels.tensor.stage import (
    Axis,
    Stage,
    flatten_reduction,
    merge_axes,
    split_reduction,
    stride,
)
from rlx_splat.symbolic import Dim, value_of

_BUSY_THREADS = 1 << 16  # enough to fill a large GPU
_LONGEST_CPU_SUM = 4096  # longer serial sums lose digits
_CPU_WORK_PER_WORKER = 20_000  # less is not worth waking a thread for


def _power_of_two_below(value: float) -> int:
    return 1 << max(int(value).bit_length() - 1, 0)


@dataclass(frozen=True)
class Scheduler:
    """`hints` has a typical value for each symbolic size. It affects speed, and never results."""

    is_gpu: bool
    hints: Mapping[str, int]

    def about(self, dim: Dim) -> int:
        return max(value_of(dim, self.hints), 1)

    def schedule(self, stage: Stage) -> list[Stage]:
        """One or more stages that do the same, each with its schedule."""
        stage = merge_axes(stage)
        return self._on_gpu(stage) if self.is_gpu else self._on_cpu(stage)

    def _on_gpu(self, stage: Stage) -> list[Stage]:
        size, depth = self.about(stage.size), self.about(stage.depth)
        if not stage.over:
            return [replace(stage, schedule=GpuLoops())]
        adjacent = size < 8 or _runs_through_memory(stage, stage.over[-1])
        stage = flatten_reduction(stage)
        wanted = max(_BUSY_THREADS // size, 32 if adjacent else 1, depth // 1024)
        lanes = _power_of_two_below(min(wanted, depth // 2, 256 if adjacent else 32))
        if depth > 64 * lanes and wanted >= 4 * lanes and depth > 4096:
            length = lanes * max(8, _power_of_two_below(depth / wanted))
            first, second = split_reduction(stage, length)
            return [replace(first, schedule=GpuLoops(256, lanes, adjacent)), *self.schedule(second)]
        return [replace(stage, schedule=GpuLoops(256, lanes, adjacent))]

    def _on_cpu(self, stage: Stage) -> list[Stage]:
        if stage.over and self.about(stage.depth) > 2 * _LONGEST_CPU_SUM:
            inner = self.about(stage.depth) // self.about(stage.over[0].extent)
            if inner > _LONGEST_CPU_SUM:
                stage, inner = flatten_reduction(stage), 1
            first, second = split_reduction(stage, _power_of_two_below(_LONGEST_CPU_SUM / inner))
            return [*self.schedule(first), *self.schedule(second)]
        work = self.about(stage.size) * self.about(stage.depth) * len(stage.parts)
        cores = ti.lang.impl.current_cfg().cpu_max_num_threads
        workers = cores if work > cores * _CPU_WORK_PER_WORKER else 1
        inner, tasks = 0, self.about(stage.size)
        for axis in reversed(stage.axes[1:]):
            tasks //= self.about(axis.extent)
            inner += tasks >= 4 * workers or workers == 1
        return [replace(stage, schedule=CpuLoops(workers, inner))]


def _runs_through_memory(stage: Stage, axis: Axis) -> bool:
    """Whether some load inside a reduction steps by one element along the axis."""
    loads = [part for part in terms.walk(stage.reductions) if part.op == "load"]
    return any(stride(part.args[1], axis) == 1 for part in loads)
