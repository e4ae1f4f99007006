"""Picking elements by index. A negative index counts from the end.

An index that is out of range picks NaN, or zero for other types, and passes no gradient. One that
comes straight from a constant or from a NumPy input is an error before that.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from rlx_splat.errors import RlxError
from rlx_splat.ir.builder import CONSTANT, Builder
from rlx_splat.ir.node import Node, Op, Operand, Type
from rlx_splat.ir.ops.layout import RESHAPE
from rlx_splat.ir.shapes import as_axis, broadcast, common_dtype, require, with_axis
from rlx_splat.symbolic import Dim, Shape, product

if TYPE_CHECKING:
    from rlx_splat.ir.graph import Graph


def missing_value(dtype: np.dtype) -> float:
    return np.nan if dtype.kind == "f" else 0


def check_range(what: str, indices: np.ndarray, count: int, *, wraps: bool = True) -> None:
    low = -count if wraps else 0
    if indices.size and not low <= indices.min() <= indices.max() < count:
        found = indices.max() if indices.max() >= count else indices.min()
        raise RlxError(f"{what} holds the index {found}, outside the range {low} to {count - 1}")


def unshaped(node: Node) -> Node:
    """The node that this one is a reshape of, or else itself."""
    return unshaped(node.inputs[0]) if node.op is RESHAPE else node


def _take_type(x: Type, indices: Type, axis: int, fill: float) -> Type:
    common_dtype([indices], "i")
    require(len(x.shape) == len(indices.shape), "the indices need as many axes as the array")
    return Type(broadcast(with_axis(x.shape, axis, 1), indices.shape), x.dtype)


def _or_spare(indices: np.ndarray, count: int) -> np.ndarray:
    """Indices from 0, with `count` for those out of range."""
    indices = np.where(indices < 0, indices + count, indices)
    return np.where((indices >= 0) & (indices < count), indices, count)


def _take_reference(x: np.ndarray, indices: np.ndarray, axis: int, fill: float) -> np.ndarray:
    spare = np.full((*x.shape[:axis], 1, *x.shape[axis + 1 :]), fill, x.dtype)
    padded = np.concatenate([x, spare], axis)
    return np.take_along_axis(padded, _or_spare(indices, x.shape[axis]), axis)


def _scatter_reference(
    values: np.ndarray, indices: np.ndarray, axis: int, count: Dim
) -> np.ndarray:
    assert isinstance(count, int)
    total = np.zeros((*values.shape[:axis], count + 1, *values.shape[axis + 1 :]), values.dtype)
    places: list[np.ndarray] = list(np.indices(values.shape, sparse=True))
    places[axis] = _or_spare(indices, count)
    np.add.at(total, tuple(places), values)
    return np.delete(total, count, axis)


def _take_gradient(g: Graph, node: Node, d: Node) -> list[Node | None]:
    (x, indices), axis = node.inputs, node.attrs["axis"]
    return [g.apply(SCATTER_ADD, d, indices, axis=axis, count=x.shape[axis]), None]


TAKE = Op("take_along_axis", _take_type, _take_reference, _take_gradient)
# Its transpose: zeros with `count` elements along the axis, plus each value at its index.
SCATTER_ADD = Op(
    "scatter_add",
    lambda values, indices, axis, count: Type(with_axis(values.shape, axis, count), values.dtype),
    _scatter_reference,
    lambda g, node, d: [g.apply(TAKE, d, node.inputs[1], axis=node.attrs["axis"], fill=0), None],
)


def _gather_shape(x: Type | Node, indices: Type | Node, axis: int) -> Shape:
    return with_axis(x.shape, axis, *indices.shape)


def _gather_type(x: Type, indices: Type, axis: int) -> Type:
    common_dtype([indices], "i")
    return Type(_gather_shape(x, indices, axis), x.dtype)


def _gather_reference(x: np.ndarray, indices: np.ndarray, axis: int) -> np.ndarray:
    widths = [(0, int(other == axis)) for other in range(x.ndim)]
    padded = np.pad(x, widths, constant_values=missing_value(x.dtype))
    return padded.take(_or_spare(indices, x.shape[axis]), axis)


def _gather(g: Graph, x: Node, indices: Node, axis: int) -> Node:
    rows = g.reshape(x, (product(x.shape[:axis]), x.shape[axis], product(x.shape[axis + 1 :])))
    picks = g.reshape(indices, (1, indices.size, 1))
    taken = g.apply(TAKE, rows, picks, axis=1, fill=missing_value(x.dtype))
    return g.reshape(taken, _gather_shape(x, indices, axis))


GATHER = Op("gather", _gather_type, _gather_reference, expand=_gather)


class IndexingOps(Builder):
    def gather(self, x: Operand, indices: Operand, axis: int = 0) -> Node:
        """NumPy's `take`: the axis is replaced by the axes of `indices`."""
        return self._pick(GATHER, self.node(x), self.node(indices), axis)

    def take_along_axis(self, x: Operand, indices: Operand, axis: int) -> Node:
        """As in NumPy: `indices` has as many axes as `x`, and the other axes broadcast."""
        x = self.node(x)
        return self._pick(TAKE, x, self.node(indices), axis, fill=missing_value(x.dtype))

    def _pick(self, op: Op, x: Node, indices: Node, axis: int, **attrs: float) -> Node:
        axis = as_axis(op.name, x, axis)
        picked, source = self.apply(op, x, indices, axis=axis, **attrs), unshaped(indices)
        if source.op is CONSTANT and isinstance(count := x.shape[axis], int):
            check_range(f"{op.name}({x.type}, {indices.type})", source.attrs["value"], count)
        return picked
