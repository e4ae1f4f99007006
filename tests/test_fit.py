"""Fitting from Python: what is learnt, from awkward captures too."""

from dataclasses import replace

import numpy as np
import pytest

import rlx_splat as rs
from rlx_splat.fit import trainer, training
from rlx_splat.fit.exposure import find_neighbours, kept_from_scene
from rlx_splat.fit.photos import DevicePhotos
from rlx_splat.fit.recipe import PRESETS
from rlx_splat.fit.settings import Settings
from rlx_splat.kernels.devices import use_device
from rlx_splat.kernels.fit.layout import SEEN
from tests.ball import SMALL_POSES, as_views, orbit, small_photos, trace

QUICK = {"steps": 150, "max_splats": 1500, "holdout": 8, "device": "cpu"}


def psnr(a, b):
    return -10 * np.log10(np.mean((a[..., :3] - b[..., :3]) ** 2))


def draw(scene, camera, background=(0, 0, 0)):
    return rs.render(scene, camera, rs.RenderParams(48, 36), background, "cpu")


@pytest.fixture(scope="module")
def plain():
    return rs.fit_scene(as_views(small_photos()), **QUICK)


def test_every_device_fits_unseen_views_alike(device, plain):
    result = rs.fit_scene(as_views(small_photos()), **QUICK | {"device": device})
    assert result.metrics["psnr"] > 28
    assert result.metrics["psnr"] == pytest.approx(plain.metrics["psnr"], abs=0.3)
    assert result.losses[-10:].mean() < result.losses[:10].mean() / 3
    assert result.scene.sh_degree == 3


def start_trainer(held, cache, views):
    recipe, origin = Settings(steps=200, max_splats=300).recipe(views, 1 << 30), np.zeros(3)
    state = training._first_state(rs.Capture(views), views, cache, origin, recipe, 0)
    return trainer.Trainer(held, views, DevicePhotos(cache, 1 << 30), origin, recipe, 0, state)


def test_densifying_frees_idle_memory(monkeypatch):
    views, idle = as_views(small_photos()), 200 << 20
    with rs.PhotoCache(views, 1 << 30) as cache, use_device("cpu") as held:
        fit = start_trainer(held, cache, views)
        while not fit.densify.is_due(fit.step):
            fit.advance(held)
        held.memory.take(idle)
        monkeypatch.setattr(held.memory, "peak_bytes", 0)
        fit.advance(held)
        assert held.memory.held_bytes - held.memory.used_bytes() < idle


