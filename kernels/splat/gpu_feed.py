"""Feeds one row of a bin's tiles with its splats, a batch at a time, in depth order.

A block of 32 threads scans the bin's list for the splats that reach its row, stages their records
in shared memory, and gives each tile a list of its own. Rows never wait for each other: a run of
splats at like depths often lies along one row, and would leave the others idle.
"""

from typing import Any, NamedTuple

from rlx_splat.kernels import block, lanes
from rlx_splat.kernels.language import Ref, Static, Value, compile_time, ti
from rlx_splat.kernels.splat import blending, coverage, layout, view
from rlx_splat.kernels.splat.layout import TILE_HEIGHT, TILES_PER_STRIP
from rlx_splat.kernels.vectors import (
    as_floats,
    join,
    quotient,
    read_aligned,
    read_vector,
    write_aligned,
)

BLOCK = lanes.WARP
BATCH = 64
_LOADS = 4  # of list entries, that a thread has in flight
_QUEUE = 256  # a ring that holds a batch and one more round of loads
_ROUNDS = BATCH // BLOCK
_BLANKS = 4  # that end each tile's list. They point past the batch, to a splat that shows nowhere.
_TURNS = BATCH + _BLANKS + 1  # room for a tile's list, odd to spread the lists over the banks
_MOST_TURNS = 1023  # a mask that changes no index, but shows the compiler that none overflows
_FAINT = -1e3  # the blank's log opacity


class Stage(NamedTuple):
    """A block's shared memory, and how its row is divided."""

    records: Any
    places: Any
    queue: Any
    turns: Any
    votes: Any
    tiles: int  # in the row
    step: int  # splats that a tile takes at a time


