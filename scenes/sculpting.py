"""Tools for modelling with splats: parts made of discs and needles, noise, and baked daylight."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.random import Generator
from numpy.typing import ArrayLike

from rlx_splat.scene import GaussianScene

GOLDEN_ANGLE = np.pi * (3 - np.sqrt(5))
UP = (0, 1, 0)

_SUN = np.array([-0.45, 0.62, 0.64])
_SUNLIGHT = np.array([0.74, 0.64, 0.48])
_SKYLIGHT = np.array([0.56, 0.57, 0.70])
_SKY_DIRECTIONS = np.array([UP, (1, 0.5, 0), (-1, 0.5, 0), (0, 0.5, 1), (0, 0.5, -1), (0, -1, 0)])
_CELL = 0.035  # of the grid that casts shadows
_SH_C1 = 0.4886025119029199


class Part(NamedTuple):
    """Splats that are round about an axis. Each field holds one value, or one for each splat.

    radius, length: the standard deviations across the axis and along it.
    shading: 1 for a surface whose normal is the axis, 0 for stuff that is lit from any side.
    sheen: how much brighter it looks against the sun, and darker with it.
    """

    positions: np.ndarray
    axes: ArrayLike
    radius: ArrayLike
    length: ArrayLike
    albedo: ArrayLike
    opacity: ArrayLike = 0.95
    shading: float = 1
    sheen: float = 0


def unit(vectors: np.ndarray) -> np.ndarray:
    """`vectors` scaled to length 1."""
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def mix(start: ArrayLike, end: ArrayLike, amount: np.ndarray) -> np.ndarray:
    """One colour between `start` and `end` for each amount, which is clamped to [0, 1]."""
    share = amount.clip(0, 1)[:, None]
    return np.asarray(start) * (1 - share) + np.asarray(end) * share


def noise(points: np.ndarray, frequency: float) -> np.ndarray:
    """A smooth, fixed, irregular function of (N, D) points, mostly within [-1, 1]."""
    rng = np.random.default_rng(points.shape[1])
    waves = rng.normal(0, frequency, (points.shape[1], 12))
    return np.sin(points @ waves + rng.uniform(0, 2 * np.pi, 12)).sum(axis=1) / 4


def sunflower(count: int) -> tuple[np.ndarray, np.ndarray]:
    """The radii and the (count, 2) directions of points spread evenly over the unit disc."""
    index = np.arange(count)
    angles = index * GOLDEN_ANGLE
    return np.sqrt((index + 0.5) / count), np.column_stack([np.cos(angles), np.sin(angles)])


def tube(
    rng: Generator, start: np.ndarray, end: np.ndarray, radii: Sequence[float], albedo: ArrayLike
) -> Part:
    """Discs over the surface of a tube that tapers between two radii."""
    length, spacing = np.linalg.norm(end - start), min(0.017, 1.3 * min(radii))
    count = int(np.pi * sum(radii) * length / spacing**2) + 3
    along = np.linspace(0, 1, count)[:, None]
    angles = np.arange(count)[:, None] * GOLDEN_ANGLE
    side = unit(np.cross(end - start, rng.normal(size=3)))
    normals = np.cos(angles) * side + np.sin(angles) * np.cross(unit(end - start), side)
    surface = start + along * (end - start) + normals * (radii[0] + along * (radii[1] - radii[0]))
    grain = rng.uniform(0.88, 1.12, (count, 1))
    return Part(surface, normals, 0.62 * spacing, 0.2 * spacing, grain * np.asarray(albedo))


def bake(parts: Sequence[Part]) -> GaussianScene:
    """The parts as one scene, with sunlight, skylight and their shadows in its colours."""

    def gather(field: str, *shape: int) -> np.ndarray:
        values = (np.broadcast_to(getattr(p, field), (len(p.positions), *shape)) for p in parts)
        return np.concatenate(list(values))

    positions, axes = gather("positions", 3), unit(gather("axes", 3))
    radius, length, opacity = gather("radius"), gather("length"), gather("opacity")
    shading = gather("shading")

    shadows = _Shadows(positions, opacity * radius * np.maximum(radius, length))
    starts = positions + 1.5 * _CELL * shading[:, None] * axes
    facing = 1 + shading * (np.maximum(0, axes @ _SUN) - 1)
    sun = facing * shadows.light(starts, _SUN)
    sky = np.mean([shadows.light(starts, way) for way in unit(_SKY_DIRECTIONS)], axis=0)
    light = sun[:, None] * _SUNLIGHT + (0.55 + 0.75 * sky[:, None]) * _SKYLIGHT

    sh_coeffs = np.zeros((len(positions), 4, 3))
    towards_sun = np.array([-_SUN[1], _SUN[2], -_SUN[0]]) / _SH_C1
    sh_coeffs[:, 1:] = gather("sheen")[:, None, None] * np.outer(towards_sun, _SUNLIGHT)

    x, y, z = (axes * np.where(axes[:, 2:] < 0, -1, 1)).T
    return GaussianScene(
        positions=positions,
        scales=np.log(np.column_stack([radius, radius, length])),
        rotations=unit(np.column_stack([1 + z, -y, x, 0 * z])),  # turns z onto the axis
        opacities=opacity,
        colors=(gather("albedo", 3) * light).clip(0.02, 1),
        sh_coeffs=sh_coeffs,
    )


class _Shadows:
    """A grid of how much light each cell absorbs."""

    def __init__(self, positions: np.ndarray, areas: np.ndarray) -> None:
        self.corner = positions.min(axis=0) - 2 * _CELL
        shape = ((positions.max(axis=0) - self.corner) / _CELL).astype(int) + 3
        self.absorption = np.zeros(shape)
        self.absorption = np.bincount(
            self._cells(positions), 1.6 * areas / _CELL**2, self.absorption.size
        ).reshape(shape)

    def light(self, points: np.ndarray, direction: np.ndarray) -> np.ndarray:
        """The share of the light from `direction` that reaches each point."""
        steps = (points + step * _CELL * direction for step in range(1, 56))
        return np.exp(-sum(self.absorption.take(self._cells(step)) for step in steps))

    def _cells(self, points: np.ndarray) -> np.ndarray:
        cells = ((points - self.corner) / _CELL).astype(int)
        return np.ravel_multi_index(tuple(cells.T), self.absorption.shape, mode="clip")
