"""A graph: named inputs and parameters, outputs, and new values for parameters."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from rlx_splat.errors import RlxError
from rlx_splat.ir.builder import INPUT, PARAM
from rlx_splat.ir.node import Node, Operand, ancestors
from rlx_splat.ir.ops.control import ControlOps
from rlx_splat.ir.ops.conv import ConvOps
from rlx_splat.ir.ops.elementwise import ElementwiseOps
from rlx_splat.ir.ops.indexing import IndexingOps
from rlx_splat.ir.ops.layout import LayoutOps
from rlx_splat.ir.ops.products import ProductOps
from rlx_splat.ir.ops.reduce import ReduceOps
from rlx_splat.ir.ops.softmax import SoftmaxOps
from rlx_splat.ir.ops.splat import SplatOps
from rlx_splat.ir.ops.windows import PoolOps


class Graph(
    ControlOps,
    ConvOps,
    ElementwiseOps,
    IndexingOps,
    LayoutOps,
    PoolOps,
    ProductOps,
    ReduceOps,
    SoftmaxOps,
    SplatOps,
):
    """Each op is a method that returns a new node. Shapes are inferred and checked at once."""

    def __init__(self, name: str = "graph") -> None:
        super().__init__(name)
        self.outputs: list[Node] = []
        self.updates: dict[str, Node] = {}

    @property
    def inputs(self) -> list[Node]:
        return [leaf for leaf in self.leaves.values() if leaf.op is INPUT]

    @property
    def params(self) -> list[Node]:
        return [leaf for leaf in self.leaves.values() if leaf.op is PARAM]

    @property
    def roots(self) -> list[Node]:
        """All that a run computes: the outputs, then the new values of parameters."""
        return [*self.outputs, *self.updates.values()]

    def set_outputs(self, outputs: Sequence[Operand]) -> None:
        if not isinstance(outputs, list | tuple):
            raise RlxError(f"set_outputs takes a list of nodes, not {outputs!r}")
        self.outputs = [self.node(output) for output in outputs]

    def update(self, param: Node | str, value: Operand) -> None:
        """After each run, `param` holds `value`. Within the run it has its old value."""
        leaf = self.find(param)
        if leaf.op is not PARAM:
            raise RlxError(f"only a parameter can be updated, and {leaf} is not one")
        value = self.node(value, leaf.dtype)
        if value.type != leaf.type:
            raise RlxError(f"update: parameter {leaf.name!r} is {leaf.type}, not {value.type}")
        self.updates[leaf.name] = value

    def find(self, which: Node | str) -> Node:
        """A node of this graph, or the input or parameter with that name."""
        if isinstance(which, Node):
            return self.node(which)
        if not isinstance(which, str) or which not in self.leaves:
            raise RlxError(
                f"graph {self.name!r} has no input or parameter {which!r}; "
                f"it has {', '.join(self.leaves) or 'none'}"
            )
        return self.leaves[which]

    def rebuild(
        self, visit: Callable[[Graph, Node, list[Node]], Node] | None = None
    ) -> tuple[Graph, dict[Node, Node]]:
        """A new graph without dead nodes, and the new node for each old one.

        `visit(new_graph, node, new_inputs)` makes each node's replacement; by default, a copy.
        """
        new = Graph(self.name)
        new.initial = dict(self.initial)
        new.leaves = {name: new.apply(leaf.op, **leaf.attrs) for name, leaf in self.leaves.items()}
        copies = dict(zip(self.leaves.values(), new.leaves.values(), strict=True))
        for node in ancestors(self.roots):
            if node not in copies:
                inputs = [copies[source] for source in node.inputs]
                copy = visit(new, node, inputs) if visit else None
                copies[node] = new.apply(node.op, *inputs, **node.attrs) if copy is None else copy
        new.outputs = [copies[node] for node in self.outputs]
        new.updates = {name: copies[node] for name, node in self.updates.items()}
        return new, copies

    def structure(self) -> Hashable:
        """Equal for graphs that compute the same in the same way, whatever they are named."""
        order = ancestors([*self.leaves.values(), *self.roots])
        place = {node: number for number, node in enumerate(order)}
        nodes = tuple(
            (node.op, tuple(map(place.get, node.inputs)), attribute_key(node.attrs))
            for node in order
        )
        return nodes, tuple(map(place.get, self.roots)), tuple(self.updates)

    def __repr__(self) -> str:
        return f"<Graph {self.name!r}: {len(ancestors(self.roots))} nodes>"

    def __str__(self) -> str:
        names = {leaf: name for name, leaf in self.leaves.items()}
        lines = [f"{leaf.op.name} {name}: {leaf.type}" for leaf, name in names.items()]
        for node in ancestors(self.roots):
            if node not in names:
                names[node] = f"%{len(names) - len(self.leaves)}"
                parts = [names[source] for source in node.inputs]
                parts += [f"{key}={_show(value)}" for key, value in node.attrs.items()]
                types = ", ".join(map(repr, node.types))
                lines.append(f"{names[node]}: {types} = {node.op.name}({', '.join(parts)})")
        lines += [f"{name} <- {names[node]}" for name, node in self.updates.items()]
        lines.append(f"return {', '.join(names[node] for node in self.outputs)}")
        return "\n".join([f"graph {self.name} {{", *lines]).replace("\n", "\n  ") + "\n}"


def attribute_key(attrs: Mapping[str, Any]) -> Hashable:
    """A node's attributes in a form that can be compared and hashed."""

    def key(value: Any) -> Hashable:
        if isinstance(value, np.ndarray):
            return value.shape, value.dtype, hashlib.sha256(value.data).digest()
        return value.structure() if isinstance(value, Graph) else value

    return tuple((name, key(value)) for name, value in sorted(attrs.items()))


def _show(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return " ".join(str(value).split()) if value.size <= 6 else "..."
    return str(value)
