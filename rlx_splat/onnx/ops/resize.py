"""Resize, one axis at a time. Which elements to mix, and how much of each, is worked out here."""

from collections.abc import Callable
from typing import Any, Literal

import numpy as np

from rlx_splat.errors import RlxError
from rlx_splat.ir import Graph, Node
from rlx_splat.ir.shapes import as_axes
from rlx_splat.onnx.importer import Importer
from rlx_splat.onnx.ops import converts

_ROUNDINGS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


def _sources(mapping: str, size: int, count: int, scale: float) -> np.ndarray:
    """Where each of `count` new elements lies among the `size` old ones."""
    places, wanted = np.arange(count), size * scale
    if mapping == "asymmetric":
        return places / scale
    if mapping == "align_corners":
        return places * (size - 1) / max(count - 1, 1)
    if mapping == "pytorch_half_pixel" and count == 1:
        return places * 0.0
    shift = size / 2 * (1 - count / wanted) if mapping == "half_pixel_symmetric" else 0
    return (places + 0.5) / scale - 0.5 + shift


def _cubic(distance: np.ndarray, a: float) -> np.ndarray:
    near = ((a + 2) * distance - (a + 3)) * distance**2 + 1
    far = a * (((distance - 5) * distance + 8) * distance - 4)
    return np.where(distance <= 1, near, np.where(distance < 2, far, 0))


def _mixed(g: Graph, x: Node, axis: int, taps: np.ndarray, weights: np.ndarray) -> Node:
    """The weighted mean of the elements at `taps`, for each new element."""
    weights = weights / weights.sum(0)
    picked = g.gather(x, taps.astype(np.int32), axis)
    return g.sum(picked * weights.reshape(weights.shape + (1,) * (x.ndim - 1 - axis)), axis)


@converts("Resize")
def _resize(
    c: Importer,
    x: Node,
    *given: Node | None,
    antialias: int = 0,
    axes: Any = None,
    coordinate_transformation_mode: Literal[
        "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"
    ] = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0,
    keep_aspect_ratio_policy: Literal["stretch", "not_larger", "not_smaller"] = "stretch",
    mode: Literal["nearest", "linear", "cubic"] = "nearest",
    nearest_mode: Literal[
        "round_prefer_floor", "round_prefer_ceil", "floor", "ceil"
    ] = "round_prefer_floor",
) -> Node:
    axes, mapping = as_axes("Resize", x, axes), coordinate_transformation_mode
    if c.opset < 11:
        given, mapping, nearest_mode = (None, *given), "asymmetric", "floor"
    scales, sizes = ([] if each is None else c.dims(each) for each in (*given, None, None)[1:3])
    if len(sizes or scales) != len(axes):
        raise RlxError(f"{len(axes)} scales or sizes are needed, not {sizes or scales}")
    if sizes and keep_aspect_ratio_policy != "stretch":
        old = np.array(c.numbers([x.shape[axis] for axis in axes]))
        scale = (min if keep_aspect_ratio_policy == "not_larger" else max)(c.numbers(sizes) / old)
        scales, sizes = [scale] * len(axes), np.floor(scale * old + 0.5).astype(int).tolist()
    for n, axis in enumerate(axes):
        if scales[n] == 1 if scales else sizes[n] == x.shape[axis]:
            continue
        (size,) = c.numbers([x.shape[axis]])
        count = c.numbers([sizes[n]])[0] if sizes else int(size * c.numbers([scales[n]])[0])
        scale = c.numbers([scales[n]])[0] if scales else count / size
        sources = _sources(mapping, size, count, scale)
        if mode == "nearest":
            nearest = _ROUNDINGS[nearest_mode](sources.round(9)).clip(0, size - 1)
            x = c.g.gather(x, nearest.astype(np.int32), axis)
            continue
        squeeze = min(scale, 1) if antialias else 1
        reach = int(np.ceil((1 if mode == "linear" else 2) / squeeze))
        taps = np.floor(sources) + np.arange(1 - reach, 1 + reach)[:, None]
        distance = np.abs(taps - sources) * squeeze
        weights = (
            np.maximum(1 - distance, 0) if mode == "linear" else _cubic(distance, cubic_coeff_a)
        )
        outside = bool(exclude_outside) & ((taps < 0) | (taps >= size))
        x = _mixed(c.g, x, axis, taps.clip(0, size - 1), np.where(outside, 0, weights))
    return x


@converts("Upsample")
def _upsample(
    c: Importer,
    x: Node,
    factors: Node | None = None,
    *,
    mode: Literal["nearest", "linear"] = "nearest",
    scales: Any = None,
) -> Node:
    """Resize took its place in opset 10."""
    return _resize(c, x, c.g.constant(scales) if factors is None else factors, mode=mode)
