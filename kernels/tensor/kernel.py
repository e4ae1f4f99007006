"""Many stages as one Taichi kernel."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from rlx_splat.kernels.device import Device
from rlx_splat.kernels.fingerprint import describe
from rlx_splat.kernels.language import Value, setting, ti
from rlx_splat.kernels.tensor.source import function_of
from rlx_splat.kernels.tensor.stage import Stage
from rlx_splat.kernels.tensor.trace import Trace, array_kind


class Argument(NamedTuple):
    """Stands for a buffer in a kernel's stages, so that one kernel serves many."""

    number: int
    dtype: np.dtype


@dataclass(frozen=True)
class Program:
    """Scheduled stages that run in order. The arguments are arrays, and then sizes."""

    stages: tuple[Stage, ...]
    dtypes: tuple[np.dtype, ...]
    sizes: tuple[str, ...]

    def trace(self, arguments: Sequence[Value], stage: Stage) -> Trace:
        used: list[Any] = [*stage.reads, *stage.writes]
        known = dict(zip(self.sizes, arguments[len(self.dtypes) :], strict=True))
        return Trace({x: arguments[x.number] for x in used}, known)

    def emit(self, arguments: Sequence[Value]) -> None:
        for stage in self.stages:
            if stage.size != 0:
                stage.schedule.emit(self.trace(arguments, stage), stage)


@cache
def kernel_for(program: Program) -> Any:
    """The kernel, for `Device.launch`."""
    kinds = [*(array_kind(x.base) for x in program.dtypes), *[ti.i32] * len(program.sizes)]
    function = function_of("tensor_stages", kinds, program.emit)
    stages = [stage.description() for stage in program.stages]
    description = repr((type(program).__name__, program.dtypes, program.sizes, stages))
    describe(function, type(program).__module__, description.encode())
    return ti.kernel(function)


def launch_strictly(device: Device, kernel: Any, *arguments: Any) -> None:
    """Launch a kernel. If it has to be compiled first, that is without fast math.

    Fast math regroups sums, and a mask such as `score + (1 - keep) * -1e38` then loses its score.
    On the CPU, vectors also reach LLVM whole.
    """
    if (kernel,) in device.launcher.compiled:
        device.launch(kernel, *arguments)
    else:
        with setting("fast_math", False), setting("real_matrix_scalarize", device.is_gpu):
            device.launch(kernel, *arguments)
