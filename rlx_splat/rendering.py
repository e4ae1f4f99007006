"""Rendering a scene and differentiating the picture, through small cached graphs."""

from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from rlx_splat.camera import Camera
from rlx_splat.checks import real_array
from rlx_splat.errors import RlxError
from rlx_splat.ir.graph import Graph
from rlx_splat.ir.ops.splat import as_backward_params, splat_gradients, splat_inputs
from rlx_splat.kernels.arrays import DeviceArray
from rlx_splat.kernels.devices import use_device
from rlx_splat.meta import BLACK, VIEWMAT, render_meta
from rlx_splat.params import BackwardParams, RenderParams
from rlx_splat.runtime.session import Executable
from rlx_splat.scene import SCENE_ARRAYS, SH_COUNTS, GaussianScene, SplatArrays


@dataclass(eq=False, repr=False)
class DeviceScene(SplatArrays[DeviceArray]):
    """A scene whose arrays stay on a device between renders. `to_device` makes one."""

    device: str
    antialiased: bool = False
    origin: np.ndarray = field(default_factory=lambda: np.zeros(3))

    def __len__(self) -> int:
        return self.positions.shape[0]

    def __repr__(self) -> str:
        return f"DeviceScene({len(self)} splats, SH degree {self.sh_degree}, on {self.device})"

    @property
    def sh_degree(self) -> int:
        return SH_COUNTS.index(self.sh_coeffs.shape[1])

    def to_host(self) -> GaussianScene:
        arrays = (array.numpy() for array in self.arrays())
        return GaussianScene(*arrays, antialiased=self.antialiased, origin=self.origin)


@dataclass(eq=False, repr=False)
class SceneGradients(SplatArrays[Any]):
    """The gradient by each scene array: NumPy arrays, or with `on_device`, DeviceArrays.

    `viewmat` and `rgba` are fetched when they are first used.
    """

    _d_meta: DeviceArray
    _rgba: DeviceArray
    _origin: np.ndarray
    screen: Any = None  # (N, 4), with `BackwardParams.screen_gradients`

    def __repr__(self) -> str:
        return f"SceneGradients({self.positions.shape[0]} splats)"

    @cached_property
    def viewmat(self) -> np.ndarray:
        """The gradient by the camera's 4x4 world-to-camera matrix, always as a NumPy array."""
        gradient = self._d_meta.numpy()[VIEWMAT].reshape(4, 4)
        gradient[:3, :3] += np.outer(gradient[:3, 3], self._origin)
        return gradient

    @cached_property
    def rgba(self) -> Any:
        """The picture that was rendered on the way."""
        return self._rgba if isinstance(self.positions, DeviceArray) else self._rgba.numpy()


def to_device(scene: GaussianScene | DeviceScene, device: str = "auto") -> DeviceScene:
    """A copy of a scene on a device, so that rendering it uploads nothing."""
    with use_device(_device_for(scene, device)) as held:
        arrays = [held.upload(np.asarray(array)) for array in _scene_arrays(scene)]
        return DeviceScene(*arrays, held.name, scene.antialiased, scene.origin.copy())  # type: ignore


def render(
    scene: GaussianScene | DeviceScene,
    camera: Camera,
    params: RenderParams | BackwardParams,
    background: ArrayLike = BLACK,
    device: str = "auto",
    *,
    depth: bool = False,
    on_device: bool = False,
) -> Any:
    """The (H, W, 4) float32 picture, or with `depth`, that and the (H, W) expected depth.

    With `on_device` they are DeviceArrays, and the call does not wait for them to be copied.
    """
    images = _run(scene, camera, params, background, device, bool(depth), [])
    results = images if on_device else [image.numpy() for image in images]
    return tuple(results) if depth else results[0]


def render_backward(
    scene: GaussianScene | DeviceScene,
    camera: Camera,
    params: RenderParams | BackwardParams,
    d_rgba: ArrayLike | DeviceArray,
    background: ArrayLike = BLACK,
    device: str = "auto",
    *,
    d_depth: ArrayLike | DeviceArray | None = None,
    on_device: bool = False,
) -> SceneGradients:
    """The gradients of a loss, given its gradient by the picture and perhaps by the depth."""
    seeds = [d_rgba] if d_depth is None else [d_rgba, d_depth]
    rgba, d_meta, *gradients = _run(
        scene, camera, params, background, device, len(seeds) > 1, seeds
    )
    arrays: list[Any] = gradients if on_device else [gradient.numpy() for gradient in gradients]
    return SceneGradients(*arrays[:6], d_meta, rgba, scene.origin, *arrays[6:])  # type: ignore


def _device_for(scene: object, device: str) -> str:
    if isinstance(scene, DeviceScene):
        return scene.device if device == "auto" else device
    if not isinstance(scene, GaussianScene):
        raise RlxError(f"scene must be a GaussianScene or DeviceScene, not {type(scene).__name__}")
    return device


def _float_array(name: str, value: Any) -> np.ndarray | DeviceArray:
    if not isinstance(value, DeviceArray):
        return real_array(name, value, np.float32)
    if value.dtype != np.float32:
        raise RlxError(f"{name} must be float32, not {value.dtype}")
    return value


def _scene_arrays(scene: GaussianScene | DeviceScene) -> list[np.ndarray | DeviceArray]:
    """Checked again, as a caller may have replaced one since the scene was made."""
    return [_float_array(name, getattr(scene, name)) for name in SCENE_ARRAYS]


def _run(
    scene: GaussianScene | DeviceScene,
    camera: Camera,
    params: RenderParams | BackwardParams,
    background: ArrayLike,
    device_name: str,
    depth: bool,
    seeds: list[Any],
) -> list[DeviceArray]:
    device_name = _device_for(scene, device_name)
    if not isinstance(camera, Camera):
        raise RlxError(f"camera must be a Camera, not {type(camera).__name__}")
    settings = params if isinstance(params, RenderParams) else as_backward_params(params).render
    if np.count_nonzero(scene.origin):
        camera = camera.relative_to(scene.origin)
    leaves = [*_scene_arrays(scene), render_meta(camera, settings, background)]
    leaves += map(_float_array, ("d_rgba", "d_depth"), seeds)
    with use_device(device_name) as device:
        executable = _executable(device.name, params, bool(scene.antialiased), depth, bool(seeds))
        arrays = [device.borrow(x) if isinstance(x, np.ndarray) else x for x in leaves]
        return executable.compiled.run(device, arrays)


@lru_cache(maxsize=64)
def _executable(
    device: str,
    params: RenderParams | BackwardParams,
    antialiased: bool,
    depth: bool,
    backward: bool,
) -> Executable:
    """For any number of splats and SH degree. It holds no device memory."""
    options = as_backward_params(params)
    g = Graph("render_backward" if backward else "render")
    operands = splat_inputs(g)
    options = replace(options, render=options.render.for_scene(antialiased))
    images = g.splat_images(operands, options, depth)
    if backward:
        names = "d_rgba", "d_depth"
        seeds = [g.input(name, image.shape) for image, name in zip(images, names, strict=False)]
        gradients = splat_gradients(g, images[0], seeds)
        g.set_outputs([images[0], gradients.pop(len(SCENE_ARRAYS)), *gradients])
    else:
        g.set_outputs(images)
    return Executable(g, device)
