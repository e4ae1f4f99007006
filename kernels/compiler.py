"""Compiles kernels, and takes them from Taichi's cache without tracing them.

Taichi files a kernel under a hash of its traced body, so a hit still costs the tracing. But it
works that key out only once for each kernel object. So a kernel starts as one empty `if`, whose
condition is its fingerprint, and is looked up like that. The condition has no type yet, so a miss
fails to compile, and stores nothing. Then the real body is traced into the same object, and is
stored under the same key. Taichi alone reads, checks, locks and trims those files.

On CUDA the same fingerprint first looks for the kernel's PTX, which runs without Taichi.
"""

import os
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from rlx_splat.kernels.cuda_kernel import CudaKernel, ptx_path
from rlx_splat.kernels.fingerprint import fingerprint, sources_unchanged
from rlx_splat.kernels.language import ti
from rlx_splat.kernels.ptx import Ptx, launch_and_capture, read_ptx, write_ptx
from rlx_splat.kernels.signature import Binder, Signature, read_signature
from rlx_splat.kernels.vulkan import spirv
from rlx_splat.kernels.vulkan.kernel import VulkanKernel
from rlx_splat.kernels.vulkan.memory import VulkanMemory

_core = ti._lib.core


@dataclass
class Compiled:
    """One variant of a kernel. `launch` takes all arguments, their arrays, and a Binder."""

    pick_arrays: Callable[[Sequence[Any]], Sequence[Any]]
    launch: Callable[[Sequence[Any], Sequence[Any], Binder], Any]


def compile_kernel(
    program: Any, kernel: Any, examples: Sequence[Any], vulkan: VulkanMemory | None
) -> Compiled:
    """`examples` stand for the arguments. With `vulkan`, it runs on that memory's device."""
    primal, config, signature = kernel._primal, program.config(), read_signature(kernel)
    digest = fingerprint(primal.func, [_as_compiled(primal, *each) for each in enumerate(examples)])
    if primal.return_type or os.environ.get("RLX_SPLAT_ALWAYS_TRACE"):
        digest = None
    path = None
    if digest and config.arch == ti.cuda and config.offline_cache and not config.kernel_profiler:
        path = ptx_path(config, digest)
        if ptx := read_ptx(path):
            return Compiled(signature.pick_arrays, _through_driver(ptx, kernel))
    generate = partial(program.compile_kernel, config, program.get_device_caps())
    if vulkan:
        generate = partial(spirv.generate, program, vulkan.queue.adapter.capabilities)
    filed = _filed_under(digest, program, primal, examples, generate) if digest else None
    source = filed or traced(primal, examples)
    if vulkan:
        shaders = spirv.collect(generate(source))
        return Compiled(signature.pick_arrays, VulkanKernel(shaders, signature, vulkan).launch)
    compiled = _through_taichi(program, signature, source, generate(source))
    if filed and path:
        _keep_ptx_at_first_launch(compiled, program, kernel, source, path)
    return compiled


def _through_taichi(program: Any, signature: Signature, source: Any, code: Any) -> Compiled:
    def launch(args: Sequence[Any], arrays: Sequence[Any], bind: Binder) -> Any:
        context = source.make_launch_context()
        bind(context, signature.array_slots, arrays)
        for position, slot, kind in signature.scalars:
            (context.set_arg_float if kind == "f" else context.set_arg_int)(slot, args[position])
        program.launch_kernel(code, context)
        return context

    return Compiled(signature.pick_arrays, launch)


def _through_driver(ptx: Ptx, kernel: Any) -> Callable[..., None]:
    return CudaKernel(ptx, [argument.annotation for argument in kernel._primal.arguments]).launch


def _keep_ptx_at_first_launch(
    compiled: Compiled, program: Any, kernel: Any, source: Any, path: Path
) -> None:
    """Later launches then go as they will in the next process."""
    launch = compiled.launch

    def first_launch(*given: Any) -> None:
        compiled.launch = launch
        if ptx := launch_and_capture(program, source, partial(launch, *given)):
            write_ptx(path, ptx)
            compiled.launch = _through_driver(ptx, kernel)

    compiled.launch = first_launch


def traced(primal: Any, examples: Sequence[Any]) -> Any:
    """A kernel object made in Taichi's own way."""
    return primal.compiled_kernels[primal.ensure_compiled(*examples)]


def _filed_under(
    digest: bytes,
    program: Any,
    primal: Any,
    examples: Sequence[Any],
    generate: Callable[[Any], Any],
) -> Any:
    """A kernel object whose key stands for `digest`. None if its source no longer does."""
    name = f"{primal.func.__name__}_{digest[:4].hex()}"
    source = program.create_kernel(lambda _: None, name, primal.autodiff_mode)
    condition = _write_fingerprint(source, digest, program.config())
    try:
        generate(source)
        cached = True
    except _core.TaichiTypeError:
        condition.type_check(program.config())
        cached = False
    _trace(primal, source, examples, with_body=not cached)
    return source if cached or sources_unchanged() else None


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
