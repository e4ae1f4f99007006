"""The one node type, its type, and the rules that make an op."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from rlx_splat.errors import RlxError
from rlx_splat.symbolic import Dim, Shape, Symbolic, product

if TYPE_CHECKING:
    from rlx_splat.ir.graph import Graph

FLOAT32, INT32, INT64, BOOL = DTYPES = tuple(map(np.dtype, ("float32", "int32", "int64", "bool")))


_NUMBERS = (int, float, np.generic, np.ndarray)


class Type(NamedTuple):
    shape: Shape
    dtype: np.dtype

    @property
    def size(self) -> Dim:
        return product(self.shape)

    def __repr__(self) -> str:
        return "state" if self == STATE else f"{self.dtype}[{', '.join(map(str, self.shape))}]"


# What one op leaves for another, such as a render's sorted lists. Its contents are the op's own.
STATE = Type((), np.dtype(object))


class Invalid(Exception):
    """Raised by a shape rule. The builder adds the op's name and the types of its operands."""


@dataclass(frozen=True, eq=False)
class Op:
    """Everything that the IR knows of an op.

    infer(*types, **attrs): the result's `Type`, or a list of them for several results.
    reference(*arrays, **attrs): the result in NumPy, at the precision of the arrays.
    gradient(g, node, d): one node or None for each input, given the result's gradient `d` (a list,
        with None for unused results, if there are several). Broadcasting is undone for the rule.
    expand(g, *inputs, **attrs): the same result from simpler ops, for an op with no lowering.
        Without a gradient rule, such an op is differentiated through them.
    """

    name: str
    infer: Callable[..., Type | list[Type]]
    reference: Callable[..., Any]
    gradient: Callable[[Graph, Node, Any], Sequence[Node | None]] | None = None
    expand: Callable[..., Node] | None = None


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    """An op applied to earlier nodes. Arithmetic operators add nodes to the same graph."""

    graph: Graph
    op: Op
    inputs: tuple[Node, ...]
    attrs: Mapping[str, Any]
    types: tuple[Type, ...]
    has_parts: bool  # the op has several results, which `result` nodes pick out

    __array_ufunc__ = None  # `array * node` is the node's job

    @property
    def type(self) -> Type:
        return self.types[0]

    @property
    def shape(self) -> Shape:
        return self.types[0].shape

    @property
    def dtype(self) -> np.dtype:
        return self.types[0].dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Dim:
        return self.types[0].size

    @property
    def name(self) -> str:
        """The name of an input or a parameter; otherwise, that of the op."""
        return self.attrs.get("name", self.op.name)

    def __repr__(self) -> str:
        return f"<{self.name}: {', '.join(map(repr, self.types))}>"

    def __bool__(self) -> bool:
        raise RlxError(f"{self} has no value until its graph runs; use select or if_ to branch")

    # Nodes are keys of dictionaries, so two are equal only if they are the same one.
    __hash__ = object.__hash__

    def __eq__(self, other: object) -> Any:
        return self.graph.equal(self, other) if isinstance(other, _NUMBERS) else self is other

    def __ne__(self, other: object) -> Any:
        return (
            self.graph.not_equal(self, other) if isinstance(other, _NUMBERS) else self is not other
        )

    __iter__ = None

    def __getitem__(self, index: Any) -> Node:
        return self.graph.subscript(self, index)

    def __neg__(self) -> Node:
        return self.graph.neg(self)

    def __add__(self, other: Operand) -> Node:
        return self.graph.add(self, other)

    def __radd__(self, other: Operand) -> Node:
        return self.graph.add(other, self)

    def __sub__(self, other: Operand) -> Node:
        return self.graph.sub(self, other)

    def __rsub__(self, other: Operand) -> Node:
        return self.graph.sub(other, self)

    def __mul__(self, other: Operand) -> Node:
        return self.graph.mul(self, other)

    def __rmul__(self, other: Operand) -> Node:
        return self.graph.mul(other, self)

    def __truediv__(self, other: Operand) -> Node:
        return self.graph.div(self, other)

    def __rtruediv__(self, other: Operand) -> Node:
        return self.graph.div(other, self)

    def __pow__(self, other: Operand) -> Node:
        return self.graph.pow(self, other)

    def __rpow__(self, other: Operand) -> Node:
        return self.graph.pow(other, self)

    def __matmul__(self, other: Operand) -> Node:
        return self.graph.matmul(self, other)

    def __rmatmul__(self, other: Operand) -> Node:
        return self.graph.matmul(other, self)

    def __lt__(self, other: Operand) -> Node:
        return self.graph.less(self, other)

    def __le__(self, other: Operand) -> Node:
        return self.graph.less_equal(self, other)

    def __gt__(self, other: Operand) -> Node:
        return self.graph.greater(self, other)

    def __ge__(self, other: Operand) -> Node:
        return self.graph.greater_equal(self, other)


Operand: TypeAlias = Node | Symbolic | ArrayLike


def ancestors(roots: Iterable[Node]) -> list[Node]:
    """`roots` and all that they depend on, each node after its inputs."""
    order: list[Node] = []
    seen: set[Node] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, ready = stack.pop()
        if ready:
            order.append(node)
        elif node not in seen:
            seen.add(node)
            stack += [(node, True), *((source, False) for source in reversed(node.inputs))]
    return order
