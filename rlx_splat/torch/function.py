"""One camera's render of three channels, as an autograd function."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from rlx_splat.kernels.splat.rasterizer import rasterize, rasterize_backward
from rlx_splat.kernels.splat.view import Dialect
from rlx_splat.meta import BACKGROUND, CLIP, META_SIZE, PINHOLE, VIEWMAT
from rlx_splat.params import BackwardParams
from rlx_splat.torch.bridge import on_device, ready, unwrap

_PINHOLE_IN_K = [0, 4, 2, 5]
_split_copy: Any = torch.split_copy  # its stub says that it returns nothing


@dataclass(frozen=True)
class Options:
    params: BackwardParams
    dialect: Dialect
    clip: tuple[float, float]
    depth: bool


class Watcher:
    """Where one camera's screen gradients go, once somebody wants them."""

    take: Callable[[Tensor], None] | None = None


@lru_cache(maxsize=64)
def _meta_parts(clip: tuple[float, float], place: torch.device) -> tuple[Tensor, ...]:
    """Nothing, near and far, black, and meta's places in (viewmat, K, clip, background)."""
    sources = torch.empty(META_SIZE, dtype=torch.int64)
    sources[VIEWMAT] = torch.arange(16)
    sources[PINHOLE] = 16 + torch.tensor(_PINHOLE_IN_K)
    sources[CLIP], sources[BACKGROUND] = torch.arange(25, 27), torch.arange(27, 30)
    constants = torch.tensor([*clip, 0, 0, 0], dtype=torch.float32, device=place)
    return constants[:0], constants[:2], constants[2:], sources.to(place)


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
        place = viewmat.device
        nothing, clip, black, sources = _meta_parts(options.clip, place)
        parts = viewmat.reshape(16), intrinsics.reshape(9), clip
        meta = torch.cat((*parts, black if background is None else background)).take(sources)
        *geometry, colors = map(ready, scene)
        shading = (nothing, colors) if options.dialect.grey_base else (colors, nothing)
        with on_device(place) as device:
            arrays = list(map(device.wrap, (*geometry, *shading)))
            frame = rasterize(
                device, arrays, device.wrap(meta), options.params, options.depth, options.dialect
            )
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*scene)  # so that changing one in place is an error
        ctx.frame, ctx.options, ctx.watcher = frame, options, watcher
        ctx.camera_shapes = viewmat.shape, intrinsics.shape
        # Copies, as callers expect contiguous tensors that they may change.
        rgb, alpha = _split_copy(unwrap(frame.rgba).unsqueeze(0), 3, -1)
        depth = unwrap(frame.depth)[None, ..., None].clone() if frame.depth else None
        assert frame.drawn is not None
        return rgb, alpha, depth, [frame.drawn.records, frame.drawn.boxes, frame.setup.packed]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *seeds: Tensor | None) -> tuple[Tensor | None, ...]:
        d_rgb, d_alpha, d_depth, _ = seeds
        place, frame, take = ctx.saved_tensors[0].device, ctx.frame, ctx.watcher.take
        if d_rgb is None or d_alpha is None:
            zero = _meta_parts(ctx.options.clip, place)[2][:1]
            d_rgb = zero.expand(1, *frame.setup.size, 3) if d_rgb is None else d_rgb
            d_alpha = zero.expand(1, *frame.setup.size, 1) if d_alpha is None else d_alpha
        d_rgba = ready(torch.cat((d_rgb, d_alpha), -1))
        d_depth = None if d_depth is None else ready(d_depth)
        with on_device(place) as device:
            depth_seed = None if d_depth is None else device.wrap(d_depth)
            found = rasterize_backward(device, frame, device.wrap(d_rgba), depth_seed, bool(take))
        gradients = list(map(unwrap, found))
        if take:
            take(gradients[7])
        d_meta, camera = gradients[6], list[Tensor | None]([None] * 3)
        if ctx.needs_input_grad[2]:
            camera[0] = d_meta[VIEWMAT].reshape(ctx.camera_shapes[0])
        if ctx.needs_input_grad[3]:
            d_intrinsics = d_meta.new_zeros(9)
            d_intrinsics[_PINHOLE_IN_K] = d_meta[PINHOLE]
            camera[1] = d_intrinsics.reshape(ctx.camera_shapes[1])
        if ctx.needs_input_grad[4]:
            camera[2] = d_meta[BACKGROUND]
        return None, None, *camera, *gradients[:4], gradients[4 + ctx.options.dialect.grey_base]
