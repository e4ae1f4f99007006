"""The command line: what it writes, and how it answers mistakes."""

import json
import sys
from dataclasses import replace
from pathlib import Path

import imageio.v3 as iio
import numpy as np
import pytest
import typer

import rlx_splat as rs
from rlx_splat import parity
from rlx_splat.cli.commands import make_app
from rlx_splat.kernels.devices import DeviceStatus
from tests.samples import assert_same_scene, ply_bytes, ply_columns, random_scene

SCENE = random_scene()
EYES = (0, 0, -4), (3, -1, 2)
SMALL = "--width", 48, "--height", 32, "--device", "cpu"
AIMED = "--eye", *EYES[0], "--target", 0, 0, 0, "--up", 0, -1, 0, "--fov", 40


def camera_at(eye):
    return rs.Camera.look_at(eye, (0, 0, 0), (0, -1, 0), 40)


def expected(eye=EYES[0], background=(0, 0, 0), **settings):
    params = rs.RenderParams(48, 32, **settings)
    return rs.render_reference(SCENE, camera_at(eye), params, background)


def assert_picture(path, wanted):
    assert np.abs(iio.imread(path) / 255 - wanted.clip(0, 1)).max() < 1 / 255


@pytest.fixture(autouse=True)
def files(tmp_path):
    rs.save_scene(SCENE, tmp_path / "scene.ply")
    focal = camera_at(EYES[0]).pinhole(48, 32)[0]
    entries = [
        {"img_name": name, "width": 48, "height": 32, "fx": focal, "fy": focal, "position": eye}
        | {"rotation": camera_at(eye).viewmat[:3, :3].T.tolist()}
        for name, eye in zip(["front.jpg", "../side"], EYES, strict=True)
    ]
    (tmp_path / "cameras.json").write_text(json.dumps(entries))


@pytest.mark.parametrize("name", ["out.png", "new/folder/OUT.TIF", "out.webp"])
def test_render_with_a_camera(cli, name):
    result = cli("render", "scene.ply", "-o", name, *SMALL, *AIMED, "--background", 1, 0.5, 0)
    assert (result.returncode, result.stdout) == (0, f"{Path(name)}\n")
    assert_picture(name, expected(background=(1, 0.5, 0))[..., :3])


def test_render_settings(cli):
    settings = "--footprint", "ray", "--radius-scale", 2
    cli("render", "scene.ply", "-o", "out.png", *SMALL, *AIMED, *settings)
    assert_picture("out.png", expected(footprint="ray", radius_scale=2)[..., :3])


def test_render_channels(cli):
    rgba, depth = rs.render_reference(
        SCENE, camera_at(EYES[0]), rs.RenderParams(48, 32), depth=True
    )
    for channel, name in (
        ("alpha", "a.png"),
        ("depth", "d.npy"),
        ("depth", "d.png"),
        ("rgba", "c.png"),
    ):
        cli("render", "scene.ply", "-o", name, *SMALL, *AIMED, "--channel", channel)
    assert_picture("a.png", rgba[..., 3])
    assert np.median(np.abs(np.load("d.npy") - depth)) < 1e-5
    solid = rgba[..., 3] > 0.8
    assert np.corrcoef(iio.imread("d.png").sum(axis=2)[solid], depth[solid])[0, 1] < -0.8
    straight = iio.imread("c.png") / 255
    assert np.abs(straight[..., :3] * straight[..., 3:] - rgba[..., :3]).mean() < 2e-3


def test_a_built_in_scene_has_its_own_camera(cli):
    cli("render", "parity", "-o", "out.png", "-d", "cpu")
    view = rs.parity_camera(), rs.parity_tiny_render_params(), rs.PARITY_BACKGROUND
    assert_picture("out.png", rs.render_reference(rs.make_parity_scene(), *view)[..., :3])


@pytest.mark.parametrize(
    ("scale", "origin", "floaters"), [(1, 0, 0), (1e-4, 0, 0), (1e4, 0, 0), (1, 6e6, 0), (1, 0, 9)]
)
def test_a_file_without_a_camera_is_framed(cli, scale, origin, floaters):
    positions, scales = SCENE.positions * scale, SCENE.scales + np.log(scale)
    positions[:floaters] *= 1000
    rs.save_scene(replace(SCENE, positions=positions, scales=scales, origin=[origin] * 3), "s.ply")
    cli("render", "s.ply", "-o", "out.npy", "--width", 160, "-d", "cpu", "--channel", "alpha")
    covered = np.load("out.npy") > 0.2
    assert covered.shape == (90, 160)
    rows, columns = covered.nonzero()
    assert rows.min() > 0 and rows.max() < 89 and np.ptp(rows) > 45
    assert abs(rows.mean() - 45) < 9 and abs(columns.mean() - 80) < 9


