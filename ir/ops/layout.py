"""Ops that move elements without changing them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import accumulate
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike

from rlx_splat.errors import RlxError
from rlx_splat.ir.builder import Builder
from rlx_splat.ir.node import Node, Op, Operand, Type
from rlx_splat.ir.shapes import (
    Axes,
    ShapeLike,
    as_array,
    as_axes,
    as_axis,
    as_dtype,
    as_shape,
    broadcast,
    common_dtype,
    is_negative,
    require,
    with_axis,
)
from rlx_splat.symbolic import Dim, Shape, Symbolic, product, terms_of

if TYPE_CHECKING:
    from rlx_splat.ir.graph import Graph

_WIDEST_CONCAT = 16  # more operands than this make a tree, as a kernel takes few buffers


def _reshape_type(x: Type, shape: Shape) -> Type:
    spare = x.size - product(shape)
    # Whether a symbolic size divides evenly is checked once it is known.
    undecided = any(atom.kind != "symbol" for atoms, _ in terms_of(spare) for atom in atoms)
    require(spare == 0 or undecided, f"{x.size} elements do not make shape {shape}")
    return Type(shape, x.dtype)


RESHAPE = Op(
    "reshape",
    _reshape_type,
    lambda x, shape: x.reshape(shape),
    lambda g, node, d: [g.reshape(d, node.inputs[0].shape)],
)


def _transpose_type(x: Type, axes: tuple[int, ...]) -> Type:
    require(len(axes) == len(x.shape), f"{axes} must list every axis")
    return Type(tuple(x.shape[axis] for axis in axes), x.dtype)


TRANSPOSE = Op(
    "transpose",
    _transpose_type,
    lambda x, axes: x.transpose(axes),
    lambda g, node, d: [g.transpose(d, np.argsort(node.attrs["axes"]).tolist())],
)


def _broadcast_type(x: Type, shape: Shape) -> Type:
    require(broadcast(x.shape, shape) == shape, f"it does not broadcast to {shape}")
    return Type(shape, x.dtype)


BROADCAST_TO = Op("broadcast_to", _broadcast_type, np.broadcast_to, lambda g, node, d: [d])


def _concat_type(*parts: Type, axis: int) -> Type:
    others = {(len(part.shape), with_axis(part.shape, axis)) for part in parts}
    require(len(others) == 1, f"the shapes must agree except on axis {axis}")
    length = sum(part.shape[axis] for part in parts)
    return Type(with_axis(parts[0].shape, axis, length), common_dtype(parts))


def concat_spans(node: Node) -> list[tuple[Dim, Dim]]:
    """Where each input of a concat starts along the axis, and its length."""
    lengths = [part.shape[node.attrs["axis"]] for part in node.inputs]
    return list(zip(accumulate([0, *lengths]), lengths, strict=False))


CONCAT = Op(
    "concat",
    _concat_type,
    lambda *parts, axis: np.concatenate(parts, axis),
    lambda g, node, d: [g.narrow(d, node.attrs["axis"], *span) for span in concat_spans(node)],
)


def _narrow_type(x: Type, axis: int, start: Dim, length: Dim) -> Type:
    inside = not any(map(is_negative, (start, length, x.shape[axis] - start - length)))
    require(inside, f"{length} elements from {start} do not fit on axis {axis}")
    return Type(with_axis(x.shape, axis, length), x.dtype)


def _narrow_gradient(g: Graph, node: Node, d: Node) -> list[Node]:
    axis, start, length = (node.attrs[key] for key in ("axis", "start", "length"))
    widths: list[tuple[Dim, Dim]] = [(0, 0)] * d.ndim
    widths[axis] = start, node.inputs[0].shape[axis] - start - length
    return [g.pad(d, widths)]


NARROW = Op(
    "narrow",
    _narrow_type,
    lambda x, axis, start, length: x.take(np.arange(start, start + length), axis),
    _narrow_gradient,
)


def _pad_type(x: Type, widths: tuple[Shape, ...], fill: float) -> Type:
    require(not any(is_negative(width) for pair in widths for width in pair), "a width is negative")
    return Type(tuple(n + sum(pair) for n, pair in zip(x.shape, widths, strict=True)), x.dtype)


def _pad_gradient(g: Graph, node: Node, d: Node) -> list[Node]:
    for axis, (before, _) in enumerate(node.attrs["widths"]):
        d = g.narrow(d, axis, before, node.inputs[0].shape[axis])
    return [d]


PAD = Op(
    "pad", _pad_type, lambda x, widths, fill: np.pad(x, widths, constant_values=fill), _pad_gradient
)
FLIP = Op(
    "flip",
    lambda x, axes: x,
    lambda x, axes: np.flip(x, axes),
    lambda g, node, d: [g.flip(d, node.attrs["axes"])],
)


def _is_plain_index(part: Any) -> bool:
    def is_place(value: Any) -> bool:
        return value is None or (
            isinstance(value, Integral | Symbolic) and not isinstance(value, bool)
        )

    if isinstance(part, slice):
        return is_place(part.start) and is_place(part.stop) and part.step in (None, 1)
    return part is ... or is_place(part)


def _span(part: Any, size: Dim) -> tuple[Dim, Dim]:
    """The start and length of an index or a slice. Only fixed sizes cut a slice short."""

    def from_start(place: Dim) -> Dim:
        return place + size if isinstance(place, Integral) and place < 0 else place

    if not isinstance(part, slice):
        return from_start(part), 1
    start, stop = part.start or 0, size if part.stop is None else part.stop
    if isinstance(size, int) and not any(isinstance(dim, Symbolic) for dim in (start, stop)):
        start, stop, _ = part.indices(size)
        return start, max(stop - start, 0)
    return from_start(start), from_start(stop) - from_start(start)


class LayoutOps(Builder):
    def reshape(self, x: Operand, shape: ShapeLike) -> Node:
        """The same elements in row-major order. One dimension may be -1."""
        x, dims = self.node(x), as_shape(shape, lowest=-1)
        if -1 in dims:
            known = product(dim for dim in dims if dim != -1)
            if dims.count(-1) > 1 or known == 0:
                raise RlxError(f"reshape({x.type}): -1 is ambiguous in {dims}")
            dims = with_axis(dims, dims.index(-1), x.size // known)
        return x if dims == x.shape else self.apply(RESHAPE, x, shape=dims)

    def transpose(self, x: Operand, axes: Axes = None) -> Node:
        """Axis i of the result is axis `axes[i]` of `x`. By default they are reversed."""
        x = self.node(x)
        order = as_axes("transpose", x, axes)
        return self.apply(TRANSPOSE, x, axes=order[::-1] if axes is None else order)

    def broadcast_to(self, x: Operand, shape: ShapeLike) -> Node:
        x, dims = self.node(x), as_shape(shape)
        return x if dims == x.shape else self.apply(BROADCAST_TO, x, shape=dims)

    def full(self, shape: ShapeLike, value: Operand, dtype: DTypeLike = "float32") -> Node:
        return self.broadcast_to(self.node(value, as_dtype(dtype)), shape)

    def concat(self, parts: Sequence[Operand], axis: int = 0) -> Node:
        if not isinstance(parts, Sequence) or not parts:
            raise RlxError(f"concat needs a list of at least one operand, not {parts!r}")
        nodes = self.nodes(*parts)
        axis = as_axis("concat", nodes[0], axis)
        if len(nodes) > _WIDEST_CONCAT:
            groups = [nodes[i : i + _WIDEST_CONCAT] for i in range(0, len(nodes), _WIDEST_CONCAT)]
            return self.concat([self.concat(group, axis) for group in groups], axis)
        return nodes[0] if len(nodes) == 1 else self.apply(CONCAT, *nodes, axis=axis)

    def narrow(self, x: Operand, axis: int, start: Dim, length: Dim) -> Node:
        """`length` elements along an axis, from `start` on."""
        x = self.node(x)
        axis, (start, length) = as_axis("narrow", x, axis), as_shape([start, length], -math.inf)
        if (start, length) == (0, x.shape[axis]):
            return x
        return self.apply(NARROW, x, axis=axis, start=start, length=length)

    def subscript(self, x: Operand, index: Any) -> Node:
        """`x[index]`, for whole numbers, slices without a step, `...` and None."""
        x, parts = self.node(x), list(index) if isinstance(index, tuple) else [index]
        with self.checking("subscript", x):
            require(all(map(_is_plain_index, parts)), f"cannot take {index}; use gather or flip")
            spare = x.ndim - sum(part is not None and part is not ... for part in parts)
            require(spare >= 0 and parts.count(...) <= 1, f"too many indices in {index}")
        dots = parts.index(...) if ... in parts else len(parts)
        parts[dots : dots + 1] = [slice(None)] * spare
        for axis, part in enumerate(part for part in parts if part is not None):
            x = self.narrow(x, axis, *_span(part, x.shape[axis]))
        shape: list[Dim] = []
        sizes = iter(x.shape)
        for part in parts:
            size = 1 if part is None else next(sizes)
            shape += [size] if part is None or isinstance(part, slice) else []
        return self.reshape(x, shape)

    def flip(self, x: Operand, axis: Axes = None) -> Node:
        """`x` in reverse order along some axes, by default all."""
        x = self.node(x)
        return self.apply(FLIP, x, axes=as_axes("flip", x, axis))

    def pad(self, x: Operand, widths: Sequence[tuple[Dim, Dim]], value: float = 0) -> Node:
        """`x` with (before, after) copies of a number added along each axis."""
        x = self.node(x)
        if np.shape(np.array(widths, object)) != (x.ndim, 2) and (x.ndim or len(widths)):
            raise RlxError(f"pad({x.type}): give (before, after) for each axis, not {widths}")
        pairs = tuple(as_shape(pair, -math.inf) for pair in widths)
        fill = as_array("pad's value", value, x.dtype)
        if fill.size != 1:
            raise RlxError(f"pad({x.type}): the value must be one number, not {value}")
        if all(pair == (0, 0) for pair in pairs):
            return x
        return self.apply(PAD, x, widths=pairs, fill=fill.item())
