"""Scoring a scene against photos."""

from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from statistics import fmean

import numpy as np
from numpy.typing import ArrayLike

from rlx_splat.capture import View
from rlx_splat.checks import finite_array
from rlx_splat.errors import RlxError
from rlx_splat.fit.metrics import compare
from rlx_splat.io.capture.cache import thread_count
from rlx_splat.params import RenderParams
from rlx_splat.rendering import DeviceScene, render, to_device
from rlx_splat.scene import GaussianScene

_PIXELS_AT_ONCE = 16_000_000  # scoring takes about 200 bytes a pixel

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

    def score(number: int, view: View, rgba: np.ndarray) -> ViewScore | None:
        photo = view.load()
        taken = photo.pixels / np.float32(255)
        drawn, expected = rgba[..., :3].clip(0, 1), taken[..., :3] + (1 - taken[..., 3:]) * behind
        if on_pictures:
            on_pictures(number, view, drawn, expected)
        known = np.ones(taken.shape[:2], bool) if photo.mask is None else photo.mask
        return ViewScore(view.name, *compare(drawn, expected, known)) if known.any() else None

    largest = max(view.width * view.height for view in views)
    threads = min(thread_count(), max(1, _PIXELS_AT_ONCE // largest))
    waiting: deque[Future[ViewScore | None]] = deque()
    results = []
    with ThreadPoolExecutor(threads, "rlx-splat-scores") as pool:
        for number, view in enumerate(views):
            params = RenderParams(view.width, view.height)
            rgba = render(resident, view.camera, params, behind, device)
            waiting.append(pool.submit(score, number, view, rgba))
            if len(waiting) > threads:
                results.append(waiting.popleft().result())
        results += [future.result() for future in waiting]
    scores = [each for each in results if each]
    if not scores:
        raise RlxError("the masks hide every pixel of the photos that are scored")
    return Scores(fmean(s.psnr for s in scores), fmean(s.ssim for s in scores), scores)
