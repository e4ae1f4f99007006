"""The analytic backward oracle against finite differences of the forward one."""

import numpy as np
import pytest

import rlx_splat as rs
from rlx_splat import meta as layout
from rlx_splat.params import FOOTPRINTS
from rlx_splat.reference import backward_reference, render_arrays
from rlx_splat.scene import SCENE_ARRAYS

WIDTH, HEIGHT = 18, 14
INPUTS = (*SCENE_ARRAYS, "meta")


def make_inputs(sh_count=16):
    """A few splats that make every clamp active somewhere, seen through a sheared camera."""
    rng = np.random.default_rng(3)
    count = 7
    positions = rng.uniform(-0.8, 0.8, (count, 3))
    scales = rng.uniform(-2.0, -0.6, (count, 3))
    opacities = rng.uniform(0.3, 0.9, count)
    colors = rng.uniform(0.2, 1, (count, 3))
    positions[0], scales[0] = (4, -2.6, -0.3), (0.7, 0.3, 0.5)  # the Jacobian is clamped
    scales[1], opacities[1] = (-0.2, -0.4, -0.6), 1.3  # alpha is clamped
    colors[2, 1] = -2  # colour is clamped
    scales[3] = 0.8, 0.2, 0.5  # reaches behind the camera
    rotations, sh_coeffs = rng.normal(size=(count, 4)), rng.normal(0, 0.2, (count, sh_count, 3))
    viewmat = rs.Camera.look_at((0.5, 0.4, 3), (0, 0, 0), (0, 1, 0), 50).viewmat
    viewmat[:3, :3] += rng.normal(0, 0.08, (3, 3))
    camera = rs.Camera.from_matrices(viewmat, [[17, 0, 8.3], [0, 15, 7.6], [0, 0, 1]])
    meta = rs.render_meta(camera, rs.RenderParams(WIDTH, HEIGHT), (0.3, 0.6, 0.1))
    return [positions, scales, rotations, opacities, colors, sh_coeffs, meta.astype(float)]


def make_seeds():
    rng = np.random.default_rng(4)
    return rng.normal(size=(HEIGHT, WIDTH, 4)), rng.normal(size=(HEIGHT, WIDTH))


def check_gradients(inputs, params, d_rgba, d_depth, every_element=False):
    """Compare along each element of each input, or along two random directions for each input."""
    gradients = backward_reference(inputs[:6], inputs[6], d_rgba, params, d_depth)
    rng, step = np.random.default_rng(5), 1e-6

    def loss(which, offset):
        moved = [array + offset if i == which else array for i, array in enumerate(inputs)]
        rgba, depth = render_arrays(moved[:6], moved[6], params)
        return (rgba * d_rgba).sum() + (depth * d_depth).sum()

    for which, (name, gradient) in enumerate(zip(INPUTS, gradients, strict=True)):
        assert gradient.shape == inputs[which].shape
        flat = np.eye(gradient.size) if every_element else rng.normal(size=(2, gradient.size))
        directions = flat.reshape(-1, *gradient.shape)
        numeric = [
            (loss(which, step * d) - loss(which, -step * d)) / (2 * step) for d in directions
        ]
        np.testing.assert_allclose(
            flat @ gradient.ravel(), numeric, rtol=1e-6, atol=1e-6, err_msg=name
        )
    return gradients


@pytest.mark.parametrize("footprint", FOOTPRINTS)
def test_every_element(footprint):
    params = rs.RenderParams(WIDTH, HEIGHT, footprint)
    *arrays, d_meta = check_gradients(make_inputs(), params, *make_seeds(), every_element=True)
    assert all(np.abs(array).reshape(7, -1).max(axis=1).min() > 1e-4 for array in arrays)
    assert arrays[4][2, 1] == 0
    assert np.flatnonzero(d_meta == 0).tolist() == [12, 13, 14, 15, 20, 21]


