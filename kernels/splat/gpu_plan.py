"""One GPU block turns the bins' counts into a plan: room for each list, and the order of work."""

from rlx_splat.kernels import block, sort
from rlx_splat.kernels.language import Ref, Value, ti
from rlx_splat.kernels.splat import listing, view
from rlx_splat.kernels.splat.layout import (
    BIN_WIDTH,
    END,
    EXTRA_PARTS,
    HEADER,
    LONGEST,
    PARTS,
    START,
    STEP,
    bin_field,
)
from rlx_splat.params import MAX_IMAGE_SIDE

BLOCK = 512
MOST_EXTRA_PARTS = 1 << 17  # the room for sorting jobs, which follows the rows in `bins`
_CLEARING_THREADS = 8192
_CLASSES = BLOCK  # of list length; the bits of a float give eight to each doubling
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
def _length_class(count: int) -> int:
    """Falls from the last class, for an empty list, as lists grow."""
    return _CLASSES - 1 - ti.max((ti.bit_cast(ti.cast(count, ti.f32), ti.i32) >> 20) - 127 * 8, 0)


@ti.func
def _read_run(bins: Ref, first: int, end: int, field: int) -> Value:
    """A field of this thread's bins, with zeros from `end` on."""
    values = ti.Vector([0] * _EACH)
    for k in ti.static(range(_EACH)):
        values[k] = bins[bin_field(ti.min(first + k, end - 1), 0) + field]
        values[k] = ti.select(first + k < end, values[k], 0)
    return values


@ti.func
def _count_entries(
    bins: Ref, settings: Ref, band: int, lane: int, steps: Ref, classes: Ref, scan: Ref
) -> ti.i64:
    """Add the large splats to each bin's count. Returns the sum over this thread's bins."""
    above = ti.Vector([0] * _COLUMNS_EACH)
    mine, before, top = ti.i64(0), 0, 0
    while top < settings.bin_count:
        first, end = top + lane * _EACH, ti.min(top + band, settings.bin_count)
        counts, own = _read_run(bins, first, end, END), _read_run(bins, first, end, STEP)
        for k in ti.static(range(_EACH)):
            steps[lane * _EACH + k] = own[k]
        block.sync()
        for k in ti.static(range(_COLUMNS_EACH)):
            place = ti.select(k * BLOCK + lane < settings.bin_columns, k * BLOCK + lane, band)
            while place < end - top:
                above[k] += steps[place]
                steps[place] = above[k]
                place += settings.bin_columns
        block.sync()
        own = ti.Vector([steps[lane * _EACH + k] for k in ti.static(range(_EACH))])
        large, in_band = block.exclusive_sum(own.sum(), lane, BLOCK, scan)
        for k in ti.static(range(_EACH)):
            large += own[k]
            if first + k < end:
                count = counts[k] + before + large
                bins[bin_field(first + k, END)] = count
                mine += count
                ti.atomic_add(classes[_length_class(count)], 1)
        before += in_band
        top += band
    return mine


@ti.func
def plan_lists(bins: Ref, packed: Ref, report: Ref) -> None:
    """From each bin's count: where its list starts, its sorting jobs, and its turn in blending."""
    ti.loop_config(block_dim=BLOCK)
    for lane in range(BLOCK):
        steps = block.shared(BLOCK * _EACH, ti.i32)
        classes = block.shared(_CLASSES, ti.i32)
        scan = block.shared(block.scan_size(BLOCK), ti.i32)
        tally = block.shared(3, ti.i32)
        settings = view.read_settings(packed)
        band = BLOCK * _EACH // settings.bin_columns * settings.bin_columns
        classes[lane] = 0
        if lane < 3:
            tally[lane] = 0
        mine = _count_entries(bins, settings, band, lane, steps, classes, scan)
        # The total may pass 32 bits, so it is added up in two pieces.
        ti.atomic_add(tally[0], ti.cast(mine & 0xFFFFF, ti.i32))
        ti.atomic_add(tally[1], ti.cast(mine >> 20, ti.i32))
        block.sync()
        start, _ = block.exclusive_sum(ti.cast(mine, ti.i32), lane, BLOCK, scan)
        block.sync()
        rank, _ = block.exclusive_sum(classes[lane], lane, BLOCK, scan)
        classes[lane] = rank
        block.sync()
        total = (ti.cast(tally[1], ti.i64) << 20) + tally[0]
        part_size = ti.max(sort.PART_SIZE, ti.cast(total // MOST_EXTRA_PARTS, ti.i32) + 1)
        top = 0
        while top < settings.bin_count:
            first, end = top + lane * _EACH, ti.min(top + band, settings.bin_count)
            counts = _read_run(bins, first, end, END)
            for k in ti.static(range(_EACH)):
                index, count, parts = first + k, counts[k], 1
                if count > sort.CAPACITY:
                    parts = ti.min((count - 1) // part_size + 1, sort.MOST_PARTS)
                    job = bin_field(settings.bin_count, 0) + ti.atomic_add(tally[2], parts - 1)
                    for part in range(1, parts):
                        bins[job + part - 1] = index * sort.MOST_PARTS + part
                if index < end:
                    bins[bin_field(index, START)], bins[bin_field(index, END)] = start, start
                    bins[bin_field(index, PARTS)] = parts
                    turn = ti.atomic_add(classes[_length_class(count)], 1)
                    bins[bin_field(turn, LONGEST)] = index
                start += count
            top += band
        block.sync()
        if lane == 0:
            listing.write_total(bins, report, total)
            bins[EXTRA_PARTS] = tally[2]
