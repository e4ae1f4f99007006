"""Blends one splat onto one column of a tile, and differentiates that.

Each branch here is short enough to become predicated instructions, so GPU lanes stay together and
the CPU's loop over columns vectorises.
"""

import math

from rlx_splat.kernels.exponential import LEAST_EXPONENT, bounded_exp, faint_exp, lowered
from rlx_splat.kernels.language import Ref, Static, Value, compile_time, ti
from rlx_splat.kernels.splat.layout import TILE_HEIGHT, absolute_moments, moment_count
from rlx_splat.kernels.vectors import join, read_vector

_MOST_ALPHA = 0.999
_MOST_LOG_OPACITY = 80.0
_LEAST_COVER = 1e-10
_STEEPEST = 20.0  # the log of the ratio of one pixel to the next, in a column that shows
_ROWS = tuple(float(row) for row in range(TILE_HEIGHT))


def can_step(cutoff: float, blur: float) -> bool:
    """Whether the top of a column is sure not to underflow while any pixel of it shows.

    The ratios are then within the range of `bounded_exp` on all of a tile that it reaches.
    """
    if cutoff <= 0 or blur <= 0:
        return False
    farthest = math.sqrt(-2 * math.log(cutoff)) + (TILE_HEIGHT - 1) / math.sqrt(blur)
    return -0.5 * farthest**2 > LEAST_EXPONENT and farthest / math.sqrt(blur) < _STEEPEST


@compile_time
def channel_count(depth: bool) -> int:
    """What the forward accumulates: red, green and blue; for depth, z and the weight too."""
    return 5 if depth else 3


@ti.func
def column_decay(splat: Ref) -> float:
    """By how much the ratio of one pixel's Gaussian to the last falls with each row."""
    return faint_exp(lowered(-(splat.whiten.z**2)))


@ti.func
def bend(c: float) -> float:
    """The lowered log of one pixel's Gaussian over that above it, where v is 0 above."""
    return lowered(-0.5 * c * c)


@ti.func
def make_stroke(splat: Ref, decay: float, top: Ref) -> Value:
    """A splat as a row of columns takes it. `top` is the centre of their first pixel."""
    a, b, c = splat.whiten
    offset = top - splat.centre
    return ti.Struct(
        start=ti.Vector([a * offset.x, b * offset.x + c * offset.y]),  # u and v
        whiten=splat.whiten,
        log_opacity=lowered(ti.min(splat.log_opacity, _MOST_LOG_OPACITY)),
        decay=decay,
        bend=bend(c),
        features=splat.features,
        tilt=splat.tilt,
    )


@ti.func
def _alpha(stroke: Ref, q: float) -> float:
    return faint_exp(stroke.log_opacity - 0.5 * q)


@ti.func
def _footprint(stroke: Ref, x: float, variant: Static) -> Value:
    """Alpha before its clamp, down column `x` of a stroke."""
    a, b, c = stroke.whiten
    u = a * x + stroke.start.x
    v = b * x + stroke.start.y + c * ti.Vector(_ROWS)
    alpha, q, shrink = ti.Vector(_ROWS), ti.Vector(_ROWS), ti.Vector(_ROWS)
    if ti.static(variant.ray):
        flat = u * u + v * v
        ahead = 1 - stroke.tilt.x * u - stroke.tilt.y * v
        scale = 1 / ti.max(stroke.tilt.z * flat + ahead * ahead, 1e-20)
        q, shrink = ti.min(flat * scale, 1e3), ahead * scale
        for row in ti.static(range(TILE_HEIGHT)):
            alpha[row] = _alpha(stroke, q[row])
        alpha = ti.select(ahead > 0, alpha, 0.0)
    elif ti.static(variant.stepped):
        # Two exponentials serve the whole column.
        alpha[0] = _alpha(stroke, u * u + v[0] * v[0])
        ratio = bounded_exp(stroke.bend - c * v[0])
        for row in ti.static(range(1, TILE_HEIGHT)):
            alpha[row] = alpha[row - 1] * ratio
            ratio *= stroke.decay
    else:
        for row in ti.static(range(TILE_HEIGHT)):
            alpha[row] = _alpha(stroke, u * u + v[row] ** 2)
    return ti.Struct(alpha=alpha, u=u, v=v, q=q, shrink=shrink)


