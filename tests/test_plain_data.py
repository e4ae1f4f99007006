"""Scenes, cameras, settings and `meta`."""

import math

import numpy as np
import pytest

import rlx_splat as rs
from rlx_splat import meta as layout

LENS = [[50, 0, 30], [0, 60, 20], [0, 0, 1]]
SCENE = {
    "positions": [[0, 0, 0], [1, 2, 3]],
    "scales": np.zeros((2, 3)),
    "rotations": np.ones((4, 2)).T,
    "opacities": [0.5, 1],
    "colors": np.ones((2, 3), int),
}
LOOK = {"position": (0, 0, 4), "target": (0, 0, 0), "up": (0, 1, 0), "fov_y_degrees": 90}


def test_a_scene_holds_contiguous_float32():
    scene = rs.GaussianScene(**SCENE)
    assert all(a.dtype == np.float32 and a.flags.c_contiguous for a in scene.arrays())
    assert scene.sh_coeffs.tolist() == [[[0, 0, 0]]] * 2
    assert repr(scene) == "GaussianScene(2 splats, SH degree 0)"
    assert rs.GaussianScene(*scene.arrays()).positions is scene.positions


@pytest.mark.parametrize("which", [np.array([False, True]), np.array([1]), slice(1, None)])
def test_select(which):
    scene = rs.GaussianScene(**SCENE, sh_coeffs=np.zeros((2, 9, 3)), antialiased=True)
    picked = scene.select(which)
    assert picked.positions.tolist() == [[1, 2, 3]]
    assert (len(picked), picked.sh_degree, picked.antialiased) == (1, 2, True)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("positions", [0, 0, 0]),
        ("positions", np.zeros((2, 2))),
        ("positions", [[0, 0, 0], [1, 2]]),
        ("scales", np.zeros((3, 3))),
        ("rotations", None),
        ("opacities", np.zeros((2, 1))),
        ("colors", [["red"] * 3] * 2),
        ("colors", np.zeros((2, 3), complex)),
        ("sh_coeffs", np.zeros((2, 15, 3))),
        ("sh_coeffs", np.zeros((2, 48))),
    ],
)
def test_a_wrong_array_is_named(name, value):
    with pytest.raises(rs.RlxError, match=name):
        rs.GaussianScene(**{**SCENE, name: value})


def test_look_at_has_opencv_axes():
    camera = rs.Camera.look_at(**LOOK)
    np.testing.assert_allclose(camera.viewmat @ (1, 2, 0, 1), (1, -2, 4, 1))
    np.testing.assert_allclose(camera.position, (0, 0, 4))
    assert camera.pinhole(200, 100) == pytest.approx((50, 50, 100, 50))


def test_from_matrices_copies_and_keeps_its_lens_at_any_size():
    viewmat = np.diag([2.0, 2, 2, 1])
    viewmat[:3, 3] = 2, 4, 6
    camera = rs.Camera.from_matrices(viewmat, LENS)
    viewmat[:] = 0
    np.testing.assert_allclose(camera.position, (-1, -2, -3))
    assert camera.pinhole(640, 360) == (50, 60, 30, 20)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"target": (0, 0, 4)}, "position and target"),
        ({"up": (0, 0, 2)}, "parallel"),
        ({"up": (0, 0, 0)}, "zero"),
        ({"position": (0, 0)}, "position must have shape"),
        ({"target": (0, math.nan, 0)}, "target must be finite"),
        ({"fov_y_degrees": 180}, "fov_y_degrees"),
        ({"near": 0}, "near"),
        ({"near": 2, "far": 1}, "far"),
    ],
)
def test_look_at_errors(change, cause):
    with pytest.raises(rs.RlxError, match=cause):
        rs.Camera.look_at(**{**LOOK, **change})


@pytest.mark.parametrize(
    ("viewmat", "lens", "cause"),
    [
        (np.eye(4)[:3], LENS, "viewmat must have shape"),
        (rs.Camera.look_at(**LOOK).viewmat.T, LENS, "transposed"),
        (np.diag([1, 1, 0, 1]), LENS, "cannot be inverted"),
        (np.eye(4), np.transpose(LENS), "intrinsics must be"),
        (np.eye(4), np.diag([50, -50, 1]), "positive"),
    ],
)
def test_from_matrices_errors(viewmat, lens, cause):
    with pytest.raises(rs.RlxError, match=cause):
        rs.Camera.from_matrices(viewmat, lens)


