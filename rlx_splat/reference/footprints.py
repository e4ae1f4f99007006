"""The second stage: q, the squared Mahalanobis distance of a splat at a pixel.

Pixel centres come as a (2, P) array: a row of x and a row of y.
"""

from typing import Protocol

import numpy as np

from rlx_splat.params import RenderParams
from rlx_splat.reference.splats import CameraSplats, SplatGradients
from rlx_splat.reference.view import View

BLUR = 0.3  # added to the diagonal of the projected covariance, in pixels squared
JACOBIAN_MARGIN = 0.15  # how far outside the image the Jacobian follows a splat, in image sizes


class Footprint(Protocol):
    """How splats cover pixels."""

    opacities: np.ndarray

    def bounds(self, largest_q: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The (N, 2) low and high corners of boxes outside which q exceeds `largest_q`."""

    def q(self, splat: int, points: np.ndarray) -> np.ndarray:
        """q at each point; infinite where the splat is not hit."""

    def add_gradient(self, splat: int, points: np.ndarray, d_q: np.ndarray) -> None:
        """Take the gradient for a splat's q at the points where it was blended."""

    def backward(self, d_opacities: np.ndarray, d: SplatGradients, d_view: View) -> None:
        """Add to `d` and `d_view` all that `add_gradient` took, and the opacities' share."""


def make_footprint(splats: CameraSplats, view: View, params: RenderParams) -> Footprint:
    """The footprint that `params` names."""
    if params.footprint == "ray":
        return RayFootprint(splats, view)
    return EwaFootprint(splats, view, params)


class EwaFootprint:
    """Each splat as a 2D Gaussian: its covariance projected with the pinhole Jacobian, blurred."""

    def __init__(self, splats: CameraSplats, view: View, params: RenderParams) -> None:
        self.splats, self.view = splats, view
        self.z = splats.centres[:, 2:]
        self.slopes = splats.centres[:, :2] / self.z
        self.means = view.focal * self.slopes + view.principal

        # The Jacobian is [[fx, 0, -fx x/z], [0, fy, -fy y/z]] / z. Clamping x/z in it is the
        # same as clamping the mean, fx x/z + cx, to a margin around the image.
        size = np.array([params.width, params.height])
        clamped = np.clip(self.means, -JACOBIAN_MARGIN * size, (1 + JACOBIAN_MARGIN) * size)
        self.unclamped = clamped == self.means
        self.jacobians = np.zeros((len(splats), 2, 3))
        self.jacobians[:, :, :2] = np.diag(view.focal)
        self.jacobians[:, :, 2] = view.principal - clamped
        self.jacobians /= self.z[:, :, None]

        self.screen_axes = self.jacobians @ splats.axes
        sharp = self.screen_axes @ self.screen_axes.swapaxes(1, 2)
        self.covariances = sharp + BLUR * np.eye(2)
        # det(M M^T) is the squared length of the cross product of M's rows. Unlike ac - b^2,
        # that does not cancel for a needle.
        self.normals = np.cross(self.screen_axes[:, 0], self.screen_axes[:, 1])
        self.sharp_dets = (self.normals**2).sum(axis=1)
        dets = self.sharp_dets + BLUR * (sharp[:, 0, 0] + sharp[:, 1, 1]) + BLUR**2
        adjugates = self.covariances[:, ::-1, ::-1] * [[1, -1], [-1, 1]]
        self.conics = adjugates / dets[:, None, None]

        self.antialiased = params.footprint == "ewa_antialiased"
        self.dimming = np.sqrt(self.sharp_dets / dets) if self.antialiased else np.ones(len(splats))
        self.opacities = splats.opacities * self.dimming

        self.d_means = np.zeros_like(self.means)
        self.d_covariances = np.zeros_like(self.covariances)

    def bounds(self, largest_q: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        reach = np.sqrt(largest_q[:, None] * self.covariances.diagonal(axis1=1, axis2=2))
        return self.means - reach, self.means + reach

    def q(self, splat: int, points: np.ndarray) -> np.ndarray:
        offsets = points - self.means[splat, :, None]
        return _dot(offsets, self.conics[splat] @ offsets)

    def add_gradient(self, splat: int, points: np.ndarray, d_q: np.ndarray) -> None:
        pulls = self.conics[splat] @ (points - self.means[splat, :, None])
        self.d_means[splat] -= 2 * pulls @ d_q
        self.d_covariances[splat] -= (pulls * d_q) @ pulls.T

    def backward(self, d_opacities: np.ndarray, d: SplatGradients, d_view: View) -> None:
        d.opacities += d_opacities * self.dimming
        d_screen_axes = 2 * self.d_covariances @ self.screen_axes
        if self.antialiased:
            d_screen_axes += self._dimming_backward(d_opacities * self.opacities)
        d.axes += self.jacobians.swapaxes(1, 2) @ d_screen_axes

        d_jacobians = d_screen_axes @ self.splats.axes.swapaxes(1, 2)
        d.centres[:, 2] -= (d_jacobians * self.jacobians).sum(axis=(1, 2)) / self.z[:, 0]
        d_view.focal += (d_jacobians.diagonal(axis1=1, axis2=2) / self.z).sum(axis=0)
        d_last_column = d_jacobians[:, :, 2] / self.z
        d_view.principal += d_last_column.sum(axis=0)

        d_means = self.d_means - d_last_column * self.unclamped
        d_view.principal += d_means.sum(axis=0)
        d_view.focal += (d_means * self.slopes).sum(axis=0)
        d_xy = d_means * self.view.focal / self.z
        d.centres[:, :2] += d_xy
        d.centres[:, 2] -= (d_xy * self.slopes).sum(axis=1)

    def _dimming_backward(self, d_log_dimming: np.ndarray) -> np.ndarray:
        """The gradient for the screen axes through log dimming = log |normal| - log(det) / 2."""
        slopes = self.normals / np.where(self.sharp_dets > 0, self.sharp_dets, 1)[:, None]
        top, bottom = self.screen_axes[:, 0], self.screen_axes[:, 1]
        through_normal = np.stack([np.cross(bottom, slopes), np.cross(slopes, top)], axis=1)
        return d_log_dimming[:, None, None] * (through_normal - self.conics @ self.screen_axes)


class RayFootprint:
    """The least squared distance between a pixel's ray and the centre, in the splat's own space.

    That space is reached by the inverse of the splat's axes, and there the splat is a unit sphere.
    """

    def __init__(self, splats: CameraSplats, view: View) -> None:
        self.splats, self.view = splats, view
        self.opacities = splats.opacities
        self.to_local = splats.inverse_axes()
        self.local_centres = self.to_local @ splats.centres[:, :, None]
        (fx, fy), (cx, cy) = view.focal, view.principal
        self.ray_slope = np.array([[1 / fx, 0], [0, 1 / fy], [0, 0]])
        self.corner_ray = np.array([[-cx / fx], [-cy / fy], [1]])

        self.d_centres = np.zeros_like(splats.centres)
        self.d_axes = np.zeros_like(splats.axes)
        self.d_ray_products = np.zeros((3, 3))  # the sum of each ray's gradient times that ray

    def bounds(self, largest_q: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        # The plane x = u z touches the ellipsoid q = largest_q where a u^2 - 2 b u + c = 0.
        centres, axes = self.splats.centres, self.splats.axes
        outer = centres[:, :, None] * centres[:, None, :]
        cone = outer - largest_q[:, None, None] * (axes @ axes.swapaxes(1, 2))
        a, b, c = cone[:, 2, 2:], cone[:, :2, 2], cone.diagonal(axis1=1, axis2=2)[:, :2]
        in_front = a > 0  # otherwise it reaches the camera's plane, and may cover any pixel
        middle = np.where(in_front, b / a, 0) * self.view.focal + self.view.principal
        reach = np.where(in_front, np.sqrt(np.abs(b * b - a * c)) / a, np.inf) * self.view.focal
        return middle - reach, middle + reach

    def q(self, splat: int, points: np.ndarray) -> np.ndarray:
        _, local_rays, normals = self._trace(splat, points)
        in_front = self.local_centres[splat, :, 0] @ local_rays >= 0
        return np.where(in_front, _dot(normals, normals) / _dot(local_rays, local_rays), np.inf)

    def add_gradient(self, splat: int, points: np.ndarray, d_q: np.ndarray) -> None:
        # q = |miss|^2, where miss = inverse(axes) (centre - t ray) at the nearest t. As q is
        # least there, t can be held fixed.
        rays, local_rays, normals = self._trace(splat, points)
        squared_lengths = _dot(local_rays, local_rays)
        t = self.local_centres[splat, :, 0] @ local_rays / squared_lengths
        misses = _cross(local_rays, normals) / squared_lengths
        d_offsets = self.to_local[splat].T @ (2 * d_q * misses)
        self.d_centres[splat] += d_offsets.sum(axis=1)
        self.d_axes[splat] -= d_offsets @ misses.T
        self.d_ray_products -= (t * d_offsets) @ rays.T

    def backward(self, d_opacities: np.ndarray, d: SplatGradients, d_view: View) -> None:
        d.opacities += d_opacities
        d.centres += self.d_centres
        d.axes += self.d_axes
        d_view.focal -= self.d_ray_products.diagonal()[:2] / self.view.focal
        d_view.principal -= self.d_ray_products[:2, 2] / self.view.focal

    def _trace(self, splat: int, points: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The rays ((x - cx) / fx, (y - cy) / fy, 1), the same locally, and centre x ray there."""
        rays = self.ray_slope @ points + self.corner_ray
        local_rays = self.to_local[splat] @ rays
        return rays, local_rays, _cross(self.local_centres[splat], local_rays)


def _dot(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The dot product of each pair of columns."""
    return np.add.reduce(a * b)


def _cross(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The cross product of each pair of columns; `np.cross` is slow on short arrays."""
    (ax, ay, az), (bx, by, bz) = a, b
    return np.array([ay * bz - az * by, az * bx - ax * bz, ax * by - ay * bx])
