"""Captures on disk: formats, layouts, photos and damaged files."""

import json
import math
import shutil
import struct
import tracemalloc
import unicodedata
import zlib

import numpy as np
import pytest
from PIL import Image
from scipy.spatial.transform import Rotation

import rlx_splat as rs

QUATERNION = np.array([0.9, 0.1, -0.3, 0.2]) / math.sqrt(0.95)
ROTATION = Rotation.from_quat(np.roll(QUATERNION, -1)).as_matrix()
POINTS = np.array([[0.5, -1.25, 3.0], [4_000_000.001, 2.0, -7.0]])
COLORS = np.array([[255, 0, 51], [1, 2, 3]])
PINHOLE = "PINHOLE", 32, 24, [30.0, 34.0, 15.0, 13.5]
MODEL_IDS = {"PINHOLE": 1, "SIMPLE_RADIAL": 2, "EQUIRECTANGULAR": 17, "FUTURE": 99}
POSE = [[0, 0, 1, 4], [1, 0, 0, 5], [0, 1, 0, 6], [0, 0, 0, 1]]


def save(path, array=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    array = noise(24, 32, 3) if array is None else array
    Image.fromarray(array).save(path, **options)
    return array


def noise(*shape):
    return np.random.default_rng(0).integers(0, 256, shape, np.uint8)


def write_model(folder, names, form="txt", camera=PINHOLE, step=1.0):
    """Image i has id 10 + 3i and translation (i * step, 2, 3); odd ones have observations."""
    folder.mkdir(parents=True, exist_ok=True)
    model, width, height, params = camera
    poses = [[*QUATERNION.tolist(), index * step, 2.0, 3.0] for index in range(len(names))]
    points = list(zip(POINTS.tolist(), COLORS.tolist(), strict=True))
    if form == "bin":
        layout = f"<QIiQQ{len(params)}d"
        cameras = struct.pack(layout, 1, 7, MODEL_IDS[model], width, height, *params)
        images = struct.pack("<Q", len(names))
        for index, (name, pose) in enumerate(zip(names, poses, strict=True)):
            images += struct.pack("<I7dI", 10 + 3 * index, *pose, 7) + name.encode() + b"\0"
            images += struct.pack("<Q", index % 2 * 4) + bytes(index % 2 * 96)
        cloud = struct.pack("<Q", 2)
        for index, (xyz, rgb) in enumerate(points):
            cloud += struct.pack("<Q3d3BdQ", 5 * index, *xyz, *rgb, 0.5, 3 - index)
            cloud += bytes(8 * (3 - index))
    else:

        def line(*values):
            return (" ".join(map(str, values)) + "\n").encode()

        cameras = b"# cameras\n" + line(7, model, width, height, *params)
        images = b"# images\n"
        for index, (name, pose) in enumerate(zip(names, poses, strict=True)):
            images += line(10 + 3 * index, *pose, 7, name) + line(*[1.5, 2.5, -1] * (index % 2 * 4))
        cloud = b"".join(line(5, *xyz, *rgb, 0.5, *[10, 0] * rgb[0]) for xyz, rgb in points)
    for stem, data in ("cameras", cameras), ("images", images), ("points3D", cloud):
        (folder / f"{stem}.{form}").write_bytes(data)


def colmap(root, names=("a.png", "b.png"), **options):
    write_model(root / "sparse/0", names, **options)
    for name in names:
        save(root / "images" / name)
    return root


def transforms(root, frames=("images/a.png",), file="transforms.json", **settings):
    frames = [{"file_path": each} if isinstance(each, str) else each for each in frames]
    frames = [{"transform_matrix": POSE} | frame for frame in frames]
    (root / file).write_text(json.dumps({"frames": frames} | settings))
    return root


def edit(path, old, new):
    assert old in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(old, new, 1))


def names(views):
    return [view.name for view in views]


def lens(view):
    return pytest.approx(view.camera.pinhole(view.width, view.height))


def only_photo(root, downscale=1):
    return rs.load_capture(transforms(root, fl_x=30), downscale).views[0].load()


