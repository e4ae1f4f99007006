"""The kernels of a fit, each against NumPy."""

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

import rlx_splat as rs
from rlx_splat.fit.densify import SplitAndPrune
from rlx_splat.fit.loss import PHOTO_LOSS, ssim_with_slopes
from rlx_splat.fit.metrics import compare
from rlx_splat.fit.photos import DevicePhotos, pack_photo
from rlx_splat.fit.recipe import Recipe
from rlx_splat.fit.splats import Splats
from rlx_splat.kernels.devices import use_device
from rlx_splat.kernels.fit import adam, layout
from rlx_splat.kernels.fit.loss import photo_loss
from rlx_splat.kernels.splat.rasterizer import blend_moments, rasterize, rasterize_backward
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
    splats.scales[:] = splats.scales * 0.3 - 4
    splats.rotations /= np.linalg.norm(splats.rotations, axis=1, keepdims=True)
    splats.opacities[:] = sigmoid(splats.notes[layout.LOGIT])
    return splats


def sigmoid(logits):
    return 1 / (1 + np.exp(-logits))


def test_the_reference_loss_has_its_own_gradient():
    rng = np.random.default_rng(0)
    taken = masked_view(rng, 9, 14).load()
    photo, rgba = pack_photo(taken), rng.random((9, 14, 4))

    def loss(rgba):
        background, gain, (_, l2, _) = TERMS.reshape(3, 3)
        pixels = taken.pixels / 255
        error = gain * rgba[..., :3] - pixels[..., :3] + (pixels - rgba)[..., 3:] * background
        reported = PHOTO_LOSS.reference(rgba, photo, TERMS)[0][layout.LOSS].sum()
        return reported + l2 * np.mean(taken.mask[..., None] * error**2)

    gradient = PHOTO_LOSS.reference(rgba, photo, TERMS)[1]
    for direction in rng.normal(size=(4, *rgba.shape)) * 1e-7:
        change = (loss(rgba + direction) - loss(rgba - direction)) / 2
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


def score(device, rgba, photo, background=(0, 0, 0)):
    with use_device(device) as held:
        return compare(held, held.upload(np.float32(rgba)), photo, np.float32(background))


def test_scores_match_their_definitions(device):
    known = np.ones((20, 30), bool)
    photo = rs.View.from_image(np.full((20, 30, 3), 0.6), CAMERA, known).load()
    psnr, ssim = score(device, np.full((20, 30, 4), 0.5), photo)
    assert psnr == pytest.approx(20)
    # A flat picture's variance is all rounding, which a shader compiler may regroup.
    tolerance = 1e-6 if device == "cpu" else 1e-4
    assert ssim == pytest.approx((2 * 0.5 * 0.6 + 1e-4) / (0.5**2 + 0.6**2 + 1e-4), tolerance)
    known[:, :10] = False
    photo = rs.View.from_image(np.ones((20, 30, 3)), CAMERA, known).load()
    assert score(device, np.full((20, 30, 4), 2) * known[..., None], photo) == pytest.approx(
        (100, 1)
    )


@pytest.mark.parametrize(("size", "margin"), [((37, 53), 5), ((9, 14), 0)])
def test_scores_of_masked_and_transparent_photos(device, size, margin, monkeypatch):
    monkeypatch.setattr("rlx_splat.kernels.fit.loss._SCORED_AT_ONCE", 700)
    rng = np.random.default_rng(7)
    photo, background = masked_view(rng, *size).load(), (0.2, 0.5, 0.9)
    taken, known = photo.pixels / 255, photo.mask
    y = known[..., None] * (taken[..., :3] + (1 - taken[..., 3:]) * background)
    rgba = taken + rng.normal(0, 0.2, taken.shape)
    x = known[..., None] * rgba[..., :3].clip(0, 1)
    inner = slice(margin, size[0] - margin), slice(margin, size[1] - margin)
    ssim = ssim_with_slopes(x, y)[0][inner][known[inner]].mean()
    psnr = -10 * np.log10(np.mean((x - y)[known] ** 2))
    assert score(device, rgba, photo, background) == pytest.approx((psnr, ssim), rel=1e-5)


