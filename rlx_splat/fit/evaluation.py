"""Scoring a scene against photos."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from operator import call
from statistics import fmean

import numpy as np
from numpy.typing import ArrayLike

from rlx_splat.capture import Photo, View
from rlx_splat.checks import finite_array
from rlx_splat.cores import thread_count
from rlx_splat.errors import RlxError
from rlx_splat.io.capture.cache import PhotoCache
from rlx_splat.io.threads import map_ahead
from rlx_splat.kernels.devices import use_device
from rlx_splat.params import RenderParams
from rlx_splat.rendering import DeviceScene, render, to_device
from rlx_splat.scene import GaussianScene

_PIXELS_AT_ONCE = 32_000_000  # showing a picture takes about 100 bytes a pixel

# Given a view's number, the view, and the render and the photo as (H, W, 3) floats.
PictureSink = Callable[[int, View, np.ndarray, np.ndarray], None]


@dataclass(frozen=True)
class ViewScore:
    name: str
    psnr: float
    ssim: float


@dataclass(frozen=True)
class Scores:
    """`psnr` and `ssim` are the means over the views."""

    psnr: float
    ssim: float
    views: list[ViewScore]


def evaluate(
    scene: GaussianScene | DeviceScene,
    views: Sequence[View],
    device: str = "auto",
    background: ArrayLike = (0, 0, 0),
    *,
    on_pictures: PictureSink | None = None,
) -> Scores:
    """Compare renders, clipped to 0..1 and not corrected in any way, with the views' photos.

    Masked pixels are left out, and transparent ones show `background`. `on_pictures` is called on
    other threads.
    """
    if not isinstance(views, Sequence) or not views or not all(isinstance(v, View) for v in views):
        raise RlxError("evaluate needs a list of one or more Views, such as capture.split()[1]")
    behind = finite_array("background", background, (3,)).astype(np.float32)
    resident = scene if isinstance(scene, DeviceScene) else to_device(scene, device)
    device = resident.device if device == "auto" else device

    from rlx_splat.fit.metrics import compare

    largest = max(view.width * view.height for view in views)
    threads = min(thread_count(), max(1, _PIXELS_AT_ONCE // largest))
    scores = []

    def score_each(photos: PhotoCache) -> Iterator[Callable[[], None]]:
        """Score the views in turn, and yield the calls that show their pictures."""
        for number, view in enumerate(views):
            photos.prefetch(range(number, min(number + threads + 1, len(views))))
            params = RenderParams(view.width, view.height)
            rgba = render(resident, view.camera, params, behind, device, on_device=True)
            photo = photos.get(number)
            with use_device(device) as held:
                if found := compare(held, rgba, photo, behind):
                    scores.append(ViewScore(view.name, *found))
            if on_pictures:
                yield partial(show, on_pictures, number, photo, rgba.numpy())

    def show(sink: PictureSink, number: int, photo: Photo, rgba: np.ndarray) -> None:
        taken = photo.pixels / np.float32(255)
        expected = taken[..., :3] + (1 - taken[..., 3:]) * behind
        sink(number, views[number], rgba[..., :3].clip(0, 1), expected)

    with PhotoCache(views, 5 * largest * (threads + 1)) as photos:
        list(map_ahead(call, score_each(photos), threads))
    if not scores:
        raise RlxError("the masks hide every pixel of the photos that are scored")
    return Scores(fmean(s.psnr for s in scores), fmean(s.ssim for s in scores), scores)
