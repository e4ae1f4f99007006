"""Cuts the backward of long rows into stretches that run side by side.

In a real scene a few rows hold far more splats than the rest, and the whole GPU would wait for
them. So the forward stops every few batches to save its row's pixels, and each stop starts a job of
the backward. The stops lie at the end of the `bins` buffer.
"""

from rlx_splat.kernels import block
from rlx_splat.kernels.language import Ref, Static, Value, ti
from rlx_splat.kernels.splat.gpu_jobs import MOST_EXTRA_PARTS
from rlx_splat.kernels.splat.gpu_stage import BATCH, BLOCK
from rlx_splat.kernels.splat.layout import (
    ENTRIES_LOW,
    STOPS,
    TILE_HEIGHT,
    TILES_PER_STRIP,
    bin_field,
)
from rlx_splat.kernels.vectors import join, quotient, read_vector, write_vector

_MOST_STOPS = 1 << 14
_FEWEST_BATCHES = 192 // BATCH  # in a stretch; a feed reads less far ahead than this
_STOP_SIZE = (1 + 4 * TILE_HEIGHT) * BLOCK  # where to go on, then each pixel's colour and light
ROOM = _MOST_STOPS * _STOP_SIZE


@ti.func
def stretch(bins: Ref) -> int:
    """The batches between stops: enough that the room suffices if all splats reach all rows."""
    batches = quotient(bins[ENTRIES_LOW], _MOST_STOPS * BATCH // TILES_PER_STRIP) + 1
    return ti.max(batches, _FEWEST_BATCHES)


@ti.func
def _start_of(stop: int, settings: Ref) -> int:
    return bin_field(settings.bin_count, 0) + MOST_EXTRA_PARTS + stop * _STOP_SIZE


@ti.func
def _word(start: int, row: Static, channel: Static, lane: int) -> int:
    return start + (1 + 4 * row + channel) * BLOCK + lane


@ti.func
def start_stretch(bins: Ref, feed: Ref) -> Value:
    """Note a place in the list, and how many of the row's splats come before it."""
    return ti.Struct(left=stretch(bins), position=feed.position, before=feed.tail)


@ti.func
def save_if_due(
    current: Ref, bins: Ref, job: int, feed: Ref, column: Ref, settings: Ref, stage: Static
) -> None:
    """Call this before each batch of the forward."""
    if current.left == 0:
        block.sync()
        if feed.lane == 0:
            start = _start_of(ti.atomic_add(bins[STOPS], 1), settings)
            blended = feed.head - feed.fetched - current.before
            write_vector(bins, start, ti.Vector([job, current.position, blended]))
            stage.votes[block.opaque_zero(feed.lane)] = start
        block.sync()
        start = stage.votes[block.opaque_zero(feed.lane)]
        block.sync()
        for row in ti.static(range(TILE_HEIGHT)):
            pixel = ti.bit_cast(join(column.sums[row, :], column.transmittance[row]), ti.i32)
            for channel in ti.static(range(4)):
                bins[_word(start, row, channel, feed.lane)] = pixel[channel]
        current = start_stretch(bins, feed)
    current.left -= 1


@ti.func
def read_place(bins: Ref, stop: int, settings: Ref) -> Value:
    """Where the feed starts, as `gpu_feed.start_feed` takes it."""
    return read_vector(bins, _start_of(stop, settings), 3)


@ti.func
def resume(column: Ref, bins: Ref, stop: int, lane: int, settings: Ref) -> None:
    """Move a column of the backward from its first splat to a stop."""
    start = _start_of(stop, settings)
    for row in ti.static(range(TILE_HEIGHT)):
        words = ti.Vector([bins[_word(start, row, k, lane)] for k in ti.static(range(4))])
        pixel = ti.bit_cast(words, ti.f32)
        column.transmittance[row] = pixel.w
        column.behind[row] -= column.seeds[row, :].dot(pixel.xyz)
