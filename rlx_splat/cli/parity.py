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

_HEADINGS = "device", "scene", "footprint", "status", "image", "99.9%", "depth", "gradient", ""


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
) -> None:
    """Check every device against the two oracles, on every built-in scene.

    The exit status is 1 if any check fails. A device that is absent is listed as absent.
    """
    from rlx_splat.parity import run_parity

    names = [resolve_device(name) for name in device] if device else DEVICE_NAMES
    absent = [status for status in map(probe_device, names) if not status.available]
    present = [name for name in names if probe_device(name).available]
    total = len(scene or CASE_NAMES) * len(FOOTPRINTS)
    rows: list[tuple[str, ...]] = [_HEADINGS]
    failed = 0
    for name in present:
        for result in counting(run_parity([name], scene), total, "checking", name):
            _write_pictures(result, output)
            rows.append(_row(result))
            failed += result.status != "pass"
    rows += [(status.name, "", "", "absent", "", "", "", "", status.detail) for status in absent]
    print_table(rows)
    missing = f"; absent: {', '.join(status.name for status in absent)}" if absent else ""
    print(f"{total * len(present) - failed} passed, {failed} failed{missing}")
    note(f"pictures and difference images are in {output}")
    raise typer.Exit(1 if failed else 0)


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
