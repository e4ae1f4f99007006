"""`rlx-splat convert`."""

from pathlib import Path
from typing import Annotated

import typer

from rlx_splat.cli.console import note, working
from rlx_splat.cli.options import SceneArgument
from rlx_splat.cli.sources import open_scene
from rlx_splat.errors import RlxError
from rlx_splat.io.files import as_path
from rlx_splat.io.scene_files import format_of, save_scene, unused_data


def convert(
    source: SceneArgument,
    target: Annotated[
        Path, typer.Argument(metavar="OUT", help="A .ply, .compressed.ply, .splat or .spz file.")
    ],
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace OUT if it exists.")
    ] = False,
) -> None:
    """Convert a scene to another format, and say what that drops."""
    target = as_path(target)
    written = format_of(target, writing=True)
    scene, case = open_scene(source)
    if target.exists() and case is None and target.samefile(as_path(source)):
        raise RlxError(f"{target} is the file being converted; give the result another name")
    if target.is_file() and not overwrite:
        raise RlxError(f"{target} exists; add --overwrite to replace it")
    if case is None and (unused := unused_data(source)):
        note(f"warning: {target}: dropped {', '.join(unused)}, which a scene does not hold")
    with working(f"writing {target}"):
        save_scene(scene, target)
    if written.rounding:
        note(f"note: {written.suffix} {written.rounding}")
    print(f"{target}: {len(scene):,} splats, {target.stat().st_size:,} bytes")
