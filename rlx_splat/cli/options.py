"""Arguments and options that several commands take."""

from typing import Annotated

import typer

Vector = tuple[float, float, float]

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
