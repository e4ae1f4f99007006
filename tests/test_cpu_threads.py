"""The CPU shares a render among its threads, and the results do not depend on how."""

import numpy as np
import pytest

import rlx_splat as rs
from rlx_splat.kernels.devices import use_device
from rlx_splat.kernels.language import Ints, Nothing, ti
from rlx_splat.kernels.tensor.source import cpu_cores
from tests.samples import random_scene


@ti.kernel
def _meet(arrived: Ints) -> Nothing:
    """Each of two iterations waits, for some seconds at most, until the other has begun."""
    ti.loop_config(block_dim=1)
    for own in range(2):
        ti.atomic_add(arrived[own], 1)
        for _ in range(1 << 30):
            if ti.atomic_max(arrived[1 - own], 0) != 0:
                arrived[2 + own] = 1
                break


def test_a_short_loop_runs_on_several_threads():
    with use_device("cpu") as device:
        if cpu_cores() < 2:
            pytest.skip("there is one core")
        arrived = device.upload(np.zeros(4, np.int32))
        device.launch(_meet, arrived)
        assert arrived.numpy().tolist() == [1, 1, 1, 1]


def test_gradients_repeat_bit_for_bit_and_reach_every_splat():
    scene = random_scene(70_001, degree=0)
    scene.opacities[:] = 0.01
    scene.scales[:] = -3
    camera, params = (
        rs.Camera.look_at((0, 0, -4), (0, 0, 0), (0, -1, 0), 60),
        rs.RenderParams(160, 128),
    )
    seed = np.random.default_rng(0).random((128, 160, 4), np.float32)

    def gradients(scene):
        found = rs.render_backward(scene, camera, params, seed, device="cpu")
        return [*found.arrays()[:5], found.viewmat]

    first = gradients(scene)
    for _ in range(3):
        assert all(map(np.array_equal, gradients(scene), first))
    assert first[4].any(axis=1).mean() > 0.99
    backwards = gradients(rs.GaussianScene(*(array[::-1] for array in scene.arrays())))
    np.testing.assert_allclose(backwards[4][::-1], first[4], rtol=0.02)
