"""Turns a graph into stages and calls, and decides which values get a buffer.

A node without a buffer is a formula, which its users compute in place. That is elementwise fusion.
"""

from collections import Counter
from functools import cache, reduce
from itertools import count
from itertools import product as index_product
from typing import Any, NamedTuple

import numpy as np

from rlx_splat.ir.builder import CONSTANT, RESULT
from rlx_splat.ir.graph import Graph
from rlx_splat.ir.node import Node, ancestors
from rlx_splat.ir.ops.control import DRIVERS
from rlx_splat.ir.ops.layout import RESHAPE, TRANSPOSE
from rlx_splat.ir.ops.products import EINSUM
from rlx_splat.ir.ops.windows import WINDOWS
from rlx_splat.kernels.tensor import terms
from rlx_splat.kernels.tensor.stage import Stage, Store, flat_position, make_axes, positions
from rlx_splat.kernels.tensor.terms import Buffer, Term
from rlx_splat.runtime.calls import CALLS
from rlx_splat.runtime.formulas import RULES, Formula, Reduction
from rlx_splat.symbolic import Shape, product, ravel

_MOST_TERMS, _MOST_BUFFERS = 200, 8  # in a formula that others build on
_MOST_REPEATED_TERMS = 8  # in a formula that is computed again wherever it is needed
_DEEPEST_FORMULA = 40  # formulas call each other, and Python's stack is short
_SLOW = {"exp", "log", "sin", "cos", "tanh", "erf", "sigmoid", "softplus", "silu", "gelu"}
_SLOW |= {"gelu_tanh", "expm1", "log1p", "pow", "sqrt", "div", "mod"}
_FREE = {"integer", "at_least", "logical_and", "guard"}  # index arithmetic


class Call(NamedTuple):
    """An op that runs by itself on whole buffers, such as a render."""

    node: Node
    reads: list[Buffer]
    writes: list[Buffer]


