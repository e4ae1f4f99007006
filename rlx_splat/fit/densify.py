"""Growing and pruning the splats, on the device."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from rlx_splat.capture import View
from rlx_splat.fit.recipe import Recipe
from rlx_splat.fit.splats import Splats
from rlx_splat.kernels.arrays import DeviceArray
from rlx_splat.kernels.device import Device
from rlx_splat.kernels.fit import layout, refine
from rlx_splat.scene import SH_COUNTS, scene_shapes

_MOST_CAMERAS = 512  # distances are measured to this many, evenly spread
_FRUSTUM_MARGIN = 1.2
SHORTEST_INTERVAL = 30


class Densifier(Protocol):
    """Decides which splats there are. It keeps no state, so a checkpoint needs none of it."""

    def is_due(self, step: int) -> bool:
        """Whether to be called before this step. The host waits for the device at each call."""

    def __call__(
        self, device: Device, splats: Splats[DeviceArray], step: int
    ) -> Splats[DeviceArray]:
        """The splats for `step`: these, or new ones. After an error, these must still be valid."""


def _frustum(view: View, origin: np.ndarray, clearance: float) -> np.ndarray:
    """For a point in the picture, the first two rows times its offset are below the third's."""
    fx, fy, cx, cy = view.camera.pinhole(view.width, view.height)
    half_width, half_height = view.width / 2, view.height / 2
    lens = np.array([[fx, 0, cx - half_width], [0, fy, cy - half_height], [0, 0, 1]])
    lens[:2] /= _FRUSTUM_MARGIN * np.array([[half_width], [half_height]])
    frustum = np.zeros((4, 4), np.float32)
    frustum[0] = *(view.camera.position - origin), clearance
    frustum[1:, :3] = lens @ view.camera.viewmat[:3, :3]
    return frustum


class SplitAndPrune:
    """At intervals, drops faint splats and splits those that the photos pull at hardest."""

    def __init__(
        self,
        device: Device,
        recipe: Recipe,
        views: Sequence[View],
        origin: np.ndarray,
        clearances: np.ndarray,
    ) -> None:
        self.recipe = recipe
        self.interval = max(SHORTEST_INTERVAL, recipe.steps // recipe.refinements)
        stride = -(-len(views) // _MOST_CAMERAS)
        pairs = zip(views[::stride], recipe.clearance * clearances[::stride], strict=True)
        self._frusta = device.upload(np.array([_frustum(v, origin, c) for v, c in pairs]))
        self._near = min(view.camera.near for view in views)

    def is_due(self, step: int) -> bool:
        return step % self.interval == 0 and 0 < step / self.recipe.steps <= self.recipe.prune_until

    def __call__(
        self, device: Device, splats: Splats[DeviceArray], step: int
    ) -> Splats[DeviceArray]:
        recipe, count = self.recipe, len(splats)
        time = step / recipe.steps
        if not count:
            return splats
        frusta = self._frusta, self._frusta.shape[0]
        device.launch(
            refine.measure_distances, splats.positions, splats.notes, count, *frusta, self._near
        )
        ranks = device.empty((count,), np.int32)
        histogram = device.empty((layout.RANKS,), np.int32)
        thresholds = recipe.faintest, recipe.least_pull
        device.launch(refine.rank_splats, splats.notes, count, *thresholds, ranks, histogram)
        counts = histogram.numpy()
        kept = count - int(counts[0])
        if not kept:
            return splats
        at_least = np.append(np.cumsum(counts[::-1])[::-1], 0)  # splats of each rank or above
        splitting = 2 + int(np.argmax(at_least[2:] <= self._most_new(kept, time)))

        chunks = -(-count // refine.CHUNK)
        starts = device.empty((2 * chunks,), np.int32)
        sources = device.empty((kept + int(at_least[splitting]),), np.int32)
        device.launch(refine.list_sources, ranks, count, splitting, chunks, starts, sources)
        sh_count = SH_COUNTS[-1] if time >= recipe.sh_from else 1
        new = _gather(device, splats, sources, sh_count)
        device.launch(refine.settle, *new.arrays()[:4], new.notes, sources, len(new), *recipe.split)
        return new

    def _most_new(self, kept: int, time: float) -> int:
        """An even share of the room that is left, but more at first."""
        recipe = self.recipe
        if not recipe.grow_from <= time <= recipe.grow_until:
            return 0
        rounds_left = 1 + (recipe.grow_until - time) * recipe.steps / self.interval
        return max(0, int((recipe.splats - kept) * min(1, 1.5 / rounds_left)))


def _gather(
    device: Device, old: Splats[DeviceArray], sources: DeviceArray, sh_count: int
) -> Splats[DeviceArray]:
    count = sources.size
    shapes = *scene_shapes(count, sh_count), (layout.NOTE_PLANES, count)
    new = Splats(*map(device.empty, shapes))
    for source, target in zip(old.arrays(), new.arrays(), strict=True):
        widths = source.size // len(old), target.size // count
        device.launch(refine.gather_rows, source, widths[0], sources, target, widths[1], count)
    device.launch(
        refine.gather_planes, old.notes, len(old), sources, new.notes, layout.NOTE_PLANES, count
    )
    return new
