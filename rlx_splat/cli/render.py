"""`rlx-splat render`."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Annotated

import numpy as np
import typer

from rlx_splat.channels import Channel, render_channel
from rlx_splat.cli.console import counting
from rlx_splat.cli.options import BackgroundOption, DeviceOption, SceneArgument, UpOption, Vector
from rlx_splat.cli.sources import open_scene_to_look_at
from rlx_splat.cli.views import ViewOptions
from rlx_splat.errors import RlxError
from rlx_splat.io.cameras import NamedCamera
from rlx_splat.io.capture.finder import IMAGE_SUFFIXES as PHOTO_SUFFIXES
from rlx_splat.io.images import IMAGE_SUFFIXES, write_images
from rlx_splat.io.video import VIDEO_SUFFIXES, check_video, write_video
from rlx_splat.kernels.devices import resolve_device
from rlx_splat.params import FOOTPRINTS, MAX_IMAGE_SIDE, RenderParams
from rlx_splat.rendering import to_device

_SIDE = typer.Option(min=1, max=MAX_IMAGE_SIDE, metavar="PIXELS")


def render(
    source: SceneArgument,
    output: Annotated[
        Path,
        typer.Option(
            "--output",
            "-o",
            metavar="PATH",
            help="A picture (.png, .jpg, .webp, .tif, .npy), a video (.gif, .mp4) or a folder.",
        ),
    ],
    width: Annotated[int | None, _SIDE] = None,
    height: Annotated[int | None, _SIDE] = None,
    device: DeviceOption = "auto",
    eye: Annotated[Vector | None, typer.Option(metavar="X Y Z", help="The camera's place.")] = None,
    target: Annotated[Vector | None, typer.Option(metavar="X Y Z", help="What it faces.")] = None,
    up: UpOption = None,
    fov: Annotated[
        float | None, typer.Option(metavar="DEGREES", help="The vertical field of view.")
    ] = None,
    orbit: Annotated[
        int | None, typer.Option(min=1, max=100_000, metavar="FRAMES", help="Circle the target.")
    ] = None,
    fps: Annotated[float, typer.Option(metavar="RATE", help="A video's frames a second.")] = 25,
    cameras: Annotated[
        Path | None,
        typer.Option(metavar="PATH", help="Render each camera of a cameras.json or a capture."),
    ] = None,
    view: Annotated[
        str | None, typer.Option(metavar="NAME", help="Only the camera with this name or number.")
    ] = None,
    background: BackgroundOption = None,
    channel: Annotated[
        Channel, typer.Option(help="rgba leaves the background transparent.")
    ] = "color",
    footprint: Annotated[
        str | None, typer.Option(metavar="NAME", help=f"{', '.join(FOOTPRINTS)}.")
    ] = None,
    radius_scale: Annotated[
        float | None, typer.Option(metavar="FACTOR", help="Makes every splat larger or smaller.")
    ] = None,
) -> None:
    """Render a scene to pictures or a video. With no camera given, it is framed for you."""
    _check_output(output, channel, fps)
    device = resolve_device(device)
    scene, case = open_scene_to_look_at(source)
    options = ViewOptions(width, height, eye, target, up, fov, orbit, cameras, view)
    views = options.choose(scene, case)
    params = case.params if case else RenderParams()
    if footprint is not None:
        params = replace(params, footprint=footprint)
    if radius_scale is not None:
        params = replace(params, radius_scale=radius_scale)
    behind = background or (case.background if case else (0, 0, 0))
    exact = output.suffix.lower() == ".npy"

    def pictures() -> Iterable[np.ndarray]:
        held = to_device(scene, device) if len(views) > 1 else scene
        for each in views:
            sized = replace(params, width=each.width, height=each.height)
            yield render_channel(held, each.camera, sized, behind, device, channel, exact=exact)

    _write(output, views, counting(pictures(), len(views), "rendering", device), fps)


def _check_output(output: Path, channel: Channel, fps: float) -> None:
    suffix = output.suffix.lower()
    if suffix in VIDEO_SUFFIXES:
        check_video(output, fps)
        if channel == "rgba":
            raise RlxError("a video cannot hold transparency; write a folder of pictures")
    elif suffix and suffix not in IMAGE_SUFFIXES and not output.is_dir():
        endings = ", ".join(IMAGE_SUFFIXES + VIDEO_SUFFIXES)
        raise RlxError(f"cannot write {output}: name a folder, or a file that ends in {endings}")


def _write(
    output: Path, views: Sequence[NamedCamera], pictures: Iterable[np.ndarray], fps: float
) -> None:
    if output.suffix.lower() in VIDEO_SUFFIXES:
        check_video(output, fps, sum(view.width * view.height for view in views))
        write_video(output, pictures, fps)
        print(output)
        return
    paths = _picture_paths(output, views)
    write_images(paths, pictures)
    print(*paths, sep="\n")


def _picture_paths(output: Path, views: Sequence[NamedCamera]) -> list[Path]:
    """Several pictures are numbered, or in a folder, named after their cameras."""
    if output.suffix.lower() in IMAGE_SUFFIXES and not output.is_dir():
        if len(views) == 1:
            return [output]
        return [output.with_stem(f"{output.stem}_{index:04}") for index in range(len(views))]
    stems = [_file_stem(view.name) for view in views]
    if len({stem.casefold() for stem in stems}) < len(stems):
        stems = [f"{index:04}_{stem}" for index, stem in enumerate(stems)]
    return [output / f"{stem}.render.png" for stem in stems]


def _file_stem(name: str) -> str:
    """A camera's name without its folders' slashes or a photo's suffix."""
    flat = PurePosixPath("".join(c if c.isalnum() or c in " .-" else "_" for c in name) or "_")
    return (flat.stem if flat.suffix.lower() in PHOTO_SUFFIXES else flat.name).lstrip(".") or "_"