def test_an_empty_scene_is_the_background(cli):
    rs.save_scene(SCENE.select(slice(0)), "empty.ply")
    cli("render", "empty.ply", "-o", "out.png", *SMALL, "--background", 0, 1, 0)
    assert (iio.imread("out.png") == (0, 255, 0)).all()
    assert json.loads(cli("info", "empty.ply", "--json").stdout)["splats"] == 0


def test_an_orbit_circles_the_target(cli):
    result = cli("render", "scene.ply", "-o", "turn.png", *SMALL, *AIMED, "--orbit", 4)
    eyes = (0, 0, -4), (4, 0, 0), (0, 0, 4), (-4, 0, 0)
    for name, eye in zip(result.stdout.split(), eyes, strict=True):
        assert_picture(name, expected(eye)[..., :3])


@pytest.mark.parametrize("name", ["turn.gif", "turn.mp4"])
def test_an_orbit_as_a_video(cli, name):
    if name.endswith(".mp4"):
        pytest.importorskip("imageio_ffmpeg")
    size = "--width", 191, "--height", 127, "-d", "cpu"
    assert cli("render", "scene.ply", "-o", name, *size, *AIMED, "--orbit", 4).returncode == 0
    frames = list(iio.imiter(name))
    assert len(frames) == 4
    behind = rs.render(SCENE, camera_at((0, 0, 4)), rs.RenderParams(191, 127), device="cpu")
    assert np.abs(frames[2][:127, :191, :3] / 255 - behind[..., :3]).mean() < 0.02


def test_mp4_says_what_to_install(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "imageio_ffmpeg", None)
    assert "pip install imageio-ffmpeg" in cli("render", "parity", "-o", "a.mp4").stderr


def test_a_camera_file(cli):
    result = cli("render", "scene.ply", "-o", "views", "--cameras", "cameras.json", "-d", "cpu")
    for name, eye in zip(result.stdout.splitlines(), EYES, strict=True):
        assert Path(name).parent == Path("views")
        assert_picture(name, expected(eye)[..., :3])
    for view, eye in (("front", EYES[0]), ("1", EYES[1])):
        cli(
            "render",
            "scene.ply",
            "-o",
            "one.png",
            "--cameras",
            "cameras.json",
            "--view",
            view,
            *SMALL,
        )
        assert_picture("one.png", expected(eye)[..., :3])


def test_a_captures_cameras(cli):
    iio.imwrite("photo.png", np.zeros((32, 48, 3), np.uint8))
    pose = np.linalg.inv(camera_at(EYES[1]).viewmat) @ np.diag([1, -1, -1, 1])
    frames = [{"file_path": "photo.png", "transform_matrix": pose.tolist()}]
    focal = camera_at(EYES[1]).pinhole(48, 32)[0]
    Path("transforms.json").write_text(json.dumps({"fl_x": focal, "frames": frames}))
    result = cli("render", "scene.ply", "-o", ".", "--cameras", ".", "-d", "cpu")
    assert_picture(result.stdout.strip(), expected(EYES[1])[..., :3])
    assert not iio.imread("photo.png").any()


def test_convert_says_what_it_drops(cli):
    Path("extra.ply").write_bytes(ply_bytes(ply_columns(SCENE) | {"label": SCENE.opacities}))
    result = cli("convert", "extra.ply", "out.splat")
    assert (result.returncode, result.stdout) == (0, "out.splat: 300 splats, 9,600 bytes\n")
    assert all(word in result.stderr for word in ("label", "SH degree 3", "8 bits"))
    assert_same_scene(rs.load_scene("out.splat"), replace(SCENE, sh_coeffs=None), 0.012)


def test_convert_replaces_a_file_only_when_asked(cli):
    assert "--overwrite" in cli("convert", "parity", "scene.ply").stderr
    assert len(rs.load_scene("scene.ply")) == 300
    assert cli("convert", "parity", "scene.ply", "--overwrite").returncode == 0
    assert len(rs.load_scene("scene.ply")) == 18


def test_info(cli):
    facts = json.loads(cli("info", "scene.ply", "--json").stdout)
    assert (facts["splats"], facts["sh_degree"], facts["antialiased"]) == (300, 3, False)
    assert facts["max"] == SCENE.positions.max(axis=0).tolist()
    assert cli("info", "scene.ply").stdout.split()[:5] == ["splats", "300", "sh", "degree", "3"]


def test_devices(cli):
    lines = cli("devices").stdout.splitlines()
    assert len(lines) == 4
    assert {line.split()[0] for line in lines if "available" in line} == {*rs.available_devices()}
    assert sum("auto" in line for line in lines) == 1


