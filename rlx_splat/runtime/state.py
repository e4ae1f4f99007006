"""The values of an executable's parameters.

Every array that a launch takes costs the host about 5 microseconds, which is more than a small
layer's work. So small parameters that the graph updates live together in one flat array.
"""

from itertools import accumulate
from typing import Any

import numpy as np

from rlx_splat.errors import RlxError
from rlx_splat.ir.graph import Graph
from rlx_splat.ir.node import FLOAT32, Node, ancestors
from rlx_splat.kernels.arrays import DeviceArray
from rlx_splat.kernels.devices import use_device

_JOINED = "small parameters"
_LARGEST_JOINED = 1 << 16
_FEWEST_JOINED = 3


def join_params(graph: Graph) -> tuple[Graph, list[Node]]:
    """A graph with one parameter in place of the small updated ones, and which those are."""
    small = [
        param
        for param in map(graph.find, graph.updates)
        if param.dtype == FLOAT32 and isinstance(param.size, int) and param.size <= _LARGEST_JOINED
    ]
    if len(small) < _FEWEST_JOINED or _JOINED in graph.leaves:
        return graph, []
    g = Graph(graph.name)
    starts = list(accumulate((param.size for param in small), initial=0))
    joined = g.param(_JOINED, starts[-1])
    copies = {
        param: g.reshape(g.narrow(joined, 0, start, param.size), param.shape)
        for param, start in zip(small, starts, strict=False)
    }
    for node in ancestors([*graph.leaves.values(), *graph.roots]):
        if node not in copies:
            copies[node] = g.apply(node.op, *(copies[x] for x in node.inputs), **node.attrs)
            if graph.leaves.get(node.name) is node:
                g.leaves[node.name] = copies[node]
    g.outputs = [copies[node] for node in graph.outputs]
    g.updates = {name: copies[node] for name, node in graph.updates.items()}
    g.update(joined, g.concat([g.reshape(g.updates.pop(p.name), [p.size]) for p in small]))
    return g, small


class ParamValues:
    """`arrays` is by the names that a run uses. Use it only while holding the device."""

    def __init__(self, device: str, joined: list[Node]) -> None:
        self.arrays: dict[str, DeviceArray] = {}
        self._device = device
        self._shapes: dict[str, Any] = {param.name: param.shape for param in joined}

    def __contains__(self, name: str) -> bool:
        return name in self.arrays or (name in self._shapes and _JOINED in self.arrays)

    def get(self, name: str) -> DeviceArray:
        if name == _JOINED and self._shapes:
            self._join()
        elif name in self._shapes:
            self._part()
        if name not in self.arrays:
            raise RlxError(f"parameter {name!r} has no value; call set_param first")
        return self.arrays[name]

    def set(self, name: str, array: DeviceArray) -> None:
        if name in self._shapes:
            self._part()
        self.arrays[name] = array

    def _join(self) -> None:
        if _JOINED not in self.arrays:
            values = np.concatenate([self.get(name).numpy().ravel() for name in self._shapes])
            with use_device(self._device) as device:
                self.arrays[_JOINED] = device.upload(values)
            for name in self._shapes:
                del self.arrays[name]

    def _part(self) -> None:
        if _JOINED in self.arrays:
            ends = np.cumsum([np.prod(shape, dtype=int) for shape in self._shapes.values()])
            parts = np.split(self.arrays[_JOINED].numpy(), ends[:-1])
            with use_device(self._device) as device:
                for (name, shape), part in zip(self._shapes.items(), parts, strict=True):
                    self.arrays[name] = device.upload(part.reshape(shape))
            del self.arrays[_JOINED]
