"""Control flow on a device: the host picks the subgraph, and values stay where they are."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from rlx_splat.checks import check_integer, real_array
from rlx_splat.errors import RlxError
from rlx_splat.ir.builder import infer
from rlx_splat.ir.graph import Graph
from rlx_splat.ir.node import Op, Type
from rlx_splat.ir.ops.control import DRIVERS, IF, WHILE
from rlx_splat.kernels.arrays import DeviceArray
from rlx_splat.kernels.devices import resolve_device, use_device
from rlx_splat.runtime.calls import Runner
from rlx_splat.runtime.feeds import checked

if TYPE_CHECKING:
    from rlx_splat.kernels.device import Device
    from rlx_splat.runtime.compiled import CompiledGraph

# In the order of the graph's inputs, or by their names.
Values: TypeAlias = Sequence[ArrayLike | DeviceArray] | Mapping[str, ArrayLike | DeviceArray]


class SubgraphCache:
    """Compiles each subgraph once, when it first runs. It knows them by structure, not by name."""

    def __init__(self, device: str = "auto") -> None:
        self.device = resolve_device(device)
        self._compiled: dict[Hashable, CompiledGraph] = {}

    def __len__(self) -> int:
        return len(self._compiled)

    def __repr__(self) -> str:
        return f"SubgraphCache({self.device!r}, {len(self)} compiled)"

    def __contains__(self, graph: Graph) -> bool:
        return graph.structure() in self._compiled

    def clear(self) -> None:
        self._compiled.clear()

    def run(self, graph: Graph, inputs: Values = (), *, on_device: bool = False) -> list[Any]:
        """The outputs of a graph that has no parameters."""
        return run_if(self, 1, graph, graph, inputs, on_device=on_device)

    def runner(self, op: Op, attrs: Mapping[str, Any]) -> Runner:
        """The lowering of a control-flow op. Its subgraphs must not change any more."""

        @cache
        def compiled(graph: Graph) -> CompiledGraph:
            from rlx_splat.runtime.compiled import CompiledGraph

            key = graph.structure()
            if key not in self._compiled:
                with use_device(self.device) as device:
                    self._compiled[key] = CompiledGraph(graph, device, self)
            return self._compiled[key]

        def call(device: Device, operands: list[Any]) -> Sequence[Any]:
            def run(graph: Graph, values: Sequence[Any]) -> list[Any]:
                return compiled(graph).run(device, values)

            # A loop that never turns hands back its operands, and a result must be a new array.
            return [
                device.upload(result.numpy()) if any(result is x for x in operands) else result
                for result in DRIVERS[op](run, *operands, **attrs)
            ]

        return call


def run_if(
    cache: SubgraphCache,
    predicate: ArrayLike | DeviceArray,
    then_branch: Graph,
    else_branch: Graph,
    inputs: Values = (),
    *,
    on_device: bool = False,
) -> list[Any]:
    """The outputs of one branch, the first if the predicate is not zero."""
    arrays = [
        real_array("predicate", predicate, None),
        *_arrays(cache, inputs, then_branch, else_branch),
    ]
    return _run_now(cache, IF, arrays, on_device, then=then_branch, otherwise=else_branch)


def run_while(
    cache: SubgraphCache,
    condition: Graph,
    body: Graph,
    initial: Values,
    max_iterations: int | None = None,
    *,
    on_device: bool = False,
) -> list[Any]:
    """The carried values, once the condition gives zero or `max_iterations` have run.

    The body's outputs replace the first of the values. Any others stay as they are.
    """
    if max_iterations is not None:
        check_integer("max_iterations", max_iterations, 0)
    arrays = _arrays(cache, initial, body, condition)
    return _run_now(
        cache, WHILE, arrays, on_device, condition=condition, body=body, limit=max_iterations
    )


def _arrays(cache: SubgraphCache, values: Values, graph: Graph, other: Graph) -> list[Any]:
    for given, kind in ((cache, SubgraphCache), (graph, Graph), (other, Graph)):
        if not isinstance(given, kind):
            raise RlxError(f"a {kind.__name__} is needed in place of the {type(given).__name__}")
    names = [leaf.name for leaf in graph.inputs]
    if isinstance(values, Mapping) and set(values) == set(names):
        values = [values[name] for name in names]
    if not isinstance(values, list | tuple) or len(values) != len(names):
        raise RlxError(f"graph {graph.name!r} takes a list or a dictionary of the inputs {names}")
    return list(map(checked, graph.inputs, values))


def _run_now(
    cache: SubgraphCache, op: Op, arrays: list[Any], on_device: bool, **attrs: Any
) -> list[Any]:
    infer(op, [Type(array.shape, array.dtype) for array in arrays], attrs)
    with use_device(cache.device) as device:
        operands = [device.borrow(x) if isinstance(x, np.ndarray) else x for x in arrays]
        results = cache.runner(op, attrs)(device, operands)
        return [result if on_device else result.numpy() for result in results]