@ti.func
def _in_picture(pixel: Ref, settings: Ref) -> Value:
    """1 for each pixel of the column from `pixel` that is in the picture, and 0 for the rest."""
    inside = (pixel.x < settings.size.x) & (pixel.y + ti.Vector(_ROWS) < settings.size.y)
    return ti.select(inside, 1.0, 0.0)


@ti.func
def _light(column: Ref, settings: Ref, variant: Static) -> Value:
    """The bits of each pixel's transmittance, which order as it does. Negative at a step limit."""
    bits = ti.bit_cast(column.transmittance, ti.i32)
    if ti.static(variant.step_limit):
        bits = ti.select(column.steps < settings.step_limit, bits, -1)
    return bits


@ti.func
def any_open(column: Ref, settings: Ref, variant: Static) -> Value:
    """Whether a pixel of the column takes more splats."""
    return _light(column, settings, variant).max() >= ti.bit_cast(settings.threshold, ti.i32)


@ti.func
def _takes(column: Ref, row: Static, alpha: float, settings: Ref, variant: Static) -> Value:
    """Whether a pixel is open and alpha passes the cutoff, in one comparison."""
    cutoff = ti.bit_cast(settings.cutoff, ti.i32)
    margin = cutoff - ti.bit_cast(settings.threshold, ti.i32)
    light = _light(column, settings, variant)[row]
    return ti.min(light + margin, ti.bit_cast(alpha, ti.i32)) >= cutoff


@ti.func
def _dim(column: Ref, row: Static, alpha: float, variant: Static) -> float:
    """Dim a pixel behind a splat, and return the splat's weight."""
    weight = alpha * column.transmittance[row]
    column.transmittance[row] -= weight
    if ti.static(variant.step_limit):
        column.steps[row] += ti.select(alpha > 0, 1.0, 0.0)
    return weight


@ti.func
def start_column(pixel: Ref, settings: Ref, variant: Static) -> Value:
    """The forward's state for the column from `pixel`. `sums` has a row for each pixel."""
    return ti.Struct(
        transmittance=_in_picture(pixel, settings),
        steps=ti.Vector([0.0] * TILE_HEIGHT),
        sums=ti.Matrix([[0.0] * channel_count(variant.depth)] * TILE_HEIGHT),
    )


@ti.func
def blend(column: Ref, stroke: Ref, x: float, settings: Ref, variant: Static) -> None:
    hit = _footprint(stroke, x, variant)
    carried = join(stroke.features, 1.0)
    for row in ti.static(range(TILE_HEIGHT)):
        alpha = ti.min(hit.alpha[row], _MOST_ALPHA)
        if _takes(column, row, alpha, settings, variant):
            weight = _dim(column, row, alpha, variant)
            for k in ti.static(range(channel_count(variant.depth))):
                column.sums[row, k] += weight * carried[k]


@ti.func
def finish_pixel(column: Ref, row: Static, background: Ref, variant: Static) -> Value:
    """A pixel's RGBA, and its expected depth."""
    sums, left = column.sums[row, :], column.transmittance[row]
    depth = 0.0
    if ti.static(variant.depth):
        depth = sums[3] / ti.max(sums[4], _LEAST_COVER)  # the weights sum to 1 - T, more exactly
    return join(sums[:3] + left * background, 1 - left), depth


@ti.func
def empty_backward(pixel: Ref, settings: Ref, variant: Static) -> Value:
    return ti.Struct(
        transmittance=_in_picture(pixel, settings),
        steps=ti.Vector([0.0] * TILE_HEIGHT),
        behind=ti.Vector([0.0] * TILE_HEIGHT),
        seeds=ti.Matrix([[0.0] * (4 if ti.static(variant.depth) else 3)] * TILE_HEIGHT),
    )


@ti.func
def _clipped(seed: Ref, settings: Ref) -> Value:
    """With no limit, a NaN is kept: a loss that has diverged must not look healthy."""
    limit = settings.gradient_clip
    return ti.select(limit > 0, ti.math.clamp(seed, -limit, limit), seed)


