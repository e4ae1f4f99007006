"""The lowering of each tensor op: a formula for the element of its result at any index."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from rlx_splat.ir.builder import ARANGE, SIZE
from rlx_splat.ir.node import Node, Op
from rlx_splat.ir.ops import elementwise, indexing, layout, products, reduce, windows
from rlx_splat.ir.shapes import with_axis
from rlx_splat.kernels.tensor import terms
from rlx_splat.kernels.tensor.stage import Stage, Store, make_axes, positions
from rlx_splat.kernels.tensor.terms import BOOL, INT, Buffer, Term
from rlx_splat.symbolic import Dim, Shape, ceil_div, product, ravel, unravel

if TYPE_CHECKING:
    from rlx_splat.runtime.lowering import Lowering

Formula: TypeAlias = Callable[[Shape], Term]


class Reduction(NamedTuple):
    """The element at `index` combines `body(index, step)` over every step in the shape `over`."""

    op: str
    over: Shape
    body: Callable[[Shape, Shape], Term]
    longest_unrolled: int = (
        16  # up to this many steps are written out, and fuse like elementwise ops
    )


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


@lowers(layout.FLIP)
def _flip(lowering: Lowering, node: Node) -> Formula:
    read, axes = lowering.read(node.inputs[0]), node.attrs["axes"]
    return lambda index: read(
        tuple(node.shape[axis] - 1 - i if axis in axes else i for axis, i in enumerate(index))
    )


def _or_fill(read: Formula, source: Node, index: Sequence[Dim], fill: float) -> Term:
    """An element of `source`, or `fill` at an index outside it."""
    inside = terms.both(*map(terms.inside, index, source.shape))
    otherwise = terms.literal(fill, source.dtype)
    if inside is terms.FALSE or source.size == 0:
        return otherwise
    return terms.guard(inside, read(tuple(index)), otherwise)


@lowers(layout.PAD)
def _pad(lowering: Lowering, node: Node) -> Formula:
    (source,), read = node.inputs, lowering.read(node.inputs[0])

    def formula(index: Shape) -> Term:
        moved = [i - before for i, (before, _) in zip(index, node.attrs["widths"], strict=True)]
        return _or_fill(read, source, moved, node.attrs["fill"])

    return formula


@lowers(windows.WINDOWS)
def _windows(lowering: Lowering, node: Node) -> Formula:
    (source,), count = node.inputs, len(node.attrs["kernel"])
    read, where = lowering.read(source, repeatedly=True), windows.placement(node).values()

    def formula(index: Shape) -> Term:
        axes = zip(index[-2 * count : -count], index[-count:], *where, strict=True)
        seen = [place * step + tap * gap - ends[0] for place, tap, step, ends, gap in axes]
        return _or_fill(read, source, (*index[: -2 * count], *seen), node.attrs["fill"])

    return formula


@lowers(windows.FOLD)
def _fold(lowering: Lowering, node: Node) -> Reduction:
    """Each element visits the windows that cover it, so no two threads add to one place."""
    (source,), count = node.inputs, len(node.attrs["size"])
    read, where = lowering.read(source), windows.placement(node).values()
    over = tuple(
        ceil_div(size, step) if gap == 1 else size
        for size, step, _, gap in zip(source.shape[-count:], *where, strict=True)
    )

    def body(index: Shape, visits: Shape) -> Term:
        places, taps, hit = [], [], terms.TRUE
        for i, visit, step, ends, gap in zip(index[-count:], visits, *where, strict=True):
            tap = (i + ends[0]) % step + visit * step if gap == 1 else visit
            start = (
                (i + ends[0]) // step * step - visit * step if gap == 1 else i + ends[0] - tap * gap
            )
            places.append(start // step)
            taps.append(tap)
            hit = terms.both(hit, terms.at_least(0, start % step))
        value = _or_fill(read, source, (*index[:-count], *places, *taps), 0)
        return terms.guard(hit, value, terms.literal(0, node.dtype))

    return Reduction("sum", over, body)


@lowers(products.EINSUM)
def _einsum(lowering: Lowering, node: Node) -> Reduction:
    *sides, result = products.labels_of(node.attrs["equation"])
    sizes = dict(zip("".join(sides), (*node.inputs[0].shape, *node.inputs[1].shape), strict=True))
    summed = [label for label in sizes if label not in result]
    over = tuple(sizes[label] for label in summed)
    reused = [x.size != node.size * product(over) for x in node.inputs]
    reads = [lowering.read(x, repeatedly=r) for x, r in zip(node.inputs, reused, strict=True)]

    def body(index: Shape, step: Shape) -> Term:
        at = dict(zip([*result, *summed], index + step, strict=True))
        factors = (
            read(tuple(at[x] for x in side)) for read, side in zip(reads, sides, strict=True)
        )
        return terms.term("mul", node.dtype, *factors)

    return Reduction("sum", over, body, 4) if all(reused) else Reduction("sum", over, body)


def _position(index: Term, count: Dim) -> tuple[Term, Term]:
    """An index counted from the start, and whether it is in range."""
    dtype = index.dtype
    size, zero = terms.term("cast", dtype, terms.integer(count)), terms.literal(0, dtype)
    wrapped = terms.term("add", dtype, index, size)
    index = terms.term("select", dtype, terms.term("less", BOOL, index, zero), wrapped, index)
    low, high = (
        terms.term("greater_equal", BOOL, index, zero),
        terms.term("less", BOOL, index, size),
    )
    return terms.term("cast", INT, index), terms.both(low, high)


@lowers(indexing.TAKE)
def _take(lowering: Lowering, node: Node) -> Formula:
    (source, indices), axis, name = node.inputs, node.attrs["axis"], lowering.new_index()
    read, pick = lowering.read(source, repeatedly=True), _broadcasting(lowering, indices, node)

    def formula(index: Shape) -> Term:
        position, inside = _position(pick(index), source.shape[axis])
        others = broadcast_index(index, source.shape)
        value = terms.indexed(name, position, lambda i: read(with_axis(others, axis, i)))
        return terms.guard(inside, value, terms.literal(node.attrs["fill"], node.dtype))

    return formula


@lowers(indexing.SCATTER_ADD)
def _scatter_add(lowering: Lowering, node: Node) -> Buffer:
    (values, indices), axis = node.inputs, node.attrs["axis"]
    axes = make_axes("i", values.shape)
    index = positions(axes)
    value = lowering.read(values)(index)
    position, inside = _position(_broadcasting(lowering, indices, values)(index), node.shape[axis])
    total = lowering.compute(node, lambda index: terms.literal(0, node.dtype))
    place = terms.indexed(
        lowering.new_index(),
        position,
        lambda i: terms.load(total, ravel(with_axis(index, axis, i), node.shape)),
    )
    lowering.work.append(Stage(axes, (), (Store(place, value, inside, adds=True),)))
    return total