@pytest.mark.parametrize("form", ["bin", "txt"])
def test_colmap_model(tmp_path, form):
    capture = rs.load_capture(colmap(tmp_path, ["c.png", "a b c.png", "b.png"], form=form))
    assert names(capture.views) == ["a b c.png", "b.png", "c.png"]
    for view, x in zip(capture.views, (1, 2, 0), strict=True):
        np.testing.assert_allclose(view.camera.viewmat[:3], np.c_[ROTATION, [x, 2, 3]], atol=1e-14)
        assert lens(view) == (30, 34, 15, 13.5)
    np.testing.assert_array_equal(capture.points, POINTS)
    np.testing.assert_allclose(capture.point_colors, COLORS / 255, atol=1e-7)
    assert capture.point_colors.dtype == np.float32
    photo = capture.views[0].load()
    np.testing.assert_array_equal(
        photo.pixels, np.dstack([noise(24, 32, 3), np.full((24, 32), 255)])
    )
    assert photo.pixels.flags.c_contiguous and not photo.has_alpha and photo.mask is None


@pytest.mark.parametrize(
    ("model", "photos", "given"),
    [
        ("sparse", "images", "."),
        (".", "images", "."),
        ("sparse/1", "images_4", "."),
        ("sparse/0", ".", "."),
        ("colmap/sparse/0", "images", "."),
        ("dense/0/sparse", "dense/0/images", "."),
        ("distorted/sparse/0", "input", "."),
        ("sparse/0", "images", "sparse/0"),
        ("sparse/0", "images", "sparse"),
        ("sparse/0", "images", "sparse/0/cameras.txt"),
    ],
)
def test_colmap_layouts(tmp_path, model, photos, given):
    write_model(tmp_path / model, ["a.png"])
    save(tmp_path / photos / "a.png")
    assert names(rs.load_capture(tmp_path / given).views) == ["a.png"]


def test_the_largest_model_is_chosen(tmp_path):
    write_model(colmap(tmp_path) / "sparse/1", ["b.png", "a.png"])
    write_model(tmp_path / "sparse/0", ["a.png"], "bin")
    assert len(rs.load_capture(tmp_path).views) == 2
    assert len(rs.load_capture(tmp_path / "sparse/0").views) == 1


def test_text_model_after_a_windows_editor(tmp_path):
    colmap(tmp_path, ["a.png", "x y 3.png", "z.png"])
    for path in (tmp_path / "sparse/0").iterdir():
        lines = [line for line in path.read_text().splitlines() if line]
        path.write_bytes(" \r\n".join(lines).encode("utf-8-sig"))
    capture = rs.load_capture(tmp_path)
    assert names(capture.views) == ["a.png", "x y 3.png", "z.png"]
    np.testing.assert_array_equal(capture.points, POINTS)


def test_colmap_without_points(tmp_path):
    model = colmap(tmp_path, form="bin") / "sparse/0"
    (model / "points3D.bin").write_bytes(bytes(8))
    assert rs.load_capture(tmp_path).points.shape == (0, 3)
    (model / "points3D.bin").unlink()
    assert rs.load_capture(tmp_path).point_colors.shape == (0, 3)


def test_missing_and_unposed_photos_are_counted_in_one_warning(tmp_path):
    colmap(tmp_path, ["a.png", "b.png", "c.png", "d.png"])
    (tmp_path / "images/b.png").unlink()
    (tmp_path / "images/c.png").unlink()
    edit(tmp_path / "sparse/0/images.txt", b" 0.0 2.0", b" -nan(ind) 2.0")
    edit(tmp_path / "sparse/0/points3D.txt", b"-1.25", b"-nan(ind)")
    with pytest.warns(UserWarning, match="3 of 4.*2 missing.*1 without a valid camera") as caught:
        capture = rs.load_capture(tmp_path)
    assert len(caught) == 1 and names(capture.views) == ["d.png"]
    np.testing.assert_array_equal(capture.points, POINTS[1:])
    edit(tmp_path / "sparse/0/cameras.txt", b"30.0", b"-nan(ind)")
    with pytest.raises(rs.RlxError, match="none of the 4"):
        rs.load_capture(tmp_path)
    shutil.rmtree(tmp_path / "images")
    with pytest.raises(rs.RlxError, match=r"none of the 4.*a\.png"):
        rs.load_capture(tmp_path)


