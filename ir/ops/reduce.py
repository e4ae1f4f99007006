"""Reductions over axes."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from rlx_splat.errors import RlxError
from rlx_splat.ir.builder import Builder
from rlx_splat.ir.node import INT64, Node, Op, Operand, Type
from rlx_splat.ir.shapes import Axes, as_axes, as_axis, common_dtype, require
from rlx_splat.symbolic import Dim, Shape, product

if TYPE_CHECKING:
    from rlx_splat.ir.graph import Graph


def kept_shape(shape: Shape, axes: tuple[int, ...]) -> Shape:
    """`shape` with 1 on the reduced axes."""
    return tuple(1 if axis in axes else dim for axis, dim in enumerate(shape))


def _reduction(
    name: str,
    kinds: str,
    reference: Callable,
    gradient: Any,
    *,
    needs_element: bool = False,
    result: np.dtype | None = None,
    expand: Any = None,
) -> Op:
    """`gradient(g, x, axes, y, d)` gets the result and its gradient with the reduced axes kept."""

    def infer(x: Type, axes: tuple[int, ...]) -> Type:
        dtype = common_dtype([x], kinds)
        require(not needs_element or 0 not in (x.shape[a] for a in axes), "an axis is empty")
        return Type(tuple(n for axis, n in enumerate(x.shape) if axis not in axes), result or dtype)

    def rule(g: Graph, node: Node, d: Node) -> list[Node]:
        (x,), axes = node.inputs, node.attrs["axes"]
        kept = kept_shape(x.shape, axes)
        found = gradient(g, x, axes, g.reshape(node, kept), g.reshape(d, kept))
        return [g.broadcast_to(found, x.shape)]

    return Op(name, infer, lambda x, axes: reference(x, axes), rule, expand)


def _count(x: Node | np.ndarray, axes: tuple[int, ...]) -> Dim:
    return product(x.shape[axis] for axis in axes)


def _extreme_gradient(g: Graph, x: Node, axes: tuple[int, ...], y: Node, d: Node) -> Node:
    """Shared equally among the elements that tie."""
    hit = g.cast(g.equal(x, y), x.dtype)
    return hit * (d / g.sum(hit, axes, keepdims=True))


def _prod_gradient(g: Graph, x: Node, axes: tuple[int, ...], y: Node, d: Node) -> Node:
    """The product of the other elements, without dividing by a zero."""
    zero = g.equal(x, 0)
    safe, zeros = g.select(zero, 1, x), g.cast(zero, x.dtype)
    others_zero = g.greater(g.sum(zeros, axes, keepdims=True), zeros)
    return g.select(others_zero, 0, d * g.prod(safe, axes, keepdims=True) / safe)


SUM = _reduction("sum", "fi", np.sum, lambda g, x, axes, y, d: d)
PROD = _reduction("prod", "fi", np.prod, _prod_gradient)
MAX = _reduction("max", "fib", np.max, _extreme_gradient, needs_element=True)
MIN = _reduction("min", "fib", np.min, _extreme_gradient, needs_element=True)
MEAN = _reduction(
    "mean",
    "f",
    lambda x, axes: x.sum(axes) / _count(x, axes),
    lambda g, x, axes, y, d: d / _count(x, axes),
    expand=lambda g, x, axes: g.sum(x, axes) / _count(x, axes),
)


def _first_extreme(name: str, reference: Callable, extreme: Op) -> Op:
    def expand(g: Graph, x: Node, axes: tuple[int]) -> Node:
        count = x.shape[axes[0]]
        best = g.reshape(g.apply(extreme, x, axes=axes), kept_shape(x.shape, axes))
        hit = g.equal(x, best)
        if x.dtype.kind == "f":
            hit = g.logical_or(g.isnan(x), g.logical_and(hit, g.logical_not(g.isnan(best))))
        places = g.reshape(g.arange(count), (count,) + (1,) * (x.ndim - 1 - axes[0]))
        return g.cast(g.min(g.select(hit, places, count), axes), INT64)

    return _reduction(
        name,
        "fi",
        lambda x, axes: reference(x, axes[0]),
        None,
        needs_element=True,
        result=INT64,
        expand=expand,
    )


ARGMAX = _first_extreme("argmax", np.argmax, MAX)
ARGMIN = _first_extreme("argmin", np.argmin, MIN)


class ReduceOps(Builder):
    """`axis` is one axis, several, or None for all. `keepdims` leaves them in place with size 1."""

    def sum(self, x: Operand, axis: Axes = None, keepdims: bool = False) -> Node:
        return self._reduce(SUM, x, axis, keepdims)

    def mean(self, x: Operand, axis: Axes = None, keepdims: bool = False) -> Node:
        return self._reduce(MEAN, x, axis, keepdims)

    def prod(self, x: Operand, axis: Axes = None, keepdims: bool = False) -> Node:
        return self._reduce(PROD, x, axis, keepdims)

    def max(self, x: Operand, axis: Axes = None, keepdims: bool = False) -> Node:
        """The largest along axes. `maximum` compares two arrays."""
        return self._reduce(MAX, x, axis, keepdims)

    def min(self, x: Operand, axis: Axes = None, keepdims: bool = False) -> Node:
        """The smallest along axes. `minimum` compares two arrays."""
        return self._reduce(MIN, x, axis, keepdims)

    def argmax(self, x: Operand, axis: int = -1, keepdims: bool = False) -> Node:
        """The place of the first largest element, as int64."""
        return self._reduce(ARGMAX, x, as_axis("argmax", self.node(x), axis), keepdims)

    def argmin(self, x: Operand, axis: int = -1, keepdims: bool = False) -> Node:
        """The place of the first smallest element, as int64."""
        return self._reduce(ARGMIN, x, as_axis("argmin", self.node(x), axis), keepdims)

    def _reduce(self, op: Op, x: Operand, axis: Axes, keepdims: bool) -> Node:
        x = self.node(x)
        if isinstance(axis, Node):
            raise RlxError(f"{op.name} takes axes, not {axis}; minimum and maximum take two arrays")
        axes = tuple(sorted(as_axes(op.name, x, axis)))
        result = self.apply(op, x, axes=axes)
        return self.graph.reshape(result, kept_shape(x.shape, axes)) if keepdims else result
