"""Sliding windows over the last axes of an array, their transpose, and pooling."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from numbers import Integral
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from rlx_splat.ir.builder import Builder
from rlx_splat.ir.node import Node, Op, Operand, Type
from rlx_splat.ir.shapes import common_dtype, is_negative, require
from rlx_splat.symbolic import Dim, Shape

if TYPE_CHECKING:
    from rlx_splat.ir.graph import Graph

Ints: TypeAlias = tuple[int, ...]
Pairs: TypeAlias = tuple[tuple[int, int], ...]
PerAxis: TypeAlias = int | Sequence[int]
Padding: TypeAlias = int | Sequence[int | Sequence[int]]


def per_axis(name: str, value: Any, count: int, lowest: int = 1) -> Ints:
    """One whole number for each of `count` axes, from one for all or a list."""
    values = tuple(value) if isinstance(value, Sequence | np.ndarray) else (value,) * count
    whole = all(isinstance(item, Integral) and int(item) >= lowest for item in values)
    require(
        whole and len(values) == count,
        f"{name} must be one or {count} whole numbers of at least {lowest}, not {value!r}",
    )
    return tuple(map(int, values))


def geometry(x: Node, stride: PerAxis, padding: Padding, dilation: PerAxis) -> dict[str, Any]:
    """The attributes that place windows on an array of shape (batch, channels, ...)."""
    count = x.ndim - 2
    require(count > 0, "the input must have shape (batch, channels, ...)")
    sides = padding if isinstance(padding, Sequence) else [padding] * count
    require(len(sides) == count, f"padding must have {count} entries, not {padding!r}")
    return {
        "stride": per_axis("stride", stride, count),
        "padding": tuple(per_axis("padding", side, 2, lowest=0) for side in sides),
        "dilation": per_axis("dilation", dilation, count),
    }


def spans(kernel: Shape, dilation: Sequence[int]) -> Shape:
    """How many elements a window reaches over, along each axis."""
    return tuple((size - 1) * gap + 1 for size, gap in zip(kernel, dilation, strict=True))


def window_counts(
    size: Shape, kernel: Shape, stride: Ints, padding: Pairs, dilation: Ints
) -> Shape:
    require(all(isinstance(n, int) and n for n in kernel), "the kernel needs a fixed size above 0")
    reach = spans(kernel, dilation)
    spare = [n + sum(ends) - span for n, ends, span in zip(size, padding, reach, strict=True)]
    require(not any(map(is_negative, spare)), f"a window that spans {reach} does not fit")
    return tuple(room // step + 1 for room, step in zip(spare, stride, strict=True))


def _taps(counts: Ints, kernel: Ints, stride: Ints, dilation: Ints) -> Iterator[tuple[Any, Any]]:
    """Each place in the window, and the elements of the padded array that ever fall on it."""
    for tap in np.ndindex(*kernel):
        axes = zip(tap, counts, stride, dilation, strict=True)
        yield (..., *tap), (..., *(slice(t * gap, t * gap + n * s, s) for t, n, s, gap in axes))


def _windows_type(x: Type, kernel: Ints, fill: float, **where: Any) -> Type:
    counts = window_counts(x.shape[-len(kernel) :], kernel, **where)
    return Type((*x.shape[: -len(kernel)], *counts, *kernel), x.dtype)


def windows_of(x: np.ndarray, kernel: Ints, fill: float = 0, **where: Any) -> np.ndarray:
    shape: Any = _windows_type(Type(x.shape, x.dtype), kernel, fill, **where).shape
    lead = x.ndim - len(kernel)
    padded = np.pad(x, ((0, 0),) * lead + where["padding"], constant_values=fill)
    result = np.empty(shape, x.dtype)
    for tap, seen in _taps(shape[lead : x.ndim], kernel, where["stride"], where["dilation"]):
        result[tap] = padded[seen]
    return result


def _fold_type(v: Type, size: Shape, **where: Any) -> Type:
    return Type((*v.shape[: -2 * len(size)], *size), v.dtype)


def folded(v: np.ndarray, size: Ints, stride: Ints, padding: Pairs, dilation: Ints) -> np.ndarray:
    count, axes = len(size), list(zip(size, padding, strict=True))
    total = np.zeros((*v.shape[: -2 * count], *(n + sum(ends) for n, ends in axes)), v.dtype)
    for tap, seen in _taps(v.shape[-2 * count : -count], v.shape[-count:], stride, dilation):
        total[seen] += v[tap]
    inside: Any = (..., *(slice(before, before + n) for n, (before, _) in axes))
    return total[inside]


def placement(node: Node) -> dict[str, Any]:
    return {key: node.attrs[key] for key in ("stride", "padding", "dilation")}


def _fold_back(g: Graph, node: Node, d: Node) -> list[Node]:
    """The gradient by a node's input, given that by its windows."""
    size = node.inputs[0].shape[-len(node.attrs["kernel"]) :]
    return [g.apply(FOLD, d, size=size, **placement(node))]


