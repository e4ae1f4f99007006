"""Feeds one row of a bin's tiles with its splats, a batch at a time, in depth order.

A block of 32 threads scans the bin's list for the splats that reach its row. Rows never wait for
each other: a run of splats at like depths often lies along one row, and would leave the rest idle.
"""

from rlx_splat.kernels import block, lanes
from rlx_splat.kernels.language import Ref, Static, Value, ti
from rlx_splat.kernels.splat import gpu_stage, layout, view
from rlx_splat.kernels.splat.gpu_stage import BATCH, BLOCK, QUEUE
from rlx_splat.kernels.splat.layout import TILE_HEIGHT, TILES_PER_STRIP
from rlx_splat.kernels.vectors import as_floats, quotient

_LOADS = (QUEUE - BATCH) // BLOCK  # of list entries, that a thread has in flight


@ti.func
def job_count(bins: Ref, capacity: int, settings: Ref) -> int:
    return ti.select(layout.lists_fit(bins, capacity), settings.bin_count * TILES_PER_STRIP, 0)


@ti.func
def _read_ahead(feed: Ref, lists: Ref) -> None:
    for k in ti.static(range(_LOADS)):
        entry = ti.min(feed.position + k * BLOCK + feed.lane, feed.end - 1)
        feed.ahead[k] = lists[ti.max(entry, 0)]


@ti.func
def _fill_queue(feed: Ref, lists: Ref, stage: Static) -> None:
    while (feed.tail - feed.head < BATCH) & (feed.position < feed.end):
        for k in ti.static(range(_LOADS)):
            wanted = layout.reaches_row(feed.ahead[k], feed.row)
            wanted &= feed.lane + k * BLOCK < feed.end - feed.position
            bits = lanes.ballot(wanted, feed.lane, feed.whole, stage.votes)
            if wanted:
                place = feed.tail + ti.math.popcnt(bits & ~(-1 << feed.lane))
                stage.queue[place & QUEUE - 1] = feed.ahead[k]
            feed.tail += ti.math.popcnt(bits)
        feed.position += _LOADS * BLOCK
        _read_ahead(feed, lists)
    block.sync()


@ti.func
def _fetch(feed: Ref, lists: Ref, records: Ref, stage: Static) -> None:
    """Start to load the next batch's records, which arrive while this one is blended."""
    _fill_queue(feed, lists, stage)
    feed.fetched = ti.min(feed.tail - feed.head, BATCH)
    queued = layout.listed_splat(stage.queue[feed.head + feed.lane & QUEUE - 1])
    feed.index = ti.select(feed.lane < feed.fetched, queued, 0)
    feed.found = layout.load_words(records, feed.index, stage.ray)
    feed.head += feed.fetched


@ti.func
def start_feed(
    bins: Ref, lists: Ref, records: Ref, place: Ref, lane: int, settings: Ref, stage: Static
) -> Value:
    """The feed of a job's row. Jobs take the bins with the longest lists first.

    `place` is the job, the first entry to read or 0, and how many of the row's splats to skip.
    """
    job, position, skipped = place
    index = bins[layout.bin_field(quotient(job, TILES_PER_STRIP), layout.LONGEST)]
    row = job & TILES_PER_STRIP - 1
    feed = ti.Struct(
        lane=block.afresh(lane, index),
        whole=lanes.warp_is_whole(),
        row=row,
        corner=view.bin_corner(index, settings) + ti.Vector([0, row * TILE_HEIGHT]),
        position=ti.max(position, bins[layout.bin_field(index, layout.START)]),
        end=bins[layout.bin_field(index, layout.END)],
        ahead=ti.Vector([0] * _LOADS),
        head=skipped,
        tail=0,
        fetched=0,
        index=0,
        found=ti.Vector([ti.i64(0)] * (layout.record_size(stage.ray) // 2)),
    )
    _read_ahead(feed, lists)
    _fetch(feed, lists, records, stage)
    return feed


@ti.func
def wants_batch(feed: Ref, still_open: Ref, stage: Static) -> Value:
    """Whether splats remain, and any pixel of the row takes more."""
    return lanes.ballot(still_open & (feed.fetched > 0), feed.lane, feed.whole, stage.votes) != 0


@ti.func
def next_batch(
    feed: Ref,
    cursor: Ref,
    lists: Ref,
    records: Ref,
    place: int,
    stop: Ref,
    settings: Ref,
    stage: Static,
) -> None:
    """Stage a batch. Before a stop, or after the last batch, all that is staged is due.

    `place` is where the moments of the splat `feed.index` are.
    """
    splat, present = layout.as_record(as_floats(feed.found), stage.ray), feed.lane < feed.fetched
    gpu_stage.stage_batch(cursor, splat, present, place, feed, settings, stage)
    _fetch(feed, lists, records, stage)
    gpu_stage.set_due(cursor, stop | (feed.fetched == 0), stage)
