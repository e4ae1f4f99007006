"""Seeded random scenes, cameras, sizes and settings, against the oracles."""

import os

import numpy as np
import pytest

import rlx_splat as rs
from rlx_splat.params import FOOTPRINTS
from rlx_splat.parity import Expectation
from rlx_splat.scenes import Case
from rlx_splat.scenes.ordering import separate_sort_keys

SEEDS = range(int(os.environ.get("RLX_SPLAT_RANDOM_CASES", 24)))


def random_case(seed):
    rng = np.random.default_rng(seed)

    def spread(low, high):
        return float(np.exp(rng.uniform(np.log(low), np.log(high))))

    width, height, count = int(spread(8, 200)), int(spread(8, 200)), int(spread(1, 600))
    unit = spread(1e-3, 1e3)
    direction = rng.normal(size=3)
    eye = direction / np.linalg.norm(direction) * spread(0.5, 5) * unit
    pose = rs.Camera.look_at(eye, rng.normal(size=3) * 0.1 * unit, rng.normal(size=3), 60)
    focal = spread(0.5, 2) * max(width, height)
    cx, cy = rng.uniform(0.2, 0.8, 2) * (width, height)
    lens = [[focal, 0, cx], [0, focal * spread(0.7, 1.4), cy], [0, 0, 1]]
    camera = rs.Camera.from_matrices(pose.viewmat, lens, 0.1 * unit, spread(4, 100) * unit)
    scene = rs.GaussianScene(
        rng.normal(size=(count, 3)) * 0.6 * unit,
        np.log(spread(0.02, 0.3) * unit) + rng.normal(size=(count, 3)) * rng.uniform(0.1, 1),
        rng.normal(size=(count, 4)) * spread(0.01, 100),
        rng.uniform(-0.1, 1.2, count).clip(0, 1),
        rng.uniform(-0.1, 1.1, (count, 3)),
        rng.normal(size=(count, 16, 3)) * 0.2,
    )
    separate_sort_keys(scene, camera)
    params = rs.RenderParams(width, height, FOOTPRINTS[seed % 3], radius_scale=spread(0.7, 1.5))
    return Case(f"seed {seed}", "", scene, camera, params, tuple(rng.uniform(size=3)))


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_case(device, seed):
    result = Expectation(random_case(seed)).check(device)
    assert result.status == "pass", result.message
