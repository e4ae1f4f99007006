"""The demo capture: cameras all around the island."""

import numpy as np

from rlx_splat.camera import Camera
from rlx_splat.scenes.sculpting import UP

_DISTANCE = 5.6
_TARGET = np.array([0, 0.1, 0])
_ELEVATIONS = np.radians([16, 32, 4])
_FIRST_ANGLE = 0.16


def island_cameras(count: int) -> list[Camera]:
    """Once around, at three heights in turn."""
    cameras = []
    for index in range(count):
        angle, rise = _FIRST_ANGLE + 2 * np.pi * index / count, _ELEVATIONS[index % 3]
        outward = np.array(
            [np.sin(angle) * np.cos(rise), np.sin(rise), np.cos(angle) * np.cos(rise)]
        )
        cameras.append(Camera.look_at(_TARGET + _DISTANCE * outward, _TARGET, UP, 33))
    return cameras
