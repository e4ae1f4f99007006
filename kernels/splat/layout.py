"""How the picture is divided, and what the rasterizer's buffers hold.

The picture is cut into bins, each with one list of splats in depth order. A bin is cut into
tiles, and a splat is blended only on the tiles that it reaches. A thread blends one column of a
tile. Large bins keep the sort short, and small tiles waste few pixels.
"""

from typing import NamedTuple

from rlx_splat.kernels.language import Ref, Static, Value, compile_time, ti
from rlx_splat.kernels.vectors import join, read_longs, read_pairs, write_pairs

TILE_WIDTH = 8
TILE_HEIGHT = 4
BIN_WIDTH = 32
BIN_HEIGHT = 32
STRIPS = BIN_WIDTH // TILE_WIDTH  # columns of tiles in a bin
TILES_PER_STRIP = BIN_HEIGHT // TILE_HEIGHT


class Variant(NamedTuple):
    """The choices that blending is compiled for. Everything else is a run-time value."""

    ray: bool
    depth: bool
    step_limit: bool
    stepped: bool  # whether the Gaussian may be stepped along a column; see `can_step`
    screen: bool = False  # whether the backward also gives the screen gradients
    stops: bool = False  # whether long rows are cut up for the backward; see gpu_stops.py


# The `bins` buffer: a header, then a row for each bin. Rows are far apart, as atomics on
# neighbouring addresses take turns.
ENTRIES_LOW = 0  # list entries to make room for: the low 30 bits
ENTRIES_HIGH = 1
EXTRA_PARTS = 2  # how many sorting jobs there are beyond one for each bin
LOOPS_CUT = 3  # set when a software driver ended a loop early
STOPS = 4  # how many the forward saved
HEADER = 8
BIN_ROW = 64
END = 0  # first the count of splats, then the end of the list as it fills
START = 1
PARTS = 2  # how many jobs sort the list, if it is too long for one
LONGEST = 3  # row k holds the bin with roughly the k-th longest list
STEP = 4  # counts the large splats; see `count_box`
D_BACKGROUND = 5  # on the CPU, three floats: the bin's share of the background's gradient


@ti.func
def bin_field(index: int, field: Static) -> int:
    return HEADER + index * BIN_ROW + field


@ti.func
def lists_fit(bins: Ref, capacity: int) -> Value:
    return (bins[ENTRIES_HIGH] == 0) & (bins[ENTRIES_LOW] <= capacity)


# An entry of a list: the splat's index, then the first and the last row of tiles that it reaches.
_ROW_BITS = TILES_PER_STRIP.bit_length() - 1
ENTRY_STEP = 1 << 2 * _ROW_BITS
MOST_SPLATS = 2**32 // ENTRY_STEP


@ti.func
def list_entry(index: int, first_row: int, last_row: int) -> int:
    return (index << _ROW_BITS | first_row) << _ROW_BITS | last_row


@ti.func
def listed_splat(entry: int) -> int:
    return entry >> 2 * _ROW_BITS & MOST_SPLATS - 1


@ti.func
def reaches_row(entry: int, row: int) -> Value:
    return (entry & ENTRY_STEP - 1 < row + 1 << _ROW_BITS) & (entry & TILES_PER_STRIP - 1 >= row)


@compile_time
def record_size(ray: bool) -> int:
    """The floats that describe a projected splat, in whole pairs."""
    return 14 if ray else 10


@ti.func
def load_words(records: Ref, index: int, ray: Static) -> Value:
    return read_longs(records, index * (record_size(ray) // 2), record_size(ray) // 2)


@ti.func
def read_record(records: Ref, index: int, ray: Static) -> Value:
    return as_record(read_pairs(records, index * (record_size(ray) // 2), record_size(ray)), ray)


@ti.func
def as_record(values: Ref, ray: Static) -> Value:
    """A projected splat.

    A pixel's offset (dx, dy) from `centre` is whitened to u = a dx and v = b dx + c dy, where
    `whiten` is (a, b, c). For the ewa footprints q is u^2 + v^2. Unlike the usual conic, this
    loses no precision on thin, slanted splats. `tilt` bends q to that of the ray footprint.
    """
    tilt = ti.Vector([0.0, 0.0, 0.0])
    if ti.static(ray):
        tilt = values[10:13]
    return ti.Struct(
        centre=values[0:2],
        whiten=values[2:5],
        log_opacity=values[5],
        features=values[6:10],  # red, green, blue and camera z
        tilt=tilt,
    )


@compile_time
def as_values(splat: Value, ray: bool) -> Value:
    tilt = (splat.tilt, 0.0) if ray else ()
    return join(splat.centre, splat.whiten, splat.log_opacity, splat.features, *tilt)


@ti.func
def write_record(records: Ref, index: int, splat: Ref, ray: Static) -> None:
    values = as_values(splat, ray)
    write_pairs(records, index * (values.n // 2), values)


@compile_time
def moment_count(variant: Variant) -> int:
    """The sums over pixels that the blend's backward hands to the projection's.

    With g the gradient of log alpha and y the whitened offset, they are: g, g y (2), the upper
    triangle of g y y' (3), and the colour's gradient (3). The ray footprint's y has a third
    element, which adds g y (1) and g y y' (3). Then come the absolute gradient of the centre (2),
    and last the gradient of z.
    """
    return absolute_moments(variant) + 2 * variant.screen + variant.depth


@compile_time
def absolute_moments(variant: Variant) -> int:
    """Where the absolute gradient of the centre stands among the moments."""
    return 9 + 4 * variant.ray


MOMENT_GROUP = 32


@ti.func
def moments_place(index: int, origin: int, spacing: int, variant: Static) -> int:
    """Where a splat's moments start, in a buffer that has `spacing` floats a splat.

    That may be the SH gradient's buffer. Each group of splats packs its moments at the start of
    its own rows, so they are read just before the gradient overwrites them. Places count from the
    group of splat `origin`, both ways, so that 32 bits reach all of the largest scene.
    """
    group = (index & -MOMENT_GROUP) - origin
    return group * spacing + (index & MOMENT_GROUP - 1) * moment_count(variant)
