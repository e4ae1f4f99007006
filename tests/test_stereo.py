"""Stereo points, against ray-traced photos."""

import numpy as np
import pytest

import rlx_splat as rs
from rlx_splat.fit.gaps import fill_gaps
from rlx_splat.fit.stereo import stereo_points
from tests.ball import GROUND, as_views, orbit, texture, trace

SIZE = 160, 120


def parallel(eyes, direction):
    return [(np.array(eye), np.add(eye, direction)) for eye in eyes]


PATHS = {
    "orbit": orbit(25),
    "facing": parallel([(x, -5, z) for x in (-0.3, 0, 0.3) for z in (0.8, 1, 1.2)], (0, 3, -1)),
    "survey": parallel([(x, y, 5) for x in (-2, 0, 2) for y in (-2, 0, 2)], (0, 0.01, -1)),
    "walk": parallel([(2, y, 0.5) for y in np.arange(-6, 0, 0.5)], (-0.2, 1, -0.3)),
}


def find_points(poses, ground=True, count=2000):
    views = as_views([trace(*pose, SIZE, ground) for pose in poses])
    with rs.PhotoCache(views, 1 << 26) as photos:
        return stereo_points(views, photos, None, count, np.random.default_rng(0))


@pytest.mark.parametrize("path", PATHS)
def test_points_lie_on_the_surfaces(path):
    points, colors = find_points(PATHS[path])
    eyes = np.array([eye for eye, _ in PATHS[path]])
    distances = np.linalg.norm(points[:, None] - eyes, axis=2).min(axis=1)
    errors = np.minimum(abs(np.linalg.norm(points, axis=1) - 1), abs(points[:, 2] - GROUND))
    assert len(points) == 2000
    near = distances < 8  # the ground goes on to where no parallax is left
    assert near.mean() > 0.5
    assert np.mean(errors[near] < 0.05 * distances[near]) > 0.85
    assert np.median(abs(colors - texture(points))[near]) < 0.06


def test_points_stay_inside_the_silhouettes():
    points, _ = find_points(orbit(25), ground=False)
    assert len(points) > 500
    assert np.linalg.norm(points, axis=1).max() < 1.5


@pytest.mark.parametrize("poses", [orbit(1), orbit(1) * 3])
def test_no_parallax_gives_no_points(poses):
    assert len(find_points(poses)[0]) == 0


def test_plain_sky_gets_points_far_outside_the_cameras():
    views = as_views([trace(*pose, SIZE) for pose in orbit(12)])
    rng = np.random.default_rng(0)
    ground = np.c_[rng.uniform(-3, 3, (3000, 2)), np.full(3000, GROUND)]
    with rs.PhotoCache(views, 1 << 26) as photos:
        points, colors = fill_gaps(views, photos, ground, 1000, rng)
    sky = abs(colors - (0.5, 0.7, 0.9)).max(axis=1) < 0.01
    assert sky.sum() > 100
    assert np.linalg.norm(points[sky], axis=1).min() > 2 * 4
