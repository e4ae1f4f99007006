"""One step of Adam on every splat, in place."""

from rlx_splat.kernels import lanes
from rlx_splat.kernels.fit.layout import (
    DISTANCE,
    LOGIT,
    MOMENTUM,
    PARAMETERS,
    PULL,
    SEEN,
    VARIANCE,
)
from rlx_splat.kernels.language import Floats, Ints, Nothing, Ref, Static, Value, ti
from rlx_splat.kernels.vectors import all_finite, join, read_vector, write_vector

_EPSILON = 1e-15
_LARGEST_GRADIENT = 1e15  # its square must be finite
_LARGEST_LOGIT = 9.0
_LARGEST_SIZE = 0.5  # a splat's standard deviation, over its distance


@ti.func
def _uniform(index: int, seed: int) -> float:
    """A number in [0, 1) that depends on the arguments alone, so a resumed fit repeats it."""
    bits = ti.cast(index, ti.u32) * ti.u32(0x9E3779B1) + ti.cast(seed, ti.u32)
    bits = (bits ^ (bits >> 16)) * ti.u32(0x7FEB352D)
    bits = (bits ^ (bits >> 15)) * ti.u32(0x846CA68B)
    return ti.cast(bits >> 8, ti.f32) * 2.0**-24


@ti.func
def sigmoid(logit: float) -> float:
    return 1 / (1 + ti.exp(-logit))


@ti.func
def _read_planes(notes: Ref, first: Static, index: int, count: int) -> Value:
    return ti.Vector([notes[(first + k) * count + index] for k in ti.static(range(PARAMETERS))])


@ti.kernel
def update(
    positions: Floats,
    scales: Floats,
    rotations: Floats,
    opacities: Floats,
    colors: Floats,
    sh_coeffs: Floats,
    d_positions: Floats,
    d_scales: Floats,
    d_rotations: Floats,
    d_opacities: Floats,
    d_colors: Floats,
    d_sh_coeffs: Floats,
    d_screen: Floats,
    notes: Floats,
    skipped: Ints,
    count: int,
    sh_count: Static,
    sh_used: int,
    position_rate: float,
    scale_rate: float,
    rotation_rate: float,
    opacity_rate: float,
    color_rate: float,
    sh_rate: float,
    sh_decay: float,
    beta1: float,
    beta2: float,
    opacity_penalty: float,
    smallest: float,
    pull_scale: float,
    dropout: float,
    seed: int,
) -> Nothing:
    """Rates include Adam's bias correction. `smallest` is a size over a splat's distance.

    `opacities` is derived from the logits, with a random share hidden from the next step. A splat
    whose gradient is not finite is counted in `skipped`, and left as it is.

    The gradient of an SH coefficient is its basis function times that of the colour, so the
    colour's variance serves for all of them, and they keep no state: that is two thirds of Adam's
    traffic. Each channel's step size is handed to the second loop in `d_colors`.
    """
    for index in range(count):
        logit, distance = notes[LOGIT * count + index], notes[DISTANCE * count + index]
        opacity = sigmoid(logit)
        pull = read_vector(d_screen, 4 * index + 2, 2).norm()
        seen = ti.select(pull > 0, 1.0, 0.0)
        gradient = join(
            read_vector(d_positions, 3 * index, 3) * distance,
            read_vector(d_scales, 3 * index, 3),
            read_vector(d_rotations, 4 * index, 4),
            (d_opacities[index] + seen * opacity_penalty) * opacity * (1 - opacity),
            read_vector(d_colors, 3 * index, 3),
        )
        sh_step = ti.Vector([0.0] * 3)
        if all_finite(join(gradient, pull)) & (ti.abs(gradient).max() < _LARGEST_GRADIENT):
            momentum = beta1 * _read_planes(notes, MOMENTUM, index, count) + (1 - beta1) * gradient
            momentum = ti.select(ti.abs(momentum) < 1e-25, 0.0, momentum)  # denormals are slow
            variance = beta2 * _read_planes(notes, VARIANCE, index, count)
            variance = ti.max(variance + (1 - beta2) * gradient * gradient, _EPSILON**2)
            over_deviation = ti.rsqrt(variance)
            step = momentum * over_deviation
            position = read_vector(positions, 3 * index, 3) - position_rate * distance * step[0:3]
            log_scale = ti.math.clamp(
                read_vector(scales, 3 * index, 3) - scale_rate * step[3:6],
                ti.log(smallest * distance),
                ti.log(_LARGEST_SIZE * distance),
            )
            rotation = read_vector(rotations, 4 * index, 4) - rotation_rate * step[6:10]
            logit = ti.math.clamp(logit - opacity_rate * step[10], -_LARGEST_LOGIT, _LARGEST_LOGIT)
            color = read_vector(colors, 3 * index, 3) - color_rate * step[11:14]
            sh_step = seen * sh_rate * over_deviation[11:14]
            if seen != 0:
                notes[PULL * count + index] += pull * pull_scale
                notes[SEEN * count + index] += 1
            for k in ti.static(range(PARAMETERS)):
                notes[(MOMENTUM + k) * count + index] = momentum[k]
                notes[(VARIANCE + k) * count + index] = variance[k]
            notes[LOGIT * count + index] = logit
            write_vector(positions, 3 * index, position)
            write_vector(scales, 3 * index, log_scale)
            write_vector(rotations, 4 * index, rotation.normalized())
            write_vector(colors, 3 * index, color)
        else:
            ti.atomic_add(skipped[0], 1)
        opacities[index] = ti.select(_uniform(index, seed) < dropout, 0.0, sigmoid(logit))
        if ti.static(sh_count > 1):
            write_vector(d_colors, 3 * index, sh_step)

    if ti.static(sh_count > 1):
        # A GPU's neighbouring threads take neighbouring values; a CPU's thread takes a splat.
        row = ti.static(3 * sh_count)
        threads = ti.static(1 if lanes.target.name == "cpu" else 12)
        for thread in range(count * threads):
            index = thread // threads
            column = thread - index * threads
            while column < 3 * sh_used:
                size = d_colors[3 * index + column % 3]
                if (size != 0) & (column >= 3):
                    at = index * row + column
                    sh_coeffs[at] = (1 - sh_decay) * sh_coeffs[at] - size * d_sh_coeffs[at]
                column += threads
