"""PlayCanvas's `.compressed.ply`: splats in chunks of 256, quantised within each chunk's bounds."""

from typing import BinaryIO

import numpy as np

from rlx_splat.errors import RlxError
from rlx_splat.io import packing, splat_ply, splats
from rlx_splat.io.ply import Ply, columns, from_columns, property_names, write_ply
from rlx_splat.io.threads import map_ahead
from rlx_splat.scene import GaussianScene

CHUNK = 256
_BLOCK = 128 * CHUNK  # splats that one thread encodes at a time

_POSITION = ("x", "y", "z")
_SCALE = ("scale_x", "scale_y", "scale_z")
_COLOR = ("r", "g", "b")
_PACKED = ("packed_position", "packed_rotation", "packed_scale", "packed_color")
_VECTOR_BITS = (11, 10, 11)
_ROTATION_BITS = (2, 10, 10, 10)
_COLOR_BITS = (8, 8, 8, 8)
_SH_LIMIT = 4
# Log scales are raised to this far below the typical one, which no picture shows, so that one
# extreme value does not use up its chunk's levels.
_THINNEST = 20


def is_compressed(ply: Ply) -> bool:
    return "vertex" in ply and _PACKED[0] in property_names(ply["vertex"])


def decode(ply: Ply) -> GaussianScene:
    rows = ply["vertex"]
    splat_ply.require(rows, _PACKED, "incomplete")
    if any(rows.dtype[name].name != "uint32" for name in _PACKED):
        raise RlxError("its packed properties must have the type uint")
    chunk_count = -(-len(rows) // CHUNK)
    if "chunk" not in ply or len(ply["chunk"]) != chunk_count:
        raise RlxError(f"its {len(rows):,} compressed splats need {chunk_count:,} chunk rows")
    chunks = ply["chunk"]
    rotation = packing.split_bits(rows["packed_rotation"], _ROTATION_BITS)
    rgba = _fractions(rows["packed_color"], _COLOR_BITS)
    has_color_bounds = "min_r" in property_names(chunks)  # older files store colours as they are
    return GaussianScene(
        _positions(ply),
        _within_bounds(chunks, _SCALE, _fractions(rows["packed_scale"], _VECTOR_BITS)),
        packing.from_smallest_three(rotation[:, 0], rotation[:, 1:] / 511.5 - 1),
        rgba[:, 3],
        _within_bounds(chunks, _COLOR, rgba[:, :3]) if has_color_bounds else rgba[:, :3],
        _decode_sh(ply["sh"], len(rows)) if "sh" in ply else None,
        antialiased=splat_ply.is_antialiased(ply.comments),
        viewpoint=splat_ply.stored_viewpoint(ply.comments),
    )


def _positions(ply: Ply) -> np.ndarray:
    fractions = _fractions(ply["vertex"]["packed_position"], _VECTOR_BITS)
    return _within_bounds(ply["chunk"], _POSITION, fractions)


def _fractions(words: np.ndarray, widths: tuple[int, ...]) -> np.ndarray:
    fields = packing.split_bits(words, widths).astype(np.float32)
    return fields / packing.bit_tops(widths).astype(np.float32)


def _within_bounds(chunks: np.ndarray, axes: tuple[str, ...], fractions: np.ndarray) -> np.ndarray:
    """The values that lie these fractions of the way across their chunk's bounds."""
    names = [f"{end}_{axis}" for end in ("min", "max") for axis in axes]
    splat_ply.require(chunks, names, "its chunks are incomplete")
    bounds = _per_splat(columns(chunks, names, np.float32), len(fractions))
    return bounds[:, :3] + (bounds[:, 3:] - bounds[:, :3]) * fractions


def _decode_sh(rows: np.ndarray, count: int) -> np.ndarray:
    if len(rows) != count or any(rows.dtype[name] != np.uint8 for name in property_names(rows)):
        raise RlxError(f"its sh element must have {count:,} rows of uchar properties")
    sh = splat_ply.read_sh(rows)
    sh -= 127.5  # each byte stands for the middle of its step
    sh *= _SH_LIMIT / 128
    sh[:, 0] = 0
    return sh


def write(scene: GaussianScene, file: BinaryIO) -> list[str]:
    order = _compact_order(scene.positions)
    thinnest = np.float32(np.log(packing.typical_size(scene)) - _THINNEST)
    stored = np.empty_like(scene.positions)

    def encode(block: np.ndarray) -> Ply:
        with np.errstate(all="ignore"):
            part = _encode(scene.select(block), thinnest)
            stored[block] = _positions(part)
        return part

    parts = list(map_ahead(encode, np.split(order, range(_BLOCK, len(order), _BLOCK))))
    elements = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    losses = packing.position_losses(scene, stored)
    rest = scene.sh_coeffs[:, 1:]
    losses += packing.clipping_losses("SH coefficients", rest, -_SH_LIMIT, _SH_LIMIT)
    write_ply(file, Ply(elements, splat_ply.scene_comments(scene)))
    return losses


def _encode(scene: GaussianScene, thinnest: np.float32) -> Ply:
    positions = packing.world_positions(scene).astype(np.float32)
    scales = np.maximum(scene.scales, thinnest)
    bounds: dict[str, np.ndarray] = {}
    position_levels = _quantise(positions, _POSITION, _VECTOR_BITS, bounds)
    scale_levels = _quantise(scales, _SCALE, _VECTOR_BITS, bounds)
    color_levels = _quantise(splats.base_colors(scene), _COLOR, _COLOR_BITS[:3], bounds)
    rgba = np.column_stack([color_levels, packing.to_levels(255 * scene.opacities)])
    largest, others = packing.to_smallest_three(scene.rotations)
    rotation = np.column_stack([largest, packing.to_levels(511.5 * (others + 1), 1023)])
    words = (
        packing.join_bits(position_levels, _VECTOR_BITS),
        packing.join_bits(rotation, _ROTATION_BITS),
        packing.join_bits(scale_levels, _VECTOR_BITS),
        packing.join_bits(rgba, _COLOR_BITS),
    )
    ply = Ply()
    ply["chunk"] = from_columns(bounds)
    ply["vertex"] = from_columns(dict(zip(_PACKED, words, strict=True)))
    if scene.sh_degree:
        levels = packing.to_levels(scene.sh_coeffs[:, 1:], scale=128 / _SH_LIMIT, offset=127.5)
        ply["sh"] = from_columns(splat_ply.rest_columns(levels))
    return ply


def _per_chunk(reduce: np.ufunc, values: np.ndarray) -> np.ndarray:
    return reduce.reduceat(values, np.arange(0, len(values), CHUNK))


def _per_splat(chunk_values: np.ndarray, count: int) -> np.ndarray:
    return np.repeat(chunk_values, CHUNK, axis=0)[:count]


def _quantise(
    values: np.ndarray,
    axes: tuple[str, ...],
    widths: tuple[int, ...],
    bounds: dict[str, np.ndarray],
) -> np.ndarray:
    """Each value's level between its chunk's extremes, which are added to `bounds`."""
    low, high = _per_chunk(np.minimum, values), _per_chunk(np.maximum, values)
    if not np.isfinite(high - low).all():
        raise RlxError(f"this format cannot hold values of up to {np.abs(values).max():.3g}")
    for end, extremes in (("min", low), ("max", high)):
        bounds.update({f"{end}_{axis}": each for axis, each in zip(axes, extremes.T, strict=True)})
    span = _per_splat(np.where(high > low, high - low, 1), len(values))
    return np.rint((values - _per_splat(low, len(values))) / span * packing.bit_tops(widths))


def _compact_order(positions: np.ndarray) -> np.ndarray:
    """An order that makes each chunk a leaf of a k-d tree, so that its bounds are tight."""
    order = np.arange(len(positions))
    coordinates = np.ascontiguousarray(positions.T)
    pending = [order]
    while pending:
        part = pending.pop()
        if len(part) > CHUNK:
            points = coordinates.take(part, axis=1)
            middle = CHUNK * (-(-len(part) // CHUNK) // 2)
            part[:] = part[np.argpartition(points[np.ptp(points, axis=1).argmax()], middle)]
            pending += [part[:middle], part[middle:]]
    return order
