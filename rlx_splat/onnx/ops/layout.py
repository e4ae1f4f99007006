"""Ops that make, move and pick elements."""

import math
from itertools import accumulate
from typing import Any, Literal

import numpy as np
from onnx import numpy_helper

from rlx_splat.errors import RlxError
from rlx_splat.ir import Graph, Node
from rlx_splat.ir.node import FLOAT32, INT64
from rlx_splat.ir.shapes import as_axes, as_axis, broadcast, with_axis
from rlx_splat.onnx.importer import Importer
from rlx_splat.onnx.ops import converts
from rlx_splat.onnx.ops.arithmetic import places
from rlx_splat.symbolic import Dim, ceil_div, never_negative, product

_ENDLESS = 2**31 - 1  # exporters write this, or more, for "to the end"


@converts("Constant")
def _constant(
    c: Importer,
    *,
    value: Any = None,
    value_float: Any = None,
    value_floats: Any = None,
    value_int: Any = None,
    value_ints: Any = None,
) -> Node:
    if value is not None:
        return c.g.constant(numpy_helper.to_array(value))
    if value_float is not None or value_floats is not None:
        return c.g.constant(value_floats if value_float is None else value_float, FLOAT32)
    return c.g.constant(value_ints if value_int is None else value_int, INT64)


@converts("ConstantOfShape")
def _constant_of_shape(c: Importer, shape: Node, *, value: Any = None) -> Node:
    fill = np.float32(0) if value is None else numpy_helper.to_array(value).reshape(())
    return c.g.full(c.dims(shape), fill, fill.dtype)


@converts("Range")
def _range(
    c: Importer, start: Node, limit: Node, delta: Node, *, stash_type: Literal[1] = 1
) -> Node:
    (first,), (end,), step = c.dims(start), c.dims(limit), c.number(delta)
    if step == 0:
        raise RlxError("delta is 0")
    span = end - first if step > 0 else first - end
    count = math.ceil(span / abs(step)) if isinstance(span, float) else ceil_div(span, abs(step))
    counted = c.g.arange(max(count, 0) if isinstance(count, int) else count)
    return start + c.g.cast(counted, start.dtype) * delta


@converts("Shape")
def _shape(c: Importer, x: Node, *, start: int = 0, end: int | None = None) -> Node:
    dims = x.shape[start:end]
    if all(isinstance(dim, int) for dim in dims):
        return c.g.constant(np.array(dims, INT64))
    return c.g.concat([c.g.reshape(c.g.node(dim, INT64), 1) for dim in dims])


@converts("Size")
def _size(c: Importer, x: Node) -> Node:
    return c.g.node(x.size, INT64)


@converts("Reshape")
def _reshape(c: Importer, x: Node, shape: Node, *, allowzero: int = 0) -> Node:
    copied = {} if allowzero else dict(enumerate(x.shape))
    return c.g.reshape(
        x, [copied.get(n, 0) if dim == 0 else dim for n, dim in enumerate(c.dims(shape))]
    )


@converts("Flatten")
def _flatten(c: Importer, x: Node, *, axis: int = 1) -> Node:
    return c.g.reshape(x, (product(x.shape[:axis]), product(x.shape[axis:])))


@converts("Squeeze")
def _squeeze(c: Importer, x: Node, which: Node | None = None, *, axes: Any = None) -> Node:
    if which is None and axes is None:
        axes = [axis for axis, size in enumerate(c.numbers(x.shape)) if size == 1]
    gone = as_axes("Squeeze", x, c.numbers(axes if which is None else which))
    return c.g.reshape(x, [size for axis, size in enumerate(x.shape) if axis not in gone])


@converts("Unsqueeze")
def _unsqueeze(c: Importer, x: Node, which: Node | None = None, *, axes: Any = None) -> Node:
    given, sizes = c.numbers(axes if which is None else which), iter(x.shape)
    new = as_axes("Unsqueeze", x, given, x.ndim + len(given))
    return c.g.reshape(x, [1 if axis in new else next(sizes) for axis in range(x.ndim + len(new))])


@converts("Transpose")
def _transpose(c: Importer, x: Node, *, perm: Any = None) -> Node:
    return c.g.transpose(x, perm)


@converts("Concat")
def _concat(c: Importer, *parts: Node, axis: int) -> Node:
    return c.g.concat(parts, axis)


