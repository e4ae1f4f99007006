"""The generated scenes are repeatable, fair to float32, and as hazardous as they claim."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest

import rlx_splat as rs
from rlx_splat.parity import BORDERLINE_MARGIN
from rlx_splat.reference import borderline_pixels
from rlx_splat.scenes import CASE_NAMES, make_case

shared_case = cache(make_case)


def render(case, scene=None, **settings):
    scene = case.scene if scene is None else scene
    return rs.render_reference(
        scene, case.camera, replace(case.params, **settings), case.background
    )


def centres(case, dtype=np.float64):
    viewmat = case.camera.viewmat.astype(np.float32).astype(dtype)
    return (viewmat[:3, :3] * case.scene.positions[:, None, :]).sum(axis=2) + viewmat[:3, 3]


def pixels(case):
    fx, fy, cx, cy = case.camera.pinhole(case.params.width, case.params.height)
    x, y, z = centres(case).T
    return np.column_stack([fx * x / z + cx, fy * y / z + cy])


@pytest.mark.parametrize("name", CASE_NAMES)
def test_cases_are_finite_and_repeatable(name):
    first, second = shared_case(name), make_case(name)
    assert first.name == name
    for a, b in zip(first.scene.arrays(), second.scene.arrays(), strict=True):
        assert np.isfinite(a).all()
        assert not np.shares_memory(a, b)
        np.testing.assert_array_equal(a, b)


@pytest.mark.parametrize("name", CASE_NAMES)
def test_float32_and_float64_give_one_order(name):
    single, double = (centres(shared_case(name), dtype) for dtype in (np.float32, np.float64))
    for key in (lambda c: c[:, 2], lambda c: np.linalg.norm(c, axis=1)):
        np.testing.assert_array_equal(*(key(c).argsort(kind="stable") for c in (single, double)))


@pytest.mark.parametrize("name", CASE_NAMES)
def test_few_pixels_are_borderline(name):
    case = shared_case(name)
    meta = rs.render_meta(case.camera, case.params)
    close = borderline_pixels(case.scene.arrays(), meta, case.params, BORDERLINE_MARGIN)
    assert close.mean() < 0.01


def test_an_unknown_name_lists_the_known_ones():
    with pytest.raises(rs.RlxError, match=r"'nedles'.*needles"):
        make_case("nedles")


@pytest.mark.parametrize("footprint", ["ewa", "ray"])
def test_equal_depths_depend_on_the_index(footprint):
    case = shared_case("equal_depths")
    backwards = render(case, case.scene.select(slice(None, None, -1)), footprint=footprint)
    assert np.abs(backwards - render(case, footprint=footprint)).max() > 0.1
    assert np.unique(centres(case, np.float32)[:, 2], return_counts=True)[1].max() > 2048


def test_every_splat_of_the_long_list_matters():
    case = shared_case("long_list")
    in_bin = (pixels(case) // 32 == 1).all(axis=1)
    assert in_bin.sum() >= 5990
    meta, shape = rs.render_meta(case.camera, case.params), (case.params.height, case.params.width)
    packed = rs.backward_host_slices(
        *case.scene.arrays(), meta, np.ones((*shape, 4)), rs.BackwardParams(case.params)
    )
    weights = packed[11 * len(case.scene) : 14 * len(case.scene) : 3]  # the gradient for red
    assert weights[in_bin].min() > 1e-4


def test_the_opaque_stack_stops_pixels_early():
    assert (render(shared_case("opaque_stack"))[..., 3] > 1 - 1e-4).mean() > 0.2


def test_sh3_clamps_some_colours():
    case = shared_case("sh3")
    darker, brighter = (replace(case.scene, colors=case.scene.colors + d) for d in (-0.1, 0.1))
    assert case.scene.sh_degree == 3
    assert np.abs(render(case, darker) + render(case, brighter) - 2 * render(case)).max() > 0.01


def test_giants_show_from_outside_the_jacobians_margin():
    case = shared_case("offscreen_giants")
    outside = (abs(pixels(case) / (case.params.width, case.params.height) - 0.5) > 0.65).any(axis=1)
    assert render(case, case.scene.select(outside))[..., 3].min() > 0.1


def test_the_camera_is_inside_splats_on_both_sides_of_it():
    case = shared_case("camera_inside")
    around = np.linalg.norm(centres(case), axis=1) < np.exp(case.scene.scales.min(axis=1))
    z = centres(case)[around, 2]
    assert z.min() < 0 < case.camera.near < z.max()


@pytest.mark.parametrize("footprint", ["ewa", "ray"])
def test_the_empty_view_is_empty(footprint):
    assert not render(shared_case("empty_view"), footprint=footprint)[..., 3].any()


def test_the_demo_fills_its_frame_without_touching_the_edges():
    case = shared_case("demo")
    alpha = render(case)[..., 3]
    assert len(case.scene) <= 40_000
    assert alpha.mean() > 0.2
    assert max(alpha[[0, -1]].max(), alpha[:, [0, -1]].max()) < 0.1
