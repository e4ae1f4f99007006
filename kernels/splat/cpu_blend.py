"""The CPU's schedule for blending and its backward: a thread a bin, and a vector lane a column.

A thread notes which tiles each splat of its bin reaches, then takes the tiles in turn. A tile's
state has a row for each number and a column for each lane, so the loop across it vectorises.
"""

import itertools
from typing import Any

from rlx_splat.kernels.language import (
    Floats,
    Ints,
    Longs,
    Nothing,
    Ref,
    Static,
    Value,
    compile_time,
    ti,
)
from rlx_splat.kernels.splat import blending, coverage, view
from rlx_splat.kernels.splat.layout import (
    D_BACKGROUND,
    END,
    START,
    STRIPS,
    TILE_HEIGHT,
    TILE_WIDTH,
    TILES_PER_STRIP,
    bin_field,
    listed_splat,
    moment_count,
    moments_place,
    read_record,
)
from rlx_splat.kernels.vectors import member, read_vector, take_lowest, write_vector
from rlx_splat.meta import BACKGROUND, META_SIZE

_TILES = STRIPS * TILES_PER_STRIP
_BATCH = 64  # list entries between looks at whether a tile has stopped
# Each thread that adds moments up owns a range of splats, and looks through all lists for them.
_SPLATS_PER_OWNER, _MOST_OWNERS = 1 << 15, 8


@compile_time
def _numbers(column: Any) -> list[tuple[int, str, tuple[int, ...]]]:
    """(row, member, index) for each number in a column's state."""
    every = [
        (name, index)
        for name in column.keys
        for index in itertools.product(*map(range, getattr(column, name).get_shape()))
    ]
    return [(row, name, index) for row, (name, index) in enumerate(every)]


@ti.func
def _load(column: Ref, state: Ref, x: int) -> None:
    for row, name, index in ti.static(_numbers(column)):
        member(column, name)[index] = state[row * TILE_WIDTH + x]


@ti.func
def _save(column: Ref, state: Ref, x: int) -> None:
    for row, name, index in ti.static(_numbers(column)):
        state[row * TILE_WIDTH + x] = member(column, name)[index]


@ti.func
def _tile_state(column: Ref) -> Value:
    return ti.Vector([0.0] * ti.static(len(_numbers(column)) * TILE_WIDTH))


@ti.func
def _tile_corner(corner: Ref, tile: int) -> Value:
    strip = tile // TILES_PER_STRIP
    return corner + ti.Vector([strip * TILE_WIDTH, (tile - strip * TILES_PER_STRIP) * TILE_HEIGHT])


@ti.func
def _mark_tiles(
    marks: Ref,
    records: Ref,
    lists: Ref,
    first: int,
    end: int,
    corner: Ref,
    settings: Ref,
    ray: Static,
) -> None:
    """Two words for each list entry: the tiles that its splat reaches, and its column decay."""
    for entry in range(first, end):
        splat = read_record(records, listed_splat(lists[entry]), ray)
        marks[2 * entry] = coverage.tile_mask(splat, corner, settings, ray)
        marks[2 * entry + 1] = ti.bit_cast(blending.column_decay(splat), ti.i32)


@ti.func
def _hits(marks: Ref, first: int, end: int, tile: int) -> ti.i64:
    """A bit for each entry of the batch from `first` that reaches the tile."""
    bits = ti.i64(0)
    for k in range(ti.min(end - first, _BATCH)):
        bits |= ti.cast(marks[2 * (first + k)] >> tile & 1, ti.i64) << k
    return bits


@ti.func
def _next_batch(
    first: int, end: int, column: Ref, state: Ref, settings: Ref, variant: Static
) -> int:
    """Where the next batch starts, or `end` if no pixel of the tile takes more."""
    still_open = False
    for x in range(TILE_WIDTH):
        _load(column, state, x)
        still_open |= blending.any_open(column, settings, variant)
    return ti.select(still_open, first + _BATCH, end)


@ti.kernel
def blend(
    records: Longs,
    bins: Ints,
    lists: Ints,
    meta: Floats,
    packed: Floats,
    variant: Static,
    rgba: Floats,
    depth: Floats,
    marks: Ints,
) -> Nothing:
    ti.loop_config(block_dim=1)
    for index in range(view.read_settings(packed).bin_count):
        settings, background = view.read_settings(packed), view.read_background(meta)
        corner = view.bin_corner(index, settings)
        start, end = bins[bin_field(index, START)], bins[bin_field(index, END)]
        _mark_tiles(marks, records, lists, start, end, corner, settings, variant.ray)
        column = blending.start_column(corner, settings, variant)
        state = _tile_state(column)
        for tile in range(_TILES):
            pixel = _tile_corner(corner, tile)
            for x in range(TILE_WIDTH):
                column = blending.start_column(pixel + ti.Vector([x, 0]), settings, variant)
                _save(column, state, x)
            first = start
            while first < end:
                hits = _hits(marks, first, end, tile)
                while hits != 0:
                    entry = first + take_lowest(hits)
                    splat = read_record(records, listed_splat(lists[entry]), variant.ray)
                    decay = ti.bit_cast(marks[2 * entry + 1], ti.f32)
                    stroke = blending.make_stroke(splat, decay, pixel + 0.5)
                    for x in range(TILE_WIDTH):
                        _load(column, state, x)
                        blending.blend(column, stroke, x, settings, variant)
                        _save(column, state, x)
                first = _next_batch(first, end, column, state, settings, variant)
            for x in range(ti.min(TILE_WIDTH, settings.size.x - pixel.x)):
                _load(column, state, x)
                for row in ti.static(range(TILE_HEIGHT)):
                    if pixel.y + row < settings.size.y:
                        place = (pixel.y + row) * settings.size.x + pixel.x + x
                        colour, z = blending.finish_pixel(column, row, background, variant)
                        write_vector(rgba, 4 * place, colour)
                        if ti.static(variant.depth):
                            depth[place] = z