@pytest.mark.parametrize("form", ["bin", "txt", "json"])
@pytest.mark.parametrize(
    ("listed", "stored"),
    [
        ("my  photo 1.png", "my  photo 1.png"),
        ("café.png", unicodedata.normalize("NFD", "café.png")),
        ("Left\\a.png", "left/a.png"),
        ("a.jpg", "a.JPG"),
        ("a.JPG", "a.png"),
        ("C:\\Users\\me\\trip\\a.png", "trip/a.png"),
    ],
)
def test_names_are_found(tmp_path, form, listed, stored):
    if form == "json":
        save(tmp_path / stored)
        transforms(tmp_path, [listed], fl_x=30)
    else:
        save(tmp_path / "images" / stored)
        write_model(tmp_path / "sparse/0", [listed], form)
    (view,) = rs.load_capture(tmp_path).views
    assert view.name == listed.replace("\\", "/").removeprefix("C:/")
    assert view.load().pixels.shape == (24, 32, 4)


def test_intrinsics_are_scaled_for_each_photo(tmp_path):
    colmap(tmp_path, ["a.png", "b.png", "c.png"])
    save(tmp_path / "images/b.png", noise(12, 16, 3))
    save(tmp_path / "images/c.png", noise(24, 33, 3))
    _, half, wider = rs.load_capture(tmp_path).views
    assert (half.width, half.height) == (16, 12) and lens(half) == (15, 17, 7.5, 6.75)
    assert lens(wider) == (30 * 33 / 32, 34, 15 * 33 / 32, 13.5)
    save(tmp_path / "images/c.png", noise(32, 24, 3))
    with pytest.raises(rs.RlxError, match=r"c\.png is 24x32.*32x24.*rotated"):
        rs.load_capture(tmp_path)


def test_exif_rotation_is_not_applied(tmp_path):
    write_model(tmp_path / "sparse/0", ["a.jpg"])
    stored = np.zeros((24, 32, 3), np.uint8)
    stored[:8, :16] = 255
    exif = Image.Exif()
    exif[0x0112] = 6
    save(tmp_path / "images/a.jpg", stored, exif=exif, quality=100)
    pixels = rs.load_capture(tmp_path).views[0].load().pixels
    np.testing.assert_allclose(pixels[..., :3], stored, atol=1)


def test_a_tiny_scene_is_not_clipped_by_the_near_plane(tmp_path):
    assert rs.load_capture(colmap(tmp_path, step=1e-3)).views[0].camera.near < 1e-4


@pytest.mark.parametrize("form", ["bin", "txt"])
def test_unsupported_models_are_named(tmp_path, form):
    colmap(tmp_path, form=form, camera=("EQUIRECTANGULAR", 32, 24, [32, 24]))
    with pytest.raises(rs.RlxError, match="EQUIRECTANGULAR is not supported"):
        rs.load_capture(tmp_path)
    colmap(tmp_path, form=form, camera=("FUTURE", 32, 24, [1]))
    with pytest.raises(rs.RlxError, match=r"(FUTURE|id 99) is not supported"):
        rs.load_capture(tmp_path)


