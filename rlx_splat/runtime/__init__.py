"""Runs graphs: lowers them onto kernels, plans their buffers and caches what it compiled."""

from rlx_splat.runtime.session import Executable, Session

__all__ = ["Executable", "Session"]
