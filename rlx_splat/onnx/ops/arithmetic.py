"""Elementwise ops, activations and reductions."""

import math
from collections.abc import Callable
from functools import reduce
from typing import Any, Literal

from onnx.helper import tensor_dtype_to_np_dtype

from rlx_splat.ir import Graph, Node
from rlx_splat.ir.node import BOOL, FLOAT32
from rlx_splat.ir.shapes import as_axes, as_axis
from rlx_splat.onnx.importer import Importer
from rlx_splat.onnx.ops import converts
from rlx_splat.symbolic import product

_PLAIN: dict[str, Callable[..., Node]] = {
    "Abs": Graph.abs,
    "Add": Graph.add,
    "And": Graph.logical_and,
    "Ceil": Graph.ceil,
    "Cos": Graph.cos,
    "Cosh": lambda g, x: g.exp(x - math.log(2)) + g.exp(-x - math.log(2)),
    "Div": Graph.div,
    "Equal": Graph.equal,
    "Erf": Graph.erf,
    "Exp": Graph.exp,
    "Expm1": Graph.expm1,
    "Floor": Graph.floor,
    "Greater": Graph.greater,
    "GreaterOrEqual": Graph.greater_equal,
    "HardSwish": lambda g, x: x * g.clip(x / 6 + 0.5, 0, 1),
    "Identity": lambda g, x: x,
    "IsNaN": Graph.isnan,
    "Less": Graph.less,
    "LessOrEqual": Graph.less_equal,
    "Log": Graph.log,
    "Log1p": Graph.log1p,
    "MatMul": Graph.matmul,
    "Max": lambda g, *parts: reduce(g.maximum, parts),
    "Mean": lambda g, *parts: reduce(g.add, parts) / len(parts),
    "Min": lambda g, *parts: reduce(g.minimum, parts),
    "Mish": lambda g, x: x * g.tanh(g.softplus(x)),
    "Mul": Graph.mul,
    "Neg": Graph.neg,
    "Not": Graph.logical_not,
    "Or": Graph.logical_or,
    "PRelu": lambda g, x, slope: g.select(x < 0, x * slope, x),
    "Reciprocal": lambda g, x: 1 / x,
    "Relu": Graph.relu,
    "Round": Graph.round,
    "Sigmoid": Graph.sigmoid,
    "Sign": Graph.sign,
    "Sin": Graph.sin,
    "Sinh": lambda g, x: g.tanh(x) * _PLAIN["Cosh"](g, x),
    "Softplus": Graph.softplus,
    "Softsign": lambda g, x: x / (1 + g.abs(x)),
    "Sqrt": Graph.sqrt,
    "Sub": Graph.sub,
    "Sum": lambda g, *parts: reduce(g.add, parts),
    "Tan": lambda g, x: g.sin(x) / g.cos(x),
    "Tanh": Graph.tanh,
    "Where": Graph.select,
    "Xor": Graph.not_equal,
}


def _plain(op: Callable[..., Node]) -> Callable[..., Node]:
    return lambda c, *operands: op(c.g, *operands)


for _name, _op in _PLAIN.items():
    converts(_name)(_plain(_op))


@converts("Cast")
def _cast(c: Importer, x: Node, *, to: int, saturate: int = 1, round_mode: str = "up") -> Node:
    """The other attributes are for 8-bit floats."""
    return c.g.cast(x, tensor_dtype_to_np_dtype(to))


@converts("CastLike")
def _cast_like(
    c: Importer, x: Node, like: Node, *, saturate: int = 1, round_mode: str = "up"
) -> Node:
    return c.g.cast(x, like.dtype)


@converts("Pow")
def _pow(c: Importer, x: Node, power: Node) -> Node:
    dtype = FLOAT32 if power.dtype == FLOAT32 else x.dtype
    result = c.g.cast(x, dtype) ** c.g.cast(power, dtype)
    # A float power is not exact, and one just below a whole number must not be cut down.
    return result if dtype == x.dtype else c.g.cast(result * (1 + 2**-21), x.dtype)


