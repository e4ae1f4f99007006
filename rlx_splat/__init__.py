"""A differentiable Gaussian-splat rasterizer for CUDA, Vulkan, Metal and CPU."""

from rlx_splat.camera import Camera
from rlx_splat.errors import RlxError
from rlx_splat.io.scene_files import load_scene, save_scene
from rlx_splat.meta import render_meta
from rlx_splat.params import BackwardParams, RenderParams
from rlx_splat.scene import GaussianScene

__all__ = [
    "BackwardParams",
    "Camera",
    "GaussianScene",
    "RenderParams",
    "RlxError",
    "load_scene",
    "render_meta",
    "save_scene",
]
