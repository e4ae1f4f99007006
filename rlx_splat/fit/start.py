"""The splats that a fit starts from."""

from collections.abc import Sequence

import numpy as np
from scipy.spatial import KDTree

from rlx_splat.capture import View
from rlx_splat.cores import thread_count
from rlx_splat.errors import RlxError
from rlx_splat.fit.gaps import fill_gaps, sample
from rlx_splat.fit.recipe import Recipe
from rlx_splat.fit.splats import Splats
from rlx_splat.fit.stereo import stereo_points
from rlx_splat.io.capture.cache import PhotoCache
from rlx_splat.kernels.fit import layout

_SMALLEST, _LARGEST = 3e-4, 0.03  # a first splat's size, over its distance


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
    wanted = max(recipe.stereo_points - len(points) // 2, recipe.stereo_points // 3)
    wanted = min(wanted, max(room - len(points), room // 4))
    more, more_colors = stereo_points(views, photos, points, wanted, rng)
    points, colors = np.vstack([points, more]), np.vstack([colors, more_colors])
    more, more_colors = fill_gaps(views, photos, points, wanted, rng)
    points, colors = np.vstack([points, more]) - origin, np.vstack([colors, more_colors])
    if not len(points):
        raise RlxError("there is nothing to fit: the photos are transparent or masked all over")
    if len(points) > room:
        kept = rng.choice(len(points), room, replace=False)
        points, colors = points[kept], colors[kept]

    count, workers = len(points), thread_count()
    tree = KDTree(points, balanced_tree=False)
    order = tree.indices  # neighbours in space become neighbours in memory, which is faster
    points, colors = points[order], colors[order]
    gaps = tree.query(points, [2, 3, 4], workers=workers)[0]
    centres = np.array([view.camera.position for view in views]) - origin
    distances = np.maximum(KDTree(centres).query(points, workers=workers)[0], views[0].camera.near)
    largest = min(0.5, max(_LARGEST, 3 / count**0.5))  # few splats must still cover the photos
    sizes = np.sqrt(np.mean(gaps**2, axis=1)).clip(_SMALLEST * distances, largest * distances)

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
    points = sample(points)
    centres = np.array([view.camera.position for view in views])
    return KDTree(points).query(centres, [len(points) // 100 + 1])[0][:, 0]
