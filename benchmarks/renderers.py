"""Each renderer behind one interface. A peer is timed when it can be imported.

A renderer takes a workload into its own form before any timing, and keeps inputs and outputs on
the device. `forward` and `both` (forward, then backward) take the number of a camera.
"""

from typing import Any, Protocol

import numpy as np
from workloads import Workload

import rlx_splat as rs
from rlx_splat.kernels.devices import use_device


class Renderer(Protocol):
    def forward(self, camera: int) -> Any: ...

    def both(self, camera: int) -> Any: ...

    def wait(self) -> None: ...

    def picture(self, camera: int) -> np.ndarray:
        """RGB, over black."""

    def peak_bytes(self) -> int:
        """The most device memory in use at once since this renderer was made, inputs included."""


def _seed(work: Workload) -> np.ndarray:
    """The gradient of a loss by the RGB picture."""
    return np.random.default_rng(0).standard_normal((work.height, work.width, 3), np.float32)


class Ours:
    def __init__(self, work: Workload, device: str, footprint: str = "ewa") -> None:
        with use_device(device) as self.device:
            self.device.memory.trim()
            self.device.memory.peak_bytes = 0
            self.seed = self.device.upload(np.pad(_seed(work), [(0, 0), (0, 0), (0, 1)]))
        grey = np.full_like(work.positions, 0.5)
        arrays = work.positions, work.log_scales, work.rotations, work.opacities, grey, work.sh
        self.scene = rs.to_device(rs.GaussianScene(*arrays), device)
        self.cameras = list(map(rs.Camera.from_matrices, work.viewmats, work.intrinsics))
        self.params = rs.RenderParams(work.width, work.height, footprint)

    def forward(self, camera: int) -> Any:
        return rs.render(self.scene, self.cameras[camera], self.params, on_device=True)

    def both(self, camera: int) -> Any:
        seen = self.scene, self.cameras[camera], self.params
        return rs.render_backward(*seen, self.seed, on_device=True)

    def wait(self) -> None:
        self.device.synchronize()

    def picture(self, camera: int) -> np.ndarray:
        return self.forward(camera).numpy()[..., :3]

    def peak_bytes(self) -> int:
        return self.device.memory.peak_bytes


class _InTorch:
    leaves: list[Any]

    def __init__(self, work: Workload, *arrays: np.ndarray) -> None:
        import torch

        self.torch, self.work = torch, work
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        self.leaves = [self.tensor(array).requires_grad_() for array in arrays]
        self.seed = self.tensor(_seed(work))

    def tensor(self, array: np.ndarray) -> Any:
        return self.torch.tensor(np.ascontiguousarray(array), device="cuda")

    def render(self, camera: int) -> Any:
        raise NotImplementedError

    def forward(self, camera: int) -> Any:
        with self.torch.no_grad():
            return self.render(camera)

    def both(self, camera: int) -> Any:
        return self.torch.autograd.grad(self.render(camera), self.leaves, self.seed)

    def wait(self) -> None:
        self.torch.cuda.synchronize()

    def picture(self, camera: int) -> np.ndarray:
        return self.forward(camera).reshape(self.work.height, self.work.width, 3).cpu().numpy()

    def peak_bytes(self) -> int:
        return self.torch.cuda.max_memory_allocated()


class GsplatCall(_InTorch):
    """Any function with the signature of `gsplat.rasterization`."""

    def __init__(self, work: Workload, rasterization: Any) -> None:
        scales = np.exp(work.log_scales)
        super().__init__(work, work.positions, work.rotations, scales, work.opacities, work.sh)
        self.rasterization, self.seed = rasterization, self.seed[None]
        self.cameras = [
            (self.tensor(viewmat[None]), self.tensor(intrinsics[None]), work.width, work.height)
            for viewmat, intrinsics in zip(work.viewmats, work.intrinsics, strict=True)
        ]

    def render(self, camera: int) -> Any:
        return self.rasterization(*self.leaves, *self.cameras[camera], sh_degree=3, packed=False)[0]


class FasterGS(_InTorch):
    """Its forward is timed through its faster, inference-only entry point."""

    def __init__(self, work: Workload) -> None:
        from FasterGSCudaBackend.torch_bindings import rasterization

        logits = np.log(work.opacities / (1 - work.opacities))[:, None]
        shape = work.positions, work.log_scales, work.rotations
        super().__init__(work, *shape, logits, work.sh[:, :1], work.sh[:, 1:])
        self.peer, self.seed = rasterization, self.seed.permute(2, 0, 1).contiguous()
        self.no_statistics = self.tensor(np.empty(0, np.float32))
        self.cameras = [
            rasterization.RasterizerSettings(
                *map(self.tensor, (viewmat, np.linalg.inv(viewmat)[:3, 3], np.zeros(3, "f"))),
                *(16, work.width, work.height),
                *intrinsics[[0, 1, 0, 1], [0, 1, 2, 2]].tolist(),
                *(0.01, 1e10, False),
            )
            for viewmat, intrinsics in zip(work.viewmats, work.intrinsics, strict=True)
        ]

    def render(self, camera: int) -> Any:
        return self.peer.diff_rasterize(*self.leaves, self.no_statistics, self.cameras[camera])

    def forward(self, camera: int) -> Any:
        return self.peer.rasterize(*self.leaves, self.cameras[camera], False, False)


class HiGS(_InTorch):
    """Forward only, at half precision, from a scene that is packed before the timing."""

    def __init__(self, work: Workload) -> None:
        from gsplat.experimental import GaussianInferenceRenderer, GaussianInferenceScene

        super().__init__(work)
        arrays = work.positions, work.rotations, np.exp(work.log_scales), work.opacities, work.sh
        scene = GaussianInferenceScene.from_gaussian_tensors(
            *map(self.tensor, arrays), 3, "none", id="workload"
        )
        self.peer, size = (
            GaussianInferenceRenderer(scene),
            {"width": work.width, "height": work.height},
        )
        self.cameras = [
            {"viewmat": self.tensor(viewmat), "K": self.tensor(intrinsics), **size}
            for viewmat, intrinsics in zip(work.viewmats, work.intrinsics, strict=True)
        ]

    def render(self, camera: int) -> Any:
        return self.peer.render(**self.cameras[camera]).frame

    def both(self, camera: int) -> Any:
        raise NotImplementedError

    def picture(self, camera: int) -> np.ndarray:
        return self.forward(camera)[0, ..., :3].float().cpu().numpy()


def _gsplat(work: Workload) -> Renderer:
    import gsplat

    return GsplatCall(work, gsplat.rasterization)


def _ours_in_torch(work: Workload) -> Renderer:
    from rlx_splat.torch import rasterization

    return GsplatCall(work, rasterization)


RENDERERS: dict[str, Any] = {
    "cuda": lambda work: Ours(work, "cuda"),
    "cuda-ray": lambda work: Ours(work, "cuda", "ray"),
    "torch": _ours_in_torch,
    "gsplat": _gsplat,
    "faster-gs": FasterGS,
    "higs": HiGS,
    "vulkan": lambda work: Ours(work, "vulkan"),
    "metal": lambda work: Ours(work, "metal"),
    "cpu": lambda work: Ours(work, "cpu"),
}
