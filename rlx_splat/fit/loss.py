"""The graph of a training step: render, loss and backward. The loss is one fused op."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from rlx_splat.fit.metrics import blur, ssim_with_slopes
from rlx_splat.ir.graph import Graph
from rlx_splat.ir.node import FLOAT32, INT32, Node, Op, Type
from rlx_splat.ir.ops.splat import splat_gradients, splat_inputs
from rlx_splat.ir.shapes import require
from rlx_splat.kernels.fit import layout
from rlx_splat.params import BackwardParams, RenderParams
from rlx_splat.runtime.calls import CALLS, Runner
from rlx_splat.runtime.session import Executable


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
    d_ssim = blur(by_mean) + 2 * x * blur(by_squares) + y * blur(by_product)
    d_x = known * (l1 * np.sign(x - y) + 2 * l2 * (x - y) - l_ssim * d_ssim)
    return [totals, np.dstack([d_x * gain, -d_x @ background]).astype(rgba.dtype)]


def _loss_runner(node: Node) -> Runner:
    from rlx_splat.kernels.fit.loss import photo_loss

    def run(device: Any, operands: list[Any]) -> Sequence[Any]:
        return photo_loss(device, *operands)

    return run


# Operands: a render over black, a packed photo, and the terms. Results: the totals and d_rgba.
PHOTO_LOSS = Op("photo_loss", _loss_type, _loss_reference)
CALLS[PHOTO_LOSS] = _loss_runner


@lru_cache(maxsize=256)
def step_executable(device: str, width: int, height: int) -> Executable:
    """From the six scene arrays, meta, a photo and the terms, to the loss's totals, the six
    gradients and the gradients on the screen."""
    g = Graph("fit_step")
    params = BackwardParams(RenderParams(width, height), screen_gradients=True)
    operands = splat_inputs(g)
    photo, terms = g.input("photo", (height, width), INT32), g.input("terms", layout.TERMS_SIZE)
    (rgba,) = g.splat_images(operands, params, depth=False)
    totals, d_rgba = g.results(g.apply(PHOTO_LOSS, rgba, photo, terms))
    *gradients, _, d_screen = splat_gradients(g, rgba, [d_rgba])
    g.set_outputs([totals, *gradients, d_screen])
    return Executable(g, device)
