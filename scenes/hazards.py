"""Scenes that are each aimed at one thing that a rasterizer may get wrong.

Splats are placed by the pixel that they land on and sized in pixels, so that each scene can be
read against the bins of 32x32 pixels that a GPU works in.
"""

from dataclasses import replace

import numpy as np
from numpy.random import Generator
from numpy.typing import ArrayLike

from rlx_splat.camera import Camera
from rlx_splat.params import RenderParams
from rlx_splat.scene import GaussianScene

Setup = tuple[GaussianScene, Camera, RenderParams]
Span = tuple[ArrayLike, ArrayLike]  # the least and the greatest, alike for all axes or one for each

_PARAMS = RenderParams(width=112, height=80)


def needles(rng: Generator) -> Setup:
    camera = _camera()
    sizes = (6, 0.05, 0.05), (40, 0.6, 0.6)
    return _scatter(rng, 250, camera, sizes=sizes, opacities=(0.3, 1)), camera, _PARAMS


def flat_discs(rng: Generator) -> Setup:
    camera = _camera()
    return _scatter(rng, 300, camera, sizes=((2, 2, 1e-5), (8, 8, 1e-2))), camera, _PARAMS


def sh3(rng: Generator) -> Setup:
    camera = _camera(fov_y_degrees=100)
    scene = _scatter(rng, 400, camera, sizes=(1.5, 5))
    return replace(scene, sh_coeffs=rng.normal(0, 0.35, (len(scene), 16, 3))), camera, _PARAMS


def opaque_stack(rng: Generator) -> Setup:
    camera = _camera()
    scene = _scatter(rng, 600, camera, at=((30, 25), (70, 55)), sizes=(4, 14), opacities=(0.9, 1))
    scene.opacities[::2] = 1
    return scene, camera, _PARAMS


def equal_depths(rng: Generator) -> Setup:
    # Whole sixteenths, seen along an axis, make z and the squared distance exact in float32.
    camera, params = Camera.look_at((0, 0, 4), (0, 0, 0), (0, 1, 0), 55), RenderParams(96, 96)
    wide = _scatter(rng, 300, camera, params, sizes=(2, 6), opacities=(0.3, 0.9))
    wide.positions[:, :2] = rng.integers(-7, 8, (len(wide), 2)) / 4
    wide.positions[:, 2] = rng.integers(-2, 1, len(wide)) / 2
    crowd = _scatter(rng, 2300, camera, params, sizes=(0.7, 2), opacities=(0.05, 0.2))
    crowd.positions[:, :2] = rng.integers(-10, 11, (len(crowd), 2)) / 16
    crowd.positions[:, 2] = 0.25
    return _shuffled(rng, wide, crowd), camera, params


def camera_inside(rng: Generator) -> Setup:
    camera = _camera(fov_y_degrees=75, near=0.05)
    around = _scatter(rng, 16, camera, opacities=(0.1, 0.35))
    around.positions[:] = camera.position + rng.normal(0, 0.25, (len(around), 3))
    around.scales[:] = np.log(rng.uniform(0.15, 1.2, (len(around), 3)))
    close = _scatter(rng, 12, camera, depths=(0.03, 0.12), sizes=(4, 40), opacities=(0.2, 0.6))
    return _shuffled(rng, around, close, _scatter(rng, 150, camera)), camera, _PARAMS


def offscreen_giants(rng: Generator) -> Setup:
    camera = _camera()
    sides = (
        ((-300, -200), (-20, 280)),
        ((132, -200), (400, 280)),
        ((0, -300), (112, -15)),
        ((0, 95), (112, 380)),
    )
    giants = [
        _scatter(rng, 8, camera, at=side, sizes=(20, 160), opacities=(0.1, 0.7)) for side in sides
    ]
    return _shuffled(rng, *giants, _scatter(rng, 40, camera)), camera, _PARAMS


def subpixel(rng: Generator) -> Setup:
    camera = _camera()
    return _scatter(rng, 3000, camera, sizes=(0.03, 0.7), opacities=(0.3, 1)), camera, _PARAMS


