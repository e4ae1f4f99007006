"""The GPU's schedule for building each bin's list of splats, in depth order."""

from rlx_splat.kernels import block, lanes, sort
from rlx_splat.kernels.language import Floats, Ints, Longs, Nothing, Ref, Static, ti
from rlx_splat.kernels.splat import coverage, listing, view
from rlx_splat.kernels.splat.layout import (
    BIN_ROW,
    END,
    ENTRIES_HIGH,
    ENTRIES_LOW,
    EXTRA_PARTS,
    HEADER,
    LONGEST,
    LOOPS_CUT,
    PARTS,
    START,
    bin_field,
    lists_fit,
)

BLOCK = 256
MOST_EXTRA_PARTS = 1 << 17  # the room for sorting jobs, which follows the rows in `bins`
_CLEARING_THREADS = 8192
_CLASSES = BLOCK  # of list length; the bits of a float give eight to each doubling


@ti.func
def check_loops(bins: Ref) -> None:
    """Where the driver may have cut this thread's loops short, find out, and flag it."""
    if ti.static(lanes.target.cuts_loops):
        turns = 0
        while turns < 2 + ti.min(bins[LOOPS_CUT], 0):
            turns += 1
        if turns < 2:
            bins[LOOPS_CUT] = 1


@ti.func
def clear_bins(bins: Ref, packed: Ref) -> None:
    ti.loop_config(block_dim=BLOCK)
    for thread in range(_CLEARING_THREADS):
        if thread < HEADER:
            bins[thread] = 0
        index, bin_count = thread, view.read_settings(packed).bin_count
        while index < bin_count:
            bins[bin_field(index, END)] = 0
            index += _CLEARING_THREADS


@ti.func
def _length_class(count: int) -> int:
    """Falls from the last class, for an empty list, as lists grow."""
    return _CLASSES - 1 - ti.max((ti.bit_cast(ti.cast(count, ti.f32), ti.i32) >> 20) - 127 * 8, 0)


