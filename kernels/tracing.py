"""Makes Taichi read kernels faster, which it does in every process, even with a warm cache.

Most of that time goes on work that changes nothing in the kernel: an underlined excerpt for each
syntax node, in case of an error; finding a function's source at each call; and a search of all
modules at each decorator.
"""

import ast
import sys
from functools import cache
from typing import Any


def _position(context: Any, node: ast.stmt | ast.expr) -> str:
    line, name = node.lineno + context.lineno_offset, context.func.func.__name__
    return f'File "{context.file}", line {line}, in {name}:\n{context.src[node.lineno - 1]}\n'


def _inside_class(level_of_class_stackframe: int) -> bool:
    """Taichi names the frame that would run the `class` statement; its body is the next one in."""
    return "__qualname__" in sys._getframe(level_of_class_stackframe - 1).f_locals


def speed_up(ti: Any) -> None:
    kernels = ti.lang.kernel_impl
    ti.lang.ast.ASTTransformerContext.get_pos_info = _position
    kernels._inside_class = _inside_class
    kernels.getsourcefile = cache(kernels.getsourcefile)
    kernels.getsourcelines = cache(kernels.getsourcelines)
