"""Taichi reads a signature from source text, so a function made to order needs a little."""

import linecache
from collections.abc import Callable, Sequence
from itertools import count
from typing import Any

from rlx_splat.kernels.language import Value, compile_time

_serial_numbers = count()


def function_of(name: str, kinds: Sequence[Any], emit: Callable[[Sequence[Value]], None]) -> Any:
    """A function, ready for Taichi's decorators, whose body is what `emit` traces."""
    names = [f"a{number}" for number in range(len(kinds))]
    signature = ", ".join(f"{name}: kinds[{number}]" for number, name in enumerate(names))
    source = f"def {name}({signature}):\n    emit({', '.join(names)})\n"
    filename = f"<{name} {next(_serial_numbers)}>"
    linecache.cache[filename] = len(source), None, source.splitlines(keepends=True), filename
    scope: dict[str, Any] = {"kinds": kinds, "emit": compile_time(lambda *given: emit(given))}
    exec(compile(source, filename, "exec"), scope)
    return scope[name]
