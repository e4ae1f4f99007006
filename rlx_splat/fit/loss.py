"""The graph of a training step: the render, a fused loss, and the backward of the blend."""

from functools import lru_cache

import numpy as np
from scipy import ndimage

from rlx_splat.errors import RlxError
from rlx_splat.ir.graph import Graph
from rlx_splat.ir.node import FLOAT32, INT32, STATE, Op, Type
from rlx_splat.ir.ops.splat import splat_inputs
from rlx_splat.ir.shapes import require
from rlx_splat.kernels.fit import layout
from rlx_splat.kernels.fit.layout import SSIM_C1, SSIM_C2, SSIM_RADIUS, SSIM_SIGMA
from rlx_splat.kernels.fit.loss import photo_loss
from rlx_splat.kernels.splat.rasterizer import blend_moments
from rlx_splat.params import BackwardParams, RenderParams
from rlx_splat.runtime.calls import CALLS
from rlx_splat.runtime.session import Executable


def _blur(picture: np.ndarray) -> np.ndarray:
    """SSIM's window on an (H, W, C) picture, with zeros beyond its edges."""
    return ndimage.gaussian_filter(
        picture, SSIM_SIGMA, mode="constant", radius=SSIM_RADIUS, axes=(0, 1)
    )


def ssim_with_slopes(x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, ...]:
    """SSIM at each pixel, and its derivatives by the blurred x, x^2 + y^2 and x y."""
    mean_x, mean_y = _blur(x), _blur(y)
    squares, product = mean_x**2 + mean_y**2, mean_x * mean_y
    light, structure = 2 * product + SSIM_C1, 2 * (_blur(x * y) - product) + SSIM_C2
    energy, spread = squares + SSIM_C1, _blur(x * x + y * y) - squares + SSIM_C2
    ssim = light * structure / (energy * spread)
    by_mean = 2 * mean_y * (structure - light) / (energy * spread)
    by_mean -= 2 * mean_x * ssim * (1 / energy - 1 / spread)
    return ssim, by_mean, -ssim / spread, 2 * light / (energy * spread)


def _loss_type(rgba: Type, photo: Type, terms: Type) -> list[Type]:
    require(photo.dtype == INT32 and rgba.shape == (*photo.shape, 4), "the sizes must match")
    require(terms == Type((layout.TERMS_SIZE,), FLOAT32), "terms must be the loss's terms")
    return [Type((layout.TOTAL_ROWS, layout.TOTAL_PARTS), FLOAT32), rgba]


def _loss_reference(rgba: np.ndarray, photo: np.ndarray, terms: np.ndarray) -> list[np.ndarray]:
    background, gain = terms[layout.BACKGROUND], terms[layout.GAIN]
    known = (photo != layout.UNKNOWN_PIXEL)[..., None]
    taken = photo[..., None].view(np.uint8) / 255
    x = known * (gain * rgba[..., :3] + (1 - rgba[..., 3:]) * background)
    y = known * (taken[..., :3] + (1 - taken[..., 3:]) * background)
    l1, l2, l_ssim = terms[layout.WEIGHTS] / x.size
    ssim, by_mean, by_squares, by_product = ssim_with_slopes(x, y)
    totals = np.zeros((layout.TOTAL_ROWS, layout.TOTAL_PARTS), rgba.dtype)
    totals[layout.LOSS, 0] = (l1 * abs(x - y) + l_ssim * (1 - ssim)).sum()
    totals[layout.SHORTFALL, 0] = (y - x).sum(axis=(0, 1))
    totals[layout.BRIGHTNESS, 0] = x.sum(axis=(0, 1))
    d_ssim = _blur(by_mean) + 2 * x * _blur(by_squares) + y * _blur(by_product)
    d_x = known * (l1 * np.sign(x - y) + 2 * l2 * (x - y) - l_ssim * d_ssim)
    return [totals, np.dstack([d_x * gain, -d_x @ background]).astype(rgba.dtype)]


def _no_reference(*operands: object) -> None:
    raise RlxError("the oracles give no moments; run the graph on a device")


# Operands: a render over black, a packed photo, and the terms. Results: the totals and d_rgba.
PHOTO_LOSS = Op("photo_loss", _loss_type, _loss_reference)
CALLS[PHOTO_LOSS] = lambda node: lambda device, operands: photo_loss(device, *operands)
# The first half of the render's backward, from its frame and d_rgba. `adam.descend` does the rest.
BLEND_BACKWARD = Op("gaussian_splat_blend_backward", lambda frame, d_rgba: [STATE], _no_reference)
CALLS[BLEND_BACKWARD] = lambda node: lambda device, operands: [blend_moments(device, *operands)]


@lru_cache(maxsize=256)
def step_executable(device: str, width: int, height: int, least_light: float) -> Executable:
    """From the six scene arrays, meta, a photo and the terms, to the totals and the moments."""
    g = Graph("fit_step")
    render = RenderParams(width, height, transmittance_threshold=least_light)
    params = BackwardParams(render, screen_gradients=True)
    operands = splat_inputs(g)
    photo, terms = g.input("photo", (height, width), INT32), g.input("terms", layout.TERMS_SIZE)
    (rgba,) = g.splat_images(operands, params, depth=False)
    totals, d_rgba = g.results(g.apply(PHOTO_LOSS, rgba, photo, terms))
    frame = g.results(rgba.inputs[0])[-1]
    g.set_outputs([totals, *g.results(g.apply(BLEND_BACKWARD, frame, d_rgba))])
    return Executable(g, device)
