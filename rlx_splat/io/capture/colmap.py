"""A COLMAP model, with the photos and masks that lie around it."""

from functools import cache
from pathlib import Path

import numpy as np

from rlx_splat.errors import RlxError
from rlx_splat.io.capture.colmap_files import read_cameras, read_images, read_points
from rlx_splat.io.capture.finder import PHOTO_FOLDERS, Finder
from rlx_splat.io.capture.lens import Lens
from rlx_splat.io.capture.shots import NO_POINTS, Points, Shot, read_point_cloud
from rlx_splat.io.files import naming


def find_model(folder: Path) -> Path | None:
    """`folder` if it holds a model, or else its numbered model with the most photos."""
    if _model_file(folder, "images"):
        return folder
    models = {each: _model_file(each, "images") for each in sorted(folder.glob("[0-9]*"))}
    listings = {each: path for each, path in models.items() if path and each.name.isdecimal()}
    if len(listings) <= 1:
        return next(iter(listings), None)
    return max(listings, key=lambda each: len(read_images(listings[each])))


def read_colmap(model: Path) -> tuple[list[Shot], Points]:
    """The photos and points of the model in this folder."""
    cameras_path, images_path = _model_file(model, "cameras"), _model_file(model, "images")
    if cameras_path is None or images_path is None:
        missing = "images" if cameras_path else "cameras"
        raise RlxError(f"{model} has neither {missing}.bin nor {missing}.txt")
    cameras, images = read_cameras(cameras_path), read_images(images_path)

    @cache
    def lens(camera_id: int) -> Lens:
        with naming(cameras_path, "use"):
            if camera_id not in cameras:
                raise RlxError(f"it lacks camera {camera_id}, which {images_path.name} uses")
            return Lens.from_model(*cameras[camera_id])

    finder = Finder()
    root, photos = _photo_folder(model, [image.name for image in images], finder)
    shots = []
    for image in images:
        photo = finder.image(photos, image.name)
        mask = finder.mask(root, image.name)
        shots.append(Shot(image.name, photo, lens(image.camera_id), _viewmat(image.pose), mask))

    if points_path := _model_file(model, "points3D"):
        return shots, read_points(points_path)
    cloud = model / "points3D.ply"
    return shots, read_point_cloud(cloud) if cloud.is_file() else NO_POINTS


def _model_file(folder: Path, stem: str) -> Path | None:
    paths = folder / f"{stem}.bin", folder / f"{stem}.txt"
    return next((path for path in paths if path.is_file()), None)


def _photo_folder(model: Path, names: list[str], finder: Finder) -> tuple[Path, Path]:
    """The capture's own folder and that of its photos: the nearest that has any of them."""
    roots = [model, *model.parents][:4]
    # The 3DGS converter keeps the raw photos in input/ and their model in distorted/sparse.
    # Its images/ are undistorted, and belong to the other model.
    is_raw = any(root.name == "distorted" for root in roots[:3])
    is_raw &= any((root / "input").is_dir() for root in roots)
    for root in roots:
        for name in ("input",) if is_raw else (*PHOTO_FOLDERS, "."):
            folder = root / name
            if folder.is_dir() and any(finder.image(folder, each) for each in names):
                return root, folder
    if not names:
        return model, model
    raise RlxError(
        f"none of the {len(names)} photos that {model} lists can be found, such as {names[0]!r}; "
        "put them in a folder named images beside sparse"
    )


def _viewmat(pose: tuple[float, ...]) -> np.ndarray:
    """World to camera. A zero quaternion gives NaN, which marks the photo as unposed."""
    viewmat = np.eye(4)
    with np.errstate(all="ignore"):
        w, x, y, z = np.array(pose[:4]) / np.linalg.norm(pose[:4])
        cross = np.array([[0, -z, y], [z, 0, -x], [-y, x, 0]])
        viewmat[:3, :3] += 2 * (w * cross + cross @ cross)
    viewmat[:3, 3] = pose[4:]
    return viewmat
