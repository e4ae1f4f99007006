"""Rendering splats, and its gradient."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, overload

import numpy as np
from numpy.typing import ArrayLike

from rlx_splat.camera import Camera
from rlx_splat.errors import RlxError
from rlx_splat.ir.builder import Builder
from rlx_splat.ir.node import FLOAT32, STATE, Node, Op, Operand, Type
from rlx_splat.ir.shapes import as_shape, common_dtype, require
from rlx_splat.meta import META_SIZE, render_meta
from rlx_splat.params import BackwardParams, RenderParams
from rlx_splat.scene import SCENE_ARRAYS, SH_COUNTS, SplatArrays, scene_shapes
from rlx_splat.symbolic import Dim, Shape, product, symbol

if TYPE_CHECKING:
    from rlx_splat.ir.graph import Graph

_OPERANDS = len(SCENE_ARRAYS) + 1  # and meta


def as_backward_params(params: RenderParams | BackwardParams) -> BackwardParams:
    if isinstance(params, RenderParams):
        return BackwardParams(params)
    if not isinstance(params, BackwardParams):
        raise RlxError(
            f"params must be RenderParams or BackwardParams, not {type(params).__name__}"
        )
    return params


def splat_shapes(count: Dim, sh_count: Dim) -> tuple[Shape, ...]:
    """`scene_shapes`, for sizes that may be symbolic."""
    return scene_shapes(count, sh_count)  # type: ignore[arg-type]


def _image_types(params: BackwardParams, depth: bool) -> list[Type]:
    size = params.render.height, params.render.width
    return [Type((*size, 4), FLOAT32), Type(size, FLOAT32)][: 1 + depth]


def _render_type(*operands: Type, params: BackwardParams, depth: bool) -> list[Type]:
    *arrays, meta = operands
    common_dtype(operands, "f")
    require(meta.shape == (META_SIZE,), f"meta must have shape ({META_SIZE},); see render_meta")
    count, sh = arrays[3].size, arrays[5]
    sh_count = sh.shape[1] if len(sh.shape) == 3 else sh.size // (3 * count) if count != 0 else 1
    require(
        sh_count in SH_COUNTS or not isinstance(sh_count, int),
        f"sh_coeffs must hold 1, 4, 9 or 16 RGB triples for each of {count} splats",
    )
    for name, array, shape in zip(SCENE_ARRAYS, arrays, splat_shapes(count, sh_count), strict=True):
        # A flat array whose length is symbolic is checked once that is known.
        flat = len(array.shape) == 1
        spare = array.size - product(shape)
        require(
            spare == 0 or not isinstance(spare, int) if flat else array.shape == shape,
            f"{name} must have shape {shape} for {count} splats, or be that flattened",
        )
    return [*_image_types(params, depth), STATE]


def _shaped(arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
    count = arrays[3].size
    shapes = scene_shapes(count, arrays[5].size // (3 * count) if count else 1)
    return [array.reshape(shape) for array, shape in zip(arrays, shapes, strict=True)]


def _render_reference(*operands: np.ndarray, params: BackwardParams, depth: bool) -> list[Any]:
    from rlx_splat.reference import render_arrays

    images = render_arrays(_shaped(operands[:-1]), operands[-1], params)
    return [*images[: 1 + depth], None]


def splat_inputs(g: Graph) -> list[Node]:
    """New inputs for the six scene arrays, of any count and SH degree, and for meta."""
    shapes = splat_shapes(symbol("N"), symbol("K"))
    return [*map(g.input, SCENE_ARRAYS, shapes), g.input("meta", META_SIZE)]


def splat_gradients(g: Graph, rgba: Node, seeds: Sequence[Node]) -> list[Node]:
    """All the results of the backward of the render that gave `rgba`."""
    render = rgba.inputs[0]
    frame, params = g.results(render)[-1], render.attrs["params"]
    return g.results(g.apply(BACKWARD, *render.inputs, frame, *seeds, params=params))


def _render_gradient(g: Graph, node: Node, d: list[Node | None]) -> list[Node]:
    rgba = g.results(node)[0]
    seeds = [g.full(rgba.shape, 0) if d[0] is None else d[0]]
    seeds += [d_depth for d_depth in d[1:-1] if d_depth is not None]
    return splat_gradients(g, rgba, seeds)[:_OPERANDS]


def _backward_type(*operands: Type, params: BackwardParams) -> list[Type]:
    seeds = operands[_OPERANDS + 1 :]
    wanted = _image_types(params, depth=True)
    for name, seed, image in zip(("d_rgba", "d_depth"), seeds, wanted, strict=False):
        require(seed == image, f"{name} must be {image}")
    screen = Type((operands[3].size, 4), FLOAT32)
    return [*operands[:_OPERANDS], *[screen] * params.screen_gradients]


def _backward_reference(*operands: np.ndarray, params: BackwardParams) -> list[np.ndarray]:
    from rlx_splat.reference import backward_reference

    if params.screen_gradients:
        raise RlxError("the oracles give no screen_gradients; run the graph on a device")
    *arrays, meta = operands[:_OPERANDS]
    d_rgba, *d_depth = operands[_OPERANDS + 1 :]
    gradients = backward_reference(_shaped(arrays), meta, d_rgba, params, *d_depth)
    return [d.reshape(x.shape) for d, x in zip(gradients, operands, strict=False)]


# Results: rgba, the depth if asked for, and the frame, which holds the sorted lists.
RENDER = Op("gaussian_splat_render", _render_type, _render_reference, _render_gradient)
# Operands: those of the render, its frame, d_rgba and perhaps d_depth. Results: seven gradients,
# and then the screen gradients, if the parameters ask for them.
BACKWARD = Op("gaussian_splat_render_backward", _backward_type, _backward_reference)


class SplatOps(Builder):
    """The six scene arrays may be shaped or flat."""

    def gaussian_splat_render_meta(
        self, camera: Camera, params: RenderParams, background: ArrayLike = (0, 0, 0)
    ) -> Node:
        """A constant `meta`. To move the camera, feed `render_meta(...)` to an input instead."""
        return self.constant(render_meta(camera, as_backward_params(params).render, background))

    @overload
    def gaussian_splat_render(self, *operands: Any, depth: Literal[True]) -> tuple[Node, Node]: ...
    @overload
    def gaussian_splat_render(self, *operands: Any, **named: Any) -> Node: ...
    def gaussian_splat_render(  # type: ignore[misc]
        self,
        positions: Operand,
        scales: Operand,
        rotations: Operand,
        opacities: Operand,
        colors: Operand,
        sh_coeffs: Operand,
        meta: Operand,
        params: RenderParams | BackwardParams,
        *,
        depth: bool = False,
    ) -> Node | tuple[Node, Node]:
        """The (H, W, 4) picture, or with `depth`, that and the (H, W) expected depth."""
        operands = positions, scales, rotations, opacities, colors, sh_coeffs, meta
        images = self.splat_images(operands, params, depth)
        return (images[0], images[1]) if depth else images[0]

    def gaussian_splat_render_backward(
        self,
        positions: Operand,
        scales: Operand,
        rotations: Operand,
        opacities: Operand,
        colors: Operand,
        sh_coeffs: Operand,
        meta: Operand,
        d_loss: Operand,
        params: RenderParams | BackwardParams,
    ) -> Node:
        """The six gradients for the picture's gradient `d_loss`, flattened and joined."""
        g = self.graph
        operands = positions, scales, rotations, opacities, colors, sh_coeffs, meta
        (rgba,), d_loss = self.splat_images(operands, params, depth=False), self.node(d_loss)
        if d_loss.shape == (rgba.size,):
            d_loss = g.reshape(d_loss, rgba.shape)
        *gradients, _ = _render_gradient(g, rgba.inputs[0], [d_loss, None])
        return g.concat([g.reshape(gradient, [gradient.size]) for gradient in gradients])

    def unpack_gaussian_splat_packed_grads(
        self, packed: Operand, count: Dim | str, sh_count: Dim | str
    ) -> SplatArrays[Node]:
        """The six shaped gradients of `count` splats with `sh_count` coefficients a channel."""
        g, packed = self.graph, self.node(packed)
        shapes = splat_shapes(*as_shape([count, sh_count]))
        total = sum(map(product, shapes))
        if packed.shape != (total,):
            raise RlxError(
                f"unpack_gaussian_splat_packed_grads({packed.type}): {count} splats with "
                f"{sh_count} SH coefficients have {total} gradients"
            )
        parts = []
        start: Dim = 0
        for shape in shapes:
            parts.append(g.reshape(g.narrow(packed, 0, start, product(shape)), shape))
            start = start + product(shape)
        return SplatArrays(*parts)

    def splat_images(
        self, operands: Sequence[Operand], params: RenderParams | BackwardParams, depth: bool
    ) -> list[Node]:
        """`gaussian_splat_render` on a list of the six arrays and meta, giving a list."""
        render = self.apply(RENDER, *operands, params=as_backward_params(params), depth=bool(depth))
        return self.results(render)[:-1]
