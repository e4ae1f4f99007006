"""A place to look from and a point to look at, which is what an orbit needs."""

import math
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from rlx_splat.camera import Camera
from rlx_splat.checks import check_integer, finite_array
from rlx_splat.errors import RlxError

DEFAULT_FOV = 45.0


@dataclass(frozen=True, eq=False)
class Viewpoint:
    """A place to look from, in world coordinates."""

    eye: np.ndarray
    target: np.ndarray
    up: np.ndarray
    fov_y_degrees: float = DEFAULT_FOV

    def __post_init__(self) -> None:
        for name in ("eye", "target", "up"):
            object.__setattr__(self, name, finite_array(name, getattr(self, name), (3,)))
        self.camera()  # which checks the rest

    def camera(self) -> Camera:
        """A camera whose near plane suits the scene's scale."""
        distance = float(np.linalg.norm(self.target - self.eye))
        near = min(0.01, distance / 100) or 0.01
        return Camera.look_at(self.eye, self.target, self.up, self.fov_y_degrees, near)

    def orbit(self, frames: int) -> list[Camera]:
        """One full turn about the up axis through the target, starting here."""
        check_integer("the number of frames", frames, 1)
        axis = unit("up", self.up)
        angles = np.linspace(0, 2 * math.pi, frames, endpoint=False)
        offsets = (turned(self.eye - self.target, axis, angle) for angle in angles)
        return [replace(self, eye=self.target + offset).camera() for offset in offsets]


def unit(name: str, vector: ArrayLike) -> np.ndarray:
    direction = finite_array(name, vector, (3,))
    if not direction.any():
        raise RlxError(f"{name} must not be zero")
    direction /= np.abs(direction).max()
    return direction / np.linalg.norm(direction)


def turned(vector: np.ndarray, axis: np.ndarray, angle: float) -> np.ndarray:
    along = axis * (axis @ vector)
    return along + (vector - along) * math.cos(angle) + np.cross(axis, vector) * math.sin(angle)
