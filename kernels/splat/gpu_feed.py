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
from rlx_splat.kernels.vectors import join, quotient, read_aligned, write_vector

BLOCK = lanes.WARP
_BATCH = 64
_LOADS = 4  # of list entries, that a thread has in flight
_QUEUE = 256  # a ring that holds a batch and one more round of loads
_TURNS = _BATCH + 1  # room for a tile's list, padded to spread the lists over the banks


class Stage(NamedTuple):
    """A block's shared memory, and how its row is divided."""

    records: Any
    places: Any
    queue: Any
    turns: Any
    votes: Any
    tiles: int  # in the row


@compile_time
def _stride(ray: bool) -> int:
    """Floats for a staged splat: its record and its decay, in whole 16-byte loads."""
    return -(-(layout.record_size(ray) + 1) // 4) * 4


@compile_time
def make_stage(ray: bool, tile_width: int) -> Stage:
    return Stage(
        block.shared(max(_BATCH * _stride(ray), 4 * TILE_HEIGHT * BLOCK), ti.f32),
        block.shared(_BATCH, ti.i32),
        block.shared(_QUEUE, ti.i32),
        block.shared(BLOCK // tile_width * _TURNS, ti.i32),
        block.shared(BLOCK, ti.i32),
        BLOCK // tile_width,
    )


@ti.func
def job_count(bins: Ref, capacity: int, settings: Ref) -> int:
    return ti.select(layout.lists_fit(bins, capacity), settings.bin_count * TILES_PER_STRIP, 0)


@ti.func
def _read_ahead(feed: Ref, lists: Ref) -> None:
    for k in ti.static(range(_LOADS)):
        feed.ahead[k] = layout.NO_ROWS
        if feed.position + k * BLOCK + feed.lane < feed.end:
            feed.ahead[k] = lists[feed.position + k * BLOCK + feed.lane]


@ti.func
def start_feed(bins: Ref, lists: Ref, job: int, lane: int, settings: Ref) -> Value:
    """The feed of a job's row. Jobs take the bins with the longest lists first."""
    index = bins[layout.bin_field(quotient(job, TILES_PER_STRIP), layout.LONGEST)]
    row = job & TILES_PER_STRIP - 1
    feed = ti.Struct(
        lane=block.afresh(lane, index),
        whole=lanes.warp_is_whole(),
        row=row,
        corner=view.bin_corner(index, settings) + ti.Vector([0, row * TILE_HEIGHT]),
        position=bins[layout.bin_field(index, layout.START)],
        end=bins[layout.bin_field(index, layout.END)],
        ahead=ti.Vector([0] * _LOADS),
        head=0,
        tail=0,
    )
    _read_ahead(feed, lists)
    return feed


@ti.func
def _place(feed: Ref, wanted: Ref, length: int, stage: Static) -> Value:
    """For the lanes that append to a list, in order: this one's place, and the new length."""
    bits = lanes.ballot(wanted, feed.lane, feed.whole, stage.votes)
    return length + ti.math.popcnt(bits & ~(-1 << feed.lane)), length + ti.math.popcnt(bits)


@ti.func
def _fill_queue(feed: Ref, lists: Ref, stage: Static) -> None:
    while (feed.tail - feed.head < _BATCH) & (feed.position < feed.end):
        for k in ti.static(range(_LOADS)):
            wanted = layout.reaches_row(feed.ahead[k], feed.row)
            place, feed.tail = _place(feed, wanted, feed.tail, stage)
            if wanted:
                stage.queue[place & _QUEUE - 1] = layout.listed_splat(feed.ahead[k])
        feed.position += _LOADS * BLOCK
        _read_ahead(feed, lists)
    block.sync()


@ti.func
def wants_batch(feed: Ref, still_open: Ref, stage: Static) -> Value:
    """Whether splats remain, and any pixel of the row takes more."""
    remain = (feed.head < feed.tail) | (feed.position < feed.end)
    return lanes.ballot(still_open & remain, feed.lane, feed.whole, stage.votes) != 0


@ti.func
def next_batch(
    feed: Ref, lists: Ref, records: Ref, spacing: int, settings: Ref, variant: Static, stage: Static
) -> Value:
    """Stage a batch, and return a cursor on the list of this thread's tile."""
    ray, width = ti.static(variant.ray, BLOCK // stage.tiles)
    _fill_queue(feed, lists, stage)
    lengths = ti.Vector([0] * stage.tiles)
    rounds = ti.static(_BATCH // BLOCK)
    indices = ti.Vector([0] * rounds)
    found = ti.Matrix([[0.0] * layout.record_size(ray)] * rounds)
    for k in ti.static(range(rounds)):
        if feed.head + k * BLOCK + feed.lane < feed.tail:
            indices[k] = stage.queue[feed.head + k * BLOCK + feed.lane & _QUEUE - 1]
            found[k, :] = layout.load_record(records, indices[k], ray)
    for k in ti.static(range(rounds)):
        slot, tiles = k * BLOCK + feed.lane, 0
        if feed.head + k * BLOCK + feed.lane < feed.tail:
            splat = layout.as_record(found[k, :], ray)
            tiles = coverage.tiles_in_row(splat, feed.corner, width, settings, ray)
            values = join(found[k, :], blending.column_decay(splat))
            write_vector(stage.records, slot * _stride(ray), values)
            stage.places[slot] = layout.moments_place(indices[k], spacing, variant)
        for tile in ti.static(range(stage.tiles)):
            wanted = tiles & 1 << tile != 0
            place, lengths[tile] = _place(feed, wanted, lengths[tile], stage)
            if wanted:
                stage.turns[tile * _TURNS + place] = slot
    feed.head = ti.min(feed.head + _BATCH, feed.tail)
    block.sync()
    own, length = quotient(feed.lane, width), 0
    for tile in ti.static(range(stage.tiles)):
        length = ti.select(own == tile, lengths[tile], length)
    first = own * _TURNS
    return ti.Struct(
        turn=first, end=first + length, slot=ti.select(length > 0, stage.turns[first], 0)
    )


@ti.func
def take(cursor: Ref, ray: Static, stage: Static) -> Value:
    """The tile's next splat, its decay, and where its moments are. The last splat repeats."""
    slot = cursor.slot & _BATCH - 1
    values = read_aligned(stage.records, slot, _stride(ray))
    cursor.turn += 1
    if cursor.turn < cursor.end:
        cursor.slot = stage.turns[cursor.turn]
    return layout.as_record(values, ray), values[layout.record_size(ray)], stage.places[slot]
