"""Compiling a graph for a device, and running it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, overload

import numpy as np
from numpy.typing import ArrayLike

from rlx_splat.errors import RlxError
from rlx_splat.ir.builder import INPUT, PARAM
from rlx_splat.ir.graph import Graph
from rlx_splat.ir.node import Node
from rlx_splat.ir.ops.indexing import check_range
from rlx_splat.ir.shapes import bind
from rlx_splat.kernels.arrays import DeviceArray
from rlx_splat.kernels.devices import use_device
from rlx_splat.kernels.memory import RUNTIME_LOCK
from rlx_splat.runtime.feeds import checked, index_inputs
from rlx_splat.runtime.state import ParamValues, join_params
from rlx_splat.runtime.subgraphs import SubgraphCache
from rlx_splat.symbolic import value_of

if TYPE_CHECKING:
    from rlx_splat.kernels.device import Device

Feeds: TypeAlias = Mapping[str, ArrayLike | DeviceArray]


class Session:
    """Compiles graphs for one device: `auto`, `cuda`, `vulkan`, `metal` or `cpu`."""

    def __init__(self, device: str = "auto") -> None:
        self.subgraphs = SubgraphCache(device)
        self.device = self.subgraphs.device

    def __repr__(self) -> str:
        return f"Session({self.device!r})"

    def compile(self, graph: Graph, *, passes: bool = True) -> Executable:
        """Later changes to the graph do not reach the result. Kernels compile at the first run.

        Without `passes`, nothing is folded, merged or fused: each op is a stage of its own.
        """
        if not isinstance(graph, Graph):
            raise RlxError(f"compile needs a Graph, not {type(graph).__name__}")
        if not graph.roots:
            raise RlxError(f"graph {graph.name!r} has no outputs; call set_outputs first")
        return Executable(graph, self.device, self.subgraphs, passes)

    def to_device(self, array: ArrayLike) -> DeviceArray:
        """A copy of an array on this device. Floats become float32."""
        values = Graph().constant(array).attrs["value"]
        with use_device(self.device) as device:
            return device.upload(values)


class Executable:
    """A compiled graph, with the values of its parameters."""

    def __init__(
        self, graph: Graph, device: str, subgraphs: SubgraphCache | None = None, passes: bool = True
    ) -> None:
        from rlx_splat.runtime.compiled import CompiledGraph

        self.device = device
        self.graph = graph.rebuild()[0]
        runnable, joined = join_params(self.graph) if passes else (self.graph, [])
        subgraphs = SubgraphCache(device) if subgraphs is None else subgraphs
        with use_device(device) as held:
            self.compiled = CompiledGraph(runnable, held, subgraphs, passes)
        self._leaves = [
            (name, leaf if leaf.op is INPUT else None) for name, leaf in runnable.leaves.items()
        ]
        self._updated = list(runnable.updates)
        self._input_count = len(graph.inputs)
        self._index_inputs = index_inputs(graph)
        self._params = ParamValues(device, joined)
        self.set_params(graph.initial)

    def set_param(self, name: str, value: ArrayLike | DeviceArray) -> None:
        """A NumPy array is copied. A DeviceArray is used as it is, and never written to."""
        leaf = self._param(name)
        array = checked(leaf, value)
        bind([leaf], [array.shape])
        with use_device(self.device) as device:
            self._params.set(
                leaf.name, device.upload(array) if isinstance(array, np.ndarray) else array
            )

    def set_params(self, values: Feeds) -> None:
        if not isinstance(values, Mapping):
            raise RlxError(f"set_params takes a dictionary by name, not {type(values).__name__}")
        for name, value in values.items():
            self.set_param(name, value)

    def get_param(self, name: str, *, on_device: bool = False) -> Any:
        """A parameter's value now, as a NumPy array or a DeviceArray."""
        with RUNTIME_LOCK:
            array = self._params.get(self._param(name).name)
        return array if on_device else array.numpy()

    def get_params(self, *, on_device: bool = False) -> dict[str, Any]:
        """Every parameter that has a value, in the form that `set_params` takes."""
        names = [param.name for param in self.graph.params if param.name in self._params]
        return {name: self.get_param(name, on_device=on_device) for name in names}

    @overload
    def run(self, feeds: Feeds | None = None, *, on_device: Literal[True]) -> list[DeviceArray]: ...
    @overload
    def run(self, feeds: Feeds | None = None, *, on_device: bool = False) -> list[Any]: ...
    def run(self, feeds: Feeds | None = None, *, on_device: bool = False) -> list[Any]:
        """The outputs for these inputs: NumPy arrays, or with `on_device`, DeviceArrays."""
        feeds = {} if feeds is None else feeds
        if not isinstance(feeds, (dict, Mapping)) or len(feeds) != self._input_count:
            raise self._feeds_error(feeds)
        with use_device(self.device) as device:
            leaves = [
                self._params.get(name) if leaf is None else self._input(device, name, leaf, feeds)
                for name, leaf in self._leaves
            ]
            for name, count, wraps in self._index_inputs:
                if not isinstance(indices := feeds[name], DeviceArray):
                    count = value_of(count, self.compiled.plan_for(leaves).sizes)
                    check_range(f"input {name!r}", np.asarray(indices), count, wraps=wraps)
            results = self.compiled.run(device, leaves)
            for name in reversed(self._updated):
                self._params.arrays[name] = results.pop()
            return results if on_device else [result.numpy() for result in results]

    def _input(self, device: Device, name: str, leaf: Node, feeds: Feeds) -> DeviceArray:
        value = feeds.get(name)
        if value is None:
            raise self._feeds_error(feeds)
        array = checked(leaf, value)
        return device.borrow(array) if isinstance(array, np.ndarray) else array

    def _param(self, name: str) -> Node:
        leaf = self.graph.find(name.name if isinstance(name, Node) else name)
        if leaf.op is not PARAM:
            raise RlxError(f"{name!r} is an input, not a parameter; pass it to run")
        return leaf

    def _feeds_error(self, feeds: object) -> RlxError:
        names = [leaf.name for leaf in self.graph.inputs]
        if not isinstance(feeds, Mapping):
            return RlxError(
                f"run takes a dictionary of the inputs {names}, not {type(feeds).__name__}"
            )
        problems = [f"input {name!r} is missing" for name in names if feeds.get(name) is None]
        for name in feeds.keys() - names:
            is_param = name in self.graph.leaves
            problems.append(f"{name!r} is {'set with set_param' if is_param else 'not an input'}")
        return RlxError(f"{'; '.join(problems)}. Graph {self.graph.name!r} takes {names}")
