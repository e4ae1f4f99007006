"""The GPU's schedule for blending and its backward: a block a row of tiles, and a thread a column.

Each tile follows its own list, so the tiles of a row work on different splats at the same time.
"""

from rlx_splat.kernels import block, lanes
from rlx_splat.kernels.language import Floats, Ints, Longs, Nothing, Ref, Static, ti
from rlx_splat.kernels.splat import blending, gpu_feed, view
from rlx_splat.kernels.splat.gpu_feed import BLOCK
from rlx_splat.kernels.splat.gpu_order import check_loops
from rlx_splat.kernels.splat.layout import TILE_HEIGHT, moment_count
from rlx_splat.kernels.vectors import nonzero, write_vector
from rlx_splat.meta import BACKGROUND, META_SIZE

_CLEARING_BLOCK = 256


@ti.func
def _store_rows(rgba: Ref, staged: Ref, corner: Ref, lane: int, settings: Ref) -> None:
    """Copy pixels from shared memory, with neighbouring lanes on neighbouring values."""
    for row, part in ti.static(ti.ndrange(TILE_HEIGHT, 4)):
        x, y = corner.x * 4 + part * BLOCK + lane, corner.y + row
        value = staged[(row * 4 + part) * BLOCK + lane]
        if (x < settings.size.x * 4) & (y < settings.size.y):
            rgba[y * settings.size.x * 4 + x] = value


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
    capacity: int,
) -> Nothing:
    ti.loop_config(block_dim=BLOCK)
    for thread in range(lanes.target.warps * BLOCK):
        stage = ti.static(gpu_feed.make_stage(variant.ray))
        settings = view.read_settings(packed)
        job, jobs = thread // BLOCK, gpu_feed.job_count(bins, capacity, settings)
        while job < jobs:
            feed = gpu_feed.start_feed(bins, lists, job, thread % BLOCK, settings)
            pixel = feed.corner + ti.Vector([feed.lane, 0])
            top = pixel + 0.5
            column = blending.start_column(pixel, settings, variant)
            while gpu_feed.wants_batch(feed, blending.any_open(column, settings, variant), stage):
                cursor = gpu_feed.next_batch(feed, lists, records, settings, variant.ray, stage)
                while blending.any_open(column, settings, variant) & (cursor.turn < cursor.end):
                    splat, decay, _ = gpu_feed.take(cursor, variant.ray, stage)
                    blending.blend(column, splat, decay, top, settings, variant)
            background = view.read_background(meta)
            block.sync()
            for row in ti.static(range(TILE_HEIGHT)):
                colour, z = blending.finish_pixel(column, row, background, variant)
                write_vector(stage.records, 4 * (row * BLOCK + feed.lane), colour)
                inside = (pixel.x < settings.size.x) & (pixel.y + row < settings.size.y)
                if inside if ti.static(variant.depth) else False:
                    depth[(pixel.y + row) * settings.size.x + pixel.x] = z
            block.sync()
            _store_rows(rgba, stage.records, feed.corner, feed.lane, settings)
            job += lanes.target.warps
        check_loops(bins)


@ti.func
def _clear(values: Ref, count: Ref, size: Static, d_meta: Ref) -> None:
    ti.loop_config(block_dim=_CLEARING_BLOCK)
    for thread in range(lanes.target.blocks * _CLEARING_BLOCK):
        if thread < META_SIZE:
            d_meta[thread] = 0.0
        item = thread
        while item < count * size:
            values[item] = 0.0
            item += lanes.target.blocks * _CLEARING_BLOCK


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
    d_meta: Floats,
    capacity: int,
) -> Nothing:
    """Set `moments`, and clear `d_meta` but for the background's gradient."""
    size = ti.static(moment_count(variant))
    team = ti.static(lanes.target.team)
    _clear(moments, count, size, d_meta)
    ti.loop_config(block_dim=BLOCK)
    for thread in range(lanes.target.warps * BLOCK):
        stage = ti.static(gpu_feed.make_stage(variant.ray))
        exchange = block.shared(lanes.exchange_size(BLOCK), ti.f32)
        settings = view.read_settings(packed)
        lane = thread % BLOCK
        d_background = ti.Vector([0.0, 0.0, 0.0])
        job, jobs = thread // BLOCK, gpu_feed.job_count(bins, capacity, settings)
        while job < jobs:
            feed = gpu_feed.start_feed(bins, lists, job, lane, settings)
            pixel = feed.corner + ti.Vector([feed.lane, 0])
            top = pixel + 0.5
            column = blending.start_backward(
                d_background, rgba, depth, d_rgba, d_depth, pixel, settings, variant
            )
            while gpu_feed.wants_batch(feed, blending.any_open(column, settings, variant), stage):
                cursor = gpu_feed.next_batch(feed, lists, records, settings, variant.ray, stage)
                # The sums need every lane, so the subgroup goes on until all its tiles are done.
                while lanes.any_lane(
                    blending.any_open(column, settings, variant) & (cursor.turn < cursor.end)
                ):
                    cutoff = ti.select(cursor.turn < cursor.end, settings.cutoff, 2.0)
                    splat, decay, index = gpu_feed.take(cursor, variant.ray, stage)
                    share = blending.blend_backward(
                        column, splat, decay, top, cutoff, settings, variant
                    )
                    sums = lanes.team_sums(share, lane, exchange)
                    for r in ti.static(range(sums.n)):
                        element = r * team + (lane & team - 1)
                        if (element < size) & nonzero(sums[r]):
                            ti.atomic_add(moments[index * size + element], sums[r])
            job += lanes.target.warps
        if thread // BLOCK < jobs:
            total = block.add_up(d_background, lane, BLOCK, stage.records)
            if lane < 3:
                ti.atomic_add(d_meta[BACKGROUND.start + lane], total)
        check_loops(bins)
