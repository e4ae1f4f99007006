"""Taichi, imported silently and offline, and the annotations that kernels use."""

import inspect
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

os.environ["TI_SKIP_VERSION_CHECK"] = "ON"  # ti.init would otherwise contact Taichi's server
os.environ.setdefault("ENABLE_TAICHI_HEADER_PRINT", "False")
os.environ.setdefault("TI_ENABLE_PYBUF", "0")  # or notebooks are told about their shell

# As Taichi loads, each of its decorators has `inspect` search every module for this file.
inspect.modulesbyfile.setdefault("<frozen importlib._bootstrap>", "_frozen_importlib")

import taichi as ti  # noqa: E402

from rlx_splat.kernels.tracing import speed_up  # noqa: E402

speed_up(ti)

# Taichi reads annotations at run time, and its types are values that mypy cannot take as types.
if TYPE_CHECKING:
    Floats: TypeAlias = Any
    Ints: TypeAlias = Any
    Longs: TypeAlias = Any
    FourInts: TypeAlias = Any
    Words: TypeAlias = Any
    Static: TypeAlias = Any
    Ref: TypeAlias = Any
    Nothing: TypeAlias = None
else:
    Floats = ti.types.ndarray(ti.f32, ndim=1)
    Ints = ti.types.ndarray(ti.i32, ndim=1)
    Longs = ti.types.ndarray(ndim=1)  # 64-bit words, for `read_long` and `write_long`
    FourInts = ti.types.vector(4, ti.i32)
    Words = ti.types.ndarray(ndim=1)  # of the type that the array has; if int64, as `Longs`
    Static = ti.template()  # known at compile time
    Ref = ti.template()  # a buffer, vector or struct, passed by reference
    # A function that holds a top-level loop takes its scalars as Ref too: a copy costs a launch.
    Nothing = ()  # what a kernel returns; Taichi rejects `-> None` there

Value: TypeAlias = Any  # a vector, matrix or struct that a ti.func returns

_Function = TypeVar("_Function")


def compile_time(function: _Function) -> _Function:
    """Mark plain Python that kernels call while they compile, so that Taichi does not warn."""
    vars(function)["_is_wrapped_kernel"] = False
    return function


@contextmanager
def setting(name: str, value: Any) -> Iterator[None]:
    """One of Taichi's settings, changed for a while."""
    settings = ti.lang.impl.current_cfg()
    usual = getattr(settings, name)
    setattr(settings, name, value)
    try:
        yield
    finally:
        setattr(settings, name, usual)


__all__ = ["Floats", "Ints", "Longs", "Nothing", "Ref", "Static", "Value", "compile_time", "ti"]
