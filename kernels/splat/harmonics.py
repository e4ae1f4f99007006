"""Real spherical harmonics to degree 3, with the signs and order of 3DGS files."""

from rlx_splat.kernels.language import Ref, Static, Value, ti
from rlx_splat.scene import SH_C0

_C1 = 0.4886025119029199
_C2 = (1.0925484305920792, 0.31539156525252005, 0.5462742152960396)
_C3 = (0.5900435899266435, 2.890611442640554, 0.4570457994644658, 0.3731763325901154)

# Each basis function is its factor here times its polynomial in `_polynomials`.
_FACTORS = (
    *(SH_C0, -_C1, _C1, -_C1),
    *(_C2[0], -_C2[0], _C2[1], -_C2[0], _C2[2]),
    *(-_C3[0], _C3[1], -_C3[2], _C3[3], -_C3[2], _C3[1] / 2, -_C3[0]),
)


@ti.func
def _polynomials(x: float, y: float, z: float) -> Value:
    xx, yy, zz = x * x, y * y, z * z
    return ti.Vector(
        [
            1.0,
            y,
            z,
            x,
            x * y,
            y * z,
            3 * zz - 1,
            x * z,
            xx - yy,
            y * (3 * xx - yy),
            x * y * z,
            y * (5 * zz - 1),
            z * (5 * zz - 3),
            x * (5 * zz - 1),
            z * (xx - yy),
            x * (xx - 3 * yy),
        ]
    )


@ti.func
def basis(direction: Ref, count: Static) -> Value:
    """The first `count` functions at a unit vector."""
    values = _polynomials(direction.x, direction.y, direction.z)
    return ti.Vector([_FACTORS[k] * values[k] for k in ti.static(range(count))])


@ti.func
def basis_gradient(direction: Ref, d_basis: Ref) -> Value:
    """The gradient of the direction, along the unit sphere."""
    g = ti.Vector([0.0] * 16)
    for k in ti.static(range(d_basis.n)):
        g[k] = _FACTORS[k] * d_basis[k]
    x, y, z = direction.x, direction.y, direction.z
    saddle, polar = 3 * (x * x - y * y), 5 * z * z - 1
    by_x = g[3] + g[4] * y + g[7] * z + 2 * g[8] * x + 6 * g[9] * x * y + g[10] * y * z
    by_x += g[13] * polar + 2 * g[14] * x * z + g[15] * saddle
    by_y = g[1] + g[4] * x + g[5] * z - 2 * g[8] * y + g[9] * saddle + g[10] * x * z
    by_y += g[11] * polar - 2 * g[14] * y * z - 6 * g[15] * x * y
    by_z = g[2] + g[5] * y + 6 * g[6] * z + g[7] * x + g[10] * x * y + 10 * g[11] * y * z
    by_z += 3 * g[12] * polar + 10 * g[13] * x * z + g[14] * (x * x - y * y)
    gradient = ti.Vector([by_x, by_y, by_z])
    return gradient - gradient.dot(direction) * direction