@converts("Split", outputs=None)
def _split(
    c: Importer,
    x: Node,
    given: Node | None = None,
    *,
    axis: int = 0,
    split: Any = None,
    num_outputs: int = 0,
) -> list[Node]:
    size = x.shape[as_axis("Split", x, axis)]
    if given is None and split is None:
        others = [ceil_div(size, c.output_count)] * (c.output_count - 1)
        split = [*others, size - sum(others)]
    lengths = c.dims(split if given is None else given)
    if len(lengths) != c.output_count or sum(lengths) != size:
        raise RlxError(f"{size} elements do not make {c.output_count} parts of {lengths}")
    return [
        c.g.narrow(x, axis, *span) for span in zip(accumulate([0, *lengths]), lengths, strict=False)
    ]


def _slice_axis(c: Importer, x: Node, axis: int, start: Dim, end: Dim, step: int) -> Node:
    size = x.shape[axis]
    if step == 1 and not all(isinstance(dim, int) for dim in (size, start, end)):
        # Taken to be in range. If it is not, the run refuses, and is repeated with fixed sizes.
        start, end = (
            size
            if never_negative(dim - _ENDLESS)
            else size + dim
            if dim != 0 and never_negative(-dim)
            else dim
            for dim in (start, end)
        )
        return c.g.narrow(x, axis, start, end - start)
    if step == 0:
        raise RlxError("a step is 0")
    count, first, last = c.numbers([size, start, end])
    picked = range(count)[max(first, -count) : last : step]
    if step == 1:
        return c.g.narrow(x, axis, picked.start, len(picked))
    return c.g.gather(
        x, c.g.arange(len(picked)) * (step if len(picked) > 1 else 0) + picked.start, axis
    )


@converts("Slice")
def _slice(
    c: Importer, x: Node, *given: Any, starts: Any = None, ends: Any = None, axes: Any = None
) -> Node:
    starts, ends, axes, steps = (*given, None, None)[:4] if given else (starts, ends, axes, None)
    starts, ends = c.dims(starts), c.dims(ends)
    axes = as_axes("Slice", x, range(len(starts)) if axes is None else c.numbers(axes))
    steps = [1] * len(starts) if steps is None else c.numbers(steps)
    if not len(starts) == len(ends) == len(axes) == len(steps):
        raise RlxError("starts, ends, axes and steps differ in length")
    for bounds in zip(axes, starts, ends, steps, strict=True):
        x = _slice_axis(c, x, *bounds)
    return x


@converts("Expand")
def _expand(c: Importer, x: Node, shape: Node) -> Node:
    with c.g.checking("Expand", x, shape):
        return c.g.broadcast_to(x, broadcast(x.shape, tuple(c.dims(shape))))


@converts("Tile")
def _tile(c: Importer, x: Node, repeats: Node) -> Node:
    if repeats.shape != (x.ndim,):
        raise RlxError(f"repeats must have one entry for each axis of {x.type}")
    pairs = list(zip(c.dims(repeats), x.shape, strict=True))
    spaced = c.g.reshape(x, [dim for size in x.shape for dim in (1, size)])
    copies = c.g.broadcast_to(spaced, [dim for pair in pairs for dim in pair])
    return c.g.reshape(copies, list(map(product, pairs)))


@converts("Pad")
def _pad(
    c: Importer,
    x: Node,
    *given: Any,
    mode: Literal["constant", "edge", "reflect", "wrap"] = "constant",
    pads: Any = None,
    value: Any = 0,
) -> Node:
    pads, value, axes = (*given, None, None)[:3] if given else (pads, value, None)
    pads, axes = c.dims(pads), as_axes("Pad", x, None if axes is None else c.numbers(axes))
    if len(pads) != 2 * len(axes):
        raise RlxError(f"{len(pads)} pads are given for {len(axes)} axes")
    widths: list[Any] = [(0, 0)] * x.ndim
    for axis, *ends in zip(axes, pads, pads[len(axes) :], strict=False):
        cuts = [-end if never_negative(-end) else 0 for end in ends]
        widths[axis] = ends[0] + cuts[0], ends[1] + cuts[1]
        if mode == "constant":  # a cut may reach into the other side's padding
            fill = 0 if value is None or getattr(value, "size", 1) == 0 else c.number(value)
            x, widths[axis] = c.g.pad(x, widths, fill), (0, 0)
        x = c.g.narrow(x, axis, cuts[0], x.shape[axis] - sum(cuts))
    for axis, ends in enumerate(widths):
        if ends != (0, 0):
            size, before, after = c.numbers([x.shape[axis], *ends])
            x = c.g.gather(x, np.pad(np.arange(size, dtype=np.int32), (before, after), mode), axis)
    return x


