"""Turning the camera options of `render` into cameras."""

from dataclasses import dataclass, replace
from pathlib import Path

from rlx_splat.camera import Camera
from rlx_splat.checks import finite_array
from rlx_splat.cli.options import Vector
from rlx_splat.errors import RlxError
from rlx_splat.framing import frame_scene, viewpoint_of
from rlx_splat.io.cameras import NamedCamera, load_cameras
from rlx_splat.scene import GaussianScene
from rlx_splat.scenes import Case
from rlx_splat.viewpoint import Viewpoint

DEFAULT_SIZE = 1280, 720


@dataclass(frozen=True)
class ViewOptions:
    width: int | None = None
    height: int | None = None
    eye: Vector | None = None
    target: Vector | None = None
    up: Vector | None = None
    fov: float | None = None
    orbit: int | None = None
    cameras: Path | None = None
    view: str | None = None

    def choose(self, scene: GaussianScene, case: Case | None) -> list[NamedCamera]:
        """The camera file's cameras, the built-in scene's own, or one that frames the scene.

        Any of them can be resized; a single one can also be moved and orbited.
        """
        if self.view is not None and self.cameras is None:
            raise RlxError("--view picks one of the cameras in --cameras, which is not given")
        if self.cameras is not None:
            views = [self._resized(view) for view in self._listed(self.cameras)]
        elif case is not None:
            size = DEFAULT_SIZE if case.name == "demo" else (case.params.width, case.params.height)
            views = [self._resized(NamedCamera(case.name, case.camera, *size))]
        else:
            size = self._size(*DEFAULT_SIZE)
            orbiting = self.orbit is not None
            framed = frame_scene(scene, size[0] / size[1], self.fov, up=self.up, for_orbit=orbiting)
            return self._around(framed, *size)
        if all(each is None for each in (self.eye, self.target, self.up, self.fov, self.orbit)):
            return views
        if len(views) > 1:
            raise RlxError(
                "--eye, --target, --up, --fov and --orbit need one camera; pick it with --view"
            )
        size = views[0].width, views[0].height
        return self._around(viewpoint_of(views[0].camera, scene, *size), *size)

    def _listed(self, path: Path) -> list[NamedCamera]:
        views = load_cameras(path)
        if self.view is None:
            return views
        for key in (lambda name: name, lambda name: Path(name).stem):
            if named := [view for view in views if key(view.name) == self.view]:
                return named[:1]
        if self.view.isdecimal() and int(self.view) < len(views):
            return [views[int(self.view)]]
        raise RlxError(
            f"{path} has no camera {self.view!r}; give a name such as {views[0].name!r}, "
            f"or a number from 0 to {len(views) - 1}"
        )

    def _size(self, width: int, height: int) -> tuple[int, int]:
        """A side that is not given keeps the picture's shape."""
        scale = self.width / width if self.width else self.height / height if self.height else 1
        width, height = (max(1, round(side * scale)) for side in (width, height))
        return self.width or width, self.height or height

    def _resized(self, view: NamedCamera) -> NamedCamera:
        """The same vertical field of view, with more or less at the sides if the shape changes."""
        width, height = self._size(view.width, view.height)
        camera: Camera = view.camera
        if camera.intrinsics is not None:
            scale = height / view.height
            intrinsics = camera.intrinsics * [[scale], [scale], [1]]
            intrinsics[0, 2] += (width - scale * view.width) / 2
            camera = replace(camera, intrinsics=intrinsics)
        return NamedCamera(view.name, camera, width, height)

    def _around(self, start: Viewpoint, width: int, height: int) -> list[NamedCamera]:
        moved = Viewpoint(
            start.eye if self.eye is None else finite_array("--eye", self.eye, (3,)),
            start.target if self.target is None else finite_array("--target", self.target, (3,)),
            start.up if self.up is None else finite_array("--up", self.up, (3,)),
            start.fov_y_degrees if self.fov is None else self.fov,
        )
        cameras = [moved.camera()] if self.orbit is None else moved.orbit(self.orbit)
        return [NamedCamera(f"{i:04}", camera, width, height) for i, camera in enumerate(cameras)]
