"""The camera and the background as one float vector, so that they can be a graph's input."""

import numpy as np
from numpy.typing import ArrayLike

from rlx_splat.camera import Camera
from rlx_splat.checks import check_type, finite_array
from rlx_splat.params import RenderParams

VIEWMAT = slice(0, 16)  # row by row
PINHOLE = slice(16, 20)  # fx, fy, cx, cy
CLIP = slice(20, 22)  # near, far
BACKGROUND = slice(22, 25)
META_SIZE = 25

BLACK = (0, 0, 0)

_FARTHEST = float(np.finfo(np.float32).max)


def render_meta(camera: Camera, params: RenderParams, background: ArrayLike = BLACK) -> np.ndarray:
    """The float32 vector that the splat ops take as `meta`."""
    check_type("camera", camera, Camera)
    check_type("params", params, RenderParams)
    behind = BLACK if background is BLACK else finite_array("background", background, (3,))
    lens = camera.pinhole(params.width, params.height)
    clip = camera.near, min(camera.far, _FARTHEST)
    return np.array([*camera.viewmat.ravel().tolist(), *lens, *clip, *behind], np.float32)
