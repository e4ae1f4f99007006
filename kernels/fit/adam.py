"""The projection's backward and a step of Adam in one kernel, so gradients never reach memory."""

from typing import NamedTuple

from rlx_splat.kernels import lanes
from rlx_splat.kernels.arrays import DeviceArray
from rlx_splat.kernels.device import Device
from rlx_splat.kernels.fit.layout import (
    LOGIT,
    MOMENTUM,
    PARAMETERS,
    PULL,
    SEEN,
    SKIPPED,
    STALLED,
    VARIANCE,
)
from rlx_splat.kernels.language import Floats, Ints, Nothing, Ref, Static, Value, Words, ti
from rlx_splat.kernels.splat import harmonics, projection, projection_backward, view
from rlx_splat.kernels.splat.layout import moment_count
from rlx_splat.kernels.splat.rasterizer import Moments, as_words
from rlx_splat.kernels.vectors import all_finite, join, quotient, read_vector, write_vector

_SH_COUNT = 16
_EPSILON = 1e-15
_LARGEST_GRADIENT = 1e15  # its square must be finite
_LARGEST_LOGIT = 9.0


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
def _read_planes(planes: Ref, first: Static, size: Static, index: int, count: int) -> Value:
    return ti.Vector([planes[(first + k) * count + index] for k in ti.static(range(size))])


@ti.func
def _write_planes(planes: Ref, first: Static, values: Ref, index: int, count: int) -> None:
    for k in ti.static(range(values.n)):
        planes[(first + k) * count + index] = values[k]


@ti.func
def _pick(values: Ref, first: Static, last: Static, place: int) -> float:
    """`values[place]`, which is in this range. Indexing would move the vector out of registers."""
    value = values[first]
    for k in ti.static(range(first + 1, last + 1)):
        value = ti.select(place == k, values[k], value)
    return value


