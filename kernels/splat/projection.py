"""From a splat in the world to its record on the screen."""

from typing import NamedTuple

from rlx_splat.kernels.language import Ref, Static, Value, ti
from rlx_splat.kernels.splat import coverage, harmonics
from rlx_splat.kernels.splat.view import LEAST_BLUR
from rlx_splat.kernels.vectors import all_finite, join, read_pairs, read_vector

_JACOBIAN_MARGIN = 0.15
_TINY_BITS = 70 << 23  # 2 ** -57, whose square is still a normal float
_LARGEST_LOG_SCALE = 25.0  # variances overflow beyond this; such a splat covers everything evenly


class Shading(NamedTuple):
    """The choices that projection is compiled for."""

    ray: bool
    stored: int  # SH coefficients for each channel in the array; with none, colours are not clamped
    used: int
    base: bool  # whether there is an array of base colours; if not, they are grey
    linear: bool  # whether `scales` holds standard deviations, and not their logs

    @property
    def paired(self) -> bool:
        """Whether the SH array is passed as 64-bit words."""
        return self.stored in (4, 16)


@ti.func
def read_splat(
    positions: Ref, scales: Ref, rotations: Ref, opacities: Ref, index: int, shading: Static
) -> Value:
    """`scale_slope` is the derivative of the log scale by what is stored."""
    scale, slope = read_vector(scales, 3 * index, 3), ti.Vector([1.0, 1.0, 1.0])
    if ti.static(shading.linear):
        # In bits, so that a NaN stays one.
        size = ti.bit_cast(ti.max(ti.bit_cast(scale, ti.i32) & 2**31 - 1, _TINY_BITS), ti.f32)
        scale, slope = ti.log(size), scale / size / size
    return ti.Struct(
        position=read_vector(positions, 3 * index, 3),
        log_scale=scale,
        scale_slope=slope,
        rotation=read_vector(rotations, 4 * index, 4),
        opacity=opacities[index],
    )


@ti.func
def rotation_matrix(unit: Ref) -> Value:
    w, x, y, z = unit
    return ti.Matrix(
        [
            [1 - 2 * (y * y + z * z), 2 * (x * y - w * z), 2 * (x * z + w * y)],
            [2 * (x * y + w * z), 1 - 2 * (x * x + z * z), 2 * (y * z - w * x)],
            [2 * (x * z - w * y), 2 * (y * z + w * x), 1 - 2 * (x * x + y * y)],
        ]
    )


@ti.func
def shape_in_world(splat: Ref, settings: Ref) -> Value:
    """The splat's axes, as columns as long as its standard deviations."""
    largest = ti.abs(splat.rotation).max()
    unit = splat.rotation * (1 / largest)  # its square can neither overflow nor vanish
    length = unit.norm()
    unit *= 1 / length
    shortest = splat.log_scale.max() - settings.log_anisotropy
    log_scale = ti.max(splat.log_scale, shortest) + settings.log_radius_scale
    deviation = ti.exp(ti.min(log_scale, _LARGEST_LOG_SCALE))
    return ti.Struct(
        axes=rotation_matrix(unit) * ti.Matrix.rows([deviation, deviation, deviation]),
        unit=unit,
        length=length * largest,
        shortest=shortest,
    )


@ti.func
def flatten(point: Ref, axes: Ref, camera: Ref, settings: Ref, ray: Static) -> Value:
    """Project a splat whose centre and axes are in the camera's frame.

    `across` and `down` are the rows of the Jacobian times the axes, so that their dot products
    are the covariance on the screen; `first` and `second` are the same rows, whitened.
    """
    slope = point.xy / point.z
    held = slope
    if ti.static(not ray):
        low = (-_JACOBIAN_MARGIN * settings.size - camera.principal) / camera.focal
        high = ((1 + _JACOBIAN_MARGIN) * settings.size - camera.principal) / camera.focal
        held = ti.min(ti.max(slope, low), high)
    zoom = camera.focal / point.z
    forward = axes[2, :]
    across = zoom.x * (axes[0, :] - held.x * forward)
    down = zoom.y * (axes[1, :] - held.y * forward)
    # Gram-Schmidt gives the covariance's Cholesky factor with no determinant to cancel.
    blur = LEAST_BLUR if ti.static(ray) else settings.blur
    variance = across.norm_sqr() + blur
    shear = across.dot(down) / variance
    rest = down - shear * across
    a, c = ti.rsqrt(variance), ti.rsqrt(rest.norm_sqr() + blur * (1 + shear * shear))
    first, second = a * across, c * rest
    normal = first.cross(second)
    return ti.Struct(
        slope=slope,
        held=held,
        zoom=zoom,
        across=across,
        down=down,
        whiten=ti.Vector([a, -c * shear, c]),
        first=first,
        second=second,
        normal=normal,  # its squared length is det before / det after the blur
        tilt=ti.Vector([forward.dot(first), forward.dot(second), forward.dot(normal)]) / point.z,
    )


