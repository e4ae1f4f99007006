"""A graph made ready for one device: its steps, and a plan for each set of shapes."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from rlx_splat.errors import RlxError
from rlx_splat.ir.evaluate import sizes_for
from rlx_splat.ir.graph import Graph
from rlx_splat.ir.node import Node
from rlx_splat.ir.ops.control import DRIVERS
from rlx_splat.ir.ops.conv import CONV_TRANSPOSE, transpose_by_flipping
from rlx_splat.ir.passes import expand, optimize
from rlx_splat.ir.shapes import resolve
from rlx_splat.kernels.arrays import DeviceArray
from rlx_splat.kernels.device import Device
from rlx_splat.kernels.tensor.blas import BlasProduct
from rlx_splat.kernels.tensor.kernel import kernel_for, launch_strictly
from rlx_splat.kernels.tensor.schedule import CpuScheduler, GpuScheduler
from rlx_splat.kernels.tensor.stage import Stage
from rlx_splat.kernels.tensor.terms import Buffer
from rlx_splat.kernels.tensor.trace import MOST_ELEMENTS
from rlx_splat.runtime.batching import in_batches
from rlx_splat.runtime.calls import CALLS
from rlx_splat.runtime.fusion import fuse
from rlx_splat.runtime.lowering import Call, Lowering
from rlx_splat.runtime.packing import Launch, pack
from rlx_splat.symbolic import value_of

if TYPE_CHECKING:
    from rlx_splat.runtime.subgraphs import SubgraphCache

# Tiles and lanes cut windows out as they load them, so a convolution beats a product and a fold.
_DEFINITIONS = {CONV_TRANSPOSE: transpose_by_flipping}
_KEPT_PLANS = 64
_HINT_BASE = 8  # sizes nearest to the same power of this share their kernels

Shapes = tuple[tuple[int, ...], ...]
Step = Callable[[Device, list[Any]], None]


class Plan(NamedTuple):
    """Steps on a list of values, which starts with the leaves and goes on with `rest`."""

    rest: list[DeviceArray | None]
    steps: list[tuple[Step, list[int]]]  # each with the values that are dead after it
    results: Callable[[list[Any]], list[Any]]
    sizes: Mapping[str, int]


class CompiledGraph:
    """Use it only while holding its device."""

    def __init__(
        self, graph: Graph, device: Device, subgraphs: SubgraphCache, passes: bool = True
    ) -> None:
        self._source = graph.rebuild()[0]  # for errors, which name the ops that the caller used
        self.graph = (optimize if passes else expand)(graph, _DEFINITIONS)
        lowering = Lowering(self.graph, passes)
        self._leaves, self._results = lowering.leaves, lowering.results
        self._work = fuse(lowering.work, lowering.results) if passes else lowering.work
        self._constants = {b: device.upload(value) for b, value in lowering.constants.items()}
        self._runners = {
            node: subgraphs.runner(node.op, node.attrs)
            if node.op in DRIVERS
            else CALLS[node.op](node)
            for node in (item.node for item in self._work if isinstance(item, Call))
        }
        self._scheduler = GpuScheduler if device.is_gpu else CpuScheduler
        self._batching = passes and not device.is_gpu
        self._packed = lru_cache(_KEPT_PLANS)(self._pack)
        self._planned = lru_cache(_KEPT_PLANS)(self._plan)

    def run(self, device: Device, leaves: Sequence[DeviceArray]) -> list[DeviceArray]:
        """The graph's roots, in new arrays, given its inputs and parameters in order."""
        rest, steps, results, _ = self.plan_for(leaves)
        values: list[Any] = [*leaves, *rest]
        for step, dead in steps:
            step(device, values)
            for slot in dead:
                values[slot] = None
        return results(values)

    def plan_for(self, leaves: Sequence[DeviceArray]) -> Plan:
        return self._planned(tuple([leaf.shape for leaf in leaves]))

    def steps_for(self, sizes: Mapping[str, int]) -> list[Any]:
        """The launches and calls of a run, given the size of each symbol."""
        hints = (
            (name, _HINT_BASE ** round(math.log(n or 1, _HINT_BASE))) for name, n in sizes.items()
        )
        return self._packed(tuple(sorted(hints)))

    def _pack(self, hints: tuple[tuple[str, int], ...]) -> list[Any]:
        scheduler = self._scheduler(dict(hints))
        work: list[Any] = []
        batched = self._batching and in_batches(self._work, self._results, scheduler.about)
        for item in batched or self._work:
            work += scheduler.schedule(item) if isinstance(item, Stage) else [item]
        return pack(work, self._results, scheduler.about)

    def _plan(self, shapes: Shapes) -> Plan:
        sizes = sizes_for(self._source, shapes)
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
                else planner.product(item)
                if isinstance(item, BlasProduct)
                else planner.launch(item),
                [],
            )
            for item in work
        ]
        last_use = {b: n for n, item in enumerate(work) for b in (*item.reads, *item.writes)}
        for buffer in last_use.keys() - set(self._results):
            steps[last_use[buffer]][1].append(slots[buffer])
        rest = [self._constants.get(buffer) for buffer in others]
        return Plan(rest, steps, planner.picker(self._results, self.graph.roots), sizes)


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

    def product(self, product: BlasProduct) -> Step:
        multiply, (made,) = product.runner(self.sizes), self.allocations(product.writes)
        arrays = [self.slots[buffer] for buffer in (*product.reads, *product.writes)]

        def step(device: Device, values: list[Any]) -> None:
            values[made[0]] = device.empty(*made[1:])
            multiply(*[values[slot].host_view() for slot in arrays])

        return step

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
            launch_strictly(device, kernel, *[values[slot] for slot in arrays], *numbers)

        return step
