"""Ray-traced photos of a ball on endless ground under a plain sky. No splats make them."""

import json
from functools import cache

import numpy as np
from scipy import ndimage

import rlx_splat as rs
from rlx_splat.io.images import write_image

GROUND = -1.0  # the ball has radius 1 and is centred on the origin; z is up
_NOISE = np.random.default_rng(0).random((3, 24, 24, 24))


def texture(points, scales=(1.5, 6)):
    layers = [
        [ndimage.map_coordinates(n, points.T * scale, order=1, mode="grid-wrap") for n in _NOISE]
        for scale in scales
    ]
    return np.mean(layers, axis=0).T


def trace(eye, target, size, ground=True, scales=(1.5, 6), lens=None):
    """The camera, and the RGBA picture with alpha multiplied in."""
    camera = rs.Camera.look_at(eye, target, (0, 0, 1), 50)
    if lens is not None:
        camera = rs.Camera.from_matrices(camera.viewmat, lens)
    width, height = size
    fx, fy, cx, cy = camera.pinhole(width, height)
    v, u = np.indices((height, width)).reshape(2, -1) + 0.5
    rays = np.c_[(u - cx) / fx, (v - cy) / fy, np.ones_like(u)] @ camera.viewmat[:3, :3]
    rays /= np.linalg.norm(rays, axis=1, keepdims=True)
    along = -rays @ eye
    inside = along**2 - np.dot(eye, eye) + 1
    ball = (inside > 0) & (along > 0)
    distance = np.where(ball, along - np.sqrt(abs(inside)), (GROUND - eye[2]) / rays[:, 2])
    hit = ball | (ground & (distance > 0) & (distance < 40))
    rgba = np.tile([0.5, 0.7, 0.9, 1.0] if ground else [0.0] * 4, (len(rays), 1))
    rgba[hit] = np.c_[texture(eye + distance[hit, None] * rays[hit], scales), np.ones(hit.sum())]
    return camera, rgba.reshape(height, width, 4)


def orbit(count, radius=4.0, height=1.0, turn=2 * np.pi):
    """Pairs of an eye and a target."""
    angles = np.arange(count) * turn / count
    return [(np.array([radius * np.cos(a), radius * np.sin(a), height]), (0, 0, 0)) for a in angles]


# An arc, in an order that holds out views from within it.
SMALL_POSES = [orbit(16, radius=2.5, height=2.5, turn=2.0)[index - 4] for index in range(16)]


@cache
def small_photos(ground=True):
    """16 cameras and pictures that look down on the ball, and fit in a second."""
    return [trace(*pose, (48, 36), ground, scales=(1, 2)) for pose in SMALL_POSES]


def as_views(photos):
    return [
        rs.View.from_image(image, camera, name=f"{index:02}")
        for index, (camera, image) in enumerate(photos)
    ]


def write_capture(folder, photos):
    """As nerfstudio stores it, with a lens for each photo."""
    frames = []
    for index, (camera, image) in enumerate(photos):
        height, width = image.shape[:2]
        write_image(folder / f"{index:02}.png", image[..., :3])
        pose = np.linalg.inv(camera.viewmat) @ np.diag([1, -1, -1, 1])
        lens = dict(zip(("fl_x", "fl_y", "cx", "cy"), camera.pinhole(width, height), strict=True))
        frame = {"file_path": f"{index:02}.png", "transform_matrix": pose.tolist()}
        frames.append(frame | lens | {"w": width, "h": height})
    (folder / "transforms.json").write_text(json.dumps({"frames": frames}))
    return folder
