"""Compiling a graph for a device, and running it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, overload

import numpy as np
from numpy.typing import ArrayLike

from rlx_splat.errors import RlxError
from rlx_splat.ir.builder import PARAM
from rlx_splat.ir.graph import Graph
from rlx_splat.ir.node import Node
from rlx_splat.ir.shapes import as_array, bind
from rlx_splat.kernels.arrays import DeviceArray
from rlx_splat.kernels.devices import resolve_device, use_device

if TYPE_CHECKING:
    from rlx_splat.kernels.device import Device

Feeds: TypeAlias = Mapping[str, ArrayLike | DeviceArray]


class Session:
    """Compiles graphs for one device: `auto`, `cuda`, `vulkan`, `metal` or `cpu`."""

    def __init__(self, device: str = "auto") -> None:
        self.device = resolve_device(device)

    def __repr__(self) -> str:
        return f"Session({self.device!r})"

    def compile(self, graph: Graph) -> Executable:
        """Later changes to the graph do not reach the result. Kernels compile at the first run."""
        if not isinstance(graph, Graph):
            raise RlxError(f"compile needs a Graph, not {type(graph).__name__}")
        if not graph.roots:
            raise RlxError(f"graph {graph.name!r} has no outputs; call set_outputs first")
        return Executable(graph, self.device)

    def to_device(self, array: ArrayLike) -> DeviceArray:
        """A copy of an array on this device. Floats become float32."""
        values = Graph().constant(array).attrs["value"]
        with use_device(self.device) as device:
            return device.upload(values)


class Executable:
    """A compiled graph, with the values of its parameters."""

    def __init__(self, graph: Graph, device: str) -> None:
        from rlx_splat.runtime.compiled import CompiledGraph

        self.device = device
        with use_device(device) as held:
            self.compiled = CompiledGraph(graph, held)
        self.graph = self.compiled.graph
        self._leaves = list(self.graph.leaves.values())
        self._input_count = len(self.graph.inputs)
        self._params: dict[str, DeviceArray] = {}

    def set_param(self, name: str, value: ArrayLike | DeviceArray) -> None:
        """A NumPy array is copied. A DeviceArray is used as it is, and never written to."""
        leaf = self._param(name)
        array = _checked(leaf, value)
        bind([leaf], [array.shape])
        with use_device(self.device) as device:
            self._params[leaf.name] = (
                device.upload(array) if isinstance(array, np.ndarray) else array
            )

    def set_params(self, values: Feeds) -> None:
        for name, value in values.items():
            self.set_param(name, value)

    def get_param(self, name: str, *, on_device: bool = False) -> Any:
        """A parameter's value now, as a NumPy array or a DeviceArray."""
        array = self._value(self._param(name))
        return array if on_device else array.numpy()

    @overload
    def run(self, feeds: Feeds | None = None, *, on_device: Literal[True]) -> list[DeviceArray]: ...
    @overload
    def run(self, feeds: Feeds | None = None, *, on_device: bool = False) -> list[Any]: ...
    def run(self, feeds: Feeds | None = None, *, on_device: bool = False) -> list[Any]:
        """The outputs for these inputs: NumPy arrays, or with `on_device`, DeviceArrays."""
        feeds = {} if feeds is None else feeds
        if not isinstance(feeds, dict | Mapping) or len(feeds) != self._input_count:
            raise self._feeds_error(feeds)
        with use_device(self.device) as device:
            results = self.compiled.run(
                device, [self._feed(device, x, feeds) for x in self._leaves]
            )
            if self.graph.updates:
                count = len(self.graph.outputs)
                self._params.update(zip(self.graph.updates, results[count:], strict=True))
                del results[count:]
            return results if on_device else [result.numpy() for result in results]

    def _feed(self, device: Device, leaf: Node, feeds: Feeds) -> DeviceArray:
        if leaf.op is PARAM:
            return self._value(leaf)
        value = feeds.get(leaf.attrs["name"])
        if value is None:
            raise self._feeds_error(feeds)
        array = _checked(leaf, value)
        return device.borrow(array) if isinstance(array, np.ndarray) else array

    def _param(self, name: str) -> Node:
        leaf = self.graph.find(name.name if isinstance(name, Node) else name)
        if leaf.op is not PARAM:
            raise RlxError(f"{name!r} is an input, not a parameter; pass it to run")
        return leaf

    def _value(self, param: Node) -> DeviceArray:
        array = self._params.get(param.attrs["name"])
        if array is None:
            raise RlxError(f"parameter {param.name!r} has no value; call set_param first")
        return array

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


def _checked(leaf: Node, value: ArrayLike | DeviceArray) -> np.ndarray | DeviceArray:
    dtype = leaf.types[0].dtype
    if isinstance(value, DeviceArray):
        if value.dtype != dtype:
            raise RlxError(f"{leaf.op.name} {leaf.name!r} must be {dtype}, not {value.dtype}")
        return value
    if type(value) is np.ndarray and value.dtype == dtype:
        return value
    return as_array(f"{leaf.op.name} {leaf.name!r}", value, dtype)
