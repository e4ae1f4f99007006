"""Feeds one row of a bin's tiles with its splats, a batch at a time, in depth order.

A block of 32 threads scans the bin's list for the splats that reach its row, stages them in shared
memory, and gives each tile a list of its own. Two batches are staged at once, so a tile that is
done with the older goes on to the newer. Rows never wait for each other: a run of splats at like
depths often lies along one row, and would leave the others idle.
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
BATCH = 32
_LOADS = 4  # of list entries, that a thread has in flight
_QUEUE = 256  # a ring that holds a batch and one more round of loads
_ROUNDS = BATCH // BLOCK
_BLANK = 2 * BATCH  # the slot of a splat that shows nowhere
_FAINT = -1e3  # its log opacity
_PADDING = 8  # blanks after a tile's list: up to a whole step, and one step more
_TURNS = BATCH + _PADDING + 1  # room for a tile's list, odd to spread the lists over the banks
_INDEX_MASK = 4095  # changes no index, but shows the compiler that none overflows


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
    """Floats for a staged stroke, in whole 16-byte loads."""
    return 16 if ray else 12


@compile_time
def make_stage(ray: bool, tile_width: int, step: int) -> Stage:
    return Stage(
        block.shared((_BLANK + 1) * _stride(ray), ti.f32),
        block.shared(_BLANK + 1, ti.i32),
        block.shared(_QUEUE, ti.i32),
        block.shared(2 * BLOCK // tile_width * _TURNS, ti.i32),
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
        half=0,  # of the stage, that the next batch takes
        left=0,  # how many staged splats this thread's tile has yet to take
        newer=0,  # how many of those, at most, are of the newer batch
        kept=0,  # how many may be left when the next batch is staged
        ends=ti.Vector([0, 0]),  # less `left`, where the next splat is listed: older, and newer
        slots=ti.Vector([0] * stage.step),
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


@compile_time
def _as_values(stroke: Value, ray: bool) -> Value:
    """Colours lie among the rest, or a compiler would put off their load, and stall."""
    shape, steps = (stroke.start, stroke.whiten, stroke.log_opacity), (stroke.decay, stroke.bend)
    return join(*shape, stroke.features, *steps, *((stroke.tilt, 0.0) if ray else ()))


@ti.func
def staged(slot: int, ray: Static, stage: Static) -> Value:
    """The stroke in a slot."""
    values = read_aligned(stage.records, slot & _INDEX_MASK, _stride(ray))
    return ti.Struct(
        start=values[0:2],
        whiten=values[2:5],
        log_opacity=values[5],
        features=values[6:10],
        decay=values[10],
        bend=values[11],
        tilt=values[values.n - 4 : values.n - 1],  # only the ray footprint has one
    )


@ti.func
def _stage(splat: Ref, slot: int, corner: Ref, ray: Static, stage: Static) -> None:
    stroke = blending.make_stroke(splat, blending.column_decay(splat), corner + 0.5)
    values = _as_values(stroke, ray)
    write_aligned(stage.records, slot, values)


@ti.func
def stage_blank(lane: int, ray: Static, stage: Static) -> None:
    if lane == 0:
        blank = layout.as_record(ti.Vector([0.0] * layout.record_size(ray)), ray)
        blank.log_opacity = _FAINT
        _stage(blank, _BLANK + block.opaque_zero(lane), blank.centre, ray, stage)
        stage.places[_BLANK + block.opaque_zero(lane)] = 0


@ti.func
def _stage_batch(feed: Ref, spacing: Ref, settings: Ref, variant: Static, stage: Static) -> Value:
    """Returns where the list of this thread's tile starts, and its length."""
    ray, width = ti.static(variant.ray, BLOCK // stage.tiles)
    lane, half = feed.lane & BLOCK - 1, feed.half & 1
    lengths = ti.Vector([0] * stage.tiles)
    for k in ti.static(range(_ROUNDS)):
        slot = half * BATCH + k * BLOCK + lane
        splat = layout.as_record(as_floats(feed.found[k, :]), ray)
        _stage(splat, slot, feed.corner, ray, stage)
        stage.places[slot] = layout.moments_place(feed.indices[k], spacing, variant)
        tiles = coverage.tiles_in_row(splat, feed.corner, width, settings, ray)
        tiles = ti.select(k * BLOCK + lane < feed.fetched, tiles, 0)
        for tile in ti.static(range(stage.tiles)):
            wanted = tiles & 1 << tile != 0
            place, lengths[tile] = _place(feed, wanted, lengths[tile], stage)
            if wanted:
                stage.turns[(half * stage.tiles + tile) * _TURNS + place] = slot
    own, length = quotient(lane, width), 0
    for tile in ti.static(range(stage.tiles)):
        length = ti.select(own == tile, lengths[tile], length)
    first = (half * stage.tiles + own) * _TURNS
    for k in ti.static(range(0, _PADDING, width)):
        stage.turns[first + length + k + (lane & width - 1)] = _BLANK
    return first, length


@ti.func
def _look_up(feed: Ref, stage: Static) -> None:
    turn = ti.select(feed.left > feed.newer, feed.ends.x, feed.ends.y) - feed.left
    feed.slots = read_vector(stage.turns, turn & _INDEX_MASK, stage.step)


@ti.func
def next_batch(
    feed: Ref,
    lists: Ref,
    records: Ref,
    spacing: Ref,
    whole: Ref,
    settings: Ref,
    variant: Static,
    stage: Static,
) -> None:
    """Stage a batch in place of the older. With `whole`, or if it is the last, all of it is due."""
    block.sync()
    first, length = _stage_batch(feed, spacing, settings, variant, stage)
    _fetch(feed, lists, records, variant.ray, stage)
    steps = ti.cast(ti.cast(length + stage.step - 1, ti.u32) // stage.step, ti.i32)
    feed.half ^= 1
    feed.newer = steps * stage.step
    feed.left = ti.min(feed.left, feed.kept) + feed.newer  # a tile that has closed lags behind
    feed.kept = ti.select(whole | (feed.fetched == 0), 0, feed.newer)
    feed.ends = ti.Vector([feed.ends.y + feed.newer, first + feed.newer])
    _look_up(feed, stage)


@ti.func
def any_due(feed: Ref, still_open: Ref) -> Value:
    """Whether a tile of the subgroup must take more splats before the next batch is staged."""
    return lanes.any_lane(still_open & (feed.left > feed.kept))


@ti.func
def take(feed: Ref, stage: Static) -> Value:
    """The slots of the tile's next splats. Past the end of its list, they are blank."""
    slots = feed.slots
    feed.left = ti.max(feed.left - stage.step, 0)
    _look_up(feed, stage)
    return slots
