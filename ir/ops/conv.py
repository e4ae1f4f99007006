"""Convolution over any number of axes. It and its two gradients are each other's gradients."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from rlx_splat.ir.builder import Builder
from rlx_splat.ir.node import Node, Op, Operand, Type
from rlx_splat.ir.ops.products import EINSUM
from rlx_splat.ir.ops.windows import (
    FOLD,
    WINDOWS,
    Ints,
    Padding,
    PerAxis,
    geometry,
    per_axis,
    placement,
    spans,
    window_counts,
)
from rlx_splat.ir.shapes import common_dtype, is_negative, require, with_axis
from rlx_splat.symbolic import Shape

if TYPE_CHECKING:
    from rlx_splat.ir.graph import Graph


def _labels(ndim: int) -> tuple[str, str, str]:
    """Of the input's windows, the weights and the output, with their channels cut into groups."""
    places, taps = "PQRSTU"[: ndim - 2], "pqrstu"[: ndim - 2]
    return f"ngc{places}{taps}", f"goc{taps}", f"ngo{places}"


def _grouped(g: Any, x: Any, axis: int, groups: int) -> Any:
    """`x` with its channels cut into groups. `g` is a graph, or NumPy."""
    return g.reshape(x, with_axis(x.shape, axis, groups, x.shape[axis] // groups))


def _joined(g: Any, x: Any, axis: int) -> Any:
    return g.reshape(x, (*x.shape[:axis], x.shape[axis] * x.shape[axis + 1], *x.shape[axis + 2 :]))


def _check_weights(x: Type, w: Type, groups: int) -> None:
    common_dtype([x, w], "f")
    require(len(x.shape) == len(w.shape), "the input and the weights need as many axes")
    require(w.shape[0] % groups == 0, f"{w.shape[0]} filters do not make {groups} groups")


def _conv_type(x: Type, w: Type, groups: int, **where: Any) -> Type:
    _check_weights(x, w, groups)
    wanted = w.shape[1] * groups
    require(x.shape[1] == wanted, f"the weights are for {wanted} channels, not {x.shape[1]}")
    counts = window_counts(x.shape[2:], w.shape[2:], **where)
    return Type((x.shape[0], w.shape[0], *counts), x.dtype)


def _transpose_type(y: Type, w: Type, size: Shape, groups: int, **where: Any) -> Type:
    _check_weights(y, w, groups)
    require(y.shape[1] == w.shape[0], f"the weights are for {w.shape[0]} channels")
    require(not any(is_negative(n - 1) for n in size), "the padding leaves nothing")
    return Type((y.shape[0], w.shape[1] * groups, *size), y.dtype)


def _weights_type(x: Type, y: Type, kernel: Ints, groups: int, **where: Any) -> Type:
    return Type((y.shape[1], x.shape[1] // groups, *kernel), x.dtype)


class _NumPy:
    """Stands in for a graph, so that the definitions below also run on arrays."""

    reshape, transpose = staticmethod(np.reshape), staticmethod(np.transpose)

    @staticmethod
    def apply(op: Op, *arrays: np.ndarray, **attrs: Any) -> np.ndarray:
        return op.reference(*arrays, **attrs)


def _conv(g: Any, x: Any, w: Any, groups: int, **where: Any) -> Any:
    seen = g.apply(WINDOWS, _grouped(g, x, 1, groups), kernel=w.shape[2:], fill=0, **where)
    equation = "{},{}->{}".format(*_labels(x.ndim))
    return _joined(g, g.apply(EINSUM, seen, _grouped(g, w, 0, groups), equation=equation), 1)


def _transpose(g: Any, y: Any, w: Any, size: Shape, groups: int, **where: Any) -> Any:
    seen, weights, output = _labels(y.ndim)
    places, taps = output[3:], weights[3:]
    # The products are stored with the taps outermost, so that the fold reads along rows.
    stored = f"gc{taps}n{places}"
    operands = _grouped(g, y, 1, groups), _grouped(g, w, 0, groups)
    shares = g.apply(EINSUM, *operands, equation=f"{output},{weights}->{stored}")
    shares = g.transpose(shares, [*map(stored.index, seen)])
    return _joined(g, g.apply(FOLD, shares, size=size, **where), 1)


def _weights(g: Any, x: Any, y: Any, kernel: Ints, groups: int, **where: Any) -> Any:
    seen = g.apply(WINDOWS, _grouped(g, x, 1, groups), kernel=kernel, fill=0, **where)
    equation = "{0},{2}->{1}".format(*_labels(x.ndim))
    return _joined(g, g.apply(EINSUM, seen, _grouped(g, y, 1, groups), equation=equation), 0)


def transpose_by_flipping(
    g: Graph, y: Node, w: Node, size: Shape, groups: int, **where: Any
) -> Node:
    """At stride 1, `conv_transpose` is a convolution with the weights turned around."""
    reach = spans(w.shape[2:], where["dilation"])
    padding: Any = [
        [n - 1 - end for end in ends] for n, ends in zip(reach, where["padding"], strict=True)
    ]
    if max(where["stride"]) > 1 or np.min(padding) < 0:
        return _transpose(g, y, w, size, groups, **where)
    taps = range(3, w.ndim + 1)
    turned = g.flip(g.transpose(_grouped(g, w, 0, groups), [0, 2, 1, *taps]), taps)
    return g.conv(
        y, _joined(g, turned, 0), padding=padding, dilation=where["dilation"], groups=groups
    )


def _sibling(g: Graph, node: Node, op: Op, a: Node, b: Node, **attrs: Any) -> Node:
    return g.apply(op, a, b, **attrs, **placement(node), groups=node.attrs["groups"])


def _conv_gradient(g: Graph, node: Node, d: Node) -> list[Node]:
    x, w = node.inputs
    by_x = _sibling(g, node, CONV_TRANSPOSE, d, w, size=x.shape[2:])
    return [by_x, _sibling(g, node, CONV_WEIGHTS, x, d, kernel=w.shape[2:])]


def _transpose_gradient(g: Graph, node: Node, d: Node) -> list[Node]:
    y, w = node.inputs
    return [
        _sibling(g, node, CONV, d, w),
        _sibling(g, node, CONV_WEIGHTS, d, y, kernel=w.shape[2:]),
    ]


def _weights_gradient(g: Graph, node: Node, d: Node) -> list[Node]:
    x, y = node.inputs
    return [
        _sibling(g, node, CONV_TRANSPOSE, y, d, size=x.shape[2:]),
        _sibling(g, node, CONV, x, d),
    ]


def _op(name: str, infer: Any, definition: Any, gradient: Any) -> Op:
    def reference(*arrays: np.ndarray, **attrs: Any) -> np.ndarray:
        return definition(_NumPy, *arrays, **attrs)

    return Op(name, infer, reference, gradient, definition)


CONV = _op("conv", _conv_type, _conv, _conv_gradient)
CONV_TRANSPOSE = _op("conv_transpose", _transpose_type, _transpose, _transpose_gradient)
CONV_WEIGHTS = _op("conv_weight_gradient", _weights_type, _weights, _weights_gradient)


class ConvOps(Builder):
    """Arrays are (batch, channels, ...), as in PyTorch and ONNX, and so are the weights.

    `padding` is one number, or for each axis a number or (before, after).
    """

    def conv(
        self,
        x: Operand,
        w: Operand,
        bias: Operand | None = None,
        stride: PerAxis = 1,
        padding: Padding = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
    ) -> Node:
        """Cross-correlation with weights of shape (filters, channels / groups, *kernel)."""
        x, w = self.nodes(x, w)
        with self.checking("conv", x, w):
            where = geometry(x, stride, padding, dilation)
            (groups,) = per_axis("groups", groups, 1)
        return self._with_bias(self.apply(CONV, x, w, **where, groups=groups), bias)

    def conv_transpose(
        self,
        x: Operand,
        w: Operand,
        bias: Operand | None = None,
        stride: PerAxis = 1,
        padding: Padding = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        output_padding: PerAxis = 0,
    ) -> Node:
        """The transpose of `conv`. The weights are (channels, filters / groups, *kernel)."""
        x, w = self.nodes(x, w)
        with self.checking("conv_transpose", x, w):
            where = geometry(x, stride, padding, dilation)
            (groups,) = per_axis("groups", groups, 1)
            _check_weights(x.type, w.type, groups)
            extras = per_axis("output_padding", output_padding, x.ndim - 2, lowest=0)
            require(np.less(extras, where["stride"]).all(), "output_padding must be below stride")
        reach = spans(w.shape[2:], where["dilation"])
        axes = zip(x.shape[2:], where["stride"], reach, where["padding"], extras, strict=True)
        size = tuple((n - 1) * step + span - sum(ends) + more for n, step, span, ends, more in axes)
        y = self.apply(CONV_TRANSPOSE, x, w, size=size, **where, groups=groups)
        return self._with_bias(y, bias)

    def _with_bias(self, y: Node, bias: Operand | None) -> Node:
        if bias is None:
            return y
        bias = self.node(bias, y.dtype)
        with self.checking(y.op.name, *y.inputs, bias):
            require(bias.shape == y.shape[1:2], f"the bias must have shape {y.shape[1:2]}")
        return y + self.graph.reshape(bias, bias.shape + (1,) * (y.ndim - 2))