@ti.func
def _outside_frustum(point: Ref, axes: Ref, q: float, camera: Ref, settings: Ref) -> Value:
    """Whether the ellipsoid of this q lies wholly beyond one of the picture's edges."""
    outside = False
    for axis, side in ti.static([(0, 0), (0, 1), (1, 0), (1, 1)]):
        edge = (side * settings.size[axis] - camera.principal[axis]) / camera.focal[axis]
        beyond = (2 * side - 1) * (point[axis] - edge * point.z)
        outside |= beyond > ti.sqrt(q) * (axes[axis, :] - edge * axes[2, :]).norm()
    return outside


@ti.func
def view_direction(position: Ref, camera: Ref) -> Value:
    offset = position - camera.eye
    nearness = ti.rsqrt(offset.norm_sqr())
    return offset * nearness, nearness


@ti.func
def read_base(colors: Ref, index: int, shading: Static) -> Value:
    return read_vector(colors, 3 * index, 3) if ti.static(shading.base) else ti.Vector([0.5] * 3)


@ti.func
def read_harmonics(sh_coeffs: Ref, index: int, shading: Static) -> Value:
    """The coefficients that are used, or one zero if there are none."""
    coefficients = ti.Vector([0.0] * ti.static(max(3 * shading.used, 1)))
    if ti.static(shading.paired):
        coefficients = read_pairs(sh_coeffs, index * (3 * shading.stored // 2), coefficients.n)
    elif ti.static(shading.stored):
        coefficients = read_vector(sh_coeffs, index * (3 * shading.stored), coefficients.n)
    return coefficients


@ti.func
def shade(position: Ref, camera: Ref, base: Ref, coefficients: Ref) -> Value:
    """The colour, before it is clamped."""
    colour = base
    if ti.static(coefficients.n > 1):
        direction, _ = view_direction(position, camera)
        basis = harmonics.basis(direction, coefficients.n // 3)
        for k in ti.static(range(coefficients.n)):
            colour[k % 3] += basis[k // 3] * coefficients[k]
    return colour


@ti.func
def add_colour(
    record: Ref,
    box: Ref,
    splat: Ref,
    colors: Ref,
    sh_coeffs: Ref,
    index: int,
    camera: Ref,
    shading: Static,
) -> None:
    """Finish the record of a splat that has a box. One of no finite colour loses its box."""
    base = read_base(colors, index, shading)
    coefficients = read_harmonics(sh_coeffs, index, shading)
    colour = shade(splat.position, camera, base, coefficients)
    box = ti.select(all_finite(colour), box, 0)
    clamped = ti.max(colour, 0.0) if ti.static(shading.stored) else colour
    record.features = join(clamped, record.features.w)


@ti.func
def project(splat: Ref, camera: Ref, settings: Ref, shading: Static) -> Value:
    """The splat's record but for its colour, its box of bins (0 if not drawn), and its sort key."""
    point = camera.turn @ splat.position + camera.shift
    record = ti.Struct(
        centre=point.xy / point.z * camera.focal + camera.principal,
        whiten=ti.Vector([0.0, 0.0, 0.0]),
        log_opacity=0.0,
        features=ti.Vector([0.0, 0.0, 0.0, point.z]),
        tilt=ti.Vector([0.0, 0.0, 0.0]),
    )
    box = 0
    if (
        all_finite(join(point, splat.log_scale, splat.rotation, splat.opacity))
        & (ti.abs(splat.rotation).max() > 1e-37)
        & (splat.opacity >= settings.cutoff)
        & (camera.near <= point.z)
        & (point.z <= camera.far)
    ):
        axes = camera.turn @ shape_in_world(splat, settings).axes
        flat = flatten(point, axes, camera, settings, shading.ray)
        record.whiten = flat.whiten
        dimming = ti.select(settings.antialiased != 0, flat.normal.norm(), 1.0)
        opacity = splat.opacity * dimming
        record.log_opacity = ti.log(ti.max(opacity, settings.cutoff))
        drawn = opacity >= settings.cutoff
        if ti.static(shading.ray):
            record.tilt = ti.Vector([flat.tilt.x, flat.tilt.y, flat.tilt.z**2])
            q = coverage.visible_q(record, settings)
            drawn &= not _outside_frustum(point, axes, q, camera, settings)
        if drawn & all_finite(join(record.centre, record.whiten, record.tilt)):
            box = coverage.bounding_box(record, settings, shading.ray)
    key = point.z
    if ti.static(shading.ray):
        key = point.norm_sqr()
    return record, box, ti.bit_cast(key, ti.i32)  # positive floats order as their bits do
