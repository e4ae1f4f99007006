"""What a fit tells its caller."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rlx_splat.capture import View
from rlx_splat.rendering import DeviceScene
from rlx_splat.scene import GaussianScene


@dataclass(frozen=True)
class FitProgress:
    """`stage` says what is happening, in a few words; it is "training" while steps are taken.

    `scene` shares the fit's own arrays, so it costs nothing and goes on changing. Any thread may
    render it, and `scene.to_host()` keeps a copy. `views` are the training views.
    """

    stage: str
    step: int = 0
    steps: int = 0
    loss: float | None = None
    scene: DeviceScene | None = None
    views: list[View] = field(default_factory=list, repr=False)
    news: str | None = None  # a fact that the user should be told


OnProgress = Callable[[FitProgress], None]


@dataclass(frozen=True, eq=False)
class FitResult:
    """The scene, what `metrics.json` holds, and the loss at each step."""

    scene: GaussianScene
    metrics: dict[str, Any]
    losses: np.ndarray

    def __repr__(self) -> str:
        return f"FitResult({self.scene}, {self.metrics.get('psnr', 0):.2f} dB)"
