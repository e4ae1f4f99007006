"""How nodes get into a graph, and the ops that have no operands."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from rlx_splat.checks import real_array
from rlx_splat.errors import RlxError
from rlx_splat.ir.node import BOOL, FLOAT32, INT32, Invalid, Node, Op, Operand, Type
from rlx_splat.ir.shapes import ShapeLike, as_array, as_dtype, as_shape
from rlx_splat.symbolic import Dim, Symbolic

if TYPE_CHECKING:
    from rlx_splat.ir.graph import Graph


def _given(name: str, type: Type) -> np.ndarray:
    raise RlxError(f"no value was given for {name!r}")


INPUT = Op("input", lambda name, type: type, _given)
PARAM = Op("param", lambda name, type: type, _given)
CONSTANT = Op("constant", lambda value: Type(value.shape, value.dtype), lambda value: value)
SIZE = Op("size", lambda dim: Type((), INT32), lambda dim: dim)
ARANGE = Op("arange", lambda count: Type((count,), INT32), lambda count: np.arange(count))
RESULT = Op("result", lambda *types, index: types[index], lambda results, index: results[index])


def infer(op: Op, types: Sequence[Type], attrs: Mapping[str, Any]) -> Type | list[Type]:
    """Apply a shape rule. An error names the op and the shapes."""
    try:
        return op.infer(*types, **attrs)
    except Invalid as problem:
        raise _shape_error(op.name, types, problem) from None


def _shape_error(op: str, types: Sequence[Type], problem: Invalid) -> RlxError:
    return RlxError(f"{op}({', '.join(map(repr, types))}): {problem}")


class Builder:
    """The base of `Graph`. Each module in `ops` adds its methods through a subclass."""

    def __init__(self, name: str = "graph") -> None:
        self.name = name
        self.leaves: dict[str, Node] = {}  # inputs and parameters, in the order declared
        self.initial: dict[str, np.ndarray] = {}  # the values that some parameters start with

    @property
    def graph(self) -> Graph:
        return cast("Graph", self)

    def apply(self, op: Op, *operands: Operand, **attrs: Any) -> Node:
        """Add a node. For an op with several results, `results` gives a node for each."""
        inputs = tuple(map(self.node, operands))
        found = infer(op, [type for node in inputs for type in node.types], attrs)
        types = tuple(found) if isinstance(found, list) else (found,)
        return Node(self.graph, op, inputs, attrs, types, isinstance(found, list))

    @contextmanager
    def checking(self, op: str, *operands: Node) -> Iterator[None]:
        """Inside this block, a failed `require` is reported as a shape rule's would be."""
        try:
            yield
        except Invalid as problem:
            raise _shape_error(op, [node.type for node in operands], problem) from None

    def results(self, node: Node) -> list[Node]:
        return [self.apply(RESULT, node, index=index) for index in range(len(node.types))]

    def node(self, value: Operand, dtype: np.dtype | None = None) -> Node:
        """A node of this graph as it is; a number, array or symbolic size as a node of `dtype`."""
        if isinstance(value, Node):
            if value.graph is not self:
                raise RlxError(
                    f"{value} belongs to graph {value.graph.name!r}, not to this one "
                    f"({self.name!r}); a subgraph takes outer values as inputs"
                )
            return value
        if isinstance(value, Symbolic):
            return self.graph.cast(self.apply(SIZE, dim=value), dtype or INT32)
        return self.constant(value, dtype)

    def condition(self, value: Operand) -> Node:
        """A node to choose by. Python's True or False can only have come from `node == node`."""
        if isinstance(value, bool):
            raise RlxError(f"the condition is always {value}; to compare two nodes, use g.equal")
        return self.node(value)

    def nodes(self, *values: Operand) -> list[Node]:
        """Nodes for operands of one op. Numbers and arrays take the type of the first node."""
        dtype = next((value.dtype for value in values if isinstance(value, Node)), None)
        if dtype is None and any(self.node(value).dtype == FLOAT32 for value in values):
            dtype = FLOAT32
        return [self.node(value, dtype) for value in values]

    def input(self, name: str, shape: ShapeLike, dtype: DTypeLike = "float32") -> Node:
        """A value given at every run. A string in `shape` is a symbolic dimension."""
        return self._leaf(INPUT, name, shape, dtype)

    def param(
        self,
        name: str,
        shape: ShapeLike,
        dtype: DTypeLike = "float32",
        *,
        value: ArrayLike | None = None,
    ) -> Node:
        """A value that stays on the device. Without `value`, `set_param` must give it one."""
        if value is None:
            return self._leaf(PARAM, name, shape, dtype)
        array = as_array(f"param {name!r}", value, as_dtype(dtype))
        try:
            start = np.broadcast_to(array.copy(), cast(Any, as_shape(shape)))
        except (TypeError, ValueError):
            raise RlxError(f"param {name!r}: shape {array.shape} does not fill {shape}") from None
        leaf = self._leaf(PARAM, name, shape, dtype)
        self.initial[name] = start
        return leaf

    def constant(self, value: ArrayLike, dtype: DTypeLike | None = None) -> Node:
        """A copy of `value`. Floats become float32, and Python's integers int32."""
        if dtype is None:
            found = real_array("a constant", value, None).dtype
            wide = isinstance(value, np.ndarray | np.generic) and found.itemsize > 4
            dtype = {"f": FLOAT32, "b": BOOL}.get(found.kind, "int64" if wide else INT32)
        array = as_array("a constant", value, as_dtype(dtype)).copy()
        array.flags.writeable = False
        return self.apply(CONSTANT, value=array)

    def arange(self, count: Dim | str) -> Node:
        """0 to `count - 1`, as int32."""
        return self.apply(ARANGE, count=as_shape([count])[0])

    def _leaf(self, op: Op, name: str, shape: ShapeLike, dtype: DTypeLike) -> Node:
        if not isinstance(name, str) or not name:
            raise RlxError(f"the name of an input or parameter must be a string, not {name!r}")
        if name in self.leaves:
            raise RlxError(f"graph {self.name!r} already has an input or parameter named {name!r}")
        self.leaves[name] = self.apply(op, name=name, type=Type(as_shape(shape), as_dtype(dtype)))
        return self.leaves[name]
