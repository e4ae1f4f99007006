"""The exponential, in the form that is fastest on each back end. All are exact but for rounding.

Shaders have an instruction for it. On the CPU a library call would stop vectorising, and on CUDA
Taichi offers only a slow one, though its logarithm is one instruction.
"""

import math

import numpy as np

from rlx_splat.kernels import lanes
from rlx_splat.kernels.language import Value, compile_time, ti

LEAST_EXPONENT = -60.0  # below this a result may be zero, which keeps products from denormals
_LOG2_E = math.log2(math.e)

# 2 ** f for f in [-1/2, 1/2], highest power first; the relative error is 1e-7.
_EXP2 = np.polynomial.Chebyshev.interpolate(np.exp2, 5, (-0.5, 0.5)).convert(
    kind=np.polynomial.Polynomial
)
_EXP2_TERMS = tuple(float(term) for term in _EXP2.coef[::-1])
_ROUNDER = 1.5 * 2**23  # a sum with this has the nearest integer in its low bits
_ROUNDER_BITS = int(np.float32(_ROUNDER).view(np.int32))

# Near t = 1, t^3 + 3 t + 2 is 6 e ** (t - 1) to the third order.
LOG_LIFT = math.log(6) - 1
_SHIFT = 9  # a sum with 2 ** _SHIFT has a float's exponent and fraction in its low bits
_GUESS_BIAS = 2**_SHIFT + 127 - _LOG2_E - 0.043  # the last term centres the guess's error


@ti.func
def exp_by_polynomial(x: float) -> float:
    power = x * _LOG2_E
    whole = ti.bit_cast(power + _ROUNDER, ti.i32)
    fraction = power - ti.cast(whole - _ROUNDER_BITS, ti.f32)
    result = 0.0
    for term in ti.static(_EXP2_TERMS):
        result = result * fraction + term
    return ti.bit_cast(ti.bit_cast(result, ti.i32) + (whole << 23), ti.f32)


@ti.func
def exp_by_log(x: float) -> float:
    """e ** (x + LOG_LIFT): a guess at e ** (x - 1) from its bits, which its logarithm corrects."""
    guess = ti.bit_cast(ti.bit_cast(x * _LOG2_E + _GUESS_BIAS, ti.i32) << _SHIFT, ti.f32)
    t = x - ti.log(guess)
    return guess * ((t * t + 3) * t + 2)


@compile_time
def lowered(x: Value) -> Value:
    """An exponent as `bounded_exp` and `faint_exp` take it. Of a sum, lower any one term."""
    return x - LOG_LIFT if lanes.target.name == "cuda" else x


@ti.func
def bounded_exp(x: float) -> float:
    """The exponential of a lowered exponent between -85 and 85."""
    result = 0.0
    if ti.static(lanes.target.name == "cpu"):
        result = exp_by_polynomial(x)
    elif ti.static(lanes.target.name == "cuda"):
        result = exp_by_log(x)
    else:
        result = ti.exp(x)
    return result


@ti.func
def faint_exp(x: float) -> float:
    """The exponential of a lowered exponent below 85."""
    result = bounded_exp(x)
    if ti.static(lanes.target.name in ("cpu", "cuda")):
        result = ti.select(x > lowered(LEAST_EXPONENT), result, 0.0)
    return result
