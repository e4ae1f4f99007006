"""Choosing a good view of a scene that comes with no camera, and orbiting it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from rlx_splat.camera import Camera
from rlx_splat.capture import View
from rlx_splat.checks import check_real
from rlx_splat.io.cameras import NamedCamera
from rlx_splat.io.splats import drawable
from rlx_splat.scene import GaussianScene, host_scene
from rlx_splat.viewpoint import DEFAULT_FOV, Viewpoint, turned, unit

_SAMPLE_SIZE = 20_000
_USUAL_UP = np.array([0.0, -1.0, 0.0])  # COLMAP's, from photos held upright
_ELEVATION = math.radians(18)
_TURNS = np.radians(np.arange(0, 360, 30))
_MARGIN = 1.2
_PLANES_AT_ONCE = 4  # their distances stay in the cache


@dataclass
class _Blobs:
    """A sample of the visible splats, as spheres in world coordinates."""

    centres: np.ndarray
    sizes: np.ndarray
    opacities: np.ndarray
    colors: np.ndarray
    stands_for: float  # how many splats each one represents

    def select(self, mask: np.ndarray) -> "_Blobs":
        arrays = (self.centres, self.sizes, self.opacities, self.colors)
        centres, sizes, opacities, colors = (array[mask] for array in arrays)
        return _Blobs(centres, sizes, opacities, colors, self.stands_for)

    def middle(self) -> np.ndarray:
        return np.percentile(self.centres, (1, 99), axis=0).mean(axis=0)


def frame_scene(
    scene: GaussianScene,
    aspect: float = 16 / 9,
    fov_y_degrees: float | None = None,
    *,
    up: ArrayLike | None = None,
    for_orbit: bool = False,
) -> Viewpoint:
    """A view in which the scene's subject fills a picture `aspect` times as wide as it is high.

    A scene's own `viewpoint` is used, unless it no longer shows the splats.

    Floaters and far surroundings are ignored, except that the camera avoids standing behind them.
    Unless given, `up` is the normal of the ground if there is one, and otherwise -y.
    With `for_orbit`, the subject fits from every side.
    """
    check_real("aspect", aspect, 0, above=True)
    scene = host_scene(scene)
    blobs = _sample(scene)
    if (own := scene.viewpoint) and _in_view(own.camera(), blobs.centres).mean() > 0.01:
        changes: dict[str, Any] = {"up": up, "fov_y_degrees": fov_y_degrees}
        return replace(own, **{name: new for name, new in changes.items() if new is not None})
    fov_y_degrees = DEFAULT_FOV if fov_y_degrees is None else fov_y_degrees
    check_real("fov_y_degrees", fov_y_degrees, 0, 180, above=True)
    upward = _find_up(blobs.centres) if up is None else unit("up", up)
    is_subject = _find_subject(blobs)
    subject, others = blobs.select(is_subject), blobs.select(~is_subject)
    target = subject.middle()
    radius = float(np.median(np.linalg.norm(subject.centres - target, axis=1) + subject.sizes))

    tan_y = math.tan(math.radians(fov_y_degrees) / 2)
    backs = [turned(_first_direction(upward), upward, angle) for angle in _TURNS]
    fits = [_fit(subject, target, back, upward, tan_y * aspect, tan_y) for back in backs]
    appeal = np.array([_contrast(subject, back) for back in backs])
    appeal *= 1 + 0.15 * np.cos(_TURNS)  # all else equal, from where the first photo was taken
    if for_orbit:
        fits = [max(fits)] * len(fits)

    # Where surroundings hide the subject, it is worth stepping in front of them.
    closeness = np.array([1, 0.75, 0.55, 0.4])
    eyes = target + np.multiply.outer(closeness, np.array(backs) * np.array(fits)[:, None])
    clear = np.array([[_clearness(others, eye, target, radius) for eye in ring] for ring in eyes])
    if for_orbit:
        clear = np.sqrt(clear * clear.mean(axis=1, keepdims=True))
    scores = clear * appeal * closeness[:, None]
    return Viewpoint(eyes.reshape(-1, 3)[scores.argmax()], target, upward, fov_y_degrees)


def viewpoint_of(camera: Camera, scene: GaussianScene, width: int, height: int) -> Viewpoint:
    """What `camera` is looking at, so that it can be orbited or moved."""
    scene = host_scene(scene)
    right, down, forward = (unit("viewmat", row) for row in camera.viewmat[:3, :3])
    blobs = _sample(scene)
    centre = blobs.select(_find_subject(blobs)).middle()
    depth = abs((centre - camera.position) @ forward) or 1.0
    axis = np.eye(3)[np.abs(down).argmax()]
    is_level = abs(axis @ right) < 1e-3
    up = -np.sign(axis @ down) * axis if is_level else -down
    if scene.viewpoint and -down @ unit("up", scene.viewpoint.up) > 0.3:
        up = scene.viewpoint.up
    target = camera.position + depth * forward
    return Viewpoint(camera.position, target, up, _fov(camera, width, height))


def viewpoint_among(
    views: Sequence[View] | Sequence[NamedCamera], scene: GaussianScene
) -> Viewpoint:
    """From where a typical photo was taken, towards what the photos are of.

    A fitted scene looks right only from near its photos, and they also tell which way is up.
    """
    eyes = np.array([view.camera.position for view in views])
    axes = np.array([view.camera.viewmat[:3, :3] for view in views])
    rights, downs, forwards = (axes / np.linalg.norm(axes, axis=2, keepdims=True)).swapaxes(0, 1)

    # Cameras tilt up and down, but are seldom rolled: up is square to all their x axes.
    usual_down = downs[(downs @ downs.mean(axis=0)).argmax()]
    upright = np.abs(rights @ usual_down) < 0.8
    spread = rights[upright].T @ rights[upright] / upright.sum()
    down = downs[upright].sum(axis=0) + 1e-3 * usual_down
    up = -unit("up", np.linalg.solve(spread + 0.01 * np.eye(3), down))

    tilts = forwards @ up
    level = forwards - np.outer(tilts, up)
    typical = (level @ level.mean(axis=0) - 2 * np.abs(tilts - np.median(tilts)) + upright).argmax()
    view, eye, forward = views[typical], eyes[typical], forwards[typical]
    centres = _sample(scene).centres
    depths = (centres[_in_view(view.camera, centres)] - eye) @ forward
    target = eye + forward * (np.median(depths) if len(depths) else 1)

    if (meeting := _meeting_point(eyes, forwards)) is not None:
        nearest = max(np.linalg.norm(target - eye) / 5, 0.9 * np.linalg.norm(meeting - eye))
        if (meeting - eye) @ forward > nearest:
            target = meeting
    if abs(unit("direction", target - eye) @ up) > 0.98:  # photos taken straight down
        up = -downs[typical]
    return Viewpoint(eye, target, up, _fov(view.camera, view.width, view.height))


def _meeting_point(eyes: np.ndarray, forwards: np.ndarray) -> np.ndarray | None:
    """The point nearest to all the lines of sight, unless they are within about 3° of parallel."""
    across = np.eye(3) - forwards[:, :, None] * forwards[:, None, :]
    if np.linalg.eigvalsh(across.mean(axis=0))[0] < 0.003:
        return None
    return np.linalg.solve(across.sum(axis=0), np.einsum("nij,nj->i", across, eyes))


def _fov(camera: Camera, width: int, height: int) -> float:
    return math.degrees(2 * math.atan(height / 2 / camera.pinhole(width, height)[1]))


def _in_view(camera: Camera, points: np.ndarray) -> np.ndarray:
    """A mask of the points within about 30 degrees of the camera's axis."""
    local = (points - camera.position) @ camera.viewmat[:3, :3].T
    return local[:, 2] > 0.85 * np.linalg.norm(local, axis=1)


