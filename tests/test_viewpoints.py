"""Choosing where to look from, and keeping that with a scene."""

import json
import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

import rlx_splat as rs
from rlx_splat.framing import viewpoint_among
from rlx_splat.io.cameras import NamedCamera
from tests.samples import ply_bytes, ply_columns, random_scene

SCENE = random_scene(degree=0)
UP = np.array([0.6, 0, 0.8])
SIDE, FRONT = np.array([0.8, 0, -0.6]), np.array([0, 1, 0])
OWN = rs.Viewpoint(np.array([0.1, 2, 5]), np.zeros(3), np.array([0, 1, 0]), 30)


def photo(eye, target=(0, 0, 0), up=UP):
    return NamedCamera("", rs.Camera.look_at(eye, target, up, 50), 40, 30)


def ring(turn, rise, count=12):
    angles = np.linspace(0, turn, count)
    return [4 * (math.cos(a) * SIDE + math.sin(a) * FRONT) + rise * UP for a in angles]


@pytest.mark.parametrize(("turn", "rise"), [(6, 0), (6, 7), (1.5, 3)])
def test_photos_around_a_subject_give_its_place_and_the_vertical(turn, rise):
    eyes = ring(turn, rise)
    on_its_side = photo(eyes[0], up=FRONT)
    found = viewpoint_among([*map(photo, eyes), on_its_side], SCENE)
    assert np.linalg.norm(found.target) < 0.02
    assert found.up @ UP > 0.99
    assert np.linalg.norm(np.array(eyes) - found.eye, axis=1).min() < 1e-9
    assert found.fov_y_degrees == pytest.approx(50)


@pytest.mark.parametrize(
    "views",
    [
        [photo(4 * SIDE)],
        [photo(4 * SIDE + x * FRONT, x * FRONT) for x in (-1, 0, 1)],
        [photo(0.01 * eye, eye) for eye in ring(6, 0)],
        [photo(4 * UP + x * SIDE, x * SIDE, sign * FRONT) for x in (0, 1) for sign in (-1, 1)],
    ],
    ids=["one", "parallel", "outwards", "straight down"],
)
@pytest.mark.parametrize("count", [0, 300])
def test_photos_that_do_not_converge_give_one_of_their_own_views(views, count):
    viewmat = viewpoint_among(views, SCENE.select(slice(count))).camera().viewmat
    assert min(np.abs(viewmat - view.camera.viewmat).max() for view in views) < 0.01


def test_the_ground_plane_gives_the_vertical():
    scene = random_scene(3000, degree=0)
    scene.positions[500:] *= 3, 0.001, 3
    scene.positions[:500, 1] -= 1
    tilt = Rotation.from_euler("x", 35, degrees=True)
    found = rs.frame_scene(replace(scene, positions=tilt.apply(scene.positions)))
    assert found.up @ tilt.apply([0, -1, 0]) > 0.999


@pytest.mark.parametrize("name", ["scene.ply", "scene.compressed.ply"])
def test_a_ply_keeps_its_viewpoint(tmp_path, name):
    rs.save_scene(replace(SCENE, viewpoint=OWN), tmp_path / name)
    scene = rs.load_scene(tmp_path / name)
    np.testing.assert_array_equal(rs.frame_scene(scene).camera().viewmat, OWN.camera().viewmat)
    assert rs.frame_scene(scene).fov_y_degrees == 30
    assert rs.frame_scene(scene, fov_y_degrees=70).fov_y_degrees == 70
    with pytest.warns(UserWarning, match="dropped the stored viewpoint"):
        rs.save_scene(scene, tmp_path / "scene.spz")


def test_a_damaged_viewpoint_does_not_cost_the_scene(tmp_path):
    path = tmp_path / "scene.ply"
    rs.save_scene(replace(SCENE, viewpoint=OWN), path)
    path.write_bytes(path.read_bytes().replace(b"0.1 2.0", b"nan 2.0"))
    with pytest.warns(UserWarning, match="damaged comment"):
        assert rs.load_scene(path).viewpoint is None


def test_a_scene_that_has_moved_away_is_framed_afresh():
    moved = replace(SCENE, positions=SCENE.positions + 50, viewpoint=OWN)
    assert np.linalg.norm(rs.frame_scene(moved).target - 50) < 0.3


def test_render_finds_the_cameras_of_a_3dgs_model(cli):
    path, view = "model/point_cloud/iteration_7000/point_cloud.ply", photo(4 * SIDE)
    rs.save_scene(SCENE, path)
    focal = view.camera.pinhole(40, 30)[0]
    pose = {"position": (4 * SIDE).tolist(), "rotation": view.camera.viewmat[:3, :3].T.tolist()}
    lens = {"width": 40, "height": 30, "fx": focal, "fy": focal}
    Path("model/cameras.json").write_text(json.dumps([pose | lens]))
    cli("render", path, "-o", "out.npy", "--width", 40, "--height", 30, "-d", "cpu")
    expected = rs.render_reference(SCENE, view.camera, rs.RenderParams(40, 30))[..., :3]
    assert np.abs(np.load("out.npy") - expected).mean() < 1e-4


def test_a_nerfstudio_export_stands_on_z(cli):
    red_on_top = replace(SCENE, colors=(SCENE.positions[:, 2:] > 0) * [[1, 0, -1]] + [0, 0, 1])
    data = ply_bytes(ply_columns(red_on_top), before=["comment Vertical Axis: z"])
    Path("splat.ply").write_bytes(data)
    cli("render", "splat.ply", "-o", "out.npy", "--width", 64, "--height", 64, "-d", "cpu")
    top, bottom = (half.sum(axis=(0, 1)) for half in np.split(np.load("out.npy"), 2))
    assert top[0] > 5 * top[2] and bottom[2] > bottom[0]
