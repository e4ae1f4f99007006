"""Integer polynomials, for symbolic dimensions and for the index arithmetic of kernels.

A result that does not depend on any symbol is always a plain `int`, so `==` is a proof of
equality. Division rounds down, and is simplified by what is known of each symbol's range.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias


@dataclass(frozen=True, order=True)
class Atom:
    """A factor of a term: a symbol, which is never negative, or a quotient or a remainder."""

    text: str
    kind: str = field(default="symbol", compare=False)  # or "//" or "%"
    name: str = field(default="", compare=False)
    dividend: Dim = field(default=0, compare=False)
    divisor: Dim = field(default=1, compare=False)
    extent: Dim | None = field(default=None, compare=False)  # a loop index stays below this


Monomial: TypeAlias = tuple[Atom, ...]


class Symbolic:
    """A sum of products of atoms. Make one with `symbol`, then use `+ - * // %`."""

    __slots__ = ("_hash", "terms")

    def __init__(self, terms: tuple[tuple[Monomial, int], ...]) -> None:
        self.terms = terms
        self._hash = hash(terms)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Symbolic) and self.terms == other.terms

    def __repr__(self) -> str:
        products = []
        for atoms, factor in sorted(self.terms, key=lambda term: not term[0]):
            names = [atom.text for atom in atoms]
            products.append("*".join(names if factor == 1 and names else [str(factor), *names]))
        return " + ".join(products).replace("+ -", "- ")

    def __add__(self, other: Dim) -> Dim:
        return _collect([*self.terms, *terms_of(other)])

    def __mul__(self, other: Dim) -> Dim:
        pairs = terms_of(other)
        return _collect((tuple(sorted(a + b)), i * j) for a, i in self.terms for b, j in pairs)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        return _divide(self, other)[0]

    def __rfloordiv__(self, other: Dim) -> Dim:
        return _divide(other, self)[0]

    def __mod__(self, other: Dim) -> Dim:
        return _divide(self, other)[1]

    def __rmod__(self, other: Dim) -> Dim:
        return _divide(other, self)[1]


Dim: TypeAlias = int | Symbolic
Shape: TypeAlias = tuple[Dim, ...]


def symbol(name: str, extent: Dim | None = None) -> Symbolic:
    """An unknown size, or with `extent`, a loop index from 0 to `extent - 1`."""
    return _lift(Atom(name if extent is None else f"{name}<{extent}>", name=name, extent=extent))


def terms_of(value: Dim) -> tuple[tuple[Monomial, int], ...]:
    return value.terms if isinstance(value, Symbolic) else (((), int(value)),)


def as_atom(value: Dim) -> Atom | None:
    """The atom that `value` consists of, if it is nothing more."""
    (atoms, factor), *others = terms_of(value)
    return atoms[0] if not others and factor == 1 and len(atoms) == 1 else None


def product(values: Iterable[Dim]) -> Dim:
    result: Dim = 1
    for value in values:
        result = result * value
    return result


def ceil_div(value: Dim, divisor: Dim) -> Dim:
    return (value + divisor - 1) // divisor


def symbols_in(value: Dim) -> set[Atom]:
    found = set()
    for atoms, _ in terms_of(value):
        for atom in atoms:
            if atom.kind == "symbol":
                found.add(atom)
            else:
                found |= symbols_in(atom.dividend) | symbols_in(atom.divisor)
    return found


def substitute(value: Dim, known: Mapping[str, Dim]) -> Dim:
    """`value` with the named symbols replaced."""
    if not isinstance(value, Symbolic):
        return value
    total: list[tuple[Monomial, int]] = []
    for atoms, factor in value.terms:
        term: Dim = factor
        for atom in atoms:
            if atom.kind == "symbol":
                term = term * (known[atom.name] if atom.name in known else _lift(atom))
            else:
                parts = _divide(substitute(atom.dividend, known), substitute(atom.divisor, known))
                term = term * parts[atom.kind == "%"]
        total += terms_of(term)
    return _recombine(_collect(total))


def value_of(value: Dim, known: Mapping[str, int]) -> int:
    """`value` as a number, given every symbol in it."""
    result = substitute(value, known)
    assert isinstance(result, int), f"{result} is not known"
    return result


def never_negative(value: Dim) -> bool:
    """True if that can be proved."""
    if not isinstance(value, Symbolic):
        return value >= 0
    deficit = _largest(_collect((atoms, -factor) for atoms, factor in value.terms if factor < 0))
    rest = _collect(term for term in value.terms if term[1] > 0) - deficit
    return all(factor >= 0 for _, factor in terms_of(rest)) and all(
        atom.kind != "//" or never_negative(atom.dividend)
        for atoms, _ in value.terms
        for atom in atoms
    )


def ravel(index: Sequence[Dim], shape: Sequence[Dim]) -> Dim:
    """The row-major offset of `index`."""
    offset: Dim = 0
    for position, extent in zip(index, shape, strict=True):
        offset = _recombine(offset * extent + position)
    return offset


def unravel(offset: Dim, shape: Sequence[Dim]) -> Shape:
    """The index at a row-major offset, which must lie inside `shape`."""
    index = []
    for extent in reversed(shape[1:]):
        offset, position = _divide(offset, extent)
        index.append(position)
    return (0 if shape[0] == 1 else offset, *reversed(index)) if shape else ()


def _lift(atom: Atom) -> Symbolic:
    return Symbolic((((atom,), 1),))


def _collect(terms: Iterable[tuple[Monomial, int]]) -> Dim:
    total: dict[Monomial, int] = {}
    for atoms, factor in terms:
        total[atoms] = total.get(atoms, 0) + factor
    kept = tuple(sorted(term for term in total.items() if term[1]))
    return Symbolic(kept) if any(atoms for atoms, _ in kept) else total.get((), 0)


def _largest(value: Dim) -> Dim:
    """An upper bound that holds no loop index."""
    total: Dim = 0
    for atoms, factor in terms_of(value):
        if factor > 0 or not any(_varies(atom) for atom in atoms):
            total = total + product(_largest_atom(atom) for atom in atoms) * factor
    return total


def _varies(atom: Atom) -> bool:
    return any(inner.extent is not None for inner in symbols_in(_lift(atom)))


def _largest_atom(atom: Atom) -> Dim:
    if atom.kind == "%":
        return atom.divisor - 1
    if atom.kind == "//" and _varies(atom):
        return _largest(atom.dividend) // atom.divisor
    return _lift(atom) if atom.extent is None else atom.extent - 1


def _multiples(value: Dim, divisor: Dim) -> tuple[Dim, Dim]:
    """(whole, rest) such that value = whole * divisor + rest, found term by term."""
    lead_atoms, lead = max(terms_of(divisor), key=lambda term: (len(term[0]), term[0]))
    whole: Dim = 0
    for atoms, factor in sorted(terms_of(value), key=lambda term: -len(term[0])):
        factor = dict(terms_of(value)).get(atoms, 0)
        if not atoms and not lead_atoms:
            factor -= factor % lead
        if factor % lead or any(atoms.count(a) < lead_atoms.count(a) for a in lead_atoms):
            continue
        left = list(atoms)
        for atom in lead_atoms:
            left.remove(atom)
        part = _collect([(tuple(left), factor // lead)])
        whole, value = whole + part, value - part * divisor
    return whole, value


def _divide(value: Dim, divisor: Dim) -> tuple[Dim, Dim]:
    """Quotient and remainder. A zero divisor belongs to an empty array, and gives zeros."""
    if divisor == 0:
        return 0, 0
    if not isinstance(value, Symbolic) and not isinstance(divisor, Symbolic):
        return divmod(int(value), int(divisor))
    whole, rest = _multiples(value, divisor)
    if rest == 0 or (never_negative(rest) and never_negative(divisor - 1 - rest)):
        return whole, rest
    if rest == -1:
        return whole - 1, divisor - 1
    if isinstance(divisor, int):
        # (k*a + b) // (k*c) is a // c when 0 <= b < k.
        for k in sorted({math.gcd(factor, divisor) for _, factor in terms_of(rest)} - {1})[::-1]:
            high, low = _multiples(rest, k)
            if k < divisor and never_negative(low) and never_negative(k - 1 - low):
                quotient, remainder = _divide(high, divisor // k)
                return whole + quotient, remainder * k + low
    inner = as_atom(rest)
    if inner is not None and inner.kind == "//":
        quotient = inner.dividend // (inner.divisor * divisor)
    else:
        quotient = _operation("//", rest, divisor)
    return whole + quotient, _operation("%", rest, divisor)


def _operation(kind: str, dividend: Dim, divisor: Dim) -> Symbolic:
    sides = (f"({side})" if len(terms_of(side)) > 1 else str(side) for side in (dividend, divisor))
    left, right = sides
    right = f"({right})" if "*" in right else right
    return _lift(Atom(f"({left} {kind} {right})", kind, dividend=dividend, divisor=divisor))


def _recombine(value: Dim) -> Dim:
    """Turn `x // d * d + x % d` back into `x`."""
    for atoms, factor in terms_of(value):
        for place, atom in enumerate(atoms):
            if atom.kind == "%":
                scale = _collect([(atoms[:place] + atoms[place + 1 :], factor)])
                pair = atom.dividend // atom.divisor * atom.divisor + _lift(atom)
                rest = value - scale * pair
                if len(terms_of(rest)) - (rest == 0) <= len(terms_of(value)) - 2:
                    return _recombine(rest + scale * atom.dividend)
    return value