def _sample(scene: GaussianScene) -> _Blobs:
    count = min(len(scene), _SAMPLE_SIZE)
    some = scene.select(np.random.default_rng(0).choice(len(scene), count, replace=False))
    some = some.select(drawable(some))
    if not len(some):
        return _Blobs(scene.origin[None], np.ones(1), np.ones(1), np.ones((1, 3)), 1)
    some = some.select(some.opacities >= min(0.1, np.median(some.opacities)))
    sizes = np.exp(np.sort(some.scales)[:, 1:].mean(axis=1, dtype=np.float64).clip(-80, 80))
    centres = scene.origin + some.positions
    return _Blobs(centres, sizes, some.opacities, some.colors.clip(0, 1), len(scene) / count)


def _find_subject(blobs: _Blobs) -> np.ndarray:
    """A mask: all of a lone object but its floaters, or the dense heart of a wider scene."""
    centres = blobs.centres
    distances = np.linalg.norm(centres - np.median(centres, axis=0), axis=1)
    nearby = distances <= 3.5 * np.median(distances)
    if len(centres) < 100:
        return distances <= 10 * np.median(distances)
    # Surroundings were photographed from afar, so their splats are much larger than the subject's.
    inner, *_, outer = map(np.median, np.array_split(blobs.sizes[distances.argsort()], 5))
    if nearby.mean() > 0.95 and outer < 3.5 * inner:
        return nearby
    # Fitting spends its splats on the subject: find the ball that holds the most for its radius.
    shares = np.linspace(0.3, 0.9, 13)
    for _ in range(5):
        radii = np.quantile(distances, shares)
        heart = distances <= 1.1 * radii[(radii / shares).argmin()]
        distances = np.linalg.norm(centres - np.median(centres[heart], axis=0), axis=1)
    return heart


