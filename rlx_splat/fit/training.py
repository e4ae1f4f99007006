"""A fit from its photos to its last step, with progress and checkpoints on the way."""

import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any
from weakref import WeakSet

import numpy as np

from rlx_splat.camera import Camera
from rlx_splat.capture import Capture, View
from rlx_splat.errors import RlxError
from rlx_splat.fit.densify import SHORTEST_INTERVAL
from rlx_splat.fit.photos import DevicePhotos
from rlx_splat.fit.progress import FitProgress, OnProgress
from rlx_splat.fit.recipe import Recipe
from rlx_splat.fit.settings import Settings, device_memory, host_memory
from rlx_splat.fit.start import clearances, first_splats
from rlx_splat.fit.state import FitState
from rlx_splat.fit.trainer import Trainer
from rlx_splat.io.capture.cache import PhotoCache
from rlx_splat.kernels.device import Device
from rlx_splat.kernels.devices import use_device
from rlx_splat.rendering import DeviceScene

_CHECKPOINT_SECONDS = 15.0
_CHECKPOINT_SHARE = 0.05  # of the time, at most, if the scene is large or the disk slow
_REPORT_SECONDS = 0.1
_RECENT_STEPS = 50
_LARGEST_PHOTO_CACHE = 4 << 30

_loaded: WeakSet[Device] = WeakSet()


def scene_origin(views: list[View]) -> np.ndarray:
    """Positions are fitted from the middle of the cameras, where float32 is precise."""
    return np.mean([view.camera.position for view in views], axis=0)


def train(
    capture: Capture,
    views: list[View],
    settings: Settings,
    device_name: str,
    state: FitState | None,
    save: Callable[[FitState], None] | None,
    report: OnProgress,
    checkpoint_seconds: float | None = None,
) -> FitState:
    """Take `state`, or a new one, to the last step. After any failure, `save` gets the latest."""
    with PhotoCache(views, min(host_memory() // 8, _LARGEST_PHOTO_CACHE)) as cache:
        report(FitProgress("loading kernels (a first run compiles them)"))
        cache.prefetch(range(len(views)))
        with use_device(device_name) as device:
            if device not in _loaded:
                _load_kernels(device)
                _loaded.add(device)
            memory = device_memory(device_name)
        report(FitProgress("reading photos"))
        cache.wait()
        # A preset may have other steps than in the release that began the fit.
        if state is not None:
            settings = replace(settings, steps=settings.steps or len(state.losses))
        recipe, origin = settings.recipe(views, memory), scene_origin(views)

        started = time.perf_counter() - (state.seconds if state else 0)
        if state is None:
            report(FitProgress("finding starting points"))
            state = _first_state(capture, views, cache, origin, recipe, settings.seed)
        elif (len(state.losses), len(state.clearances)) != (recipe.steps, len(views)):
            raise RlxError(
                "the checkpoint does not match its settings; start again with --overwrite"
            )
        elif settings.max_splats:
            state.splats = state.splats.most_opaque(settings.max_splats)
        with use_device(device_name) as device:
            photos = DevicePhotos(cache, memory // 4)
            trainer = Trainer(device, views, photos, origin, recipe, settings.seed, state)
        del state

        def now() -> FitState:
            with use_device(device_name):
                return trainer.state(time.perf_counter() - started)

        try:
            due = time.perf_counter() + _pause(checkpoint_seconds, 0)
            for moment in _take_steps(trainer, device_name, origin, report):
                if save and moment >= due:
                    save(now())
                    due = moment + _pause(checkpoint_seconds, time.perf_counter() - moment)
        except BaseException as error:
            if save and trainer.step:
                with suppress(RlxError, MemoryError):  # the previous checkpoint is still there
                    save(now())
            if isinstance(error, RlxError) and str(error).startswith("out of memory"):
                advice = "add --resume and" if save else "try"
                raise RlxError(
                    f"{error}, at {len(trainer.splats):,} splats; {advice} a lower --max-splats"
                ) from None
            raise
        return now()


def _load_kernels(device: Device) -> None:
    """Take a speck of a fit through all its phases, so that a real one never waits for a kernel."""
    view = View.from_image(np.ones((8, 8)), Camera.look_at((0, 0, 0), (0, 0, 1), (0, 1, 0), 40))
    recipe = Recipe(steps=100, splats=4, stereo_points=0)
    with PhotoCache([view], 0) as cache:
        photos, origin = DevicePhotos(cache, 0), np.zeros(3)
        state = _first_state(Capture([view]), [view], cache, origin, recipe, 0)
        trainer = Trainer(device, [view], photos, origin, recipe, 0, state)
        photos.get(device, 0, shrink=2)
        trainer.advance(device)
        trainer.step = SHORTEST_INTERVAL
        trainer.advance(device)


def _first_state(
    capture: Capture,
    views: list[View],
    photos: PhotoCache,
    origin: np.ndarray,
    recipe: Recipe,
    seed: int,
) -> FitState:
    rng = np.random.default_rng(seed)
    splats = first_splats(views, photos, capture.points, capture.point_colors, origin, recipe, rng)
    return FitState(
        step=0,
        splats=splats,
        exposures=np.zeros((len(views), 2, 3), np.float32),
        clearances=clearances(views, splats.positions + origin).astype(np.float32),
        losses=np.zeros(recipe.steps, np.float32),
    )


def _pause(chosen: float | None, saving_took: float) -> float:
    """The seconds from one checkpoint to the next."""
    if chosen is not None:
        return saving_took + chosen
    return max(_CHECKPOINT_SECONDS, saving_took / _CHECKPOINT_SHARE)


def _take_steps(
    trainer: Trainer, device_name: str, origin: np.ndarray, report: OnProgress
) -> Iterator[float]:
    """Yields the time whenever the host has caught up with the device."""
    steps, views = trainer.recipe.steps, list(trainer.views)
    batch = 1
    while trainer.step < steps:
        started = time.perf_counter()
        for _ in range(min(batch, steps - trainer.step)):
            with use_device(device_name) as device:  # between steps, other threads may render
                trainer.advance(device)
        with use_device(device_name):
            trainer.catch_up()
            losses = trainer.losses.head(trainer.step)
        pace = batch / (time.perf_counter() - started)
        batch = max(1, min(2 * batch, int(pace * _REPORT_SECONDS)))
        arrays: Any = trainer.splats.arrays()
        scene = DeviceScene(*arrays, device=device_name, origin=origin)  # type: ignore[misc]
        loss = float(losses[-_RECENT_STEPS:].mean())
        report(FitProgress("training", trainer.step, steps, loss, scene, views))
        yield time.perf_counter()
