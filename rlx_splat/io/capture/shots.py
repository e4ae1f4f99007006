"""What the readers of all formats produce, and how that becomes a Capture."""

import unicodedata
import warnings
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import numpy as np

from rlx_splat.camera import Camera
from rlx_splat.capture import Capture, View
from rlx_splat.errors import RlxError
from rlx_splat.io.capture.finder import name_parts
from rlx_splat.io.capture.lens import Lens
from rlx_splat.io.capture.photos import check_same_shape, load_photo, stored_size
from rlx_splat.io.capture.resample import Resampler
from rlx_splat.io.files import naming
from rlx_splat.io.ply import columns, property_names, read_ply

# Positions, and colours if the file has them.
Points = tuple[np.ndarray, np.ndarray | None]
NO_POINTS: Points = np.empty((0, 3)), None


@dataclass(frozen=True, eq=False)
class Shot:
    """One listed photo. `photo` is None if its file is missing, and then `lens` may be too."""

    name: str
    photo: Path | None
    lens: Lens | None
    viewmat: np.ndarray
    mask: Path | None = None
    mask_is_inverted: bool = False
    is_test: bool = False

    @property
    def is_posed(self) -> bool:
        return bool(self.lens and self.lens.is_usable and np.isfinite(self.viewmat).all())


def read_point_cloud(path: Path) -> Points:
    """The vertices of a PLY file."""
    rows = read_ply(path).get("vertex")
    if rows is None or not {"x", "y", "z"} <= set(property_names(rows)):
        raise RlxError(f"{path} is not a point cloud: it has no vertices with x, y and z")
    positions = columns(rows, ("x", "y", "z"), np.float64)
    channels = "red", "green", "blue"
    if not set(channels) <= set(property_names(rows)):
        return positions, None
    return positions, columns(rows, channels, rows.dtype["red"].newbyteorder("="))


def assemble(source: Path, shots: list[Shot], points: Points, downscale: int) -> Capture:
    """Make views of the usable shots, and count the others in one warning."""
    usable = [shot for shot in shots if shot.photo and shot.is_posed]
    skipped = {
        "missing": [shot for shot in shots if not shot.photo],
        "without a valid camera": [shot for shot in shots if shot.photo and not shot.is_posed],
    }
    causes = "; ".join(
        f"{len(group)} {cause}, such as {group[0].name!r}"
        for cause, group in skipped.items()
        if group
    )
    if not shots:
        raise RlxError(f"{source} lists no photos")
    if not usable:
        raise RlxError(f"{source}: none of the {len(shots)} listed photos can be used: {causes}")
    if causes:
        count = len(shots) - len(usable)
        warnings.warn(f"{source}: skipped {count} of {len(shots)} photos: {causes}", stacklevel=3)

    resampler = cache(partial(Resampler, downscale=downscale))
    near = _near_plane(usable)
    views, test_names = [], []
    for shot in usable:
        assert shot.photo is not None and shot.lens is not None
        size = stored_size(shot.photo)
        check_same_shape(shot.photo, size, (shot.lens.width, shot.lens.height), "its camera")
        with naming(shot.photo, "use"), np.errstate(all="ignore"):
            resample = resampler(shot.lens.resized(*size))
        lens = resample.pinhole
        intrinsics = np.array([[lens.fx, 0, lens.cx], [0, lens.fy, lens.cy], [0, 0, 1]])
        camera = Camera.from_matrices(shot.viewmat, intrinsics, near)
        load = partial(load_photo, shot.photo, resample, shot.mask, shot.mask_is_inverted)
        name = _relative_name(shot.name)
        views.append(View(name, camera, int(lens.width), int(lens.height), load))
        if shot.is_test:
            test_names.append(name)

    if len(set(test_names)) == len({view.name for view in views}):
        test_names = []
    positions, colors = points
    finite = np.isfinite(positions).all(axis=1)
    with naming(source, "read"):
        colors = None if colors is None else colors[finite]
        return Capture(views, positions[finite], colors, test_names=test_names)


def _near_plane(shots: list[Shot]) -> float:
    """The usual 0.01, or less for a capture that is smaller than one unit."""
    centres = np.array([-shot.viewmat[:3, 3] @ shot.viewmat[:3, :3] for shot in shots])
    size = float(np.ptp(centres, axis=0).max())
    return 0.01 * min(size or 1.0, 1.0)


def _relative_name(name: str) -> str:
    """A name that stays inside any folder it is joined to."""
    parts = name_parts(unicodedata.normalize("NFC", name))
    return "/".join(part for part in parts if part.strip("/") not in ("", "..") and part[-1] != ":")
