"""The products and convolutions that `graphs.py` times, for a graph and for PyTorch."""

from collections.abc import Callable
from typing import Any, NamedTuple

import rlx_splat as rs


class Workload(NamedTuple):
    shapes: tuple[tuple[int, ...], ...]
    ours: Callable[..., rs.Node]  # of a graph and its inputs
    theirs: Callable[..., Any]  # of the torch module and tensors
    backward: bool = False  # time the two gradients, and not the result

    def graph(self) -> rs.Graph:
        g = rs.Graph()
        inputs = [g.input(f"x{n}", shape) for n, shape in enumerate(self.shapes)]
        g.set_outputs([self.ours(g, *inputs)])
        if self.backward:
            g = rs.grad(g, inputs)
            g.set_outputs(g.outputs[1:])
        return g


def matmul(rows: int, depth: int, columns: int, *batch: int) -> Workload:
    shapes = (*batch, rows, depth), (*batch, depth, columns)
    return Workload(shapes, rs.Graph.matmul, lambda torch, a, b: a @ b)


def conv(
    image: tuple[int, ...], filters: int, side: int, backward: bool = False, **options: int
) -> Workload:
    options = {"padding": side // 2, **options}
    weights = filters, image[1] // options.get("groups", 1), side, side
    return Workload(
        (image, weights),
        lambda g, x, w: g.conv(x, w, **options),
        lambda torch, x, w: torch.nn.functional.conv2d(x, w, **options),
        backward,
    )


WORKLOADS = {
    "matmul 4096^3": matmul(4096, 4096, 4096),
    "matmul 1024^3": matmul(1024, 1024, 1024),
    "matmul 1023x1025x1027": matmul(1023, 1025, 1027),
    "matmul 256^3": matmul(256, 256, 256),
    "matmul 33x47x29": matmul(33, 47, 29),
    "matmul 1x4096x4096": matmul(1, 4096, 4096),
    "matmul 4096x4096x1": matmul(4096, 4096, 1),
    "matmul 16x4096x4096": matmul(16, 4096, 4096),
    "matmul 4096x16x4096": matmul(4096, 16, 4096),
    "matmul 64x65536x64": matmul(64, 65536, 64),
    "matmul 1000000x32x3": matmul(1000000, 32, 3),
    "matmul 96 of 128x64x128": matmul(128, 64, 128, 96),
    "conv 3x3 32x64x56x56": conv((32, 64, 56, 56), 64, 3),
    "conv 3x3 32x64x56x56 backward": conv((32, 64, 56, 56), 64, 3, backward=True),
    "conv 3x3 32x256x14x14": conv((32, 256, 14, 14), 256, 3),
    "conv 3x3 5x19x37x41": conv((5, 19, 37, 41), 23, 3),
    "conv 3x3 1x3x1080x1920": conv((1, 3, 1080, 1920), 3, 3),
    "conv 3x3 depthwise": conv((32, 128, 56, 56), 128, 3, groups=128),
    "conv 7x7 stride 2": conv((32, 3, 224, 224), 64, 7, stride=2),
    "conv 1x1 32x256x28x28": conv((32, 256, 28, 28), 64, 1),
}