@ti.func
def start_backward(
    d_background: Ref,
    rgba: Ref,
    depth: Ref,
    d_rgba: Ref,
    d_depth: Ref,
    pixel: Ref,
    settings: Ref,
    variant: Static,
) -> Value:
    """The backward's state for the column from `pixel`. It also adds to `d_background`.

    The backward runs front to back, as the forward does. `seeds` is the gradient of each
    feature's sum. `behind` is the part of the pixel that is yet to be blended, dotted with the
    pixel's gradient: dimming the light behind a splat changes the loss in proportion to it.
    """
    column = empty_backward(pixel, settings, variant)
    for row in ti.static(range(TILE_HEIGHT)):
        if column.transmittance[row] > 0:
            index = (pixel.y + row) * settings.size.x + pixel.x
            result = read_vector(rgba, 4 * index, 4)
            seed = _clipped(read_vector(d_rgba, 4 * index, 4), settings)
            left = 1 - result.w
            d_background += left * seed.xyz
            column.behind[row] = seed.xyz.dot(result.xyz) - seed.w * left
            for k in ti.static(range(3)):
                column.seeds[row, k] = seed[k]
            if ti.static(variant.depth):
                d_z = _clipped(d_depth[index], settings) / ti.max(result.w, _LEAST_COVER)
                column.seeds[row, 3] = d_z
                column.behind[row] += d_z * depth[index]
    return column


@ti.func
def _set_shape_moments(moments: Ref, g: Ref, stroke: Ref, hit: Ref, variant: Static) -> None:
    """`g` is the gradient of log alpha, down the column."""
    a, b, c = stroke.whiten
    moments[0] = g.sum()
    if ti.static(variant.ray):
        u, v = hit.u * hit.shrink, hit.v * hit.shrink
        gu, gv, gw = g * u, g * v, -g * hit.q
        moments[1], moments[2], moments[9] = gu.sum(), gv.sum(), gw.sum()
        moments[3], moments[4], moments[5] = gu.dot(u), gu.dot(v), gv.dot(v)
        moments[10], moments[11], moments[12] = gw.dot(u), gw.dot(v), -gw.dot(hit.q)
    else:
        # u is the same down the column, and v rises by c with each row.
        first, second, v = g[1], g[1], hit.v[0]
        for row in ti.static(range(2, TILE_HEIGHT)):
            first, second = first + row * g[row], second + row * row * g[row]
        first, second = c * first, c * c * second
        moments[1], moments[2] = hit.u * moments[0], v * moments[0] + first
        moments[3], moments[4] = hit.u * moments[1], hit.u * moments[2]
        moments[5] = v * (moments[2] + first) + second
    if ti.static(variant.screen):
        pull = ti.abs(g * hit.shrink if ti.static(variant.ray) else g)
        moments[absolute_moments(variant)] = pull.dot(ti.abs(a * hit.u + b * hit.v))
        moments[absolute_moments(variant) + 1] = c * pull.dot(ti.abs(hit.v))


@ti.func
def blend_backward(column: Ref, stroke: Ref, x: float, settings: Ref, variant: Static) -> Value:
    """Step past a splat, and return the column's share of its moments."""
    hit = _footprint(stroke, x, variant)
    features = ti.static(column.seeds.m)
    moments = ti.Vector([0.0] * moment_count(variant))
    g = ti.Vector(_ROWS)
    for row in ti.static(range(TILE_HEIGHT)):
        alpha = ti.min(hit.alpha[row], _MOST_ALPHA)
        alpha = ti.select(_takes(column, row, alpha, settings, variant), alpha, 0.0)
        weight = _dim(column, row, alpha, variant)
        gain = column.seeds[row, 0] * stroke.features[0]
        for k in ti.static(range(1, features)):
            gain += column.seeds[row, k] * stroke.features[k]
        for k in ti.static(range(features)):
            moments[6 + k if ti.static(k < 3) else moments.n - 1] += weight * column.seeds[row, k]
        own = weight * gain
        g[row] = (own - alpha * column.behind[row]) / (1 - alpha)
        g[row] = ti.select(hit.alpha[row] < _MOST_ALPHA, g[row], 0.0)
        column.behind[row] -= own
    _set_shape_moments(moments, g, stroke, hit, variant)
    return moments
