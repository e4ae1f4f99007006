"""The oracles' entry points: they check their arguments and run the stages in turn."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal, overload

import numpy as np
from numpy.typing import ArrayLike

from rlx_splat.camera import Camera
from rlx_splat.checks import check_type, finite_array, real_array
from rlx_splat.errors import RlxError
from rlx_splat.meta import META_SIZE, render_meta
from rlx_splat.params import BackwardParams, RenderParams
from rlx_splat.reference.blending import MAX_ALPHA, Blend, layers
from rlx_splat.reference.footprints import Footprint, make_footprint
from rlx_splat.reference.splats import CameraSplats, SplatGradients
from rlx_splat.reference.view import View
from rlx_splat.scene import SCENE_ARRAYS, SH_COUNTS, GaussianScene, host_scene, scene_shapes

# A splat that is flat beyond float64's range has no ray footprint, and is not an error.
_quietly = np.errstate(divide="ignore", over="ignore", invalid="ignore")


@overload
def render_reference(
    scene: GaussianScene,
    camera: Camera,
    params: RenderParams,
    background: ArrayLike = ...,
    *,
    depth: Literal[False] = ...,
) -> np.ndarray: ...


@overload
def render_reference(
    scene: GaussianScene,
    camera: Camera,
    params: RenderParams,
    background: ArrayLike = ...,
    *,
    depth: Literal[True],
) -> tuple[np.ndarray, np.ndarray]: ...


def render_reference(
    scene: GaussianScene,
    camera: Camera,
    params: RenderParams,
    background: ArrayLike = (0, 0, 0),
    *,
    depth: bool = False,
) -> np.ndarray | tuple[np.ndarray, np.ndarray]:
    """The (H, W, 4) float64 picture, or with `depth`, that and the (H, W) expected depth.

    The camera is rounded to float32 first, so that the input is exactly that of a device.
    """
    scene = host_scene(scene)
    check_type("camera", camera, Camera)
    meta = render_meta(camera.relative_to(scene.origin), params, background)
    images = render_arrays(scene.arrays(), meta, params.for_scene(scene.antialiased))
    return images if depth else images[0]


@_quietly
def render_arrays(
    arrays: Sequence[ArrayLike], meta: ArrayLike, params: BackwardParams | RenderParams
) -> tuple[np.ndarray, np.ndarray]:
    """(rgba, depth) for the six scene arrays, shaped or flat, without rounding them to float32.

    With `BackwardParams`, this is the function that `backward_reference` differentiates.
    """
    options = _options(params)
    view, splats, footprint = _prepare(arrays, meta, options)
    stack = layers(footprint, options.render)
    blend = Blend(stack, _values(splats), view.background, options.render)
    shape = options.render.height, options.render.width
    return blend.rgba.reshape(*shape, 4), blend.depth.reshape(shape)


@_quietly
def backward_reference(
    arrays: Sequence[ArrayLike],
    meta: ArrayLike,
    d_rgba: ArrayLike,
    params: BackwardParams | RenderParams,
    d_depth: ArrayLike | None = None,
) -> tuple[np.ndarray, ...]:
    """The gradients of the six scene arrays, shaped, and then that of `meta`, all in float64.

    Skips and stops are held fixed, and nothing passes through an active clamp. So near, far and
    the last row of the view matrix get zero, as does a splat that is not drawn.
    """
    options = _options(params)
    shape = options.render.height, options.render.width
    clip = options.loss_grad_clip or math.inf
    d_rgba = _shaped("d_rgba", d_rgba, (*shape, 4)).clip(-clip, clip)
    d_depth = _shaped("d_depth", np.zeros(shape) if d_depth is None else d_depth, shape)
    d_depth = d_depth.clip(-clip, clip)

    view, splats, footprint = _prepare(arrays, meta, options)
    stack = list(layers(footprint, options.render))
    blend = Blend(stack, _values(splats), view.background, options.render)

    d_meta = np.zeros(META_SIZE)
    d_view, d_splats = View(d_meta), SplatGradients.zeros(len(splats))
    d_values, d_opacities, d_background = blend.backward(
        stack, footprint, d_rgba.reshape(-1, 4), d_depth.ravel()
    )
    d_view.background += d_background
    d_splats.colors += d_values[:, :3]
    d_splats.centres[:, 2] += d_values[:, 3]
    footprint.backward(d_opacities, d_splats, d_view)
    return *splats.backward(d_splats, d_view), d_meta


def backward_host_slices(
    positions: ArrayLike,
    scales: ArrayLike,
    rotations: ArrayLike,
    opacities: ArrayLike,
    colors: ArrayLike,
    sh_coeffs: ArrayLike,
    meta: ArrayLike,
    d_loss: ArrayLike,
    params: BackwardParams,
) -> np.ndarray:
    """The gradients of the six arrays, in this order, packed into one float64 vector.

    `d_loss` is the gradient for the (H, W, 4) picture. Every array may be shaped or flat.
    """
    arrays = positions, scales, rotations, opacities, colors, sh_coeffs
    *gradients, _ = backward_reference(arrays, meta, d_loss, params)
    return np.concatenate([gradient.ravel() for gradient in gradients])


@_quietly
def borderline_pixels(
    arrays: Sequence[ArrayLike],
    meta: ArrayLike,
    params: BackwardParams | RenderParams,
    margin: float,
) -> np.ndarray:
    """An (H, W) mask of the pixels where a skip, a stop or the alpha clamp is a close call.

    There, some alpha or transmittance is within the fraction `margin` of its threshold. The
    gradient jumps at a threshold, so two correct programs may disagree at such a pixel.
    """
    options = _options(params)
    render = options.render
    _, _, footprint = _prepare(arrays, meta, options)
    lenient = replace(
        render,
        alpha_cutoff=render.alpha_cutoff * (1 - margin),
        transmittance_threshold=render.transmittance_threshold * (1 - margin),
    )
    close = np.zeros(render.height * render.width, bool)
    for splat, pixels, alpha, transmittance in layers(footprint, lenient):
        doubtful = alpha < render.alpha_cutoff * (1 + margin)
        doubtful |= transmittance < render.transmittance_threshold * (1 + margin)
        if footprint.opacities[splat] > MAX_ALPHA * (1 - margin):
            rows, columns = np.divmod(pixels, render.width)
            falloff = np.exp(-0.5 * footprint.q(splat, np.array([columns, rows]) + 0.5))
            doubtful |= abs(footprint.opacities[splat] * falloff - MAX_ALPHA) < margin
        close[pixels[doubtful]] = True
    return close.reshape(render.height, render.width)


def _options(params: BackwardParams | RenderParams) -> BackwardParams:
    return params if isinstance(params, BackwardParams) else BackwardParams(params)


def _prepare(
    arrays: Sequence[ArrayLike], meta: ArrayLike, options: BackwardParams
) -> tuple[View, CameraSplats, Footprint]:
    """Everything that comes before blending."""
    view = View(finite_array("meta", meta, (META_SIZE,)))
    if np.linalg.det(view.linear) == 0:
        raise RlxError("the view matrix in meta cannot be inverted")
    splats = CameraSplats(_scene_arrays(arrays), view, options)
    return view, splats, make_footprint(splats, view, options.render)


def _values(splats: CameraSplats) -> np.ndarray:
    """What is blended: red, green, blue and z."""
    return np.column_stack([splats.colors, splats.centres[:, 2]])


def _scene_arrays(arrays: Sequence[ArrayLike]) -> list[np.ndarray]:
    """The six arrays, shaped and in float64."""
    if len(arrays) != len(SCENE_ARRAYS):
        raise RlxError(
            f"a scene has the arrays {', '.join(SCENE_ARRAYS)}, not {len(arrays)} arrays"
        )
    named = {
        name: real_array(name, array, np.float64)
        for name, array in zip(SCENE_ARRAYS, arrays, strict=True)
    }
    count, sh = named["opacities"].size, named["sh_coeffs"]
    sh_count = sh.shape[1] if sh.ndim == 3 else sh.size // (3 * count) if count else 1
    if sh_count not in SH_COUNTS:
        raise RlxError(
            f"sh_coeffs must hold 1, 4, 9 or 16 RGB coefficients for each of {count} splats, "
            f"but has shape {sh.shape}"
        )
    shapes = zip(SCENE_ARRAYS, scene_shapes(count, sh_count), strict=True)
    return [_shaped(name, named[name], shape) for name, shape in shapes]


def _shaped(name: str, value: ArrayLike, shape: tuple[int, ...]) -> np.ndarray:
    """`value` in float64 and in `shape`, which it must have already unless it is flat."""
    array = real_array(name, value, np.float64)
    if array.shape not in (shape, (math.prod(shape),)):
        raise RlxError(f"{name} must have shape {shape}, or be that flattened, not {array.shape}")
    return array.reshape(shape)
