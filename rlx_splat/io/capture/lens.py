"""Lens models, and the pinhole picture that can be cut from what a lens sees."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from rlx_splat.errors import RlxError

# COLMAP's models in the order of their ids: name -> (projection, parameters).
MODELS = {
    "SIMPLE_PINHOLE": ("perspective", "f cx cy"),
    "PINHOLE": ("perspective", "fx fy cx cy"),
    "SIMPLE_RADIAL": ("perspective", "f cx cy k1"),
    "RADIAL": ("perspective", "f cx cy k1 k2"),
    "OPENCV": ("perspective", "fx fy cx cy k1 k2 p1 p2"),
    "OPENCV_FISHEYE": ("fisheye", "fx fy cx cy k1 k2 k3 k4"),
    "FULL_OPENCV": ("perspective", "fx fy cx cy k1 k2 p1 p2 k3 d1 d2 d3"),
    "FOV": ("fov", "fx fy cx cy omega"),
    "SIMPLE_RADIAL_FISHEYE": ("fisheye", "f cx cy k1"),
    "RADIAL_FISHEYE": ("fisheye", "f cx cy k1 k2"),
    "THIN_PRISM_FISHEYE": ("fisheye", "fx fy cx cy k1 k2 p1 p2 k3 k4 sx1 sy1"),
    "RAD_TAN_THIN_PRISM_FISHEYE": (
        "fisheye624",
        "fx fy cx cy k1 k2 k3 k4 k5 k6 p2 p1 sx1 sx2 sy1 sy2",
    ),
    "SIMPLE_DIVISION": ("division", "f cx cy kappa"),
    "DIVISION": ("division", "fx fy cx cy kappa"),
    "SIMPLE_FISHEYE": ("fisheye", "f cx cy"),
    "FISHEYE": ("fisheye", "fx fy cx cy"),
    "EUCM": ("eucm", "fx fy cx cy alpha beta"),
    "EQUIRECTANGULAR": (None, "w h"),
}

# A wide lens sees more than a pinhole picture of its own size holds, at ever greater stretch.
MAX_GROWTH = 1.2
_ABSURD = 1e12  # no size, focal length or coefficient comes near this


@dataclass(frozen=True)
class Lens:
    """Where rays land in a photo of `width` by `height`, whose first pixel is at (0.5, 0.5).

    `terms` holds the non-zero coefficients: radial k1..k6 over d1..d3, tangential p1 and p2,
    thin prism sx1..sy2, and those of the projection itself.
    """

    width: float
    height: float
    fx: float
    fy: float
    cx: float
    cy: float
    projection: str = "perspective"
    terms: tuple[tuple[str, float], ...] = ()

    @classmethod
    def from_model(cls, model: str, width: int, height: int, params: Sequence[float]) -> "Lens":
        """A lens from one of COLMAP's camera models and its parameters."""
        projection, names = MODELS.get(model, (None, ""))
        if projection is None:
            raise unsupported_model(model)
        if len(params) != len(names.split()):
            raise RlxError(f"{model} takes {len(names.split())} parameters, not {len(params)}")
        values = dict(zip(names.split(), params, strict=True))
        if "f" in values:
            values["fx"] = values["fy"] = values.pop("f")
        fx, fy, cx, cy = (values.pop(name) for name in ("fx", "fy", "cx", "cy"))
        terms = tuple((name, value) for name, value in values.items() if value)
        return cls(width, height, fx, fy, cx, cy, projection, terms)

    @property
    def is_usable(self) -> bool:
        """Whether no number is NaN or absurd, and the sizes and focal lengths are positive."""
        sizes = self.width, self.height, self.fx, self.fy
        numbers = *sizes, self.cx, self.cy, *(value for _, value in self.terms)
        return all(abs(number) < _ABSURD for number in numbers) and min(sizes) > 1 / _ABSURD

    @property
    def is_pinhole(self) -> bool:
        return not self.terms and not self.projection.startswith("fisheye")

    def resized(self, width: float, height: float) -> "Lens":
        """The lens for the same picture stretched to another size."""
        x, y = width / self.width, height / self.height
        fx, fy, cx, cy = self.fx * x, self.fy * y, self.cx * x, self.cy * y
        return Lens(width, height, fx, fy, cx, cy, self.projection, self.terms)

    def reduced(self, factor: int) -> "Lens":
        """The lens after square blocks of pixels are averaged and partial blocks dropped."""
        exact = self.resized(self.width / factor, self.height / factor)
        return replace(exact, width=self.width // factor, height=self.height // factor)

    def rays(self, u: np.ndarray, v: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """x/z and y/z at these pixel coordinates, were the lens a pinhole."""
        return (u - self.cx) / self.fx, (v - self.cy) / self.fy

    def project(self, x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The pixel coordinates of the rays (x, y, 1); NaN for those the model cannot place."""
        terms = dict(self.terms)
        with np.errstate(all="ignore"):
            if self.projection != "perspective":
                scale = _projection_scale(self.projection, terms, x * x + y * y)
                x, y = x * scale, y * scale
            r2 = x * x + y * y
            radial = (1 + _series(terms, "k", r2)) / (1 + _series(terms, "d", r2))
            if self.projection == "fisheye624":  # its other terms act after the radial ones
                x, y, r2, radial = x * radial, y * radial, r2 * radial**2, 1.0
            p1, p2 = terms.get("p1", 0.0), terms.get("p2", 0.0)
            along = radial + 2 * p1 * y + 2 * p2 * x
            x = x * along + p2 * r2 + _series(terms, "sx", r2)
            y = y * along + p1 * r2 + _series(terms, "sy", r2)
            return self.fx * x + self.cx, self.fy * y + self.cy


def unsupported_model(model: str) -> RlxError:
    """The error for a camera that no pinhole picture can stand in for."""
    return RlxError(
        f"the camera model {model} is not supported; use perspective or fisheye photos and poses"
    )


def _series(terms: dict[str, float], prefix: str, r2: np.ndarray) -> np.ndarray | float:
    """prefix1 r^2 + prefix2 r^4 + ..."""
    total: np.ndarray | float = 0.0
    highest = max((int(name[-1]) for name in terms if name[:-1] == prefix), default=0)
    for power in range(highest, 0, -1):
        total = (total + terms.get(f"{prefix}{power}", 0.0)) * r2
    return total


def _projection_scale(projection: str, terms: dict[str, float], r2: np.ndarray) -> np.ndarray:
    """How far from the axis a projection puts a ray, relative to a pinhole."""
    if projection == "division":
        return 2 / (1 + np.sqrt(1 - 4 * terms.get("kappa", 0.0) * r2))
    if projection == "eucm":
        alpha = terms.get("alpha", 0.0)
        return 1 / (alpha * np.sqrt(terms.get("beta", 0.0) * r2 + 1) + 1 - alpha)
    r = np.sqrt(np.maximum(r2, 1e-20))
    if projection == "fov":
        omega = terms.get("omega", 1e-8)
        return np.arctan(2 * math.tan(omega / 2) * r) / (omega * r)
    return np.arctan(r) / r


def pinhole_crop(lens: Lens) -> Lens:
    """A pinhole with this focal length, cut to a rectangle that the photo covers entirely.

    The cut falls on whole pixels, so pixels near the axis pass through unblurred.
    """
    if lens.is_pinhole:
        return lens
    reach = _fold_radius(lens)
    along = np.linspace(0, 1, 33)
    low, high = np.zeros_like(along), np.ones_like(along)
    across, down = np.r_[along, along, low, high], np.r_[low, high, along, along]
    size = np.array([lens.width, lens.height] * 2)

    def covered(box: np.ndarray) -> bool:
        left, top, right, bottom = box.tolist()
        x, y = lens.rays(
            left + 0.5 + across * (right - left - 1), top + 0.5 + down * (bottom - top - 1)
        )
        u, v = lens.project(x, y)
        # Bilinear sampling needs the outermost pixel centres, give or take a rounding.
        inside = (abs(2 * u - lens.width) < lens.width - 0.9) & (x * x + y * y < reach**2)
        return bool((inside & (abs(2 * v - lens.height) < lens.height - 0.9)).all())

    outward = np.array([-1, -1, 1, 1])
    box = np.floor(size / 2) + np.array([0, 0, 1, 1])
    widest = np.round(size / 2 * (1 + MAX_GROWTH * outward))
    if covered(box):
        # Grow in proportion, then each side alone.
        for moving in (np.ones(4), *np.eye(4)):
            box = _furthest(box, (widest - box) * moving, covered)
    left, top, right, bottom = box.tolist()
    width, height = right - left, bottom - top
    if width * height < 0.1 * lens.width * lens.height or min(lens.width, lens.height) < 2:
        raise RlxError(f"the lens distortion {dict(lens.terms)} leaves too little of the photo")
    return Lens(width, height, lens.fx, lens.fy, lens.cx - left, lens.cy - top)


def _furthest(box: np.ndarray, move: np.ndarray, test: Callable[[np.ndarray], bool]) -> np.ndarray:
    """`box` plus as much of `move`, in whole pixels, as passes `test`."""
    steps = int(abs(move).max())
    passed, failed, best = 0, steps + 1, box
    while failed - passed > 1:
        middle = (passed + failed) // 2
        trial = box + np.round(move * middle / steps)
        if test(trial):
            passed, best = middle, trial
        else:
            failed = middle
    return best


def _fold_radius(lens: Lens) -> float:
    """The tangent of the angle past which the model's polynomial turns back on itself."""
    radii = np.tan(np.linspace(0, 1.5, 400))
    x, y = np.array([[1, 1, -1, -1], [1, -1, 1, -1]])[..., None] * radii * math.sqrt(0.5)
    landed = np.hypot(*lens.rays(*lens.project(x, y)))
    with np.errstate(invalid="ignore"):
        rising = (np.diff(landed) > 0).all(axis=0)
    return float(radii[-1] if rising.all() else radii[rising.argmin()])
