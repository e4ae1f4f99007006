"""Ops that work element by element, with NumPy's broadcasting."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from rlx_splat.ir.builder import Builder
from rlx_splat.ir.node import BOOL, Node, Op, Operand, Type
from rlx_splat.ir.shapes import as_dtype, broadcast, common_dtype, require

ELEMENTWISE: set[Op] = set()

_GELU_SCALE, _GELU_CUBIC = math.sqrt(8 / math.pi), 0.044715


def _op(name: str, kinds: str, reference: Callable, gradient: Any, result: Any = None) -> Op:
    """`gradient(g, *inputs, y, d)` gets the inputs, the result and the result's gradient."""

    def infer(*types: Type) -> Type:
        dtype = common_dtype(types, kinds)
        return Type(broadcast(*(type.shape for type in types)), result or dtype)

    op = Op(name, infer, reference, lambda g, node, d: gradient(g, *node.inputs, node, d))
    ELEMENTWISE.add(op)
    return op


def _unary(
    name: str, kinds: str, reference: Callable, gradient: Any = None, result: Any = None
) -> Callable[[Builder, Operand], Node]:
    op = _op(name, kinds, reference, lambda *args: [gradient and gradient(*args)], result)
    return lambda g, x: g.apply(op, x)


def _binary(
    name: str, kinds: str, reference: Callable, gradient: Any = None, result: Any = None
) -> Callable[[Builder, Operand, Operand], Node]:
    op = _op(name, kinds, reference, gradient, result)
    return lambda g, a, b: g.apply(op, *g.nodes(a, b))


def _erf(x: np.ndarray) -> np.ndarray:
    return np.vectorize(math.erf, otypes=[np.float64])(x)


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -x))


