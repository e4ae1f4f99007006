"""Loading and saving scenes, in the format that the file's name asks for."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np

from rlx_splat.errors import RlxError
from rlx_splat.io import compressed_ply, dot_splat, sog, splat_ply, splats, spz
from rlx_splat.io.files import PathLike, as_path, atomic_write, naming
from rlx_splat.io.ply import read_comments, read_layout, read_ply
from rlx_splat.scene import GaussianScene, host_scene


@dataclass(frozen=True)
class SceneFormat:
    """`write` returns what it had to drop or clip; `rounding` is what it does to every scene."""

    suffix: str
    read: Callable[[Path], GaussianScene]
    write: Callable[[GaussianScene, BinaryIO], list[str]] | None = None
    rounding: str = ""


def _read_any_ply(path: Path) -> GaussianScene:
    ply = read_ply(path)
    return (
        compressed_ply.decode(ply) if compressed_ply.is_compressed(ply) else splat_ply.decode(ply)
    )


FORMATS = (
    SceneFormat(
        ".compressed.ply",
        _read_any_ply,
        compressed_ply.write,
        "reorders the splats, and rounds every value to between 8 and 11 bits",
    ),
    SceneFormat(".ply", _read_any_ply, splat_ply.write),
    SceneFormat(
        ".splat", dot_splat.read, dot_splat.write, "rounds colour, opacity and rotation to 8 bits"
    ),
    SceneFormat(
        ".spz",
        spz.read,
        spz.write,
        "rounds position to 24 bits, rotation to 10, and everything else to 8",
    ),
    SceneFormat(".sog", sog.read_zipped),
    SceneFormat(sog.META_NAME, sog.read_loose),
)


def format_of(path: PathLike, *, writing: bool = False) -> SceneFormat:
    """The format that this name stands for."""
    usable = [each for each in FORMATS if each.write or not writing]
    for each in usable:
        if as_path(path).name.lower().endswith(each.suffix):
            return each
    with naming(path, "write" if writing else "read"):
        raise RlxError(f"a scene's name must end in {', '.join(each.suffix for each in usable)}")


def load_scene(path: PathLike) -> GaussianScene:
    """Read a `.ply`, `.compressed.ply`, `.splat`, `.spz` or `.sog` file, or a loose SOG's folder.

    Splats that cannot be drawn are dropped, and counted in a warning.
    """
    source = as_path(path)
    with naming(source, "read"), np.errstate(all="ignore"):
        source.stat()
        if source.is_dir():
            source /= sog.META_NAME
            if not source.exists():
                raise RlxError("it is a folder; name the scene file in it")
        scene = format_of(source).read(source)
        return _only_drawable(scene, source)


def save_scene(scene: GaussianScene, path: PathLike) -> None:
    """Write a `.ply`, `.compressed.ply`, `.splat` or `.spz` file.

    Whatever the format drops or clips is named in a warning. Positions or sizes that it cannot
    hold are an error, and after any error an earlier file at `path` is left as it was.
    """
    scene = host_scene(scene)
    write = format_of(path, writing=True).write
    assert write is not None
    with atomic_write(path) as file, np.errstate(all="ignore"):
        scene = _only_drawable(scene, path)
        outside = scene.opacities[(scene.opacities < 0) | (scene.opacities > 1)]
        if len(outside):
            raise RlxError(f"opacities must be from 0 to 1, not {outside[0]:g}; are they logits?")
        losses = write(scene, file)
    if scene.viewpoint and not as_path(path).name.lower().endswith(".ply"):
        losses.append("dropped the stored viewpoint, which only PLY holds")
    for loss in losses:
        warnings.warn(f"{path}: {loss}", stacklevel=2)


def unused_data(path: PathLike) -> list[str]:
    """The names of a PLY file's properties and elements that `load_scene` leaves out."""
    if not _is_ply(path):
        return []
    layout = read_layout(path)
    others = [name for name in layout if name not in ("vertex", "chunk", "sh")]
    return splat_ply.unused_properties(layout.get("vertex", [])) + others


def says_z_is_up(path: PathLike) -> bool:
    """As nerfstudio's exports do. Brush writes "y" there for the usual -y, so that says nothing."""
    return _is_ply(path) and "vertical axis: z" in map(str.lower, read_comments(path))


def _is_ply(path: PathLike) -> bool:
    return as_path(path).suffix.lower() == ".ply" and as_path(path).is_file()


def _only_drawable(scene: GaussianScene, path: PathLike) -> GaussianScene:
    keep = splats.drawable(scene)
    if keep.all():
        return scene
    warnings.warn(
        f"{path}: dropped {len(scene) - keep.sum():,} of {len(scene):,} splats "
        "that hold a NaN, an infinity or a zero quaternion",
        stacklevel=3,
    )
    return scene.select(keep)
