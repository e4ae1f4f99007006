"""The last stage: splats are blended front to back, into colour, alpha and expected depth."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from rlx_splat.params import RenderParams
from rlx_splat.reference.footprints import Footprint

MAX_ALPHA = 0.999
LEAST_COVERAGE = 1e-10  # expected depth is divided by the pixel's alpha, or by this if larger


class Layer(NamedTuple):
    """One splat, at the pixels where it is blended. Pixels are numbered row by row."""

    splat: int
    pixels: np.ndarray
    alpha: np.ndarray
    transmittance: np.ndarray  # of all that is in front


def layers(footprint: Footprint, params: RenderParams) -> Iterator[Layer]:
    """What is blended where, front to back. Every skip and stop is decided here."""
    points = _pixel_centres(params)
    grid = np.arange(params.height * params.width).reshape(params.height, params.width)
    transmittance = np.ones(grid.size)
    steps = np.zeros(grid.size, int)
    running = np.ones(grid.shape, bool)
    for splat, box in _boxes(footprint, params):
        pixels = grid[box][running[box]]
        if not pixels.size:
            continue
        q = footprint.q(splat, points.take(pixels, axis=1))
        alpha = np.minimum(MAX_ALPHA, footprint.opacities[splat] * np.exp(-0.5 * q))
        blended = (q < math.inf) & (alpha >= params.alpha_cutoff)
        pixels, alpha = pixels[blended], alpha[blended]
        if not pixels.size:
            continue
        before = transmittance[pixels]
        yield Layer(splat, pixels, alpha, before)
        transmittance[pixels] = after = before * (1 - alpha)
        stopped = after < params.transmittance_threshold
        if params.max_splat_steps is not None:
            steps[pixels] += 1
            stopped |= steps[pixels] >= params.max_splat_steps
        running.put(pixels[stopped], False)


class Blend:
    """The layers summed. `values` holds each splat's red, green, blue and z."""

    def __init__(
        self,
        stack: Iterable[Layer],
        values: np.ndarray,
        background: np.ndarray,
        params: RenderParams,
    ) -> None:
        self.values, self.background, self.params = values, background, params
        sums = np.zeros((params.height * params.width, 4))
        self.transmittance = np.ones(len(sums))
        for splat, pixels, alpha, transmittance in stack:
            sums[pixels] += (transmittance * alpha)[:, None] * values[splat]
            self.transmittance[pixels] = transmittance * (1 - alpha)

        rgb = sums[:, :3] + self.transmittance[:, None] * background
        self.rgba = np.column_stack([rgb, 1 - self.transmittance])
        self.coverage = np.maximum(1 - self.transmittance, LEAST_COVERAGE)
        self.depth = sums[:, 3] / self.coverage

    def backward(
        self, stack: Sequence[Layer], footprint: Footprint, d_rgba: np.ndarray, d_depth: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The gradients for `values`, the footprint's opacities and the background.

        The gradient for q goes to the footprint.
        """
        d_rgb = d_rgba[:, :3]
        d_sums = np.column_stack([d_rgb, d_depth / self.coverage])
        d_coverage = np.where(self.coverage > LEAST_COVERAGE, -d_sums[:, 3] * self.depth, 0)
        # The gradient for the transmittance behind the current layer, starting from the last.
        d_behind = d_rgb @ self.background - d_rgba[:, 3] - d_coverage

        points = _pixel_centres(self.params)
        d_values, d_opacities = np.zeros_like(self.values), np.zeros(len(self.values))
        for splat, pixels, alpha, transmittance in reversed(stack):
            d_pixel_sums = d_sums.take(pixels, axis=0)
            d_values[splat] = (transmittance * alpha) @ d_pixel_sums
            # What is gained by giving light to this splat, and not to those behind it.
            gain = d_pixel_sums @ self.values[splat] - d_behind[pixels]
            d_behind[pixels] += alpha * gain
            d_log_alpha = transmittance * gain * alpha * (alpha < MAX_ALPHA)
            if d_log_alpha.any():
                d_opacities[splat] = d_log_alpha.sum() / footprint.opacities[splat]
                footprint.add_gradient(splat, points.take(pixels, axis=1), -0.5 * d_log_alpha)
        return d_values, d_opacities, self.transmittance @ d_rgb


def _pixel_centres(params: RenderParams) -> np.ndarray:
    """A row of x and a row of y."""
    rows, columns = np.indices((params.height, params.width)).reshape(2, -1)
    return np.array([columns, rows]) + 0.5


def _boxes(footprint: Footprint, params: RenderParams) -> Iterator[tuple[int, tuple[slice, slice]]]:
    """Each splat that may show, with rows and columns that surely hold all its blended pixels.

    This only saves time: the whole image for every splat would give the same picture.
    """
    size = params.width, params.height
    low, high = np.zeros((len(footprint.opacities), 2)), np.zeros((len(footprint.opacities), 2))
    high[:] = size
    if params.alpha_cutoff > 0:
        largest_q = 2 * np.log(np.maximum(1, footprint.opacities / params.alpha_cutoff))
        low, high = footprint.bounds(largest_q + 0.01)
    starts = np.clip(np.floor(low), 0, size).astype(int)
    stops = np.clip(np.ceil(high), 0, size).astype(int)
    for splat in np.flatnonzero((starts < stops).all(axis=1)).tolist():
        (left, top), (right, bottom) = starts[splat].tolist(), stops[splat].tolist()
        yield splat, (slice(top, bottom), slice(left, right))