def _divide(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def _power(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    if a.dtype.kind == "f":
        return a**b
    return np.where((b >= 0) | (np.abs(a) == 1), a ** np.abs(b), 0)


def _pow_gradient(g: Any, a: Node, b: Node, y: Node, d: Node) -> list[Node]:
    by_base = b * a ** g.select(g.equal(b, 0), 1, b - 1)
    return [d * by_base, d * y * g.log(g.select(g.equal(a, 0), 1, a))]


def _winner_gradient(g: Any, a: Node, b: Node, y: Node, d: Node) -> list[Node]:
    """The gradient goes to the operand that was picked; a tie shares it."""
    share = g.select(g.equal(a, b), 0.5 * d, d)
    return [g.select(g.equal(side, y), share, 0) for side in (a, b)]


def _gelu_gradient(g: Any, x: Node, y: Node, d: Node) -> Node:
    density = g.exp(-0.5 * x * x) / math.sqrt(2 * math.pi)
    return d * (0.5 + 0.5 * g.erf(x / math.sqrt(2)) + x * density)


def _gelu_tanh_gradient(g: Any, x: Node, y: Node, d: Node) -> Node:
    x = g.clip(x, -20, 20)  # flat beyond, where the cube would overflow in the end
    gate = g.sigmoid(_GELU_SCALE * (x + _GELU_CUBIC * x * x * x))
    return d * gate * (1 + x * (1 - gate) * _GELU_SCALE * (1 + 3 * _GELU_CUBIC * x * x))


def _select_type(condition: Type, a: Type, b: Type) -> Type:
    require(condition.dtype == BOOL, "the condition must be bool")
    return Type(broadcast(condition.shape, a.shape, b.shape), common_dtype([a, b]))


SELECT = Op(
    "select",
    _select_type,
    np.where,
    lambda g, node, d: [None, g.select(node.inputs[0], d, 0), g.select(node.inputs[0], 0, d)],
)
CAST = Op(
    "cast",
    lambda x, dtype: Type(x.shape, dtype),
    lambda x, dtype: x.astype(np.float64 if dtype.kind == "f" else dtype),
)
STOP_GRADIENT = Op(
    "stop_gradient", lambda x: x, lambda x: x, lambda g, node, d: [None], lambda g, x: x
)
ELEMENTWISE |= {SELECT, CAST}


class ElementwiseOps(Builder):
    neg = _unary("neg", "fi", np.negative, lambda g, x, y, d: -d)
    abs = _unary("abs", "fi", np.abs, lambda g, x, y, d: d * g.sign(x))
    sign = _unary("sign", "fi", np.sign)
    floor = _unary("floor", "f", np.floor)
    ceil = _unary("ceil", "f", np.ceil)
    round = _unary("round", "f", np.rint)
    exp = _unary("exp", "f", np.exp, lambda g, x, y, d: d * y)
    log = _unary("log", "f", np.log, lambda g, x, y, d: d / x)
    expm1 = _unary("expm1", "f", np.expm1, lambda g, x, y, d: d * g.exp(x))
    log1p = _unary("log1p", "f", np.log1p, lambda g, x, y, d: d / (1 + x))
    sqrt = _unary("sqrt", "f", np.sqrt, lambda g, x, y, d: 0.5 * d / y)
    sin = _unary("sin", "f", np.sin, lambda g, x, y, d: d * g.cos(x))
    cos = _unary("cos", "f", np.cos, lambda g, x, y, d: -d * g.sin(x))
    tanh = _unary("tanh", "f", np.tanh, lambda g, x, y, d: d * (1 - y * y))
    erf = _unary("erf", "f", _erf, lambda g, x, y, d: d * g.exp(-x * x) * (2 / math.sqrt(math.pi)))
    sigmoid = _unary("sigmoid", "f", _sigmoid, lambda g, x, y, d: d * y * (1 - y))
    softplus = _unary(
        "softplus", "f", lambda x: np.logaddexp(0, x), lambda g, x, y, d: d * g.sigmoid(x)
    )
    relu = _unary(
        "relu", "fi", lambda x: np.maximum(x, 0), lambda g, x, y, d: g.select(g.greater(y, 0), d, 0)
    )
    silu = _unary(
        "silu", "f", lambda x: x * _sigmoid(x), lambda g, x, y, d: d * (y + g.sigmoid(x) * (1 - y))
    )
    gelu = _unary("gelu", "f", lambda x: 0.5 * x * (1 + _erf(x / math.sqrt(2))), _gelu_gradient)
    gelu_tanh = _unary(
        "gelu_tanh",
        "f",
        lambda x: x * _sigmoid(_GELU_SCALE * (x + _GELU_CUBIC * x**3)),
        _gelu_tanh_gradient,
    )
    isnan = _unary("isnan", "f", np.isnan, result=BOOL)
    isinf = _unary("isinf", "f", np.isinf, result=BOOL)
    logical_not = _unary("logical_not", "b", np.logical_not)

    add = _binary("add", "fi", np.add, lambda g, a, b, y, d: [d, d])
    sub = _binary("sub", "fi", np.subtract, lambda g, a, b, y, d: [d, -d])
    mul = _binary("mul", "fi", np.multiply, lambda g, a, b, y, d: [d * b, d * a])
    div = _binary("div", "fi", _divide, lambda g, a, b, y, d: [d / b, -d * y / b])
    mod = _binary("mod", "fi", np.mod, lambda g, a, b, y, d: [d, -d * g.floor(a / b)])
    pow = _binary("pow", "fi", _power, _pow_gradient)
    minimum = _binary("minimum", "fi", np.minimum, _winner_gradient)
    maximum = _binary("maximum", "fi", np.maximum, _winner_gradient)

    equal = _binary("equal", "fib", np.equal, result=BOOL)
    not_equal = _binary("not_equal", "fib", np.not_equal, result=BOOL)
    less = _binary("less", "fi", np.less, result=BOOL)
    less_equal = _binary("less_equal", "fi", np.less_equal, result=BOOL)
    greater = _binary("greater", "fi", np.greater, result=BOOL)
    greater_equal = _binary("greater_equal", "fi", np.greater_equal, result=BOOL)
    logical_and = _binary("logical_and", "b", np.logical_and)
    logical_or = _binary("logical_or", "b", np.logical_or)

    def select(self, condition: Operand, a: Operand, b: Operand) -> Node:
        """`a` where the condition holds, and `b` elsewhere."""
        return self.apply(SELECT, self.condition(condition), *self.nodes(a, b))

    def clip(self, x: Operand, low: Operand, high: Operand) -> Node:
        """`x` held within [low, high]. Its gradient passes where `x` lies there, ends included."""
        x = self.select(self.less(x, low), low, x)
        return self.select(self.greater(x, high), high, x)

    def cast(self, x: Operand, dtype: DTypeLike) -> Node:
        """Floats are truncated towards zero, and anything but zero is true."""
        x, dtype = self.node(x), as_dtype(dtype)
        return x if x.dtype == dtype else self.apply(CAST, x, dtype=dtype)

    def stop_gradient(self, x: Operand) -> Node:
        """`x`, held fixed when differentiating."""
        return self.apply(STOP_GRADIENT, x)
