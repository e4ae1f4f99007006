"""Starting points for the parts of the photos that have none, such as sky and plain walls."""

from collections.abc import Sequence

import numpy as np
from scipy.spatial import KDTree

from rlx_splat.capture import View
from rlx_splat.io.capture.cache import PhotoCache

_MOST_VIEWS = 48
_MOST_CELLS = 600  # in each view
_POINTS_PER_CELL = 20
_SAMPLE = 30_000
_PUSHES = 1.4 ** np.arange(8)  # depths to try, as multiples of a view's far surfaces
_IN_THE_AIR = 0.12  # a guess that is this share of its depth from all surfaces is taken for sky,
_SKY = 4.0  # and goes this many times farther
_IN_FRONT = 0.8  # of the depth of the nearest point in a cell


def sample(points: np.ndarray) -> np.ndarray:
    """Enough of the points to tell where the gaps and the surfaces are."""
    return points[:: len(points) // _SAMPLE + 1]


class _Grid:
    """A view cut into cells, with the depth of the nearest point in each."""

    def __init__(self, view: View, cells: float, points: np.ndarray) -> None:
        side = max(1.0, (view.width * view.height / cells) ** 0.5)
        self.shape = max(1, round(view.height / side)), max(1, round(view.width / side))
        fx, fy, cx, cy = view.camera.pinhole(view.width, view.height)
        zoom = np.diag([self.shape[1] / view.width, self.shape[0] / view.height, 1])
        self.matrix = zoom @ [[fx, 0, cx], [0, fy, cy], [0, 0, 1]] @ view.camera.viewmat[:3, :3]
        self.eye, self.near = view.camera.position, view.camera.near
        self.nearest = np.full(self.shape[0] * self.shape[1], np.inf)
        np.minimum.at(self.nearest, *self.look(points)[1:])

    def look(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Which points are in the picture, and their cells and depths."""
        x, y, z = np.einsum("ij,nj->in", self.matrix, points - self.eye)
        height, width = self.shape
        inside = (z > self.near) & (x >= 0) & (x < width * z) & (y >= 0) & (y < height * z)
        x, y, z = x[inside], y[inside], z[inside]
        cells = (y / z).astype(int) * width + (x / z).astype(int)
        return inside, np.minimum(cells, height * width - 1), z

    def hides(self, points: np.ndarray) -> np.ndarray:
        """Which of these would stand in front of what the view is known to see."""
        inside, cells, depths = self.look(points)
        inside[inside] = (depths < _IN_FRONT * self.nearest[cells]) & (self.nearest[cells] < np.inf)
        return inside


def fill_gaps(
    views: Sequence[View],
    photos: PhotoCache,
    points: np.ndarray,
    least: int,
    rng: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray]:
    """Points and their colours. They go far back, where a wrong guess hides nothing.

    With hardly any `points`, there are about `least` of them.
    """
    chosen = np.unique(np.linspace(0, len(views) - 1, _MOST_VIEWS).astype(int)).tolist()
    known = sample(points)
    is_blind = len(known) < min(least / 10, _MOST_CELLS)
    cells = least / len(chosen) if is_blind else min(_MOST_CELLS, len(known) / _POINTS_PER_CELL)
    grids = [_Grid(views[index], max(cells, 1), known) for index in chosen]
    centres = np.array([grid.eye for grid in grids])
    usual_depth = float(np.linalg.norm(centres - centres.mean(axis=0), axis=1).max()) or 1.0

    eyes, offsets, colors = ([np.empty((0, 3))] for _ in range(3))
    for index, grid in zip(chosen, grids, strict=True):
        photo = photos.get(index)
        if photo.has_alpha and not is_blind:
            continue  # behind a cut-out object there is nothing
        empty = np.isinf(grid.nearest)
        far = np.percentile(grid.nearest[~empty], 90) if (~empty).sum() >= 5 else usual_depth
        if not is_blind:
            empty[grid.look(np.vstack(eyes) + np.vstack(offsets))[1]] = False
        places = np.array(np.divmod(np.flatnonzero(empty), grid.shape[1]))
        v, u = places + rng.uniform(0.25, 0.75, places.shape)
        height, width = photo.pixels.shape[:2]
        pixel = (v * height / grid.shape[0]).astype(int), (u * width / grid.shape[1]).astype(int)
        rgba = photo.pixels[pixel]
        solid = (rgba[:, 3] > 127) & (True if photo.mask is None else photo.mask[pixel])
        depths = max(far, 10 * grid.near) * rng.uniform(1.0, 1.2, len(u))
        offsets.append(np.linalg.solve(grid.matrix, [u * depths, v * depths, depths]).T[solid])
        eyes.append(np.tile(grid.eye, (solid.sum(), 1)))
        colors.append(rgba[solid, :3] / rgba[solid, 3:])
    origins, rays = np.vstack(eyes), np.vstack(offsets)
    if not is_blind and len(known):
        gaps = KDTree(known).query(origins + rays)[0]
        rays[gaps > _IN_THE_AIR * np.linalg.norm(rays, axis=1)] *= _SKY
    return _push_back(origins, rays, grids), np.vstack(colors)


def _push_back(eyes: np.ndarray, offsets: np.ndarray, grids: list[_Grid]) -> np.ndarray:
    """Move each point along its ray until it is in no other view's way."""
    points, blocking = eyes + offsets, np.arange(len(eyes))
    for push in _PUSHES[1:]:
        trial = points[blocking]
        blocking = blocking[np.any([grid.hides(trial) for grid in grids], axis=0)]
        points[blocking] = eyes[blocking] + push * offsets[blocking]
    return points
