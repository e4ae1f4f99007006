"""Runs graphs: lowers them onto kernels, plans their buffers and caches what it compiled."""

from rlx_splat.runtime.session import Executable, Session
from rlx_splat.runtime.subgraphs import SubgraphCache, run_if, run_while

__all__ = ["Executable", "Session", "SubgraphCache", "run_if", "run_while"]
