"""The scalar ops, as functions that Taichi traces. Bools are 32-bit integers, 0 or 1.

Shader compilers may take floats to be finite, so NaN and infinity are recognised by their bits.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from rlx_splat.kernels import lanes
from rlx_splat.kernels.exponential import faint_exp
from rlx_splat.kernels.language import Value, ti
from rlx_splat.kernels.tensor.terms import BOOL, FLOAT, INT, LONG

COMPUTED_AS = {FLOAT: ti.f32, INT: ti.i32, LONG: ti.i64, BOOL: ti.i32}
STORED_AS = {**COMPUTED_AS, BOOL: ti.u8}

Expr = ti.lang.expr.Expr

_INFINITY, _NAN = 0x7F800000, 0x7FC00000
# Abramowitz and Stegun 7.1.26, highest power first; the absolute error is 1.5e-7.
_ERF_TERMS = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)


def hold(value: Value) -> Value:
    """A variable set to `value`. Taichi computes a bare expression anew at every use."""
    return ti.lang.impl.expr_init(value)


def constant(value: Any, dtype: np.dtype) -> Value:
    if dtype == FLOAT and not math.isfinite(value):
        return ti.bit_cast(Expr(np.float32(value).view(np.int32).item()), ti.f32)
    return Expr(value if dtype == FLOAT else int(value), dtype=COMPUTED_AS[dtype])


def hidden(value: Value, zero: Value) -> Value:
    """A float that the compiler can neither see through nor regroup, given a zero it cannot see."""
    return ti.bit_cast(ti.bit_cast(value, ti.i32) ^ zero, ti.f32)


def _truth(condition: Value) -> Value:
    return ti.select(condition, 1, 0)


def _magnitude_bits(x: Value) -> Value:
    return ti.bit_cast(x, ti.i32) & 0x7FFFFFFF


def _isnan(x: Value) -> Value:
    return (x == x) == 0 if lanes.target.name == "cpu" else _magnitude_bits(x) > _INFINITY


def _or_nan(x: Value, spoilt: Value) -> Value:
    return ti.bit_cast(ti.bit_cast(x, ti.i32) | ti.select(spoilt, _NAN, 0), ti.f32)


def _polynomial(x: Value, coefficients: tuple[float, ...]) -> Value:
    total = coefficients[0]
    for coefficient in coefficients[1:]:
        total = total * x + coefficient
    return total


def _exp(x: Value) -> Value:
    """The CPU's vectorised exponential has a short range, which squaring doubles."""
    if lanes.target.name != "cpu":
        return ti.exp(x)
    x = hold(x)
    root = hold(faint_exp(ti.min(0.5 * x, 60.0)))
    return ti.select(_isnan(x), x, ti.select(x == 0, 1.0, root * root))


def _sigmoid(x: Value) -> Value:
    small = hold(_exp(-abs(x)))
    return ti.select(x >= 0, 1.0, small) / (1 + small)


def _log1p_near_zero(x: Value) -> Value:
    """From -1/2 to 1, as twice an artanh, which keeps its digits when `x` is tiny."""
    ratio = hold(x / (2 + x))
    return ratio * _polynomial(hold(ratio * ratio), tuple(2 / n for n in range(15, 0, -2)))


def _expm1(x: Value) -> Value:
    series = x * _polynomial(x, tuple(1 / math.factorial(n) for n in range(8, 0, -1)))
    return ti.select(abs(x) < 0.5, series, _exp(x) - 1)


def _softplus(x: Value) -> Value:
    small = hold(_exp(-abs(x)))
    return ti.max(x, 0.0) + _log1p_near_zero(small)


def _tanh(x: Value) -> Value:
    """Some drivers' tanh overflows to NaN."""
    small = hold(_exp(-2 * abs(x)))
    series = x * _polynomial(hold(x * x), (62 / 2835, -17 / 315, 2 / 15, -1 / 3, 1.0))
    return ti.select(abs(x) < 0.25, series, ti.select(x < 0, small - 1, 1 - small) / (1 + small))


def _erfc_of_magnitude(x: Value) -> Value:
    t = hold(1 / (1 + 0.3275911 * abs(x)))
    return t * _polynomial(t, _ERF_TERMS) * _exp(-x * x)


def _erf(x: Value) -> Value:
    series = _polynomial(hold(x * x), (-1 / 1320, 1 / 216, -1 / 42, 1 / 10, -1 / 3, 1.0))
    tail = hold(_erfc_of_magnitude(x))
    far = ti.select(x < 0, tail - 1, 1 - tail)
    return ti.select(abs(x) < 0.5, x * series * (2 / math.sqrt(math.pi)), far)


def _gelu(x: Value) -> Value:
    tail = hold(0.5 * _erfc_of_magnitude(hold(x * math.sqrt(0.5))))
    return x * ti.select(x < 0, tail, 1 - tail)


def _round(x: Value) -> Value:
    """Halves go to the even neighbour."""
    below = hold(ti.floor(x))
    odd = below != 2 * ti.floor(0.5 * below)
    return ti.select((x - below > 0.5) | ((x - below == 0.5) & odd), below + 1, below)


