"""Taichi functions made to order, and the settings that they compile under."""

import hashlib
import linecache
from collections.abc import Callable, Sequence
from itertools import count
from typing import Any

from rlx_splat.kernels.fingerprint import SOURCES_DIGEST
from rlx_splat.kernels.language import Value, compile_time, setting, ti

_serial_numbers = count()


def function_of(name: str, kinds: Sequence[Any], emit: Callable[[Sequence[Value]], None]) -> Any:
    """A function, ready for Taichi's decorators, whose body is what `emit` traces.

    Taichi reads a signature from source text, so there has to be a little of that.
    """
    names = [f"a{number}" for number in range(len(kinds))]
    signature = ", ".join(f"{name}: kinds[{number}]" for number, name in enumerate(names))
    source = f"def {name}({signature}):\n    emit({', '.join(names)})\n"
    filename = f"<{name} {next(_serial_numbers)}>"
    linecache.cache[filename] = len(source), None, source.splitlines(keepends=True), filename
    scope: dict[str, Any] = {"kinds": kinds, "emit": compile_time(lambda *given: emit(given))}
    exec(compile(source, filename, "exec"), scope)
    return scope[name]


def cpu_cores() -> int:
    return ti.lang.impl.current_cfg().cpu_max_num_threads


def function_for(
    description: bytes,
    kinds: Sequence[Any],
    emit: Callable[[Sequence[Value]], None],
) -> Callable[..., None]:
    """A new function whose body `emit` traces, for the kernel that is being traced to call.

    Taichi's cache key for a kernel has its functions in a random order, or not at all. So they are
    left out of it, and a digest of `description`, which must determine the body, is put in.
    """
    digest = hashlib.sha256(SOURCES_DIGEST + description).digest()
    ti.lang.impl.expr_init(ti.lang.expr.Expr(int.from_bytes(digest[:7]), dtype=ti.i64))
    function = ti.real_func(function_of("tensor_stage", kinds, emit))

    def call(*arguments: Value) -> None:
        with setting("offline_cache", False):
            function(*arguments)

    return call
