"""3DGS PLY files as trainers write them, and as they arrive damaged."""

import tracemalloc

import numpy as np
import pytest

import rlx_splat as rs
from tests.samples import assert_same_scene, ply_bytes, ply_columns, random_scene

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

SCENE = random_scene(20)
COLUMNS = ply_columns(SCENE)
ZEROS = np.zeros(len(SCENE), np.float32)
CLEAN = ply_bytes(COLUMNS)
FACES = ["element face 1", "property list uchar int vertex_indices"]

LAYOUTS = {
    "gsplat": CLEAN,
    "normals": ply_bytes({"nx": ZEROS, "ny": ZEROS, "nz": ZEROS} | COLUMNS),
    "alphabetical": ply_bytes(dict(sorted(COLUMNS.items()))),
    "ascii": ply_bytes(COLUMNS, "ascii"),
    "ascii with CRLF": ply_bytes(COLUMNS, "ascii", "\r\n"),
    "big-endian": ply_bytes(COLUMNS, "binary_big_endian"),
    "doubles": ply_bytes({name: values.astype("f8") for name, values in COLUMNS.items()}),
    "CRLF": ply_bytes(COLUMNS, newline="\r\n"),
    "extra columns": ply_bytes({"label": ZEROS.astype("u1")} | COLUMNS | {"filter_3D": ZEROS}),
    "padded header": CLEAN.replace(b"vertex 20", b"vertex 0000020   ", 1),
    "comments": ply_bytes(COLUMNS, before=["comment café", "obj_info end_header soon"]),
    "sized type names": CLEAN.replace(b"property float ", b"property float32 "),
    "faces": ply_bytes(COLUMNS, after=FACES) + b"\3" + bytes(12),
    "byte order mark": b"\xef\xbb\xbf" + ply_bytes(COLUMNS, "ascii"),
    "final newline": CLEAN + b"\n",
}


@pytest.fixture
def load(tmp_path):
    def load_bytes(data, name="scene.ply"):
        (tmp_path / name).write_bytes(data)
        return rs.load_scene(tmp_path / name)

    return load_bytes


def without(*prefixes):
    return {name: values for name, values in COLUMNS.items() if not name.startswith(prefixes)}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(load, layout):
    scene = load(LAYOUTS[layout])
    assert_same_scene(scene, SCENE)
    assert not scene.antialiased


@pytest.mark.parametrize("degree", range(4))
def test_trimesh_reads_what_is_saved(tmp_path, degree):
    trimesh = pytest.importorskip("trimesh")
    scene = random_scene(20, degree)
    rs.save_scene(scene, tmp_path / "scene.ply")
    rows = trimesh.load(tmp_path / "scene.ply").metadata["_ply_raw"]["vertex"]["data"]
    expected = ply_columns(scene)
    assert [name for name in rows.dtype.names if name[0] != "n"] == list(expected)
    for name, values in expected.items():
        np.testing.assert_allclose(rows[name], values, atol=2e-6, err_msg=name)


def test_the_first_sh_entry_is_folded_into_the_colour(tmp_path):
    scene = random_scene(20)
    scene.sh_coeffs[:, 0] = 0.5
    rs.save_scene(scene, tmp_path / "scene.ply")
    loaded = rs.load_scene(tmp_path / "scene.ply")
    assert not loaded.sh_coeffs[:, 0].any()
    np.testing.assert_allclose(loaded.colors, scene.colors + 0.5 * 0.28209479, atol=1e-6)


def test_byte_colours(load):
    rgb = {"red": ZEROS + 255, "green": ZEROS + 51, "blue": ZEROS}
    scene = load(ply_bytes(without("f_") | {name: v.astype("u1") for name, v in rgb.items()}))
    np.testing.assert_allclose(scene.colors, [[1, 0.2, 0]] * 20, atol=1e-7)


