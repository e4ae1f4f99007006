"""RLX's parity scene: 18 small round splats along a curve."""

import numpy as np

from rlx_splat.camera import Camera
from rlx_splat.params import RenderParams
from rlx_splat.scene import GaussianScene

PARITY_BACKGROUND = (0.1, 0.15, 0.2)


def make_parity_scene() -> GaussianScene:
    """The 18 splats."""
    index = np.arange(18)
    t = index / 17
    return GaussianScene(
        positions=np.column_stack([2 * t - 1, 0.8 * np.sin(0.17 * index), 2 * t - 1]),
        scales=np.full((18, 3), np.log(0.04)),
        rotations=np.tile([1, 0, 0, 0], (18, 1)),
        opacities=0.25 + 0.5 * t,
        colors=np.column_stack([0.2 + 0.7 * t, 0.75 - 0.6 * t, 0.1 + 0.5 * t]),
    )


def parity_camera() -> Camera:
    """The camera that RLX views them with."""
    return Camera.look_at((0, 0, 4), (0, 0, 0), (0, 1, 0), 60, near=0.1, far=20)


def parity_tiny_render_params() -> RenderParams:
    """RLX's settings for them."""
    return RenderParams(width=64, height=64, footprint="ray", radius_scale=1.6)
