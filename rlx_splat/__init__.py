"""A differentiable Gaussian-splat rasterizer for CUDA, Vulkan, Metal and CPU."""

from importlib import import_module as _import
from importlib.util import find_spec as _find
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rlx_splat._public import *  # noqa: F403
else:
    # The names load at their first use, so a command pays only for the modules that it imports.

    def __getattr__(name: str) -> object:
        if name.isidentifier() and not name.startswith("__") and _find(f"{__name__}.{name}"):
            return _import(f"{__name__}.{name}")
        public = _import(f"{__name__}._public")
        globals().update({each: getattr(public, each) for each in ("__all__", *public.__all__)})
        if name not in globals():
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*__getattr__("__all__"), *globals()})