@pytest.mark.parametrize("stem", ["cameras", "images", "points3D"])
def test_truncated_and_lying_binary_files(tmp_path, stem):
    path = colmap(tmp_path, form="bin") / f"sparse/0/{stem}.bin"
    whole = path.read_bytes()
    damaged = [whole[:size] for size in range(0, len(whole), 5)]
    damaged += [struct.pack("<Q", count) + whole[8:] for count in (0, 3, 2**31, 2**64 - 1)]
    if inner_count := {"images": 78, "points3D": 51}.get(stem):
        damaged.append(whole[:inner_count] + struct.pack("<Q", 2**62) + whole[inner_count + 8 :])
    tracemalloc.start()
    try:
        for data in damaged:
            path.write_bytes(data)
            with pytest.raises(rs.RlxError, match=rf"{stem}\.bin.*truncated or damaged"):
                rs.load_capture(tmp_path)
        assert tracemalloc.get_traced_memory()[1] < 10_000_000
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("stem", "old", "new", "message"),
    [
        ("cameras", b"30.0", b"30,0", "line 2"),
        ("cameras", b" 13.5", b"", "PINHOLE takes 4 parameters, not 3"),
        ("cameras", b"7 PIN", b"8 PIN", "lacks camera 7"),
        ("images", b" 7 a.png", b"", "line 2"),
        ("points3D", b"255 0", b"256 0", "line 1"),
    ],
)
def test_bad_text_lines(tmp_path, stem, old, new, message):
    edit(colmap(tmp_path) / f"sparse/0/{stem}.txt", old, new)
    with pytest.raises(rs.RlxError, match=rf"{stem}\.txt.*{message}"):
        rs.load_capture(tmp_path)


def test_what_is_not_a_capture(tmp_path):
    save(tmp_path / "a.png")
    for path, message in ((".", "no camera poses"), ("a.png", "is a folder or"), ("b", "b: ")):
        with pytest.raises(rs.RlxError, match=message):
            rs.load_capture(tmp_path / path)
    for downscale in (0, 1.5, 25):
        with pytest.raises(rs.RlxError, match="downscale"):
            rs.load_capture(colmap(tmp_path), downscale)


def test_damaged_photos_are_named(tmp_path):
    path = colmap(tmp_path) / "images/a.png"
    path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(rs.RlxError, match=r"a\.png.*truncated"):
        rs.load_capture(tmp_path).views[0].load()
    path.write_bytes(b"")
    with pytest.raises(rs.RlxError, match=r"a\.png"):
        rs.load_capture(tmp_path)


def test_blender_splits(tmp_path):
    for split, count in ("train", 3), ("val", 1), ("test", 2):
        listed = [f"./{split}/r_{index}" for index in range(count)]
        for name in listed:
            save(tmp_path / f"{name}.png", noise(24, 32, 4))
        transforms(tmp_path, listed, f"transforms_{split}.json", camera_angle_x=2 * math.atan(0.5))
    capture = rs.load_capture(tmp_path)
    train, test = capture.split()
    assert names(train) == ["train/r_0.png", "train/r_1.png", "train/r_2.png"]
    assert names(test) == ["test/r_0.png", "test/r_1.png"]
    assert lens(train[0]) == (32, 32, 16, 12) and train[0].load().has_alpha
    assert capture.points.shape == (0, 3)
    # The camera stands at (4, 5, 6) and looks along -x, with z up and y to the right.
    np.testing.assert_allclose(train[0].camera.viewmat @ [1, 7, 7, 1], [2, -1, 3, 1], atol=1e-14)


def test_a_test_split_that_repeats_the_training_photos_is_not_used(tmp_path):
    listed = [f"images/{index}.png" for index in range(3)]
    for name in listed:
        save(tmp_path / name)
    transforms(tmp_path, listed, "transforms_train.json", fl_x=30)
    transforms(tmp_path, listed, "transforms_test.json", fl_x=30)
    assert [names(part) for part in rs.load_capture(tmp_path).split()] == [listed[1:], listed[:1]]


def test_instant_ngp_matches_colmap(tmp_path):
    colmap(tmp_path / "c", camera=("OPENCV", 64, 48, [60, 68, 30, 27, 0.1, -0.05, 0.01, 0.02]))
    save(tmp_path / "images/a.png")
    settings = dict(w=64.0, h=48.0, fl_x=60, fl_y=68, cx=30, cy=27, camera_angle_x=1.0)
    transforms(tmp_path, **settings, k1=0.1, k2=-0.05, p1=0.01, p2=0.02, is_fisheye=False)
    view, expected = (rs.load_capture(each).views[0] for each in (tmp_path, tmp_path / "c"))
    np.testing.assert_array_equal(view.camera.intrinsics, expected.camera.intrinsics)
    np.testing.assert_array_equal(view.load().pixels, expected.load().pixels)


