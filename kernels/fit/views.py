"""Setting up a step's view, and learning its exposure. All takes scalars, so nothing is copied."""

from rlx_splat.kernels.fit import layout
from rlx_splat.kernels.language import Floats, Ints, Nothing, Ref, Value, ti
from rlx_splat.kernels.splat.layout import ENTRIES_LOW, lists_fit
from rlx_splat.kernels.vectors import all_finite, read_vector, write_vector
from rlx_splat.meta import META_SIZE, PINHOLE

_LARGEST_RATIO = 3.0  # of a photo's brightness to the render's


@ti.func
def unpack_pixel(word: int) -> Value:
    return ti.cast((word >> ti.Vector([0, 8, 16, 24])) & 255, ti.f32)


@ti.kernel
def shrink_photo(
    photo: Ints, pitch: int, factor: int, small: Ints, width: int, height: int
) -> Nothing:
    """Average squares of pixels. A square with any unknown pixel is unknown."""
    for index in range(width * height):
        row = index // width
        corner = (row * pitch + index - row * width) * factor
        total = ti.Vector([0.0] * 4)
        unknown = False
        for y in range(factor):
            for x in range(factor):
                word = photo[corner + y * pitch + x]
                total += unpack_pixel(word)
                unknown |= word == layout.UNKNOWN_PIXEL
        mean = ti.cast(total / (factor * factor) + 0.5, ti.i32)
        packed = mean.x | mean.y << 8 | mean.z << 16 | mean.w << 24
        small[index] = ti.select(unknown, layout.UNKNOWN_PIXEL, packed)


@ti.kernel
def begin_step(
    cameras: Floats,
    exposures: Floats,
    neighbours: Ints,
    view: int,
    shrink: int,
    handed_over: float,
    slack: float,
    red: float,
    green: float,
    blue: float,
    l1: float,
    l2: float,
    ssim: float,
    meta: Floats,
    terms: Floats,
) -> Nothing:
    """Fill the render's `meta` and the loss's `terms`.

    A view's row of `exposures` holds how much brighter its photo is than the scene, and then what
    it should keep of that. What its neighbours share beyond that is left for the scene to learn.
    If it keeps nothing, so is its own departure from them, up to `slack`.
    """
    for k in range(META_SIZE):
        in_pixels = PINHOLE.start <= k < PINHOLE.stop
        meta[k] = cameras[view * META_SIZE + k] / ti.select(in_pixels, shrink, 1)
        if k == 0:
            shared = ti.Vector([0.0] * 3)
            for other in range(layout.NEIGHBOURS):
                shared += read_vector(
                    exposures, 6 * neighbours[view * layout.NEIGHBOURS + other], 3
                )
            own = read_vector(exposures, 6 * view, 3)
            kept = read_vector(exposures, 6 * view + 3, 3)
            shared /= layout.NEIGHBOURS
            shared += ti.select(kept == 0, ti.math.clamp(own - shared, -slack, slack), 0.0)
            gain = ti.exp(own - handed_over * (shared - kept))
            write_vector(terms, layout.BACKGROUND.start, ti.Vector([red, green, blue]))
            write_vector(terms, layout.GAIN.start, gain)
            write_vector(terms, layout.WEIGHTS.start, ti.Vector([l1, l2, ssim]))


@ti.func
def _total(totals: Ref, row: int) -> float:
    total = 0.0
    for part in range(layout.TOTAL_PARTS):
        total += totals[row * layout.TOTAL_PARTS + part]
    return total


@ti.kernel
def end_step(
    bins: Ints,
    capacity: int,
    status: Ints,
    totals: Floats,
    terms: Floats,
    losses: Floats,
    step: int,
    exposures: Floats,
    view: int,
    rate: float,
) -> Nothing:
    """Stall the fit if the render's lists did not fit.

    If it goes on, record the loss, and learn how much brighter the photo is than the scene, as a
    logarithm.
    """
    for channel in range(4):
        if status[layout.STALLED] == 0:
            if not lists_fit(bins, capacity):
                status[layout.STALLED] = step + 1
            elif channel == 3:
                status[layout.ENTRIES] = ti.max(status[layout.ENTRIES], bins[ENTRIES_LOW])
                losses[step] = _total(totals, layout.LOSS)
            else:
                brightness = _total(totals, layout.BRIGHTNESS.start + channel)
                shortfall = _total(totals, layout.SHORTFALL.start + channel)
                if all_finite(ti.Vector([brightness, shortfall])) & (brightness > 1):
                    ratio = terms[layout.GAIN.start + channel] * (1 + shortfall / brightness)
                    seen = ti.log(ti.math.clamp(ratio, 1 / _LARGEST_RATIO, _LARGEST_RATIO))
                    exposures[6 * view + channel] += rate * (seen - exposures[6 * view + channel])
