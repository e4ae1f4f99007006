"""From the moments of a splat's gradient on the screen to the gradients of the splat and camera."""

from rlx_splat.kernels.language import Ref, Static, Value, ti
from rlx_splat.kernels.splat import harmonics, projection
from rlx_splat.kernels.splat.layout import absolute_moments, moment_count, moments_place
from rlx_splat.kernels.vectors import join, read_vector


@ti.func
def _unwhiten(flat: Ref, first: Ref, second: Ref) -> Value:
    """Carry gradients of the two whitened coordinates back to the screen's x and y."""
    a, b, c = flat.whiten
    return a * first + b * second, c * second


@ti.func
def _through_jacobian(flat: Ref, across: Ref, down: Ref) -> Value:
    x, y = flat.zoom.x * across, flat.zoom.y * down
    return x, y, -flat.held.x * x - flat.held.y * y


@ti.func
def _ewa_backward(moments: Ref, flat: Ref, point: Ref, axes: Ref, settings: Ref) -> Value:
    """The gradients of the centre and the axes, in the camera's frame."""
    d_first = moments[3] * flat.first + moments[4] * flat.second
    d_second = moments[4] * flat.first + moments[5] * flat.second
    if settings.antialiased != 0:
        dual = flat.normal / flat.normal.norm_sqr()
        d_first += moments[0] * (flat.second.cross(dual) - flat.first)
        d_second += moments[0] * (dual.cross(flat.first) - flat.second)
    d_across, d_down = _unwhiten(flat, d_first, d_second)
    d_x, d_y, d_z = _through_jacobian(flat, d_across, d_down)
    d_column, d_row = _unwhiten(flat, moments[1], moments[2])
    d_held = -ti.Vector([d_x.dot(axes[2, :]), d_y.dot(axes[2, :])])
    d_plane = flat.zoom * ti.Vector([d_column, d_row])
    d_plane += ti.select(flat.held == flat.slope, d_held, 0.0) / point.z
    d_zoom = d_across.dot(flat.across) + d_down.dot(flat.down)
    d_depth = -d_plane.dot(flat.slope) - d_zoom / point.z
    return ti.Vector([d_plane.x, d_plane.y, d_depth]), ti.Matrix.rows([d_x, d_y, d_z])


@ti.func
def _ray_backward(moments: Ref, flat: Ref, point: Ref) -> Value:
    """As `_ewa_backward`. The ray's nearest point may be held still, as q is least there."""
    third = flat.tilt.z * flat.normal
    d_first = moments[3] * flat.first + moments[4] * flat.second + moments[10] * third
    d_second = moments[4] * flat.first + moments[5] * flat.second + moments[11] * third
    d_third = moments[10] * flat.first + moments[11] * flat.second + moments[12] * third
    # The centre goes through the same map as the axes, so it rides along as a fourth column.
    first = join(d_first, moments[1])
    second = join(d_second, moments[2])
    along = join(d_third, moments[9])
    across, down = _unwhiten(flat, first - flat.tilt.x * along, second - flat.tilt.y * along)
    x, y, z = _through_jacobian(flat, across, down)
    z += along / point.z
    return ti.Vector([x.w, y.w, z.w]), ti.Matrix.rows([x.xyz, y.xyz, z.xyz])


@ti.func
def _shape_backward(splat: Ref, shape: Ref, d_axes: Ref) -> Value:
    """The gradients of the log scales and the quaternion, from that of the world axes."""
    d_scale = ti.Vector([0.0, 0.0, 0.0])
    torque = ti.Vector([0.0, 0.0, 0.0])
    for k in ti.static(range(3)):
        d_scale[k] = shape.axes[:, k].dot(d_axes[:, k])
        torque += shape.axes[:, k].cross(d_axes[:, k])
    # An axis that max_anisotropy raised follows the longest one.
    raised = splat.log_scale < shape.shortest
    passed = ti.select(raised, d_scale, 0.0).sum()
    d_scale = ti.select(raised, 0.0, d_scale)
    for k in ti.static(range(3)):
        if splat.log_scale[k] == splat.log_scale.max():
            d_scale[k] += passed
            passed = 0.0
    real, imaginary = shape.unit.x, shape.unit.yzw
    turned = join(-torque.dot(imaginary), real * torque + torque.cross(imaginary))
    return d_scale, turned * (2 / shape.length)


