"""The forward oracle against values worked out by hand, and on unusual input."""

import math
from dataclasses import replace

import numpy as np
import pytest

import rlx_splat as rs
from rlx_splat.params import FOOTPRINTS
from rlx_splat.reference import backward_reference, borderline_pixels, render_arrays
from rlx_splat.reference.footprints import EwaFootprint, RayFootprint
from rlx_splat.reference.harmonics import sh_basis
from rlx_splat.scenes import make_case

# The camera is at the origin, and the centre of pixel (4, 4) is on its axis.
CAMERA = rs.Camera.from_matrices(np.eye(4), [[10, 0, 4.5], [0, 10, 4.5], [0, 0, 1]], 0.5, 8)
PARAMS = rs.RenderParams(9, 9)
each_footprint = pytest.mark.parametrize("footprint", FOOTPRINTS)


def round_splats(positions, opacity=0.5, deviation=0.25):
    """Splats coloured red, green, blue, red and so on."""
    count = len(positions)
    return rs.GaussianScene(
        positions,
        np.full((count, 3), math.log(deviation)),
        np.tile([2, 0, 0, 0], (count, 1)),
        np.full(count, opacity),
        np.eye(3)[np.arange(count) % 3],
    )


def centre_pixel(scene, **settings):
    return rs.render_reference(scene, CAMERA, replace(PARAMS, **settings))[4, 4]


@pytest.mark.parametrize(
    ("footprint", "alpha"),
    [
        (None, 0.5 * math.exp(-2 / (1.25**2 + 0.3))),
        ("ewa_antialiased", 0.5 * math.exp(-2 / (1.25**2 + 0.3)) * 1.25**2 / (1.25**2 + 0.3)),
        ("ray", 0.5 * math.exp(-0.5 * (2 * math.sin(math.atan(0.2)) / 0.25) ** 2)),
    ],
)
def test_one_splat_two_pixels_from_its_centre(footprint, alpha):
    scene, params = round_splats([(0, 0, 2)]), replace(PARAMS, footprint=footprint)
    rgba, depth = rs.render_reference(scene, CAMERA, params, (0, 0, 1), depth=True)
    assert rgba.dtype == depth.dtype == np.float64
    np.testing.assert_allclose(rgba[4, 6], [alpha, 0, 1 - alpha, alpha], rtol=1e-6)
    assert depth[4, 6] == pytest.approx(2)
    assert rgba[0, 0].tolist() == [0, 0, 1, 0]
    assert depth[0, 0] == 0


def test_an_antialiased_scene_chooses_its_footprint():
    scene = replace(round_splats([(0, 0, 2)]), antialiased=True)
    assert centre_pixel(scene)[3] == centre_pixel(scene, footprint="ewa_antialiased")[3] < 0.5
    assert centre_pixel(scene, footprint="ewa")[3] == 0.5


def test_order_is_by_depth_and_then_by_index():
    scene = round_splats([(0, 0, 3), (0, 0, 2), (0, 0, 2)])
    assert centre_pixel(scene).tolist() == [0.125, 0.5, 0.25, 0.875]
    depth = rs.render_reference(scene, CAMERA, PARAMS, depth=True)[1][4, 4]
    assert depth == pytest.approx((0.75 * 2 + 0.125 * 3) / 0.875)


def test_ray_orders_by_distance():
    scene = round_splats([(1, 0, 2), (0, 0, 2.1)], opacity=0.9, deviation=20)
    assert centre_pixel(scene)[:3].argmax() == 0
    assert centre_pixel(scene, footprint="ray")[:3].argmax() == 1


def test_ray_misses_what_is_behind_the_camera():
    scene = round_splats([(5, 0, 0.6)], deviation=20)
    alpha = rs.render_reference(scene, CAMERA, replace(PARAMS, footprint="ray"))[4, :, 3]
    assert (alpha > 0).tolist() == [False] * 3 + [True] * 6


def test_stops_skips_and_clamps():
    stack = [(0, 0, 2), (0, 0, 3), (0, 0, 4)]
    np.testing.assert_allclose(centre_pixel(round_splats(stack, 1))[:3], [0.999, 0.000999, 0])
    assert centre_pixel(round_splats(stack), max_splat_steps=2).tolist() == [0.5, 0.25, 0, 0.75]
    assert centre_pixel(round_splats(stack), transmittance_threshold=0.5)[3] == 0.75
    assert centre_pixel(round_splats(stack), alpha_cutoff=0.5)[3] == 0.875
    assert centre_pixel(round_splats(stack), alpha_cutoff=0.51)[3] == 0


def test_near_and_far_are_included():
    scene = round_splats([(0, 0, 0.49), (0, 0, 0.5), (0, 0, 8), (0, 0, 8.01)])
    assert centre_pixel(scene).tolist() == [0, 0.5, 0.25, 0.75]


def test_harmonics_are_orthonormal():
    z, weights = np.polynomial.legendre.leggauss(8)
    z, angle = (grid.ravel() for grid in np.meshgrid(z, np.arange(8) * np.pi / 4))
    across = np.sqrt(1 - z**2)
    basis = sh_basis(np.column_stack([across * np.cos(angle), across * np.sin(angle), z]), 16)
    products = basis.T * np.tile(weights, 8) @ basis * np.pi / 4
    np.testing.assert_allclose(products, np.eye(16), atol=1e-12)


