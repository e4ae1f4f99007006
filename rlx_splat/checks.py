"""Checks on the numbers and arrays that callers pass in."""

import math
from numbers import Integral, Real

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from rlx_splat.errors import RlxError


def real_array(name: str, value: ArrayLike, dtype: DTypeLike | None) -> np.ndarray:
    """`value` as a contiguous array of `dtype`, without a copy if it already is one."""
    try:
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise RlxError(f"{name} must be an array of real numbers: {error}") from None
    if array.dtype.kind not in "biuf":
        raise RlxError(f"{name} must be an array of real numbers, not of {array.dtype}")
    with np.errstate(over="ignore"):
        return np.asarray(array, dtype, order="C")


def finite_array(name: str, value: ArrayLike, shape: tuple[int, ...]) -> np.ndarray:
    """A float64 copy of `value`, which must have `shape` and hold no NaN or infinity."""
    array = real_array(name, value, np.float64).copy()
    if array.shape != shape:
        raise RlxError(f"{name} must have shape {shape}, not {array.shape}")
    if not np.isfinite(array).all():
        raise RlxError(f"{name} must be finite, but is {array.tolist()}")
    return array


def check_integer(name: str, value: object, low: int, high: float = math.inf) -> None:
    """Require a whole number from `low` to `high`, both included."""
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        span = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
        raise RlxError(f"{name} must be a whole number {span}, not {value!r}")


def check_real(
    name: str, value: object, low: float, high: float = math.inf, *, above: bool = False
) -> None:
    """Require `low <= value < high`, or with `above`, `low < value < high`."""
    try:
        number = float(value) if isinstance(value, Real) else math.nan
    except OverflowError:
        number = math.inf
    if not low <= number < high or (above and number == low):
        span = f"above {low:g}" if above else f"of at least {low:g}"
        if high != math.inf:
            span += f" and below {high:g}"
        raise RlxError(f"{name} must be a finite number {span}, not {value!r}")


def check_type(name: str, value: object, kind: type) -> None:
    if not isinstance(value, kind):
        raise RlxError(f"{name} must be a {kind.__name__}, not {type(value).__name__}")
