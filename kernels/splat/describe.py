"""Projected splats in the usual terms, for callers that want to look at them."""

from rlx_splat.kernels.language import Floats, Ints, Longs, Nothing, ti
from rlx_splat.kernels.splat import coverage, view
from rlx_splat.kernels.splat.layout import read_record
from rlx_splat.kernels.vectors import join, write_vector

COLUMNS: dict[str, int | slice] = {
    "means2d": slice(0, 2),
    "depths": 2,
    "conics": slice(3, 6),
    "opacities": 6,
}
WIDTH = 7


@ti.kernel
def describe(
    records: Longs, boxes: Ints, count: int, packed: Floats, radii: Ints, values: Floats
) -> Nothing:
    """For the ewa footprints: (N, 2) radii in pixels, and `COLUMNS`. Undrawn splats get zeros."""
    for index in range(count):
        radius, row = ti.Vector([0, 0]), ti.Vector([0.0] * WIDTH)
        if boxes[index] != 0:
            splat = read_record(records, index, False)
            half = coverage.half_size(splat, view.read_settings(packed), False)
            radius = ti.ceil(ti.min(half, 2.0**30), ti.i32)
            a, b, c = splat.whiten
            conic = ti.Vector([a * a + b * b, b * c, c * c])
            row = join(splat.centre, splat.features.w, conic, ti.exp(splat.log_opacity))
        write_vector(radii, 2 * index, radius)
        write_vector(values, WIDTH * index, row)