def test_parity(cli, monkeypatch):
    def only_cpu(name):
        return DeviceStatus(name, name == "cpu", "why")

    monkeypatch.setattr("rlx_splat.cli.parity.probe_device", only_cpu)
    result = cli("parity", "--scene", "parity", "--op", "matmul", "-o", "out")
    assert result.returncode == 0
    assert result.stdout.splitlines()[-1] == "4 passed, 0 failed; absent: cuda, metal, vulkan"
    assert len(list(Path("out").glob("*.png"))) == 9
    assert iio.imread("out/parity-ray-cpu-difference.png").max() < 64

    def too_bright(*arguments, **options):
        rgba, depth = rs.render(*arguments, **options)
        return rgba + 1e-3, depth

    monkeypatch.setattr(parity, "render", too_bright)
    result = cli("parity", "--scene", "parity", "-o", "out", "-d", "cpu")
    assert (result.returncode, result.stdout.splitlines()[-1]) == (1, "0 passed, 3 failed")
    assert iio.imread("out/parity-ray-cpu-difference.png").min() == 255


@pytest.mark.parametrize("command", typer.main.get_command(make_app()).commands)
def test_help(cli, command):
    result = cli(command, "--help")
    assert result.returncode == 0
    assert f"Usage: rlx-splat {command}" in result.stdout


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("paint", "No such command"),
        ("render", "Missing argument"),
        ("render scene.ply", "--output"),
        ("render gone.ply -o a.png", "gone.ply: No such file"),
        ("render needels -o a.png", "needles"),
        ("render cameras.json -o a.png", "must end in"),
        ("render scene.ply -o a.bmp", ".png"),
        ("render scene.ply -o scene.ply", ".png"),
        ("render scene.ply -o scene.ply/a.png --width 8", "Not a directory"),
        (f"render scene.ply -o {'a' * 300}.png --width 8", "too long"),
        ("render scene.ply -o a.png --width 0", "--width"),
        ("render scene.ply -o a.png --width wide", "--width"),
        ("render scene.ply -o a.png --height 20000", "16384"),
        ("render scene.ply -o a.png --device tpu", "tpu"),
        ("render scene.ply -o a.png --eye 1 2", "--eye"),
        ("render scene.ply -o a.png --eye nan 0 0", "finite"),
        ("render scene.ply -o a.png --eye inf 0 0 --orbit 3", "finite"),
        ("render scene.ply -o a.png --eye 1 2 3 --target 1 2 3", "both"),
        ("render scene.ply -o a.png --up 0 0 0", "zero"),
        ("render scene.ply -o a.png --fov 180", "fov"),
        ("render scene.ply -o a.png --background 255 0 0", "0 to 1"),
        ("render scene.ply -o a.png --footprint square", "ewa"),
        ("render scene.ply -o a.png --channel normal", "depth"),
        ("render scene.ply -o a.png --radius-scale -1", "above 0"),
        ("render scene.ply -o a.jpg --channel rgba --width 8", "transparency"),
        ("render scene.ply -o a.gif --channel rgba", "transparency"),
        ("render scene.ply -o a.gif --orbit 2 --fps 0", "fps"),
        ("render scene.ply -o a.gif --orbit 5000", ".mp4"),
        ("render scene.ply -o a.png --view 3", "--cameras"),
        ("render scene.ply -o a.png --cameras scene.ply", "not valid JSON"),
        ("render scene.ply -o a.png --cameras cameras.json --view back", "front.jpg"),
        ("render scene.ply -o a.png --cameras cameras.json --orbit 3", "--view"),
        ("convert scene.ply out.sog", ".spz"),
        ("convert scene.ply ./scene.ply --overwrite", "being converted"),
        ("info .", "folder"),
        ("parity --scene nothing", "needles"),
        ("parity --op nothing", "matmul"),
        ("parity --device tpu", "tpu"),
        ("view scene.ply --port 70000", "--port"),
    ],
    ids=lambda value: value[:60],
)
def test_a_mistake_is_one_line_and_writes_nothing(cli, monkeypatch, line, cause):
    monkeypatch.setattr("rlx_splat.cli.console._PATIENCE_SECONDS", 600)
    result = cli(*line.split())
    assert result.returncode in (1, 2)
    assert result.stdout == ""
    assert result.stderr.startswith("error: ") and result.stderr.count("\n") == 1, result.stderr
    assert cause in result.stderr
    assert sorted(path.name for path in Path().iterdir()) == ["cameras.json", "scene.ply"]


def test_a_name_that_the_terminal_cannot_show(python, tmp_path):
    process = python("-m", "rlx_splat", "convert", "parity", "\u82b1.ply", PYTHONIOENCODING="ascii")
    assert (process.returncode, process.stderr) == (0, "")
    assert len(rs.load_scene(tmp_path / "\u82b1.ply")) == 18
