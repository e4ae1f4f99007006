"""A plain folder of photos as a capture."""

import importlib.util
import os
import sys
from unittest import mock

import numpy as np
import pytest
from scipy.spatial import procrustes

import rlx_splat as rs
from rlx_splat.fit import colmap_job
from rlx_splat.io.images import write_image
from tests.ball import orbit, trace

needs_pycolmap = pytest.mark.skipif(
    importlib.util.find_spec("pycolmap") is None, reason="needs the photos extra"
)


def grey_photos(folder, count):
    for index in range(count):
        write_image(folder / f"{index}.JPG", np.full((40, 40, 3), 0.5))
    return folder


@needs_pycolmap
def test_poses_are_recovered_and_kept(cli, tmp_path):
    poses = orbit(9, radius=3, height=2.5, turn=1.2)
    for index, pose in enumerate(poses):
        image = trace(*pose, (320, 240), scales=(4, 9))[1][..., :3]
        write_image(tmp_path / f"my photos/café {index}.png", 2.5 * image - 0.75)
    arguments = "fit", "my photos", "-o", "my photos/out", "-d", "cpu", "--downscale", 6
    done = cli(*arguments, "--steps", 100, "--max-splats", 2000)
    assert done.returncode == 0, done.stderr
    assert "placed 9 of 9 photos" in done.stderr
    views = rs.load_capture("my photos/out/poses").views
    assert procrustes([eye for eye, _ in poses], [v.camera.position for v in views])[2] < 1e-3

    again = cli(*arguments, "--steps", 1, "--overwrite")
    assert "placed 9 of 9" in again.stderr and "matching" not in again.stderr
    os.remove("my photos/café 0.png")
    assert "poses of other photos" in cli(*arguments, "--overwrite").stderr


@needs_pycolmap
def test_photos_that_cannot_be_placed(tmp_path):
    with pytest.raises(rs.RlxError, match="none of the 3 photos"):
        rs.fit_scene(grey_photos(tmp_path / "photos", 3), tmp_path / "out", device="cpu")
    assert os.listdir(tmp_path / "out") == []


def test_the_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(rs.RlxError, match="pip install pycolmap"):
        rs.fit_scene(grey_photos(tmp_path / "photos/day 1", 3).parent, tmp_path / "out")


def test_too_few_photos_or_nowhere_to_keep_poses(tmp_path):
    with pytest.raises(rs.RlxError, match=r"no camera poses.*2 photos"):
        rs.fit_scene(grey_photos(tmp_path, 2), tmp_path / "out")
    with pytest.raises(rs.RlxError, match="output folder"):
        rs.fit_scene(grey_photos(tmp_path, 3))


@pytest.mark.parametrize(
    ("outcomes", "tries", "kept"),
    [
        ([[28]], 1, 28),
        ([[2, 3], [2, 29]], 2, 29),
        ([[], [4], [30]], 3, 30),
        ([[20], [19]], 2, 20),
        ([[3], [2], [3]], 3, 3),
    ],
    ids=["good", "poor start", "no start", "the rest do not belong", "hopeless"],
)
def test_a_poor_start_is_tried_again(tmp_path, monkeypatch, outcomes, tries, kept):
    """`outcomes` has, for each try, the number of the 30 photos in each of its models."""
    seeds, written = [], []

    def model(size):
        return mock.Mock(num_reg_images=lambda: size, write=lambda path: written.append(size))

    def mapping(database, photos, folder, options):
        seeds.append(options.random_seed)
        return dict(enumerate(map(model, outcomes[len(seeds) - 1])))

    monkeypatch.setitem(sys.modules, "pycolmap", mock.Mock(incremental_mapping=mapping))
    colmap_job.recover("photos", list(map(str, range(30))), tmp_path, True, 1)
    assert (len(set(seeds)), written) == (tries, [kept])
