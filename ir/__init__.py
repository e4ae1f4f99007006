"""The tensor IR: graphs, shapes, ops, autodiff and passes. NumPy only."""

from rlx_splat.ir.autodiff import backpropagate, grad
from rlx_splat.ir.evaluate import evaluate
from rlx_splat.ir.graph import Graph
from rlx_splat.ir.node import Node, Op, Type
from rlx_splat.ir.passes import optimize
from rlx_splat.symbolic import Dim, symbol

__all__ = [
    "Dim",
    "Graph",
    "Node",
    "Op",
    "Type",
    "backpropagate",
    "evaluate",
    "grad",
    "optimize",
    "symbol",
]