@compile_time
def _stride(ray: bool) -> int:
    """Floats for a staged splat: its record and its decay, in whole 16-byte loads."""
    return -(-(layout.record_size(ray) + 1) // 4) * 4


@compile_time
def make_stage(ray: bool, tile_width: int, step: int) -> Stage:
    return Stage(
        block.shared((BATCH + 1) * _stride(ray), ti.f32),
        block.shared(BATCH + 1, ti.i32),
        block.shared(_QUEUE, ti.i32),
        block.shared(BLOCK // tile_width * _TURNS, ti.i32),
        block.shared(BLOCK, ti.i32),
        BLOCK // tile_width,
        step,
    )


@ti.func
def job_count(bins: Ref, capacity: int, settings: Ref) -> int:
    return ti.select(layout.lists_fit(bins, capacity), settings.bin_count * TILES_PER_STRIP, 0)


@ti.func
def _read_ahead(feed: Ref, lists: Ref) -> None:
    for k in ti.static(range(_LOADS)):
        feed.ahead[k] = lists[
            ti.max(ti.min(feed.position + k * BLOCK + feed.lane, feed.end - 1), 0)
        ]


@ti.func
def _place(feed: Ref, wanted: Ref, length: int, stage: Static) -> Value:
    """For the lanes that append to a list, in order: this one's place, and the new length."""
    bits = lanes.ballot(wanted, feed.lane, feed.whole, stage.votes)
    return length + ti.math.popcnt(bits & ~(-1 << feed.lane)), length + ti.math.popcnt(bits)


@ti.func
def _fill_queue(feed: Ref, lists: Ref, stage: Static) -> None:
    while (feed.tail - feed.head < BATCH) & (feed.position < feed.end):
        for k in ti.static(range(_LOADS)):
            wanted = layout.reaches_row(feed.ahead[k], feed.row)
            wanted &= feed.lane + k * BLOCK < feed.end - feed.position
            place, feed.tail = _place(feed, wanted, feed.tail, stage)
            if wanted:
                stage.queue[place & _QUEUE - 1] = layout.listed_splat(feed.ahead[k])
        feed.position += _LOADS * BLOCK
        _read_ahead(feed, lists)
    block.sync()


@ti.func
def _fetch(feed: Ref, lists: Ref, records: Ref, ray: Static, stage: Static) -> None:
    """Start to load the next batch's records, which arrive while this one is blended."""
    _fill_queue(feed, lists, stage)
    feed.fetched = ti.min(feed.tail - feed.head, BATCH)
    for k in ti.static(range(_ROUNDS)):
        slot = k * BLOCK + feed.lane
        queued = stage.queue[feed.head + slot & _QUEUE - 1]
        feed.indices[k] = ti.select(slot < feed.fetched, queued, 0)
        feed.found[k, :] = layout.load_words(records, feed.indices[k], ray)
    feed.head += feed.fetched


@ti.func
def start_feed(
    bins: Ref,
    lists: Ref,
    records: Ref,
    place: Ref,
    lane: int,
    settings: Ref,
    ray: Static,
    stage: Static,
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
        indices=ti.Vector([0] * _ROUNDS),
        found=ti.Matrix([[ti.i64(0)] * (layout.record_size(ray) // 2)] * _ROUNDS),
    )
    _read_ahead(feed, lists)
    _fetch(feed, lists, records, ray, stage)
    return feed


@ti.func
def wants_batch(feed: Ref, still_open: Ref, stage: Static) -> Value:
    """Whether splats remain, and any pixel of the row takes more."""
    return lanes.ballot(still_open & (feed.fetched > 0), feed.lane, feed.whole, stage.votes) != 0


@ti.func
def _stage(splat: Ref, slot: int, ray: Static, stage: Static) -> None:
    values = join(layout.as_values(splat, ray), blending.column_decay(splat), 0.0)
    write_aligned(stage.records, slot, values)


@ti.func
def next_batch(
    feed: Ref, lists: Ref, records: Ref, spacing: Ref, settings: Ref, variant: Static, stage: Static
) -> Value:
    """Stage a batch, and return a cursor on the list of this thread's tile."""
    ray, width = ti.static(variant.ray, BLOCK // stage.tiles)
    lane = feed.lane & BLOCK - 1
    own, length = quotient(lane, width), 0
    lengths = ti.Vector([0] * stage.tiles)
    block.sync()
    for k in ti.static(range(_ROUNDS)):
        slot = k * BLOCK + lane
        splat = layout.as_record(as_floats(feed.found[k, :]), ray)
        _stage(splat, slot, ray, stage)
        stage.places[slot] = layout.moments_place(feed.indices[k], spacing, variant)
        tiles = coverage.tiles_in_row(splat, feed.corner, width, settings, ray)
        tiles = ti.select(slot < feed.fetched, tiles, 0)
        for tile in ti.static(range(stage.tiles)):
            wanted = tiles & 1 << tile != 0
            place, lengths[tile] = _place(feed, wanted, lengths[tile], stage)
            if wanted:
                stage.turns[tile * _TURNS + place] = slot
    for tile in ti.static(range(stage.tiles)):
        length = ti.select(own == tile, lengths[tile], length)
    stage.turns[own * _TURNS + length + (lane & _BLANKS - 1)] = BATCH
    _fetch(feed, lists, records, ray, stage)
    first = own * _TURNS
    return ti.Struct(
        turn=first, end=first + length, slots=read_vector(stage.turns, first, stage.step)
    )


@ti.func
def take(cursor: Ref, stage: Static) -> Value:
    """The slots of the tile's next splats. Past the end of its list, they are blank."""
    slots = cursor.slots
    cursor.turn = ti.min(cursor.turn + stage.step, cursor.end)
    cursor.slots = read_vector(stage.turns, cursor.turn & _MOST_TURNS, stage.step)
    return slots


@ti.func
def staged(slot: int, ray: Static, stage: Static) -> Value:
    """The splat in a slot, and its decay."""
    values = read_aligned(stage.records, slot & 2 * BATCH - 1, _stride(ray))
    return layout.as_record(values, ray), values[layout.record_size(ray)]


@ti.func
def stage_blank(lane: int, ray: Static, stage: Static) -> None:
    if lane == 0:
        blank = layout.as_record(ti.Vector([0.0] * layout.record_size(ray)), ray)
        blank.log_opacity = _FAINT
        _stage(blank, BATCH + block.opaque_zero(lane), ray, stage)
        stage.places[BATCH + block.opaque_zero(lane)] = 0
