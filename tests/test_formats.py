"""Every scene format: round trips, what is lost or refused, and safe saving."""

import errno
import gzip
import os
import struct
import zipfile
from dataclasses import replace

import numpy as np
import pytest
from scipy.spatial import KDTree

import rlx_splat as rs
from rlx_splat.framing import frame_scene
from tests.samples import assert_same_scene, random_scene

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

# Half a step of each format, for the values of `random_scene`. A quaternion's are summed.
ROUNDING = {
    ".ply": {},
    ".splat": {"rotations": 0.012, "opacities": 0.002, "colors": 0.002},
    ".spz": {
        **{"positions": 1.3e-4, "scales": 0.032, "rotations": 0.003},
        **{"opacities": 0.002, "colors": 0.004, "sh_coeffs": 0.004},
    },
    ".compressed.ply": {
        **{"positions": 1e-3, "scales": 1e-3, "rotations": 0.003},
        **{"opacities": 0.002, "colors": 0.002, "sh_coeffs": 0.016},
    },
}
each_format = pytest.mark.parametrize("suffix", ROUNDING)


def saved_and_loaded(scene, path):
    rs.save_scene(scene, path)
    return rs.load_scene(path)


@each_format
@pytest.mark.parametrize(("seed", "count"), list(enumerate([0, 1, 2, 255, 256, 257, 513, 2049])))
def test_round_trip(tmp_path, suffix, seed, count):
    plain = suffix == ".splat"
    scene = random_scene(count, 0 if plain else seed % 4, seed, antialiased=seed > 3 and not plain)
    loaded = saved_and_loaded(scene, tmp_path / f"scène 1{suffix.upper() if seed % 2 else suffix}")
    if suffix == ".compressed.ply" and count:
        loaded = loaded.select(KDTree(loaded.positions).query(scene.positions)[1])
    assert_same_scene(loaded, scene, **ROUNDING[suffix])
    assert loaded.antialiased == scene.antialiased


@pytest.mark.parametrize("suffix", [".compressed.ply", ".spz"])
def test_packing_in_pieces_changes_nothing(tmp_path, monkeypatch, suffix):
    scene = random_scene(2049, 3, 0)
    whole = saved_and_loaded(scene, tmp_path / f"whole{suffix}")
    monkeypatch.setattr("rlx_splat.io.compressed_ply._BLOCK", 512)
    monkeypatch.setattr("rlx_splat.io.spz._WRITE_STEP", 1000)
    pieces = saved_and_loaded(scene, tmp_path / f"pieces{suffix}")
    for found, expected in zip(pieces.arrays(), whole.arrays(), strict=True):
        np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize(
    ("suffix", "array", "value", "loss"),
    [
        (".splat", "sh_coeffs", 0.1, "dropped the view-dependent colour"),
        (".splat", "colors", 1.5, "clipped the colour of 1 of 300"),
        (".spz", "colors", 2, "clipped the colour of 1 of 300"),
        (".spz", "sh_coeffs", -1.5, "clipped the SH coefficients of 1 of 300"),
        (".spz", "scales", -14, "clipped the log scale of 1 of 300"),
        (".compressed.ply", "sh_coeffs", 5, "clipped the SH coefficients of 1 of 300"),
        (".compressed.ply", "positions", 500, "rounding moved"),
        (".ply", "positions", np.nan, "dropped 1 of 300"),
    ],
)
def test_a_loss_is_named(tmp_path, suffix, array, value, loss):
    scene = random_scene(degree=1)
    scene.sh_coeffs[:] = 0
    getattr(scene, array).flat[-1] = value
    with pytest.warns(UserWarning, match=loss):
        rs.save_scene(scene, tmp_path / f"scene{suffix}")


def test_spz_neither_wraps_nor_clips_positions_past_2048(tmp_path):
    scene = random_scene()
    scene.positions[0] = 5000, -9000, 2048
    loaded = saved_and_loaded(scene, tmp_path / "scene.spz")
    assert np.abs(loaded.positions - scene.positions).max() < 2e-3


@pytest.mark.parametrize(
    ("suffix", "change", "cause"),
    [
        *((suffix, {"origin": (5e6, 5e6, 0)}, "ply") for suffix in list(ROUNDING)[1:]),
        (".spz", {"scales": np.full((300, 3), 7)}, "SPZ holds sizes"),
        (".spz", {"scales": np.full((300, 3), -12)}, "size"),
        (".splat", {"scales": np.full((300, 3), 100)}, "cannot hold"),
        (".ply", {"opacities": np.full(300, -2)}, "logits"),
    ],
)
def test_what_a_format_cannot_hold_is_refused_and_nothing_is_lost(tmp_path, suffix, change, cause):
    path = tmp_path / f"scene{suffix}"
    path.write_bytes(b"earlier")
    with pytest.raises(rs.RlxError, match=f"{path.name}.*{cause}"):
        rs.save_scene(replace(random_scene(degree=0), **change), path)
    assert path.read_bytes() == b"earlier"
    assert list(tmp_path.iterdir()) == [path]


