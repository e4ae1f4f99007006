"""`rlx-splat fit`."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer

from rlx_splat.cli.console import note
from rlx_splat.cli.fit_display import fit_display
from rlx_splat.cli.options import DeviceOption, HostOption, PortOption
from rlx_splat.fit.api import fit_scene
from rlx_splat.fit.folder import FitFolder
from rlx_splat.fit.progress import FitProgress, OnProgress
from rlx_splat.rendering import to_device

_INTERRUPTED = 130


def _number(name: str, text: str) -> Any:
    return typer.Option(metavar=name, help=text, show_default=False)


def fit(
    capture: Annotated[
        Path,
        typer.Argument(
            metavar="CAPTURE",
            help="A folder with a COLMAP model or a transforms.json, or with photos alone.",
        ),
    ],
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="DIR", help="Where the results go.")
    ],
    device: DeviceOption = "auto",
    preset: Annotated[
        str | None, typer.Option(metavar="NAME", help="fast, default or quality.")
    ] = None,
    steps: Annotated[int | None, _number("N", "By default it follows the photo count.")] = None,
    max_splats: Annotated[int | None, _number("N", "By default, what memory allows.")] = None,
    downscale: Annotated[int | None, _number("K", "Make the photos K times smaller.")] = None,
    holdout: Annotated[
        int | None, _number("N", "Keep every Nth photo for scoring; 0 keeps none.  [default: 8]")
    ] = None,
    seed: Annotated[int | None, _number("S", "For the random choices.  [default: 0]")] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Go on with the fit in DIR.")] = False,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace an earlier fit in DIR.")
    ] = False,
    checkpoint_seconds: Annotated[
        float | None, _number("S", "Between checkpoints.  [default: 15]")
    ] = None,
    view: Annotated[bool, typer.Option("--view", help="Watch the fit in a browser.")] = False,
    host: HostOption = "127.0.0.1",
    port: PortOption = 8080,
) -> None:
    """Fit a splat scene to photos, and score it on some that are held out."""
    folder = FitFolder(output)
    try:
        with _viewing(view, device, host, port) as watch, _polite_kill(), fit_display() as show:

            def on_progress(progress: FitProgress) -> None:
                show(progress)
                watch(progress)

            metrics = fit_scene(
                capture,
                output,
                device=device,
                preset=preset,
                steps=steps,
                max_splats=max_splats,
                holdout=holdout,
                downscale=downscale,
                seed=seed,
                resume=resume,
                overwrite=overwrite,
                checkpoint_seconds=checkpoint_seconds,
                on_progress=on_progress,
            ).metrics
    except KeyboardInterrupt:
        note("stopped; add --resume to the same command to go on")
        raise typer.Exit(_INTERRUPTED) from None
    print(
        f"{folder.scene}: {metrics['splats']:,} splats in {metrics['fit_seconds']:.1f} s; "
        f"PSNR {metrics['psnr']:.2f} dB and SSIM {metrics['ssim']:.3f} on "
        f"{len(metrics['views'])} {metrics['scored_on']}"
    )


@contextmanager
def _polite_kill() -> Iterator[None]:
    """Treat SIGTERM, which job schedulers send, as Ctrl-C."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


@contextmanager
def _viewing(wanted: bool, device: str, host: str, port: int) -> Iterator[OnProgress]:
    if not wanted:
        yield lambda progress: None
        return
    from rlx_splat.viewer import Viewer

    viewer = Viewer(device=device, host=host, port=port)
    note(f"watch at {viewer.url}")

    def watch(progress: FitProgress) -> None:
        if progress.scene is not None and viewer.wants_scene():
            status = f"step {progress.step:,} of {progress.steps:,}"
            viewer.show(to_device(progress.scene), status, progress.views)

    try:
        yield watch
    finally:
        viewer.close()
