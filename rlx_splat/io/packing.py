"""What the packed formats share: quantising, the limit on unpacking, and checks on what is lost."""

from functools import reduce

import numpy as np

from rlx_splat.errors import RlxError
from rlx_splat.io.ply import BLOCK_ROWS
from rlx_splat.scene import GaussianScene, scene_shapes

ALWAYS_UNPACKED_BYTES = 512 << 20
MAX_UNPACK_RATIO = 200  # real files unpack to between 4 and 30 times their size

# For each choice of a quaternion's largest component, the other three.
_OTHERS = np.array([[1, 2, 3], [0, 2, 3], [0, 1, 3], [0, 1, 2]])


def check_unpacked_size(size: int, packed_size: int) -> None:
    limit = max(ALWAYS_UNPACKED_BYTES, MAX_UNPACK_RATIO * packed_size)
    if size > limit:
        raise RlxError(
            f"it would unpack to {size >> 20:,} MiB, and the limit for a file of {packed_size:,} "
            f"bytes is {limit >> 20:,} MiB; it is probably damaged or truncated"
        )


def scene_bytes(count: int, sh_count: int) -> int:
    """The memory that a scene takes once loaded."""
    return 4 * count * sum(int(np.prod(shape)) for shape in scene_shapes(1, sh_count))


def to_levels(
    values: np.ndarray, top: int = 255, *, scale: float | np.ndarray = 1, offset: float = 0
) -> np.ndarray:
    """`values * scale + offset` rounded, and clipped to the whole numbers from 0 to `top`."""
    levels = np.empty(values.shape, np.min_scalar_type(top))
    for start in range(0, len(values), BLOCK_ROWS):
        block = slice(start, start + BLOCK_ROWS)
        levels[block] = np.rint(values[block] * scale + offset).clip(0, top)
    return levels


def unit_quaternions(rotations: np.ndarray) -> np.ndarray:
    wide = rotations.astype(np.float64)
    return wide / np.sqrt(np.einsum("ij,ij->i", wide, wide))[:, None]


def to_smallest_three(rotations: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The index of each quaternion's largest component, and the others scaled to [-1, 1]."""
    unit = unit_quaternions(rotations)
    largest = np.abs(unit).argmax(axis=1)
    sign = np.sign(np.take_along_axis(unit, largest[:, None], axis=1))
    others = np.take_along_axis(unit, _OTHERS[largest], axis=1)
    return largest.astype(np.uint32), others * sign * np.sqrt(2)


def from_smallest_three(largest: np.ndarray, others: np.ndarray) -> np.ndarray:
    """The inverse of `to_smallest_three`."""
    small = others.astype(np.float32) * np.float32(np.sqrt(0.5))
    square = 1 - np.einsum("ij,ij->i", small, small)
    unit = np.repeat(np.sqrt(square.clip(0))[:, None], 4, axis=1)
    np.put_along_axis(unit, _OTHERS[largest], small, axis=1)
    return unit


def split_bits(words: np.ndarray, widths: tuple[int, ...]) -> np.ndarray:
    """The bit fields of 32-bit words, highest first, as an (N, fields) array."""
    shifts = (32 - np.cumsum(widths)).astype(np.uint32)
    return (words[:, None] >> shifts) & bit_tops(widths)


def join_bits(fields: np.ndarray, widths: tuple[int, ...]) -> np.ndarray:
    """The inverse of `split_bits`."""
    shifts = (32 - np.cumsum(widths)).astype(np.uint32)
    return reduce(np.bitwise_or, map(np.left_shift, fields.astype(np.uint32).T, shifts))


def bit_tops(widths: tuple[int, ...]) -> np.ndarray:
    """The largest value of each bit field."""
    return np.array([(1 << width) - 1 for width in widths], np.uint32)


def _row_max(vectors: np.ndarray) -> np.ndarray:
    """`vectors.max(axis=1)`, which NumPy does slowly for short rows."""
    return reduce(np.maximum, vectors.T)


def typical_size(scene: GaussianScene) -> float:
    """The median splat's longest standard deviation."""
    if not len(scene):
        return 1.0
    return float(np.exp(np.median(_row_max(scene.scales)).clip(-80, 80)))


def world_positions(scene: GaussianScene) -> np.ndarray:
    return scene.origin + scene.positions


def position_losses(scene: GaussianScene, stored: np.ndarray) -> list[str]:
    """What it costs to move the splats to `stored`. If that would spoil the scene, an error."""
    if not len(scene):
        return []
    moved = _row_max(np.abs(stored - world_positions(scene)))
    size = typical_size(scene)
    if not np.isfinite(moved).all() or np.median(moved) > size / 4:
        raise RlxError(
            f"this format cannot place splats of size {size:.3g} at coordinates of up to "
            f"{np.abs(world_positions(scene)).max():.7g}; save as .ply"
        )
    displaced = moved > np.maximum(size, np.exp(_row_max(scene.scales).clip(-80, 80)))
    if displaced.any():
        return [f"rounding moved {_share(displaced)} by more than their size"]
    if scene.origin.any():
        return [f"rounding moved the double-precision positions by up to {moved.max():.3g}"]
    return []


def clipping_losses(what: str, values: np.ndarray, low: float, high: float) -> list[str]:
    """A count of the splats with a value more than one 8-bit step outside [low, high]."""
    step = (high - low) / 255
    if not values.size or low - step <= values.min() <= values.max() <= high + step:
        return []
    rows = values.reshape(len(values), -1)
    clipped = (rows.min(axis=1) < low - step) | (rows.max(axis=1) > high + step)
    return [f"clipped the {what} of {_share(clipped)} to the range {low:.3g} to {high:.3g}"]


def _share(mask: np.ndarray) -> str:
    return f"{np.count_nonzero(mask):,} of {len(mask):,} splats"
