"""Sums of products: einsum, and matmul as a case of it."""

from __future__ import annotations

from string import ascii_letters
from typing import TYPE_CHECKING

import numpy as np

from rlx_splat.errors import RlxError
from rlx_splat.ir.builder import Builder
from rlx_splat.ir.node import Node, Op, Operand, Type
from rlx_splat.ir.shapes import broadcast, common_dtype, require
from rlx_splat.symbolic import Dim

if TYPE_CHECKING:
    from rlx_splat.ir.graph import Graph


def labels_of(equation: str) -> list[str]:
    """The labels of each operand's axes, and then those of the result's."""
    return equation.replace("->", ",").split(",")


def _einsum_type(a: Type, b: Type, equation: str) -> Type:
    left, right, result = labels_of(equation)
    sizes: dict[str, Dim] = {}
    for label, dim in zip(left + right, a.shape + b.shape, strict=True):
        require(sizes.setdefault(label, dim) == dim, f"{label} has two sizes in {equation}")
    return Type(tuple(sizes[label] for label in result), common_dtype([a, b], "fi"))


def _einsum_gradient(g: Graph, node: Node, d: Node) -> list[Node]:
    (a, b), (left, right, result) = node.inputs, labels_of(node.attrs["equation"])
    return [
        g.apply(EINSUM, d, b, equation=f"{result},{right}->{left}"),
        g.apply(EINSUM, a, d, equation=f"{left},{result}->{right}"),
    ]


# Each label is on at least two of the three sides, and at most once on each.
EINSUM = Op(
    "einsum",
    _einsum_type,
    lambda a, b, equation: np.einsum(equation, a, b, optimize=True),
    _einsum_gradient,
)


def _matmul_type(a: Type, b: Type) -> Type:
    require(a.shape and b.shape, "an operand is a scalar; use mul")
    inner = b.shape[-2:][0]
    require(a.shape[-1] == inner, f"the inner dimensions {a.shape[-1]} and {inner} differ")
    columns = b.shape[-1:] if len(b.shape) > 1 else ()
    shape = (*broadcast(a.shape[:-2], b.shape[:-2]), *a.shape[-2:-1], *columns)
    return Type(shape, common_dtype([a, b], "fi"))


def _matmul_as_einsum(g: Graph, a: Node, b: Node) -> Node:
    row, column = "i" * (a.ndim > 1), "j" * (b.ndim > 1)
    return g.einsum(f"...{row}k,...k{column}->...{row}{column}", a, b)


MATMUL = Op("matmul", _matmul_type, np.matmul, expand=_matmul_as_einsum)


def _spell_out(equation: str, nodes: list[Node]) -> tuple[list[str], str]:
    """The labels of the operands and of the result, with letters for what `...` stands for."""
    given, arrow, result = equation.replace(" ", "").partition("->")
    sides = given.split(",")
    if not arrow:
        result = "..." + "".join(sorted(c for c in given if c.isalpha() and given.count(c) == 1))
    require(len(sides) == len(nodes), f"{equation!r} is for {len(sides)} operands")
    spare = "".join(letter for letter in ascii_letters if letter not in equation)
    counts = [max(x.ndim + 3 - len(side), 0) for side, x in zip(sides, nodes, strict=True)]
    dots = spare[: max((n for n, s in zip(counts, sides, strict=True) if "..." in s), default=0)]
    sides = [s.replace("...", dots[len(dots) - n :]) for s, n in zip(sides, counts, strict=True)]
    result = result.replace("...", dots)
    for labels in (*sides, result):
        distinct = len(set(labels) & set(ascii_letters)) == len(labels)
        require(distinct, f"each side of {equation!r} must be distinct letters")
    require([*map(len, sides)] == [x.ndim for x in nodes], f"the axes do not match {equation!r}")
    require(set(result) <= set("".join(sides)), f"the result of {equation!r} has a new label")
    return sides, result


class ProductOps(Builder):
    def matmul(self, a: Operand, b: Operand) -> Node:
        """NumPy's `a @ b`: the leading axes broadcast, and either operand may be a vector."""
        return self.apply(MATMUL, *self.nodes(a, b))

    def einsum(self, equation: str, *operands: Operand) -> Node:
        """NumPy's einsum, without diagonals. Operands are multiplied from left to right."""
        if not isinstance(equation, str) or not operands:
            raise RlxError(f"einsum takes an equation and then its operands, not {equation!r}")
        nodes = self.nodes(*operands)
        with self.checking("einsum", *nodes):
            sides, result = _spell_out(equation, nodes)
        total, held = nodes[0], sides[0]
        for place in range(1, len(nodes)):
            x, labels, later = nodes[place], sides[place], "".join(sides[place + 1 :]) + result
            total, held = self._needed_axes(total, held, later, x, labels)
            x, labels = self._needed_axes(x, labels, later, total, held)
            kept = "".join(label for label in dict.fromkeys(later) if label in held + labels)
            total, held = self.apply(EINSUM, total, x, equation=f"{held},{labels}->{kept}"), kept
        total, held = self._needed_axes(total, held, result, total, "")
        return total if held == result else self.graph.transpose(total, [*map(held.index, result)])

    def _needed_axes(
        self, x: Node, labels: str, later: str, other: Node, others: str
    ) -> tuple[Node, str]:
        """`x` without the axes that broadcast against `other`, or that nothing else has."""
        sizes = dict(zip(others, other.shape, strict=False))
        gone = [
            axis
            for axis, label in enumerate(labels)
            if label not in others + later or x.shape[axis] == 1 != sizes.get(label, 1)
        ]
        kept = "".join(label for axis, label in enumerate(labels) if axis not in gone)
        return self.graph.sum(x, gone) if gone else x, kept
