"""A pinhole camera with OpenCV's axes: x right, y down, z forward."""

import math
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from rlx_splat.checks import check_real, finite_array
from rlx_splat.errors import RlxError


@dataclass(frozen=True, eq=False)
class Camera:
    """Make one with `look_at` or `from_matrices`.

    The lens is either `intrinsics`, in pixels, or `fov_y_degrees`, which suits any image size.
    A splat whose centre has z outside [near, far] is not drawn.
    """

    viewmat: np.ndarray
    intrinsics: np.ndarray | None = None
    fov_y_degrees: float | None = None
    near: float = 0.01
    far: float = 1e10

    def __post_init__(self) -> None:
        if (self.intrinsics is None) == (self.fov_y_degrees is None):
            raise RlxError("a camera needs either intrinsics or fov_y_degrees, and not both")
        object.__setattr__(self, "viewmat", finite_array("viewmat", self.viewmat, (4, 4)))
        if self.intrinsics is None:
            check_real("fov_y_degrees", self.fov_y_degrees, 0, 180, above=True)
        else:
            lens = finite_array("intrinsics", self.intrinsics, (3, 3))
            object.__setattr__(self, "intrinsics", lens)
        check_real("near", self.near, 0, above=True)
        if self.far != math.inf:
            check_real("far", self.far, self.near, above=True)

    @classmethod
    def look_at(
        cls,
        position: ArrayLike,
        target: ArrayLike,
        up: ArrayLike,
        fov_y_degrees: float,
        near: float = 0.01,
        far: float = 1e10,
    ) -> "Camera":
        """A camera at `position` that faces `target`, with `up` towards the top of the picture."""
        eye = finite_array("position", position, (3,))
        forward = finite_array("target", target, (3,)) - eye
        if not forward.any():
            raise RlxError(f"the camera's position and target are both {eye.tolist()}")
        forward /= math.hypot(*forward)
        upward = finite_array("up", up, (3,))
        right = np.cross(forward, upward)
        if np.linalg.norm(right) <= 1e-9 * np.linalg.norm(upward):
            raise RlxError(f"up {upward.tolist()} is zero or parallel to the viewing direction")
        right /= np.linalg.norm(right)
        viewmat = np.eye(4)
        viewmat[:3, :3] = right, np.cross(forward, right), forward
        viewmat[:3, 3] = -viewmat[:3, :3] @ eye
        return cls(viewmat, None, fov_y_degrees, near, far)

    @classmethod
    def from_matrices(
        cls, viewmat: ArrayLike, intrinsics: ArrayLike, near: float = 0.01, far: float = 1e10
    ) -> "Camera":
        """A camera from a 4x4 world-to-camera matrix and a 3x3 matrix of intrinsics in pixels."""
        view = finite_array("viewmat", viewmat, (4, 4))
        if np.abs(view[3] - (0, 0, 0, 1)).max() > 1e-4:
            raise RlxError(
                f"the last row of viewmat must be 0 0 0 1, not {view[3].tolist()}; "
                "is it transposed?"
            )
        if abs(np.linalg.det(view[:3, :3])) <= 1e-9 * np.abs(view[:3, :3]).max() ** 3:
            raise RlxError("viewmat cannot be inverted")
        lens = finite_array("intrinsics", intrinsics, (3, 3))
        (fx, _, cx), (_, fy, cy), _ = lens
        if min(fx, fy) <= 0 or np.abs(lens - [[fx, 0, cx], [0, fy, cy], [0, 0, 1]]).max() > 1e-6:
            raise RlxError(
                "intrinsics must be [[fx, 0, cx], [0, fy, cy], [0, 0, 1]] with positive fx and "
                f"fy, not {lens.tolist()}"
            )
        return cls(view, lens, None, near, far)

    @property
    def position(self) -> np.ndarray:
        """The camera's centre in world coordinates."""
        return np.linalg.solve(self.viewmat[:3, :3], -self.viewmat[:3, 3])

    def relative_to(self, origin: ArrayLike) -> "Camera":
        """The same view, for positions that are measured from the world point `origin`."""
        shift = finite_array("origin", origin, (3,))
        if not shift.any():
            return self
        viewmat = self.viewmat.astype(np.float64)
        viewmat[:3, 3] += viewmat[:3, :3] @ shift
        return replace(self, viewmat=viewmat)

    def pinhole(self, width: int, height: int) -> tuple[float, float, float, float]:
        """(fx, fy, cx, cy) in pixels, for an image of this size."""
        if self.intrinsics is not None:
            (fx, _, cx), (_, fy, cy), _ = self.intrinsics.tolist()
            return fx, fy, cx, cy
        assert self.fov_y_degrees is not None
        focal = height / 2 / math.tan(math.radians(self.fov_y_degrees) / 2)
        return focal, focal, width / 2, height / 2
