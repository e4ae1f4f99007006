"""The parts of `meta`, by name."""

import numpy as np

from rlx_splat.meta import BACKGROUND, CLIP, PINHOLE, VIEWMAT


class View:
    """Named windows onto a `meta` vector or its gradient; writing to one changes the vector.

    A world point p is at `linear @ p + translation` in camera space. `linear` need not be a
    rotation, and the last row of the view matrix is not used.
    """

    def __init__(self, meta: np.ndarray) -> None:
        viewmat = meta[VIEWMAT].reshape(4, 4)
        self.linear, self.translation = viewmat[:3, :3], viewmat[:3, 3]
        self.focal, self.principal = meta[PINHOLE].reshape(2, 2)
        self.near, self.far = meta[CLIP]
        self.background = meta[BACKGROUND]