@pytest.mark.parametrize("device", ["vulkan", "cuda", "metal"], indirect=True)
def test_steps_read_nothing_and_go_back_if_their_lists_did_not_fit(device, monkeypatch):
    views = as_views(small_photos())
    with rs.PhotoCache(views, 1 << 30) as cache, use_device(device) as held:
        roomy, cramped = (start_trainer(held, cache, views) for _ in range(2))
        roomy.advance(held)
        with monkeypatch.context() as patch:
            patch.setattr(held, "software", False)  # such a driver is asked if it cut loops short
            patch.setattr(held.memory, "read", None)
            patch.setattr(held, "mailbox", lambda post=held.mailbox: (post()[0], None))
            for _ in range(11):
                roomy.advance(held)

        monkeypatch.setattr(trainer, "_room_for", lambda entries: entries // 2)
        reached = [0]
        while cramped.step < 12:
            for _ in range(min(3, 12 - cramped.step)):
                cramped.advance(held)
            cramped.catch_up()
            reached.append(cramped.state(0).step)
            assert reached[-1] > reached[-2]
        expected, found = roomy.state(0), cramped.state(0)
    assert len(reached) > 5 and expected.step == 12
    np.testing.assert_allclose(found.losses, expected.losses, rtol=0.01)
    np.testing.assert_allclose(found.exposures, expected.exposures, atol=0.002)
    assert found.splats.notes[SEEN].sum() == pytest.approx(expected.splats.notes[SEEN].sum(), 0.01)


def test_the_metrics_are_those_of_the_scene(plain):
    scores = [psnr(draw(plain.scene, c).clip(0, 1), image) for c, image in small_photos()[::8]]
    assert plain.metrics["psnr"] == pytest.approx(np.mean(scores), abs=0.05)
    assert [view["name"] for view in plain.metrics["views"]] == ["00", "08"]
    assert plain.metrics["splats"] == len(plain.scene) <= QUICK["max_splats"]
    assert plain.metrics["steps"] == len(plain.losses) == QUICK["steps"]


def test_held_out_photos_do_not_influence_the_fit(plain):
    photos = list(small_photos())
    photos[0] = photos[8] = photos[3][0], np.ones((36, 48, 3))
    result = rs.fit_scene(as_views(photos), **QUICK)
    assert result.metrics["psnr"] < 10
    np.testing.assert_array_equal(result.scene.positions, plain.scene.positions)
    np.testing.assert_array_equal(result.scene.colors, plain.scene.colors)


def test_the_seed_matters(plain):
    result = rs.fit_scene(as_views(small_photos()), **QUICK, seed=1)
    assert not np.allclose(result.losses, plain.losses, rtol=0.01)


@pytest.mark.parametrize(("scale", "shift"), [(1, (4e6, -5e5, 300)), (1e-3, 0), (1e4, 0)])
def test_far_tiny_and_huge_scenes(tmp_path, plain, scale, shift):
    photos = []
    for camera, image in small_photos():
        viewmat = camera.viewmat.copy()
        viewmat[:3, 3] = -viewmat[:3, :3] @ (camera.position * scale + shift)
        photos.append((replace(camera, viewmat=viewmat, near=0.01 * scale), image))
    views = as_views(photos)
    rs.fit_scene(views, tmp_path, **QUICK)
    scores = rs.evaluate(rs.load_scene(tmp_path / "scene.ply"), views, "cpu")
    expected = rs.evaluate(plain.scene, as_views(small_photos()), "cpu")
    assert scores.psnr == pytest.approx(expected.psnr, abs=0.3)


def test_mixed_sizes_and_off_centre_lenses():
    photos = list(small_photos())
    for index, pose in list(enumerate(SMALL_POSES))[1::2]:
        lens = [[46, 0, 20 + index], [0, 37, 13], [0, 0, 1]]
        photos[index] = trace(*pose, (55 + index % 3, 37), scales=(1, 2), lens=lens)
    scene = rs.fit_scene(as_views(photos), **QUICK).scene
    # Seen from the same places through the usual lens, a shift of one pixel would score 22 dB.
    assert rs.evaluate(scene, as_views(small_photos())[1::2], "cpu").psnr > 26


def test_changing_exposure(monkeypatch):
    gains = np.exp(np.random.default_rng(0).permutation(np.linspace(-0.3, 0.3, 14)))
    gains = np.insert(gains, [0, 7], 1)  # the held-out photos have the mean exposure
    photos = [(c, image[..., :3] * g) for (c, image), g in zip(small_photos(), gains, strict=True)]
    aware = rs.fit_scene(as_views(photos), **QUICK).metrics["psnr"]
    monkeypatch.setitem(PRESETS, "default", replace(PRESETS["default"], exposure_rate=0))
    assert aware > rs.fit_scene(as_views(photos), **QUICK).metrics["psnr"] + 2


def test_only_exposure_that_follows_the_viewpoint_is_left_to_the_scene():
    views = as_views([trace(*pose, (1, 1)) for pose in orbit(60)])
    neighbours = find_neighbours(views)
    smooth = np.sin(np.arange(60) * 2 * np.pi / 60)[:, None] * np.ones(3)
    jumping = np.random.default_rng(0).permutation(smooth)
    assert abs(kept_from_scene(smooth, neighbours)).max() < 0.01
    np.testing.assert_allclose(
        kept_from_scene(jumping, neighbours), jumping[neighbours].mean(axis=1), atol=0.1
    )


def test_masked_pixels_are_ignored():
    def fit_with(paint):
        views = []
        for index, (camera, image) in enumerate(small_photos()):
            mask = np.ones((36, 48), bool)
            mask[10:20, 2 * index : 2 * index + 12] = False
            image = np.where(mask[..., None], image[..., :3], paint)
            views.append(rs.View.from_image(image, camera, mask, f"{index:02}"))
        return rs.fit_scene(views, **QUICK)

    result = fit_with((1, 0, 1))
    camera, image = small_photos()[5]
    assert result.metrics["psnr"] > 27
    assert psnr(draw(result.scene, camera), image) > 27


def test_a_cut_out_object_is_clean_on_any_background():
    result = rs.fit_scene(as_views(small_photos(ground=False)), **QUICK)
    camera, image = small_photos(ground=False)[8]
    assert abs(draw(result.scene, camera)[..., 3] - image[..., 3]).mean() < 0.03
    for grey in (0, 1):
        assert (
            psnr(draw(result.scene, camera, [grey] * 3), image + grey * (1 - image[..., 3:])) > 25
        )


def test_one_picture():
    image = small_photos()[0][1][..., :3]
    result, camera = rs.fit_image(image, steps=100, device="cpu")
    assert psnr(draw(result.scene, camera), image) > 30
    assert result.metrics["scored_on"] == "training photos"


@pytest.mark.parametrize("image", [np.ones((1, 1, 3)), np.zeros((5, 70, 3)), np.eye(8)])
@pytest.mark.parametrize("options", [{"steps": 1}, {"steps": 70, "max_splats": 1}])
def test_degenerate_pictures_give_finite_scenes(image, options):
    result, _ = rs.fit_image(image, device="cpu", **options)
    assert all(np.isfinite(array).all() for array in result.scene.arrays())
    assert np.isfinite(result.losses).all()
    assert len(result.scene) <= options.get("max_splats", np.inf)


def test_an_empty_picture():
    with pytest.raises(rs.RlxError, match="nothing to fit"):
        rs.fit_image(np.zeros((9, 9, 4)), device="cpu")


def test_photos_that_do_not_fit_in_memory_are_streamed(monkeypatch, plain):
    monkeypatch.setattr(training, "host_memory", lambda: 8 * 3 * 48 * 36 * 4)
    monkeypatch.setattr(training, "device_memory", lambda name: 4 * 2 * 48 * 36 * 4)
    result = rs.fit_scene(as_views(small_photos()), **QUICK)
    np.testing.assert_array_equal(result.scene.positions, plain.scene.positions)


def test_the_default_cap_follows_the_memory():
    views = [replace(view, width=4000, height=3000) for view in as_views(small_photos())]
    small, large = (Settings().recipe(views, gigabytes << 30).splats for gigabytes in (4, 80))
    assert small * 2000 < 2 << 30
    assert large > 3 * small


def test_a_gradient_that_is_not_finite_is_skipped_and_reported(monkeypatch):
    between, l2 = trainer.between, PRESETS["default"].l2
    spoilt = 40 / QUICK["steps"]
    monkeypatch.setattr(
        trainer,
        "between",
        lambda ends, time: np.nan if time == spoilt and ends == l2 else between(ends, time),
    )
    with pytest.warns(UserWarning, match="gradient was not finite"):
        result = rs.fit_scene(as_views(small_photos()), **QUICK)
    assert result.metrics["skipped_updates"] > 0
    assert all(np.isfinite(array).all() for array in result.scene.arrays())
    assert result.metrics["psnr"] > 28


def test_progress_shows_a_scene_that_can_be_rendered():
    reports, pictures = [], []

    def on_progress(progress):
        reports.append(progress)
        if progress.scene is not None:
            pictures.append(draw(progress.scene, small_photos()[1][0]))

    result = rs.fit_scene(as_views(small_photos()), **QUICK, on_progress=on_progress)
    steps = [report.step for report in reports if report.stage == "training"]
    assert (steps[0], steps[-1]) == (1, QUICK["steps"])
    assert psnr(pictures[-1], draw(result.scene, small_photos()[1][0])) > 60
    assert psnr(pictures[0], pictures[-1]) < 30


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"steps": 0}, "steps must be"),
        ({"max_splats": 10**9}, "max_splats must be"),
        ({"seed": -1}, "seed must be"),
        ({"preset": "best"}, "fast, default, quality"),
        ({"holdout": 1}, "no view to train on"),
        ({"downscale": 2}, "load_capture"),
        ({"resume": True}, "output folder"),
        ({"device": "tpu"}, "device must be"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(rs.RlxError, match=message):
        rs.fit_scene(as_views(small_photos()), **options)
