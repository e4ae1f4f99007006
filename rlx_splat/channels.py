"""A render's colour, depth or alpha, as a picture to look at."""

from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from rlx_splat.camera import Camera
from rlx_splat.params import RenderParams
from rlx_splat.rendering import DeviceScene, render
from rlx_splat.scene import GaussianScene

Channel = Literal["color", "rgba", "depth", "alpha"]

_NEAR_TO_FAR = np.array([(1, 0.95, 0.6), (0.95, 0.5, 0.2), (0.6, 0.15, 0.45), (0.12, 0.08, 0.35)])


def render_channel(
    scene: GaussianScene | DeviceScene,
    camera: Camera,
    params: RenderParams,
    background: ArrayLike,
    device: str,
    channel: Channel,
    *,
    exact: bool = False,
) -> np.ndarray:
    """Floats from 0 to 1: RGB, RGBA with straight alpha and no background, or grey for alpha.

    Depth runs from light (near) to dark (far), or with `exact`, is the distance along z itself.
    """
    if channel == "depth":
        rgba, depth = render(scene, camera, params, background, device, depth=True)
        return depth if exact else _shade_depth(depth, rgba[..., 3])
    if channel == "rgba":
        rgba = render(scene, camera, params, (0, 0, 0), device)
        rgba[..., :3] /= np.maximum(rgba[..., 3:], 1e-6)
        return rgba
    rgba = render(scene, camera, params, background, device)
    return rgba[..., 3] if channel == "alpha" else rgba[..., :3]


def _shade_depth(depth: np.ndarray, alpha: np.ndarray) -> np.ndarray:
    solid = depth[alpha > alpha.max() / 2]
    if not solid.size:
        return np.zeros((*depth.shape, 3), np.float32)
    near, far = np.percentile(np.log(solid[:: 1 + solid.size // 20_000]), (1, 99))
    shares = (np.log(np.maximum(depth, solid.min())) - near) / max(far - near, 1e-6)
    stops = np.linspace(0, 1, len(_NEAR_TO_FAR))
    palette = np.column_stack([np.interp(np.arange(256) / 255, stops, c) for c in _NEAR_TO_FAR.T])
    return palette.astype(np.float32)[(255 * shares.clip(0, 1)).astype(np.uint8)] * alpha[..., None]