@converts("Gather")
def _gather(c: Importer, x: Node, indices: Node, *, axis: int = 0) -> Node:
    return c.g.gather(x, indices, axis)


@converts("GatherElements")
def _gather_elements(c: Importer, x: Node, indices: Node, *, axis: int = 0) -> Node:
    for other, size in enumerate(indices.shape):
        if other != as_axis("GatherElements", x, axis):
            x = c.g.narrow(x, other, 0, size)
    return c.g.take_along_axis(x, indices, axis)


@converts("GatherND")
def _gather_nd(c: Importer, x: Node, indices: Node, *, batch_dims: int = 0) -> Node:
    g, (depth,) = c.g, c.numbers(indices.shape[-1:])
    batch, sizes = product(x.shape[:batch_dims]), x.shape[batch_dims : batch_dims + depth]
    rest, total = x.shape[batch_dims + depth :], product(sizes)
    flat, inside = g.constant(0, INT64), g.constant(True)
    for axis, size in enumerate(sizes):
        index = g.cast(g.narrow(indices, -1, axis, 1), INT64)
        index = g.select(index < 0, index + size, index)
        flat, inside = (
            flat * size + index,
            g.logical_and(inside, g.logical_and(index >= 0, index < size)),
        )
    picks = g.reshape(
        g.select(inside, flat, total), (batch, product(indices.shape[batch_dims:-1]), 1)
    )
    taken = g.take_along_axis(g.reshape(x, (batch, total, product(rest))), picks, 1)
    return g.reshape(taken, indices.shape[:-1] + rest)


@converts("Trilu")
def _trilu(c: Importer, x: Node, shift: Node | None = None, *, upper: int = 1) -> Node:
    diagonal = places(c.g, x, -1) - places(c.g, x, -2) - (0 if shift is None else shift)
    return c.g.select(diagonal >= 0 if upper else diagonal <= 0, x, 0)


@converts("OneHot")
def _one_hot(c: Importer, indices: Node, depth: Node, values: Node, *, axis: int = -1) -> Node:
    g, count = c.g, int(c.number(depth))
    axis = as_axis("OneHot", indices, axis, indices.ndim + 1)
    wanted = g.reshape(g.cast(indices, INT64), (*indices.shape[:axis], 1, *indices.shape[axis:]))
    classes = places(g, g.broadcast_to(wanted, with_axis(wanted.shape, axis, count)), axis)
    hit = g.equal(g.select(wanted < 0, wanted + count, wanted), classes)
    return g.select(hit, g.gather(values, 1), g.gather(values, 0))


def _rearranged(
    g: Graph, x: Node, cut: tuple[Dim, ...], order: str, joined: tuple[Dim, ...]
) -> Node:
    return g.reshape(g.einsum(order, g.reshape(x, cut)), joined)


def _image_shape(x: Node) -> tuple[Dim, ...]:
    if x.ndim != 4:
        raise RlxError(f"the input must have four axes, and is {x.type}")
    return x.shape


@converts("DepthToSpace")
def _depth_to_space(
    c: Importer, x: Node, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR"
) -> Node:
    (batch, channels, height, width), side = _image_shape(x), blocksize
    left = channels // side**2
    cut, order = ((side, side, left), "nijchw") if mode == "DCR" else ((left, side, side), "ncijhw")
    joined = batch, left, height * side, width * side
    return _rearranged(c.g, x, (batch, *cut, height, width), f"{order}->nchiwj", joined)


@converts("SpaceToDepth")
def _space_to_depth(
    c: Importer, x: Node, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR"
) -> Node:
    (batch, channels, height, width), side = _image_shape(x), blocksize
    cut = batch, channels, height // side, side, width // side, side
    joined = batch, channels * side**2, height // side, width // side
    return _rearranged(c.g, x, cut, "nchiwj->" + ("nijchw" if mode == "DCR" else "ncijhw"), joined)
