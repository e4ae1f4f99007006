"""Many stages as one Taichi kernel."""

import linecache
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from rlx_splat.kernels.language import Value, compile_time, ti
from rlx_splat.kernels.tensor.scalars import STORED_AS
from rlx_splat.kernels.tensor.stage import Stage
from rlx_splat.kernels.tensor.trace import Trace

_serial_numbers = count()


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

    def emit(self, arguments: Sequence[Value]) -> None:
        arrays, sizes = arguments[: len(self.dtypes)], arguments[len(self.dtypes) :]
        for stage in self.stages:
            trace = Trace(arrays, dict(zip(self.sizes, sizes, strict=True)))
            if stage.size != 0:
                stage.schedule.emit(trace, stage)


@cache
def kernel_for(program: Program) -> Any:
    """The kernel, for `Device.launch`. Taichi reads its signature from source text."""
    kinds = [ti.types.ndarray(STORED_AS[dtype], ndim=1) for dtype in program.dtypes]
    kinds += [ti.i32] * len(program.sizes)
    names = [f"a{number}" for number in range(len(kinds))]
    signature = ", ".join(f"{name}: kinds[{number}]" for number, name in enumerate(names))
    source = f"def tensor_stages({signature}):\n    emit({', '.join(names)})\n"
    filename = f"<tensor kernel {next(_serial_numbers)}>"
    linecache.cache[filename] = len(source), None, source.splitlines(keepends=True), filename
    emit = compile_time(lambda *arguments: program.emit(arguments))
    scope: dict[str, Any] = {"kinds": kinds, "emit": emit}
    exec(compile(source, filename, "exec"), scope)
    return ti.kernel(scope["tensor_stages"])
