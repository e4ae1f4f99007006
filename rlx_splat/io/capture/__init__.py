"""Reading posed photos: COLMAP models and transforms.json."""

import os
from pathlib import Path

from rlx_splat.capture import Capture
from rlx_splat.checks import check_integer
from rlx_splat.errors import RlxError
from rlx_splat.io.capture.colmap import find_model, read_colmap
from rlx_splat.io.capture.shots import assemble
from rlx_splat.io.capture.transforms import read_transforms
from rlx_splat.io.files import PathLike, as_path, naming

# Where the poses may be in a capture's folder, in order of preference.
LAYOUTS = (
    "sparse",
    "transforms_train.json",
    "transforms.json",
    ".",
    "colmap/sparse",
    "dense/sparse",
    "dense/0/sparse",
    "distorted/sparse",
)


def load_capture(path: PathLike, downscale: int = 1) -> Capture:
    """Read the poses and points in a capture's folder, a COLMAP model or a transforms file.

    Only the photos' headers are read here. `View.load` decodes a photo, undistorts it and makes
    it `downscale` times smaller. Photos that are missing or unposed are skipped with a warning.
    """
    check_integer("downscale", downscale, 1)
    given = Path(os.path.abspath(as_path(path)))
    with naming(given, "read"):
        source = find_poses(given)
        if source is None:
            raise RlxError(
                "it has no camera poses: expected a COLMAP model in sparse/0, or a "
                "transforms.json. For photos alone, fit finds the poses and keeps them in DIR/poses"
            )
    shots, points = read_colmap(source) if source.is_dir() else read_transforms(source)
    return assemble(source, shots, points, int(downscale))


def find_poses(path: Path) -> Path | None:
    """A transforms file, or the folder of a COLMAP model."""
    path.stat()
    if not path.is_dir():
        if path.suffix.lower() == ".json":
            return path
        if path.suffix in (".bin", ".txt") and path.stem in ("cameras", "images", "points3D"):
            return path.parent
        raise RlxError("a capture is a folder or a transforms.json; unpack an archive first")
    for layout in LAYOUTS:
        place = path / layout
        if place.suffix == ".json" and place.is_file():
            return place
        if source := find_model(place):
            return source
    return None