def _fold_gradient(g: Graph, node: Node, d: Node) -> list[Node]:
    kernel = node.inputs[0].shape[-len(node.attrs["size"]) :]
    return [g.apply(WINDOWS, d, kernel=kernel, fill=0, **placement(node))]


# (..., *size) to (..., *counts, *kernel). It lowers to index arithmetic, and is not stored.
WINDOWS = Op("windows", _windows_type, windows_of, _fold_back)
# The transpose: every element of every window is added to where it would have come from.
FOLD = Op("fold", _fold_type, folded, _fold_gradient)


def _pool_type(x: Type, kernel: Ints, **where: Any) -> Type:
    counts = window_counts(x.shape[2:], kernel, **where)
    return Type((*x.shape[:2], *counts), common_dtype([x], "f"))


def _last(kernel: Ints) -> Ints:
    return tuple(range(-len(kernel), 0))


def _max_pool_gradient(g: Graph, node: Node, d: Node) -> list[Node]:
    """All of it goes to the first largest element of each window."""
    kernel = node.attrs["kernel"]
    count, kept = math.prod(kernel), (*node.shape, *(1,) * len(kernel))
    places = g.reshape(g.arange(count), kernel)
    hit = g.equal(
        g.apply(WINDOWS, *node.inputs, fill=-math.inf, **node.attrs), g.reshape(node, kept)
    )
    first = g.min(g.select(hit, places, count), _last(kernel), keepdims=True)
    return _fold_back(g, node, g.select(g.equal(first, places), g.reshape(d, kept), 0))


MAX_POOL = Op(
    "max_pool",
    _pool_type,
    lambda x, kernel, **where: windows_of(x, kernel, -math.inf, **where).max(_last(kernel)),
    _max_pool_gradient,
    lambda g, x, **attrs: g.max(
        g.apply(WINDOWS, x, fill=-math.inf, **attrs), _last(attrs["kernel"])
    ),
)


def _avg_pool_reference(x: np.ndarray, kernel: Ints, count_padding: bool, **where: Any) -> Any:
    counted = windows_of(np.ones_like(x), kernel, count_padding, **where)
    return windows_of(x, kernel, **where).sum(_last(kernel)) / counted.sum(_last(kernel))


def _avg_pool(g: Graph, x: Node, kernel: Ints, count_padding: bool, **where: Any) -> Node:
    def total(values: Node) -> Node:
        return g.sum(g.apply(WINDOWS, values, kernel=kernel, fill=0, **where), _last(kernel))

    whole = count_padding or not np.any(where["padding"])
    count: Dim | Node = math.prod(kernel) if whole else total(g.full(x.shape[2:], 1))
    return total(x) / count


AVG_POOL = Op(
    "avg_pool",
    lambda x, count_padding, **attrs: _pool_type(x, **attrs),
    _avg_pool_reference,
    expand=_avg_pool,
)


class PoolOps(Builder):
    """`x` is (batch, channels, ...). The stride is by default the kernel's size.

    `padding` is one number, or for each axis a number or (before, after).
    """

    def max_pool(
        self,
        x: Operand,
        kernel: PerAxis,
        stride: PerAxis | None = None,
        padding: Padding = 0,
        dilation: PerAxis = 1,
    ) -> Node:
        x = self.node(x)
        attrs = self._pooling("max_pool", x, kernel, stride, padding, dilation)
        if x.op.name == "relu":
            # The same values and gradients, and backward needs no relu at full size.
            return self.graph.relu(self.apply(MAX_POOL, x.inputs[0], **attrs))
        return self.apply(MAX_POOL, x, **attrs)

    def avg_pool(
        self,
        x: Operand,
        kernel: PerAxis,
        stride: PerAxis | None = None,
        padding: Padding = 0,
        dilation: PerAxis = 1,
        *,
        count_padding: bool = True,
    ) -> Node:
        """With `count_padding`, the padding counts as zeros; without, it does not count."""
        x = self.node(x)
        attrs = self._pooling("avg_pool", x, kernel, stride, padding, dilation)
        return self.apply(AVG_POOL, x, count_padding=bool(count_padding), **attrs)

    def _pooling(self, op: str, x: Node, kernel: Any, stride: Any, *others: Any) -> dict[str, Any]:
        with self.checking(op, x):
            sizes = per_axis("kernel", kernel, max(x.ndim - 2, 0))
            return {"kernel": sizes, **geometry(x, sizes if stride is None else stride, *others)}