def test_nerfstudio(tmp_path):
    save(tmp_path / "images_2/a.png")
    save(tmp_path / "images_2/b.png")
    known = save(tmp_path / "masks_2/m.png", noise(24, 32) > 100)
    header = ["ply", "format ascii 1.0", "element vertex 1"]
    header += [f"property float {axis}" for axis in "xyz"]
    header += [f"property uint8 {channel}" for channel in ("red", "green", "blue")]
    (tmp_path / "pc.ply").write_text("\n".join([*header, "end_header", "1 2 3 255 0 51\n"]))
    frames = [
        {"file_path": "images/a.png", "fl_x": 80, "fl_y": 82, "cx": 30, "mask_path": "masks/m.png"},
        {
            "file_path": "images/b.png",
            "transform_matrix": (np.array(POSE) * [2, 2, 2, 1])[:3].tolist(),
        },
    ]
    settings = dict(w=64, h=48, fl_x=60, camera_model="OPENCV", ply_file_path="pc.ply")
    capture = rs.load_capture(
        transforms(tmp_path, frames, **settings, test_filenames=["images/b.png"])
    )
    first, second = capture.views
    assert lens(first) == (40, 41, 15, 12) and lens(second) == (30, 30, 16, 12)
    np.testing.assert_allclose(first.camera.viewmat, second.camera.viewmat, atol=1e-14)
    np.testing.assert_array_equal(first.load().mask, known)
    assert second.load().mask is None and capture.split() == ([first], [second])
    np.testing.assert_allclose(np.c_[capture.points, capture.point_colors], [[1, 2, 3, 1, 0, 0.2]])
    (tmp_path / "masks_2/m.png").unlink()
    with pytest.raises(rs.RlxError, match=r"frames\[0\].*m\.png.*missing"):
        rs.load_capture(tmp_path)


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        ({"camera_model": "EQUIRECTANGULAR"}, "EQUIRECTANGULAR is not supported"),
        ({"latlong": True}, "(?i)latlong is not supported"),
        ({"fl_x": None}, "no focal length"),
        ({"fl_x": "wide"}, "fl_x.*must be a number"),
        ({"fl_x": None, "camera_angle_x": 40}, "radians"),
        ({"file_path": None}, "file_path"),
        ({"transform_matrix": [1, 2]}, "4 rows of 4"),
        ({"transform_matrix": np.transpose(POSE).tolist()}, "transposed"),
        ({"transform_matrix": np.diag([1, 1, -1, 1]).tolist()}, "mirrored"),
        ({"transform_matrix": [[math.nan] * 4] * 4}, "without a valid camera"),
    ],
)
def test_bad_frames(tmp_path, frame, message):
    save(tmp_path / "a.png")
    transforms(tmp_path, [{"file_path": "a.png", "fl_x": 30} | frame])
    with pytest.raises(rs.RlxError, match=message):
        rs.load_capture(tmp_path)


@pytest.mark.parametrize("text", ['{"frames": [', "[]", '{"frames": []}', "[" * 100_000])
def test_bad_json(tmp_path, text):
    (tmp_path / "transforms.json").write_text(text)
    with pytest.raises(rs.RlxError, match=r"transforms\.json"):
        rs.load_capture(tmp_path)


def test_alpha_is_multiplied_in_once_before_resizing(tmp_path):
    stored = save(tmp_path / "images/a.png", noise(24, 32, 4)).astype(float)
    stored[..., :3] *= stored[..., 3:] / 255
    assert only_photo(tmp_path).has_alpha
    np.testing.assert_array_equal(only_photo(tmp_path).pixels, stored.round())
    blocks = stored[:, :30].reshape(8, 3, 10, 3, 4).mean(axis=(1, 3))
    np.testing.assert_allclose(only_photo(tmp_path, 3).pixels, blocks, atol=1)
    save(tmp_path / "images/a.png", np.full((24, 32, 4), 255, np.uint8))
    assert not only_photo(tmp_path).has_alpha


