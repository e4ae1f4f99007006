"""L1, L2 and SSIM between a render and a photo, in one launch: with the gradient, or as scores.

SSIM's window is blurred across and then down, forward and again backward. The pictures lie in
planes with a border of zeros, so no tap is tested.
"""

from typing import NamedTuple

import numpy as np

from rlx_splat.kernels import lanes
from rlx_splat.kernels.arrays import DeviceArray, on_host
from rlx_splat.kernels.device import Device
from rlx_splat.kernels.fit import layout
from rlx_splat.kernels.fit.layout import SSIM_C1, SSIM_C2, SSIM_RADIUS, TOTAL_PARTS, TOTAL_ROWS
from rlx_splat.kernels.fit.views import unpack_pixel
from rlx_splat.kernels.language import Floats, Ints, Nothing, Ref, Static, Value, ti
from rlx_splat.kernels.vectors import read_vector

_SCORED_AT_ONCE = 1 << 21  # pixels, which take 72 bytes each
_STRIP = 4  # rows that a thread blurs down at once, sharing their loads
_BELL = np.exp(-0.5 * (np.arange(-SSIM_RADIUS, SSIM_RADIUS + 1) / layout.SSIM_SIGMA) ** 2)
_TAPS = (_BELL / _BELL.sum()).tolist()
# What each row that a strip reads adds to each of its rows.
_STRIP_TAPS = np.transpose([np.pad(_TAPS, (k, _STRIP - 1 - k)) for k in range(_STRIP)]).tolist()


@ti.func
def _blur_down(planes: Ref, first: int, pitch: int) -> Value:
    sums = ti.Vector([0.0] * _STRIP)
    for k in ti.static(range(len(_STRIP_TAPS))):
        sums += ti.Vector(_STRIP_TAPS[k]) * planes[first + (k - SSIM_RADIUS) * pitch]
    return sums


@ti.func
def _add_total(totals: Ref, parts: int, row: int, thread: int, value: float) -> None:
    """On the CPU each thread has a part of its own, so that the sums repeat bit for bit."""
    if ti.static(lanes.target.name == "cpu"):
        totals[row * parts + thread] = totals[row * parts + thread] + value
    else:
        ti.atomic_add(totals[row * TOTAL_PARTS + (thread & TOTAL_PARTS - 1)], value)


@ti.func
def _lay_out(
    rgba: Ref,
    photo: Ref,
    terms: Ref,
    size: Ref,
    place: int,
    pictures: Ref,
    scoring: Static,
) -> Value:
    """Set one place of the render x and the photo y. Returns whether it is in the picture."""
    row, column = place // size.pitch - SSIM_RADIUS, place % size.pitch - SSIM_RADIUS
    x, y = ti.Vector([0.0] * 3), ti.Vector([0.0] * 3)
    inside = (0 <= row < size.height) & (0 <= column < size.width)
    if inside:
        pixel = size.start + row * size.width + column
        word = photo[pixel]
        if word != layout.UNKNOWN_PIXEL:
            background = read_vector(terms, layout.BACKGROUND.start, 3)
            drawn = read_vector(rgba, 4 * pixel, 4)
            taken = unpack_pixel(word) * (1 / 255)
            y = taken.xyz + (1 - taken.w) * background
            if ti.static(scoring):
                x = ti.math.clamp(drawn.xyz, 0, 1)
            else:
                x = read_vector(terms, layout.GAIN.start, 3) * drawn.xyz
                x += (1 - drawn.w) * background
    for channel in ti.static(range(3)):
        pictures[channel * size.plane + place] = x[channel]
        pictures[(3 + channel) * size.plane + place] = y[channel]
    return inside


@ti.func
def _blur_across(pictures: Ref, plane: int, place: int, blurred: Ref) -> None:
    """Of x, y, x^2 + y^2 and (x - y)^2. Unlike x y, the last keeps small differences precise."""
    sums = ti.Vector([0.0] * 4)
    for k in ti.static(range(len(_TAPS))):
        a = pictures[place + (k - SSIM_RADIUS)]
        b = pictures[3 * plane + place + (k - SSIM_RADIUS)]
        sums += _TAPS[k] * ti.Vector([a, b, a * a + b * b, (a - b) ** 2])
    for k in ti.static(range(4)):
        blurred[3 * k * plane + place] = sums[k]


