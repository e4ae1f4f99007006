"""Softmax and its relatives. The largest logit is subtracted first, so none overflows."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from rlx_splat.ir.builder import CONSTANT, Builder
from rlx_splat.ir.node import Node, Op, Operand, Type
from rlx_splat.ir.ops.indexing import TAKE, check_range
from rlx_splat.ir.shapes import as_axis, common_dtype, require

if TYPE_CHECKING:
    from rlx_splat.ir.graph import Graph


def _softmax_type(x: Type, axis: int) -> Type:
    require(x.shape[axis] != 0, "the axis is empty")
    return Type(x.shape, common_dtype([x], "f"))


def _log_softmax_reference(x: np.ndarray, axis: int) -> np.ndarray:
    shifted = x - x.max(axis, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))


def _shifted(g: Graph, x: Node, axis: int) -> tuple[Node, Node]:
    """The logits less their largest, and the sum of the exponentials of those."""
    shifted = x - g.max(x, axis, keepdims=True)
    return shifted, g.sum(g.exp(shifted), axis, keepdims=True)


def _softmax(g: Graph, x: Node, axis: int) -> Node:
    shifted, total = _shifted(g, x, axis)
    return g.exp(shifted) / total


def _log_softmax(g: Graph, x: Node, axis: int) -> Node:
    """The largest logit's 1 stays out of the sum, so that a result near zero has its digits."""
    shifted, _ = _shifted(g, x, axis)
    largest = g.equal(shifted, 0)
    ties = g.sum(g.cast(largest, "int32"), axis, keepdims=True) - 1
    others = g.sum(g.select(largest, 0, g.exp(shifted)), axis, keepdims=True)
    return shifted - g.log1p(others + g.cast(ties, x.dtype))


SOFTMAX = Op(
    "softmax",
    _softmax_type,
    lambda x, axis: np.exp(_log_softmax_reference(x, axis)),
    lambda g, y, d: [y * (d - g.sum(d * y, y.attrs["axis"], keepdims=True))],
    _softmax,
)
LOG_SOFTMAX = Op(
    "log_softmax",
    _softmax_type,
    _log_softmax_reference,
    lambda g, y, d: [d - g.exp(y) * g.sum(d, y.attrs["axis"], keepdims=True)],
    _log_softmax,
)


def _cross_entropy_type(logits: Type, labels: Type) -> Type:
    require(logits.shape, "the logits need an axis of classes")
    _softmax_type(logits, -1)
    require(
        labels == logits or (labels.dtype.kind == "i" and labels.shape == logits.shape[:-1]),
        f"the labels must be integers of shape {logits.shape[:-1]}, or probabilities",
    )
    return Type(logits.shape[:-1], logits.dtype)


def _cross_entropy_reference(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    logs = _log_softmax_reference(logits, -1)
    if labels.dtype.kind == "f":
        return -np.where(labels == 0, 0, labels * logs).sum(-1)
    picks = np.where(labels < 0, logits.shape[-1], labels)[..., None]
    return -TAKE.reference(logs, picks, logs.ndim - 1, np.nan)[..., 0]


def _cross_entropy(g: Graph, logits: Node, labels: Node) -> Node:
    shifted, total = _shifted(g, logits, -1)
    if labels.dtype.kind == "f":
        return g.sum(g.select(g.equal(labels, 0), 0, labels * (g.log(total) - shifted)), -1)
    picked = g.take_along_axis(shifted, g.reshape(labels, total.shape), -1)
    return g.select(g.less(labels, 0), np.nan, g.reshape(g.log(total) - picked, labels.shape))


def _cross_entropy_gradient(g: Graph, node: Node, d: Node) -> list[Node | None]:
    (logits, labels), d = node.inputs, g.reshape(d, (*d.shape, 1))
    if labels.dtype.kind == "f":
        weight = g.sum(labels, -1, keepdims=True)
        return [d * (weight * g.softmax(logits) - labels), -d * g.log_softmax(logits)]
    classes = g.cast(g.arange(logits.shape[-1]), labels.dtype)
    wanted = g.cast(g.equal(g.reshape(labels, d.shape), classes), logits.dtype)
    return [d * (g.softmax(logits) - wanted), None]


CROSS_ENTROPY = Op(
    "softmax_cross_entropy",
    _cross_entropy_type,
    _cross_entropy_reference,
    _cross_entropy_gradient,
    _cross_entropy,
)


class SoftmaxOps(Builder):
    def softmax(self, x: Operand, axis: int = -1) -> Node:
        return self.apply(SOFTMAX, x, axis=as_axis("softmax", self.node(x), axis))

    def log_softmax(self, x: Operand, axis: int = -1) -> Node:
        return self.apply(LOG_SOFTMAX, x, axis=as_axis("log_softmax", self.node(x), axis))

    def softmax_cross_entropy(self, logits: Operand, labels: Operand) -> Node:
        """The loss of each row of logits, given its class as an integer, or probabilities."""
        loss = self.apply(CROSS_ENTROPY, logits, labels)
        (logits, labels), count = loss.inputs, loss.inputs[0].shape[-1]
        if labels.op is CONSTANT and labels.dtype.kind == "i" and isinstance(count, int):
            check_range("softmax_cross_entropy: labels", labels.attrs["value"], count, wraps=False)
        return loss

    softmax_cross_entropy_with_logits = softmax_cross_entropy
