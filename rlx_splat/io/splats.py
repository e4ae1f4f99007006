"""What the scene formats share: turning stored values into a scene, and back."""

import warnings

import numpy as np

from rlx_splat.errors import RlxError
from rlx_splat.scene import SH_C0, SH_COUNTS, GaussianScene

# A flat splat's missing axis, as a log of its shorter side: thin, yet safe to invert in float32.
_LOG_FLATNESS = float(np.log(1e-3))
_LOG_POINT_SIZE = -20.0
# Other programs choke on infinite logits, and in float32 these are 0 and 1 for every purpose.
_LARGEST_LOGIT = 40.0
_DEGREE_4_VALUES = 72


def sigmoid(logits: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore", invalid="ignore"):
        return 1 / (1 + np.exp(-logits.astype(np.float64)))


def logit(opacities: np.ndarray) -> np.ndarray:
    wide = opacities.astype(np.float64)
    with np.errstate(divide="ignore"):
        return np.log(wide / (1 - wide)).clip(-_LARGEST_LOGIT, _LARGEST_LOGIT).astype(np.float32)


def colors_from_dc(dc: np.ndarray) -> np.ndarray:
    return 0.5 + SH_C0 * dc


def base_colors(scene: GaussianScene) -> np.ndarray:
    """The colours with SH entry 0 folded in, as every format stores them."""
    return scene.colors + SH_C0 * scene.sh_coeffs[:, 0]


def dc_from_colors(colors: np.ndarray) -> np.ndarray:
    return (colors - 0.5) / SH_C0


def empty_sh(count: int, rest_count: int) -> np.ndarray:
    """Zero SH coefficients for a file with `rest_count` values a splat after entry 0."""
    if rest_count == _DEGREE_4_VALUES:
        warnings.warn("dropped the SH coefficients of degree 4; the highest is 3", stacklevel=2)
        rest_count = 3 * (SH_COUNTS[-1] - 1)
    if rest_count % 3 or rest_count // 3 + 1 not in SH_COUNTS:
        raise RlxError(
            f"it has {rest_count} higher SH values a splat, but degrees 0 to 3 have 0, 9, 24 or 45"
        )
    return np.zeros((count, rest_count // 3 + 1, 3), np.float32)


def thicken_flat(scales: np.ndarray) -> np.ndarray:
    """Log scales in which each axis of zero length has been given a negligible one."""
    flat = scales == -np.inf
    if not flat.any():
        return scales
    shortest = np.where(flat, np.inf, scales).min(axis=1, keepdims=True)
    thin = np.where(shortest == np.inf, _LOG_POINT_SIZE, shortest + _LOG_FLATNESS)
    return np.where(flat, thin, scales)


def drawable(scene: GaussianScene) -> np.ndarray:
    """A mask of the splats with no NaN, no infinity and no zero quaternion."""
    keep = np.einsum("ij->i", np.abs(scene.rotations)) > 0
    for array in scene.arrays():
        # The extremes show any NaN or infinity, without a mask the size of the array.
        if array.size and not np.isfinite([array.min(), array.max()]).all():
            keep &= np.isfinite(array).reshape(len(scene), -1).all(axis=1)
    return keep