@ti.func
def _ssim(blurred: Ref, first: int, plane: int, pitch: int) -> Value:
    """SSIM down a strip, and its slopes by the blurred x, x^2 + y^2 and x y."""
    mean_x = _blur_down(blurred, first, pitch)
    mean_y = _blur_down(blurred, 3 * plane + first, pitch)
    squares, apart = mean_x * mean_x + mean_y * mean_y, (mean_x - mean_y) ** 2
    spread = _blur_down(blurred, 6 * plane + first, pitch) - squares + SSIM_C2
    light = squares + SSIM_C1 - apart
    structure = spread - (_blur_down(blurred, 9 * plane + first, pitch) - apart)
    over_light, over_spread = 1 / (squares + SSIM_C1), 1 / spread
    ssim = light * structure * over_light * over_spread
    by_mean = 2 * mean_y * (structure - light) * over_light * over_spread
    by_mean -= 2 * mean_x * ssim * (over_light - over_spread)
    return ssim, by_mean, -ssim * over_spread, 2 * light * over_light * over_spread


@ti.kernel
def _photo_loss(
    rgba: Floats,
    photo: Ints,
    terms: Floats,
    width: int,
    height: int,
    pitch: int,
    plane: int,
    strips: int,
    pictures: Floats,
    blurred: Floats,
    slopes: Floats,
    totals: Floats,
    parts: int,
    d_rgba: Floats,
) -> Nothing:
    # On CUDA, bounds that are worked out between the loops would each cost a launch.
    places, across = ti.max(plane, parts), 3 * plane - SSIM_RADIUS
    columns, channel_columns = strips * width, 3 * strips * width

    for place in range(places):
        size = ti.Struct(start=0, width=width, height=height, pitch=pitch, plane=plane)
        if place < plane:  # noqa: SIM102, as Taichi would evaluate both sides
            if not _lay_out(rgba, photo, terms, size, place, pictures, False):
                for k in range(9):
                    slopes[k * plane + place] = 0.0
        if place < parts:
            for row in ti.static(range(TOTAL_ROWS)):
                totals[row * parts + place] = 0.0

    for place in range(SSIM_RADIUS, across):
        _blur_across(pictures, plane, place, blurred)

    for thread in range(channel_columns):
        strip = thread // width
        channel = strip // strips
        top = (strip - channel * strips) * _STRIP
        first = channel * plane + (top + SSIM_RADIUS) * pitch + thread % width + SSIM_RADIUS
        ssim, by_mean, by_squares, by_product = _ssim(blurred, first, plane, pitch)
        unlike = 0.0
        for k in ti.static(range(_STRIP)):
            if top + k < height:
                unlike += 1 - ssim[k]
                slopes[first + k * pitch] = by_mean[k]
                slopes[3 * plane + first + k * pitch] = by_squares[k]
                slopes[6 * plane + first + k * pitch] = by_product[k]
        weight = terms[layout.WEIGHTS.start + 2] / (3.0 * width * height)
        _add_total(totals, parts, layout.LOSS, thread, weight * unlike)

    for place in range(SSIM_RADIUS, across):
        spread = ti.Vector([0.0] * 3)
        for k in ti.static(range(len(_TAPS))):
            at = place + (k - SSIM_RADIUS)
            spread += _TAPS[k] * ti.Vector(
                [slopes[at], slopes[3 * plane + at], slopes[6 * plane + at]]
            )
        for k in ti.static(range(3)):
            blurred[3 * k * plane + place] = spread[k]

    for thread in range(columns):
        top, column = thread // width * _STRIP, thread % width
        l1, l2, l_ssim = read_vector(terms, layout.WEIGHTS.start, 3) / (3.0 * width * height)
        known = ti.Vector([0.0] * _STRIP)
        for k in ti.static(range(_STRIP)):
            if top + k < height:
                known[k] = ti.select(
                    photo[(top + k) * width + column] == layout.UNKNOWN_PIXEL, 0, 1
                )
        d_alpha = ti.Vector([0.0] * _STRIP)
        loss = 0.0
        for channel in range(3):
            first = channel * plane + (top + SSIM_RADIUS) * pitch + column + SSIM_RADIUS
            xs = ti.Vector([pictures[first + k * pitch] for k in ti.static(range(_STRIP))])
            ys = ti.Vector(
                [pictures[3 * plane + first + k * pitch] for k in ti.static(range(_STRIP))]
            )
            d_ssim = _blur_down(blurred, first, pitch)
            d_ssim += 2 * xs * _blur_down(blurred, 3 * plane + first, pitch)
            d_ssim += ys * _blur_down(blurred, 6 * plane + first, pitch)
            error = xs - ys
            d_x = known * (l1 * ti.math.sign(error) + 2 * l2 * error - l_ssim * d_ssim)
            d_alpha -= d_x * terms[layout.BACKGROUND.start + channel]
            d_x *= terms[layout.GAIN.start + channel]
            for k in ti.static(range(_STRIP)):
                if top + k < height:
                    d_rgba[4 * ((top + k) * width + column) + channel] = d_x[k]
            loss += l1 * ti.abs(error).sum()
            _add_total(totals, parts, layout.SHORTFALL.start + channel, thread, -error.sum())
            _add_total(totals, parts, layout.BRIGHTNESS.start + channel, thread, xs.sum())
        for k in ti.static(range(_STRIP)):
            if top + k < height:
                d_rgba[4 * ((top + k) * width + column) + 3] = d_alpha[k]
        _add_total(totals, parts, layout.LOSS, thread, loss)