def write_16_bit_png(path, values):
    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    color_type = {1: 0, 2: 4, 3: 2, 4: 6}[len(values)]
    header = chunk(b"IHDR" + struct.pack(">IIBBBBB", 2, 1, 16, color_type, 0, 0, 0))
    data = chunk(b"IDAT" + zlib.compress(b"\0" + np.array(values * 2, ">u2").tobytes()))
    path.parent.mkdir()
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + header + data + chunk(b"IEND"))


@pytest.mark.parametrize(
    ("stored", "expected"),
    [
        ([100], [100, 100, 100, 255]),
        ([100, 51], [20, 20, 20, 51]),
        ([10, 128, 255], [10, 128, 255, 255]),
        ([10, 100, 255, 51], [2, 20, 51, 51]),
    ],
)
@pytest.mark.parametrize("bits", [8, 16])
def test_grey_and_deep_photos(tmp_path, stored, expected, bits):
    if bits == 16:
        write_16_bit_png(tmp_path / "images/a.png", [257 * value for value in stored])
    else:
        save(tmp_path / "images/a.png", np.tile(np.uint8(stored), (2, 2, 1)).squeeze())
    assert only_photo(tmp_path).pixels[0, 1].tolist() == expected


def test_palette_with_transparency(tmp_path):
    image = Image.fromarray(np.uint8([[0, 1]]))
    image.putpalette([10, 20, 30, 250, 100, 50])
    (tmp_path / "images").mkdir()
    image.save(tmp_path / "images/a.png", transparency=bytes([255, 51]))
    assert only_photo(tmp_path).pixels.tolist() == [[[10, 20, 30, 255], [50, 20, 10, 51]]]


@pytest.mark.parametrize(
    ("name", "encode"),
    [
        ("a.png.png", lambda known: known * np.uint8(255)),
        ("a.png", lambda known: known.astype(np.uint8)),
        ("a.jpg", lambda known: known * np.uint8(255)),
        ("a.png", lambda known: known * np.uint16(65535)),
        ("a.png", lambda known: known[..., None] * np.uint8([0, 0, 0, 255])),
        ("a.png", lambda known: known.repeat(2, 0).repeat(2, 1)),
    ],
)
def test_colmap_masks(tmp_path, name, encode):
    known = np.ones((24, 32), bool)
    known[5:11, 3:20] = False
    save(colmap(tmp_path) / "masks" / name, encode(known))
    masked, plain = (view.load() for view in rs.load_capture(tmp_path).views)
    np.testing.assert_array_equal(masked.mask, known)
    assert not masked.has_alpha and plain.mask is None
    halved = rs.load_capture(tmp_path, 2).views[0].load().mask
    np.testing.assert_array_equal(halved, known.reshape(12, 2, 16, 2).all(axis=(1, 3)))


def test_instant_ngp_masks_mark_what_to_ignore(tmp_path):
    save(tmp_path / "images/a.png")
    ignored = save(tmp_path / "images/dynamic_mask_a.png", noise(24, 32) > 200)
    np.testing.assert_array_equal(only_photo(tmp_path).mask, ~ignored)


@pytest.mark.filterwarnings("ignore:.*17 missing")
@pytest.mark.parametrize(
    ("name", "sizes", "points"),
    [
        ("bottle", [88, 13], 6885),
        ("plush", [84, 13], 25784),
        ("fox", [43, 7], 0),
        ("lego", [50, 10], 0),
    ],
)
def test_real_captures(test_data, name, sizes, points):
    capture = rs.load_capture(test_data / "captures" / name)
    assert [len(part) for part in capture.split()] == sizes and len(capture.points) == points
    view = capture.views[0]
    assert view.load().pixels.shape == (view.height, view.width, 4)
