"""The GPU's schedule for blending and its backward: a block a row of tiles, and a thread a column.

Each tile follows its own list, so the tiles of a row work on different splats at the same time.
"""

from rlx_splat.kernels import block, lanes
from rlx_splat.kernels.language import Floats, Ints, Longs, Nothing, Ref, Static, compile_time, ti
from rlx_splat.kernels.splat import blending, gpu_feed, gpu_stage, gpu_stops, view
from rlx_splat.kernels.splat.gpu_order import check_loops
from rlx_splat.kernels.splat.gpu_stage import BLOCK, TOGETHER
from rlx_splat.kernels.splat.layout import (
    MOMENT_GROUP,
    STOPS,
    TILE_HEIGHT,
    TILE_WIDTH,
    moment_count,
    moments_place,
)
from rlx_splat.kernels.vectors import (
    as_pair,
    nonzero,
    quotient,
    read_aligned,
    write_aligned,
    write_long,
)
from rlx_splat.meta import BACKGROUND, META_SIZE

_CLEARING_BLOCK = 256
_NARROW_TILE = 4  # wastes fewer pixels; in the backward, the extra atomics would cost as much
_FORWARD_TAKES = 2  # between looks at whether the row is done


@ti.func
def _store_rows(rgba: Ref, staged: Ref, corner: Ref, lane: int, settings: Ref) -> None:
    """Copy pixels from shared memory, with neighbouring lanes on neighbouring values."""
    for row in ti.static(range(TILE_HEIGHT)):
        first = (corner.y + row) * settings.size.x + corner.x
        for part in ti.static(range(2)):
            item = part * BLOCK + lane
            pair = read_aligned(staged, row * 2 * BLOCK + item, 2)
            if (corner + ti.Vector([quotient(item, 2), row]) < settings.size).all():
                write_long(rgba, 2 * first + item, as_pair(pair.x, pair.y))


@ti.kernel
def blend(
    records: Longs,
    bins: Ints,
    lists: Ints,
    meta: Floats,
    packed: Floats,
    variant: Static,
    rgba: Longs,
    depth: Floats,
    capacity: int,
) -> Nothing:
    ti.loop_config(block_dim=BLOCK)
    for thread in range(lanes.target.warps * BLOCK):
        stage = ti.static(gpu_stage.make_stage(variant.ray, _NARROW_TILE, False))
        settings, lane = view.read_settings(packed), thread & BLOCK - 1
        job, jobs = quotient(thread, BLOCK), gpu_feed.job_count(bins, capacity, settings)
        while job < jobs:
            place = ti.Vector([job, 0, 0])
            feed = gpu_feed.start_feed(bins, lists, records, place, lane, settings, stage)
            cursor = gpu_stage.start_cursor(lane, stage)
            pixel = feed.corner + ti.Vector([feed.lane, 0])
            column = blending.start_column(pixel, settings, variant)
            stretch = gpu_stops.start_stretch(bins, feed)
            while gpu_feed.wants_batch(feed, blending.any_open(column, settings, variant), stage):
                if ti.static(variant.stops):
                    gpu_stops.save_if_due(stretch, bins, job, feed, column, settings, stage)
                stop = stretch.left == 0 if ti.static(variant.stops) else False
                gpu_feed.next_batch(feed, cursor, lists, records, 0, stop, settings, stage)
                while gpu_stage.any_due(cursor, blending.any_open(column, settings, variant)):
                    for _ in ti.static(range(_FORWARD_TAKES)):
                        slots = gpu_stage.take(cursor, stage)
                        for k in ti.static(range(TOGETHER)):
                            stroke = gpu_stage.read_stroke(slots[k], stage)
                            blending.blend(column, stroke, lane, settings, variant)
            background = view.read_background(meta)
            block.sync()
            for row in ti.static(range(TILE_HEIGHT)):
                colour, z = blending.finish_pixel(column, row, background, variant)
                write_aligned(stage.strokes, row * BLOCK + lane, colour)
                inside = (pixel.x < settings.size.x) & (pixel.y + row < settings.size.y)
                if inside if ti.static(variant.depth) else False:
                    depth[(pixel.y + row) * settings.size.x + pixel.x] = z
            block.sync()
            _store_rows(rgba, stage.strokes, feed.corner, feed.lane & BLOCK - 1, settings)
            job += lanes.target.warps
        check_loops(bins)


