"""transforms.json in its Blender, instant-ngp and nerfstudio forms."""

import json
import math
import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from rlx_splat.errors import RlxError
from rlx_splat.io.capture.finder import PHOTO_FOLDERS, Finder, name_parts
from rlx_splat.io.capture.lens import MODELS, Lens, unsupported_model
from rlx_splat.io.capture.photos import stored_size
from rlx_splat.io.capture.shots import NO_POINTS, Points, Shot, read_point_cloud
from rlx_splat.io.files import naming

Settings = dict[str, Any]

# instant-ngp names a lens by the presence of a key.
NGP_MODELS = {
    "is_fisheye": "OPENCV_FISHEYE",
    "latlong": "latlong",
    "equirectangular": "EQUIRECTANGULAR",
    "orthographic": "orthographic",
    "ftheta_p1": "ftheta",
}
DISTORTION_KEYS = "k1", "k2", "k3", "k4", "p1", "p2"  # in the order of `distortion_params`
OTHER_KEYS = "k5", "k6", "sx1", "sy1"


def read_transforms(path: Path) -> tuple[list[Shot], Points]:
    """The photos and points of one file, with its test split if it is a *_train.json."""
    finder = Finder()
    document = _read_json(path)
    shots = _shots(path, document, finder)
    if path.name.endswith("_train.json"):
        shots = _with_test_split(path, shots, finder)
    if not document.get("ply_file_path"):
        return shots, NO_POINTS
    name = str(document["ply_file_path"])
    if cloud := finder.file(path.parent, name):
        return shots, read_point_cloud(cloud)
    warnings.warn(f"{path}: its point cloud {name!r} is missing", stacklevel=3)
    return shots, NO_POINTS


def _with_test_split(path: Path, train: list[Shot], finder: Finder) -> list[Shot]:
    """Add the test photos, or the validation photos if there are no test photos."""
    for split in ("test", "val"):
        other = path.with_name(path.name.removesuffix("train.json") + f"{split}.json")
        test = _shots(other, _read_json(other), finder) if other.is_file() else []
        # Some exporters list the training photos again, or poses that were never rendered.
        trained = {shot.photo for shot in train if shot.photo}
        test = [replace(shot, is_test=True) for shot in test if shot.photo not in trained]
        if any(shot.photo for shot in test):
            return train + test
    return train


def _read_json(path: Path) -> Settings:
    with naming(path, "read"):
        try:
            document = json.loads(path.read_bytes())
        except (ValueError, RecursionError) as error:
            raise RlxError(f"it is not valid JSON: {error}") from None
        if not isinstance(document, dict) or not isinstance(document.get("frames"), list):
            raise RlxError('it has no list of "frames", so it is not a transforms file')
    return document


def _shots(path: Path, document: Settings, finder: Finder) -> list[Shot]:
    with naming(path, "read"):
        listed = document.get("test_filenames") or document.get("val_filenames") or []
        if not isinstance(listed, list):
            raise RlxError("test_filenames and val_filenames must be lists")
        test_names = {name_parts(str(name)) for name in listed}
        shots = []
        for number, frame in enumerate(document["frames"]):
            try:
                shot = _shot(path.parent, document, frame, finder)
            except RlxError as error:
                raise RlxError(f"frames[{number}]: {error}") from None
            shots.append(replace(shot, is_test=name_parts(frame["file_path"]) in test_names))
    return shots


def _shot(folder: Path, document: Settings, frame: object, finder: Finder) -> Shot:
    if not isinstance(frame, dict) or not isinstance(frame.get("file_path"), str):
        raise RlxError('it has no "file_path"')
    name, viewmat = frame["file_path"], _viewmat(frame.get("transform_matrix"))
    photo = _find(folder, name, finder)
    if photo is None:
        return Shot(name, None, None, viewmat)
    layers = [{k: v for k, v in each.items() if v is not None} for each in (frame, document)]
    lens = _lens(layers, photo)
    if len(name_parts(name)[-1]) <= len(photo.stem):
        name += photo.suffix
    if frame.get("mask_path"):
        mask = _find(folder, str(frame["mask_path"]), finder)
        if mask is None:
            raise RlxError(f"its mask {frame['mask_path']!r} is missing")
        return Shot(name, photo, lens, viewmat, mask)
    # instant-ngp's masks are white where the photo is to be ignored.
    if mask := finder.file(photo.parent, f"dynamic_mask_{photo.stem}.png"):
        return Shot(name, photo, lens, viewmat, mask, mask_is_inverted=True)
    if name_parts(name)[0] in PHOTO_FOLDERS:
        mask = finder.mask(folder, "/".join(name_parts(name)[1:]))
    return Shot(name, photo, lens, viewmat, mask)


