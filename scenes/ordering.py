"""Keeps a generated scene's drawing order the same in float32 and in float64."""

import numpy as np

from rlx_splat.camera import Camera
from rlx_splat.scene import GaussianScene

# Sort keys stay this far apart, as a fraction of the sizes that they are computed from.
# That is 16 times float32's rounding error.
_LEAST_GAP = 1e-6


def separate_sort_keys(scene: GaussianScene, camera: Camera) -> None:
    """Nudge splats until no two nearly tie in camera z, or in distance to the camera."""
    rng = np.random.default_rng(0)
    linear, translation = camera.viewmat[:3, :3], camera.viewmat[:3, 3]
    while True:
        centres = scene.positions @ linear.T + translation
        distances = np.linalg.norm(centres, axis=1)
        gaps = _LEAST_GAP * np.maximum(distances, np.linalg.norm(translation))
        crowded = np.zeros(len(scene), bool)
        for keys in (centres[:, 2], distances):
            order = np.argsort(keys, kind="stable")
            crowded[order[1:]] |= np.diff(keys[order]) < gaps[order[1:]]
        if not crowded.any():
            return
        scene.positions[crowded] += 100 * gaps[crowded, None] * rng.normal(size=(crowded.sum(), 3))