@ti.func
def _clear(
    moments: Ref, count: Ref, origin: Ref, spacing: Ref, variant: Static, d_meta: Ref
) -> None:
    size = ti.static(moment_count(variant))
    ti.loop_config(block_dim=_CLEARING_BLOCK)
    for thread in range(lanes.target.blocks * _CLEARING_BLOCK):
        if thread < META_SIZE:
            d_meta[thread] = 0.0
        first, lane = thread & -MOMENT_GROUP, thread & MOMENT_GROUP - 1
        while first < count:
            start = moments_place(first, origin, spacing, variant)
            for k in ti.static(range(size)):
                if k * MOMENT_GROUP + lane < (count - first) * size:
                    moments[start + k * MOMENT_GROUP + lane] = 0.0
            first += lanes.target.blocks * _CLEARING_BLOCK


@compile_time
def _leftover(size: int) -> int:
    """How many moments remain after as many whole teams as leave any."""
    return (size - 1) % lanes.target.team + 1


@ti.func
def _flush(moments: Ref, held: Ref) -> None:
    if nonzero(held.value):
        ti.atomic_add(moments[held.place], held.value)
    held.value = 0.0


@ti.func
def _add_moments(moments: Ref, place: int, share: Ref, held: Ref, lane: int, exchange: Ref) -> None:
    """Add the team's shares to a splat's moments, with one atomic for each moment.

    A few leftover moments would keep a whole subgroup waiting for few lanes, so the lanes take
    turns to hold them, and all add theirs at once.
    """
    team, leftover = ti.static(lanes.target.team, _leftover(share.n))
    spread = ti.static(lanes.spread(leftover))
    sums, member = lanes.team_sums(share, lane, exchange), lane & team - 1
    for r in ti.static(range(sums.n - 1)):
        if nonzero(sums[r]):
            ti.atomic_add(moments[place + r * team + member], sums[r])
    if (member & -spread == held.turn) & (member & spread - 1 < leftover):
        held.value = sums[sums.n - 1]
        held.place = place + (share.n - leftover) + (member & spread - 1)
    held.turn = held.turn + spread & team - 1
    if held.turn == 0:
        _flush(moments, held)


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
    capacity: int,
) -> Nothing:
    """Set `moments`, and clear `d_meta` but for the background's gradient."""
    _clear(moments, count, origin, spacing, variant, d_meta)
    ti.loop_config(block_dim=BLOCK)
    for thread in range(lanes.target.warps * BLOCK):
        stage = ti.static(gpu_stage.make_stage(variant.ray, TILE_WIDTH, True))
        exchange = block.shared(lanes.exchange_size(BLOCK), ti.f32)
        settings, lane = view.read_settings(packed), thread & BLOCK - 1
        held = ti.Struct(value=0.0, place=0, turn=0)
        d_background = ti.Vector([0.0, 0.0, 0.0])
        job, rows = quotient(thread, BLOCK), gpu_feed.job_count(bins, capacity, settings)
        jobs = rows + bins[STOPS] if ti.static(variant.stops) else rows
        while job < jobs:
            place = ti.Vector([job, 0, 0])
            if job >= rows if ti.static(variant.stops) else False:
                place = gpu_stops.read_place(bins, job - rows, settings)
            feed = gpu_feed.start_feed(bins, lists, records, place, lane, settings, stage)
            cursor = gpu_stage.start_cursor(lane, stage)
            pixel = feed.corner + ti.Vector([feed.lane, 0])
            d_left = ti.Vector([0.0, 0.0, 0.0])
            column = blending.start_backward(
                d_left, rgba, depth, d_rgba, d_depth, pixel, settings, variant
            )
            if job < rows:
                d_background += d_left
            elif ti.static(variant.stops):
                gpu_stops.resume(column, bins, job - rows, lane, settings)
            batches = gpu_stops.stretch(bins) if ti.static(variant.stops) else 1
            while gpu_feed.wants_batch(
                feed, blending.any_open(column, settings, variant) & (batches > 0), stage
            ):
                batches -= 1 if ti.static(variant.stops) else 0
                stop, sums = batches == 0, moments_place(feed.index, origin, spacing, variant)
                gpu_feed.next_batch(feed, cursor, lists, records, sums, stop, settings, stage)
                while gpu_stage.any_due(cursor, blending.any_open(column, settings, variant)):
                    slots = gpu_stage.take(cursor, stage)
                    for k in ti.static(range(TOGETHER)):
                        stroke = gpu_stage.read_stroke(slots[k], stage)
                        share = blending.blend_backward(column, stroke, lane, settings, variant)
                        _add_moments(moments, stroke.place, share, held, lane, exchange)
            job += lanes.target.warps
        _flush(moments, held)
        if quotient(thread, BLOCK) < jobs:
            total = block.add_up(d_background, lane, BLOCK, stage.strokes)
            if lane < 3:
                ti.atomic_add(d_meta[BACKGROUND.start + lane], total)
        check_loops(bins)