@converts("Mod")
def _mod(c: Importer, a: Node, b: Node, *, fmod: int = 0) -> Node:
    return c.g.sign(a) * c.g.mod(c.g.abs(a), c.g.abs(b)) if fmod else c.g.mod(a, b)


@converts("IsInf")
def _is_inf(c: Importer, x: Node, *, detect_negative: int = 1, detect_positive: int = 1) -> Node:
    wanted = c.g.select(x < 0, bool(detect_negative), bool(detect_positive))
    return c.g.logical_and(c.g.isinf(x), wanted)


@converts("Clip")
def _clip(
    c: Importer, x: Node, low: Any = None, high: Any = None, *, min: Any = None, max: Any = None
) -> Node:
    low, high = (min, max) if c.opset < 11 else (low, high)
    x = x if low is None else c.g.select(x < low, low, x)
    return x if high is None else c.g.select(x > high, high, x)


def _exponential_below_zero(g: Graph, x: Node, scale: float, width: float = 1) -> Node:
    return g.select(x < 0, scale * g.expm1(g.select(x < 0, x, 0) / width), x)


@converts("Elu")
def _elu(c: Importer, x: Node, *, alpha: float = 1) -> Node:
    return _exponential_below_zero(c.g, x, alpha)


@converts("Celu")
def _celu(c: Importer, x: Node, *, alpha: float = 1) -> Node:
    return _exponential_below_zero(c.g, x, alpha, alpha)


@converts("Selu")
def _selu(c: Importer, x: Node, *, alpha: float = 1.6732632, gamma: float = 1.050701) -> Node:
    return gamma * _exponential_below_zero(c.g, x, alpha)


@converts("LeakyRelu")
def _leaky_relu(c: Importer, x: Node, *, alpha: float = 0.01) -> Node:
    return c.g.select(x < 0, alpha * x, x)


@converts("ThresholdedRelu")
def _thresholded_relu(c: Importer, x: Node, *, alpha: float = 1) -> Node:
    return c.g.select(x > alpha, x, 0)


@converts("HardSigmoid")
def _hard_sigmoid(c: Importer, x: Node, *, alpha: float = 0.2, beta: float = 0.5) -> Node:
    return c.g.clip(alpha * x + beta, 0, 1)


@converts("Gelu")
def _gelu(c: Importer, x: Node, *, approximate: Literal["none", "tanh"] = "none") -> Node:
    return c.g.gelu(x) if approximate == "none" else c.g.gelu_tanh(x)


@converts("Swish")
def _swish(c: Importer, x: Node, *, alpha: float = 1) -> Node:
    return x * c.g.sigmoid(alpha * x)


def _extreme(op: Callable[..., Node], sign: int) -> Callable[..., Node]:
    """Over no elements, ONNX gives the far end of the type's range."""

    def extreme(g: Graph, x: Node, axes: tuple[int, ...]) -> Node:
        if all(x.shape[axis] != 0 for axis in axes):
            return op(g, x, axes, True)
        most = 2 ** (8 * x.dtype.itemsize - 1)
        ends = {"f": (-math.inf, math.inf), "i": (-most, most - 1), "b": (False, True)}
        shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
        return g.full(shape, ends[x.dtype.kind][sign < 0], x.dtype)

    return extreme


def _in_floats(op: Callable[..., Node]) -> Callable[..., Node]:
    return lambda g, x, axes: g.cast(op(g, g.cast(x, FLOAT32), axes), x.dtype)


def _log_sum_exp(g: Graph, x: Node, axes: tuple[int, ...]) -> Node:
    top = g.stop_gradient(_REDUCTIONS["Max"](g, x, axes))
    top = g.select(g.isinf(top), 0, top)
    return top + g.log(g.sum(g.exp(x - top), axes, True))


