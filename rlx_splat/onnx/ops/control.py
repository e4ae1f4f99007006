"""If and Loop.

They become the IR's control flow where they can. Where shapes depend on the path taken, that path
is worked out for the inputs at hand, and written into the graph.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import count
from typing import Any

import onnx

from rlx_splat.errors import RlxError
from rlx_splat.ir import Graph, Node
from rlx_splat.ir.node import INT64
from rlx_splat.onnx.importer import Importer, outer_names
from rlx_splat.onnx.ops import converts


def _inputs(graph: onnx.GraphProto, nodes: Sequence[Node]) -> dict[str, Node]:
    if len(graph.input) != len(nodes):
        raise RlxError(f"its body takes {len(graph.input)} values, and is given {len(nodes)}")
    return {value.name: node for value, node in zip(graph.input, nodes, strict=True)}


@converts("If", outputs=None)
def _if(c: Importer, predicate: Node, *, then_branch: Any, else_branch: Any) -> list[Node]:
    captured = list(dict.fromkeys(outer_names(then_branch) + outer_names(else_branch)))

    def branch(graph: onnx.GraphProto) -> Callable[..., list[Node]]:
        return lambda g, *leaves: c.inner(g, captured, leaves).run(graph, {})

    if not c.is_constant(predicate):
        with suppress(RlxError):
            operands = [c.values[name] for name in captured]
            return c.g.if_(predicate, branch(then_branch), branch(else_branch), operands)
    return c.run(then_branch if c.number(predicate) else else_branch, {})


@converts("Loop", outputs=None)
def _loop(
    c: Importer, trips: Node | None, go: Node | None, *initial: Node, body: Any
) -> list[Node]:
    if trips is None and go is None:
        raise RlxError("it has neither a trip count nor a condition, and would never end")
    if len(body.output) == 1 + len(initial):
        with suppress(RlxError):
            return _as_while(c, trips, go, initial, body)
    return _unrolled(c, trips, go, initial, body)


def _as_while(
    c: Importer, trips: Node | None, go: Node | None, initial: Sequence[Node], body: Any
) -> list[Node]:
    captured, arity = outer_names(body), 2 + len(initial)

    def condition(g: Graph, turn: Node, going: Node, *others: Node) -> Node:
        return going if trips is None else g.logical_and(going, turn < others[-1])

    def step(g: Graph, *leaves: Node) -> list[Node]:
        inner = c.inner(g, captured, leaves[arity : arity + len(captured)])
        going, *carried = inner.run(body, _inputs(body, leaves[:arity]))
        return [
            leaves[0] + 1,
            leaves[1] if go is None else g.reshape(going, leaves[1].shape),
            *carried,
        ]

    fixed = [c.values[name] for name in captured] + ([] if trips is None else [trips])
    limit = max(c.number(trips), 0) if trips is not None and c.is_constant(trips) else None
    start = [c.g.constant(0, INT64), c.g.constant(True) if go is None else go, *initial]
    return c.g.while_(condition, step, start, limit, fixed=fixed)[2:]


def _unrolled(
    c: Importer, trips: Node | None, go: Node | None, carried: Sequence[Node], body: Any
) -> list[Node]:
    g, rows = c.g, []

    def step(turn: int) -> list[Node]:
        going = g.constant(True) if go is None else go
        return c.run(body, _inputs(body, [g.constant(turn, INT64), going, *carried]))

    for turn in count() if trips is None else range(c.number(trips)):
        if go is not None and not c.number(go):
            break
        going, *results = step(turn)
        go, carried = None if go is None else going, results[: len(carried)]
        rows.append(results[len(carried) :])
    # A loop that never turns still has results of the right types, with no rows.
    columns = zip(*(rows or [step(0)[1 + len(carried) :]]), strict=True)
    stacks = (g.concat([g.reshape(x, (1, *x.shape)) for x in column]) for column in columns)
    return [*carried, *(g.narrow(stack, 0, 0, len(rows)) for stack in stacks)]
