"""L1, L2 and SSIM between a render and a photo, with the gradient, in one launch.

SSIM's window is blurred across and then down, forward and again backward. The pictures lie in
planes with a border of zeros, so no tap is tested.
"""

import numpy as np

from rlx_splat.kernels import lanes
from rlx_splat.kernels.arrays import DeviceArray
from rlx_splat.kernels.device import Device
from rlx_splat.kernels.fit import layout
from rlx_splat.kernels.fit.layout import SSIM_C1, SSIM_C2, SSIM_RADIUS, TOTAL_PARTS, TOTAL_ROWS
from rlx_splat.kernels.fit.views import unpack_pixel
from rlx_splat.kernels.language import Floats, Ints, Nothing, Ref, Value, ti
from rlx_splat.kernels.vectors import read_vector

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
def _add_total(totals: Ref, row: int, thread: int, value: float) -> None:
    part = thread
    if ti.static(lanes.target.name == "cpu"):
        part = thread >> 7  # a core runs neighbouring threads, and should keep its cache line
    ti.atomic_add(totals[row * TOTAL_PARTS + (part & (TOTAL_PARTS - 1))], value)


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
    d_rgba: Floats,
) -> Nothing:
    # On CUDA, bounds that are worked out between the loops would each cost a launch.
    places, across = ti.max(plane, TOTAL_ROWS * TOTAL_PARTS), 3 * plane - SSIM_RADIUS
    columns, channel_columns = strips * width, 3 * strips * width

    # The render x and the photo y, over the background.
    for place in range(places):
        row = place // pitch - SSIM_RADIUS
        column = place % pitch - SSIM_RADIUS
        x, y = ti.Vector([0.0] * 3), ti.Vector([0.0] * 3)
        if (0 <= row < height) & (0 <= column < width):
            word = photo[row * width + column]
            if word != layout.UNKNOWN_PIXEL:
                background = read_vector(terms, layout.BACKGROUND.start, 3)
                drawn = read_vector(rgba, 4 * (row * width + column), 4)
                taken = unpack_pixel(word) * (1 / 255)
                x = read_vector(terms, layout.GAIN.start, 3) * drawn.xyz
                x += (1 - drawn.w) * background
                y = taken.xyz + (1 - taken.w) * background
        elif place < plane:
            for k in range(9):
                slopes[k * plane + place] = 0.0
        if place < plane:
            for channel in ti.static(range(3)):
                pictures[channel * plane + place] = x[channel]
                pictures[(3 + channel) * plane + place] = y[channel]
        if place < TOTAL_ROWS * TOTAL_PARTS:
            totals[place] = 0.0

    # x, y, x^2 + y^2 and x y, blurred across.
    for place in range(SSIM_RADIUS, across):
        sums = ti.Vector([0.0] * 4)
        for k in ti.static(range(len(_TAPS))):
            a = pictures[place + (k - SSIM_RADIUS)]
            b = pictures[3 * plane + place + (k - SSIM_RADIUS)]
            sums += _TAPS[k] * ti.Vector([a, b, a * a + b * b, a * b])
        for k in ti.static(range(4)):
            blurred[3 * k * plane + place] = sums[k]

    # SSIM, and its slopes by the blurred x, x^2 + y^2 and x y.
    for thread in range(channel_columns):
        strip = thread // width
        channel = strip // strips
        top = (strip - channel * strips) * _STRIP
        first = channel * plane + (top + SSIM_RADIUS) * pitch + thread % width + SSIM_RADIUS
        mean_x = _blur_down(blurred, first, pitch)
        mean_y = _blur_down(blurred, 3 * plane + first, pitch)
        squares, product = mean_x * mean_x + mean_y * mean_y, mean_x * mean_y
        light = 2 * product + SSIM_C1
        structure = 2 * (_blur_down(blurred, 9 * plane + first, pitch) - product) + SSIM_C2
        over_light = 1 / (squares + SSIM_C1)
        over_spread = 1 / (_blur_down(blurred, 6 * plane + first, pitch) - squares + SSIM_C2)
        ssim = light * structure * over_light * over_spread
        by_mean = 2 * mean_y * (structure - light) * over_light * over_spread
        by_mean -= 2 * mean_x * ssim * (over_light - over_spread)
        by_squares, by_product = -ssim * over_spread, 2 * light * over_light * over_spread
        unlike = 0.0
        for k in ti.static(range(_STRIP)):
            if top + k < height:
                unlike += 1 - ssim[k]
                slopes[first + k * pitch] = by_mean[k]
                slopes[3 * plane + first + k * pitch] = by_squares[k]
                slopes[6 * plane + first + k * pitch] = by_product[k]
        weight = terms[layout.WEIGHTS.start + 2] / (3.0 * width * height)
        _add_total(totals, layout.LOSS, thread, weight * unlike)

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
            _add_total(totals, layout.SHORTFALL.start + channel, thread, -error.sum())
            _add_total(totals, layout.BRIGHTNESS.start + channel, thread, xs.sum())
        for k in ti.static(range(_STRIP)):
            if top + k < height:
                d_rgba[4 * ((top + k) * width + column) + 3] = d_alpha[k]
        _add_total(totals, layout.LOSS, thread, loss)


def photo_loss(
    device: Device, rgba: DeviceArray, photo: DeviceArray, terms: DeviceArray
) -> tuple[DeviceArray, DeviceArray]:
    """The totals, and the loss's gradient by `rgba`, which was rendered over black."""
    height, width = photo.shape
    strips, pitch = -(-height // _STRIP), width + 2 * SSIM_RADIUS
    plane = pitch * (strips * _STRIP + 2 * SSIM_RADIUS)
    scratch = [device.empty((count, plane)) for count in (6, 12, 9)]
    totals, d_rgba = device.empty((TOTAL_ROWS, TOTAL_PARTS)), device.empty(rgba.shape)
    sizes = width, height, pitch, plane, strips
    device.launch(_photo_loss, rgba, photo, terms, *sizes, *scratch, totals, d_rgba)
    return totals, d_rgba