_REDUCTIONS: dict[str, Callable[..., Node]] = {
    "L1": lambda g, x, axes: g.sum(g.abs(x), axes, True),
    "L2": _in_floats(lambda g, x, axes: g.sqrt(g.sum(x * x, axes, True))),
    "LogSum": _in_floats(lambda g, x, axes: g.log(g.sum(x, axes, True))),
    "LogSumExp": _in_floats(_log_sum_exp),
    "Max": _extreme(Graph.max, 1),
    "Mean": lambda g, x, axes: g.sum(x, axes, True) / product(x.shape[axis] for axis in axes),
    "Min": _extreme(Graph.min, -1),
    "Prod": lambda g, x, axes: g.prod(x, axes, True),
    "Sum": lambda g, x, axes: g.sum(x, axes, True),
    "SumSquare": lambda g, x, axes: g.sum(x * x, axes, True),
}


def _reduction(op: Callable[..., Node]) -> Callable[..., Node]:
    def convert(
        c: Importer,
        x: Node,
        which: Node | None = None,
        *,
        axes: Any = (),
        keepdims: int = 1,
        noop_with_empty_axes: int = 0,
    ) -> Node:
        given = c.numbers(axes if which is None else which)
        chosen = as_axes("reduce", x, given if given or noop_with_empty_axes else None)
        kept = op(c.g, x, chosen)
        others = [size for axis, size in enumerate(x.shape) if axis not in chosen]
        return kept if keepdims else c.g.reshape(kept, others)

    return convert


for _name, _op in _REDUCTIONS.items():
    converts(f"Reduce{_name}")(_reduction(_op))


def _place_of(op: Callable[..., Node]) -> Callable[..., Node]:
    def convert(
        c: Importer, x: Node, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
    ) -> Node:
        if not select_last_index:
            return op(c.g, x, axis, bool(keepdims))
        from_end = op(c.g, c.g.flip(x, axis), axis, bool(keepdims))
        return c.g.sub(x.shape[axis] - 1, from_end)

    return convert


converts("ArgMax")(_place_of(Graph.argmax))
converts("ArgMin")(_place_of(Graph.argmin))


def places(g: Graph, x: Node, axis: int) -> Node:
    """Each element's index along an axis, as int64, ready to broadcast against `x`."""
    axis = as_axis("index", x, axis)
    shape = (x.shape[axis], *(1,) * (x.ndim - 1 - axis))
    return g.cast(g.reshape(g.arange(x.shape[axis]), shape), "int64")


def _hardmax(g: Graph, x: Node, axis: int) -> Node:
    return g.cast(g.equal(g.argmax(x, axis, True), places(g, x, axis)), x.dtype)


def _over_rows(op: Callable[..., Node]) -> Callable[..., Node]:
    def convert(c: Importer, x: Node, *, axis: int | None = None) -> Node:
        """Before opset 13, a row is all the axes from `axis` on."""
        if c.opset >= 13:
            return op(c.g, x, -1 if axis is None else axis)
        axis = as_axis("softmax", x, 1 if axis is None else axis)
        rows = c.g.reshape(x, (*x.shape[:axis], product(x.shape[axis:])))
        return c.g.reshape(op(c.g, rows, -1), x.shape)

    return convert


converts("Softmax")(_over_rows(Graph.softmax))
converts("LogSoftmax")(_over_rows(Graph.log_softmax))
converts("Hardmax")(_over_rows(_hardmax))


@converts("CumSum")
def _cumulative_sum(
    c: Importer, x: Node, along: Node, *, exclusive: int = 0, reverse: int = 0
) -> Node:
    """Every result sums its own terms, so the work grows with the square of the length."""
    g, axis = c.g, as_axis("CumSum", x, c.number(along))
    terms = g.reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))
    term, result = (
        places(g, terms, axis + 1),
        g.reshape(places(g, x, axis), (-1, *(1,) * (x.ndim - axis))),
    )
    counted = (term - result if reverse else result - term) >= exclusive
    return g.sum(g.select(counted, terms, 0), axis + 1)


@converts("Dropout", outputs=2)
def _dropout(
    c: Importer,
    x: Node,
    share: Node | None = None,
    training: Node | None = None,
    *,
    ratio: float = 0.5,
    seed: int = 0,
) -> list[Node]:
    """Training mode is refused at load."""
    return [x, c.g.full(x.shape, True, BOOL if c.opset >= 10 else x.dtype)]
