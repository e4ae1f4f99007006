"""Loading and saving scenes, in the format that the file's name asks for."""

import warnings

from rlx_splat.errors import RlxError
from rlx_splat.io import splat_ply, splats
from rlx_splat.io.files import PathLike, as_path, atomic_write, naming
from rlx_splat.io.ply import read_ply, write_ply
from rlx_splat.scene import GaussianScene


def load_scene(path: PathLike) -> GaussianScene:
    """Read a scene. Splats that cannot be drawn are dropped, and counted in a warning."""
    source = as_path(path)
    with naming(source, "read"):
        scene = splat_ply.decode(read_ply(source))
    return _only_drawable(scene, source)


def save_scene(scene: GaussianScene, path: PathLike) -> None:
    """Write a scene. If that fails, an earlier file at `path` is left as it was."""
    if not isinstance(scene, GaussianScene):
        raise RlxError(f"scene must be a GaussianScene, not a {type(scene).__name__}")
    with atomic_write(path) as file:
        write_ply(file, splat_ply.encode(_only_drawable(scene, path)))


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
