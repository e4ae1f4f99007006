"""Rewrites that leave a graph's results as they are."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np

from rlx_splat.ir.builder import CONSTANT
from rlx_splat.ir.evaluate import compute
from rlx_splat.ir.graph import Graph, attribute_key
from rlx_splat.ir.node import Node, Op
from rlx_splat.ir.ops.layout import CONCAT, NARROW, RESHAPE, TRANSPOSE, concat_spans
from rlx_splat.ir.ops.reduce import SUM
from rlx_splat.ir.shapes import symbols_used

# Folding may not make a constant larger than this, unless its operands already were.
_FOLDED_SIZE = 64


def optimize(graph: Graph, definitions: Mapping[Op, Callable] | None = None) -> Graph:
    """Expand composite ops, fold constants, simplify, and drop common and dead nodes."""
    return merge_common(simplify(expand(merge_common(graph), definitions)))


def expand(graph: Graph, definitions: Mapping[Op, Callable] | None = None) -> Graph:
    """Replace each composite op by simpler ones: its own, or those that suit a device better."""
    expanded = []

    def visit(g: Graph, node: Node, inputs: list[Node]) -> Node:
        definition = (definitions or {}).get(node.op, node.op.expand)
        if definition is None:
            return g.apply(node.op, *inputs, **node.attrs)
        expanded.append(node)
        return definition(g, *inputs, **node.attrs)

    graph, _ = graph.rebuild(visit)
    return expand(graph, definitions) if expanded else graph


def merge_common(graph: Graph) -> Graph:
    """Keep one of all nodes that apply the same op to the same inputs."""
    seen: dict[Hashable, Node] = {}

    def visit(g: Graph, node: Node, inputs: list[Node]) -> Node:
        key = node.op, tuple(inputs), attribute_key(node.attrs)
        if key not in seen:
            seen[key] = g.apply(node.op, *inputs, **node.attrs)
        return seen[key]

    return graph.rebuild(visit)[0]


def simplify(graph: Graph) -> Graph:
    """Apply the first rule that matches, to each node in turn."""

    def visit(g: Graph, old: Node, inputs: list[Node]) -> Node:
        node = g.apply(old.op, *inputs, **old.attrs)
        for rule in (_fold, _identity, _small_power, _layout_chain, _narrow_concat, _sum_of_one):
            if node.inputs and (simpler := rule(g, node)) is not None:
                return simpler
        return node

    return graph.rebuild(visit)[0]


def _scalar(node: Node) -> Any:
    """The value of a constant with one element, or None."""
    return node.attrs["value"].item() if node.op is CONSTANT and node.size == 1 else None


def _fold(g: Graph, node: Node) -> Node | None:
    if node.has_parts or any(source.op is not CONSTANT for source in node.inputs):
        return None
    values = [source.attrs["value"] for source in node.inputs]
    if not isinstance(node.size, int) or node.size > max(_FOLDED_SIZE, sum(map(np.size, values))):
        return None
    if symbols_used(node):
        return None
    return g.constant(compute(node, values, {}, np.float32), node.dtype)


def _identity(g: Graph, node: Node) -> Node | None:
    """x + 0, x - 0, x * 1, x / 1 and x ** 1."""
    neutral = {"add": 0, "sub": 0, "mul": 1, "div": 1, "pow": 1}.get(node.op.name)
    if neutral is not None:
        a, b = node.inputs
        if _scalar(b) == neutral:
            return g.broadcast_to(a, node.shape)
        if _scalar(a) == neutral and node.op.name in ("add", "mul"):
            return g.broadcast_to(b, node.shape)
    return None


def _small_power(g: Graph, node: Node) -> Node | None:
    if node.op.name != "pow" or (power := _scalar(node.inputs[1])) not in (2, 3):
        return None
    x = g.broadcast_to(node.inputs[0], node.shape)
    return x * x if power == 2 else x * x * x


def _layout_chain(g: Graph, node: Node) -> Node | None:
    """A reshape of a reshape, and a transpose of a transpose or that moves nothing."""
    source = node.inputs[0]
    if node.op is RESHAPE and source.op is RESHAPE:
        return g.reshape(source.inputs[0], node.shape)
    if node.op is not TRANSPOSE:
        return None
    axes = node.attrs["axes"]
    if source.op is TRANSPOSE:
        source, axes = source.inputs[0], [source.attrs["axes"][axis] for axis in axes]
    moved = [axis for axis in axes if source.shape[axis] != 1]
    return g.reshape(source, node.shape) if moved == sorted(moved) else g.transpose(source, axes)


def _sum_of_one(g: Graph, node: Node) -> Node | None:
    source = node.inputs[0]
    if node.op is SUM and all(source.shape[axis] == 1 for axis in node.attrs["axes"]):
        return g.reshape(source, node.shape)
    return None


def _narrow_concat(g: Graph, node: Node) -> Node | None:
    """Cutting out exactly one part of a concat, as unpacking packed gradients does."""
    joined = node.inputs[0]
    if node.op is NARROW and joined.op is CONCAT and node.attrs["axis"] == joined.attrs["axis"]:
        spans = dict(zip(concat_spans(joined), joined.inputs, strict=True))
        return spans.get((node.attrs["start"], node.attrs["length"]))
    return None
