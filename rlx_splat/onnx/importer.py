"""Builds a graph from an ONNX one.

ONNX computes shapes with ordinary ops, and the IR needs them while it builds. So every value is a
node, and a converter that needs a node's contents has them worked out on the spot.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

from rlx_splat.errors import RlxError
from rlx_splat.ir import Graph, Node
from rlx_splat.ir.builder import SIZE
from rlx_splat.ir.evaluate import compute
from rlx_splat.ir.node import ancestors
from rlx_splat.ir.shapes import symbols_used
from rlx_splat.onnx.ops import CONVERTERS
from rlx_splat.symbolic import Dim, never_negative

_ON_SYMBOLS = {"reshape", "concat", "narrow", "broadcast_to", "add", "sub", "mul", "neg", "prod"}


class Unknown(RlxError):
    """A shape depends on something that is not known while this graph is built."""


def attributes(node: onnx.NodeProto) -> dict[str, Any]:
    found = {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}
    return {k: v.decode(errors="replace") if isinstance(v, bytes) else v for k, v in found.items()}


def subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [each.g for each in node.attribute if each.type == each.GRAPH]


def outer_names(graph: onnx.GraphProto) -> list[str]:
    """The values that a subgraph takes from the graphs around it."""
    own = {value.name for value in (*graph.input, *graph.initializer)} | {""}
    used = [value.name for value in graph.output]
    for node in graph.node:
        own.update(node.output)
        used += [*node.input, *(name for inner in subgraphs(node) for name in outer_names(inner))]
    return [name for name in dict.fromkeys(used) if name not in own]


class Importer:
    """Converts into the graph `g`. `leaf_value` gives an input's contents, or raises Unknown."""

    def __init__(self, g: Graph, opset: int, leaf_value: Callable[[Node], np.ndarray]) -> None:
        self.g, self.opset = g, opset
        self.values: ChainMap[str, Node] = ChainMap()
        self.output_count = 1  # of the op that is being converted
        self._leaf_value = leaf_value
        self._known: dict[Node, Any] = {}

    def run(self, graph: onnx.GraphProto, inputs: Mapping[str, Node]) -> list[Node]:
        """Add a graph's ops, and return its outputs."""
        around, self.values = self.values, self.values.new_child(dict(inputs))
        try:
            for tensor in graph.initializer:
                if tensor.name not in inputs:
                    self.values[tensor.name] = self.g.constant(numpy_helper.to_array(tensor))
            for node in graph.node:
                self._convert(node)
            return [self.values[output.name] for output in graph.output]
        finally:
            self.values = around

    def _convert(self, node: onnx.NodeProto) -> None:
        operands = [self.values[name] if name else None for name in node.input]
        self.output_count = len(node.output)
        label = f"{node.op_type} node {node.name or ', '.join(node.output)!r}"
        try:
            found = CONVERTERS[node.op_type].convert(self, *operands, **attributes(node))
        except RlxError as problem:
            raise type(problem)(f"{label}: {problem}") from None
        except (ArithmeticError, LookupError, TypeError, ValueError) as problem:
            raise RlxError(f"{label} has invalid inputs or attributes: {problem}") from problem
        results = found if isinstance(found, list) else [found]
        self.values.update(zip(node.output, results, strict=False))

    def inner(self, g: Graph, captured: Sequence[str], leaves: Sequence[Node]) -> Importer:
        """An importer for a subgraph, whose `leaves` stand for the `captured` values here."""
        outer = {leaf: self.values[name] for name, leaf in zip(captured, leaves, strict=True)}

        def leaf_value(leaf: Node) -> np.ndarray:
            if leaf not in outer:
                raise Unknown("a shape depends on a value that a loop carries")
            return self.contents(outer[leaf])

        importer = Importer(g, self.opset, leaf_value)
        importer.values.update(zip(captured, leaves, strict=True))
        return importer

    def is_constant(self, node: Node) -> bool:
        return not any(
            part.name in self.g.leaves or symbols_used(part) for part in ancestors([node])
        )

    def contents(self, node: Node) -> np.ndarray:
        """A node's value. Symbolic sizes come in an array of objects."""
        for part in ancestors([node]) if node not in self._known else []:
            if part not in self._known:
                self._known[part] = self._work_out(part, [self._known[x] for x in part.inputs])
        return self._known[node]

    def dims(self, value: Node | Sequence[int]) -> list[Dim]:
        """Whole numbers or symbolic sizes, from an input or, as in older opsets, an attribute."""
        return self.contents(value).ravel().tolist() if isinstance(value, Node) else list(value)

    def numbers(self, value: Node | Sequence[Any]) -> list[Any]:
        found = self.dims(value)
        if not all(isinstance(item, int | float) for item in found):
            raise Unknown(f"{found} must be numbers")
        return found

    def number(self, value: Node | float) -> Any:
        found = self.numbers(value) if isinstance(value, Node) else [value]
        if len(found) != 1:
            raise RlxError(f"one number is needed, not {found}")
        return found[0]

    def _work_out(self, node: Node, operands: list[Any]) -> Any:
        if self.g.leaves.get(node.name) is node:
            return self._leaf_value(node)
        if node.op is SIZE:
            return np.array(node.attrs["dim"], object)
        if symbols_used(node):
            raise Unknown("a shape depends on the values in an array of dynamic size")
        if not any(isinstance(x, np.ndarray) and x.dtype == object for x in operands):
            return compute(node, operands, {}, np.float32)
        found = np.array(_on_symbols(node, [x.astype(object) for x in operands]), object)
        return found.astype(node.dtype) if _are_numbers(found) else found


def _on_symbols(node: Node, operands: list[np.ndarray]) -> Any:
    name = node.op.name
    if node.dtype.kind != "f":
        if name in _ON_SYMBOLS:
            return node.op.reference(*operands, **node.attrs)
        if name == "cast" and node.dtype.kind == "i":
            return operands[0]
        if name == "gather" and _are_numbers(operands[1]):
            return node.op.reference(operands[0], operands[1].astype(int), **node.attrs)
        if name == "select":
            return np.where(operands[0].astype(bool), *operands[1:])
        if name == "div" and all(never_negative(x) for side in operands for x in side.flat):
            return operands[0] // operands[1]
        if name == "equal":
            return np.frompyfunc(_equal, 2, 1)(*operands)
    raise Unknown(f"a shape depends on the {name} of a dynamic size")


def _are_numbers(values: np.ndarray) -> bool:
    return all(isinstance(x, int) for x in values.flat)


def _equal(a: Dim, b: Dim) -> bool:
    if a != b and not never_negative(a - b - 1) and not never_negative(b - a - 1):
        raise Unknown(f"a shape depends on whether {a} equals {b}")
    return a == b