def _find(folder: Path, name: str, finder: Finder) -> Path | None:
    """The listed image, from nerfstudio's reduced copies if the full-size folder is absent."""
    first, *rest = name_parts(name) or ("",)
    if first in ("images", "masks") and not (folder / first).is_dir():
        for copies in (each.replace("images", first) for each in PHOTO_FOLDERS):
            if (folder / copies).is_dir():
                return finder.image(folder / copies, "/".join(rest))
    return finder.image(folder, name)


def _viewmat(matrix: Any) -> np.ndarray:
    """World to camera with OpenCV's axes, from camera to world with y up and z back."""
    try:
        pose = np.array(matrix, np.float64)
    except (TypeError, ValueError, OverflowError):
        pose = np.empty(0)
    if pose.shape not in ((4, 4), (3, 4)):
        raise RlxError('it needs a "transform_matrix" of 4 rows of 4 numbers')
    if not np.isfinite(pose).all():
        return np.full((4, 4), np.nan)
    if np.abs(pose[3:, :3]).max(initial=0) > 1e-4:
        raise RlxError("the last row of transform_matrix must be 0 0 0 1; is it transposed?")
    # A camera that is scaled in Blender takes the same picture, so keep only its rotation.
    axes = pose[:3, :3] * (1, -1, -1)
    left, lengths, right = np.linalg.svd(axes)
    if lengths[2] <= 1e-6 * lengths[0]:
        return np.full((4, 4), np.nan)
    viewmat = np.eye(4)
    viewmat[:3, :3] = (left @ right).T
    if np.linalg.det(viewmat) < 0:
        raise RlxError("its transform_matrix is mirrored; the axes must be x right, y up, z back")
    viewmat[:3, 3] = -viewmat[:3, :3] @ pose[:3, 3]
    return viewmat


def _number(key: str, value: Any) -> float:
    with suppress(TypeError, ValueError, OverflowError):
        return float(value)
    raise RlxError(f'"{key}" must be a number, not {value!r}')


def _lens(layers: list[Settings], photo: Path) -> Lens:
    """The lens from a frame's own settings, over those of the file."""
    settings = layers[1] | layers[0]

    def number(key: str, default: float) -> float:
        return _number(key, settings.get(key, default))

    width, height = number("w", 0), number("h", 0)
    if not (width and height):
        stored_width, stored_height = stored_size(photo)
        scale = width / stored_width or height / stored_height or 1
        width, height = stored_width * scale, stored_height * scale
    for layer in layers:
        fx, fy = (next(_focals(layer, *each), None) for each in (("x", width), ("y", height)))
        if fx is not None or fy is not None:
            break
    if fx is None:
        fx = fy
    if fx is None:
        raise RlxError('it has no focal length: give "fl_x" or "camera_angle_x"')
    cx, cy = number("cx", width / 2), number("cy", height / 2)
    return Lens(width, height, fx, fx if fy is None else fy, cx, cy, *_distortion(settings))


def _focals(settings: Settings, axis: str, size: float) -> Iterator[float]:
    if (key := f"fl_{axis}") in settings:
        yield _number(key, settings[key])
    for key, half_turn in ((f"camera_angle_{axis}", math.pi), (f"{axis}_fov", 180)):
        if key in settings:
            angle = _number(key, settings[key])
            if angle <= 0 or angle >= half_turn:
                unit = "degrees" if half_turn == 180 else "radians"
                raise RlxError(f'"{key}" must be between 0 and {half_turn:g} {unit}, not {angle}')
            yield size / 2 / math.tan(angle / half_turn * math.pi / 2)


def _distortion(settings: Settings) -> tuple[str, tuple[tuple[str, float], ...]]:
    """The projection, and the coefficients that are not zero."""
    flagged = (model for key, model in NGP_MODELS.items() if settings.get(key))
    model = next(flagged, None) or str(settings.get("camera_model") or "OPENCV").strip()
    model = {"PERSPECTIVE": "OPENCV"}.get(model.upper(), model.upper())
    projection = MODELS.get(model, (None, ""))[0]
    if projection not in ("perspective", "fisheye"):
        raise unsupported_model(model)
    listed = settings.get("distortion_params", [])
    if not isinstance(listed, list) or len(listed) not in (0, len(DISTORTION_KEYS)):
        raise RlxError(f'"distortion_params" must list {", ".join(DISTORTION_KEYS)}')
    values = {key: settings.get(key, 0) for key in DISTORTION_KEYS + OTHER_KEYS}
    values.update(zip(DISTORTION_KEYS, listed, strict=False))
    terms = {key: _number(key, value) for key, value in values.items()}
    if model == "FULL_OPENCV" or (projection == "perspective" and (terms["k5"] or terms["k6"])):
        terms["d1"], terms["d2"], terms["d3"] = terms.pop("k4"), terms.pop("k5"), terms.pop("k6")
    return projection, tuple((key, value) for key, value in terms.items() if value)