@pytest.mark.parametrize(
    ("kind", "name", "value"),
    [
        (rs.RenderParams, "width", 0),
        (rs.RenderParams, "width", 64.0),
        (rs.RenderParams, "height", True),
        (rs.RenderParams, "height", 16385),
        (rs.RenderParams, "footprint", "EWA"),
        (rs.RenderParams, "radius_scale", 0),
        (rs.RenderParams, "radius_scale", math.inf),
        (rs.RenderParams, "alpha_cutoff", 1),
        (rs.RenderParams, "transmittance_threshold", math.nan),
        (rs.RenderParams, "max_splat_steps", 0),
        (rs.RenderParams, "tile_size", -8),
        (rs.RenderParams, "max_list_entries", "many"),
        (rs.BackwardParams, "render", None),
        (rs.BackwardParams, "loss_grad_clip", 0),
        (rs.BackwardParams, "sh_band", 4),
        (rs.BackwardParams, "max_anisotropy", 0.5),
    ],
)
def test_a_wrong_setting_is_named(kind, name, value):
    with pytest.raises(rs.RlxError, match=name):
        kind(**{name: value})


def test_a_chosen_footprint_beats_the_scenes():
    assert rs.RenderParams().for_scene(antialiased=True).footprint == "ewa_antialiased"
    assert rs.RenderParams().for_scene(antialiased=False) == rs.RenderParams()
    assert rs.RenderParams(footprint="ray").for_scene(antialiased=True).footprint == "ray"


def test_meta_layout():
    camera = rs.Camera.from_matrices(rs.Camera.look_at(**LOOK).viewmat, LENS, 0.5, math.inf)
    meta = rs.render_meta(camera, rs.RenderParams(), (1, 0.5, 0.25))
    assert (meta.shape, meta.dtype) == ((layout.META_SIZE,), np.float32)
    np.testing.assert_array_equal(meta[layout.VIEWMAT].reshape(4, 4), camera.viewmat)
    assert meta[layout.PINHOLE].tolist() == [50, 60, 30, 20]
    assert meta[layout.CLIP].tolist() == [0.5, np.finfo(np.float32).max]
    assert meta[layout.BACKGROUND].tolist() == [1, 0.5, 0.25]


@pytest.mark.parametrize("background", [(0, 0, 0, 1), "white", (0, math.inf, 0)])
def test_a_wrong_background_is_named(background):
    with pytest.raises(rs.RlxError, match="background"):
        rs.render_meta(rs.Camera.look_at(**LOOK), rs.RenderParams(), background)


def test_numpy_scalars_are_as_good_as_pythons():
    params = rs.RenderParams(np.int16(300), np.uint8(200), radius_scale=np.float32(2))
    assert params.width * params.height == 60_000
    assert type(params.radius_scale) is float


def test_float64_positions_far_out_keep_their_precision():
    near = rs.make_parity_scene()
    world = near.positions + np.array([5e6, -3e5, 0])
    far = rs.GaussianScene(world, *near.arrays()[1:])
    assert np.abs(far.origin + far.positions - world).max() < 1e-6
    eye, size = np.array([0, 0, 4]), rs.RenderParams(32, 32)
    pictures = [
        rs.render_reference(scene, rs.Camera.look_at(at + eye, at, (0, 1, 0), 60), size)
        for scene, at in ((near, np.zeros(3)), (far, np.array([5e6, -3e5, 0])))
    ]
    np.testing.assert_allclose(*pictures, atol=1e-5)
    assert not rs.GaussianScene(near.positions + np.full(3, 100.0), *near.arrays()[1:]).origin.any()


def test_a_camera_made_directly_is_checked():
    assert rs.Camera(np.eye(4).tolist(), None, 40).position.tolist() == [0, 0, 0]
    with pytest.raises(rs.RlxError, match="viewmat must be finite"):
        rs.Camera(np.full((4, 4), np.nan), None, 40)


@pytest.mark.parametrize(
    "use",
    [
        lambda scene, folder: rs.save_scene(scene, folder / "scene.ply"),
        lambda scene, folder: rs.frame_scene(scene),
        lambda scene, folder: rs.render_reference(scene, rs.parity_camera(), rs.RenderParams(4, 4)),
    ],
    ids=["save_scene", "frame_scene", "render_reference"],
)
def test_a_scene_is_checked_again_where_it_is_used(tmp_path, use):
    scene = rs.make_parity_scene()
    use(rs.to_device(scene, "cpu"), tmp_path)
    scene.colors = scene.colors[:3]
    with pytest.raises(rs.RlxError, match="colors must have shape"):
        use(scene, tmp_path)
    with pytest.raises(rs.RlxError, match="scene must be a GaussianScene"):
        use("scene.ply", tmp_path)
