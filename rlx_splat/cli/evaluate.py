"""`rlx-splat eval`."""

import json
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from rlx_splat.cli.console import print_table, working
from rlx_splat.cli.options import BackgroundOption, DeviceOption, SceneArgument
from rlx_splat.cli.sources import open_scene
from rlx_splat.fit import evaluation
from rlx_splat.fit.folder import write_comparison
from rlx_splat.io.capture import load_capture


def evaluate(
    scene: SceneArgument,
    capture: Annotated[
        Path,
        typer.Argument(metavar="CAPTURE", help="A folder with a COLMAP model or transforms.json."),
    ],
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="DIR", help="Save each render beside its photo."),
    ] = None,
    device: DeviceOption = "auto",
    downscale: Annotated[
        int, typer.Option(metavar="K", help="Make the photos K times smaller.")
    ] = 1,
    holdout: Annotated[
        int, typer.Option(metavar="N", help="Score every Nth photo; 0 or 1 scores all.")
    ] = 8,
    background: BackgroundOption = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, not a table.")] = False,
) -> None:
    """Score a scene on the held-out photos of a capture."""
    splats, _ = open_scene(scene)
    training, held_out = load_capture(capture, downscale).split(0 if holdout == 1 else holdout)
    views = held_out or training
    sink = partial(write_comparison, output) if output else None
    with working(f"scoring {len(views)} photos"):
        scores = evaluation.evaluate(
            splats, views, device, background or (0, 0, 0), on_pictures=sink
        )
    if as_json:
        print(json.dumps(asdict(scores), indent=2))
        return
    rows = [*scores.views, evaluation.ViewScore("mean", scores.psnr, scores.ssim)]
    print_table(
        [("photo", "PSNR", "SSIM"), *((r.name, f"{r.psnr:.2f}", f"{r.ssim:.4f}") for r in rows)]
    )
