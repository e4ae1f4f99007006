"""Starting points for a fit, from posed photos alone.

A few well-spread reference views each get a small depth map, by sweeping planes of inverse depth
against their neighbours. Depths that the other maps and the silhouettes bear out become points.
"""

import itertools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import numpy as np
from PIL import Image
from scipy import ndimage

from rlx_splat.capture import Photo, View
from rlx_splat.checks import check_integer
from rlx_splat.cores import thread_count
from rlx_splat.io.capture.cache import PhotoCache
from rlx_splat.io.capture.resample import image_pixels, shared_image

MAX_REFERENCES = 48
NEIGHBOURS = 4
BEST_ANGLE = 0.15  # radians between two views of a point: enough parallax, little change of look
PIXELS_PER_POINT = 14
PILOT_PIXELS = 1500
MAX_PLANES = 80
FARTHEST = 30  # times a view's typical depth; whatever is beyond, such as sky, is put here
CHANNEL_COST = 20  # the most that one of a pixel's four features can cost
NO_MATCH = np.uint32(0x7F7F7F7F)  # features that differ that much from all real ones
MAX_THREADS = 6  # more only queue for the GIL
CHUNK = 1 << 18
CHANCE_SHIFT = 4  # pixels by which a picture is moved to see what a wrong match costs
LEAD = 0.06  # the share by which a depth's cost must beat that of any other, to count at all
SURE = 0.3  # and to stand without a second map's support
WORST = 0.5  # of the highest possible cost


class _Rig:
    """All the cameras, in a world of unit size, with picture coordinates from 0 to 1."""

    def __init__(self, views: Sequence[View]) -> None:
        centres = np.array([view.camera.position for view in views])
        self.origin = centres.mean(axis=0)
        self.size = float(np.linalg.norm(centres - self.origin, axis=1).mean())
        self.centres = (centres - self.origin) / (self.size or 1)
        matrices = []
        for view in views:
            fx, fy, cx, cy = view.camera.pinhole(view.width, view.height)
            lens = np.array([[fx, 0, cx], [0, fy, cy], [0, 0, 1]])
            matrix = lens / [[view.width], [view.height], [1]] @ view.camera.viewmat[:3, :3]
            matrices.append(matrix / np.linalg.norm(matrix[2]))
        self.matrices = np.array(matrices)
        self.forward = self.matrices[:, 2]
        self.shifts = -(self.matrices @ self.centres[..., None])

    def rays(self, view: int, u: np.ndarray, v: np.ndarray) -> np.ndarray:
        """(3, N) steps of unit depth through these places in a view's picture."""
        return np.linalg.inv(self.matrices[view]) @ np.stack([u, v, np.ones_like(u)])

    def project(self, views: np.ndarray | int, points: np.ndarray) -> tuple[np.ndarray, ...]:
        """u, v, inverse depth and whether in the picture, for (3, N) points in each view."""
        matrices, shifts = (each[views].astype(np.float32) for each in (self.matrices, self.shifts))
        seen = np.einsum("...ij,jn->...in", matrices, points.astype(np.float32)) + shifts
        nearness = 1 / np.maximum(seen[..., 2, :], 1e-9)
        u, v = seen[..., 0, :] * nearness, seen[..., 1, :] * nearness
        return u, v, nearness, (abs(u - 0.5) < 0.5) & (abs(v - 0.5) < 0.5) & (nearness < 1e8)

    def spread_out(self, count: int) -> list[int]:
        """Views that differ as much as they can in place and direction."""
        poses = np.c_[self.centres, self.forward]
        chosen: list[int] = []
        gaps = np.full(len(poses), np.inf)
        while len(chosen) < count and gaps.max() > 0:
            chosen.append(int(gaps.argmax()))
            gaps = np.minimum(gaps, np.linalg.norm(poses - poses[chosen[-1]], axis=1))
        return chosen

    def neighbours(self, view: int, depth: float) -> list[int]:
        """The best views to match a scene at this depth against, from all sides."""
        u, v = np.mgrid[0.2:0.9:0.3, 0.2:0.9:0.3].reshape(2, -1)
        rays = self.rays(view, u, v)
        points = self.centres[view, :, None] + depth * rays
        overlap = self.project(np.arange(len(self.centres)), points)[3]
        others = points - self.centres[..., None]
        lengths = np.linalg.norm(rays, axis=0), np.linalg.norm(others, axis=1) + 1e-12
        angles = np.arccos(((rays * others).sum(1) / lengths[0] / lengths[1]).clip(-1, 1)) + 1e-9
        misfit = (np.log(angles / BEST_ANGLE) / 0.7) ** 2
        misfit += (np.log(lengths[1] / lengths[0] / depth) / 0.25) ** 2
        scores = (overlap * (angles > 0.002) * (angles < 1.2) * np.exp(-misfit / 2)).mean(axis=1)
        sides = self.centres - self.centres[view]
        sides /= np.linalg.norm(sides, axis=1, keepdims=True) + 1e-12
        chosen: list[int] = []
        while len(chosen) < NEIGHBOURS and scores.max() > 1e-9:
            chosen.append(best := int(scores.argmax()))
            scores *= 1 - 0.85 * (sides @ sides[best]).clip(0, 1) ** 2
            scores[best] = 0
        return chosen


