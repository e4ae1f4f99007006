"""The GPU's schedule for building each bin's list of splats, in depth order."""

from rlx_splat.kernels import block, lanes, sort
from rlx_splat.kernels.language import Floats, Ints, Longs, Nothing, Ref, Static, Value, ti
from rlx_splat.kernels.splat import coverage, listing, view
from rlx_splat.kernels.splat.gpu_jobs import BLOCK, make_jobs
from rlx_splat.kernels.splat.layout import (
    END,
    ENTRY_STEP,
    EXTRA_PARTS,
    LONGEST,
    LOOPS_CUT,
    PARTS,
    START,
    bin_field,
    lists_fit,
)
from rlx_splat.kernels.vectors import quotient


@ti.func
def check_loops(bins: Ref) -> None:
    """Where the driver may have cut this thread's loops short, find out, and flag it."""
    if ti.static(lanes.target.software):
        turns = 0
        while turns < 2 + ti.min(bins[LOOPS_CUT], 0):
            turns += 1
        if turns < 2:
            bins[LOOPS_CUT] = 1


@ti.func
def _read_box(boxes: Ref, index: int, count: int) -> Value:
    found = ti.Vector([0, 0])
    if index < count:
        found = listing.read_box(boxes, index)
    return found


@ti.func
def _emit(
    records: Ref,
    boxes: Ref,
    count: Ref,
    packed: Ref,
    ray: Static,
    bins: Ref,
    entries: Ref,
    capacity: Ref,
) -> None:
    """A block shares out the bins of its splats evenly, as one splat may have thousands.

    The first block makes the jobs instead.
    """
    ti.loop_config(block_dim=BLOCK)
    for thread in range((1 + lanes.target.blocks) * BLOCK):
        before = block.shared(BLOCK, ti.i32)
        staged = block.shared(2 * BLOCK, ti.i32)
        scan = block.shared(block.scan_size(BLOCK), ti.i32)
        settings = view.read_settings(packed)
        lane = thread & BLOCK - 1
        first = ti.select(lists_fit(bins, capacity), thread - lane - BLOCK, count)
        planner = first < 0
        first = ti.select(planner, count, first)
        ahead = _read_box(boxes, first + lane, count)
        while first < count:
            box, key = ahead
            ahead = _read_box(boxes, first + lane + lanes.target.blocks * BLOCK, count)
            mine = coverage.unpack_box(box, settings)
            below, total = block.exclusive_sum(mine.columns * mine.rows, lane, BLOCK, scan)
            before[lane], staged[lane], staged[BLOCK + lane] = below, box, key
            block.sync()
            item = lane
            while item - lane < total:
                if item < total:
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
        if planner:
            make_jobs(bins, settings.bin_count, block.afresh(lane, first), before, staged, scan)
        check_loops(bins)


@ti.func
def _sort(count: Ref, packed: Ref, bins: Ref, entries: Ref, lists: Ref, capacity: Ref) -> None:
    ti.loop_config(block_dim=sort.BLOCK)
    for thread in range(lanes.target.blocks * sort.BLOCK):
        bin_count, extra = view.read_settings(packed).bin_count, bins[EXTRA_PARTS]
        low_limit = ti.cast(count, ti.f32) * ENTRY_STEP
        job = quotient(thread, sort.BLOCK)
        jobs = ti.select(lists_fit(bins, capacity), extra + bin_count, 0)
        while job < jobs:
            index, part = 0, 0
            if job < extra:
                code = bins[bin_field(bin_count, 0) + job]
                index, part = quotient(code, sort.MOST_PARTS), code & sort.MOST_PARTS - 1
            else:
                index = bins[bin_field(job - extra, LONGEST)]
            start, parts = bins[bin_field(index, START)], bins[bin_field(index, PARTS)]
            length = bins[bin_field(index, END)] - start
            sort.sort_part(
                entries,
                lists,
                start,
                length,
                low_limit,
                part,
                parts,
                block.afresh(thread, index) & sort.BLOCK - 1,
            )
            job += lanes.target.blocks
        check_loops(bins)


@ti.kernel
def order(
    records: Longs,
    boxes: Longs,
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