@ti.func
def _move_harmonics(
    sh_coeffs: Ref, sh_steps: Ref, count: int, thread: int, team: Static, used: int, decay: float
) -> None:
    """One thread's part of a splat's row. A team's neighbours take neighbouring values."""
    index, member = quotient(thread, team), thread & team - 1
    step = _read_planes(sh_steps, 0, 3, index, count)
    if ti.abs(step).max() > 0:
        basis = harmonics.basis(_read_planes(sh_steps, 3, 3, index, count), _SH_COUNT)
        firsts = ti.static(range(0, 3 * _SH_COUNT, team))
        row = ti.Vector([sh_coeffs[index * 3 * _SH_COUNT + first + member] for first in firsts])
        for k, first in ti.static(enumerate(firsts)):
            column = first + member
            if (column >= 3) & (column < 3 * used):
                weight = _pick(basis, first // 3, (first + team - 1) // 3, column // 3)
                moved = (1 - decay) * row[k] - weight * _pick(step, 0, 2, column % 3)
                sh_coeffs[index * 3 * _SH_COUNT + column] = moved


@ti.kernel
def _descend(
    positions: Floats,
    scales: Floats,
    rotations: Floats,
    opacities: Floats,
    colors: Floats,
    sh_words: Words,
    sh_coeffs: Floats,
    count: int,
    meta: Floats,
    packed: Floats,
    shading: Static,
    variant: Static,
    moments: Floats,
    notes: Floats,
    status: Ints,
    sh_steps: Floats,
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
    largest: float,
    pull_scale: float,
    dropout: float,
    seed: int,
) -> Nothing:
    """The gradient of an SH coefficient is its basis function times that of the colour, so the
    colour's variance serves for all of them, and they keep no state: that is two thirds of Adam's
    traffic. The first loop hands each splat's colour step and direction to the second.
    """
    team = ti.static(1 if lanes.target.name == "cpu" else 16)
    moving = ti.select(status[STALLED] == 0, count, 0)
    sh_threads = moving * team
    for index in range(moving):
        camera, settings = view.read_camera(meta), view.read_settings(packed)
        splat = projection.read_splat(positions, scales, rotations, opacities, index, shading)
        sums, touched = projection_backward.read_moments(
            moments, 0, moment_count(variant), index, variant
        )
        d = projection_backward.no_gradient(shading)
        if touched:
            d_camera = ti.Vector([0.0] * view.CAMERA_GRADIENTS)
            projection_backward.project_backward(
                d,
                d_camera,
                splat,
                sums,
                colors,
                sh_words,
                index,
                camera,
                settings,
                shading,
                variant,
            )
        logit, distance, pulls, times_seen = _read_planes(notes, LOGIT, 4, index, count)
        opacity, pull = sigmoid(logit), d.screen[2:4].norm()
        seen = ti.select(pull > 0, 1.0, 0.0)
        d_logit = (d.opacity + seen * opacity_penalty) * opacity * (1 - opacity)
        gradient = join(d.position * distance, d.scale, d.rotation, d_logit, d.colour)
        sh_step = ti.Vector([0.0] * 3)
        if all_finite(join(gradient, pull)) & (ti.abs(gradient).max() < _LARGEST_GRADIENT):
            momentum = beta1 * _read_planes(notes, MOMENTUM, PARAMETERS, index, count)
            momentum += (1 - beta1) * gradient
            momentum = ti.select(ti.abs(momentum) < 1e-25, 0.0, momentum)  # denormals are slow
            variance = beta2 * _read_planes(notes, VARIANCE, PARAMETERS, index, count)
            variance = ti.max(variance + (1 - beta2) * gradient * gradient, _EPSILON**2)
            over_deviation = ti.rsqrt(variance)
            step = momentum * over_deviation
            log_scale = ti.math.clamp(
                splat.log_scale - scale_rate * step[3:6],
                ti.log(smallest * distance),
                ti.log(largest * distance),
            )
            rotation = splat.rotation - rotation_rate * step[6:10]
            logit = ti.math.clamp(logit - opacity_rate * step[10], -_LARGEST_LOGIT, _LARGEST_LOGIT)
            color = read_vector(colors, 3 * index, 3) - color_rate * step[11:14]
            sh_step = sh_rate * over_deviation[11:14] * d.colour
            _write_planes(notes, MOMENTUM, momentum, index, count)
            _write_planes(notes, VARIANCE, variance, index, count)
            notes[LOGIT * count + index] = logit
            notes[PULL * count + index] = pulls + pull * pull_scale
            notes[SEEN * count + index] = times_seen + seen
            write_vector(
                positions, 3 * index, splat.position - position_rate * distance * step[0:3]
            )
            write_vector(scales, 3 * index, log_scale)
            write_vector(rotations, 4 * index, rotation.normalized())
            write_vector(colors, 3 * index, color)
        else:
            ti.atomic_add(status[SKIPPED], 1)
        opacities[index] = ti.select(_uniform(index, seed) < dropout, 0.0, sigmoid(logit))
        if ti.static(shading.stored > 1):
            direction, _ = projection.view_direction(splat.position, camera)
            _write_planes(sh_steps, 0, join(sh_step, direction), index, count)

    if ti.static(shading.stored > 1):
        for thread in range(sh_threads):
            _move_harmonics(sh_coeffs, sh_steps, count, thread, team, sh_used, sh_decay)


class Schedule(NamedTuple):
    """What steers one step. The rates include Adam's bias correction."""

    sh_used: int
    position_rate: float
    scale_rate: float
    rotation_rate: float
    opacity_rate: float
    color_rate: float
    sh_rate: float
    sh_decay: float
    beta1: float
    beta2: float
    opacity_penalty: float
    smallest: float  # a splat's size, over its distance
    largest: float
    pull_scale: float
    dropout: float  # the share of splats to hide from the next step
    seed: int


def descend(
    device: Device, moments: Moments, notes: DeviceArray, status: DeviceArray, schedule: Schedule
) -> None:
    """Move the splats that were rendered, in place, unless the fit has stalled.

    Their opacities are derived from the logits in `notes`. A splat whose gradient is not finite is
    counted in `status`, and left as it is.
    """
    frame, setup = moments.frame, moments.frame.setup
    sh_steps = device.empty((6, setup.count))
    device.launch(
        _descend,
        *(*as_words(frame.arrays, setup), frame.arrays[5], setup.count, frame.meta, setup.packed),
        *(setup.shading, moments.variant, moments.sums, notes, status, sh_steps, *schedule),
    )
