"""All that a fit needs to go on from where it is."""

from dataclasses import dataclass

import numpy as np

from rlx_splat.fit.splats import Splats


@dataclass(eq=False)
class FitState:
    step: int
    splats: Splats[np.ndarray]
    exposures: np.ndarray  # (views, 2, 3) logs: each photo over the scene, and what its gain keeps
    clearances: np.ndarray  # (views,) distances to the nearest surface
    losses: np.ndarray  # (steps,)
    skipped: int = 0  # updates of one splat that were left out, as their gradient was not finite
    seconds: float = 0.0
