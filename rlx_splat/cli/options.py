"""Arguments and options that several commands take."""

from typing import Annotated

import typer

from rlx_splat.errors import RlxError

Vector = tuple[float, float, float]


def _checked_color(color: Vector | None) -> Vector | None:
    if color is not None and not all(0 <= value <= 1 for value in color):
        raise RlxError(f"--background takes three values from 0 to 1, not {color}")
    return color


DeviceOption = Annotated[
    str, typer.Option("--device", "-d", metavar="NAME", help="auto, cuda, vulkan, metal or cpu.")
]
SceneArgument = Annotated[
    str,
    typer.Argument(
        metavar="SCENE",
        help="A .ply, .compressed.ply, .splat, .spz or .sog file, or a built-in name such as demo.",
    ),
]
UpOption = Annotated[
    Vector | None,
    typer.Option(metavar="X Y Z", help="The scene's up direction. By default it is estimated."),
]
BackgroundOption = Annotated[
    Vector | None,
    typer.Option(metavar="R G B", help="From 0 to 1. Black by default.", callback=_checked_color),
]
HostOption = Annotated[
    str,
    typer.Option(
        metavar="ADDRESS", help="Where the viewer listens. Anyone who can reach it sees the scene."
    ),
]
PortOption = Annotated[
    int, typer.Option(min=0, max=65535, metavar="NUMBER", help="The viewer's port, if it is free.")
]
