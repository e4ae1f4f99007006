"""If and While. Their parts are graphs of their own, whose inputs are matched by position.

Each op is written once, over a `Run`: NumPy's reference and every device supply their own.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import count
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from rlx_splat.checks import check_integer
from rlx_splat.errors import RlxError
from rlx_splat.ir.builder import Builder
from rlx_splat.ir.node import FLOAT32, Invalid, Node, Op, Operand, Type
from rlx_splat.ir.shapes import require, resolve

if TYPE_CHECKING:
    from rlx_splat.ir.graph import Graph

# The outputs of a graph for these inputs. `np.asarray` can read a value.
Run: TypeAlias = Callable[["Graph", Sequence[Any]], list[Any]]
# A graph, or a function that is given a new graph and its inputs, and returns its outputs.
Subgraph: TypeAlias = "Graph | Callable[..., Any]"


def _is_true(predicate: Any) -> bool:
    return bool(np.asarray(predicate).item() != 0)


def _output_types(role: str, graph: Graph, given: Sequence[Type]) -> list[Type]:
    from rlx_splat.ir.evaluate import sizes_for

    require(not graph.params, f"{role} has parameters; pass them to it as operands")
    require(len(graph.inputs) == len(given), f"{role} takes {len(graph.inputs)} operands")
    for leaf, type in zip(graph.inputs, given, strict=True):
        require(leaf.dtype == type.dtype, f"{role} takes {leaf}, not {type}")
    try:
        sizes = sizes_for(graph, [type.shape for type in given])
    except RlxError as problem:
        raise Invalid(f"in {role}, {problem}") from None
    return [resolve(output.type, sizes) for output in graph.outputs]


def _if_type(predicate: Type, *operands: Type, then: Graph, otherwise: Graph) -> list[Type]:
    require(predicate.size == 1, "the predicate must have one element")
    first = _output_types("the then branch", then, operands)
    second = _output_types("the else branch", otherwise, operands)
    require(first, "the branches have no outputs")
    require(first == second, f"the branches give {first} and {second}")
    return first


def _run_if(run: Run, predicate: Any, *operands: Any, then: Graph, otherwise: Graph) -> list[Any]:
    return run(then if _is_true(predicate) else otherwise, operands)


def _floats(nodes: Sequence[Node]) -> list[Node]:
    return [node for node in nodes if node.dtype == FLOAT32]


def _seeds(g: Graph, results: Sequence[Node], d: Sequence[Node | None]) -> list[Node]:
    """A gradient for each float result."""
    pairs = [pair for pair in zip(results, d, strict=True) if pair[0].dtype == FLOAT32]
    return [g.full(result.shape, 0) if seed is None else seed for result, seed in pairs]


def _by_operand(operands: Sequence[Node], gradients: Sequence[Node]) -> list[Node | None]:
    """The gradients of the float operands, with None for the others."""
    found = iter(gradients)
    return [next(found) if operand.dtype == FLOAT32 else None for operand in operands]


def _pullback(graph: Graph, carried: int | None = None) -> Graph:
    """From the inputs and a gradient for each float output, one for each float input.

    In a loop's body, the inputs after the `carried` ones also take the gradient so far.
    """
    from rlx_splat.ir.autodiff import backpropagate

    g, _ = graph.rebuild()
    g.name, inputs = f"{graph.name}_gradient", g.inputs

    def like(node: Node) -> Node:
        return g.input(f"gradient {len(g.leaves)}", node.shape)

    seeds: dict[Node, Node] = {}
    for output in _floats(g.outputs):
        seeds[output] = like(output) + seeds.get(output, 0)
    gradients = dict(zip(_floats(inputs), backpropagate(g, seeds, _floats(inputs)), strict=True))
    for fixed in _floats(inputs[carried:] if carried is not None else []):
        gradients[fixed] += like(fixed)
    g.outputs = list(gradients.values())
    return g


def _if_gradient(g: Graph, node: Node, d: list[Node | None]) -> list[Node | None]:
    operands = node.inputs[1:]
    if not _floats(operands):
        return [None] * len(node.inputs)
    branches = {role: _pullback(branch) for role, branch in node.attrs.items()}
    backward = g.apply(IF, *node.inputs, *_seeds(g, g.results(node), d), **branches)
    return [None, *_by_operand(operands, g.results(backward))]


def _while_type(*operands: Type, condition: Graph, body: Graph, limit: int | None) -> list[Type]:
    test = _output_types("the condition", condition, operands)
    require(len(test) == 1 and test[0].size == 1, f"the condition gives {test}, not one element")
    after = _output_types("the body", body, operands)
    before = list(operands[: len(after)])
    require(after and after == before, f"the body turns {before} into {after}")
    return after


def _iterations(
    run: Run, values: Sequence[Any], condition: Graph, body: Graph, limit: int | None
) -> Iterator[list[Any]]:
    """The operands as they are before each iteration, and after the last."""
    values, carried = list(values), len(body.outputs)
    for done in count():
        yield values
        if done == limit or not _is_true(run(condition, values)[0]):
            return
        values = [*run(body, values), *values[carried:]]


def _run_while(run: Run, *operands: Any, **loop: Any) -> list[Any]:
    for values in _iterations(run, operands, **loop):
        carried = values[: len(loop["body"].outputs)]
    return carried


def _run_while_backward(run: Run, *operands: Any, pullback: Graph, **loop: Any) -> list[Any]:
    """The loop runs again, keeping the values that enter each iteration, and is then unwound."""
    arity = len(loop["body"].inputs)
    *entering, _ = _iterations(run, operands[:arity], **loop)
    gradients = list(operands[arity:])
    while entering:
        gradients = run(pullback, [*entering.pop(), *gradients])
    return gradients


def _while_gradient(g: Graph, node: Node, d: list[Node | None]) -> list[Node | None]:
    if node.attrs["limit"] is None:
        raise RlxError(
            "a while loop has a gradient only if it is bounded, as every iteration's values are "
            "kept; give it max_iterations, or pass its results through stop_gradient"
        )
    seeds = _seeds(g, node.inputs, [*d, *[None] * (len(node.inputs) - len(d))])
    pullback = _pullback(node.attrs["body"], carried=len(d))
    backward = g.apply(WHILE_BACKWARD, *node.inputs, *seeds, pullback=pullback, **node.attrs)
    return _by_operand(node.inputs, g.results(backward))


def _run_in_numpy(graph: Graph, values: Sequence[np.ndarray]) -> list[np.ndarray]:
    from rlx_splat.ir.evaluate import evaluate

    return evaluate(graph, dict(zip(graph.leaves, values, strict=True)))


IF = Op("if", _if_type, partial(_run_if, _run_in_numpy), _if_gradient)
WHILE = Op("while", _while_type, partial(_run_while, _run_in_numpy), _while_gradient)
# Operands: those of the loop, then a gradient so far for each float one. Results: those gradients.
WHILE_BACKWARD = Op(
    "while_backward",
    lambda *operands, body, **attrs: list(operands[len(body.inputs) :]),
    partial(_run_while_backward, _run_in_numpy),
)
DRIVERS: dict[Op, Callable[..., list[Any]]] = {
    IF: _run_if,
    WHILE: _run_while,
    WHILE_BACKWARD: _run_while_backward,
}


def as_subgraph(role: str, given: Subgraph, types: Sequence[Type]) -> Graph:
    """A copy of a graph, or the graph that a function builds on inputs of these types."""
    from rlx_splat.ir.graph import Graph

    if isinstance(given, Graph):
        return given.rebuild()[0]
    if not callable(given):
        raise RlxError(f"{role} must be a Graph or a function, not {type(given).__name__}")
    g = Graph(role)
    outputs = given(g, *(g.input(f"x{place}", *type) for place, type in enumerate(types)))
    g.set_outputs(outputs if isinstance(outputs, list | tuple) else [outputs])
    return g


class ControlOps(Builder):
    """A subgraph is a Graph, or a function `(g, *inputs)` that returns its outputs."""

    def if_(
        self,
        predicate: Operand,
        then_branch: Subgraph,
        else_branch: Subgraph,
        operands: Sequence[Operand] = (),
    ) -> list[Node]:
        """The outputs of one branch, the first if the predicate is not zero. Only that one runs."""
        nodes = self._listed("operands", operands)
        types = [node.type for node in nodes]
        then, otherwise = (
            as_subgraph("then", then_branch, types),
            as_subgraph("else", else_branch, types),
        )
        return self.results(
            self.apply(IF, self.condition(predicate), *nodes, then=then, otherwise=otherwise)
        )

    def while_(
        self,
        condition: Subgraph,
        body: Subgraph,
        initial: Sequence[Operand],
        max_iterations: int | None = None,
        *,
        fixed: Sequence[Operand] = (),
    ) -> list[Node]:
        """The carried values, once the condition gives zero or `max_iterations` have run.

        Both subgraphs take the carried values and then the `fixed` ones. The body returns the next
        carried values, in the same types.
        """
        if max_iterations is not None:
            check_integer("max_iterations", max_iterations, 0)
        nodes = self._listed("initial", initial) + self._listed("fixed", fixed)
        types = [node.type for node in nodes]
        test, step = as_subgraph("condition", condition, types), as_subgraph("body", body, types)
        with self.checking("while", *nodes):
            given = len(step.outputs)
            require(given == len(initial), f"the body gives {given} values for {len(initial)}")
        loop = self.apply(WHILE, *nodes, condition=test, body=step, limit=max_iterations)
        return self.results(loop)

    def _listed(self, name: str, values: Sequence[Operand]) -> list[Node]:
        if not isinstance(values, list | tuple):
            raise RlxError(f"{name} must be a list of nodes, not {values!r}")
        return [self.node(value) for value in values]