@pytest.mark.parametrize("room", [0, 1 << 20])
def test_photos_shrink(device, room):
    view = masked_view(np.random.default_rng(2), 11, 14)
    with rs.PhotoCache([view], 0) as cache, use_device(device) as held:
        photos = DevicePhotos(cache, room)
        whole, small = (photos.get(held, 0, shrink).numpy() for shrink in (1, 2))
    np.testing.assert_array_equal(whole, pack_photo(view.load()))
    known = view.load().mask[:10].reshape(5, 2, 7, 2).all(axis=(1, 3))
    means = view.load().pixels[:10].reshape(5, 2, 7, 2, 4).mean(axis=(1, 3))
    np.testing.assert_array_equal(small != layout.UNKNOWN_PIXEL, known)
    np.testing.assert_allclose(small[..., None].view(np.uint8)[known], means[known], atol=0.5)


RATES = {"position": 0.01, "scale": 0.02, "rotation": 0.03, "opacity": 0.04, "color": 0.05}


def take_step(device, splats, dropout=0.0, stalled=0, spoilt=()):
    """The splats after a step, the updates skipped, and the gradients by the plain backward."""
    params = rs.BackwardParams(rs.RenderParams(64, 48), screen_gradients=True)
    rates = *RATES.values(), 0.06, 0.01
    schedule = adam.Schedule(9, *rates, 0.9, 0.99, 0.5, 1e-4, 0.025, 100, dropout, 7)
    with use_device(device) as held:
        resident = Splats(*map(held.upload, splats.everything()))
        meta = held.upload(rs.render_meta(CAMERA, params.render))
        d_rgba = held.upload(np.random.default_rng(0).normal(size=(48, 64, 4)).astype(np.float32))
        frames = (rasterize(held, resident.arrays(), meta, params, False) for _ in range(2))
        gradients = [d.numpy() for d in rasterize_backward(held, next(frames), d_rgba, None)]
        moments = blend_moments(held, next(frames), d_rgba)
        sums = moments.sums.numpy()
        for index, moment, value in spoilt:
            sums[index, moment] = value
        moments.sums.write(sums)
        status = np.zeros(layout.STATUS_SIZE, np.int32)
        status[layout.STALLED] = stalled
        status = held.upload(status)
        adam.descend(held, moments, resident.notes, status, schedule)
        new = Splats(*(array.numpy() for array in resident.everything()))
        return new, status.numpy()[layout.SKIPPED], Splats(*gradients[:6], None), gradients[-1]


def test_a_step_is_adam_on_the_gradients(device):
    old = random_splats(np.random.default_rng(3), 300, 16)
    old.positions[:] *= 0.7
    old.positions[::3, 0] += 30
    spoilt = (5, 0, np.nan), (7, 1, np.inf), (8, 10, np.nan)
    new, skipped, d, screen = take_step(device, old, spoilt=spoilt)
    assert 150 < (screen[:, 2] > 0).sum() <= 200

    bad = np.isin(np.arange(300), [5, 7, 8])
    assert skipped == 3
    for name in ("positions", "scales", "rotations", "colors", "sh_coeffs"):
        np.testing.assert_array_equal(getattr(new, name)[bad], getattr(old, name)[bad])
    np.testing.assert_array_equal(new.notes[:, bad], old.notes[:, bad])

    def check(found, expected):
        np.testing.assert_allclose(found[~bad], expected[~bad], rtol=1e-4, atol=1e-5)

    notes, seen = old.notes.T, screen[:, 2] > 0
    distance, logit = notes[:, [layout.DISTANCE]], notes[:, layout.LOGIT]
    d_logit = (d.opacities + 0.5 * seen) * old.opacities * (1 - old.opacities)
    gradient = np.c_[d.positions * distance, d.scales, d.rotations, d_logit, d.colors]
    gradient[bad] = 0
    momentum = 0.9 * notes[:, :14] + 0.1 * gradient
    variance = 0.99 * notes[:, 14:28] + 0.01 * gradient**2
    step = momentum / np.sqrt(variance) * np.repeat(list(RATES.values()), [3, 3, 4, 1, 3])
    turned = old.rotations - step[:, 6:10]
    sh_step = 0.06 * d.sh_coeffs / np.sqrt(variance[:, None, 11:])
    sh_step += 0.01 * old.sh_coeffs * d.colors.any(axis=1)[:, None, None]
    sh_step[:, [0, *range(9, 16)]] = 0
    check(new.notes.T[:, :28], np.c_[momentum, variance])
    check(new.positions, old.positions - step[:, :3] * distance)
    check(new.scales, np.minimum(old.scales - step[:, 3:6], np.log(0.025 * distance)))
    check(new.rotations, turned / np.linalg.norm(turned, axis=1, keepdims=True))
    check(new.opacities, sigmoid(logit - step[:, 10]))
    check(new.colors, old.colors - step[:, 11:])
    check(new.sh_coeffs, old.sh_coeffs - sh_step)
    check(new.notes[layout.PULL], notes[:, layout.PULL] + 100 * np.hypot(*screen.T[2:]))
    check(new.notes[layout.SEEN], notes[:, layout.SEEN] + seen)