@ti.func
def _add_shares(
    moments: Ref,
    origin: int,
    spacing: int,
    first: int,
    end: int,
    shares: Ref,
    bins: Ref,
    bin_count: int,
    lists: Ref,
    variant: Static,
) -> None:
    """Set the moments of the splats from `first` to `end`, which no other thread touches."""
    size = ti.static(moment_count(variant))
    for splat in range(first, end):
        write_vector(
            moments, moments_place(splat, origin, spacing, variant), ti.Vector([0.0] * size)
        )
    for index in range(bin_count):
        for entry in range(bins[bin_field(index, START)], bins[bin_field(index, END)]):
            splat = listed_splat(lists[entry])
            if (first <= splat) & (splat < end):
                place = moments_place(splat, origin, spacing, variant)
                share = read_vector(shares, entry * size, size)
                write_vector(moments, place, read_vector(moments, place, size) + share)


@ti.func
def _start_d_meta(d_meta: Ref, bins: Ref, bin_count: int) -> None:
    d_background = ti.Vector([0.0, 0.0, 0.0])
    for index in range(bin_count):
        for k in ti.static(range(3)):
            d_background[k] += ti.bit_cast(bins[bin_field(index, D_BACKGROUND + k)], ti.f32)
    for item in range(META_SIZE):
        d_meta[item] = 0.0
    write_vector(d_meta, BACKGROUND.start, d_background)


@ti.kernel
def blend_backward(
    records: Longs,
    bins: Ints,
    lists: Ints,
    count: int,
    packed: Floats,
    variant: Static,
    rgba: Floats,
    depth: Floats,
    d_rgba: Floats,
    d_depth: Floats,
    moments: Floats,
    origin: int,
    spacing: int,
    d_meta: Floats,
    marks: Ints,
    shares: Floats,
) -> Nothing:
    """`marks` is the forward's. `shares` gathers each entry's moments.

    Those are then added up in the order of the lists, so gradients repeat bit for bit.
    """
    size = ti.static(moment_count(variant))
    ti.loop_config(block_dim=1)
    for index in range(view.read_settings(packed).bin_count):
        settings = view.read_settings(packed)
        corner = view.bin_corner(index, settings)
        start, end = bins[bin_field(index, START)], bins[bin_field(index, END)]
        for item in range(start * size, end * size):
            shares[item] = 0.0
        d_background = ti.Vector([0.0, 0.0, 0.0])
        column = blending.empty_backward(corner, settings, variant)
        state = _tile_state(column)
        for tile in range(_TILES):
            pixel = _tile_corner(corner, tile)
            for x in range(TILE_WIDTH):
                column = blending.start_backward(
                    d_background,
                    rgba,
                    depth,
                    d_rgba,
                    d_depth,
                    pixel + ti.Vector([x, 0]),
                    settings,
                    variant,
                )
                _save(column, state, x)
            first = start
            while first < end:
                hits = _hits(marks, first, end, tile)
                while hits != 0:
                    entry = first + take_lowest(hits)
                    splat = read_record(records, listed_splat(lists[entry]), variant.ray)
                    decay = ti.bit_cast(marks[2 * entry + 1], ti.f32)
                    stroke = blending.make_stroke(splat, decay, pixel + 0.5)
                    sums = ti.Vector([0.0] * size)
                    for x in range(TILE_WIDTH):
                        _load(column, state, x)
                        sums += blending.blend_backward(column, stroke, x, settings, variant)
                        _save(column, state, x)
                    sums += read_vector(shares, entry * size, size)
                    write_vector(shares, entry * size, sums)
                first = _next_batch(first, end, column, state, settings, variant)
        for k in ti.static(range(3)):
            bins[bin_field(index, D_BACKGROUND + k)] = ti.bit_cast(d_background[k], ti.i32)
    owners = ti.min(count // _SPLATS_PER_OWNER + 1, _MOST_OWNERS)
    ti.loop_config(block_dim=1)
    for owner in range(owners):
        bin_count, run = view.read_settings(packed).bin_count, count // owners + 1
        first, end = owner * run, ti.min(owner * run + run, count)
        _add_shares(moments, origin, spacing, first, end, shares, bins, bin_count, lists, variant)
        if owner == 0:
            _start_d_meta(d_meta, bins, bin_count)
