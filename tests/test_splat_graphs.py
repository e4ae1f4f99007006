"""Splat ops in graphs, and `render` and `render_backward`, which run through them."""

from dataclasses import replace

import numpy as np
import pytest

import rlx_splat as rs
from rlx_splat.kernels.devices import use_device
from rlx_splat.parity import gradient_errors
from rlx_splat.scene import SCENE_ARRAYS

SCENE, CAMERA = rs.make_parity_scene(), rs.parity_camera()
PARAMS = replace(rs.parity_tiny_render_params(), footprint="ewa")
BACKGROUND = rs.PARITY_BACKGROUND
META = rs.render_meta(CAMERA, PARAMS, BACKGROUND)
VALUES = dict(zip(SCENE_ARRAYS, SCENE.arrays(), strict=True))
SEED = np.random.default_rng(0).random((PARAMS.height, PARAMS.width, 4), np.float32)


def scene_inputs(g):
    return [g.input(name, array.shape) for name, array in VALUES.items()]


def assert_gradients(found, d_rgba):
    """Against the analytic oracle."""
    packed = rs.backward_host_slices(*SCENE.arrays(), META, d_rgba, rs.BackwardParams(PARAMS))
    parts = np.split(packed, np.cumsum([array.size for array in SCENE.arrays()])[:-1])
    found, expected = (
        {name: np.ravel(array) for name, array in zip(SCENE_ARRAYS, arrays, strict=True)}
        for arrays in (found, parts)
    )
    assert max(gradient_errors(found, expected).values()) < 1e-3


def launched_kernels(device, work):
    with use_device(device) as held, pytest.MonkeyPatch.context() as patch:
        names, launch = [], held.launch

        def record(kernel, *args):
            names.append(kernel.__name__)
            launch(kernel, *args)

        patch.setattr(held, "launch", record)
        work()
    return names


def test_a_loss_on_a_render_is_differentiated_with_one_render(device):
    g = rs.Graph("fit")
    arrays = [g.param(name, array.shape) for name, array in VALUES.items()]
    rgba = g.gaussian_splat_render(*arrays, g.input("meta", META.shape), PARAMS)
    g.set_outputs([g.mean((rgba - g.input("target", rgba.shape)) ** 2)])
    exe = rs.Session(device).compile(rs.grad(g, wrt=arrays))
    exe.set_params(VALUES)
    feeds = {"meta": META, "target": SEED}
    loss, *gradients = exe.run(feeds)

    error = rs.render_reference(SCENE, CAMERA, PARAMS, BACKGROUND) - SEED
    assert loss == pytest.approx(np.mean(error**2), rel=1e-5)
    assert_gradients(gradients, 2 * error / error.size)
    assert launched_kernels(device, lambda: exe.run(feeds)).count("project") == 1


def test_the_gradient_of_a_picture_takes_its_seed_as_an_input(device):
    g = rs.Graph()
    arrays = scene_inputs(g)
    meta = g.gaussian_splat_render_meta(CAMERA, PARAMS, BACKGROUND)
    g.set_outputs([g.gaussian_splat_render(*arrays, meta, PARAMS)])
    exe = rs.Session(device).compile(rs.grad(g, wrt=arrays))
    rgba, *gradients = exe.run(VALUES | {"d_output": SEED})
    np.testing.assert_array_equal(rgba, rs.render(SCENE, CAMERA, PARAMS, BACKGROUND, device))
    assert_gradients(gradients, SEED)


def test_flat_arrays_give_a_packed_gradient_that_unpacks(device):
    g = rs.Graph()
    flat = [g.input(name, array.size) for name, array in VALUES.items()]
    packed = g.gaussian_splat_render_backward(*flat, META, SEED.ravel(), rs.BackwardParams(PARAMS))
    parts = g.unpack_gaussian_splat_packed_grads(packed, *SCENE.sh_coeffs.shape[:2])
    g.set_outputs([packed, *parts.arrays()])
    exe = rs.Session(device).compile(g)
    packed, *gradients = exe.run({name: array.ravel() for name, array in VALUES.items()})
    assert [d.shape for d in gradients] == [array.shape for array in SCENE.arrays()]
    np.testing.assert_array_equal(packed, np.concatenate([d.ravel() for d in gradients]))
    assert_gradients(gradients, SEED)


