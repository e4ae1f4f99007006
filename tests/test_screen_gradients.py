"""What training reads from the backward: screen gradients, and any sign of divergence."""

import numpy as np
import pytest

import rlx_splat as rs
from rlx_splat.kernels.devices import use_device
from rlx_splat.kernels.splat.layout import STOPS
from rlx_splat.kernels.splat.rasterizer import rasterize, rasterize_backward
from rlx_splat.kernels.splat.tensors import describe
from rlx_splat.meta import PINHOLE
from rlx_splat.reference import backward_reference


def test_one_splat_against_the_oracle(device):
    """Moving the principal point moves a splat's centre, and changes nothing else."""
    scene = rs.GaussianScene(
        [[0.1, 0.05, 0]],
        np.log([[0.6, 0.2, 0.3]]),
        [[0.8, 0.1, 0.3, 0.5]],
        [0.7],
        [[0.9, 0.4, 0.2]],
    )
    params = rs.BackwardParams(rs.RenderParams(9, 7), screen_gradients=True)
    camera = rs.Camera.look_at((0, 0, 3), (0, 0, 0), (0, 1, 0), 50)
    meta = rs.render_meta(camera, params.render, (0.1, 0.2, 0.3))
    seed = np.random.default_rng(0).normal(size=(7, 9, 4)).astype(np.float32)
    by_pixel = np.array(
        [
            backward_reference(scene.arrays(), meta, seed * only, params)[-1][PINHOLE][2:]
            for only in np.eye(63).reshape(63, 7, 9, 1)
        ]
    )
    with use_device(device) as held:
        arrays = [held.upload(array) for array in scene.arrays()]
        frame = rasterize(held, arrays, held.upload(meta), params, False)
        (found,) = rasterize_backward(held, frame, held.upload(seed), None)[-1].numpy()
    assert found == pytest.approx([*by_pixel.sum(axis=0), *abs(by_pixel).sum(axis=0)], rel=1e-4)


@pytest.mark.parametrize("device", ["vulkan", "cuda", "metal"], indirect=True)
def test_long_rows_are_cut_up_without_changing_the_gradients(device):
    """Faint splats pile up by the thousand, and only the middle of the picture becomes opaque."""
    rng, count = np.random.default_rng(1), 6000
    scene = rs.GaussianScene(
        rng.normal(size=(count, 3)) * 0.5,
        rng.uniform(-3.5, -1.5, (count, 3)),
        rng.normal(size=(count, 4)),
        rng.uniform(0.005, 0.08, count),
        rng.random((count, 3)),
    )
    params = rs.BackwardParams(rs.RenderParams(70, 45), screen_gradients=True)
    meta = rs.render_meta(rs.parity_camera(), params.render, (0.1, 0.2, 0.3))
    seed = rng.normal(size=(45, 70, 4)).astype(np.float32)
    with use_device(device) as held:
        arrays = [held.upload(array) for array in scene.arrays()]
        frame = rasterize(held, arrays, held.upload(meta), params, False)
        assert frame.drawn.bins.numpy()[STOPS] > 50
        found = [d.numpy() for d in rasterize_backward(held, frame, held.upload(seed), None)]
    expected = backward_reference(scene.arrays(), meta, seed, params)
    for ours, theirs in zip(found, expected, strict=False):
        assert np.linalg.norm(ours - theirs) <= 1e-3 * np.linalg.norm(theirs)


def test_a_nan_in_the_loss_reaches_the_gradients(device):
    params = rs.RenderParams(64, 64)
    seed = np.full((64, 64, 4), np.nan, np.float32)
    found = rs.render_backward(
        rs.make_parity_scene(), rs.parity_camera(), params, seed, device=device
    )
    assert np.isnan(found.opacities).all()


def test_projected_splats_are_described(device):
    """The parity scene's splats are round: 0.04 wide, and seen from z = 4 with 60 degrees."""
    scene, params = rs.make_parity_scene(), rs.BackwardParams(rs.RenderParams(64, 64))
    meta = rs.render_meta(rs.parity_camera(), params.render)
    with use_device(device) as held:
        frame = rasterize(
            held, list(map(held.upload, scene.arrays())), held.upload(meta), params, False
        )

        def column(name, width, dtype=np.float32):
            out, drawn = held.empty((18, width), dtype), frame.drawn
            held.launch(describe, drawn.records, drawn.boxes, 18, frame.setup.packed, name, out)
            return out.numpy()[:, 0]

        found = column("depths", 1), column("means2d", 2), column("radii", 2, np.int32)
    depths = 4 - scene.positions[:, 2]
    zoom = 32 / np.tan(np.pi / 6) / depths
    assert found[0] == pytest.approx(depths)
    assert found[1] == pytest.approx(32 + zoom * scene.positions[:, 0], abs=1e-4)
    variance = (0.04 * zoom) ** 2 * (1 + (scene.positions[:, 0] / depths) ** 2) + 0.3
    reach = np.sqrt(2 * np.log(255 * scene.opacities) * variance)
    assert np.array_equal(found[2], np.ceil(reach))
