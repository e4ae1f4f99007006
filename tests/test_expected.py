"""The oracles, and each device, against the saved output of RLX 0.2.2 and gsplat 1.5.3."""

import numpy as np
import pytest

import rlx_splat as rs
from rlx_splat import parity
from rlx_splat.meta import VIEWMAT
from rlx_splat.reference import backward_reference
from rlx_splat.scene import SCENE_ARRAYS


@pytest.fixture(params=["parity", "random"])
def rlx(request, test_data):
    """The arguments of a render, and RLX's RGB."""
    saved = np.load(test_data / "expected" / f"rlx_{request.param}.npz")
    scene = rs.GaussianScene(*(saved[name] for name in SCENE_ARRAYS))
    pose = (saved[f"camera_{name}"] for name in ("position", "target", "up"))
    camera = rs.Camera.look_at(*pose, float(saved["fov_y_degrees"]), near=0.1)
    height, width, _ = saved["rgb"].shape
    params = rs.RenderParams(width, height, "ray", radius_scale=float(saved["radius_scale"]))
    return (scene, camera, params, saved["background"]), saved["rgb"]


@pytest.fixture(params=["ewa", "ewa_antialiased"])
def gsplat(request, test_data):
    """The arguments of a render, and all that gsplat saved."""
    saved = dict(np.load(test_data / "expected" / f"gsplat_leica_{request.param}.npz"))
    scene = rs.load_scene(test_data / "splats" / "leica.ply")
    camera = rs.Camera.from_matrices(saved["viewmat"], saved["intrinsics"])
    height, width = saved["depth"].shape
    return (
        scene,
        camera,
        rs.RenderParams(width, height, request.param),
        saved["background"],
    ), saved


def assert_matches_gsplat(saved, rgba, depth, gradients):
    assert parity.image_errors(rgba, saved["rgba"])[0] <= parity.GSPLAT_MEAN_TOLERANCE
    depth_error = parity.image_errors(depth, saved["depth"])[0] / saved["depth"].max()
    assert depth_error <= parity.GSPLAT_MEAN_TOLERANCE
    expected = {name: saved[f"d_{name}"] for name in SCENE_ARRAYS if f"d_{name}" in saved}
    # gsplat inverts the whole 4x4 matrix, and so has a gradient for its last row too.
    expected["viewmat"] = saved["d_viewmat"][:3]
    errors = parity.gradient_errors({**gradients, "viewmat": gradients["viewmat"][:3]}, expected)
    assert max(errors.values()) <= parity.GSPLAT_GRADIENT_TOLERANCE, errors


def test_the_parity_scene_is_rlxs(test_data):
    saved, scene = np.load(test_data / "expected" / "rlx_parity.npz"), rs.make_parity_scene()
    for name in SCENE_ARRAYS:
        np.testing.assert_allclose(getattr(scene, name), saved[name], atol=1e-6)
    view = rs.parity_camera(), rs.parity_tiny_render_params(), rs.PARITY_BACKGROUND
    rgb = rs.render_reference(scene, *view)[..., :3]
    assert np.abs(rgb - saved["rgb"]).max() <= parity.RLX_REFERENCE_TOLERANCE


def test_oracle_matches_rlx(rlx):
    arguments, rgb = rlx
    error = np.abs(rs.render_reference(*arguments)[..., :3] - rgb)
    assert error.max() <= parity.RLX_REFERENCE_TOLERANCE


def test_oracles_match_gsplat(gsplat):
    (scene, camera, params, background), saved = gsplat
    images = rs.render_reference(scene, camera, params, background, depth=True)
    meta = rs.render_meta(camera, params, background)
    *arrays, d_meta = backward_reference(scene.arrays(), meta, saved["d_rgba"], params)
    gradients = dict(zip(SCENE_ARRAYS, arrays, strict=True), viewmat=d_meta[VIEWMAT].reshape(4, 4))
    assert_matches_gsplat(saved, *images, gradients)


def test_device_matches_rlx(device, rlx):
    arguments, rgb = rlx
    mean, _ = parity.image_errors(rs.render(*arguments, device)[..., :3], rgb)
    assert mean <= parity.RLX_MEAN_TOLERANCE


def test_device_matches_gsplat(device, gsplat):
    (scene, camera, params, background), saved = gsplat
    images = rs.render(scene, camera, params, background, device, depth=True)
    found = rs.render_backward(scene, camera, params, saved["d_rgba"], background, device)
    gradients = {name: getattr(found, name) for name in (*SCENE_ARRAYS, "viewmat")}
    assert_matches_gsplat(saved, *images, gradients)
