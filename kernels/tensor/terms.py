"""Scalar expressions over loop indices. Equal terms are one object, and are computed once."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from rlx_splat.symbolic import Dim, Symbolic, never_negative, substitute, symbol, symbols_in

FLOAT, INT, LONG, BOOL = map(np.dtype, ("float32", "int32", "int64", "bool"))

# A term with one of these ops combines its argument over the stage's reduced axes, two at a time.
REDUCTIONS = {"sum": "add", "prod": "mul", "max": "maximum", "min": "minimum"}


@dataclass(frozen=True, eq=False)
class Buffer:
    """A flat array that stages read and write."""

    dtype: np.dtype
    size: Dim


@dataclass(frozen=True, eq=False)
class Term:
    """An op of `scalars`, a reduction, or one of the forms that the functions below make."""

    op: str
    dtype: np.dtype
    args: tuple[Any, ...]


_TERMS: WeakValueDictionary[tuple[Any, ...], Term] = WeakValueDictionary()


def term(op: str, dtype: np.dtype, *args: Any) -> Term:
    key = op, dtype, args
    found = _TERMS.get(key)
    if found is None:
        found = _TERMS[key] = Term(*key)
    return found


def literal(value: float, dtype: np.dtype) -> Term:
    return term("literal", dtype, np.array(value, dtype).tobytes())


def literal_value(constant: Term) -> Any:
    return np.frombuffer(constant.args[0], constant.dtype)[0].item()


TRUE, FALSE = literal(True, BOOL), literal(False, BOOL)


def integer(value: Dim) -> Term:
    return term("integer", INT, value) if isinstance(value, Symbolic) else literal(value, INT)


def load(buffer: Any, offset: Dim) -> Term:
    return term("load", buffer.dtype.base, buffer, offset)


def at_least(value: Dim, low: Dim) -> Term:
    """Whether `value >= low`, decided now if the ranges of the indices allow."""
    if never_negative(value - low):
        return TRUE
    return FALSE if never_negative(low - 1 - value) else term("at_least", BOOL, value - low, 0)


def both(*conditions: Term) -> Term:
    result = TRUE
    for condition in conditions:
        if condition is FALSE or result is TRUE:
            result = condition
        elif condition is not TRUE and result is not FALSE:
            result = term("logical_and", BOOL, result, condition)
    return result


def inside(position: Dim, extent: Dim) -> Term:
    return both(at_least(position, 0), at_least(extent - 1, position))


def guard(condition: Term, value: Term, otherwise: Term) -> Term:
    """Like select, but only the chosen side is computed, so the other may load out of range."""
    if condition is TRUE or condition is FALSE:
        return value if condition is TRUE else otherwise
    return term("guard", value.dtype, condition, value, otherwise)


def indexed(name: str, position: Term, body: Callable[[Dim], Term]) -> Term:
    """`body` at an index that is only known when the kernel runs, and is not negative."""
    value = body(symbol(name))
    return term("let", value.dtype, name, position, value)


def neutral(reduction: str, dtype: np.dtype) -> Term:
    """The value that a reduction starts from."""
    if reduction in ("sum", "prod"):
        return literal(reduction == "prod", dtype)
    if dtype.kind == "i":
        return literal(np.iinfo(dtype).min if reduction == "max" else np.iinfo(dtype).max, dtype)
    if dtype == BOOL:
        return FALSE if reduction == "max" else TRUE
    return literal(-math.inf if reduction == "max" else math.inf, dtype)


def combine(reduction: str, a: Term, b: Term) -> Term:
    return term(REDUCTIONS[reduction], a.dtype, a, b)


def walk(roots: Iterable[Term]) -> list[Term]:
    """Every term under `roots`, once, after its arguments."""
    order: dict[Term, None] = {}

    def visit(current: Term) -> None:
        if current not in order:
            for arg in current.args:
                if isinstance(arg, Term):
                    visit(arg)
            order[current] = None

    for root in roots:
        visit(root)
    return list(order)


def names_in(root: Term) -> set[str]:
    """The indices and sizes that a term depends on."""
    dims = [arg for part in walk([root]) for arg in part.args if isinstance(arg, Symbolic)]
    return {atom.name for dim in dims for atom in symbols_in(dim)}


def rewriter(
    known: Mapping[str, Dim], replace: Callable[[Term], Term] | None = None
) -> Callable[[Term], Term]:
    """A function that substitutes indices and then applies `replace`, from the leaves up."""
    done: dict[Any, Any] = {}

    def rewrite(arg: Any) -> Any:
        if not isinstance(arg, Term | Symbolic):
            return arg
        if arg not in done:
            if isinstance(arg, Symbolic):
                done[arg] = substitute(arg, known) if known else arg
            else:
                args = [rewrite(inner) for inner in arg.args]
                make = _SIMPLIFYING.get(arg.op)
                made = make(*args) if make else term(arg.op, arg.dtype, *args)
                done[arg] = replace(made) if replace else made
        return done[arg]

    return rewrite


_SIMPLIFYING: dict[str, Callable[..., Term]] = {
    "at_least": at_least,
    "logical_and": both,
    "guard": guard,
    "integer": integer,
}