def test_discs_get_a_negligible_thickness(load):
    scene = load(ply_bytes(without("scale_2")))
    np.testing.assert_array_equal(scene.scales[:, :2], SCENE.scales[:, :2])
    assert (scene.scales[:, 2] < scene.scales[:, :2].min(axis=1) - 6).all()


def test_infinite_logits_are_opaque_and_clear(load, tmp_path):
    scene = load(ply_bytes(COLUMNS | {"opacity": np.tile(np.float32([np.inf, -np.inf]), 10)}))
    assert scene.opacities.tolist() == [1, 0] * 10
    rs.save_scene(scene, tmp_path / "again.ply")
    assert_same_scene(rs.load_scene(tmp_path / "again.ply"), scene)


@pytest.mark.parametrize(
    ("comment", "marked"),
    [("SplatRenderMode: mip", True), ("SplatRenderMode: default", False), ("antialiased 1", True)],
)
def test_the_antialiased_mark(load, comment, marked):
    assert load(ply_bytes(COLUMNS, before=[f"comment {comment}"])).antialiased is marked


@pytest.mark.parametrize("encoding", ["binary_little_endian", "ascii"])
def test_bad_splats_are_dropped_and_counted(load, encoding):
    columns = {name: values.copy() for name, values in COLUMNS.items()}
    columns["opacity"][0], columns["scale_1"][1], columns["f_rest_7"][3] = np.nan, np.inf, np.nan
    for k in range(4):
        columns[f"rot_{k}"][2] = 0
    with pytest.warns(UserWarning, match="dropped 4 of 20"):
        scene = load(ply_bytes(columns, encoding).replace(b" nan ", b" -nan(ind) "))
    assert_same_scene(scene, SCENE.select(slice(4, None)))


def test_geo_referenced_positions_keep_their_precision(load, tmp_path):
    world = SCENE.positions + np.array([5_400_000.0, -600_000.0, 300.0])
    scene = load(ply_bytes(COLUMNS | dict(zip("xyz", world.T, strict=True))))
    rs.save_scene(scene, tmp_path / "again.ply")
    for each in (scene, rs.load_scene(tmp_path / "again.ply")):
        assert np.abs(each.origin + each.positions - world).max() < 1e-6


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (ply_bytes(dict.fromkeys("xyz", ZEROS)), "point cloud.*opacity, scale_0, scale_1, rot_0"),
        (ply_bytes(without("rot_3")), "lacks the properties rot_3"),
        (ply_bytes(without("f_rest_44")), "44 higher SH values"),
        (CLEAN.replace(b"f_rest_44", b"f_rest_99"), "lacks the properties f_rest_44"),
        (CLEAN[:-1], "truncated"),
        (CLEAN[:200], "truncated|bad line"),
        (CLEAN.replace(b"vertex 20", b"vertex 4000000000"), "promises 4,000,000,000"),
        (LAYOUTS["ascii"].replace(b"vertex 20", b"vertex 4000000000"), "promises 4,000,000,000"),
        (LAYOUTS["ascii"].replace(b"vertex 20", b"vertex 21"), "holds 20"),
        (CLEAN.replace(b"vertex 20", b"vertex -20"), "bad line"),
        (CLEAN.replace(b"float y", b"float x"), "twice"),
        (CLEAN.replace(b"element vertex", b"element point"), "no vertex element"),
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "not a PLY file.*version"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named_with_its_cause_before_any_large_allocation(load, data, cause):
    tracemalloc.start()
    try:
        with pytest.raises(rs.RlxError, match=f"bad.ply.*({cause})"):
            load(data, "bad.ply")
        assert tracemalloc.get_traced_memory()[1] < 8 << 20
    finally:
        tracemalloc.stop()


def test_splats_that_the_header_omits_are_reported(load):
    with pytest.warns(UserWarning, match="bytes that its header does not describe"):
        assert len(load(CLEAN.replace(b"vertex 20", b"vertex 19"))) == 19
