"""The splats that a row of tiles has at hand, in shared memory, and each tile's way through them.

A tile has a word for each batch, with a bit for each splat that reaches it. Several batches are
staged at once, so a tile with little to do in one goes on to the next while the others catch up.
"""

from typing import Any, NamedTuple

from rlx_splat.kernels import block, lanes
from rlx_splat.kernels.language import Ref, Static, Value, compile_time, ti
from rlx_splat.kernels.splat import blending, coverage, layout
from rlx_splat.kernels.vectors import join, quotient, take_lowest, write_aligned

BLOCK = lanes.WARP
BATCH = BLOCK
TOGETHER = 2  # splats that a tile takes at a time
QUEUE = 128  # list entries that wait for the stage, in a ring
_SLOTS = BATCH + 1  # in a batch: the last is a blank, for a tile that has no splat left
_FAINT = -1e3  # the blank's log opacity


class Stage(NamedTuple):
    """A block's shared memory, and how its row is divided."""

    strokes: Any
    masks: Any
    queue: Any
    votes: Any
    depth: int  # in batches
    tiles: int  # in the row
    size: int  # of a stroke, in whole 16-byte loads
    ray: bool
    backward: bool


@compile_time
def make_stage(ray: bool, tile_width: int, backward: bool) -> Stage:
    depth = 4 if lanes.target.roomy else 2
    tiles, size = BLOCK // tile_width, 16 if ray else 12
    return Stage(
        block.shared(depth * _SLOTS * size, ti.f32),
        block.shared(depth * tiles, ti.i32),
        block.shared(QUEUE, ti.i32),
        block.shared(BLOCK, ti.i32),
        *(depth, tiles, size, ray, backward),
    )


@compile_time
def _as_values(stroke: Value, place: Value, stage: Stage) -> Value:
    """Colours lie among the rest, or a compiler would put off their load, and stall."""
    shape = stroke.start, stroke.whiten, stroke.log_opacity
    last = ti.bit_cast(place, ti.f32) if stage.backward else stroke.bend
    return join(*shape, stroke.features, stroke.decay, last, *(stroke.tilt, 0.0) * stage.ray)


@ti.func
def read_stroke(slot: int, stage: Static) -> Value:
    """In the backward it also has the `place` of its moments."""
    values = ti.Vector([stage.strokes[slot + k] for k in ti.static(range(stage.size))])
    return ti.Struct(
        start=values[0:2],
        whiten=values[2:5],
        log_opacity=values[5],
        features=values[6:10],
        decay=values[10],
        bend=blending.bend(values[4]) if ti.static(stage.backward) else values[11],
        place=ti.bit_cast(values[11], ti.i32),
        tilt=values[values.n - 4 : values.n - 1],  # only the ray footprint has one
    )


@ti.func
def _write_stroke(number: int, splat: Ref, place: int, corner: Ref, stage: Static) -> None:
    stroke = blending.make_stroke(splat, blending.column_decay(splat), corner + 0.5)
    write_aligned(stage.strokes, number, _as_values(stroke, place, stage))


@ti.func
def start_cursor(lane: int, stage: Static) -> Value:
    """Empty the stage. Returns where this thread's tile stands."""
    block.sync()
    if lane < stage.depth:
        blank = layout.as_record(ti.Vector([0.0] * layout.record_size(stage.ray)), stage.ray)
        blank.log_opacity = _FAINT
        _write_stroke(lane * _SLOTS + BATCH, blank, 0, blank.centre, stage)
    return ti.Struct(
        tile=quotient(lane, BLOCK // stage.tiles),
        staged=0,  # batches so far
        due=0,  # the batches before this one must be done before another is staged
        batch=0,  # the tile's own
        mask=0,  # what is left of that
    )


@ti.func
def _read_mask(cursor: Ref, stage: Static) -> int:
    return stage.masks[(cursor.batch & stage.depth - 1) * stage.tiles + cursor.tile]


@ti.func
def stage_batch(
    cursor: Ref, splat: Ref, present: Ref, place: int, feed: Ref, settings: Ref, stage: Static
) -> None:
    """Put each thread's splat, if it has one, in place of the oldest batch."""
    lane, ring = feed.lane & BLOCK - 1, cursor.staged & stage.depth - 1
    first, last = coverage.columns_in_row(splat, feed.corner, settings, stage.ray)
    last = ti.select(present & (first <= last), last, -1)
    width, masks = ti.static(BLOCK // stage.tiles), ti.Vector([0] * stage.tiles)
    for tile in ti.static(range(stage.tiles)):
        reached = (first < (tile + 1) * width) & (last >= tile * width)
        masks[tile] = lanes.ballot(reached, lane, feed.whole, stage.votes)
    block.sync()
    _write_stroke(ring * _SLOTS + lane, splat, place, feed.corner, stage)
    if lane == 0:
        write_aligned(stage.masks, ring, masks)
        # A tile that gets ahead finds nothing. Those on the oldest batch already hold its mask.
        write_aligned(stage.masks, ring + 1 & stage.depth - 1, masks * 0)
    block.sync()
    if cursor.batch < cursor.due:  # all its pixels have closed
        cursor.batch = cursor.staged
    if cursor.batch == cursor.staged:
        cursor.mask = _read_mask(cursor, stage)
    cursor.staged += 1


@ti.func
def set_due(cursor: Ref, everything: Ref, stage: Static) -> None:
    cursor.due = cursor.staged - ti.select(everything, 0, stage.depth - 1)


@ti.func
def any_due(cursor: Ref, still_open: Ref) -> Value:
    """Whether a tile of the subgroup must take more splats before the next batch is staged."""
    return lanes.any_lane(still_open & (cursor.batch < cursor.due))


@ti.func
def take(cursor: Ref, stage: Static) -> Value:
    """Where the strokes of the tile's next splats start."""
    slots = ti.Vector([0] * TOGETHER)
    first = (cursor.batch & stage.depth - 1) * (_SLOTS * stage.size)
    for k in ti.static(range(TOGETHER)):
        slots[k] = first + take_lowest(cursor.mask) * stage.size  # the blank, if no bit is set
    cursor.batch = ti.min(cursor.batch + ti.select(cursor.mask == 0, 1, 0), cursor.staged)
    whole = _read_mask(cursor, stage)
    cursor.mask = ti.select(cursor.mask == 0, whole, cursor.mask)
    return slots
