"""The kernels between the rasterizer's buffers and the PyTorch call's tensors."""

import numpy as np
import pytest

import rlx_splat as rs
from rlx_splat.kernels.devices import use_device
from rlx_splat.kernels.splat import tensors
from rlx_splat.meta import META_SIZE


@pytest.mark.parametrize("background", [None, (0.1, 0.2, 0.3)])
def test_meta(device, background):
    viewmat = rs.Camera.look_at((1, 2, 3), (0, 0, 0), (0, 1, 0), 50).viewmat
    camera = rs.Camera.from_matrices(viewmat, [[60, 0, 33], [0, 64, 24], [0, 0, 1]], 0.5, 9)
    given = viewmat, camera.intrinsics, background or (7, 7, 7)
    with use_device(device) as held:
        arrays, meta = [held.upload(np.float32(x)) for x in given], held.empty((META_SIZE,))
        held.launch(tensors.make_meta, *arrays, background is None, 0.5, 9.0, meta)
    expected = rs.render_meta(camera, rs.RenderParams(64, 48), background or (0, 0, 0))
    np.testing.assert_array_equal(meta.numpy(), expected)


@pytest.mark.parametrize("given", [(True, True), (True, False), (False, True)])
def test_a_picture_comes_apart_and_together(device, given):
    picture = np.random.default_rng(0).random((311, 403, 4), np.float32)
    with use_device(device) as held:
        rgba, rgb, alpha, copy = (held.empty((311, 403, n)) for n in (4, 3, 1, 1))
        held.launch(tensors.split_picture, held.upload(picture), picture.size, rgb, alpha)
        held.launch(tensors.copy, alpha, alpha.size, copy)
        held.launch(tensors.join_picture, rgba, rgba.size, rgb, copy, given)
    np.testing.assert_array_equal(rgb.numpy(), picture[..., :3])
    np.testing.assert_array_equal(rgba.numpy(), picture * np.repeat(given, (3, 1)))