@each_footprint
@pytest.mark.parametrize("name", ["needles", "camera_inside", "offscreen_giants", "sheared_view"])
def test_bounding_boxes_lose_nothing(name, footprint, monkeypatch):
    case = make_case(name)
    arguments = case.scene, case.camera, replace(case.params, footprint=footprint)
    boxed = rs.render_reference(*arguments)

    def everywhere(self, largest_q):
        return np.full((len(largest_q), 2), -np.inf), np.full((len(largest_q), 2), np.inf)

    monkeypatch.setattr(EwaFootprint, "bounds", everywhere)
    monkeypatch.setattr(RayFootprint, "bounds", everywhere)
    np.testing.assert_allclose(rs.render_reference(*arguments), boxed, rtol=0, atol=1e-10)


@each_footprint
@pytest.mark.filterwarnings("error")
def test_a_bad_splat_is_as_good_as_absent(footprint):
    scene, params = round_splats([(0, 0, 2), (0.2, 0.1, 3)]), replace(PARAMS, footprint=footprint)
    meta, d_rgba = rs.render_meta(CAMERA, params), np.ones((9, 9, 4))
    alone = scene.select(slice(1, 2)).arrays()
    *expected, expected_d_meta = backward_reference(alone, meta, d_rgba, params)
    faults = [(which, value) for which in range(6) for value in (np.nan, np.inf, -np.inf)]
    for which, value in [*faults, (1, 1e3), (2, 0), (3, 0), (3, -1)]:
        arrays = [array.copy() for array in scene.arrays()]
        arrays[which].flat[0] = value
        np.testing.assert_allclose(*(render_arrays(a, meta, params)[0] for a in (arrays, alone)))
        *gradients, d_meta = backward_reference(arrays, meta, d_rgba, params)
        np.testing.assert_allclose(d_meta, expected_d_meta)
        for gradient, rest in zip(gradients, expected, strict=True):
            assert not gradient[0].any()
            np.testing.assert_allclose(gradient[1:], rest)


@each_footprint
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("scales", [(-1e3, -1e3, -1e3), (-1, -1e3, -1), (80, 80, 80), (60, -60, 0)])
def test_extreme_sizes_stay_finite(footprint, scales):
    scene, params = round_splats([(0.1, 0, 2), (0, 0, 3)]), replace(PARAMS, footprint=footprint)
    scene.scales[0], scene.rotations[0] = scales, (1, 2, 3, 4)
    meta = rs.render_meta(CAMERA, params)
    images = render_arrays(scene.arrays(), meta, params)
    gradients = backward_reference(scene.arrays(), meta, np.ones((9, 9, 4)), params)
    assert all(np.isfinite(array).all() for array in (*images, *gradients))


def test_only_harmonics_in_use_can_spoil_a_splat():
    scene = replace(round_splats([(0, 0, 2)]), sh_coeffs=np.zeros((1, 9, 3)))
    scene.sh_coeffs[0, 4] = np.nan
    for band, alpha in ((1, 0.5), (2, 0)):
        params = rs.BackwardParams(PARAMS, sh_band=band)
        rgba, _ = render_arrays(scene.arrays(), rs.render_meta(CAMERA, PARAMS), params)
        assert rgba[4, 4, 3] == alpha


@each_footprint
def test_zero_splats(footprint):
    scene, params = round_splats(np.zeros((0, 3))), replace(PARAMS, footprint=footprint)
    assert (rs.render_reference(scene, CAMERA, params, (1, 0.5, 0)) == (1, 0.5, 0, 0)).all()
    flat = [array.ravel() for array in scene.arrays()]
    meta, d_rgba = rs.render_meta(CAMERA, params), np.ones((9, 9, 4))
    assert rs.backward_host_slices(*flat, meta, d_rgba, rs.BackwardParams(params)).shape == (0,)
    assert backward_reference(flat, meta, d_rgba, params)[6].tolist() == [0] * 22 + [81] * 3


@pytest.mark.parametrize(
    ("opacity", "settings"),
    [
        (0.5, {"alpha_cutoff": 0.50001}),
        (0.5, {"alpha_cutoff": 0.49999}),
        (0.5, {"transmittance_threshold": 0.50001}),
        (0.5, {"transmittance_threshold": 0.49999}),
        (0.99901, {}),
    ],
)
def test_borderline_pixels(opacity, settings):
    arrays = round_splats([(0, 0, 2), (0, 0, 3)], opacity).arrays()
    view = rs.render_meta(CAMERA, PARAMS), replace(PARAMS, **settings)
    assert np.argwhere(borderline_pixels(arrays, *view, 1e-4)).tolist() == [[4, 4]]
    assert not borderline_pixels(arrays, *view, 1e-6).any()


@pytest.mark.parametrize(
    ("which", "value", "cause"),
    [
        (0, np.zeros((3, 1)), "positions must have shape"),
        (5, np.zeros(6), "sh_coeffs must hold"),
        (6, np.zeros(24), "meta must have shape"),
        (6, np.zeros(25), "cannot be inverted"),
        (7, np.zeros((9, 9, 3)), "d_rgba must have shape"),
    ],
)
def test_wrong_arguments_are_named(which, value, cause):
    scene = round_splats([(0, 0, 2)])
    arguments = [*scene.arrays(), rs.render_meta(CAMERA, PARAMS), np.ones((9, 9, 4))]
    arguments[which] = value
    with pytest.raises(rs.RlxError, match=cause):
        rs.backward_host_slices(*arguments, rs.BackwardParams(PARAMS))
