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
from rlx_splat.kernels.vectors import read_aligned, write_aligned
from rlx_splat.params import MAX_IMAGE_SIDE

BLOCK = 512
MOST_EXTRA_PARTS = 1 << 17  # the room for sorting jobs, which follows the rows in `bins`
_CLEARING_THREADS = 8192
_CLASSES = 256  # of list length; the bits of a float give eight to each doubling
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
def _place_lists(
    bins: Ref, settings: Ref, band: int, lane: int, steps: Ref, classes: Ref, scan: Ref
) -> ti.i64:
    """Add the large splats to each bin's count, and give it room. Returns this thread's sum."""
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
        start, lengths = start + used, 0
        for k in ti.static(range(_EACH)):
            lengths |= _length_class(counts[k]) << 8 * k
            if first + k < end:
                bins[bin_field(first + k, START)], bins[bin_field(first + k, END)] = start, start
                ti.atomic_add(classes[_length_class(counts[k])], 1)
            if counts[k] >= sort.CAPACITY:
                bins[bin_field(first + k, PARTS)] = counts[k]
            start += counts[k]
        if first < end:
            bins[bin_field(first, STEP)] = lengths  # stores are dear here, so four share one
        mine += counts.sum()
        before, used, top = before + in_band, used + taken, top + band
    return mine


@ti.func
def _share_out(bins: Ref, index: int, part_size: int, settings: Ref, tally: Ref) -> None:
    """Turn a long list's count into sorting jobs."""
    parts = ti.min((bins[bin_field(index, PARTS)] - 1) // part_size + 1, sort.MOST_PARTS)
    bins[bin_field(index, PARTS)] = parts
    job = bin_field(settings.bin_count, 0) + ti.atomic_add(tally[2], parts - 1)
    for part in range(1, parts):
        bins[job + part - 1] = index * sort.MOST_PARTS + part


@ti.func
def plan_lists(bins: Ref, packed: Ref, report: Ref) -> None:
    """From each bin's count: where its list starts, its sorting jobs, and its turn in blending."""
    ti.loop_config(block_dim=BLOCK)
    for lane in range(BLOCK):
        steps = block.shared(BLOCK * _EACH, ti.i32)
        classes = block.shared(BLOCK, ti.i32)
        scan = block.shared(block.scan_size(BLOCK), ti.i32)
        tally = block.shared(3, ti.i32)
        settings = view.read_settings(packed)
        band = BLOCK * _EACH // settings.bin_columns * settings.bin_columns
        classes[lane] = 0
        if lane < 3:
            tally[lane] = 0
        mine = _place_lists(bins, settings, band, lane, steps, classes, scan)
        # The total may pass 32 bits, so it is added up in two pieces.
        ti.atomic_add(tally[0], ti.cast(mine & 0xFFFFF, ti.i32))
        ti.atomic_add(tally[1], ti.cast(mine >> 20, ti.i32))
        block.sync()
        total = (ti.cast(tally[1], ti.i64) << 20) + tally[0]
        if lane == 0:
            listing.write_total(bins, report, total)
        rank, _ = block.exclusive_sum(classes[lane], lane, BLOCK, scan)
        classes[lane] = rank
        block.sync()
        part_size = ti.max(sort.PART_SIZE, ti.cast(total // MOST_EXTRA_PARTS, ti.i32) + 1)
        top = 0
        while top < settings.bin_count:
            first, end = top + lane * _EACH, ti.min(top + band, settings.bin_count)
            lengths = bins[bin_field(ti.min(first, end - 1), STEP)]
            for k in ti.static(range(_EACH)):
                length = lengths >> 8 * k & _CLASSES - 1
                if first + k < end:
                    bins[bin_field(ti.atomic_add(classes[length], 1), LONGEST)] = first + k
                    if length <= _length_class(sort.CAPACITY):
                        _share_out(bins, first + k, part_size, settings, tally)
            top += band
        block.sync()
        if lane == 0:
            bins[EXTRA_PARTS] = tally[2]
