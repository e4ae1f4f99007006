"""Every device against the oracles: the parity matrix, then options and edge cases."""

import re
from dataclasses import replace

import numpy as np
import pytest

import rlx_splat as rs
from rlx_splat.params import FOOTPRINTS
from rlx_splat.parity import Expectation, run_parity
from rlx_splat.scene import SCENE_ARRAYS
from rlx_splat.scenes import CASE_NAMES, make_case

each_footprint = pytest.mark.parametrize("footprint", FOOTPRINTS)


def variant(name, footprint="ewa", **settings):
    case = make_case(name)
    return replace(case, params=replace(case.params, footprint=footprint, **settings))


def assert_parity(device, case, **options):
    result = Expectation(case, **options).check(device)
    assert result.status == "pass", result.message


def render(case, device, **keywords):
    return rs.render(case.scene, case.camera, case.params, case.background, device, **keywords)


@pytest.mark.parametrize("name", CASE_NAMES)
def test_matrix(device, name):
    results = list(run_parity([device], [name]))
    assert [result.footprint for result in results] == list(FOOTPRINTS)
    assert not [f"{r.footprint}: {r.message}" for r in results if r.status != "pass"]


@each_footprint
@pytest.mark.parametrize(
    "options",
    [
        {"loss_grad_clip": 0.1},
        {"sh_band": 0},
        {"sh_band": 1},
        {"sh_band": 2},
        {"max_anisotropy": 1.5},
        {"loss_grad_clip": 0.5, "sh_band": 1, "max_anisotropy": 1},
    ],
    ids=str,
)
def test_backward_options(device, footprint, options):
    assert_parity(device, variant("sh3", footprint), **options)


@each_footprint
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("sh3", {"max_splat_steps": 1}),
        ("sh3", {"max_splat_steps": 5}),
        ("long_list", {"max_splat_steps": 150}),
        ("sh3", {"alpha_cutoff": 0.1}),
        ("sh3", {"alpha_cutoff": 1e-6}),
        ("camera_inside", {"alpha_cutoff": 0}),
        ("sh3", {"transmittance_threshold": 0.3}),
        ("opaque_stack", {"transmittance_threshold": 0}),
        ("sh3", {"radius_scale": 0.5}),
        ("sh3", {"radius_scale": 2.5}),
    ],
    ids=str,
)
def test_render_settings(device, footprint, name, settings):
    assert_parity(device, variant(name, footprint, **settings))


def test_an_antialiased_scene_chooses_its_footprint(device):
    case = variant("subpixel", footprint=None)
    assert_parity(device, replace(case, scene=replace(case.scene, antialiased=True)))


def test_depth_is_optional(device):
    case = variant("odd_size")
    expected = Expectation(case)
    rgba, depth = render(case, device, depth=True)
    np.testing.assert_allclose(render(case, device), rgba, rtol=0, atol=1e-6)
    assert rgba.dtype == depth.dtype == np.float32

    arguments = case.scene, case.camera, case.params, expected.d_rgba, case.background, device
    without = rs.render_backward(*arguments)
    zero = rs.render_backward(*arguments, d_depth=0 * expected.d_depth)
    for name in (*SCENE_ARRAYS, "viewmat"):
        difference = np.linalg.norm(getattr(without, name) - getattr(zero, name))
        assert difference <= 1e-4 * np.linalg.norm(getattr(zero, name)), name


@each_footprint
def test_bad_splats_among_good_ones(device, footprint):
    case = variant("sh3", footprint)
    free = iter(range(0, len(case.scene), 7))
    for array in case.scene.arrays():
        rows = array.reshape(len(array), -1)
        for value in (np.nan, np.inf, -np.inf):
            rows[next(free), 0] = rows[next(free), -1] = value
    case.scene.rotations[next(free)] = 0
    case.scene.opacities[[next(free), next(free)]] = 0, -0.5
    bad = np.arange(0, next(free), 7)

    expected = Expectation(case)
    result = expected.check(device)
    assert result.status == "pass", result.message
    found = rs.render_backward(
        case.scene, case.camera, case.params, expected.d_rgba, case.background, device
    )
    for name in SCENE_ARRAYS:
        assert not getattr(found, name)[bad].any(), name


