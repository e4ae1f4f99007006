"""Which bins and tiles a projected splat reaches."""

from rlx_splat.kernels.language import Ref, Static, Value, ti
from rlx_splat.kernels.splat.layout import (
    BIN_HEIGHT,
    BIN_WIDTH,
    STRIPS,
    TILE_HEIGHT,
    TILE_WIDTH,
    TILES_PER_STRIP,
)
from rlx_splat.kernels.vectors import quotient, root

_SAFETY = 1.0002  # so that rounding never culls a pixel that blending would keep
_UNBOUNDED = 1e15
_CORNER_BITS, _SIDE_BITS = 9, 7
_SIDE_MASK = (1 << _SIDE_BITS) - 1
_SMALL_COLUMNS = 2
_WHOLE_SIDE = _SIDE_MASK - _SMALL_COLUMNS  # stands for "as far as the picture's edge"


@ti.func
def visible_q(splat: Ref, settings: Ref) -> float:
    """The largest q at which alpha still passes the cutoff."""
    return ti.max(2 * (splat.log_opacity - settings.log_cutoff), 0.0) * _SAFETY + 1e-5


@ti.func
def reach(splat: Ref, settings: Ref, ray: Static) -> float:
    """The radius, in whitened space, outside which the splat is skipped."""
    q = visible_q(splat, settings)
    radius = root(q)
    if ti.static(ray):
        # The outline is a conic, with no bound if the splat crosses the camera's plane.
        room = root(1 - q * splat.tilt.z) - radius * root(splat.tilt.xy.norm_sqr())
        radius = ti.select(room > 1e-2, radius / ti.max(room, 1e-2), _UNBOUNDED)
    return radius


@ti.func
def _pixels_between(low: float, high: float, count: int) -> Value:
    """The first and the last of `count` pixels whose centres lie in [low, high]."""
    first = count - ti.cast(ti.math.clamp(count + 0.5 - low + 1e-3, 0.0, count), ti.i32)
    last = ti.cast(ti.math.clamp(high + 0.5 + 1e-3, 0.0, count), ti.i32) - 1
    return first, last


@ti.func
def half_size(splat: Ref, settings: Ref, ray: Static) -> Value:
    """Half the width and height of the splat's bounding box."""
    a, b, c = splat.whiten
    return reach(splat, settings, ray) * ti.Vector([1 / a, root(1 + (b / a) ** 2) / c])


@ti.func
def bounding_box(splat: Ref, settings: Ref, ray: Static) -> int:
    """The bins under the splat's bounding box, packed; 0 if it holds no pixel.

    A small box has its columns above `_WHOLE_SIDE`, and its rows in tiles. It goes on the lists as
    it is, as reading the splat again would cost more than the few misses.
    """
    half = half_size(splat, settings, ray)
    low, high = splat.centre - half, splat.centre + half
    left, right = _pixels_between(low.x, high.x, settings.size.x)
    top, bottom = _pixels_between(low.y, high.y, settings.size.y)
    box = 0
    if (left <= right) & (top <= bottom) & (half.max() > settings.least_radius):
        x, y = quotient(left, BIN_WIDTH), quotient(top, BIN_HEIGHT)
        columns = ti.min(quotient(right, BIN_WIDTH) - x + 1, _WHOLE_SIDE)
        rows = ti.min(quotient(bottom, BIN_HEIGHT) - y + 1, _WHOLE_SIDE)
        if (columns <= _SMALL_COLUMNS) & (rows <= 2):
            first, last = quotient(top, TILE_HEIGHT), quotient(bottom, TILE_HEIGHT)
            columns += _WHOLE_SIDE
            rows = (last - y * TILES_PER_STRIP) * TILES_PER_STRIP + first - y * TILES_PER_STRIP
        box = ((rows << _SIDE_BITS | columns) << _CORNER_BITS | y) << _CORNER_BITS | x
    return box


@ti.func
def unpack_box(box: int, settings: Ref) -> Value:
    x = box & ((1 << _CORNER_BITS) - 1)
    y = (box >> _CORNER_BITS) & ((1 << _CORNER_BITS) - 1)
    columns = (box >> 2 * _CORNER_BITS) & _SIDE_MASK
    rows = (box >> 2 * _CORNER_BITS + _SIDE_BITS) & _SIDE_MASK
    small, tiles = columns > _WHOLE_SIDE, ti.Vector([rows & TILES_PER_STRIP - 1, 0])
    if small:
        tiles.y = quotient(rows, TILES_PER_STRIP)
        columns, rows = columns - _WHOLE_SIDE, quotient(tiles.y, TILES_PER_STRIP) + 1
    if columns == _WHOLE_SIDE:
        columns = settings.bin_columns - x
    if rows == _WHOLE_SIDE:
        rows = settings.bin_rows - y
    return ti.Struct(x=x, y=y, columns=columns, rows=rows, small=small, tiles=tiles)


@ti.func
def _span(whiten: Ref, radius: float, offset: Ref, width: Static, height: Static) -> Value:
    """The first and last row of a rectangle of pixels that an ellipse reaches.

    `offset` leads from its centre to the rectangle. The last is less than the first if none.
    """
    a, b, c = whiten
    left = ti.max(a * (offset.x + 0.5), -radius)
    right = ti.min(a * (offset.x + (width - 0.5)), radius)
    # Along the outline, c dy = +-sqrt(radius^2 - u^2) - slope u, with its extremes at -+peak.
    slope = b / a
    peak = radius * slope * ti.rsqrt(1 + slope * slope)
    u = ti.min(ti.max(ti.Vector([peak, -peak]), left), right)
    arc = root(radius * radius - u * u)
    y = (ti.Vector([-arc.x, arc.y]) - slope * u) * (1 / c) - offset.y
    first, last = _pixels_between(y.x, y.y, height)
    return first, ti.select(left <= right, last, -1)


@ti.func
def _tile_bits(first: int, last: int, size: Static) -> int:
    """A bit for each tile that holds a pixel of the span."""
    tiles = (2 << quotient(ti.max(last, 0), size)) - (1 << quotient(first, size))
    return ti.select(first <= last, tiles, 0)


@ti.func
def rows_in_bin(splat: Ref, corner: Ref, settings: Ref, ray: Static) -> Value:
    """The first and last row of pixels that the splat reaches in the bin at `corner`."""
    radius = reach(splat, settings, ray)
    return _span(splat.whiten, radius, corner - splat.centre, BIN_WIDTH, BIN_HEIGHT)


@ti.func
def columns_in_row(splat: Ref, corner: Ref, settings: Ref, ray: Static) -> Value:
    """The first and last column that the splat reaches in the row of tiles at `corner`."""
    a, b, c = splat.whiten
    shrink = ti.rsqrt(a * a + b * b)
    swapped = ti.Vector([a * c, b * c, a * a + b * b]) * shrink  # whitens (y, x)
    offset = (corner - splat.centre).yx
    return _span(swapped, reach(splat, settings, ray), offset, TILE_HEIGHT, BIN_WIDTH)


@ti.func
def tile_mask(splat: Ref, corner: Ref, settings: Ref, ray: Static) -> int:
    """A bit for each tile of the bin at `corner` that the splat reaches, strip by strip."""
    radius = reach(splat, settings, ray)
    mask = 0
    for strip in ti.static(range(STRIPS)):
        start = corner + ti.Vector([strip * TILE_WIDTH, 0])
        first, last = _span(splat.whiten, radius, start - splat.centre, TILE_WIDTH, BIN_HEIGHT)
        mask |= _tile_bits(first, last, TILE_HEIGHT) << strip * TILES_PER_STRIP
    return mask
