"""Running a graph with the NumPy reference of each op."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from rlx_splat.checks import real_array
from rlx_splat.errors import RlxError
from rlx_splat.ir.builder import infer
from rlx_splat.ir.graph import Graph
from rlx_splat.ir.node import FLOAT32, STATE, Node, Type, ancestors
from rlx_splat.ir.shapes import as_array, bind, resolve, symbols_used
from rlx_splat.symbolic import Shape


def evaluate(
    graph: Graph, values: Mapping[str, ArrayLike], precision: DTypeLike = np.float64
) -> list[np.ndarray]:
    """The outputs for these inputs and parameters, with floats held at `precision`."""
    known: dict[Node, Any] = {}
    values = {**graph.initial, **values}
    for name, leaf in graph.leaves.items():
        if name not in values:
            raise RlxError(f"no value was given for {leaf.op.name} {name!r}")
        if leaf.dtype == FLOAT32:
            known[leaf] = real_array(name, values[name], precision)
        else:
            known[leaf] = as_array(name, values[name], leaf.dtype)
    sizes = sizes_for(graph, [array.shape for array in known.values()])
    for node in ancestors(graph.outputs):
        if node not in known:
            known[node] = compute(node, [known[x] for x in node.inputs], sizes, precision)
    return [known[node] for node in graph.outputs]


def compute(
    node: Node, operands: Sequence[Any], sizes: Mapping[str, int], precision: DTypeLike
) -> Any:
    """One node's value."""

    def typed(value: Any, type: Type) -> Any:
        if type == STATE:
            return value
        return np.asarray(value, precision if type.dtype == FLOAT32 else type.dtype)

    with np.errstate(all="ignore"):
        result = node.op.reference(*operands, **resolve(dict(node.attrs), sizes))
        return list(map(typed, result, node.types)) if node.has_parts else typed(result, node.type)


def sizes_for(graph: Graph, shapes: Sequence[Shape]) -> dict[str, int]:
    """The size of each symbol, given the shapes of the leaves. Shape rules are checked again."""
    sizes = bind(list(graph.leaves.values()), shapes)
    for node in ancestors(graph.roots):
        types = tuple(type for source in node.inputs for type in source.types)
        names = symbols_used(node)
        for name in names - sizes.keys():
            raise RlxError(f"{node} uses the dimension {name!r}, which no input or parameter has")
        if names or any(map(symbols_used, node.inputs)):
            infer(node.op, resolve(types, sizes), resolve(dict(node.attrs), sizes))
    return sizes
