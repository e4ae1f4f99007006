"""The lowering of ops that run by themselves, on whole arrays."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from rlx_splat.ir.node import Node, Op
from rlx_splat.ir.ops import splat

if TYPE_CHECKING:
    from rlx_splat.kernels.device import Device

# Given the device and the operands, returns the results. An array has its node's shape.
Runner: TypeAlias = Callable[["Device", list[Any]], Sequence[Any]]


def _render(node: Node) -> Runner:
    from rlx_splat.kernels.splat.rasterizer import rasterize

    params, depth = node.attrs["params"], node.attrs["depth"]

    def run(device: Device, operands: list[Any]) -> Sequence[Any]:
        frame = rasterize(device, operands[:6], operands[6], params, depth)
        return (frame.rgba, frame.depth, frame) if depth else (frame.rgba, frame)

    return run


def _render_backward(node: Node) -> Runner:
    from rlx_splat.kernels.splat.rasterizer import rasterize_backward

    def run(device: Device, operands: list[Any]) -> Sequence[Any]:
        frame, d_rgba, *d_depth = operands[7:]
        return rasterize_backward(device, frame, d_rgba, d_depth[0] if d_depth else None)

    return run


CALLS: dict[Op, Callable[[Node], Runner]] = {
    splat.RENDER: _render,
    splat.BACKWARD: _render_backward,
}
