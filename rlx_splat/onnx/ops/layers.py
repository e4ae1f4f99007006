"""Products, convolution, pooling and normalisation."""

from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

from rlx_splat.errors import RlxError
from rlx_splat.ir import Graph, Node
from rlx_splat.ir.ops.windows import spans
from rlx_splat.ir.shapes import as_axis
from rlx_splat.onnx.importer import Importer
from rlx_splat.onnx.ops import converts
from rlx_splat.symbolic import ceil_div

AutoPad: TypeAlias = Literal["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]


@converts("Gemm")
def _gemm(
    c: Importer,
    a: Node,
    b: Node,
    bias: Node | None = None,
    *,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Node:
    def scaled(x: Node, factor: float) -> Node:
        return x if factor == 1 else c.g.cast(c.g.cast(x, "float32") * factor, x.dtype)

    a = c.g.einsum("...ij->...ji", a) if transA and a.ndim > 1 else a
    y = scaled(a @ (c.g.transpose(b) if transB else b), alpha)
    return y if bias is None or beta == 0 else y + scaled(c.g.broadcast_to(bias, y.shape), beta)


@converts("Einsum")
def _einsum(c: Importer, *operands: Node, equation: str) -> Node:
    return c.g.einsum(equation, *operands)


def _halves(total: int, auto_pad: str) -> list[int]:
    """Padding before and after. An odd one goes after, for SAME_UPPER."""
    before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
    return [before, total - before]


class _Windows:
    """A window op's attributes, with their defaults filled in and the padding worked out."""

    def __init__(self, x: Node, kernel: Any, strides: Any, dilations: Any, pads: Any) -> None:
        count = x.ndim - 2
        self.stride, self.dilation = strides or [1] * count, dilations or [1] * count
        pads = pads or [0] * 2 * count
        if {len(kernel), len(self.stride), len(self.dilation), len(pads) / 2} != {count}:
            raise RlxError(f"the kernel, strides, dilations or pads do not suit {x.type}")
        self.padding = [list(ends) for ends in zip(pads, pads[count:], strict=False)]
        self.axes: list[Any] = list(
            zip(x.shape[2:], spans(kernel, self.dilation), self.stride, strict=True)
        )

    def pad_automatically(self, c: Importer, auto_pad: str) -> "_Windows":
        if auto_pad.startswith("SAME"):
            totals = [(ceil_div(n, step) - 1) * step + span - n for n, span, step in self.axes]
            self.padding = [_halves(max(total, 0), auto_pad) for total in c.numbers(totals)]
        return self

    def rounded_up(self, c: Importer) -> list[list[int]]:
        """The padding that `ceil_mode` needs. A window may not start in the padding."""
        padding = []
        for (size, span, step), (before, after) in zip(self.axes, self.padding, strict=True):
            last = ceil_div(c.numbers([size])[0] + before + after - span, step) * step
            last -= step * (last >= size + before)
            padding.append([before, max(last + span - size - before, 0)])
        return padding


@converts("Conv")
def _conv(
    c: Importer,
    x: Node,
    w: Node,
    bias: Node | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Any = None,
    group: int = 1,
    kernel_shape: Any = None,
    pads: Any = None,
    strides: Any = None,
) -> Node:
    where = _Windows(x, w.shape[2:], strides, dilations, pads).pad_automatically(c, auto_pad)
    return c.g.conv(x, w, bias, where.stride, where.padding, where.dilation, group)


@converts("ConvTranspose")
def _conv_transpose(
    c: Importer,
    x: Node,
    w: Node,
    bias: Node | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Any = None,
    group: int = 1,
    kernel_shape: Any = None,
    output_padding: Any = None,
    output_shape: Any = None,
    pads: Any = None,
    strides: Any = None,
) -> Node:
    """The whole result is cut or padded to size, as ONNX allows any size."""
    g, where = c.g, _Windows(x, w.shape[2:], strides, dilations, pads)
    y = g.conv_transpose(x, w, None, where.stride, 0, where.dilation, group)
    if output_shape is None and auto_pad.startswith("SAME"):
        output_shape = [size * step for size, _, step in where.axes]
    for n, (before, after) in enumerate(where.padding):
        whole = y.shape[2 + n] + (output_padding[n] if output_padding else 0)
        size = whole - before - after if output_shape is None else output_shape[n - x.ndim + 2]
        if output_shape is not None:
            before = _halves(max(c.numbers([whole - size])[0], 0), auto_pad)[0]
        (missing,) = c.numbers([before + size - y.shape[2 + n]])
        y = g.pad(y, [(0, max(missing, 0) * (axis == 2 + n)) for axis in range(y.ndim)])
        y = g.narrow(y, 2 + n, before, size)
    return y if bias is None else y + _by_channel(g, bias, y)


@converts("MaxPool")
def _max_pool(
    c: Importer,
    x: Node,
    *,
    kernel_shape: Any,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    dilations: Any = None,
    pads: Any = None,
    storage_order: int = 0,
    strides: Any = None,
) -> Node:
    where = _Windows(x, kernel_shape, strides, dilations, pads).pad_automatically(c, auto_pad)
    padding = where.rounded_up(c) if ceil_mode else where.padding
    return c.g.max_pool(x, kernel_shape, where.stride, padding, where.dilation)


@converts("AveragePool")
def _average_pool(
    c: Importer,
    x: Node,
    *,
    kernel_shape: Any,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Any = None,
    pads: Any = None,
    strides: Any = None,
) -> Node:
    where = _Windows(x, kernel_shape, strides, dilations, pads).pad_automatically(c, auto_pad)
    padding = where.rounded_up(c) if ceil_mode else where.padding
    if count_include_pad:
        # Stated pads count, and what `ceil_mode` adds to them does not, as in PyTorch's exports.
        # With no pads stated, there is only that to count, and ONNX's own tests count it.
        stated = padding if pads is None else where.padding
        counted: Any = [list(map(min, *ends)) for ends in zip(padding, stated, strict=True)]
        x = c.g.pad(x, [(0, 0), (0, 0), *counted])
        padding = [[0, needed[1] - done[1]] for needed, done in zip(padding, counted, strict=True)]
    return c.g.avg_pool(x, kernel_shape, where.stride, padding, where.dilation, count_padding=False)


@converts("GlobalAveragePool")
def _global_average_pool(c: Importer, x: Node) -> Node:
    return c.g.mean(x, range(2, x.ndim), keepdims=True)


@converts("GlobalMaxPool")
def _global_max_pool(c: Importer, x: Node) -> Node:
    return c.g.max(x, range(2, x.ndim), keepdims=True)


def _by_channel(g: Graph, values: Node, x: Node) -> Node:
    return g.reshape(values, (values.size, *(1,) * (x.ndim - 2)))


def _standardised(g: Graph, x: Node, first_axis: int, epsilon: float) -> list[Node]:
    """`x` with zero mean and unit variance over its last axes, then the mean and 1 / deviation."""
    axes = range(as_axis("normalisation", x, first_axis), x.ndim)
    mean = g.mean(x, axes, keepdims=True)
    scale = 1 / g.sqrt(g.mean((x - mean) ** 2, axes, keepdims=True) + epsilon)
    return [(x - mean) * scale, mean, scale]


@converts("BatchNormalization")
def _batch_normalization(
    c: Importer,
    x: Node,
    *statistics: Node,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: Literal[1] = 1,
    training_mode: Literal[0] = 0,
) -> Node:
    scale, bias, mean, variance = (_by_channel(c.g, values, x) for values in statistics)
    return (x - mean) * (scale / c.g.sqrt(variance + epsilon)) + bias


@converts("InstanceNormalization")
def _instance_normalization(
    c: Importer, x: Node, scale: Node, bias: Node, *, epsilon: float = 1e-5
) -> Node:
    y = _standardised(c.g, x, 2, epsilon)[0]
    return y * _by_channel(c.g, scale, x) + _by_channel(c.g, bias, x)


@converts("GroupNormalization")
def _group_normalization(
    c: Importer,
    x: Node,
    scale: Node,
    bias: Node,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: Literal[1] = 1,
) -> Node:
    """Before opset 21, the scale and the bias are by group."""
    g = c.g
    y = _standardised(g, g.reshape(x, (x.shape[0], num_groups, -1)), 2, epsilon)[0]
    y = y if c.opset < 21 else g.reshape(y, x.shape)
    return g.reshape(y * _by_channel(g, scale, y) + _by_channel(g, bias, y), x.shape)


@converts("LayerNormalization", outputs=3)
def _layer_normalization(
    c: Importer,
    x: Node,
    scale: Node,
    bias: Node | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: Literal[1] = 1,
) -> list[Node]:
    y, *statistics = _standardised(c.g, x, axis, epsilon)
    return [y * scale if bias is None else y * scale + bias, *statistics]


@converts("RMSNormalization")
def _rms_normalization(
    c: Importer,
    x: Node,
    scale: Node,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: Literal[1] = 1,
) -> Node:
    axes = range(as_axis("RMSNormalization", x, axis), x.ndim)
    return x / c.g.sqrt(c.g.mean(x * x, axes, keepdims=True) + epsilon) * scale


@converts("MeanVarianceNormalization")
def _mean_variance_normalization(c: Importer, x: Node, *, axes: Sequence[int] = (0, 2, 3)) -> Node:
    """ONNX's own definition would do, but its inliner drops the default axes before 1.24."""
    centred = x - c.g.mean(x, axes, keepdims=True)
    return centred / (c.g.sqrt(c.g.mean(centred**2, axes, keepdims=True)) + 1e-9)


@converts("LpNormalization")
def _lp_normalization(c: Importer, x: Node, *, axis: int = -1, p: Literal[1, 2] = 2) -> Node:
    total = c.g.sum(c.g.abs(x) if p == 1 else x * x, axis, keepdims=True)
    total = c.g.select(c.g.equal(total, 0), 1, total)
    return x / (total if p == 1 else c.g.sqrt(total))


@converts("LRN")
def _local_response_normalization(
    c: Importer, x: Node, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1
) -> Node:
    rows = c.g.reshape(x * x, (x.shape[0], 1, x.shape[1], -1))
    near = c.g.avg_pool(rows, (size, 1), 1, [_halves(size - 1, "SAME_UPPER"), 0])
    return x / (bias + alpha * c.g.reshape(near, x.shape)) ** beta
