"""The lowering of each tensor op: a formula for the element of its result at any index."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from rlx_splat.ir.builder import ARANGE, SIZE
from rlx_splat.ir.node import Node, Op
from rlx_splat.ir.ops import elementwise, layout, reduce
from rlx_splat.kernels.tensor import terms
from rlx_splat.kernels.tensor.terms import Buffer, Term
from rlx_splat.symbolic import Shape, ravel, unravel

if TYPE_CHECKING:
    from rlx_splat.runtime.lowering import Lowering

Formula: TypeAlias = Callable[[Shape], Term]


class Reduction(NamedTuple):
    """The element at `index` combines `body(index, step)` over every step in the shape `over`."""

    op: str
    over: Shape
    body: Callable[[Shape, Shape], Term]


Rule: TypeAlias = Callable[["Lowering", Node], Formula | Reduction | Buffer]
RULES: dict[Op, Rule] = {}


def lowers(*ops: Op) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(ops, rule))
        return rule

    return register


def broadcast_index(index: Shape, shape: Shape) -> Shape:
    """Where an operand of this shape is read, for an index into the broadcast result."""
    tail = index[len(index) - len(shape) :]
    return tuple(0 if extent == 1 else i for i, extent in zip(tail, shape, strict=True))


def _broadcasting(lowering: Lowering, source: Node, node: Node) -> Formula:
    read = lowering.read(source, repeatedly=source.size != node.size)
    return lambda index: read(broadcast_index(index, source.shape))


@lowers(*elementwise.ELEMENTWISE)
def _elementwise(lowering: Lowering, node: Node) -> Formula:
    operands = [_broadcasting(lowering, source, node) for source in node.inputs]
    return lambda index: terms.term(node.op.name, node.dtype, *(read(index) for read in operands))


@lowers(SIZE)
def _size(lowering: Lowering, node: Node) -> Formula:
    return lambda index: terms.integer(node.attrs["dim"])


@lowers(ARANGE)
def _arange(lowering: Lowering, node: Node) -> Formula:
    return lambda index: terms.integer(index[0])


@lowers(layout.BROADCAST_TO)
def _broadcast_to(lowering: Lowering, node: Node) -> Formula:
    return _broadcasting(lowering, node.inputs[0], node)


@lowers(layout.RESHAPE)
def _reshape(lowering: Lowering, node: Node) -> Formula:
    read, shape = lowering.read(node.inputs[0]), node.inputs[0].shape
    return lambda index: read(unravel(ravel(index, node.shape), shape))


@lowers(layout.TRANSPOSE)
def _transpose(lowering: Lowering, node: Node) -> Formula:
    read, axes = lowering.read(node.inputs[0]), node.attrs["axes"]
    return lambda index: read(tuple(index[axes.index(axis)] for axis in range(len(axes))))


@lowers(layout.NARROW)
def _narrow(lowering: Lowering, node: Node) -> Formula:
    read, axis, start = lowering.read(node.inputs[0]), node.attrs["axis"], node.attrs["start"]
    return lambda index: read((*index[:axis], index[axis] + start, *index[axis + 1 :]))


@lowers(layout.CONCAT)
def _concat(lowering: Lowering, node: Node) -> Formula:
    axis = node.attrs["axis"]
    # With many parts, each is kept to one buffer, as a kernel can take only so many.
    parts = [
        (lowering.read(source, repeatedly=len(node.inputs) > 3), start)
        for source, (start, length) in zip(node.inputs, layout.concat_spans(node), strict=True)
        if length != 0
    ]

    def search(index: Shape, first: int, end: int) -> Term:
        middle = (first + end) // 2
        read, start = parts[middle]
        if middle == first:
            return read((*index[:axis], index[axis] - start, *index[axis + 1 :]))
        later = terms.at_least(index[axis], start)
        return terms.guard(later, search(index, middle, end), search(index, first, middle))

    return lambda index: search(index, 0, len(parts))


@lowers(reduce.SUM, reduce.PROD, reduce.MAX, reduce.MIN)
def _reduction(lowering: Lowering, node: Node) -> Reduction:
    (source,), axes = node.inputs, node.attrs["axes"]
    read = lowering.read(source)

    def body(index: Shape, step: Shape) -> Term:
        kept, reduced = iter(index), iter(step)
        return read(tuple(next(reduced if axis in axes else kept) for axis in range(source.ndim)))

    return Reduction(node.op.name, tuple(source.shape[axis] for axis in axes), body)