@ti.func
def _shading_backward(
    position: Ref, d_colour: Ref, coefficients: Ref, camera: Ref, shading: Static
) -> Value:
    """The SH basis, and the gradient that the colour sends to the position."""
    direction, nearness = projection.view_direction(position, camera)
    d_position = ti.Vector([0.0, 0.0, 0.0])
    if ti.static(shading.used > 1):
        d_basis = ti.Vector([0.0] * shading.used)
        for k in ti.static(range(3, 3 * shading.used)):
            d_basis[k // 3] += coefficients[k] * d_colour[k % 3]
        d_position = harmonics.basis_gradient(direction, d_basis) * nearness
    return harmonics.basis(direction, shading.used), d_position


@ti.func
def no_gradient(shading: Static) -> Value:
    """The gradient of SH coefficient k is `basis[k] * colour`."""
    return ti.Struct(
        position=ti.Vector([0.0] * 3),
        scale=ti.Vector([0.0] * 3),
        rotation=ti.Vector([0.0] * 4),
        opacity=0.0,
        colour=ti.Vector([0.0] * 3),
        basis=ti.Vector([0.0] * ti.static(max(shading.stored, 1))),
        screen=ti.Vector([0.0] * 4),
    )


@ti.func
def read_moments(moments: Ref, origin: int, spacing: int, index: int, variant: Static) -> Value:
    """A splat's moments, and whether any pixel gave it a gradient."""
    count = ti.static(moment_count(variant))
    values = read_vector(moments, moments_place(index, origin, spacing, variant), count)
    bits = 0
    for k in ti.static(range(count)):
        bits |= ti.bit_cast(values[k], ti.i32)
    return values, bits != 0


@ti.func
def project_backward(
    gradient: Ref,
    d_camera: Ref,
    splat: Ref,
    moments: Ref,
    colors: Ref,
    sh_coeffs: Ref,
    index: int,
    camera: Ref,
    settings: Ref,
    shading: Static,
    variant: Static,
) -> None:
    """Set `gradient` for a splat that was drawn, and add its share to `d_camera`."""
    gradient.colour = moments[6:9]
    d_offset = ti.Vector([0.0] * 3)
    if ti.static(shading.stored):
        base = projection.read_base(colors, index, shading)
        coefficients = projection.read_harmonics(sh_coeffs, index, shading)
        colour = projection.shade(splat.position, camera, base, coefficients)
        gradient.colour = ti.select(colour < 0, 0.0, gradient.colour)
        basis, d_offset = _shading_backward(
            splat.position, gradient.colour, coefficients, camera, shading
        )
        for k in ti.static(range(shading.used)):
            gradient.basis[k] = basis[k]

    point = camera.turn @ splat.position + camera.shift
    shape = projection.shape_in_world(splat, settings)
    axes = camera.turn @ shape.axes
    flat = projection.flatten(point, axes, camera, settings, shading.ray)
    d_point, d_axes = ti.Vector([0.0] * 3), ti.Matrix([[0.0] * 3] * 3)
    if ti.static(shading.ray):
        d_point, d_axes = _ray_backward(moments, flat, point)
    else:
        d_point, d_axes = _ewa_backward(moments, flat, point, axes, settings)
    if ti.static(variant.depth):
        d_point.z += moments[moments.n - 1]
    if ti.static(variant.screen):
        gradient.screen[0], gradient.screen[1] = _unwhiten(flat, moments[1], moments[2])
        for k in ti.static(range(2)):
            gradient.screen[2 + k] = moments[absolute_moments(variant) + k]

    gradient.opacity = moments[0] / splat.opacity
    gradient.position = d_point @ camera.turn + d_offset
    d_scale, gradient.rotation = _shape_backward(splat, shape, camera.turn.transpose() @ d_axes)
    gradient.scale = d_scale * splat.scale_slope

    d_eye = d_offset @ camera.inverse  # as the view matrix feels it
    for row in ti.static(range(3)):
        d_turn = (
            d_point[row] * splat.position + shape.axes @ d_axes[row, :] + d_eye[row] * camera.eye
        )
        for k in ti.static(range(3)):
            d_camera[4 * row + k] += d_turn[k]
        d_camera[4 * row + 3] += d_point[row] + d_eye[row]
    # The lens acts only by scaling x or y, and adding a multiple of z, in the centre and the axes.
    for row in ti.static(range(2)):
        for slot, source in ti.static([(12 + row, row), (14 + row, 2)]):
            change = d_point[row] * point[source] + d_axes[row, :].dot(axes[source, :])
            d_camera[slot] += change / camera.focal[row]