@ti.kernel
def _score(
    rgba: Floats,
    photo: Ints,
    background: Floats,
    width: int,
    height: int,
    pitch: int,
    plane: int,
    strips: int,
    pictures: Floats,
    blurred: Floats,
    start: int,
    own_top: int,
    own_end: int,
    inner_top: int,
    inner_end: int,
    margin: int,
    sums: Floats,
) -> Nothing:
    """Score a band of rows from pixel `start`, for each column of each strip.

    Squared errors count in the band's own rows, and SSIM in those of them that are inner.
    """
    for place in range(plane):
        size = ti.Struct(start=start, width=width, height=height, pitch=pitch, plane=plane)
        _lay_out(rgba, photo, background, size, place, pictures, True)
    for place in range(SSIM_RADIUS, 3 * plane - SSIM_RADIUS):
        _blur_across(pictures, plane, place, blurred)
    for thread in range(strips * width):
        top, column = thread // width * _STRIP, thread % width
        errors, alike = ti.Vector([0.0] * _STRIP), ti.Vector([0.0] * _STRIP)
        for channel in range(3):
            first = channel * plane + (top + SSIM_RADIUS) * pitch + column + SSIM_RADIUS
            ssim, _, _, _ = _ssim(blurred, first, plane, pitch)
            alike += ssim
            for k in ti.static(range(_STRIP)):
                at = first + k * pitch
                errors[k] += (pictures[at] - pictures[3 * plane + at]) ** 2
        error, counted = 0.0, 0.0
        for k in ti.static(range(_STRIP)):
            if own_top <= top + k < own_end:
                known = photo[start + (top + k) * width + column] != layout.UNKNOWN_PIXEL
                inner = (inner_top <= top + k < inner_end) & (margin <= column < width - margin)
                error += errors[k]
                counted += ti.select(known & inner, alike[k], 0.0)
        sums[thread], sums[strips * width + thread] = error, counted


class _Planes(NamedTuple):
    width: int
    height: int
    pitch: int
    plane: int
    strips: int


def _planes(height: int, width: int) -> _Planes:
    strips, pitch = -(-height // _STRIP), width + 2 * SSIM_RADIUS
    return _Planes(width, height, pitch, pitch * (strips * _STRIP + 2 * SSIM_RADIUS), strips)


def photo_loss(
    device: Device, rgba: DeviceArray, photo: DeviceArray, terms: DeviceArray
) -> tuple[DeviceArray, DeviceArray]:
    """The totals, and the loss's gradient by `rgba`, which was rendered over black."""
    size = _planes(*photo.shape)
    scratch = [device.empty((count, size.plane)) for count in (6, 12, 9)]
    parts = TOTAL_PARTS * (1 if device.is_gpu else 3 * size.strips * size.width // TOTAL_PARTS + 1)
    totals, d_rgba = device.empty((TOTAL_ROWS, parts)), device.empty(rgba.shape)
    device.launch(_photo_loss, rgba, photo, terms, *size, *scratch, totals, parts, d_rgba)
    if not device.is_gpu:
        totals = on_host(totals.host_view().reshape(TOTAL_ROWS, TOTAL_PARTS, -1).sum(axis=2))
    return totals, d_rgba


def score_sums(
    device: Device, rgba: DeviceArray, photo: DeviceArray, background: DeviceArray, margin: int
) -> list[float]:
    """Sums over the channels of the known pixels: of squared errors, and of SSIM within a margin.

    `rgba` was rendered over the background, and is clipped.
    """
    height, width = photo.shape
    band, totals = max(1, _SCORED_AT_ONCE // width), np.zeros(2)
    for top in range(0, height, band):
        end = min(top + band, height)
        first = max(top - SSIM_RADIUS, 0)
        size = _planes(min(end + SSIM_RADIUS, height) - first, width)
        scratch = [device.empty((count, size.plane)) for count in (6, 12)]
        sums = device.empty((2, size.strips * width))
        rows = [row - first for row in (top, end, margin, height - margin)]
        device.launch(
            _score, rgba, photo, background, *size, *scratch, first * width, *rows, margin, sums
        )
        totals += sums.numpy().sum(axis=1, dtype=np.float64)
    return totals.tolist()
