"""The kernels of a fit, each against NumPy."""

import numpy as np
import pytest

import rlx_splat as rs
from rlx_splat.fit.loss import PHOTO_LOSS
from rlx_splat.fit.metrics import compare
from rlx_splat.fit.photos import DevicePhotos, pack_photo
from rlx_splat.fit.splats import Splats
from rlx_splat.kernels.devices import use_device
from rlx_splat.kernels.fit import layout
from rlx_splat.kernels.fit.loss import photo_loss
from rlx_splat.scene import scene_shapes

CAMERA = rs.Camera.look_at((0, 0, -4), (0, 0, 0), (0, -1, 0), 60)
TERMS = np.array([0.2, 0.5, 0.9, 1.1, 0.9, 1.0, 0.7, 6, 0.3])


def masked_view(rng, height, width):
    image = rng.integers(0, 256, (height, width, 4), np.uint8)
    mask = (rng.random((height, width)) > 0.1) | (np.arange(width) == 0)
    return rs.View.from_image(image, CAMERA, mask)


def random_splats(rng, count, sh_count):
    arrays = [rng.normal(size=shape) for shape in scene_shapes(count, sh_count)]
    notes = rng.uniform(0.5, 1.5, (layout.NOTE_PLANES, count))
    splats = Splats(*(array.astype(np.float32) for array in (*arrays, notes)))
    splats.scales[:] = splats.scales * 0.3 - 3
    splats.rotations /= np.linalg.norm(splats.rotations, axis=1, keepdims=True)
    splats.opacities[:] = sigmoid(splats.notes[layout.LOGIT])
    return splats


def sigmoid(logits):
    return 1 / (1 + np.exp(-logits))


def test_the_reference_loss_has_its_own_gradient():
    rng = np.random.default_rng(0)
    photo, rgba = pack_photo(masked_view(rng, 9, 14).load()), rng.random((9, 14, 4))
    gradient = PHOTO_LOSS.reference(rgba, photo, TERMS)[1]
    for direction in rng.normal(size=(4, *rgba.shape)) * 1e-7:
        up, down = (PHOTO_LOSS.reference(rgba + s * direction, photo, TERMS)[0] for s in (1, -1))
        change = (up - down)[layout.LOSS].sum() / 2
        assert change == pytest.approx((gradient * direction).sum(), rel=1e-5)


@pytest.mark.parametrize("size", [(1, 1), (3, 40), (37, 53), (64, 16)])
def test_loss(device, size):
    rng = np.random.default_rng(1)
    photo, rgba = pack_photo(masked_view(rng, *size).load()), rng.random((*size, 4), np.float32)
    with use_device(device) as held:
        operands = map(held.upload, (rgba, photo, TERMS.astype(np.float32)))
        totals, gradient = (array.numpy() for array in photo_loss(held, *operands))
    expected = PHOTO_LOSS.reference(rgba.astype(np.float64), photo, TERMS)
    np.testing.assert_allclose(totals.sum(axis=1), expected[0].sum(axis=1), rtol=1e-4)
    np.testing.assert_allclose(gradient, expected[1], atol=1e-4 * abs(expected[1]).max())


def test_scores_match_their_definitions():
    known = np.ones((20, 30), bool)
    grey = np.full((20, 30, 3), 0.5)
    psnr, ssim = compare(grey, grey + 0.1, known)
    assert psnr == pytest.approx(20)
    assert ssim == pytest.approx((2 * 0.5 * 0.6 + 1e-4) / (0.5**2 + 0.6**2 + 1e-4))
    known[:, :10] = False
    assert compare(grey, grey * known[..., None], known) == pytest.approx((100, 1))


@pytest.mark.parametrize("room", [0, 1 << 20])
def test_photos_shrink(device, room):
    view = masked_view(np.random.default_rng(2), 11, 14)
    with rs.PhotoCache([view], 0) as cache, use_device(device) as held:
        photos = DevicePhotos(cache, room)
        whole, small = (photos.get(held, 0, shrink)[0].numpy() for shrink in (1, 2))
    np.testing.assert_array_equal(whole, pack_photo(view.load()))
    known = view.load().mask[:10].reshape(5, 2, 7, 2).all(axis=(1, 3))
    means = view.load().pixels[:10].reshape(5, 2, 7, 2, 4).mean(axis=(1, 3))
    np.testing.assert_array_equal(small != layout.UNKNOWN_PIXEL, known)
    np.testing.assert_allclose(small[..., None].view(np.uint8)[known], means[known], atol=0.5)