@each_format
@pytest.mark.parametrize(
    ("fault", "raised"),
    [(OSError(errno.ENOSPC, "No space left"), rs.RlxError), (KeyboardInterrupt, KeyboardInterrupt)],
)
def test_an_interrupted_save_leaves_the_earlier_file(tmp_path, monkeypatch, suffix, fault, raised):
    def fail(descriptor):
        raise fault

    path = tmp_path / f"scene{suffix}"
    path.write_bytes(b"earlier")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(raised):
        rs.save_scene(random_scene(degree=0), path)
    assert path.read_bytes() == b"earlier"
    assert list(tmp_path.iterdir()) == [path]


def test_a_kill_while_saving_leaves_the_earlier_file(python, tmp_path):
    (tmp_path / "scene.ply").write_bytes(b"earlier")
    program = """import os, rlx_splat as rs
os.fsync = lambda descriptor: os._exit(9)
rs.save_scene(rs.make_parity_scene(), "scene.ply")"""
    assert python("-c", program).returncode == 9
    assert (tmp_path / "scene.ply").read_bytes() == b"earlier"


@each_format
def test_every_truncation_is_an_error_that_names_the_file(tmp_path, suffix):
    path = tmp_path / f"cut{suffix}"
    rs.save_scene(random_scene(3, degree=0), path)
    data = path.read_bytes()
    for size in range(len(data)):
        if suffix != ".splat" or size % 32:  # with no header, whole rows are a valid file
            path.write_bytes(data[:size])
            with pytest.raises(rs.RlxError, match=path.name):
                rs.load_scene(path)


@pytest.mark.parametrize(("count", "cause"), [(2**32 - 1, "would unpack to"), (10**6, "truncated")])
def test_an_spz_header_that_claims_too_much(tmp_path, count, cause):
    header = struct.pack("<4sIIBBBB", b"NGSP", 3, count, 3, 12, 0, 0)
    (tmp_path / "big.spz").write_bytes(gzip.compress(header + bytes(1000)))
    with pytest.raises(rs.RlxError, match=f"big.spz.*{cause}"):
        rs.load_scene(tmp_path / "big.spz")


def test_an_archive_that_unpacks_past_the_limit(tmp_path):
    with zipfile.ZipFile(tmp_path / "big.sog", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("meta.json", "{}")
        archive.getinfo("meta.json").file_size = 3 << 30
    with pytest.raises(rs.RlxError, match=r"big\.sog.*would unpack to 3,072 MiB.*limit"):
        rs.load_scene(tmp_path / "big.sog")


@pytest.mark.parametrize(
    ("name", "cause"), [("gone.ply", "No such file"), (".", "folder"), ("notes.txt", "must end in")]
)
def test_what_is_not_a_scene_file(tmp_path, name, cause):
    (tmp_path / "notes.txt").touch()
    with pytest.raises(rs.RlxError, match=cause):
        rs.load_scene(tmp_path / name)


@pytest.mark.parametrize(
    ("name", "count", "degree"),
    [
        ("leica.ply", 8192, 3),
        ("leica.sog", 8192, 3),
        ("leica-scan.spz", 8192, 3),
        ("dog.ply", 15105, 3),
        ("dog.compressed.ply", 15105, 3),
        ("plant.splat", 113648, 0),
        ("playbot", 125000, 2),
        ("playbot/meta.json", 125000, 2),
        ("three.ply", 3, 3),
        ("three.splat", 3, 0),
        ("three.spz", 3, 3),
        *((f"minimal{end}", 4, 0) for end in (".splat", "-v2.spz", "-v3.spz", "-v4.spz")),
    ],
)
def test_real_files_open(test_data, name, count, degree):
    scene = rs.load_scene(test_data / "splats" / name)
    assert (len(scene), scene.sh_degree) == (count, degree)
    assert scene.antialiased == (name == "leica-scan.spz")


@pytest.mark.parametrize(
    ("original", "packed"),
    [
        ("leica.ply", "leica.sog"),
        ("dog.ply", "dog.compressed.ply"),
    ],
)
def test_files_of_the_same_splats_render_alike(test_data, original, packed):
    scenes = [rs.load_scene(test_data / "splats" / name) for name in (original, packed)]
    view = frame_scene(scenes[0], aspect=1).camera(), rs.RenderParams(96, 96)
    first, second = (rs.render(scene, *view, device="cpu") for scene in scenes)
    assert first[..., 3].mean() > 0.02
    assert -10 * np.log10(np.mean((first - second) ** 2)) > 35


def test_another_writers_small_files_hold_the_same_splats(test_data):
    ply, spz, splat = (
        rs.load_scene(test_data / "splats" / f"three.{end}") for end in ("ply", "spz", "splat")
    )
    # That writer keeps 4 bits of the SH coefficients, and rounds bytes down.
    assert_same_scene(spz, ply, **ROUNDING[".spz"] | {"sh_coeffs": 0.07})
    assert_same_scene(
        splat, replace(ply, sh_coeffs=None), rotations=0.012, colors=0.004, opacities=0.004
    )