def test_a_new_camera_size_or_count_compiles_no_kernel(device):
    rs.render_backward(SCENE, CAMERA, PARAMS, SEED, device=device)
    with use_device(device) as held:
        compiled = set(held.launcher.compiled)
        for count, width, height in [(1, 7, 5), (37, 100, 33), (0, 16, 16)]:
            scene = SCENE.select(np.arange(count) % len(SCENE))
            camera = rs.Camera.look_at((count / 20, 0.5, 4), (0, 0, 0), (0, 1, 0), 40 + count)
            params = replace(PARAMS, width=width, height=height)
            found = rs.render_backward(
                scene, camera, params, np.ones((height, width, 4)), (0, 0, 0), device
            )
            expected = rs.render_reference(scene, camera, params)
            assert np.abs(found.rgba - expected).mean() < 1e-5
        assert set(held.launcher.compiled) == compiled


def test_scenes_and_results_stay_on_the_device(device):
    scene, seed = rs.to_device(SCENE, device), rs.Session(device).to_device(SEED)
    rgba = rs.render(scene, CAMERA, PARAMS, BACKGROUND, on_device=True)
    found = rs.render_backward(scene, CAMERA, PARAMS, seed, BACKGROUND, on_device=True)
    for array in (rgba, found.rgba, *found.arrays()):
        assert isinstance(array, rs.DeviceArray)
        assert array.device == device
    rs.render(scene, CAMERA, PARAMS, (1, 1, 1))  # a later render leaves earlier results alone
    np.testing.assert_array_equal(rgba, rs.render(SCENE, CAMERA, PARAMS, BACKGROUND, device))
    assert_gradients(found.arrays(), SEED)
    np.testing.assert_array_equal(scene.to_host().sh_coeffs, SCENE.sh_coeffs)


def test_render_backward_renders_once(device):
    def work():
        return rs.render_backward(SCENE, CAMERA, PARAMS, SEED, device=device).rgba

    work()
    names = launched_kernels(device, work)
    assert names.count("project") == names.count("blend") == 1


def test_screen_gradients_come_when_asked_for(device):
    plain = rs.render_backward(SCENE, CAMERA, PARAMS, SEED, BACKGROUND, device)
    params = rs.BackwardParams(PARAMS, screen_gradients=True)
    found = rs.render_backward(SCENE, CAMERA, params, SEED, BACKGROUND, device)
    assert plain.screen is None
    assert found.screen.shape == (len(SCENE), 4)
    assert found.screen[:, 2:].sum() > np.abs(found.screen[:, :2]).sum() > 0
    assert_gradients(found.arrays(), SEED)


def test_shape_errors_name_the_op_and_the_array():
    g = rs.Graph()
    arrays = scene_inputs(g)
    with pytest.raises(rs.RlxError, match=r"gaussian_splat_render\(.*rotations must have shape"):
        g.gaussian_splat_render(*arrays[:2], arrays[0], *arrays[3:], META, PARAMS)
    with pytest.raises(rs.RlxError, match="meta must have shape"):
        g.gaussian_splat_render(*arrays, META[:-1], PARAMS)
    with pytest.raises(rs.RlxError, match="d_rgba must be"):
        g.gaussian_splat_render_backward(*arrays, META, SEED[1:], PARAMS)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((None, CAMERA, PARAMS, SEED), "scene must be"),
        ((SCENE, np.eye(4), PARAMS, SEED), "camera must be"),
        ((SCENE, CAMERA, (64, 64), SEED), "params must be"),
        ((SCENE, CAMERA, PARAMS, SEED[..., :3]), "d_rgba.* must have shape"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(rs.RlxError, match=message):
        rs.render_backward(*arguments, device="cpu")
