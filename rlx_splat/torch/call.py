"""Checks the arguments of gsplat's call, and renders its cameras and channels in turn."""

import math
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from rlx_splat.checks import check_integer, check_real
from rlx_splat.errors import RlxError
from rlx_splat.kernels.splat.view import Dialect
from rlx_splat.params import BackwardParams, RenderParams
from rlx_splat.scene import SH_COUNTS
from rlx_splat.torch.function import Options, Render, Watcher
from rlx_splat.torch.info import Info

_RENDER_MODES = ("RGB", "D", "ED", "RGB+D", "RGB+ED")
_FOOTPRINTS = {"classic": "ewa", "antialiased": "ewa_antialiased"}


def rasterization(
    means: Tensor,
    quats: Tensor,
    scales: Tensor,
    opacities: Tensor,
    colors: Tensor,
    viewmats: Tensor,
    Ks: Tensor,
    width: int,
    height: int,
    near_plane: float = 0.01,
    far_plane: float = 1e10,
    radius_clip: float = 0.0,
    eps2d: float = 0.3,
    sh_degree: int | None = None,
    packed: bool = True,
    tile_size: int = 16,
    backgrounds: Tensor | None = None,
    render_mode: str = "RGB",
    sparse_grad: bool = False,
    absgrad: bool = False,
    rasterize_mode: str = "classic",
    channel_chunk: int = 32,
    distributed: bool = False,
    camera_model: str = "pinhole",
    segmented: bool = False,
    **others: Any,
) -> tuple[Tensor, Tensor, Info]:
    """Render N splats from C cameras: (..., C, H, W, channels), (..., C, H, W, 1), and meta.

    The arguments are gsplat's. `scales` are standard deviations, and `quats` have w first.
    `colors` is (..., [C,] N, channels), or with `sh_degree`, (..., [C,] N, K, 3). `packed` only
    chooses the layout of meta. `tile_size`, `channel_chunk` and `segmented` change nothing.
    """
    _refuse_unsupported(camera_model, sparse_grad=sparse_grad, distributed=distributed, **others)
    if render_mode not in _RENDER_MODES:
        raise RlxError(f"render_mode must be one of {_RENDER_MODES}, not {render_mode!r}")
    planes = _plain(near_plane), _plain(far_plane)
    options = _options(
        *map(_plain, (width, height, radius_clip, eps2d)),
        *(planes, sh_degree if "RGB" in render_mode else None, rasterize_mode, "D" in render_mode),
    )
    shape = _check_scene(means, quats, scales, opacities, viewmats, Ks)
    if "RGB" in render_mode:
        colors, by_camera = _check_colors(colors, sh_degree, means, shape)
        if backgrounds is not None:
            _check("backgrounds", backgrounds, means, (*shape[:-1], colors.shape[-1]))
        if absgrad and colors.shape[-1] > 3:
            raise RlxError("absgrad is not supported for more than three channels")
    else:
        colors, by_camera, backgrounds = means.detach(), False, None

    batch, cameras = len(shape) - 2, shape[-2]
    scenes = [_split(tensor, batch) for tensor in (means, scales, quats, opacities)]
    shades = _split(colors, batch + by_camera)
    behind = None if backgrounds is None else _split(backgrounds, batch + 1)
    lenses = [(viewmats, Ks)]
    if viewmats.numel() > 16:
        lenses = list(zip(_split(viewmats, batch + 1), _split(Ks, batch + 1), strict=True))
    pictures, alphas, views = [], [], []
    for view, camera in enumerate(lenses):
        scene = [parts[view // cameras] for parts in scenes]
        shade = shades[view if by_camera else view // cameras]
        picture, alpha, seen = _render(
            options, render_mode, camera, behind[view] if behind else None, scene, shade
        )
        pictures.append(picture)
        alphas.append(alpha)
        views.append(seen)
    picture, alpha = _join(pictures, 0), _join(alphas, 0)
    if batch:
        picture, alpha = picture.unflatten(0, shape[:-1]), alpha.unflatten(0, shape[:-1])
    info = Info()
    info.data.update(width=width, height=height, tile_size=tile_size, n_cameras=cameras)
    info.data["n_batches"] = len(views) // cameras
    info.start(views, shape, picture, packed, absgrad)
    return picture, alpha, info


def _render(
    options: Options,
    mode: str,
    camera: tuple[Tensor, Tensor],
    background: Tensor | None,
    scene: list[Tensor],
    colors: Tensor,
) -> tuple[Tensor, Tensor, tuple[Watcher, Any]]:
    """One camera. The rasterizer blends three channels at a time."""
    watcher, channels = Watcher(), colors.shape[-1]
    backgrounds = [None] * -(-channels // 3) if background is None else _in_threes(background)
    passes = [
        Render.apply(options, watcher, *camera, behind, *scene, three)
        for three, behind in zip(_in_threes(colors), backgrounds, strict=True)
    ]
    _, alpha, depth, projected = passes[0]
    parts = []
    if "RGB" in mode:
        parts = [rgb for rgb, *_ in passes]
        if channels % 3:
            parts[-1] = parts[-1][..., : channels % 3].contiguous()
    if "D" in mode:
        parts.append(depth if "ED" in mode else depth * alpha)
    return _join(parts, -1), alpha, (watcher, projected)


def _in_threes(values: Tensor) -> tuple[Tensor, ...]:
    if values.shape[-1] == 3:
        return (values,)
    return torch.nn.functional.pad(values, (0, -values.shape[-1] % 3)).split(3, -1)


def _split(tensor: Tensor, dimensions: int) -> tuple[Tensor, ...]:
    """The tensor's parts along its leading dimensions."""
    return tensor.flatten(0, dimensions - 1).unbind() if dimensions else (tensor,)


def _join(parts: list[Tensor], dimension: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, dimension)


def _plain(value: Any) -> Any:
    """A number, where a data loader may have made a tensor of it."""
    return value.item() if isinstance(value, Tensor) and value.numel() == 1 else value


def _refuse_unsupported(camera_model: str, **options: Any) -> None:
    if camera_model != "pinhole":
        raise RlxError(f"camera_model {camera_model!r} is not supported: undistort the photos")
    for name, value in options.items():
        if value is not None and value is not False and getattr(value, "name", "") != "GLOBAL":
            raise RlxError(f"rasterization does not support {name}")


@lru_cache(maxsize=256)
def _options(
    width: int,
    height: int,
    radius_clip: float,
    eps2d: float,
    planes: tuple[float, float],
    sh_degree: int | None,
    rasterize_mode: str,
    depth: bool,
) -> Options:
    if rasterize_mode not in _FOOTPRINTS:
        raise RlxError(f"rasterize_mode must be classic or antialiased, not {rasterize_mode!r}")
    if sh_degree is not None:
        check_integer("sh_degree", sh_degree, 0, 3)
    check_real("radius_clip", radius_clip, 0)
    check_real("eps2d", eps2d, 0)
    near, far = planes
    check_real("near_plane", near, 0)
    far = min(far, torch.finfo(torch.float32).max)
    check_real("far_plane", far, near)
    params = RenderParams(width, height, _FOOTPRINTS[rasterize_mode])
    dialect = Dialect(True, sh_degree is not None, eps2d, math.floor(radius_clip))
    return Options(BackwardParams(params, sh_band=sh_degree), dialect, (near, far), depth)


def _check(name: str, tensor: Any, means: Tensor, shape: tuple[int, ...] | None = None) -> None:
    if not isinstance(tensor, Tensor) or tensor.dtype != torch.float32:
        found = tensor.dtype if isinstance(tensor, Tensor) else type(tensor).__name__
        raise RlxError(f"{name} must be a float32 tensor, not {found}")
    if tensor.device != means.device:
        raise RlxError(f"{name} is on {tensor.device}, and means is on {means.device}")
    if shape is not None and tensor.shape != shape:
        raise RlxError(f"{name} must have shape {shape}, not {tuple(tensor.shape)}")


def _check_scene(
    means: Tensor, quats: Tensor, scales: Tensor, opacities: Tensor, viewmats: Tensor, Ks: Tensor
) -> tuple[int, ...]:
    """Returns (..., C, N)."""
    _check("means", means, means)
    _check("viewmats", viewmats, means)
    if means.device.type not in ("cpu", "cuda") or means.device.index:
        raise RlxError(
            f"tensors on {means.device} are not supported: use cpu or cuda:0, and choose among "
            "GPUs with CUDA_VISIBLE_DEVICES"
        )
    if means.dim() < 2 or viewmats.dim() != means.dim() + 1 or not viewmats.numel():
        raise RlxError(
            "means must be (..., N, 3) and viewmats (..., C, 4, 4), with at least one camera, not "
            f"{tuple(means.shape)} and {tuple(viewmats.shape)}"
        )
    splats = tuple(means.shape[:-1])
    cameras = (*splats[:-1], viewmats.shape[-3])
    _check("means", means, means, (*splats, 3))
    _check("quats", quats, means, (*splats, 4))
    _check("scales", scales, means, (*splats, 3))
    _check("opacities", opacities, means, splats)
    _check("viewmats", viewmats, means, (*cameras, 4, 4))
    _check("Ks", Ks, means, (*cameras, 3, 3))
    return (*cameras, splats[-1])


def _check_colors(
    colors: Tensor, sh_degree: int | None, means: Tensor, shape: tuple[int, ...]
) -> tuple[Tensor, bool]:
    """The colours as the rasterizer takes them, and whether each camera has its own."""
    _check("colors", colors, means)
    own = 1 if sh_degree is None else 2
    by_camera = colors.dim() == len(shape) + own
    leading = shape if by_camera else tuple(means.shape[:-1])
    least = 1 if sh_degree is None else SH_COUNTS[sh_degree]
    if (
        colors.shape[:-own] != leading
        or colors.shape[-own] < least
        or (sh_degree is not None and colors.shape[-1] != 3)
    ):
        wanted = "channels" if sh_degree is None else f"{least} or more, 3"
        raise RlxError(
            f"colors must have shape ({', '.join(map(str, leading))}, {wanted}), "
            f"not {tuple(colors.shape)}"
        )
    if sh_degree is not None and colors.shape[-2] not in SH_COUNTS:
        colors = colors[..., :least, :]
    return colors, by_camera
