"""Puts splats on the lists of their bins."""

from rlx_splat.kernels.language import Ref, Static, Value, ti
from rlx_splat.kernels.splat import coverage
from rlx_splat.kernels.splat.layout import (
    BIN_HEIGHT,
    BIN_WIDTH,
    END,
    ENTRIES_HIGH,
    ENTRIES_LOW,
    STEP,
    TILE_HEIGHT,
    TILES_PER_STRIP,
    bin_field,
    list_entry,
    read_record,
)
from rlx_splat.kernels.vectors import as_long, quotient, read_long, write_long


@ti.func
def write_box(boxes: Ref, index: int, box: int, key: int) -> None:
    write_long(boxes, index, as_long(box, key))


@ti.func
def read_box(boxes: Ref, index: int) -> Value:
    """A splat's packed box, which is 0 if it is not drawn, and its sort key."""
    word = read_long(boxes, index)
    return ti.cast(ti.Vector([word, word >> 32]), ti.i32)


@ti.func
def count_box(bins: Ref, box: int, settings: Ref) -> None:
    """Make room for a splat in every bin of its box, with at most four atomics.

    A small box is counted bin by bin. A larger one leaves steps at its corners: summed down each
    column, and then along all bins in order, they give 1 inside the box and 0 outside.
    """
    area = coverage.unpack_box(box, settings)
    small = ti.max(area.columns, area.rows) <= 2
    for right, down in ti.static(ti.ndrange(2, 2)):
        x = area.x + right * ti.select(small, 1, area.columns)
        y = area.y + down * ti.select(small, 1, area.rows)
        index = y * settings.bin_columns + x
        in_box = (right < area.columns) & (down < area.rows)
        if ti.select(small, in_box, index < settings.bin_count):
            place = bin_field(index, 0) + ti.select(small, END, STEP)
            ti.atomic_add(bins[place], ti.select(small, 1, 1 - 2 * (right ^ down)))


@ti.func
def write_total(bins: Ref, report: Ref, total: ti.i64) -> None:
    """Tell later kernels, and the host, how many entries the lists need."""
    write_long(report, 0, total)
    bins[ENTRIES_LOW] = ti.cast(total & (2**30 - 1), ti.i32)
    bins[ENTRIES_HIGH] = ti.cast(total >> 30, ti.i32)


@ti.func
def emit(
    bins: Ref,
    entries: Ref,
    records: Ref,
    index: int,
    key: int,
    area: Ref,
    column: int,
    row: int,
    settings: Ref,
    ray: Static,
) -> None:
    """Append a splat to one bin of its box, if it reaches that bin.

    Room was counted for the whole box, so no rounding here can overfill a list. With the key
    above them, entries sort into depth order with ties in index order.
    """
    x, y = area.x + column, area.y + row
    tiles = area.tiles - row * TILES_PER_STRIP
    first, last = ti.max(tiles.x, 0), ti.min(tiles.y, TILES_PER_STRIP - 1)
    if not area.small:
        corner = ti.Vector([x * BIN_WIDTH, y * BIN_HEIGHT])
        top, bottom = coverage.rows_in_bin(read_record(records, index, ray), corner, settings, ray)
        first = quotient(top, TILE_HEIGHT)
        last = ti.select(top <= bottom, quotient(bottom, TILE_HEIGHT), -1)
    if first <= last:
        place = ti.atomic_add(bins[bin_field(y * settings.bin_columns + x, END)], 1)
        write_long(entries, place, as_long(list_entry(index, first, last), key))
