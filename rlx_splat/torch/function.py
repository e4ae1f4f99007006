"""One camera's render of three channels, as an autograd function."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from rlx_splat.kernels.splat import tensors
from rlx_splat.kernels.splat.rasterizer import rasterize, rasterize_backward
from rlx_splat.kernels.splat.view import Dialect
from rlx_splat.meta import BACKGROUND, META_SIZE, PINHOLE, VIEWMAT
from rlx_splat.params import BackwardParams
from rlx_splat.torch.bridge import on_device, ready, unwrap


@dataclass(frozen=True)
class Options:
    params: BackwardParams
    dialect: Dialect
    clip: tuple[float, float]
    depth: bool


class Watcher:
    """Where one camera's screen gradients go, once somebody wants them."""

    take: Callable[[Tensor], None] | None = None


class Render(torch.autograd.Function):
    """Gives RGB, alpha and expected depth, each (1, H, W, channels), then the projected splats."""

    @staticmethod
    def forward(
        ctx: Any,
        options: Options,
        watcher: Watcher,
        viewmat: Tensor,
        intrinsics: Tensor,
        background: Tensor | None,
        *scene: Tensor,  # means, scales, quats, opacities, and colours or SH
    ) -> tuple[Any, ...]:
        black = background is None
        given = viewmat, intrinsics, viewmat if background is None else background, *scene
        given = tuple(map(ready, given))
        with on_device(viewmat.device) as device:
            arrays = list(map(device.wrap, given))
            meta = device.empty((META_SIZE,))
            device.launch(tensors.make_meta, *arrays[:3], black, *options.clip, meta)
            arrays.insert(8 - options.dialect.grey_base, device.empty((0,)))
            frame = rasterize(
                device, arrays[3:], meta, options.params, options.depth, options.dialect
            )
            # Copies, as callers expect contiguous tensors that they may change.
            height, width = frame.setup.size
            rgb, alpha = device.tensor((1, height, width, 3)), device.tensor((1, height, width, 1))
            device.launch(tensors.split_picture, frame.rgba, frame.rgba.size, rgb, alpha)
            depth = None
            if frame.depth:
                depth = device.tensor(alpha.shape)
                device.launch(tensors.copy, frame.depth, depth.size, depth)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*scene)  # so that changing one in place is an error
        ctx.kept = frame, options, watcher, arrays[0].shape, arrays[1].shape
        assert frame.drawn is not None
        projected = [frame.drawn.records, frame.drawn.boxes, frame.setup.packed]
        return unwrap(rgb), unwrap(alpha), depth and unwrap(depth), projected

    @staticmethod
    def backward(ctx: Any, *seeds: Tensor | None) -> Any:
        return (_guarded_backward if torch.is_grad_enabled() else _backward)(ctx, *seeds)


def _backward(ctx: Any, *seeds: Tensor | None) -> tuple[Tensor | None, ...]:
    frame, options, watcher, viewmat_shape, intrinsics_shape = ctx.kept
    take, given = watcher.take, [None if seed is None else ready(seed) for seed in seeds[:3]]
    with on_device(ctx.saved_tensors[0].device) as device:
        d_rgb, d_alpha, d_depth = [None if seed is None else device.wrap(seed) for seed in given]
        d_rgba = device.empty(frame.rgba.shape)
        device.launch(
            tensors.join_picture,
            *(d_rgba, d_rgba.size, d_rgb or d_rgba, d_alpha or d_rgba),
            (d_rgb is not None, d_alpha is not None),
        )
        found = rasterize_backward(device, frame, d_rgba, d_depth, bool(take), device.tensor)
    gradients = list(map(unwrap, found))
    if take:
        take(gradients[7])
    d_meta, camera = gradients[6], list[Tensor | None]([None] * 3)
    needed = ctx.needs_input_grad
    if needed[2]:
        camera[0] = d_meta[VIEWMAT].reshape(viewmat_shape)
    if needed[3]:
        d_intrinsics = d_meta.new_zeros(9)
        d_intrinsics[list(tensors.PINHOLE_IN_K)] = d_meta[PINHOLE]
        camera[1] = d_intrinsics.reshape(intrinsics_shape)
    if needed[4]:
        camera[2] = d_meta[BACKGROUND]
    return None, None, *camera, *gradients[:4], gradients[4 + options.dialect.grey_base]


_guarded_backward = once_differentiable(_backward)
