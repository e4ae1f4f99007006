"""The names that `rlx_splat` offers."""

from rlx_splat.camera import Camera
from rlx_splat.capture import Capture, Photo, View
from rlx_splat.errors import RlxError
from rlx_splat.fit.api import fit_image, fit_scene
from rlx_splat.fit.evaluation import evaluate
from rlx_splat.fit.progress import FitProgress, FitResult
from rlx_splat.framing import frame_scene
from rlx_splat.io.capture import load_capture
from rlx_splat.io.capture.cache import PhotoCache
from rlx_splat.io.images import write_image
from rlx_splat.io.scene_files import load_scene, save_scene
from rlx_splat.ir import Graph, Node, grad
from rlx_splat.kernels.arrays import DeviceArray
from rlx_splat.kernels.devices import available_devices
from rlx_splat.meta import render_meta
from rlx_splat.params import BackwardParams, RenderParams
from rlx_splat.reference import backward_host_slices, render_reference
from rlx_splat.rendering import DeviceScene, SceneGradients, render, render_backward, to_device
from rlx_splat.runtime import Executable, Session, SubgraphCache, run_if, run_while
from rlx_splat.scene import GaussianScene
from rlx_splat.scenes import (
    PARITY_BACKGROUND,
    make_parity_scene,
    parity_camera,
    parity_tiny_render_params,
)
from rlx_splat.viewpoint import Viewpoint

__all__ = [
    "PARITY_BACKGROUND",
    "BackwardParams",
    "Camera",
    "Capture",
    "DeviceArray",
    "DeviceScene",
    "Executable",
    "FitProgress",
    "FitResult",
    "GaussianScene",
    "Graph",
    "Node",
    "Photo",
    "PhotoCache",
    "RenderParams",
    "RlxError",
    "SceneGradients",
    "Session",
    "SubgraphCache",
    "View",
    "Viewpoint",
    "available_devices",
    "backward_host_slices",
    "evaluate",
    "fit_image",
    "fit_scene",
    "frame_scene",
    "grad",
    "load_capture",
    "load_scene",
    "make_parity_scene",
    "parity_camera",
    "parity_tiny_render_params",
    "render",
    "render_backward",
    "render_meta",
    "render_reference",
    "run_if",
    "run_while",
    "save_scene",
    "to_device",
    "write_image",
]