def test_nan_in_an_unused_band_does_not_matter(device):
    case = variant("sh3")
    case.scene.sh_coeffs[::3, 4:] = np.nan
    assert_parity(device, case, sh_band=1)


@each_footprint
@pytest.mark.parametrize("count", [0, 1])
def test_fewest_splats(device, footprint, count):
    case = variant("sh3", footprint)
    assert_parity(device, replace(case, scene=case.scene.select(slice(count))))


@each_footprint
@pytest.mark.parametrize(("width", "height"), [(1, 1), (1, 70), (130, 1), (33, 31)])
def test_smallest_images(device, footprint, width, height):
    assert_parity(device, variant("sh3", footprint, width=width, height=height))


@each_footprint
@pytest.mark.parametrize("name", ["equal_depths", "long_list"])
def test_renders_repeat_bit_for_bit(device, footprint, name):
    case = variant(name, footprint)
    first = render(case, device, depth=True)
    for other in ("opaque_stack", "empty_view", "odd_size"):
        render(variant(other, footprint), device)  # leaves other contents in the buffers
        for again, original in zip(render(case, device, depth=True), first, strict=True):
            np.testing.assert_array_equal(again, original)


@pytest.mark.parametrize("tile_size", [1, 7, 16, 64])
def test_tile_size_never_changes_the_picture(device, tile_size):
    hinted = render(variant("needles", tile_size=tile_size), device)
    np.testing.assert_array_equal(hinted, render(variant("needles"), device))


def test_a_small_list_budget_is_an_error_that_gives_the_number_needed(device):
    unlimited = render(variant("long_list"), device)
    with pytest.raises(rs.RlxError, match="max_list_entries") as caught:
        render(variant("long_list", max_list_entries=10), device)
    needed = max(int(digits) for digits in re.findall(r"\d+", str(caught.value).replace(",", "")))
    assert needed >= 6000
    enough = render(variant("long_list", max_list_entries=needed), device)
    np.testing.assert_array_equal(enough, unlimited)
    with pytest.raises(rs.RlxError, match="max_list_entries"):
        render(variant("long_list", max_list_entries=needed - 1), device)


def test_absent_devices_are_reported_as_absent(monkeypatch):
    monkeypatch.setattr("rlx_splat.parity.available_devices", lambda: ["cpu"])
    results = list(run_parity(cases=["empty_view"]))
    devices = [result.device for result in results[:: len(FOOTPRINTS)]]
    assert devices == ["cuda", "metal", "vulkan", "cpu"]
    for result in results:
        assert result.status == ("pass" if result.device == "cpu" else "absent")


@pytest.mark.parametrize("arguments", [{"devices": ["tpu"]}, {"cases": ["tpu"]}])
def test_unknown_names_are_errors(arguments):
    with pytest.raises(rs.RlxError, match="named 'tpu'"):
        list(run_parity(**arguments))


def rounded_output(expected):
    """What a perfect float32 device would give."""
    arrays = {"rgba": expected.rgba, "depth": expected.depth, **expected.gradients}
    return {name: array.astype(np.float32) for name, array in arrays.items()}


def judge(expected, output):
    return expected.judge("cpu", output["rgba"], output["depth"], output)


@pytest.mark.parametrize("name", ["rgba", "depth", *SCENE_ARRAYS, "viewmat"])
def test_judging_finds_a_small_error_or_one_nan_anywhere(name):
    expected = Expectation(variant("sh3"))
    output = rounded_output(expected)
    assert judge(expected, output).status == "pass"
    word = "image" if name == "rgba" else name
    holed = output[name].copy()
    holed.flat[0] = np.nan
    for wrong in (output[name] * 1.002, holed):
        result = judge(expected, {**output, name: wrong})
        assert result.status == "fail"
        assert word in result.message


def test_judging_gradients_that_should_be_zero():
    round_splats = Expectation(make_case("parity"))
    output = rounded_output(round_splats)
    size = np.abs(output["scales"]).mean()
    for noise, status in ((1e-6, "pass"), (1e-4, "fail")):
        rotations = output["rotations"] + noise * size
        assert judge(round_splats, {**output, "rotations": rotations}).status == status

    nothing = Expectation(make_case("empty_view"))
    output = rounded_output(nothing)
    assert judge(nothing, output).status == "pass"
    output["opacities"][0] = 1e-20
    assert judge(nothing, output).gradient_error == np.inf
