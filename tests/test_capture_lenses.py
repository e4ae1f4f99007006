"""Undistortion, against photos of a known pattern taken through each kind of lens."""

import numpy as np
import pytest
from PIL import Image

import rlx_splat as rs
from rlx_splat.io.capture import resample
from rlx_splat.io.capture.lens import MODELS, Lens

WIDTH, HEIGHT = 161, 120
FX, FY, CX, CY = 110.0, 120.0, 84.3, 57.1


def opencv(x, y, k1, k2, p1, p2):
    r2 = x * x + y * y
    radial = 1 + k1 * r2 + k2 * r2 * r2
    return (
        x * radial + 2 * p1 * x * y + p2 * (r2 + 2 * x * x),
        y * radial + 2 * p2 * x * y + p1 * (r2 + 2 * y * y),
    )


def fisheye(x, y, *k):
    r = np.hypot(x, y)
    angle = np.arctan(r)
    scale = angle * np.polyval([*k[::-1], 1], angle**2) / r
    return x * scale, y * scale


def pattern(x, y):
    """Steep enough that a shift of a tenth of a pixel moves it by more than one level."""
    return 128 + 100 * np.sin(14 * np.stack([x, y, (x - y) / 2], axis=-1))


def rays(width, height, fx, fy, cx, cy):
    return np.meshgrid((np.arange(width) + 0.5 - cx) / fx, (np.arange(height) + 0.5 - cy) / fy)


def write_capture(root, model, params, distort=None, count=1):
    x, y = seen_x, seen_y = rays(WIDTH, HEIGHT, FX, FY, CX, CY)
    for _ in range(40 if distort else 0):
        landed_x, landed_y = distort(x, y, *params)
        x, y = x + seen_x - landed_x, y + seen_y - landed_y
    (root / "images").mkdir()
    for index in range(count):
        Image.fromarray(pattern(x, y).round().astype(np.uint8)).save(root / f"images/{index}.png")
    numbers = " ".join(map(str, (WIDTH, HEIGHT, FX, FY, CX, CY, *params)))
    (root / "cameras.txt").write_text(f"1 {model} {numbers}\n")
    (root / "images.txt").write_text(
        "".join(f"{i} 1 0 0 0 0 0 0 1 {i}.png\n\n" for i in range(count))
    )
    return root


@pytest.mark.parametrize("downscale", [1, 2, 3, 4])
@pytest.mark.parametrize(
    ("model", "params", "distort"),
    [
        ("PINHOLE", (), None),
        ("OPENCV", (0.15, -0.03, 0.01, -0.008), opencv),
        ("OPENCV", (-0.15, 0.03, 0.0, 0.0), opencv),
        ("OPENCV_FISHEYE", (0.04, 0.02, -0.01, 0.003), fisheye),
    ],
)
def test_pixels_show_what_the_pinhole_sees(tmp_path, model, params, distort, downscale):
    (view,) = rs.load_capture(write_capture(tmp_path, model, params, distort), downscale).views
    lens = np.array(view.camera.pinhole(view.width, view.height)) * downscale
    assert lens[:2] == pytest.approx([FX, FY])
    assert view.width * view.height * downscale**2 > 0.8 * WIDTH * HEIGHT
    fine = pattern(*rays(view.width * downscale, view.height * downscale, *lens))
    expected = fine.reshape(view.height, downscale, view.width, downscale, 3).mean(axis=(1, 3))
    pixels = view.load().pixels
    assert (pixels[..., 3] == 255).all()
    error = pixels[..., :3] - expected
    # Interpolation flattens the pattern's peaks: more so from a photo that was halved first.
    assert abs(error).max() < (4 if downscale == 4 else 2.5)
    for axis in (0, 1):
        slope = np.gradient(expected, axis=axis)
        assert abs((error * slope).sum() / (slope**2).sum()) < 0.01  # the shift, in pixels


def test_a_polynomial_that_turns_back_is_cropped_before_the_turn(tmp_path):
    (view,) = rs.load_capture(write_capture(tmp_path, "OPENCV", (-0.6, 0.1, 0, 0))).views
    x, y = rays(view.width, view.height, *view.camera.pinhole(view.width, view.height))
    r2 = x * x + y * y
    assert (1 - 3 * 0.6 * r2 + 5 * 0.1 * r2**2).min() > -0.01


def test_hopeless_distortion_is_an_error(tmp_path):
    with pytest.raises(rs.RlxError, match=r"distortion.*k1"):
        rs.load_capture(write_capture(tmp_path, "OPENCV", (-500, 0, 0, 0)))


def test_masks_are_undistorted_with_their_photos(tmp_path):
    write_capture(tmp_path, "OPENCV", (0.2, 0, 0, 0))
    known = np.ones((HEIGHT, WIDTH), bool)
    known[10:40, 120:150] = False
    (tmp_path / "masks").mkdir()
    for folder in "masks", "images":
        Image.fromarray(known).save(tmp_path / folder / "0.png")
    photo = rs.load_capture(tmp_path).views[0].load()
    assert 500 < (~photo.mask).sum() < 1000
    np.testing.assert_array_equal(photo.mask, photo.pixels[..., 0] == 255)


def test_views_with_one_lens_share_a_map(tmp_path):
    capture = rs.load_capture(write_capture(tmp_path, "OPENCV", (0.07, 0, 0, 0), count=6))
    resample._sampling_map.cache_clear()
    with rs.PhotoCache(capture.views, 1 << 24) as photos:
        photos.prefetch(range(6))
        assert len({photos.get(index).pixels.tobytes() for index in range(6)}) == 1
    assert resample._sampling_map.cache_info().misses == 1


# Where pycolmap 4.2.1 projects the ray (0.7, -0.4, 1), with the parameters built below.
COLMAP_PIXELS = {
    "SIMPLE_PINHOLE": (3, (167.0, 12.0)),
    "PINHOLE": (4, (167.0, 8.0)),
    "SIMPLE_RADIAL": (4, (180.65, 4.2)),
    "SIMPLE_RADIAL_FISHEYE": (4, (164.049468, 13.686018)),
    "RADIAL": (5, (174.735, 7.58)),
    "RADIAL_FISHEYE": (5, (161.551984, 15.113152)),
    "OPENCV": (8, (152.779444, 22.840222)),
    "OPENCV_FISHEYE": (8, (162.08326, 11.090522)),
    "FULL_OPENCV": (12, (155.476878, 21.144692)),
    "FOV": (5, (166.181276, 8.514626)),
    "THIN_PRISM_FISHEYE": (12, (147.449487, 24.341976)),
    "RAD_TAN_THIN_PRISM_FISHEYE": (16, (167.113025, 8.233626)),
    "SIMPLE_DIVISION": (4, (192.30023, -2.457274)),
    "DIVISION": (5, (192.30023, -7.903002)),
    "SIMPLE_FISHEYE": (3, (155.912523, 18.335701)),
    "FISHEYE": (4, (155.912523, 14.969271)),
    "EUCM": (6, (168.441593, 7.093856)),
}


@pytest.mark.parametrize("model", [model for model in MODELS if model != "EQUIRECTANGULAR"])
def test_models_agree_with_colmap(model):
    count, expected = COLMAP_PIXELS[model]
    pinhole = [100, 110, 97, 52] if "fy" in MODELS[model][1] else [100, 97, 52]
    params = pinhole + [0.3 / (-1.5) ** index for index in range(count - len(pinhole))]
    landed = Lens.from_model(model, 200, 100, params).project(np.array(0.7), np.array(-0.4))
    assert landed == pytest.approx(expected, abs=1e-6)