@pytest.mark.parametrize("footprint", FOOTPRINTS)
def test_depth_alone(footprint):
    d_rgba, d_depth = make_seeds()
    params = rs.RenderParams(WIDTH, HEIGHT, footprint)
    gradients = check_gradients(make_inputs(), params, 0 * d_rgba, d_depth)
    assert gradients[0].all()
    assert not gradients[4].any()
    assert not gradients[6][layout.BACKGROUND].any()


@pytest.mark.parametrize("footprint", FOOTPRINTS)
@pytest.mark.parametrize(
    ("render", "backward"),
    [
        ({"radius_scale": 1.6}, {}),
        ({"alpha_cutoff": 0.2}, {}),
        ({"alpha_cutoff": 0, "transmittance_threshold": 0}, {}),
        ({"transmittance_threshold": 0.3}, {}),
        ({"max_splat_steps": 2}, {}),
        ({}, {"sh_band": 0}),
        ({}, {"sh_band": 2}),
        ({}, {"max_anisotropy": 1.5}),
        ({}, {"max_anisotropy": 1}),
    ],
    ids=str,
)
def test_options(footprint, render, backward):
    inputs, plain = make_inputs(), rs.RenderParams(WIDTH, HEIGHT, footprint)
    params = rs.BackwardParams(rs.RenderParams(WIDTH, HEIGHT, footprint, **render), **backward)
    check_gradients(inputs, params, *make_seeds())
    changed, unchanged = (render_arrays(inputs[:6], inputs[6], p)[0] for p in (params, plain))
    assert np.abs(changed - unchanged).max() > 1e-3


@pytest.mark.parametrize("sh_count", [1, 4, 9])
def test_lower_sh_degrees(sh_count):
    check_gradients(make_inputs(sh_count), rs.RenderParams(WIDTH, HEIGHT), *make_seeds())


@pytest.mark.parametrize("footprint", FOOTPRINTS)
def test_very_flat_splats(footprint):
    inputs = make_inputs()
    inputs[1][4:, 2] = -30
    check_gradients(inputs, rs.RenderParams(WIDTH, HEIGHT, footprint), *make_seeds())


def test_loss_grad_clip_clamps_both_seeds():
    *arrays, meta = make_inputs()
    (d_rgba, d_depth), render = make_seeds(), rs.RenderParams(WIDTH, HEIGHT)
    params = rs.BackwardParams(render, loss_grad_clip=0.5)
    clipped = backward_reference(arrays, meta, d_rgba, params, d_depth)
    expected = backward_reference(
        arrays, meta, d_rgba.clip(-0.5, 0.5), render, d_depth.clip(-0.5, 0.5)
    )
    for a, b in zip(clipped, expected, strict=True):
        np.testing.assert_array_equal(a, b)


def test_a_raised_axis_passes_its_gradient_to_the_first_longest():
    *arrays, meta = make_inputs()
    d_rgba, render = make_seeds()[0], rs.RenderParams(WIDTH, HEIGHT)
    arrays[1][:] = -1 - np.log(2), -1, -1
    plain = backward_reference(arrays, meta, d_rgba, render)[1]
    arrays[1][:, 0] = -5
    raised = backward_reference(arrays, meta, d_rgba, rs.BackwardParams(render, max_anisotropy=2))
    np.testing.assert_allclose(raised[1], plain @ [[0, 1, 0], [0, 1, 0], [0, 0, 1]], atol=1e-12)


def test_host_slices_packs_shaped_or_flat_arrays():
    *arrays, meta = make_inputs()
    d_rgba, params = make_seeds()[0], rs.BackwardParams(rs.RenderParams(WIDTH, HEIGHT))
    gradients = backward_reference(arrays, meta, d_rgba, params)[:6]
    expected = np.concatenate([gradient.ravel() for gradient in gradients])
    flat = [array.ravel() for array in arrays]
    np.testing.assert_array_equal(rs.backward_host_slices(*arrays, meta, d_rgba, params), expected)
    np.testing.assert_array_equal(
        rs.backward_host_slices(*flat, meta, d_rgba.ravel(), params), expected
    )
