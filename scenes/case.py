"""A scene with all that is needed to render it."""

from dataclasses import dataclass

from rlx_splat.camera import Camera
from rlx_splat.params import RenderParams
from rlx_splat.scene import GaussianScene


@dataclass(frozen=True, eq=False)
class Case:
    """A named scene and one view of it. `hazard` says what a rasterizer may get wrong there."""

    name: str
    hazard: str
    scene: GaussianScene
    camera: Camera
    params: RenderParams
    background: tuple[float, float, float]