@ti.func
def plan_lists(bins: Ref, packed: Ref) -> None:
    """From each bin's count: where its list starts, its sorting jobs, and its turn in blending."""
    ti.loop_config(block_dim=BLOCK)
    for lane in range(BLOCK):
        classes = block.shared(_CLASSES, ti.i32)
        scan = block.shared(block.scan_size(BLOCK), ti.i32)
        tally = block.shared(3, ti.i32)
        bin_count = view.read_settings(packed).bin_count
        turns = (bin_count - lane + BLOCK - 1) // BLOCK
        classes[lane] = 0
        if lane < 3:
            tally[lane] = 0
        block.sync()
        mine = ti.i64(0)
        for turn in range(turns):
            count = bins[bin_field(turn * BLOCK + lane, END)]
            mine += count
            ti.atomic_add(classes[_length_class(count)], 1)
        # The total may pass 32 bits, so it is added up in two pieces.
        ti.atomic_add(tally[0], ti.cast(mine & 0xFFFFF, ti.i32))
        ti.atomic_add(tally[1], ti.cast(mine >> 20, ti.i32))
        start, _ = block.exclusive_sum(ti.cast(mine, ti.i32), lane, BLOCK, scan)
        block.sync()
        rank, _ = block.exclusive_sum(classes[lane], lane, BLOCK, scan)
        classes[lane] = rank
        block.sync()
        total = (ti.cast(tally[1], ti.i64) << 20) + tally[0]
        part_size = ti.max(sort.PART_SIZE, ti.cast(total // MOST_EXTRA_PARTS, ti.i32) + 1)
        for turn in range(turns):
            index = turn * BLOCK + lane
            count = bins[bin_field(index, END)]
            parts = 1
            if count > sort.CAPACITY:
                parts = ti.min((count - 1) // part_size + 1, sort.MOST_PARTS)
                job = bin_field(bin_count, 0) + ti.atomic_add(tally[2], parts - 1)
                for part in range(1, parts):
                    bins[job + part - 1] = index * sort.MOST_PARTS + part
            bins[bin_field(index, START)] = start
            bins[bin_field(index, END)] = start
            bins[bin_field(index, PARTS)] = parts
            bins[bin_field(ti.atomic_add(classes[_length_class(count)], 1), LONGEST)] = index
            start += count
        block.sync()
        if lane == 0:
            listing.write_total(bins, total)
            bins[EXTRA_PARTS] = tally[2]


@ti.func
def _emit(
    records: Ref,
    boxes: Ref,
    count: int,
    packed: Ref,
    ray: Static,
    bins: Ref,
    entries: Ref,
    capacity: int,
) -> None:
    """A block shares out the bins of its splats evenly, as one splat may have thousands."""
    ti.loop_config(block_dim=BLOCK)
    for thread in range(lanes.target.blocks * BLOCK):
        before = block.shared(BLOCK, ti.i32)
        staged = block.shared(2 * BLOCK, ti.i32)
        scan = block.shared(block.scan_size(BLOCK), ti.i32)
        settings = view.read_settings(packed)
        lane = thread % BLOCK
        first = ti.select(lists_fit(bins, capacity), thread - lane, count)
        while first < count:
            box, key = 0, 0
            if first + lane < count:
                box, key = boxes[first + lane], boxes[count + first + lane]
            mine = coverage.unpack_box(box, settings)
            below, total = block.exclusive_sum(mine.columns * mine.rows, lane, BLOCK, scan)
            before[lane], staged[lane], staged[BLOCK + lane] = below, box, key
            block.sync()
            item = lane
            while item < total:
                owner = 0
                for step in ti.static([BLOCK >> k for k in range(1, BLOCK.bit_length())]):
                    owner += ti.select(before[owner + step] <= item, step, 0)
                area = coverage.unpack_box(staged[owner], settings)
                nth = item - before[owner]
                row = ti.cast((nth + 0.5) / area.columns, ti.i32)
                column = nth - row * area.columns
                listing.emit(
                    bins,
                    entries,
                    records,
                    first + owner,
                    staged[BLOCK + owner],
                    area,
                    column,
                    row,
                    settings,
                    ray,
                )
                item += BLOCK
            first += lanes.target.blocks * BLOCK
        check_loops(bins)


@ti.func
def _sort(count: int, packed: Ref, bins: Ref, entries: Ref, lists: Ref, capacity: int) -> None:
    ti.loop_config(block_dim=sort.BLOCK)
    for thread in range(lanes.target.blocks * sort.BLOCK):
        bin_count, extra = view.read_settings(packed).bin_count, bins[EXTRA_PARTS]
        job = thread // sort.BLOCK
        jobs = ti.select(lists_fit(bins, capacity), extra + bin_count, 0)
        while job < jobs:
            index, part = 0, 0
            if job < extra:
                code = bins[bin_field(bin_count, 0) + job]
                index, part = code // sort.MOST_PARTS, code % sort.MOST_PARTS
            else:
                index = bins[bin_field(job - extra, LONGEST)]
            start, parts = bins[bin_field(index, START)], bins[bin_field(index, PARTS)]
            length = bins[bin_field(index, END)] - start
            sort.sort_part(entries, lists, start, length, count, part, parts, thread % sort.BLOCK)
            job += lanes.target.blocks
        check_loops(bins)


@ti.kernel
def order(
    records: Floats,
    boxes: Ints,
    count: int,
    packed: Floats,
    ray: Static,
    bins: Ints,
    entries: Longs,
    lists: Ints,
    capacity: int,
) -> Nothing:
    """Fill `lists` with splat indices. It does nothing if they would not fit."""
    _emit(records, boxes, count, packed, ray, bins, entries, capacity)
    _sort(count, packed, bins, entries, lists, capacity)
