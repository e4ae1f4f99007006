"""What the PyTorch examples share: photos, parameters, a render and a loss, in gsplat's terms."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.spatial import cKDTree
from torch import Tensor

import rlx_splat as rs
from rlx_splat.scene import SH_C0

RATES = {"means": 1.6e-4, "scales": 5e-3, "quats": 1e-3, "opacities": 5e-2}
RATES |= {"sh0": 2.5e-3, "shN": 1.25e-4}


class Shot(NamedTuple):
    viewmat: Tensor
    intrinsics: Tensor
    photo: Tensor


def load_shot(view: rs.View, device: str) -> Shot:
    arrays = view.camera.viewmat, view.camera.intrinsics, view.load().pixels[..., :3] / 255
    return Shot(
        *(torch.tensor(array, dtype=torch.float32, device=device)[None] for array in arrays)
    )


def extent(capture: rs.Capture) -> float:
    eyes = np.array([view.camera.position for view in capture.views])
    return 1.1 * float(np.linalg.norm(eyes - eyes.mean(axis=0), axis=1).max())


def start(capture: rs.Capture, device: str) -> tuple[Any, dict[str, torch.optim.Optimizer]]:
    """A splat on each of the capture's points, and an optimizer for each parameter."""
    points, count = capture.points, len(capture.points)
    if count < 4:
        raise SystemExit("this example starts from the capture's points, and it has too few")
    spacing = cKDTree(points).query(points, 4)[0][:, 1:].mean(axis=1)
    values = {
        "means": points,
        "scales": np.log(spacing.clip(1e-6))[:, None].repeat(3, axis=1),
        "quats": np.random.default_rng(0).normal(size=(count, 4)),
        "opacities": np.full(count, -2.2),
        "sh0": (capture.point_colors[:, None] - 0.5) / SH_C0,
        "shN": np.zeros((count, 15, 3)),
    }
    params = torch.nn.ParameterDict(
        {name: torch.tensor(x, dtype=torch.float32, device=device) for name, x in values.items()}
    )
    rates = RATES | {"means": RATES["means"] * extent(capture)}
    return params, {
        name: torch.optim.Adam([params[name]], rate, eps=1e-15, fused=True)
        for name, rate in rates.items()
    }


def render(rasterization: Callable[..., Any], params: Any, shot: Shot) -> tuple[Tensor, Any]:
    colors, _, meta = rasterization(
        *(params["means"], params["quats"], params["scales"].exp(), params["opacities"].sigmoid()),
        torch.cat([params["sh0"], params["shN"]], 1),
        *(shot.viewmat, shot.intrinsics, shot.photo.shape[2], shot.photo.shape[1]),
        sh_degree=3,
        packed=False,
    )
    return colors, meta


def loss(colors: Tensor, shot: Shot) -> Tensor:
    return torch.nn.functional.l1_loss(colors, shot.photo)


def as_scene(params: Any) -> rs.GaussianScene:
    value = {name: tensor.detach().cpu() for name, tensor in params.items()}
    return rs.GaussianScene(
        *(value["means"], value["scales"], value["quats"], value["opacities"].sigmoid()),
        0.5 + SH_C0 * value["sh0"][:, 0],
        torch.cat([0 * value["sh0"], value["shN"]], 1),
    )
