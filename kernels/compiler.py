"""Compiles kernels, and takes them from Taichi's cache without tracing them.

Taichi files a kernel under a hash of its traced body, so a hit still costs the tracing. But it
works that key out only once for each kernel object. So a kernel starts as one empty `if`, whose
condition is its fingerprint, and is looked up like that. The condition has no type yet, so a miss
fails to compile, and stores nothing. Then the real body is traced into the same object, and is
stored under the same key. Taichi alone reads, checks, locks and trims the files.
"""

import os
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

from rlx_splat.kernels.fingerprint import fingerprint, sources_unchanged
from rlx_splat.kernels.language import ti

_core = ti._lib.core


class Compiled(NamedTuple):
    source: Any  # makes launch contexts
    code: Any


def compile_traced(program: Any, kernel: Any, examples: Sequence[Any]) -> Compiled:
    """Taichi's own way. `examples` stand for the arguments."""
    primal = kernel._primal
    source = primal.compiled_kernels[primal.ensure_compiled(*examples)]
    return Compiled(source, _code_of(program, source))


def compile_kernel(program: Any, kernel: Any, examples: Sequence[Any]) -> Compiled:
    primal = kernel._primal
    digest = fingerprint(primal.func, [_as_compiled(primal, *each) for each in enumerate(examples)])
    if digest is None or primal.return_type or os.environ.get("RLX_SPLAT_ALWAYS_TRACE"):
        return compile_traced(program, kernel, examples)
    name = f"{primal.func.__name__}_{digest[:4].hex()}"
    source = program.create_kernel(lambda _: None, name, primal.autodiff_mode)
    condition = _write_fingerprint(source, digest, program.config())
    try:
        code = _code_of(program, source)
    except _core.TaichiTypeError:
        condition.type_check(program.config())
    else:
        _trace(primal, source, examples, with_body=False)
        return Compiled(source, code)
    _trace(primal, source, examples, with_body=True)
    if not sources_unchanged():
        return compile_traced(program, kernel, examples)
    return Compiled(source, _code_of(program, source))


def _code_of(program: Any, source: Any) -> Any:
    return program.compile_kernel(program.config(), program.get_device_caps(), source)


def _as_compiled(primal: Any, position: int, example: Any) -> object:
    """What the compiled code knows of an argument."""
    kind = primal.arguments[position].annotation
    if isinstance(kind, ti.template):
        return example
    return example.dtype.name if isinstance(kind, ti.types.ndarray) else None


def _write_fingerprint(source: Any, digest: bytes, config: Any) -> Any:
    """Add the empty `if`, which Taichi's first simplification removes. Returns its condition."""
    words = [_core.make_const_expr_int(ti.i32, word) for word in struct.unpack("8i", digest)]
    condition = words.pop()
    for word in words:
        condition.type_check(config)
        condition = _core.expr_bit_xor(condition, word)
    builder = source.ast_builder()
    builder.begin_frontend_if(condition, _core.DebugInfo(""))
    for begin_branch in (builder.begin_frontend_if_true, builder.begin_frontend_if_false):
        begin_branch()
        builder.pop_scope()
    return condition


def _trace(primal: Any, source: Any, examples: Sequence[Any], with_body: bool) -> None:
    """Add a kernel's parameters to `source`, and perhaps its body, as Taichi would to a new one."""
    tree, context = ti.lang.kernel_impl._get_tree_and_ctx(
        primal,
        excluded_parameters=primal.template_slot_locations,
        arg_features=primal.mapper.extract(examples),
        args=examples,
        ast_builder=source.ast_builder(),
    )
    if not with_body:
        tree.body[0].body = []
    runtime = ti.lang.impl.get_runtime()
    primal.kernel_cpp = runtime.compiling_callable = source
    runtime.inside_kernel, runtime.current_kernel = True, primal
    try:
        ti.lang.ast.transform_tree(tree, context)
    finally:
        runtime.inside_kernel = False
        runtime.current_kernel = runtime.compiling_callable = None
