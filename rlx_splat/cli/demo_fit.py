"""The demo's fit: photograph a scene, then recover it from the photos alone."""

import json
from pathlib import Path

import numpy as np

from rlx_splat.cli.fit_display import fit_display
from rlx_splat.fit.api import fit_scene
from rlx_splat.fit.progress import FitProgress
from rlx_splat.io.capture import load_capture
from rlx_splat.io.files import atomic_write
from rlx_splat.io.images import write_image
from rlx_splat.io.scene_files import save_scene
from rlx_splat.params import RenderParams
from rlx_splat.rendering import render, to_device
from rlx_splat.scene import GaussianScene
from rlx_splat.scenes import Case
from rlx_splat.scenes.capture import island_cameras

_PHOTOS = 32
_PHOTO = RenderParams(192, 144)
_STEPS = 500
_SPLATS = 12_000
_ENLARGED = 2


def write_capture(scene: GaussianScene, folder: Path, device: str) -> None:
    """RGBA photos and a transforms.json, as Blender exports them."""
    resident, frames = to_device(scene, device), []
    cameras = island_cameras(_PHOTOS)
    for index, camera in enumerate(cameras):
        rgba = render(resident, camera, _PHOTO)
        rgba[..., :3] /= np.maximum(rgba[..., 3:], 1e-6)
        name = f"images/{index:02}.png"
        write_image(folder / name, rgba)
        pose = np.linalg.inv(camera.viewmat) @ np.diag([1, -1, -1, 1])
        frames.append({"file_path": name, "transform_matrix": pose.tolist()})
    focal = cameras[0].pinhole(_PHOTO.width, _PHOTO.height)[0]
    listing = {"camera_angle_x": 2 * np.arctan(_PHOTO.width / 2 / focal), "frames": frames}
    with atomic_write(folder / "transforms.json") as file:
        file.write(json.dumps(listing, indent=1).encode())


def fit_demo(case: Case, output: Path, device: str) -> None:
    """The picture has a row for each of two held-out photos: before, after, and the photo."""
    write_capture(case.scene, output / "capture", device)
    capture = load_capture(output / "capture")
    before: list[GaussianScene] = []
    with fit_display() as show:

        def on_progress(progress: FitProgress) -> None:
            show(progress)
            if progress.scene is not None and not before:
                before.append(progress.scene.to_host())

        result = fit_scene(
            capture, device=device, steps=_STEPS, max_splats=_SPLATS, on_progress=on_progress
        )
    rows = []
    for view in capture.split()[1][:2]:
        scenes = before[0], result.scene, case.scene
        pictures = [render(each, view.camera, _PHOTO, case.background, device) for each in scenes]
        rows.append(np.hstack(pictures)[..., :3])
    write_image(output / "fit.png", np.vstack(rows).repeat(_ENLARGED, 0).repeat(_ENLARGED, 1))
    save_scene(result.scene, output / "fitted.ply")
    print(output / "fitted.ply")
    print(
        f"{output / 'fit.png'}: before, after and the photo, for views that the fit never saw "
        f"({result.metrics['psnr']:.1f} dB)"
    )
