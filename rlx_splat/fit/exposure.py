"""Exposure that changes between photos.

At first each photo gets the gain that matches the render's brightness to its own, so that exposure
leaves no mark on the geometry. But a camera's automatic exposure mostly follows where it points,
and then it is how the scene looks from there: a new view should show it too. So part-way through,
the share that neighbouring views predict is handed over to the scene's view-dependent colour.
Where they predict it well, a photo's small departures from them are handed over too.
Exposure that jumps at random stays in the gains, which are never exported.
"""

from collections.abc import Sequence

import numpy as np
from scipy.spatial import KDTree

from rlx_splat.capture import View
from rlx_splat.kernels.fit.layout import NEAREST

_CONVINCING = 2 / 3  # a slope from which all that neighbours share is handed over


def find_neighbours(views: Sequence[View]) -> np.ndarray:
    """For each view, those most like it in place and direction; the nearer, the more often."""
    centres = np.array([view.camera.position for view in views])
    centres -= centres.mean(axis=0)
    centres /= np.linalg.norm(centres, axis=1).mean() or 1
    poses = np.c_[centres, [view.camera.viewmat[2, :3] for view in views]]
    ranks = np.arange(NEAREST) % len(views) + 1
    nearest = KDTree(poses).query(poses, ranks.tolist())[1]
    return nearest[nearest].reshape(len(views), -1).astype(np.int32)


def kept_from_scene(exposures: np.ndarray, neighbours: np.ndarray) -> np.ndarray:
    """The part of each neighbourhood's mean log exposure that is chance, and stays in the gains."""
    exposures = exposures - exposures.mean(axis=0)
    others = (neighbours != np.arange(len(neighbours))[:, None])[..., None]
    predicted = (exposures[neighbours] * others).sum(axis=1) / np.maximum(others.sum(axis=1), 1)
    # Regress each view on its neighbours, and trust the slope less one standard error.
    spread = np.square(predicted).sum() + 1e-12
    slope = (predicted * exposures).sum() / spread
    error = np.sqrt(np.square(exposures - slope * predicted).sum() / spread / len(exposures))
    return (1 - np.clip((slope - error) / _CONVINCING, 0, 1)) * exposures[neighbours].mean(axis=1)
