"""Views and captures made in memory, and the cache of decoded photos."""

import threading
import weakref
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import rlx_splat as rs

CAMERA = rs.Camera.look_at((0, 0, -3), (0, 0, 0), (0, 1, 0), 90)
PHOTO_BYTES = 4 * 6 * 4


def first_pixel(pixel, **options):
    image = np.broadcast_to(pixel, (4, 6, *np.shape(pixel)))
    return rs.View.from_image(image, CAMERA, **options).load().pixels[0, 0].tolist()


def test_view_from_an_array():
    mask = np.eye(4, 6)
    view = rs.View.from_image(np.zeros((4, 6, 3)), CAMERA, mask, name="black")
    assert (view.name, view.width, view.height) == ("black", 6, 4)
    np.testing.assert_allclose(view.camera.intrinsics, [[2, 0, 3], [0, 2, 2], [0, 0, 1]])
    assert view.load().mask.dtype == bool and (view.load().mask == mask).all()
    assert not view.load().has_alpha
    assert rs.View.from_image(np.zeros((4, 6, 4)), CAMERA).load().has_alpha


def test_array_types():
    assert first_pixel([0.2, 1.3, -0.1]) == [51, 255, 0, 255]
    assert first_pixel(np.uint8(7)) == [7, 7, 7, 255]
    assert first_pixel([1, 2, 200]) == [1, 2, 200, 255]
    assert first_pixel(np.uint16([257, 25700, 65535])) == [1, 100, 255, 255]


def test_alpha_is_multiplied_in_once():
    assert first_pixel(np.uint8([255, 100, 0, 51])) == [51, 20, 0, 51]
    assert first_pixel([0.2, 0.08, 0, 0.2]) == [51, 20, 0, 51]
    assert first_pixel([1, 0.4, 0, 0.2], premultiplied=False) == [51, 20, 0, 51]
    assert first_pixel(np.uint8([51, 20, 0, 51]), premultiplied=True) == [51, 20, 0, 51]


@pytest.mark.parametrize(
    ("pixel", "options", "message"),
    [
        ([1, 0.4, 0, 0.2], {}, "premultiplied=False"),
        ([255.0, 0, 0], {}, "floats must be in 0..1"),
        ([256, 0, 0], {}, "outside 0..255"),
        ([np.nan, 0, 0], {}, "finite"),
        ([0.0] * 5, {}, "shape"),
        (0.5, {"mask": np.ones((6, 4))}, "mask must have shape"),
    ],
)
def test_bad_arrays(pixel, options, message):
    with pytest.raises(rs.RlxError, match=message):
        first_pixel(pixel, **options)


def numbered_views(count, on_load=lambda index: None):
    def view(index):
        def load():
            on_load(index)
            return rs.Photo(np.full((4, 6, 4), index % 256, np.uint8))

        return rs.View(f"{index:04}", CAMERA, 6, 4, load)

    return [view(index) for index in range(count)]


def test_split():
    views = numbered_views(17)
    capture = rs.Capture(views[::-1])
    assert capture.split() == (views[1:8] + views[9:16], views[::8])
    assert capture.split(0) == (views, [])
    assert rs.Capture(views[:1]).split() == (views[:1], [])
    for holdout in (1, -1):
        with pytest.raises(rs.RlxError, match="holdout"):
            capture.split(holdout)


def test_points():
    views = numbered_views(1)
    capture = rs.Capture(views, [[1, 2, 3]])
    assert capture.points.dtype == np.float64 and capture.point_colors.tolist() == [[0.5] * 3]
    for arguments in (
        [[]],
        [views, [1, 2, 3]],
        [views, [[1, 2, np.inf]]],
        [views, None, [[0] * 3]],
    ):
        with pytest.raises(rs.RlxError):
            rs.Capture(*arguments)


def test_the_least_recently_used_photo_leaves():
    loads = []
    with rs.PhotoCache(numbered_views(3, loads.append), 2 * PHOTO_BYTES) as photos:
        for index in (0, 1, 0, 2, 0, 1):
            assert photos.get(index).pixels[0, 0, 0] == index
    assert loads == [0, 1, 2, 1]


@pytest.mark.parametrize("room", [0, 10])
def test_memory_is_bounded_with_3500_photos(room):
    alive = weakref.WeakSet()
    with rs.PhotoCache(numbered_views(3500), room * PHOTO_BYTES) as photos:
        for index in range(3500):
            photos.prefetch(range(index, min(index + 4, 3500)))
            alive.add(photos.get(index))
            assert photos.nbytes <= photos.max_bytes
        assert len(alive) <= room + 16  # each decoding thread may hold its last photo


def test_prefetch_stops_at_the_bound():
    loads = []
    with rs.PhotoCache(numbered_views(50, loads.append), 5 * PHOTO_BYTES) as photos:
        photos.prefetch(range(50))
        for index in range(5):
            photos.get(index)
    assert sorted(loads) == [0, 1, 2, 3, 4]


def test_photos_decode_at_the_same_time():
    both = threading.Barrier(2, timeout=30)
    with rs.PhotoCache(numbered_views(2, lambda _: both.wait()), 1 << 20) as photos:
        photos.prefetch([0])
        assert photos.get(1).pixels[0, 0, 0] == 1 and photos.get(0).pixels[0, 0, 0] == 0


def test_threads_share_one_decoding():
    loads = []
    order = np.random.default_rng(0).integers(0, 40, 2000)
    photos = rs.PhotoCache(numbered_views(40, loads.append), 1 << 20)
    with photos, ThreadPoolExecutor(8) as pool:
        photos.prefetch(range(40))
        assert [photo.pixels[0, 0, 0] for photo in pool.map(photos.get, order)] == order.tolist()
    assert Counter(loads) == Counter(range(40))


def test_errors_reach_the_caller_and_are_not_kept():
    broken = {1}

    def load(index):
        if index in broken:
            raise rs.RlxError("unreadable")

    with rs.PhotoCache(numbered_views(2, load), 1 << 20) as photos:
        photos.prefetch([0, 1])
        with pytest.raises(rs.RlxError, match="unreadable"):
            photos.get(1)
        broken.clear()
        assert photos.get(1).pixels[0, 0, 0] == 1
        with pytest.raises(rs.RlxError, match="index"):
            photos.get(2)