def _float_power(a: Value, b: Value) -> Value:
    """Shaders leave a base that is not positive undefined."""
    whole, odd = ti.floor(b) == b, 2 * ti.floor(0.5 * b) != b
    at_zero = ti.select(b > 0, 0.0, constant(math.inf, FLOAT))
    size = hold(ti.select(b == 0, 1.0, ti.select(a == 0, at_zero, abs(a) ** b)))
    signed = ti.select(whole, ti.select(odd, -size, size), constant(math.nan, FLOAT))
    return ti.select(a < 0, signed, size)


@ti.func
def _integer_power(a, b):  # type: ignore[no-untyped-def]
    result, base, left = a * 0 + 1, a, abs(b)
    while left > 0:
        if left & 1:
            result *= base
        base *= base
        left >>= 1
    return ti.select(b < 0 and abs(a) != 1, 0, result)


def _integer_divide(a: Value, b: Value) -> Value:
    """Towards zero. The CPU would trap on a divisor of 0, which gives 0, and might on -1."""
    trivial = hold((b == 0) | (b == -1))
    return ti.select(trivial, a * b, ti.raw_div(a, ti.select(trivial, 1, b)))


def _integer_mod(a: Value, b: Value) -> Value:
    rest = hold(a - _integer_divide(a, b) * b)
    return ti.select(b == 0, 0, ti.select((rest != 0) & ((rest ^ b) < 0), rest + b, rest))


def _float_mod(a: Value, b: Value) -> Value:
    beyond = (_magnitude_bits(b) == _INFINITY) & (_magnitude_bits(a) < _INFINITY)
    return ti.select(
        beyond, ti.select((a != 0) & ((a < 0) != (b < 0)), b, a), a - b * ti.floor(a / b)
    )


def _keeping_nan(pick: Callable) -> Callable:
    """A CPU has one instruction for this choice, and would need a branch for any other."""

    def extreme(a: Value, b: Value) -> Value:
        return _or_nan(ti.select(pick(a, b), a, b), _isnan(a) | _isnan(b))

    return extreme


def _comparison(compare: Callable) -> Callable:
    return lambda a, b: _truth(compare(a, b))


_OPS: dict[str, Callable] = {
    "neg": operator.neg,
    "abs": abs,
    "sign": lambda x: ti.select(x > 0, 1, ti.select(x < 0, -1, x)),
    "relu": lambda x: ti.select(x < 0, 0, x),
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": _integer_divide,
    "mod": _integer_mod,
    "pow": _integer_power,
    "minimum": ti.min,
    "maximum": ti.max,
    "equal": _comparison(operator.eq),
    "not_equal": lambda a, b: 1 - _truth(a == b),
    "less": _comparison(operator.lt),
    "less_equal": _comparison(operator.le),
    "greater": _comparison(operator.gt),
    "greater_equal": _comparison(operator.ge),
    "logical_not": lambda x: 1 - x,
    "logical_and": operator.and_,
    "logical_or": operator.or_,
    "select": lambda condition, a, b: ti.select(condition != 0, a, b),
}
_FLOAT_OPS: dict[str, Callable] = {
    **_OPS,
    "floor": ti.floor,
    "ceil": ti.ceil,
    "round": _round,
    "exp": _exp,
    "expm1": _expm1,
    "log": ti.log,
    "log1p": lambda x: ti.select(abs(x) < 0.5, _log1p_near_zero(x), ti.log(1 + x)),
    "sqrt": ti.sqrt,
    "sin": ti.sin,
    "cos": ti.cos,
    "tanh": _tanh,
    "erf": _erf,
    "sigmoid": _sigmoid,
    "softplus": _softplus,
    "silu": lambda x: x * _sigmoid(x),
    "gelu": _gelu,
    "gelu_tanh": lambda x: x * _sigmoid(hold(math.sqrt(8 / math.pi) * (x + 0.044715 * x * x * x))),
    "isnan": lambda x: _truth(_isnan(x)),
    "isinf": lambda x: _truth(_magnitude_bits(x) == _INFINITY),
    "div": operator.truediv,
    "mod": _float_mod,
    "pow": _float_power,
    "minimum": _keeping_nan(operator.lt),
    "maximum": _keeping_nan(operator.gt),
}


# A shader compiler turns their comparisons into min, max or sign, which drop a NaN.
_LOSING_NAN = {"relu", "sign", "tanh", "sigmoid", "softplus", "erf", "exp", "expm1"}


def apply(op: str, given: np.dtype, result: np.dtype, *args: Value) -> Value:
    """An op on variables, the last of which has the type `given`."""
    if op == "cast" and result == BOOL:
        return _truth((_magnitude_bits(args[0]) if given == FLOAT else args[0]) != 0)
    if op == "cast" and result == LONG and given != FLOAT and lanes.target.name == "vulkan":
        # Mesa 22 gets it wrong when a number that it sees being widened is compared to a constant.
        sign = constant(1 << 31, LONG)
        return (ti.cast(ti.cast(args[0], ti.u32), ti.i64) ^ sign) - sign
    if given == FLOAT and op in _LOSING_NAN and lanes.target.name in ("vulkan", "metal"):
        return _or_nan(_FLOAT_OPS[op](*args), _isnan(args[0]))
    value = args[0] if op == "cast" else (_FLOAT_OPS if given == FLOAT else _OPS)[op](*args)
    return ti.cast(value, COMPUTED_AS[result])
