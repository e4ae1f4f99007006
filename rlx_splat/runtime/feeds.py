"""Checks on the values that a caller gives to a graph."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from rlx_splat.errors import RlxError
from rlx_splat.ir.graph import Graph
from rlx_splat.ir.node import Node, ancestors
from rlx_splat.ir.ops.indexing import GATHER, TAKE, unshaped
from rlx_splat.ir.ops.softmax import CROSS_ENTROPY
from rlx_splat.ir.shapes import as_array
from rlx_splat.kernels.arrays import DeviceArray
from rlx_splat.symbolic import Dim


def checked(leaf: Node, value: ArrayLike | DeviceArray) -> np.ndarray | DeviceArray:
    """`value` as an array with the element type of an input or a parameter."""
    dtype = leaf.types[0].dtype
    if isinstance(value, DeviceArray):
        if value.dtype != dtype:
            raise RlxError(f"{leaf.op.name} {leaf.name!r} must be {dtype}, not {value.dtype}")
        return value
    if type(value) is np.ndarray and value.dtype == dtype:
        return value
    return as_array(f"{leaf.op.name} {leaf.name!r}", value, dtype)


class IndexInput(NamedTuple):
    """An input whose values pick among `size` elements."""

    name: str
    size: Dim
    wraps: bool


def index_inputs(graph: Graph) -> list[IndexInput]:
    found = set()
    for node in ancestors(graph.roots):
        if node.op in (GATHER, TAKE, CROSS_ENTROPY):
            source = unshaped(node.inputs[1])
            if source in graph.inputs and source.dtype.kind == "i":
                count = node.inputs[0].shape[node.attrs.get("axis", -1)]
                found.add(IndexInput(source.name, count, node.op is not CROSS_ENTROPY))
    return list(found)
