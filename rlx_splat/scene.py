"""A scene of Gaussian splats, as plain arrays."""

from dataclasses import dataclass, field, replace
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from rlx_splat.checks import check_type, finite_array, real_array
from rlx_splat.errors import RlxError
from rlx_splat.viewpoint import Viewpoint

SCENE_ARRAYS = ("positions", "scales", "rotations", "opacities", "colors", "sh_coeffs")
SH_COUNTS = (1, 4, 9, 16)  # coefficients per channel, by degree
SH_C0 = 0.28209479177387814

_FAR_OUT = 4096  # nearer to zero, the positions that a caller gives are never moved

ArrayT = TypeVar("ArrayT")


def scene_shapes(count: int, sh_count: int) -> tuple[tuple[int, ...], ...]:
    """The shapes of the six arrays, in the order of `SCENE_ARRAYS`."""
    return (count, 3), (count, 3), (count, 4), (count,), (count, 3), (count, sh_count, 3)


def split_origin(positions: np.ndarray, scales: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """(origin, positions from there). The origin is zero unless float32 would visibly move splats.

    That takes both a float32 step of over a thousandth of the typical splat, and a scene that is
    much farther from zero than it is wide, so that moving the origin helps.
    """
    step = max(1, len(positions) // 10_000)
    sample, sizes = positions[::step], scales[::step].max(axis=1)
    usable = (np.abs(sample) < np.finfo(np.float32).max).all(axis=1) & np.isfinite(sizes)
    if positions.dtype != np.float64 or not usable.any():
        return np.zeros(3), positions
    centre = np.median(sample[usable], axis=0)
    distance = np.abs(centre).max()
    spread = np.median(np.abs(sample[usable] - centre).max(axis=1))
    rounding = float(np.spacing(np.float32(distance)))
    if distance <= 16 * spread or np.log(1000 * rounding) <= np.median(sizes[usable]):
        return np.zeros(3), positions
    return centre, positions - centre


@dataclass(eq=False, repr=False)
class SplatArrays(Generic[ArrayT]):
    """One array for each property of a splat."""

    positions: ArrayT
    scales: ArrayT
    rotations: ArrayT
    opacities: ArrayT
    colors: ArrayT
    sh_coeffs: ArrayT

    def arrays(self) -> tuple[ArrayT, ...]:
        """The six arrays, in the order of `SCENE_ARRAYS`."""
        return tuple(getattr(self, name) for name in SCENE_ARRAYS)


@dataclass(eq=False, repr=False, init=False)
class GaussianScene(SplatArrays[np.ndarray]):
    """N splats, as float32 arrays.

    positions: (N, 3) centres.
    scales: (N, 3) natural log of the standard deviation along each axis.
    rotations: (N, 4) quaternions, w first, local to world; any non-zero length.
    opacities: (N,) in [0, 1].
    colors: (N, 3) base RGB.
    sh_coeffs: (N, K, 3) spherical harmonics added to the colour; K is 1, 4, 9 or 16.
    antialiased: the scene was fitted for the `ewa_antialiased` footprint.
    origin: (3,) float64; a splat's place in the world is `origin + positions`. It is zero unless
        the scene lies too far from zero for float32, as a geo-referenced one does. Float64
        positions that far out are measured from an origin among them.
    viewpoint: where to look from when no camera is given. A fit sets it from its photos.
    """

    antialiased: bool = field(default=False, kw_only=True)
    origin: np.ndarray = field(default_factory=lambda: np.zeros(3), kw_only=True)
    viewpoint: Viewpoint | None = field(default=None, kw_only=True)

    def __init__(
        self,
        positions: ArrayLike,
        scales: ArrayLike,
        rotations: ArrayLike,
        opacities: ArrayLike,
        colors: ArrayLike,
        sh_coeffs: ArrayLike | None = None,
        *,
        antialiased: bool = False,
        origin: ArrayLike = (0, 0, 0),
        viewpoint: Viewpoint | None = None,
    ) -> None:
        centres = real_array("positions", positions, np.float32)
        if centres.ndim != 2:
            raise RlxError(f"positions must have shape (N, 3), not {centres.shape}")
        count = len(centres)
        sh = np.zeros((count, 1, 3)) if sh_coeffs is None else sh_coeffs
        sh = real_array("sh_coeffs", sh, np.float32)
        if sh.ndim != 3 or sh.shape[1] not in SH_COUNTS:
            raise RlxError(
                f"sh_coeffs must have shape (N, K, 3) with K of 1, 4, 9 or 16, not {sh.shape}"
            )
        given = (centres, scales, rotations, opacities, colors, sh)
        shapes = scene_shapes(count, sh.shape[1])
        for name, value, shape in zip(SCENE_ARRAYS, given, shapes, strict=True):
            array = real_array(name, value, np.float32)
            if array.shape != shape:
                raise RlxError(
                    f"{name} must have shape {shape} for {count} splats, not {array.shape}"
                )
            setattr(self, name, array)
        if viewpoint is not None:
            check_type("viewpoint", viewpoint, Viewpoint)
        self.antialiased, self.viewpoint = antialiased, viewpoint
        self.origin = finite_array("origin", origin, (3,))
        if centres is not positions and np.nanmax(np.abs(centres), initial=0) > _FAR_OUT:
            shift, near = split_origin(real_array("positions", positions, np.float64), self.scales)
            self.origin += shift
            self.positions = real_array("positions", near, np.float32)

    def __len__(self) -> int:
        return len(self.positions)

    def __repr__(self) -> str:
        kind = ", antialiased" if self.antialiased else ""
        return f"GaussianScene({len(self)} splats, SH degree {self.sh_degree}{kind})"

    @property
    def sh_degree(self) -> int:
        return SH_COUNTS.index(self.sh_coeffs.shape[1])

    def select(self, which: np.ndarray | slice) -> "GaussianScene":
        """The splats picked by a mask, indices or a slice."""
        return replace(self, **{name: getattr(self, name)[which] for name in SCENE_ARRAYS})


def host_scene(scene: Any) -> GaussianScene:
    """A scene, on a device or not, with its arrays checked again, as a caller may replace one."""
    if hasattr(scene, "to_host"):
        return scene.to_host()
    check_type("scene", scene, GaussianScene)
    return replace(scene)
