"""The SCENE argument: a file, or the name of a built-in scene."""

import os

from rlx_splat.cli.console import note, working
from rlx_splat.errors import RlxError
from rlx_splat.framing import frame_scene, viewpoint_among
from rlx_splat.io.cameras import load_cameras
from rlx_splat.io.files import as_path
from rlx_splat.io.scene_files import load_scene, says_z_is_up
from rlx_splat.scene import GaussianScene
from rlx_splat.scenes import CASE_NAMES, Case, make_case


def open_scene(name: str) -> tuple[GaussianScene, Case | None]:
    """The scene; and if it is built in, the case that holds its camera and settings."""
    if name in CASE_NAMES and not os.path.isfile(name):
        case = make_case(name)
        return case.scene, case
    if name.isidentifier() and not os.path.exists(name):
        raise RlxError(f"{name} is neither a file nor a built-in scene ({', '.join(CASE_NAMES)})")
    with working(f"reading {name}"):
        return load_scene(name), None


def open_scene_to_look_at(name: str) -> tuple[GaussianScene, Case | None]:
    """`open_scene`, with a viewpoint from the hints that other trainers leave."""
    scene, case = open_scene(name)
    path = as_path(name).absolute()
    if scene.viewpoint is None and path.match("point_cloud/iteration_*/*"):
        cameras = path.parents[2] / "cameras.json"
        try:
            if cameras.is_file():
                scene.viewpoint = viewpoint_among(load_cameras(cameras), scene)
        except RlxError as error:
            note(f"warning: {error}")
    if scene.viewpoint is None and says_z_is_up(path):
        scene.viewpoint = frame_scene(scene, up=(0, 0, 1), for_orbit=True)
    return scene, case