def test_dropout_hides_splats_for_one_step(device):
    splats = random_splats(np.random.default_rng(4), 4000, 16)
    dropped = take_step(device, splats, dropout=0.25)[0]
    assert np.mean(dropped.opacities == 0) == pytest.approx(0.25, abs=0.03)
    assert take_step(device, dropped)[0].opacities.min() > 0.5


def test_a_stalled_step_changes_nothing(device):
    old = random_splats(np.random.default_rng(6), 300, 16)
    new = take_step(device, old, dropout=0.5, stalled=1)[0]
    for before, after in zip(old.everything(), new.everything(), strict=True):
        np.testing.assert_array_equal(after, before)


@pytest.mark.parametrize(("count", "room"), [(1, 10), (257, 10**6), (70_001, 10**6), (3000, 2800)])
def test_splitting_and_pruning(device, count, room):
    rng = np.random.default_rng(5)
    old = random_splats(rng, count, 1)
    old.positions[:] *= 0.5
    old.colors[:, 0] = np.arange(count)  # to tell where each new splat came from
    old.positions[5:6] = CAMERA.position + 0.1
    pulls = np.exp(rng.normal(size=count)) * 1e-3
    old.notes[layout.SEEN] = rng.integers(1, 9, count)
    old.notes[layout.PULL] = pulls * old.notes[layout.SEEN]
    faint = np.arange(count) % 5 == 4
    old.notes[layout.LOGIT, faint] = -6
    recipe = Recipe(steps=100, splats=room, least_pull=1e-3, grow_until=0.3)
    with use_device(device) as held:
        view = rs.View.from_image(np.ones((4, 4)), CAMERA)
        densify = SplitAndPrune(held, recipe, [view], np.zeros(3), clearances=np.ones(1))
        resident = Splats(*map(held.upload, old.everything()))
        assert densify.is_due(30) and not densify.is_due(29)
        new = Splats(*(array.numpy() for array in densify(held, resident, 30).everything()))

    source = new.colors[:, 0].astype(int)
    copies = np.bincount(source, minlength=count)
    assert (np.diff(source) >= 0).all()
    np.testing.assert_array_equal(copies == 0, faint | (np.arange(count) == 5))
    assert pulls[copies == 2].min(initial=np.inf) > pulls[copies == 1].max(initial=0)
    if room > 2 * count:
        np.testing.assert_array_equal(copies == 2, (pulls > 1e-3) & (copies > 0))
    else:
        assert 0.98 * room < len(new) <= room
    np.testing.assert_array_equal(new.sh_coeffs[:, :1], old.sh_coeffs[source])
    assert new.sh_coeffs.shape[1] == 16 and not new.sh_coeffs[:, 1:].any()
    assert not new.notes[[layout.PULL, layout.SEEN]].any()
    distances = np.linalg.norm(old.positions[source] - CAMERA.position, axis=1)
    np.testing.assert_allclose(new.notes[layout.DISTANCE], distances, rtol=1e-5)

    # In the parent's own frame, a half lies along the longest axis.
    offset, along, across, dimming = recipe.split
    halves = copies[source] == 2
    longest = np.eye(3)[old.scales[source].argmax(axis=1)] * halves[:, None]
    side = np.where(np.diff(source, prepend=-1) == 0, -1, 1)[:, None]
    turns = Rotation.from_quat(np.roll(old.rotations[source], -1, axis=1))
    shift = turns.apply(offset * side * longest * np.exp(old.scales[source]))
    np.testing.assert_allclose(new.positions, old.positions[source] + shift, atol=1e-5)
    shrinking = np.log(np.where(longest, along, across)) * halves[:, None]
    np.testing.assert_allclose(new.scales, old.scales[source] + shrinking, atol=1e-5)
    expected = old.opacities[source] * np.where(halves, dimming, 1)
    np.testing.assert_allclose(sigmoid(new.notes[layout.LOGIT]), expected, atol=1e-5)
