"""The packed formats against an independent tool: npm's `@playcanvas/splat-transform`."""

import shutil
import subprocess
import zipfile

import pytest

import rlx_splat as rs
from tests.samples import assert_same_scene, random_scene

pytestmark = pytest.mark.skipif(
    not shutil.which("splat-transform"), reason="splat-transform is not installed"
)


def transform(source, target, *options):
    command = [shutil.which("splat-transform"), "--quiet", "--gpu", "cpu", *options, source, target]
    subprocess.run(command, check=True, capture_output=True, timeout=120)
    return target


def assert_both_read_the_same(path):
    theirs = rs.load_scene(transform(path, path.with_name("unpacked.ply")))
    # It reads a .splat's quaternion bytes as 127.5 (q + 1), and the format's author as 128 (q + 1).
    rotations = 8e-3 if path.suffix == ".splat" else 2e-5
    assert_same_scene(rs.load_scene(path), theirs, rotations=rotations)
    return theirs


@pytest.mark.parametrize(("suffix", "degree"), [(".splat", 0), (".spz", 3), (".compressed.ply", 2)])
def test_it_reads_what_we_write(tmp_path, suffix, degree):
    rs.save_scene(random_scene(700, degree), tmp_path / f"ours{suffix}")
    assert len(assert_both_read_the_same(tmp_path / f"ours{suffix}")) == 700


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("theirs.spz", ["--spz-version", "3"]),
        ("theirs.spz", ["--spz-version", "4"]),
        ("theirs.compressed.ply", []),
        ("theirs.sog", ["--iterations", "1"]),
    ],
)
def test_we_read_what_it_writes(tmp_path, name, options):
    rs.save_scene(random_scene(300, 2), tmp_path / "ours.ply")
    theirs = assert_both_read_the_same(transform(tmp_path / "ours.ply", tmp_path / name, *options))
    assert (len(theirs), theirs.sh_degree) == (300, 2)
    if name.endswith(".sog"):
        with zipfile.ZipFile(tmp_path / name) as archive:
            archive.extractall(tmp_path / "loose")
        assert_same_scene(rs.load_scene(tmp_path / "loose"), theirs)
