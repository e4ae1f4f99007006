"""`rlx-splat parity`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import numpy as np
import typer

from rlx_splat.cli.console import counting, note, print_table
from rlx_splat.io.images import write_image
from rlx_splat.kernels.devices import DEVICE_NAMES, probe_device, resolve_device
from rlx_splat.params import FOOTPRINTS
from rlx_splat.scenes import CASE_NAMES

if TYPE_CHECKING:
    from rlx_splat.parity import ParityResult

_SCENE_HEADINGS = (
    "device",
    "scene",
    "footprint",
    "status",
    "image",
    "99.9%",
    "depth",
    "gradient",
    "",
)
_OP_HEADINGS = "device", "ops", "status", "error", ""


def parity(
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="DIR", help="Where the pictures go.")
    ] = Path("rlx-splat-parity"),
    device: Annotated[
        list[str] | None,
        typer.Option("--device", "-d", metavar="NAME", help="Only this device. Repeatable."),
    ] = None,
    scene: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Only this scene. Repeatable.")
    ] = None,
    op: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Only this group of ops. Repeatable.")
    ] = None,
) -> None:
    """Check every device against the oracles, on every built-in scene and every tensor op.

    The exit status is 1 if any check fails. A device that is absent is listed as absent.
    """
    from rlx_splat.op_parity import OP_CASES, run_op_parity
    from rlx_splat.parity import chosen_names, run_parity

    scenes = chosen_names("scene", scene or ([] if op else None), CASE_NAMES)
    ops = chosen_names("group of ops", op or ([] if scene else None), tuple(OP_CASES))
    names = dict.fromkeys(map(resolve_device, device)) if device else DEVICE_NAMES
    absent = [status for status in map(probe_device, names) if not status.available]
    scene_rows: list[tuple[str, ...]] = []
    op_rows: list[tuple[str, ...]] = []
    statuses: list[str] = []
    for name in (name for name in names if probe_device(name).available):
        renders = len(scenes) * len(FOOTPRINTS)
        for result in counting(run_parity([name], scenes), renders, "checking scenes", name):
            _write_pictures(result, output)
            scene_rows.append(_row(result))
            statuses.append(result.status)
        for each in counting(run_op_parity(name, ops), len(ops), "checking ops", name):
            op_rows.append((name, each.case, each.status, f"{each.error:.1e}", each.message))
            statuses.append(each.status)
    absent_rows = [(status.name, "absent", status.detail) for status in absent]
    for headings, rows in (_SCENE_HEADINGS, scene_rows), (_OP_HEADINGS, op_rows), ((), absent_rows):
        if rows:
            print_table([headings, *rows] if headings else rows)
            print()
    missing = f"; absent: {', '.join(status.name for status in absent)}" if absent else ""
    print(f"{statuses.count('pass')} passed, {statuses.count('fail')} failed{missing}")
    if scenes:
        note(f"pictures and difference images are in {output}")
    raise typer.Exit(1 if "fail" in statuses else 0)


def _row(result: "ParityResult") -> tuple[str, ...]:
    errors = result.image_mean, result.image_p999, result.depth_mean, result.gradient_error
    names = result.device, result.case, result.footprint, result.status
    return *names, *(f"{error:.1e}" for error in errors), result.message


def _write_pictures(result: "ParityResult", folder: Path) -> None:
    """In the difference image, an error at the tolerance for 99.9% of values is white."""
    from rlx_splat.parity import IMAGE_P999_TOLERANCE

    if result.image is None or result.reference is None:
        return
    stem = f"{result.case}-{result.footprint}"
    errors = np.nan_to_num(np.abs(result.image - result.reference), nan=1).max(axis=2)
    write_image(folder / f"{stem}-reference.png", result.reference[..., :3])
    write_image(folder / f"{stem}-{result.device}.png", result.image[..., :3])
    write_image(folder / f"{stem}-{result.device}-difference.png", errors / IMAGE_P999_TOLERANCE)
