"""The first stage: which splats are drawn, in what order, where in camera space, in what colour."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rlx_splat.params import BackwardParams
from rlx_splat.reference.harmonics import sh_basis, sh_basis_backward
from rlx_splat.reference.view import View

# A standard deviation too large for float32 counts as infinite.
_LARGEST_LOG_SCALE = math.log(np.finfo(np.float32).max)


@dataclass
class SplatGradients:
    """The gradient for each field of `CameraSplats` that later stages read."""

    centres: np.ndarray
    axes: np.ndarray
    opacities: np.ndarray
    colors: np.ndarray

    @classmethod
    def zeros(cls, count: int) -> "SplatGradients":
        shapes = (count, 3), (count, 3, 3), (count,), (count, 3)
        return cls(*(np.zeros(shape) for shape in shapes))


class CameraSplats:
    """The splats that are drawn, front to back, in camera space.

    indices: each one's place in the scene.
    centres: W mu + t, where W and t are the top three rows of the view matrix.
    axes: W R S. Its columns are the splat's axes, each one standard deviation long.
    opacities, colors: as blended, with the spherical harmonics evaluated.
    """

    def __init__(self, arrays: Sequence[np.ndarray], view: View, params: BackwardParams) -> None:
        self._view = view
        self._shapes = [array.shape for array in arrays]
        band = 3 if params.sh_band is None else params.sh_band
        in_use = [*arrays[:5], arrays[5][:, : (band + 1) ** 2]]
        self.indices = _drawing_order(in_use, view, params.render.footprint)
        self._positions, scales, self._quaternions, self.opacities, colors, self._sh_coeffs = (
            array[self.indices] for array in in_use
        )

        self.centres = _to_camera(self._positions, view)

        floor = scales.max(axis=1, keepdims=True) - math.log(params.max_anisotropy or math.inf)
        self._raised, self._longest = scales < floor, scales.argmax(axis=1)
        self._deviations = params.render.radius_scale * np.exp(np.maximum(scales, floor))
        self._rotations = _rotation_matrices(_normalise(self._quaternions))
        self._world_axes = self._rotations * self._deviations[:, None, :]
        self.axes = view.linear @ self._world_axes

        self._inverse_view = np.linalg.inv(view.linear)
        self._eye = -self._inverse_view @ view.translation
        self._directions = _normalise(self._positions - self._eye)
        self._basis = sh_basis(self._directions, self._sh_coeffs.shape[1])
        self._unclamped = colors + np.einsum("nk,nkc->nc", self._basis, self._sh_coeffs)
        self.colors = np.maximum(0, self._unclamped)

    def __len__(self) -> int:
        return len(self.indices)

    def inverse_axes(self) -> np.ndarray:
        """The inverse of `axes`, factor by factor, which stays accurate for very flat splats."""
        return self._rotations.swapaxes(1, 2) @ self._inverse_view / self._deviations[:, :, None]

    def backward(self, d: SplatGradients, d_view: View) -> list[np.ndarray]:
        """The gradients of the six scene arrays. The view's share is added to `d_view`."""
        d_positions = d.centres @ self._view.linear
        d_view.linear += d.centres.T @ self._positions
        d_view.translation += d.centres.sum(axis=0)

        d_world_axes = self._view.linear.T @ d.axes
        d_view.linear += np.einsum("nik,njk->ij", d.axes, self._world_axes)
        d_rotations = d_world_axes * self._deviations[:, None, :]
        d_unit = _rotation_matrices_backward(_normalise(self._quaternions), d_rotations)
        d_quaternions = _normalise_backward(self._quaternions, d_unit)
        d_floored = (d_world_axes * self._world_axes).sum(axis=1)
        d_scales = np.where(self._raised, 0, d_floored)
        d_scales[np.arange(len(self)), self._longest] += (d_floored * self._raised).sum(axis=1)

        d_colors = np.where(self._unclamped < 0, 0, d.colors)
        d_sh_coeffs = np.zeros((len(self), *self._shapes[5][1:]))
        d_sh_coeffs[:, : self._basis.shape[1]] = self._basis[:, :, None] * d_colors[:, None, :]
        d_basis = np.einsum("nkc,nc->nk", self._sh_coeffs, d_colors)
        d_directions = sh_basis_backward(self._directions, d_basis)
        d_offsets = _normalise_backward(self._positions - self._eye, d_directions)
        d_positions += d_offsets
        d_translation = self._inverse_view.T @ d_offsets.sum(axis=0)  # as W eye + t = 0
        d_view.translation += d_translation
        d_view.linear += np.outer(d_translation, self._eye)

        gradients = [np.zeros(shape) for shape in self._shapes]
        drawn = d_positions, d_scales, d_quaternions, d.opacities, d_colors, d_sh_coeffs
        for gradient, values in zip(gradients, drawn, strict=True):
            gradient[self.indices] = values
        return gradients


def _drawing_order(arrays: Sequence[np.ndarray], view: View, footprint: str | None) -> np.ndarray:
    """The indices of the splats that are drawn, nearest first; equal keys keep their order."""
    positions, scales, quaternions, opacities, _, _ = arrays
    drawn = (opacities > 0) & quaternions.any(axis=1) & (scales < _LARGEST_LOG_SCALE).all(axis=1)
    for array in arrays:
        drawn &= np.isfinite(array).all(axis=tuple(range(1, array.ndim)))
    indices = np.flatnonzero(drawn)
    centres = _to_camera(positions[indices], view)
    z = centres[:, 2]
    keys = np.linalg.norm(centres, axis=1) if footprint == "ray" else z
    in_range = (view.near <= z) & (z <= view.far)
    return indices[in_range][np.argsort(keys[in_range], kind="stable")]


def _to_camera(positions: np.ndarray, view: View) -> np.ndarray:
    # Not a matrix product, which may round two equal rows differently and so break a tie.
    return (view.linear * positions[:, None, :]).sum(axis=2) + view.translation


def _normalise(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def _normalise_backward(vectors: np.ndarray, d_unit: np.ndarray) -> np.ndarray:
    unit = _normalise(vectors)
    across = d_unit - unit * (unit * d_unit).sum(axis=1, keepdims=True)
    return across / np.linalg.norm(vectors, axis=1, keepdims=True)


def _cross_matrices(vectors: np.ndarray) -> np.ndarray:
    """For each vector v, the matrix V with V u = v x u."""
    return np.cross(np.eye(3), vectors[:, None, :])


def _rotation_matrices(quaternions: np.ndarray) -> np.ndarray:
    """R = I + 2 w V + 2 V V for each unit quaternion (w, v)."""
    w, cross = quaternions[:, 0, None, None], _cross_matrices(quaternions[:, 1:])
    return np.eye(3) + 2 * w * cross + 2 * cross @ cross


def _rotation_matrices_backward(quaternions: np.ndarray, d_matrices: np.ndarray) -> np.ndarray:
    w, cross = quaternions[:, 0, None, None], _cross_matrices(quaternions[:, 1:])
    d_w = 2 * (d_matrices * cross).sum(axis=(1, 2))
    d_cross = 2 * (w * d_matrices - d_matrices @ cross - cross @ d_matrices)
    d_v = np.einsum("nij,kij->nk", d_cross, _cross_matrices(np.eye(3)))
    return np.column_stack([d_w, d_v])
