"""Fitting a scene to posed photos, or to one picture."""

import time
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from rlx_splat.camera import Camera
from rlx_splat.capture import Capture, View
from rlx_splat.checks import check_real
from rlx_splat.errors import RlxError
from rlx_splat.fit.checkpoint import read_checkpoint, write_checkpoint
from rlx_splat.fit.evaluation import evaluate
from rlx_splat.fit.folder import FitFolder, write_comparison
from rlx_splat.fit.poses import posed_capture
from rlx_splat.fit.progress import FitProgress, FitResult, OnProgress
from rlx_splat.fit.settings import Settings
from rlx_splat.fit.state import FitState
from rlx_splat.framing import viewpoint_among
from rlx_splat.io.capture import load_capture
from rlx_splat.io.files import PathLike
from rlx_splat.io.scene_files import load_scene, save_scene
from rlx_splat.kernels.devices import resolve_device
from rlx_splat.params import RenderParams
from rlx_splat.scene import GaussianScene, split_origin

_MOST_TRAINING_VIEWS_SCORED = 32


def fit_scene(
    capture: Capture | Sequence[View] | PathLike,
    output: PathLike | None = None,
    *,
    device: str = "auto",
    preset: str | None = None,
    steps: int | None = None,
    max_splats: int | None = None,
    holdout: int | None = None,
    downscale: int | None = None,
    seed: int | None = None,
    resume: bool = False,
    overwrite: bool = False,
    checkpoint_seconds: float | None = None,
    on_progress: OnProgress | None = None,
) -> FitResult:
    """Fit splats to a capture's folder, a folder of photos, a `Capture`, or a list of views.

    output: a folder for the scene, its metrics, pictures, and a checkpoint while the fit runs.
    preset: `fast`, `default` or `quality`. `steps` and `max_splats` replace what it works out.
    holdout: every 8th view is kept for scoring, or every nth, or with 0 none. Of a list of views
        none is kept unless this is given.
    downscale: make the photos of a folder this many times smaller.
    resume: go on from the checkpoint in `output`, with the settings that it was started with.
    overwrite: replace an earlier result or checkpoint in `output`.
    checkpoint_seconds: between checkpoints. By default 15, or more if saving is slow.
    on_progress: called with a `FitProgress` at each stage, and ten times a second in training.
    """
    started = time.perf_counter()
    report = on_progress or (lambda progress: None)
    if isinstance(capture, list | tuple):
        capture, holdout = Capture(capture), holdout or 0
    options = {"preset": preset, "steps": steps, "max_splats": max_splats, "seed": seed}
    options |= {"holdout": holdout, "downscale": downscale}
    given: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
    settings = Settings(**given)
    if checkpoint_seconds is not None:
        check_real("checkpoint_seconds", checkpoint_seconds, 0)
    folder = None if output is None else FitFolder(output)
    stored, state = _earlier_work(folder, resume, overwrite)
    if stored is not None:
        settings = Settings.resumed(stored, given)
    device = resolve_device(device)

    if not isinstance(capture, Capture):
        source = posed_capture(capture, folder, report)  # type: ignore[arg-type]
        capture = load_capture(source, settings.downscale)
    elif settings.downscale != 1:
        raise RlxError("downscale applies to a path; pass it to load_capture instead")
    training, held_out = capture.split(settings.holdout)
    record = settings.stored(training)
    if stored is not None and stored.get("capture") != record["capture"]:
        raise RlxError(
            f"the fit in {output} was started on other photos or cameras, and cannot be resumed "
            "on these"
        )
    if folder and resume and folder.is_finished:
        return FitResult(load_scene(folder.scene), folder.read_metrics(), np.empty(0, np.float32))
    save = partial(write_checkpoint, folder.checkpoint, record) if folder else None
    if folder and save and state is None:
        save(None)  # this also finds a folder that cannot be written, before any work is done

    from rlx_splat.fit.training import scene_origin, train

    state = train(capture, training, settings, device, state, save, report, checkpoint_seconds)
    if state.skipped:
        warnings.warn(
            f"skipped {state.skipped:,} updates of a splat, as their gradient was not finite",
            stacklevel=2,
        )
    try:
        report(FitProgress("scoring"))
        scene = _finished_scene(state, scene_origin(training))
        scene.viewpoint = viewpoint_among(training, scene)
        metrics = _score(scene, training, held_out, device, folder) | {
            "splats": len(scene),
            "steps": state.step,
            "fit_seconds": round(state.seconds, 3),
            "total_seconds": round(time.perf_counter() - started, 3),
            "device": device,
            "training_photos": len(training),
            "skipped_updates": state.skipped,
            "settings": record,
        }
        metrics["views"] = metrics.pop("views")
        if folder:
            folder.finish(metrics, state.losses)
    except BaseException:
        if save:
            with suppress(RlxError):
                save(state)
        raise
    return FitResult(scene, metrics, state.losses)


def fit_image(
    image: ArrayLike, output: PathLike | None = None, **options: Any
) -> tuple[FitResult, Camera]:
    """Fit splats to one picture. The options are those of `fit_scene`.

    Returns the result, and the camera through which its scene looks like the picture.
    """
    view = View.from_image(image, Camera.look_at((0, 0, 0), (0, 0, 1), (0, -1, 0), 40))
    return fit_scene([view], output, **options), view.camera


def _earlier_work(
    folder: FitFolder | None, resume: bool, overwrite: bool
) -> tuple[dict[str, Any] | None, FitState | None]:
    """The settings and the state to resume from, if any."""
    if resume and overwrite:
        raise RlxError("pass --resume or --overwrite, not both")
    if folder is None:
        if resume:
            raise RlxError("resume needs the output folder of the fit to go on with")
        return None, None
    if resume and folder.checkpoint.exists():
        folder.clear_partial_files()
        return read_checkpoint(folder.checkpoint)
    if resume and folder.is_finished:
        return folder.read_metrics()["settings"], None
    if not overwrite:
        folder.require_no_progress()
        folder.require_no_results()
    folder.clear_partial_files()
    return None, None


def _finished_scene(state: FitState, origin: np.ndarray) -> GaussianScene:
    """In the capture's coordinates, and without the splats that are too faint to be drawn."""
    splats = state.splats
    origin, positions = split_origin(splats.positions + origin, splats.scales)
    scene = GaussianScene(positions, *splats.arrays()[1:], origin=origin)
    return scene.select(scene.opacities >= RenderParams().alpha_cutoff)


def _score(
    scene: GaussianScene,
    training: list[View],
    held_out: list[View],
    device: str,
    folder: FitFolder | None,
) -> dict[str, Any]:
    """Save the scene first, so that nothing that follows can lose it."""
    sink = None
    if folder:
        save_scene(scene, folder.scene)
        folder.clear_comparisons()
        sink = partial(write_comparison, folder.comparisons) if held_out else None
    views = held_out or training[:: -(-len(training) // _MOST_TRAINING_VIEWS_SCORED)]
    scores = asdict(evaluate(scene, views, device, on_pictures=sink))
    return scores | {"scored_on": "held-out photos" if held_out else "training photos"}