def _find_up(centres: np.ndarray) -> np.ndarray:
    """The normal of the largest plane that could be the ground, found by random sampling."""
    points = centres[:4000] - np.median(centres, axis=0)
    reach = np.median(np.linalg.norm(points, axis=1))
    points = points[np.linalg.norm(points, axis=1) < 3 * reach]
    if len(points) < 100:
        return _USUAL_UP
    a, b, c = points[np.random.default_rng(0).integers(len(points), size=(3, 600))]
    normals = np.cross(b - a, c - a)
    lengths = np.linalg.norm(normals, axis=1, keepdims=True)
    normals /= np.where(lengths > 0, lengths, np.nan)
    thickness = 0.03 * reach
    offsets = (normals * a).sum(axis=1, keepdims=True)
    on_plane = np.empty((len(normals), len(points)), bool)
    for first in range(0, len(normals), _PLANES_AT_ONCE):
        some = slice(first, first + _PLANES_AT_ONCE)
        on_plane[some] = np.abs(normals[some] @ points.T - offsets[some]) < thickness
    shares = np.count_nonzero(on_plane, axis=1) / len(points)
    for index in np.argsort(-shares)[:20]:
        if shares[index] < 0.15:
            break
        ground = points[on_plane[index]]
        normal = np.linalg.eigh(np.cov(ground.T))[1][:, 0]
        heights = (points - ground.mean(axis=0)) @ normal
        above, below = (np.mean(sign * heights > 3 * thickness) for sign in (1, -1))
        for up, over, under in ((normal, above, below), (-normal, below, above)):
            if _could_be_up(up, over, under):
                return up
    return _USUAL_UP


def _could_be_up(normal: np.ndarray, over: float, under: float) -> bool:
    """Judge a plane's normal, given the shares of the scene on that side of it and on the other.

    COLMAP's frame is tilted as the photos were, but frames with +z or +y up are levelled.
    """
    if under > 0.02 + over / 3:
        return False
    levelled = math.cos(math.radians(10))
    return bool(
        normal @ _USUAL_UP > math.cos(math.radians(60))
        or normal[2] > levelled
        or (normal[1] > levelled and over > 0.05 + 3 * under)
    )


def _first_direction(up: np.ndarray) -> np.ndarray:
    """From the target to the eye: towards -z, or -y if z is up, and a little above."""
    towards = np.array([0.0, -1.0, 0.0] if abs(up[2]) > 0.9 else [0.0, 0.0, -1.0])
    level = unit("direction", towards - up * (up @ towards))
    return level * math.cos(_ELEVATION) + up * math.sin(_ELEVATION)


def _fit(
    subject: _Blobs,
    target: np.ndarray,
    back: np.ndarray,
    up: np.ndarray,
    tan_x: float,
    tan_y: float,
) -> float:
    """How far along `back` the eye must be to see nearly all of the subject."""
    right = unit("right", np.cross(up, back))
    x, y, z = np.array([right, np.cross(back, right), back]) @ (subject.centres - target).T
    pad = 2 * np.minimum(subject.sizes, 3 * np.median(subject.sizes))
    needed = z + _MARGIN * np.maximum((np.abs(x) + pad) / tan_x, (np.abs(y) + pad) / tan_y)
    return float(np.percentile(needed, 99.5, method="higher"))


def _contrast(subject: _Blobs, back: np.ndarray) -> float:
    """How varied the colours are on this side of the subject. A front has more than a back."""
    heights = subject.centres @ back
    return 0.1 + float(subject.colors[heights >= np.percentile(heights, 75)].std(axis=0).mean())


def _clearness(others: _Blobs, eye: np.ndarray, target: np.ndarray, radius: float) -> float:
    """1 if no other splat stands between `eye` and the subject, and less the more they hide."""
    distance = np.linalg.norm(target - eye)
    offsets = others.centres - eye
    depths = offsets @ (target - eye) / (distance or 1)
    between = (depths > 0) & (depths < distance - radius)
    off_axis = np.einsum("ij,ij->i", offsets, offsets)[between] - depths[between] ** 2
    areas = others.sizes[between] ** 2
    # A Gaussian's mean over a Gaussian window, as wide as the cone from the eye to the subject.
    spread = areas + (0.6 * radius * depths[between] / distance) ** 2
    cover = others.opacities[between] * areas / spread * np.exp(-off_axis.clip(0) / (2 * spread))
    return 1 / (1 + 3 * others.stands_for * float(cover.sum()))
