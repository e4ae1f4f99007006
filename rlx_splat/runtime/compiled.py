"""A graph made ready for one device: its steps, and a plan for each set of shapes."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from rlx_splat.errors import RlxError
from rlx_splat.ir.evaluate import sizes_for
from rlx_splat.ir.graph import Graph
from rlx_splat.ir.node import Node
from rlx_splat.ir.passes import optimize
from rlx_splat.ir.shapes import resolve
from rlx_splat.kernels.arrays import DeviceArray
from rlx_splat.kernels.device import Device
from rlx_splat.kernels.tensor.kernel import kernel_for
from rlx_splat.kernels.tensor.schedule import Scheduler
from rlx_splat.kernels.tensor.stage import Stage
from rlx_splat.kernels.tensor.terms import Buffer
from rlx_splat.kernels.tensor.trace import MOST_ELEMENTS
from rlx_splat.runtime.calls import CALLS
from rlx_splat.runtime.fusion import fuse
from rlx_splat.runtime.lowering import Call, Lowering
from rlx_splat.runtime.packing import Launch, pack
from rlx_splat.symbolic import value_of

_KEPT_PLANS = 64
_HINT_BASE = 8  # sizes nearest to the same power of this share their kernels

Shapes = tuple[tuple[int, ...], ...]
Step = Callable[[Device, list[Any]], None]


class Plan(NamedTuple):
    """Steps on a list of values, which starts with the leaves and goes on with `rest`."""

    rest: list[DeviceArray | None]
    steps: list[tuple[Step, list[int]]]  # each with the values that are dead after it
    results: Callable[[list[Any]], list[Any]]


class CompiledGraph:
    """Use it only while holding its device."""

    def __init__(self, graph: Graph, device: Device) -> None:
        self.graph = optimize(graph)
        lowering = Lowering(self.graph)
        self._leaves, self._results = lowering.leaves, lowering.results
        self._work = fuse(lowering.work, lowering.results)
        self._constants = {b: device.upload(value) for b, value in lowering.constants.items()}
        self._runners = {
            c.node: CALLS[c.node.op](c.node) for c in self._work if isinstance(c, Call)
        }
        self._is_gpu = device.is_gpu
        self._packed = lru_cache(_KEPT_PLANS)(self._pack)
        self._planned = lru_cache(_KEPT_PLANS)(self._plan)

    def run(self, device: Device, leaves: Sequence[DeviceArray]) -> list[DeviceArray]:
        """The graph's roots, in new arrays, given its inputs and parameters in order."""
        rest, steps, results = self._planned(tuple([leaf.shape for leaf in leaves]))
        values: list[Any] = [*leaves, *rest]
        for step, dead in steps:
            step(device, values)
            for slot in dead:
                values[slot] = None
        return results(values)

    def steps_for(self, sizes: Mapping[str, int]) -> list[Any]:
        """The launches and calls of a run, given the size of each symbol."""
        hints = (
            (name, _HINT_BASE ** round(math.log(n or 1, _HINT_BASE))) for name, n in sizes.items()
        )
        return self._packed(tuple(sorted(hints)))

    def _pack(self, hints: tuple[tuple[str, int], ...]) -> list[Any]:
        scheduler = Scheduler(self._is_gpu, dict(hints))
        work: list[Any] = []
        for item in self._work:
            work += scheduler.schedule(item) if isinstance(item, Stage) else [item]
        return pack(work, self._results, scheduler.about)

    def _plan(self, shapes: Shapes) -> Plan:
        sizes = sizes_for(self.graph, shapes)
        work = self.steps_for(sizes)
        written = [buffer for item in work for buffer in item.writes]
        others = list(dict.fromkeys([*self._constants, *written]))
        slots = {buffer: slot for slot, buffer in enumerate([*self._leaves, *others])}
        planner = _Planner(sizes, slots, dict(zip(self._leaves, shapes, strict=True)))
        planner.shapes.update({buffer: array.shape for buffer, array in self._constants.items()})
        for buffer, root in zip(self._results, self.graph.roots, strict=True):
            planner.shapes[buffer] = resolve(root.shape, sizes)
        steps: list[tuple[Step, list[int]]] = [
            (
                planner.call(item, self._runners[item.node])
                if isinstance(item, Call)
                else planner.launch(item),
                [],
            )
            for item in work
        ]
        last_use = {b: n for n, item in enumerate(work) for b in (*item.reads, *item.writes)}
        for buffer in last_use.keys() - set(self._results):
            steps[last_use[buffer]][1].append(slots[buffer])
        rest = [self._constants.get(buffer) for buffer in others]
        return Plan(rest, steps, planner.picker(self._results, self.graph.roots))


class _Planner(NamedTuple):
    """Makes steps, with every size and slot worked out beforehand."""

    sizes: Mapping[str, int]
    slots: Mapping[Buffer, int]
    shapes: dict[Buffer, tuple[int, ...]]  # of the array that holds each buffer

    def picker(self, buffers: Sequence[Buffer], nodes: Sequence[Node]) -> Callable[[list], list]:
        """A function that picks these buffers from the values, shaped like the nodes."""
        slots = [self.slots[buffer] for buffer in buffers]
        wanted = [resolve(node.shape, self.sizes) for node in nodes]
        if wanted == [self.shapes[buffer] for buffer in buffers]:
            return lambda values: [values[slot] for slot in slots]
        return lambda values: [
            values[slot].reshape(shape) if shape != self.shapes[buffer] else values[slot]
            for slot, shape, buffer in zip(slots, wanted, buffers, strict=True)
        ]

    def call(self, call: Call, run: Callable) -> Step:
        operands = self.picker(call.reads, call.node.inputs)
        targets = [self.slots[buffer] for buffer in call.writes]
        for buffer, type in zip(call.writes, call.node.types, strict=True):
            self.shapes[buffer] = resolve(type.shape, self.sizes)

        def step(device: Device, values: list[Any]) -> None:
            for slot, value in zip(targets, run(device, operands(values)), strict=True):
                values[slot] = value

        return step

    def allocations(self, buffers: Sequence[Buffer]) -> list[tuple[int, tuple[int, ...], np.dtype]]:
        for buffer in buffers:
            self.shapes.setdefault(buffer, (value_of(buffer.size, self.sizes),))
        return [(self.slots[buffer], self.shapes[buffer], buffer.dtype) for buffer in buffers]

    def launch(self, launch: Launch) -> Step:
        spans = [dim for stage in launch.program.stages for dim in (stage.size, stage.depth)]
        spans += [buffer.size for buffer in launch.arguments]
        if (largest := max(value_of(dim, self.sizes) for dim in spans)) > MOST_ELEMENTS:
            raise RlxError(
                f"a tensor op spans {largest:,} elements, and the limit is {MOST_ELEMENTS:,}; "
                "use a smaller batch"
            )
        kernel, made = kernel_for(launch.program), self.allocations(launch.writes)
        arrays = [self.slots[buffer] for buffer in launch.arguments]
        numbers = [self.sizes[name] for name in launch.program.sizes]

        def step(device: Device, values: list[Any]) -> None:
            for slot, shape, dtype in made:
                values[slot] = device.empty(shape, dtype)
            device.launch(kernel, *[values[slot] for slot in arrays], *numbers)

        return step
