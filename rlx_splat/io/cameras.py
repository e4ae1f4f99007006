"""Cameras to render from: a capture's, or those in the `cameras.json` of 3D Gaussian Splatting."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from rlx_splat.camera import Camera
from rlx_splat.checks import check_integer, finite_array
from rlx_splat.errors import RlxError
from rlx_splat.io.capture import load_capture
from rlx_splat.io.files import PathLike, as_path, open_to_read, parse_json
from rlx_splat.params import MAX_IMAGE_SIDE

_NEEDED = ("width", "height", "position", "rotation", "fx", "fy")


@dataclass(frozen=True)
class NamedCamera:
    name: str
    camera: Camera
    width: int
    height: int


def load_cameras(path: PathLike) -> list[NamedCamera]:
    """The cameras of a `cameras.json`, in order, or those of a capture, without distortion."""
    if not as_path(path).is_dir():
        with open_to_read(path) as file:
            document = parse_json(file.read())
            if not (isinstance(document, dict) and "frames" in document):
                return _parse_cameras(document)
    views = load_capture(path).views
    return [NamedCamera(view.name, view.camera, view.width, view.height) for view in views]


def _parse_cameras(document: Any) -> list[NamedCamera]:
    """The poses are camera to world, with OpenCV's axes."""
    entries = [document] if isinstance(document, dict) else document
    if not isinstance(entries, list) or not entries:
        raise RlxError("it must hold a list of at least one camera")
    cameras = []
    for index, entry in enumerate(entries):
        try:
            cameras.append(_parse_camera(entry, index))
        except RlxError as error:
            raise RlxError(f"camera {index}: {error}") from None
    return cameras


def _parse_camera(entry: Any, index: int) -> NamedCamera:
    missing = [key for key in _NEEDED if not isinstance(entry, dict) or entry.get(key) is None]
    if missing:
        raise RlxError(f"it lacks {', '.join(missing)}")
    width, height = _pixels(entry, "width"), _pixels(entry, "height")
    lens = {"cx": width / 2, "cy": height / 2}  # the original stores no principal point
    for key in ("fx", "fy", "cx", "cy"):
        if entry.get(key) is not None:
            lens[key] = float(finite_array(key, entry[key], ()))
    rotation = finite_array("rotation", entry["rotation"], (3, 3))
    if np.abs(rotation).max() > 2 or np.abs(rotation.T @ rotation - np.eye(3)).max() > 0.02:
        raise RlxError(f"rotation is not a rotation matrix: {rotation.tolist()}")
    viewmat = np.eye(4)
    viewmat[:3, :3] = rotation.T
    viewmat[:3, 3] = -rotation.T @ finite_array("position", entry["position"], (3,))
    intrinsics = np.array([[lens["fx"], 0, lens["cx"]], [0, lens["fy"], lens["cy"]], [0, 0, 1]])
    name = str(entry.get("img_name") or index)
    return NamedCamera(name, Camera.from_matrices(viewmat, intrinsics), width, height)


def _pixels(entry: dict[str, Any], key: str) -> int:
    value: Any = entry[key]
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    check_integer(key, value, 1, MAX_IMAGE_SIDE)
    return value
