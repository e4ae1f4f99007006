"""The frame in which the browser's controls work: z up, and the subject near the origin.

So a scene of millimetres and a geo-referenced one both handle like any other.
"""

import math
from typing import Any

import numpy as np

from rlx_splat.camera import Camera
from rlx_splat.viewpoint import Viewpoint

_START_DISTANCE = 4.0


class Stage:
    def __init__(self, start: Viewpoint) -> None:
        right = start.camera().viewmat[0, :3]
        up = start.up / np.linalg.norm(start.up)
        self._axes = np.column_stack([right, np.cross(up, right), up])
        self._scale = np.linalg.norm(start.eye - start.target) / _START_DISTANCE
        self._start = start

    def place(self, controls: Any) -> None:
        """Put a viser camera where the view starts."""
        controls.position = (self._start.eye - self._start.target) @ self._axes / self._scale
        controls.look_at = 0, 0, 0
        controls.fov = math.radians(self._start.fov_y_degrees)

    def camera(self, controls: Any) -> Camera:
        """What a viser camera sees, in the scene's coordinates."""
        from viser.transforms import SO3

        _, down, forward = (self._axes @ SO3(controls.wxyz).as_matrix()).T
        eye = self._start.target + self._scale * self._axes @ controls.position
        ahead = eye + self._scale * forward
        return Viewpoint(eye, ahead, -down, math.degrees(controls.fov)).camera()