class Lowering:
    """`work` computes `results` from `leaves` and `constants`."""

    def __init__(self, graph: Graph, fusing: bool = True) -> None:
        self.work: list[Stage | Call] = []
        self.constants: dict[Buffer, np.ndarray] = {}
        self.leaves = [Buffer(leaf.dtype, leaf.size) for leaf in graph.leaves.values()]
        self._buffers = dict(zip(graph.leaves.values(), self.leaves, strict=True))
        self._formulas: dict[Node, Formula] = {}
        self._depths: dict[Node, int] = {}
        self._parts: dict[Node, list[Buffer]] = {}
        self._index_numbers = count()
        order = ancestors(graph.roots)
        users = Counter(source for node in order for source in set(node.inputs))
        whole = {*graph.roots, *(x for node in order if _is_call(node) for x in node.inputs)}
        reused = _reused(order)
        for node in order:
            if node not in self._buffers:
                self._lower(node)
            if node in self._formulas and node not in self._buffers:
                deep = self._depths.get(node, 0) > _DEEPEST_FORMULA
                loads = 1 if node in reused else 2 if users[node] > 1 else None
                if node in whole or deep or not fusing or not self._is_cheap(node, loads):
                    self.buffer(node)
        self.results: list[Buffer] = []
        for root in graph.roots:
            # The caller may write to a result, so it shares its memory with nothing.
            buffer = self.buffer(root)
            shared = buffer in (*self.leaves, *self.results) or buffer in self.constants
            self.results.append(self.compute(root, self.read(root)) if shared else buffer)

    def read(self, node: Node, *, repeatedly: bool = False) -> Formula:
        """A formula for the node's elements. Say if each will be needed several times."""
        inlined = node in self._formulas and (node not in self._buffers or node.op is CONSTANT)
        if inlined and (not repeatedly or self._is_cheap(node, loads=1)):
            return self._formulas[node]
        buffer = self.buffer(node)
        return lambda index: terms.load(buffer, ravel(index, node.shape))

    def new_index(self) -> str:
        """A name for an index that is read from an array."""
        return f"read.{next(self._index_numbers)}"

    def buffer(self, node: Node) -> Buffer:
        if node not in self._buffers:
            if node.op is CONSTANT:
                self._buffers[node] = Buffer(node.dtype, node.size)
                self.constants[self._buffers[node]] = node.attrs["value"]
            elif node.op is RESHAPE:
                self._buffers[node] = self.buffer(node.inputs[0])
            else:
                self._buffers[node] = self.compute(node, self._formulas[node])
        return self._buffers[node]

    def _lower(self, node: Node) -> None:
        if _is_call(node):
            self._parts[node] = [Buffer(type.dtype, type.size) for type in node.types]
            self.work.append(Call(node, list(map(self.buffer, node.inputs)), self._parts[node]))
        elif node.op is RESULT:
            self._buffers[node] = self._parts[node.inputs[0]][node.attrs["index"]]
        elif node.size == 0 or (node.op is CONSTANT and node.size == 1):
            value = node.attrs["value"].item() if node.size == 1 else 0
            self._formulas[node] = lambda index: terms.literal(value, node.dtype)
        elif node.op is not CONSTANT:
            lowered = RULES[node.op](self, node)
            if isinstance(lowered, Buffer):
                self._buffers[node] = lowered
            elif isinstance(lowered, Reduction) and not _is_short(lowered):
                self._buffers[node] = self.compute(node, lowered)
            else:
                formula = _written_out(lowered, node) if isinstance(lowered, Reduction) else lowered
                self._formulas[node] = cache(formula)
                inlined = [source for source in node.inputs if source not in self._buffers]
                self._depths[node] = 1 + max((self._depths.get(x, 0) for x in inlined), default=0)

    def inspect(self, node: Node) -> list[Term]:
        """The terms that it takes to compute one element."""
        return terms.walk([self.read(node)(positions(make_axes("i", node.shape)))])

    def _is_cheap(self, node: Node, loads: int | None) -> bool:
        """Whether to compute it where it is used: several times over with `loads`, or else once."""
        parts = [part for part in self.inspect(node) if part.op != "literal"]
        if loads is None:
            buffers = {part.args[0] for part in parts if part.op == "load"}
            return len(parts) <= _MOST_TERMS and len(buffers) <= _MOST_BUFFERS
        ops = [part.op for part in parts if part.op not in _FREE]
        light = len(ops) <= _MOST_REPEATED_TERMS and len(parts) <= 8 * _MOST_REPEATED_TERMS
        return light and ops.count("load") <= loads and not _SLOW & {*ops}

    def compute(self, node: Node, how: Formula | Reduction) -> Buffer:
        """A new buffer, and a stage that fills it."""
        buffer, axes = Buffer(node.dtype, node.size), make_axes("i", node.shape)
        over = make_axes("r", how.over if isinstance(how, Reduction) else ())
        if isinstance(how, Reduction):
            value = terms.term(how.op, node.dtype, how.body(positions(axes), positions(over)))
        else:
            value = how(positions(axes))
        self.work.append(
            Stage(axes, over, (Store(terms.load(buffer, flat_position(axes)), value),))
        )
        return buffer


def _reused(order: list[Node]) -> set[Node]:
    """The nodes whose elements a product or a window reads many times, perhaps through a view.

    One that needs a buffer gets it in its own layout, where it can be another stage's epilogue.
    """
    reused: set[Node] = set()
    for node in reversed(order):
        if node.op in (EINSUM, WINDOWS) or (node in reused and node.op in (RESHAPE, TRANSPOSE)):
            reused.update(node.inputs)
    return reused


def _is_call(node: Node) -> bool:
    return node.op in CALLS or node.op in DRIVERS


def _is_short(reduction: Reduction) -> bool:
    steps = product(reduction.over)
    return isinstance(steps, int) and steps <= reduction.longest_unrolled


def _written_out(reduction: Reduction, node: Node) -> Formula:
    extents: Any = reduction.over if product(reduction.over) else (0,)

    def formula(index: Shape) -> Term:
        values = [reduction.body(index, step) for step in index_product(*map(range, extents))]
        values = values or [terms.neutral(reduction.op, node.dtype)]
        return reduce(lambda a, b: terms.combine(reduction.op, a, b), values)

    return formula
