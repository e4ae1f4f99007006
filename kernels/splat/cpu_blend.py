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
from rlx_splat.kernels.vectors import nonzero, read_vector, write_vector
from rlx_splat.meta import BACKGROUND, META_SIZE

_TILES = STRIPS * TILES_PER_STRIP
_BATCH = 64  # list entries between looks at whether a tile has stopped


@compile_time
def _numbers(column: Any) -> list[tuple[int, str, tuple[int, ...]]]:
    """(row, member, index) for each number in a column's state."""
    every = [
        (name, index)
        for name in column.keys
        for index in itertools.product(*map(range, getattr(column, name).get_shape()))
    ]
    return [(row, name, index) for row, (name, index) in enumerate(every)]


@compile_time
def _member(column: Any, name: str) -> Any:
    return getattr(column, name)


@ti.func
def _load(column: Ref, state: Ref, x: int) -> None:
    for row, name, index in ti.static(_numbers(column)):
        _member(column, name)[index] = state[row * TILE_WIDTH + x]


@ti.func
def _save(column: Ref, state: Ref, x: int) -> None:
    for row, name, index in ti.static(_numbers(column)):
        state[row * TILE_WIDTH + x] = _member(column, name)[index]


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
def _take_lowest(bits: Ref) -> int:
    lowest = ti.cast(ti.math.popcnt((bits - 1) & ~bits), ti.i32)
    bits &= bits - 1
    return lowest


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
                    entry = first + _take_lowest(hits)
                    splat = read_record(records, listed_splat(lists[entry]), variant.ray)
                    decay = ti.bit_cast(marks[2 * entry + 1], ti.f32)
                    for x in range(TILE_WIDTH):
                        _load(column, state, x)
                        top = pixel + ti.Vector([x, 0]) + 0.5
                        blending.blend(column, splat, decay, top, settings, variant)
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
    spacing: int,
    d_meta: Floats,
    marks: Ints,
    shares: Floats,
) -> Nothing:
    """`marks` is the forward's. `shares` gathers each entry's moments, to save on atomics."""
    size = ti.static(moment_count(variant))
    for item in range(META_SIZE):
        d_meta[item] = 0.0
    for item in range(count):
        write_vector(moments, moments_place(item, spacing, variant), ti.Vector([0.0] * size))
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
                    entry = first + _take_lowest(hits)
                    splat = read_record(records, listed_splat(lists[entry]), variant.ray)
                    decay = ti.bit_cast(marks[2 * entry + 1], ti.f32)
                    sums = ti.Vector([0.0] * size)
                    for x in range(TILE_WIDTH):
                        _load(column, state, x)
                        top = pixel + ti.Vector([x, 0]) + 0.5
                        sums += blending.blend_backward(
                            column, splat, decay, top, settings.cutoff, settings, variant
                        )
                        _save(column, state, x)
                    sums += read_vector(shares, entry * size, size)
                    write_vector(shares, entry * size, sums)
                first = _next_batch(first, end, column, state, settings, variant)
        for entry in range(start, end):
            place = moments_place(listed_splat(lists[entry]), spacing, variant)
            for k in range(size):
                if nonzero(shares[entry * size + k]):
                    ti.atomic_add(moments[place + k], shares[entry * size + k])
        for k in ti.static(range(3)):
            ti.atomic_add(d_meta[BACKGROUND.start + k], d_background[k])