def odd_size(rng: Generator) -> Setup:
    params = RenderParams(width=97, height=67)
    intrinsics = np.array([[88, 0, 31.7], [0, 61, 45.2], [0, 0, 1]])
    camera = Camera.from_matrices(_camera().viewmat, intrinsics)
    scene = _scatter(rng, 500, camera, params, at=((-20, -15), (117, 82)))
    return replace(scene, sh_coeffs=rng.normal(0, 0.2, (len(scene), 4, 3))), camera, params


def sheared_view(rng: Generator) -> Setup:
    shear = np.array([[1.7, 0.4, 0, 0], [-0.1, 1.2, 0.3, 0], [0.2, 0, 1.5, 0], [0, 0, 0, 1]])
    camera = Camera.from_matrices(shear @ _camera().viewmat, [[80, 0, 56], [0, 80, 40], [0, 0, 1]])
    scene = _scatter(rng, 300, camera, sizes=(0.7, 4))
    return replace(scene, sh_coeffs=rng.normal(0, 0.2, (len(scene), 9, 3))), camera, _PARAMS


def long_list(rng: Generator) -> Setup:
    # Faint enough that no pixel stops, so that the last splat matters as well as the first.
    camera = _camera()
    faint = _scatter(
        rng, 6000, camera, at=((32, 32), (64, 64)), sizes=(1.2, 2.6), opacities=(0.015, 0.045)
    )
    behind = _scatter(rng, 80, camera, depths=(6, 7))
    return _shuffled(rng, faint, behind), camera, _PARAMS


def empty_view(rng: Generator) -> Setup:
    camera = _camera(near=0.5, far=10)
    unseen = (
        _scatter(rng, 40, camera, depths=(-5, -1)),
        _scatter(rng, 40, camera, depths=(0.1, 0.45)),
        _scatter(rng, 40, camera, depths=(11, 20)),
        _scatter(rng, 40, camera, at=((150, 0), (300, 80)), sizes=(0.5, 3)),
        _scatter(rng, 40, camera, opacities=(0, 0.0035)),
    )
    return _shuffled(rng, *unseen), camera, _PARAMS


def _camera(fov_y_degrees: float = 55, near: float = 0.01, far: float = 1e10) -> Camera:
    """A camera that is aligned with no axis."""
    return Camera.look_at((1.9, 1.3, 3.1), (0.1, -0.1, 0), (0.1, 1, 0), fov_y_degrees, near, far)


def _scatter(
    rng: Generator,
    count: int,
    camera: Camera,
    params: RenderParams = _PARAMS,
    *,
    at: Span | None = None,
    depths: tuple[float, float] = (2.5, 5.5),
    sizes: Span = (1, 6),
    opacities: tuple[float, float] = (0.2, 0.95),
) -> GaussianScene:
    """Splats of any colour and rotation, centred on pixels in `at` (by default, the whole image).

    `sizes` are standard deviations, in pixels.
    """
    fx, fy, cx, cy = camera.pinhole(params.width, params.height)
    low, high = np.array(at or ((0, 0), (params.width, params.height)), float)
    slopes = (rng.uniform(low, high, (count, 2)) - (cx, cy)) / (fx, fy)
    z = rng.uniform(*depths, (count, 1))
    centres = z * np.column_stack([slopes, np.ones(count)])
    log_sizes = rng.uniform(np.log(sizes[0]), np.log(sizes[1]), (count, 3))
    return GaussianScene(
        positions=centres @ np.linalg.inv(camera.viewmat[:3, :3]).T + camera.position,
        scales=rng.permuted(log_sizes, axis=1) + np.log(abs(z) / fx),
        rotations=rng.normal(size=(count, 4)),
        opacities=rng.uniform(*opacities, count),
        colors=rng.uniform(0.02, 1, (count, 3)),
    )


def _shuffled(rng: Generator, *parts: GaussianScene) -> GaussianScene:
    """All the parts' splats, in a random order."""
    columns = zip(*(part.arrays() for part in parts), strict=True)
    scene = GaussianScene(*(np.concatenate(column) for column in columns))
    return scene.select(rng.permutation(len(scene)))