class _Thumbnail:
    """A photo at twice the width of a depth map of about `pixels`, ready for matching."""

    def __init__(self, photo: Photo, pixels: int) -> None:
        height, width = photo.pixels.shape[:2]
        scale = min(1.0, (pixels / (width * height)) ** 0.5)
        size = 2 * max(1, round(width * scale)), 2 * max(1, round(height * scale))
        small = shared_image(photo.pixels, "CMYK").resize(size, Image.Resampling.BILINEAR, None, 1)
        rgba = image_pixels(small)
        known = np.ones(size[::-1], bool)
        if photo.mask is not None:
            mask = Image.fromarray(photo.mask.view(np.uint8) * np.uint8(255))
            known = np.asarray(mask.resize(size, Image.Resampling.BILINEAR)) == 255
        self.photo = Photo(rgba, photo.has_alpha, None if photo.mask is None else known)
        self.solid = known & (rgba[..., 3] > 127)
        self.features = np.full((size[1] + 2, size[0] + 2), NO_MATCH)  # with a border
        self.features[1:-1, 1:-1] = np.where(self.solid, _features(rgba), NO_MATCH)


def _features(rgba: np.ndarray) -> np.ndarray:
    """Four 6-bit numbers a pixel that exposure hardly changes: fine and broad contrast, hue."""
    red, green, blue = np.moveaxis(rgba[..., :3], 2, 0).astype(np.float32, order="C")
    grey = red + green + blue + 24
    fine = grey - ndimage.uniform_filter(grey, 7)
    fine /= ndimage.uniform_filter(abs(fine), 9) + 2
    broad = grey / ndimage.uniform_filter(grey, 21) - 1
    broad /= abs(broad) + 0.15
    planes = 12 * fine, 31 * broad, 120 * (red - green) / grey, 120 * (blue - green) / grey
    packed = np.empty(rgba.shape, np.uint8)
    for channel, plane in enumerate(planes):
        packed[..., channel] = (plane + 32).clip(0, 63)
    return packed.view(np.uint32)[..., 0]


@dataclass
class _DepthMap:
    view: int
    nearness: np.ndarray  # inverse depth; NaN where there is no clear match
    sure: np.ndarray  # the match is clear enough to stand without a second map's support
    step: float  # between planes
    colors: np.ndarray


