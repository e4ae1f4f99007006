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
def _meta_parts(clip: tuple[float, float], place: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """Near and far, black, and where meta's elements stand in (viewmat, K, clip, background)."""
    sources = torch.empty(META_SIZE, dtype=torch.int64)
    sources[VIEWMAT] = torch.arange(16)
    sources[PINHOLE] = 16 + torch.tensor(_PINHOLE_IN_K)
    sources[CLIP], sources[BACKGROUND] = torch.arange(25, 27), torch.arange(27, 30)
    constants = torch.tensor([*clip, 0, 0, 0], dtype=torch.float32, device=place)
    return constants[:2], constants[2:], sources.to(place)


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
        clip, black, sources = _meta_parts(options.clip, place)
        parts = viewmat.reshape(16), intrinsics.reshape(9), clip
        meta = torch.cat((*parts, black if background is None else background))[sources]
        *geometry, colors = map(ready, scene)
        shading = (meta[:0], colors) if options.dialect.grey_base else (colors, meta[:0])
        with on_device(place) as device:
            arrays = list(map(device.wrap, (*geometry, *shading)))
            frame = rasterize(
                device, arrays, device.wrap(meta), options.params, options.depth, options.dialect
            )
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*scene)  # so that changing one in place is an error
        ctx.frame, ctx.options, ctx.watcher = frame, options, watcher
        ctx.camera_shapes = viewmat.shape, intrinsics.shape
        rgba = unwrap(frame.rgba)[None]
        # Copies, as callers expect contiguous tensors that they may change.
        rgb, alpha = (
            part.clone(memory_format=torch.contiguous_format) for part in rgba.split((3, 1), -1)
        )
        depth = unwrap(frame.depth)[None, ..., None].clone() if frame.depth else None
        assert frame.drawn is not None
        return rgb, alpha, depth, [frame.drawn.records, frame.drawn.boxes, frame.setup.packed]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *seeds: Tensor | None) -> tuple[Tensor | None, ...]:
        d_rgb, d_alpha, d_depth, _ = seeds
        place, frame, take = ctx.saved_tensors[0].device, ctx.frame, ctx.watcher.take
        d_rgba = torch.empty_like(unwrap(frame.rgba))
        d_rgba[None, ..., :3] = 0 if d_rgb is None else d_rgb
        d_rgba[None, ..., 3:] = 0 if d_alpha is None else d_alpha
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
