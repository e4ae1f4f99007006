"""Reverse-mode differentiation. Gradients are ordinary nodes, so they can be differentiated too."""

from collections.abc import Mapping, Sequence
from typing import Any

from rlx_splat.errors import RlxError
from rlx_splat.ir.builder import RESULT
from rlx_splat.ir.graph import Graph
from rlx_splat.ir.node import FLOAT32, Node, Op, ancestors

_ALIAS = Op("alias", lambda x: x, lambda x: x, lambda g, node, d: [d], lambda g, x: x)


def grad(graph: Graph, wrt: Sequence[Node | str]) -> Graph:
    """A graph with the outputs of `graph`, then the gradient of the first by each of `wrt`.

    If that output is not a scalar, the new graph takes its gradient as the input `d_output`.
    """
    if not isinstance(graph, Graph) or not graph.outputs:
        raise RlxError(f"grad needs a graph with an output, not {graph!r}; call set_outputs first")
    if not isinstance(wrt, list | tuple):
        raise RlxError(f"wrt must be a list of nodes or names, not {wrt!r}")
    g, copies = graph.rebuild()
    output = g.outputs[0]
    seed = g.input("d_output", output.shape) if output.shape else g.constant(1.0)
    # A node that no output depends on has no copy, and a gradient of zero.
    targets = [copies.get(node, g.full(node.shape, 0, node.dtype)) for node in map(graph.find, wrt)]
    g.outputs += backpropagate(g, {output: seed}, targets)
    return g


def backpropagate(g: Graph, seeds: Mapping[Node, Node], wrt: Sequence[Node]) -> list[Node]:
    """Add the gradients by `wrt` to `g`, given the gradient of each node in `seeds`."""
    for node in [*seeds, *wrt]:
        if node.dtype != FLOAT32:
            raise RlxError(f"only float32 values have gradients, and {node} is {node.dtype}")
    order = ancestors(seeds)
    active = set(wrt)
    for node in order:
        if FLOAT32 in (type.dtype for type in node.types) and not active.isdisjoint(node.inputs):
            active.add(node)
    found: dict[Node, Any] = dict(seeds)
    for node in reversed(order):
        if node not in found or active.isdisjoint(node.inputs):
            continue
        if node.op is RESULT:
            parts = found.setdefault(node.inputs[0], [None] * len(node.inputs[0].types))
            parts[node.attrs["index"]] = _add(parts[node.attrs["index"]], found[node])
            continue
        for source, d in zip(node.inputs, _pull_back(g, node, found[node]), strict=True):
            if d is not None and source in active:
                found[source] = _add(found.get(source), _unbroadcast(g, d, source))
    return [found[node] if node in found else g.full(node.shape, 0) for node in wrt]


def _pull_back(g: Graph, node: Node, d: Any) -> Sequence[Node | None]:
    if node.op.gradient is not None:
        return node.op.gradient(g, node, d)
    if node.op.expand is None:
        raise RlxError(
            f"{node.op.name} has no gradient; pass its result through stop_gradient "
            "to hold it fixed"
        )
    # Each operand gets a stand-in, as one of them may be another, or depend on it.
    operands = [g.apply(_ALIAS, source) for source in node.inputs]
    floats = [operand for operand in operands if operand.dtype == FLOAT32]
    result = node.op.expand(g, *operands, **node.attrs)
    return [
        *map(dict(zip(floats, backpropagate(g, {result: d}, floats), strict=True)).get, operands)
    ]


def _add(total: Node | None, part: Node) -> Node:
    return part if total is None else total + part


def _unbroadcast(g: Graph, d: Node, source: Node) -> Node:
    """Sum `d` over the axes along which `source` was repeated."""
    padded = (1,) * (d.ndim - source.ndim) + source.shape
    axes = [axis for axis, dim in enumerate(padded) if dim == 1 and d.shape[axis] != 1]
    return g.reshape(g.sum(d, axes) if axes else d, source.shape)
