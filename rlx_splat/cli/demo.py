"""`rlx-splat demo`."""

from pathlib import Path
from typing import Annotated

import typer

from rlx_splat.cli.demo_fit import fit_demo
from rlx_splat.cli.options import DeviceOption
from rlx_splat.cli.render import render
from rlx_splat.io.scene_files import save_scene
from rlx_splat.scenes import make_case


def demo(
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="DIR", help="Where the files go.")
    ] = Path("rlx-splat-demo"),
    device: DeviceOption = "auto",
) -> None:
    """Render the built-in demo scene, as a picture and an orbit, and fit a copy to photos."""
    render("demo", output / "island.png", device=device)
    render("demo", output / "orbit.gif", width=480, height=360, orbit=48, fps=16, device=device)
    case = make_case("demo")
    save_scene(case.scene, output / "island.ply")
    print(output / "island.ply")
    fit_demo(case, output, device)
