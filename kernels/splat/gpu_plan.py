"""One GPU block turns the bins' counts into room for each list."""

from rlx_splat.kernels import block
from rlx_splat.kernels.language import Ref, Value, ti
from rlx_splat.kernels.splat import listing, view
from rlx_splat.kernels.splat.layout import (
    BIN_WIDTH,
    END,
    HEADER,
    START,
    STEP,
    bin_field,
)
from rlx_splat.kernels.vectors import read_aligned, write_aligned
from rlx_splat.params import MAX_IMAGE_SIDE

BLOCK = 512
_CLEARING_THREADS = 8192
_EACH = 4  # neighbouring bins that a thread takes from each band of whole rows
_COLUMNS_EACH = MAX_IMAGE_SIDE // BIN_WIDTH // BLOCK


@ti.func
def clear_bins(bins: Ref, packed: Ref) -> None:
    ti.loop_config(block_dim=BLOCK)
    for thread in range(_CLEARING_THREADS):
        if thread < HEADER:
            bins[thread] = 0
        index, bin_count = thread, view.read_settings(packed).bin_count
        while index < bin_count:
            bins[bin_field(index, END)], bins[bin_field(index, STEP)] = 0, 0
            index += _CLEARING_THREADS


@ti.func
def _read_run(bins: Ref, first: int, end: int, field: int) -> Value:
    """A field of this thread's bins, with zeros from `end` on."""
    values = ti.Vector([0] * _EACH)
    for k in ti.static(range(_EACH)):
        values[k] = bins[bin_field(ti.min(first + k, end - 1), 0) + field]
        values[k] = ti.select(first + k < end, values[k], 0)
    return values


@ti.func
def _place_lists(bins: Ref, settings: Ref, lane: int, steps: Ref, scan: Ref) -> ti.i64:
    """Add the large splats to each bin's count, and give it room. Returns this thread's sum."""
    band = BLOCK * _EACH // settings.bin_columns * settings.bin_columns
    above = ti.Vector([0] * _COLUMNS_EACH)
    mine, before, used, top = ti.i64(0), 0, 0, 0
    while top < settings.bin_count:
        first, end = top + lane * _EACH, ti.min(top + band, settings.bin_count)
        counts, own = _read_run(bins, first, end, END), _read_run(bins, first, end, STEP)
        write_aligned(steps, lane, own)
        block.sync()
        for k in ti.static(range(_COLUMNS_EACH)):
            place = ti.select(k * BLOCK + lane < settings.bin_columns, k * BLOCK + lane, band)
            while place < end - top:
                above[k] += steps[place]
                steps[place] = above[k]
                place += settings.bin_columns
        block.sync()
        own = read_aligned(steps, lane, _EACH)
        large, in_band = block.exclusive_sum(own.sum(), lane, BLOCK, scan)
        for k in ti.static(range(_EACH)):
            large += own[k]
            counts[k] = ti.select(first + k < end, counts[k] + before + large, 0)
        block.sync()
        start, taken = block.exclusive_sum(counts.sum(), lane, BLOCK, scan)
        start += used
        for k in ti.static(range(_EACH)):
            if first + k < end:
                bins[bin_field(first + k, START)], bins[bin_field(first + k, END)] = start, start
            start += counts[k]
        mine += counts.sum()
        before, used, top = before + in_band, used + taken, top + band
    return mine


@ti.func
def plan_lists(bins: Ref, packed: Ref, report: Ref) -> None:
    """From each bin's count, where its list starts."""
    ti.loop_config(block_dim=BLOCK)
    for lane in range(BLOCK):
        steps = block.shared(BLOCK * _EACH, ti.i32)
        scan = block.shared(block.scan_size(BLOCK), ti.i32)
        tally = block.shared(2, ti.i32)
        if lane < 2:
            tally[lane] = 0
        mine = _place_lists(bins, view.read_settings(packed), lane, steps, scan)
        # The total may pass 32 bits, so it is added up in two pieces.
        ti.atomic_add(tally[0], ti.cast(mine & 0xFFFFF, ti.i32))
        ti.atomic_add(tally[1], ti.cast(mine >> 20, ti.i32))
        block.sync()
        if lane == 0:
            listing.write_total(bins, report, (ti.cast(tally[1], ti.i64) << 20) + tally[0])
