"""Posed photos as plain data: what a scene is fitted to."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike

from rlx_splat.camera import Camera
from rlx_splat.checks import check_integer, real_array
from rlx_splat.errors import RlxError


@dataclass(frozen=True, eq=False)
class Photo:
    """Decoded pixels.

    `pixels` is (H, W, 4) uint8: RGB with alpha multiplied in, then alpha. With `has_alpha`,
    transparent pixels mean empty space. Where `mask` is False, nothing is known.
    """

    pixels: np.ndarray
    has_alpha: bool = False
    mask: np.ndarray | None = None

    @property
    def nbytes(self) -> int:
        """The memory that the pixels and the mask take."""
        return self.pixels.nbytes + (0 if self.mask is None else self.mask.nbytes)


@dataclass(frozen=True, eq=False)
class View:
    """One photo and the pinhole camera for the pixels that `load()` returns."""

    name: str
    camera: Camera
    width: int
    height: int
    load: Callable[[], Photo] = field(repr=False)

    @classmethod
    def from_image(
        cls,
        image: ArrayLike,
        camera: Camera,
        mask: ArrayLike | None = None,
        name: str = "image",
        *,
        premultiplied: bool | None = None,
    ) -> "View":
        """A view of a grey, RGB or RGBA array: floats in 0..1, uint16, or integers in 0..255.

        Unless `premultiplied` says otherwise, float RGBA already has its alpha multiplied in,
        as `render` returns it, and integer RGBA has not, as image files store it.
        """
        if not isinstance(camera, Camera):
            raise RlxError(f"camera must be a Camera, not {type(camera).__name__}")
        pixels = _pixels_from_array(image, premultiplied)
        height, width = pixels.shape[:2]
        if mask is not None:
            mask = real_array("mask", mask, bool).copy()
            if mask.shape != (height, width):
                raise RlxError(f"mask must have shape {(height, width)}, not {mask.shape}")
        photo = Photo(pixels, bool(pixels[..., 3].min() < 255), mask)
        fx, fy, cx, cy = camera.pinhole(width, height)
        intrinsics = np.array([[fx, 0, cx], [0, fy, cy], [0, 0, 1]])
        pinhole = Camera.from_matrices(camera.viewmat, intrinsics, camera.near, camera.far)
        return cls(str(name), pinhole, width, height, lambda: photo)


class Capture:
    """Views in name order, and any points known to lie on the scene's surfaces.

    `points` is (P, 3) float64 and `point_colors` (P, 3) float32 in 0..1, grey if not given.
    `test_names` names the views of the capture's own test split, if it has one.
    """

    def __init__(
        self,
        views: Iterable[View],
        points: ArrayLike | None = None,
        point_colors: ArrayLike | None = None,
        *,
        test_names: Iterable[str] = (),
    ) -> None:
        listed = list(views) if isinstance(views, Iterable) else []
        if not listed or not all(isinstance(view, View) for view in listed):
            raise RlxError("a capture needs a list of one or more Views; see View.from_image")
        self.views = sorted(listed, key=lambda view: view.name)
        self.test_names = frozenset(test_names)
        if unknown := self.test_names - {view.name for view in listed}:
            raise RlxError(f"test_names has {min(unknown)!r}, which is not the name of a view")

        self.points = real_array("points", np.empty((0, 3)) if points is None else points, float)
        if self.points.ndim != 2 or self.points.shape[1] != 3:
            raise RlxError(f"points must have shape (P, 3), not {self.points.shape}")
        if not np.isfinite(self.points).all():
            raise RlxError("points must be finite")
        if point_colors is None:
            point_colors = np.full(self.points.shape, 0.5)
        self.point_colors = unit_range("point_colors", point_colors)
        if self.point_colors.shape != self.points.shape:
            raise RlxError(
                f"point_colors must have shape {self.points.shape}, not {self.point_colors.shape}"
            )

    def __repr__(self) -> str:
        return f"Capture({len(self.views)} views, {len(self.points)} points)"

    def split(self, holdout: int = 8) -> tuple[list[View], list[View]]:
        """(training views, test views).

        The test views are the capture's own, or else every `holdout`th from the first. With
        `holdout=0`, or a single view, all views are for training.
        """
        check_integer("holdout", holdout, 0)
        if holdout == 0 or len(self.views) == 1:
            return list(self.views), []
        train: list[View] = []
        test: list[View] = []
        for index, view in enumerate(self.views):
            held_out = view.name in self.test_names if self.test_names else index % holdout == 0
            (test if held_out else train).append(view)
        if not train:
            cause = "the capture's test split" if self.test_names else f"holdout={holdout}"
            raise RlxError(f"{cause} leaves no view to train on; holdout=0 trains on all")
        return train, test


def unit_range(name: str, value: ArrayLike) -> np.ndarray:
    """Colours as float32 in 0..1, from floats in 0..1, uint16, or other integers in 0..255."""
    colors = real_array(name, value, np.float32)
    if not np.isfinite(colors).all():
        raise RlxError(f"{name} must be finite")
    dtype = np.asarray(value).dtype
    if dtype.kind in "iu":
        white = 65535 if (dtype.kind, dtype.itemsize) == ("u", 2) else 255
        if colors.min(initial=0) < 0 or colors.max(initial=0) > white:
            raise RlxError(f"{name} holds integers outside 0..255; pass uint16 or floats in 0..1")
        return colors / np.float32(white)
    # Renders overshoot 1 a little, but only unscaled bytes come near this.
    if colors.max(initial=0) > 16:
        raise RlxError(f"{name} holds floats up to {colors.max():g}; floats must be in 0..1")
    return colors.clip(0, 1)


def _pixels_from_array(image: ArrayLike, premultiplied: bool | None) -> np.ndarray:
    values = unit_range("image", image)
    if values.ndim == 2:
        values = values[..., None]
    if values.ndim != 3 or values.shape[2] > 4 or values.size == 0:
        raise RlxError(f"image must have shape (H, W) or (H, W, 1 to 4), not {np.shape(image)}")
    rgba = np.ones((*values.shape[:2], 4), np.float32)
    if values.shape[2] in (1, 3):
        rgba[..., :3] = values
    else:
        color, alpha = values[..., :-1], values[..., -1:]
        if premultiplied is None and np.asarray(image).dtype.kind == "f":
            if (color > 1.5 * alpha + 0.05).any():
                raise RlxError(
                    "image has colour where it is transparent: pass premultiplied=False if its "
                    "alpha is not multiplied in, or only its RGB if it includes a background"
                )
            premultiplied = True
        rgba[..., :3] = color if premultiplied else color * alpha
        rgba[..., 3:] = alpha
    return (rgba * 255 + 0.5).astype(np.uint8)