def _pixel_grid(shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """u and v of each depth map pixel, which is every second pixel of a thumbnail."""
    rows, columns = np.indices(shape).reshape(2, -1)
    return (columns + 0.25) / shape[1], (rows + 0.25) / shape[0]


def _window_sums(volume: np.ndarray, stride: int = 1) -> np.ndarray:
    """Sums of 3 by 3 places `stride` apart in each plane. Windows stop at the edges."""
    for axis in (1, 2):
        source = volume.swapaxes(1, axis)
        volume = volume.astype(np.uint16)
        total = volume.swapaxes(1, axis)
        total[:, stride:] += source[:, :-stride]
        total[:, :stride] += source[:, :stride]
        total[:, :-stride] += source[:, stride:]
        total[:, -stride:] += source[:, -stride:]
    return volume


def _costs(
    own: np.ndarray, other: np.ndarray, far: np.ndarray, shift: np.ndarray, planes: np.ndarray
) -> np.ndarray:
    """How unlike each pixel is to where each plane puts it in `other`: at far + plane * shift."""
    height, width = other.shape
    costs = np.empty((len(planes), own.size), np.uint16)
    band = max(1, CHUNK // own.size)
    for start in range(0, len(planes), band):
        u, v, z = far[:, None] + (shift[:, None] * planes[start : start + band])[..., None]
        z.clip(1e-6, np.inf, out=z)
        u /= z
        v /= z
        index = v.clip(0, height - 1, out=v).astype(np.int32)
        index *= width
        index += u.clip(0, width - 1, out=u).astype(np.int32)
        costs[start : start + band] = _differences(other.take(index, mode="wrap"), own)
    return costs.reshape(-1, *own.shape)


def _differences(words: np.ndarray, own: np.ndarray) -> np.ndarray:
    """Overwrite each row of features with its pixels' distances from `own`."""
    gaps = words.view(np.int8)
    gaps -= own.reshape(-1).view(np.int8)
    np.minimum(np.abs(gaps, out=gaps), np.full(gaps.shape[1], CHANNEL_COST, np.int8), out=gaps)
    words *= 0x01010101  # sums the four bytes into the top one
    words >>= 24
    return words


def _chance_cost(own: np.ndarray) -> np.ndarray:
    """What a window costs against the wrong part of its own picture.

    No plane may cost more, or those that leave a neighbour's picture would lose to any mismatch.
    """
    padded = np.pad(own, CHANCE_SHIFT, mode="reflect")
    corners = itertools.product((0, 2 * CHANCE_SHIFT), repeat=2)
    moved = np.stack([padded[y:, x:][: len(own), : own.shape[1]].ravel() for y, x in corners])
    costs = _window_sums(_differences(moved, own).reshape(-1, *own.shape))
    return costs.mean(axis=0, keepdims=True).astype(np.uint16)


def _sweep(
    rig: _Rig, view: int, thumbnails: dict[int, _Thumbnail], low: float, high: float
) -> _DepthMap:
    """Match `view` against the other thumbnails, at inverse depths from `low` to `high`."""
    reference = thumbnails[view]
    solid = reference.solid[::2, ::2]
    own = np.ascontiguousarray(reference.features[1:-1:2, 1:-1:2])
    rays = rig.rays(view, *_pixel_grid(own.shape))
    pairs, travel = [], []
    for other, thumbnail in thumbnails.items():
        if other != view:
            height, width = thumbnail.solid.shape
            matrix = np.array([[width, 0, 1], [0, height, 1], [0, 0, 1]]) @ rig.matrices[other]
            shift = matrix @ (rig.centres[view] - rig.centres[other])
            far = np.einsum("ij,jn->in", matrix, rays)
            pairs.append((thumbnail.features, far.astype(np.float32), shift.astype(np.float32)))
            travel.append(np.hypot(*(shift[:2] - shift[2] * np.array([width, height]) / 2)))
    # About one depth map pixel from each plane to the next.
    count = int(np.clip(np.median(travel) / 2 * (high - low), MAX_PLANES // 3, MAX_PLANES))
    planes, step = np.linspace(low, high, count, retstep=True, dtype=np.float32)

    # The two best neighbours judge each pixel, as the others may not see it.
    first = second = _chance_cost(own)
    for features, far, shift in pairs:
        costs = _window_sums(_costs(own, features, far, shift, planes))
        second = np.minimum(second, np.maximum(first, costs))
        first = np.minimum(first, costs)
    total = _window_sums((first + second if len(pairs) > 1 else 2 * first) * solid, 2)
    total += _window_sums(total >> 4, 5)
    weight = _window_sums(solid[None] * np.uint16(18 * 4 * CHANNEL_COST), 2)
    weight += _window_sums(weight >> 4, 5)

    ranked = total.astype(np.uint32) << 8
    ranked |= np.arange(count, dtype=np.uint32)[:, None, None]
    best = (ranked.min(axis=0) & 0xFF).astype(np.int16)
    around = (best + np.arange(-1, 2)[:, None, None]).clip(0, count - 1)
    before, least, after = np.take_along_axis(total, around, 0).astype(np.float32)
    nearby = abs(np.arange(count, dtype=np.int16)[:, None, None] - best) <= 3
    rival = (total | nearby * np.uint16(0xFFFF)).min(axis=0)
    lead = (rival - least) / (rival + 0.02 * weight[0] + 1)
    offset = (before - after) / (2 * (np.maximum(before, after) - least) + 1e-3)
    nearness = np.maximum(low + (best + offset) * step, 0).astype(np.float32)
    within = (best < count - 1) & ((best > 0) | (low == 0))
    nearness[~(solid & within & (lead > LEAD) & (least < WORST * weight[0]))] = np.nan
    sure = (lead > SURE) & (len(pairs) > 1)
    return _DepthMap(view, nearness, sure, float(step), reference.photo.pixels[::2, ::2])


class _Matcher:
    """Makes depth maps, from thumbnails that each photo yields once."""

    def __init__(self, rig: _Rig, photos: PhotoCache, known: np.ndarray, pixels: int) -> None:
        self.rig, self.photos, self.known, self.pixels = rig, photos, known, pixels
        self.thumbnails: dict[tuple[int, int], _Thumbnail] = {}

    def thumbnail(self, view: int, pixels: int) -> _Thumbnail:
        if (view, pixels) not in self.thumbnails:
            is_full = pixels == self.pixels
            photo = self.photos.get(view) if is_full else self.thumbnail(view, self.pixels).photo
            self.thumbnails[view, pixels] = _Thumbnail(photo, pixels)
        return self.thumbnails[view, pixels]

    def sweep(
        self, view: int, depth: float, pixels: int, low: float, high: float
    ) -> _DepthMap | None:
        neighbours = self.rig.neighbours(view, depth)
        thumbnails = {each: self.thumbnail(each, pixels) for each in (view, *neighbours)}
        return _sweep(self.rig, view, thumbnails, low, high) if neighbours else None

    def first_guess(self, view: int) -> float:
        """A depth for the scene. Too near is better than too far, as sweeps run to infinity."""
        _, _, nearness, inside = self.rig.project(view, self.known)
        if inside.sum() >= 20:
            return 1 / float(np.median(nearness[inside]))
        gaps = np.linalg.norm(self.rig.centres - self.rig.centres[view], axis=1)
        alike = self.rig.forward @ self.rig.forward[view] > 0.5
        return 2.5 * float(gaps[alike & (gaps > 0.02)].min(initial=1))

    def depth_map(self, view: int) -> _DepthMap | None:
        """Find the range of depths with tiny sweeps, then sweep that range."""
        depth = self.first_guess(view)
        low, high = 0.0, 3 / depth
        for _ in range(4):
            pilot = self.sweep(view, depth, PILOT_PIXELS, 0, 3 / depth)
            found = np.empty(0) if pilot is None else pilot.nearness[pilot.nearness >= 0]
            if pilot is None or len(found) < 30:
                depth *= 2.5
                continue
            lowest, typical, highest = np.percentile(found, (2, 60, 98)).tolist()
            low, high = max(0, 0.6 * lowest - pilot.step), 1.25 * highest + pilot.step
            change = 1 / max(typical * depth, 1 / 6)
            depth *= change
            if 0.5 < change < 2.5:
                break
        result = self.sweep(view, depth, self.pixels, low if low > 0.1 * high else 0, high)
        if result is not None:
            np.maximum(result.nearness, 1 / (FARTHEST * depth), out=result.nearness)
        return result


class _Atlas:
    """Pictures of different sizes, one for each of `views`, that are looked up all at once."""

    def __init__(self, rig: _Rig, pictures: dict[int, np.ndarray], offset: float) -> None:
        self.rig, self.views, self.offset = rig, np.array(list(pictures)), offset
        shapes = np.array([each.shape for each in pictures.values()], np.int32)
        self.heights, self.widths = shapes.T[..., None]
        self.starts = (np.cumsum(shapes.prod(1)) - shapes.prod(1))[:, None].astype(np.int32)
        self.values = np.concatenate([each.ravel() for each in pictures.values()])

    def look(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each view and point: the picture's value, the inverse depth, and whether in view."""
        u, v, nearness, inside = self.rig.project(self.views, points)
        row, column = (
            np.minimum(
                (at.clip(0, 1) * size.astype(np.float32) + self.offset).astype(np.int32), size - 1
            )
            for at, size in ((v, self.heights), (u, self.widths))
        )
        return self.values.take(self.starts + row * self.widths + column), nearness, inside


def _candidates(
    own: _DepthMap, maps: _Atlas, steps: np.ndarray, known: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A map's points that the others bear out, their colours, and how much each is needed."""
    rig, shape = maps.rig, own.nearness.shape
    pixels = np.flatnonzero(own.nearness > 0)
    u, v = (each[pixels] for each in _pixel_grid(shape))
    points = rig.centres[own.view, :, None] + rig.rays(own.view, u, v) / own.nearness.flat[pixels]
    mapped, nearness, inside = maps.look(points)
    inside &= (maps.views != own.view)[:, None]
    ahead = (nearness - mapped) / (0.02 * nearness + 0.5 * steps)
    support = (inside & (abs(ahead) < 1)).sum(axis=0)
    seen_through = (inside & (ahead > 3)).sum(axis=0)
    keep = support + own.sure.flat[pixels] > seen_through

    u, v, nearness, inside = rig.project(own.view, known)
    cells = (v[inside] * shape[0]).astype(int) * shape[1] + (u[inside] * shape[1]).astype(int)
    on_surface = abs(own.nearness.take(cells, mode="clip") / nearness[inside] - 1) < 0.1
    crowd = np.bincount(cells[on_surface], minlength=own.nearness.size)[: own.nearness.size]
    crowd = ndimage.uniform_filter(crowd.reshape(shape).astype(np.float32), 5).flat[pixels]
    need = (1 + support) ** -0.5 / (1 + 10 * crowd)
    return points[:, keep], own.colors.reshape(-1, 4)[pixels[keep]], need[keep]


def stereo_points(
    views: Sequence[View],
    photos: PhotoCache,
    known_points: np.ndarray | None,
    count: int,
    rng: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray]:
    """Up to `count` points on the surfaces that `views` see: (N, 3) float64 and float32 colours.

    `photos` holds the photos of `views`, in the same order. `known_points` are not returned: new
    points favour the places that lack them. Views without parallax or texture yield few or none.
    """
    check_integer("count", count, 0)
    nothing = np.empty((0, 3)), np.empty((0, 3), np.float32)
    if count == 0 or len(views) < 2 or (rig := _Rig(views)).size == 0:
        return nothing
    known = np.empty((0, 3)) if known_points is None else np.asarray(known_points, np.float64)
    known = ((known[:: len(known) // 50_000 + 1] - rig.origin) / rig.size).T
    references = rig.spread_out(int(np.clip(count**0.5 / 5, 8, MAX_REFERENCES)))
    pixels = int(np.clip(PIXELS_PER_POINT * count / len(references), 3000, 30_000))
    matcher = _Matcher(rig, photos, known, pixels)

    with ThreadPoolExecutor(min(thread_count(), MAX_THREADS), "rlx-splat-stereo") as pool:
        maps = [each for each in pool.map(matcher.depth_map, references) if each is not None]
        if not maps:
            return nothing
        atlas = _Atlas(rig, {each.view: each.nearness for each in maps}, 0.25)
        steps = np.array([[each.step] for each in maps], np.float32)
        check = partial(_candidates, maps=atlas, steps=steps, known=known)
        found = list(zip(*pool.map(check, maps), strict=True))
        points, rgba, need = np.hstack(found[0]), np.vstack(found[1]), np.hstack(found[2])

        # Sorting by these keys draws without replacement, in proportion to need.
        order = np.argsort(rng.exponential(size=len(need)) / need)
        empty = {
            view: _empty_space(each.photo)
            for (view, size), each in sorted(matcher.thumbnails.items())
            if size == pixels and each.photo.has_alpha
        }
        if empty and len(order):
            carve = partial(_inside_silhouettes, _Atlas(rig, empty, 0))
            order = order[: 2 * count]
            batches = np.array_split(points[:, order], len(order) // 4096 + 1, axis=1)
            order = order[np.concatenate(list(pool.map(carve, batches)))]

    order = order[:count]
    colors = (rgba[order, :3] / rgba[order, 3:]).clip(0, 1).astype(np.float32)
    return np.ascontiguousarray(points[:, order].T) * rig.size + rig.origin, colors


def _empty_space(photo: Photo) -> np.ndarray:
    """Where a thumbnail is known to be transparent, with a pixel's margin."""
    clear = photo.pixels[..., 3] < 16
    return ndimage.minimum_filter(clear if photo.mask is None else clear & photo.mask, 3)


def _inside_silhouettes(empty: _Atlas, points: np.ndarray) -> np.ndarray:
    is_empty, _, inside = empty.look(points)
    return ~(is_empty & inside).any(axis=0)
