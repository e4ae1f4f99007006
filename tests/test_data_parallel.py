"""The torchrun example: two processes fit what one does with the same batches."""

import numpy as np
import pytest

import rlx_splat as rs
from tests.conftest import ROOT
from tests.samples import random_scene

pytest.importorskip("torch")


def write_capture(folder):
    """COLMAP text, with points near the splats that made the photos."""
    scene, size, poses = random_scene(), rs.RenderParams(48, 32), []
    for number, x in enumerate(np.linspace(-1, 1, 5), 1):
        viewmat = np.eye(4)
        viewmat[:3, 3] = x, 0, 5
        camera = rs.Camera.from_matrices(viewmat, [[40, 0, 24], [0, 40, 16], [0, 0, 1]])
        rs.write_image(
            folder / f"images/{number}.png", rs.render_reference(scene, camera, size)[..., :3]
        )
        poses.append(f"{number} 1 0 0 0 {x} 0 5 1 {number}.png\n\n")
    model = folder / "sparse" / "0"
    model.mkdir(parents=True)
    (model / "cameras.txt").write_text("1 PINHOLE 48 32 40 40 24 16\n")
    (model / "images.txt").write_text("".join(poses))
    points = [f"{k} {x} {y} {z} 90 120 150 0.5\n" for k, (x, y, z) in enumerate(scene.positions)]
    (model / "points3D.txt").write_text("".join(points))


def test_two_processes_match_one(python, tmp_path):
    write_capture(tmp_path / "capture")
    for processes in (1, 2):
        result = python(
            *("-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"),
            *("--nproc-per-node", processes, ROOT / "examples" / "data_parallel.py"),
            *("capture", f"{processes}.ply", "--device", "cpu", "--batch", 4, "--steps", 30),
            GLOO_SOCKET_IFNAME="lo",
        )
        assert result.returncode == 0, result.stderr

    capture = rs.load_capture(tmp_path / "capture")
    view, size = capture.views[2], rs.RenderParams(48, 32)
    one, two = (rs.load_scene(tmp_path / f"{processes}.ply") for processes in (1, 2))
    assert np.abs(one.colors - capture.point_colors).mean() > 0.005
    first, second = (rs.render_reference(scene, view.camera, size) for scene in (one, two))
    assert first[..., 3].max() > 0.1
    assert np.abs(first - second).max() < 1e-3
