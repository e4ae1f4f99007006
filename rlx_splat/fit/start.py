"""The splats that a fit starts from."""

from collections.abc import Sequence

import numpy as np
from scipy.spatial import KDTree

from rlx_splat.capture import View
from rlx_splat.fit.recipe import Recipe
from rlx_splat.fit.splats import Splats
from rlx_splat.fit.stereo import stereo_points
from rlx_splat.io.capture.cache import PhotoCache, thread_count
from rlx_splat.kernels.fit import layout

_GAP_VIEWS = 48
_GAP_CELLS = 600  # in each view
_SAMPLE = 30_000  # points that are enough to tell where the gaps and the surfaces are
_SMALLEST, _LARGEST = 3e-4, 0.02  # a first splat's size, over its distance


def _project(view: View, points: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Pixel coordinates and depths of the points that are in the picture."""
    fx, fy, cx, cy = view.camera.pinhole(view.width, view.height)
    x, y, z = np.einsum("ij,nj->in", view.camera.viewmat[:3, :3], points - view.camera.position)
    with np.errstate(all="ignore"):
        u, v = x / z * fx + cx, y / z * fy + cy
    inside = (z > view.camera.near) & (u >= 0) & (u < view.width) & (v >= 0) & (v < view.height)
    return u[inside], v[inside], z[inside]


def _sample(points: np.ndarray) -> np.ndarray:
    return points[:: len(points) // _SAMPLE + 1]


def _fill_gaps(
    views: Sequence[View],
    photos: PhotoCache,
    points: np.ndarray,
    least: int,
    rng: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray]:
    """Points for the parts of the photos that have none, such as sky and plain walls.

    They go behind most of what the view sees, where a wrong guess hides nothing. With no points
    at all, there are about `least` of them.
    """
    chosen = np.unique(np.linspace(0, len(views) - 1, _GAP_VIEWS).astype(int)).tolist()
    cells = _GAP_CELLS if len(points) else max(_GAP_CELLS, least / len(chosen))
    centres = np.array([view.camera.position for view in views])
    usual_depth = float(np.linalg.norm(centres - centres.mean(axis=0), axis=1).max()) or 1.0
    known, found, colors = _sample(points), [np.empty((0, 3))], [np.empty((0, 3))]
    for index in chosen:
        view, photo = views[index], photos.get(index)
        if photo.has_alpha and len(points) >= _GAP_CELLS:
            continue  # behind a cut-out object there is nothing
        side = max(1.0, (view.width * view.height / cells) ** 0.5)
        shape = max(1, round(view.height / side)), max(1, round(view.width / side))
        cell_height, cell_width = view.height / shape[0], view.width / shape[1]
        u, v, depths = _project(view, known)
        empty = np.ones(shape, bool)
        empty[(v / cell_height).astype(int), (u / cell_width).astype(int)] = False
        rows, columns = np.nonzero(empty)
        u = (columns + rng.uniform(0.25, 0.75, len(rows))) * cell_width
        v = (rows + rng.uniform(0.25, 0.75, len(rows))) * cell_height
        pixel = v.astype(int), u.astype(int)
        rgba = photo.pixels[pixel]
        solid = (rgba[:, 3] > 127) & (True if photo.mask is None else photo.mask[pixel])
        far = float(np.percentile(depths, 90)) if len(depths) >= 10 else usual_depth
        depth = max(far, 10 * view.camera.near) * rng.uniform(1.0, 1.2, len(rows))
        fx, fy, cx, cy = view.camera.pinhole(view.width, view.height)
        rays = np.stack([(u - cx) / fx, (v - cy) / fy, np.ones(len(rows))])
        offsets = np.linalg.solve(view.camera.viewmat[:3, :3], rays * depth).T
        found.append(view.camera.position + offsets[solid])
        colors.append(rgba[solid, :3] / rgba[solid, 3:])
        if len(points):
            known = np.vstack([known, found[-1]])
    return np.vstack(found), np.vstack(colors)


def _spatial_order(tree: KDTree) -> np.ndarray:
    """Neighbours in space become neighbours in memory, which the kernels read faster."""
    return tree.indices


def first_splats(
    views: Sequence[View],
    photos: PhotoCache,
    points: np.ndarray,
    colors: np.ndarray,
    origin: np.ndarray,
    recipe: Recipe,
    rng: np.random.Generator,
) -> Splats[np.ndarray]:
    """Round splats at the capture's points, at stereo points and in the gaps, from `origin`."""
    room = max(1, recipe.splats * 3 // 4)
    wanted = min(recipe.stereo_points, max(room - len(points), room // 4))
    more, more_colors = stereo_points(views, photos, points, wanted, rng)
    points, colors = np.vstack([points, more]), np.vstack([colors, more_colors])
    more, more_colors = _fill_gaps(views, photos, points, wanted, rng)
    points, colors = np.vstack([points, more]) - origin, np.vstack([colors, more_colors])
    if len(points) > room:
        kept = rng.choice(len(points), room, replace=False)
        points, colors = points[kept], colors[kept]

    count, workers = len(points), thread_count()
    tree = KDTree(points, balanced_tree=False)
    order = _spatial_order(tree)
    points, colors = points[order], colors[order]
    gaps = tree.query(points, [2, 3, 4], workers=workers)[0]
    centres = np.array([view.camera.position for view in views]) - origin
    distances = np.maximum(KDTree(centres).query(points, workers=workers)[0], views[0].camera.near)
    sizes = np.sqrt(np.mean(gaps**2, axis=1)).clip(_SMALLEST * distances, _LARGEST * distances)

    notes = np.zeros((layout.NOTE_PLANES, count))
    notes[layout.LOGIT] = np.log(recipe.first_opacity / (1 - recipe.first_opacity))
    notes[layout.DISTANCE] = distances
    arrays = (
        points,
        np.log(sizes)[:, None].repeat(3, axis=1),
        np.tile([1, 0, 0, 0], (count, 1)),
        np.full(count, recipe.first_opacity),
        colors.clip(0.01, 1),  # a colour below zero has no gradient
        np.zeros((count, 1, 3)),
        notes,
    )
    return Splats(*(np.ascontiguousarray(array, np.float32) for array in arrays))


def clearances(views: Sequence[View], points: np.ndarray) -> np.ndarray:
    """How far each camera is from the nearest surfaces, with a few stray points left out."""
    points = _sample(points)
    if not len(points):
        return np.zeros(len(views))
    centres = np.array([view.camera.position for view in views])
    return KDTree(points).query(centres, [len(points) // 100 + 1])[0][:, 0]
