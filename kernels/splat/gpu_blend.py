"""The GPU's schedule for blending and its backward: a block a bin, and a thread a column.

The block stages a batch of its list in shared memory, with a bit for each tile that each splat
reaches. The threads of a tile then visit only the splats whose bit is set, so neighbouring tiles
in one subgroup work on different splats at the same time.
"""

from rlx_splat.kernels import block, lanes
from rlx_splat.kernels.language import Floats, Ints, Nothing, Ref, Static, Value, compile_time, ti
from rlx_splat.kernels.splat import blending, coverage, view
from rlx_splat.kernels.splat.gpu_order import check_loops
from rlx_splat.kernels.splat.layout import (
    BIN_HEIGHT,
    BIN_WIDTH,
    END,
    LONGEST,
    START,
    STRIPS,
    TILE_HEIGHT,
    TILE_WIDTH,
    TILES_PER_STRIP,
    bin_field,
    lists_fit,
    moment_count,
    read_record,
    record_size,
    write_record,
)
from rlx_splat.kernels.vectors import quotient, write_vector
from rlx_splat.meta import BACKGROUND, META_SIZE

BLOCK = STRIPS * TILES_PER_STRIP * TILE_WIDTH
_BATCH = 256
_WORDS = _BATCH // 32  # of bits, for each tile
_TILES = STRIPS * TILES_PER_STRIP
_MASK_ROW = 36  # 32 masks, padded to spread the rows over the banks


@compile_time
def _stride(ray: bool) -> int:
    """Floats for a staged splat: its record, its decay and its index, in whole 16-byte loads."""
    return -(-(record_size(ray) + 2) // 4) * 4


@ti.func
def _column_offset(lane: int) -> Value:
    """Where in its bin a thread's column starts."""
    tile = quotient(lane, TILE_WIDTH)
    x = quotient(tile, TILES_PER_STRIP) * TILE_WIDTH + (lane & TILE_WIDTH - 1)
    return ti.Vector([x, (tile & TILES_PER_STRIP - 1) * TILE_HEIGHT])


@ti.func
def _stage(
    records: Ref,
    lists: Ref,
    first: int,
    end: int,
    corner: Ref,
    lane: int,
    settings: Ref,
    ray: Static,
    staged: Ref,
    masks: Ref,
    words: Ref,
) -> Value:
    """Stage the batch from `first`, and return a cursor before this tile's first splat."""
    lane = block.afresh(lane, first)
    for slot_base in ti.static(range(0, _BATCH, BLOCK)):
        slot, mask = slot_base + lane, 0
        if first + slot < end:
            index = lists[first + slot]
            splat = read_record(records, index * record_size(ray), ray)
            mask = coverage.tile_mask(splat, corner, settings, ray)
            write_record(staged, slot * _stride(ray), splat, ray)
            staged[slot * _stride(ray) + record_size(ray)] = blending.column_decay(splat)
            staged[slot * _stride(ray) + record_size(ray) + 1] = ti.bit_cast(
                index | 1 << 30, ti.f32
            )
        masks[quotient(slot, 32) * _MASK_ROW + (slot & 31)] = mask
    block.sync()
    tile, own = 1 << quotient(lane, TILE_WIDTH), quotient(lane, TILE_WIDTH) * _WORDS
    for word_base in ti.static(range(0, _WORDS, TILE_WIDTH)):
        word, bits = word_base + (lane & TILE_WIDTH - 1), ti.u32(0)
        for k in ti.static(range(32)):
            if masks[word * _MASK_ROW + k] & tile:
                bits |= ti.u32(1 << k)
        words[own + word] = ti.bit_cast(bits, ti.i32)
    block.sync()
    return ti.Struct(bits=0, word=own - 1, last=own + quotient(ti.min(end - first, _BATCH) - 1, 32))


@ti.func
def _has_more(cursor: Ref) -> Value:
    return (cursor.bits != 0) | (cursor.word < cursor.last)


@ti.func
def _advance(cursor: Ref, words: Ref, ray: Static) -> Value:
    """Whether the tile has a splat this turn, and where it is staged. Empty words cost a turn."""
    if (cursor.bits == 0) & (cursor.word < cursor.last):
        cursor.word += 1
        cursor.bits = words[cursor.word]
    found = cursor.bits != 0
    lower = cursor.bits - 1
    slot = (cursor.word & _WORDS - 1) * 32 + ti.math.popcnt(lower & ~cursor.bits)
    cursor.bits &= lower
    return found, slot * _stride(ray)


@ti.func
def _next_batch(first: int, end: int, still_open: Ref, wanted: Ref, lane: int) -> int:
    """Where the next batch starts, or `end` if no pixel of the bin takes more."""
    if still_open:
        wanted[0] = first
    block.sync()
    return ti.select(wanted[0] == first, first + _BATCH, end)


@ti.func
def _store_bin(rgba: Ref, staged: Ref, corner: Ref, lane: int, settings: Ref) -> None:
    """Copy a bin's pixels from shared memory, with neighbouring lanes on neighbouring values."""
    width = ti.static(4 * BIN_WIDTH)
    x = corner.x * 4 + (lane & width - 1)
    if x < settings.size.x * 4:
        for turn in ti.static(range(BIN_HEIGHT * width // BLOCK)):
            y = corner.y + turn * (BLOCK // width) + quotient(lane, width)
            if y < settings.size.y:
                rgba[y * settings.size.x * 4 + x] = staged[turn * BLOCK + lane]


@ti.kernel
def blend(
    records: Floats,
    bins: Ints,
    lists: Ints,
    meta: Floats,
    packed: Floats,
    variant: Static,
    rgba: Floats,
    depth: Floats,
    capacity: int,
) -> Nothing:
    ti.loop_config(block_dim=BLOCK)
    for thread in range(lanes.target.blocks * BLOCK):
        staged = block.shared(
            max(_BATCH * _stride(variant.ray), 4 * BIN_WIDTH * BIN_HEIGHT), ti.f32
        )
        masks = block.shared(_WORDS * _MASK_ROW, ti.i32)
        words = block.shared(_TILES * _WORDS, ti.i32)
        wanted = block.shared(1, ti.i32)
        settings = view.read_settings(packed)
        rank = ti.select(lists_fit(bins, capacity), thread // BLOCK, settings.bin_count)
        while rank < settings.bin_count:
            index = bins[bin_field(rank, LONGEST)]
            first, end = bins[bin_field(index, START)], bins[bin_field(index, END)]
            corner = view.bin_corner(index, settings)
            lane = block.afresh(thread % BLOCK, index)
            offset = _column_offset(lane)
            pixel = corner + offset
            top = pixel + 0.5
            column = blending.start_column(pixel, settings, variant)
            while first < end:
                cursor = _stage(
                    records,
                    lists,
                    first,
                    end,
                    corner,
                    lane,
                    settings,
                    variant.ray,
                    staged,
                    masks,
                    words,
                )
                while blending.any_open(column, settings, variant) & _has_more(cursor):
                    found, start = _advance(cursor, words, variant.ray)
                    if found:
                        splat = read_record(staged, start, variant.ray)
                        decay = staged[start + record_size(variant.ray)]
                        blending.blend(column, splat, decay, top, settings, variant)
                first = _next_batch(
                    first, end, blending.any_open(column, settings, variant), wanted, lane
                )
            background = view.read_background(meta)
            for row in ti.static(range(TILE_HEIGHT)):
                colour, z = blending.finish_pixel(column, row, background, variant)
                write_vector(staged, 4 * ((offset.y + row) * BIN_WIDTH + offset.x), colour)
                inside = (pixel.x < settings.size.x) & (pixel.y + row < settings.size.y)
                if inside if ti.static(variant.depth) else False:
                    depth[(pixel.y + row) * settings.size.x + pixel.x] = z
            block.sync()
            _store_bin(rgba, staged, corner, lane, settings)
            block.sync()
            rank += lanes.target.blocks
        check_loops(bins)


@ti.func
def _clear(values: Ref, count: Ref, size: Static, d_meta: Ref) -> None:
    ti.loop_config(block_dim=BLOCK)
    for thread in range(lanes.target.blocks * BLOCK):
        if thread < META_SIZE:
            d_meta[thread] = 0.0
        item = thread
        while item < count * size:
            values[item] = 0.0
            item += lanes.target.blocks * BLOCK


@ti.kernel
def blend_backward(
    records: Floats,
    bins: Ints,
    lists: Ints,
    count: int,
    packed: Floats,
    variant: Static,
    rgba: Floats,
    depth: Floats,
    d_rgba: Floats,
    d_depth: Floats,
    moments: Floats,
    d_meta: Floats,
    capacity: int,
) -> Nothing:
    """Set `moments`, and clear `d_meta` but for the background's gradient."""
    size = ti.static(moment_count(variant))
    team = ti.static(lanes.target.team)
    _clear(moments, count, size, d_meta)
    ti.loop_config(block_dim=BLOCK)
    for thread in range(lanes.target.blocks * BLOCK):
        staged = block.shared(_BATCH * _stride(variant.ray), ti.f32)
        masks = block.shared(_WORDS * _MASK_ROW, ti.i32)
        words = block.shared(_TILES * _WORDS, ti.i32)
        wanted = block.shared(1, ti.i32)
        exchange = block.shared(lanes.exchange_size(BLOCK), ti.f32)
        settings = view.read_settings(packed)
        lane = thread % BLOCK
        d_background = ti.Vector([0.0, 0.0, 0.0])
        rank = ti.select(lists_fit(bins, capacity), thread // BLOCK, settings.bin_count)
        while rank < settings.bin_count:
            index = bins[bin_field(rank, LONGEST)]
            first, end = bins[bin_field(index, START)], bins[bin_field(index, END)]
            corner = view.bin_corner(index, settings)
            pixel = corner + _column_offset(block.afresh(lane, index))
            top = pixel + 0.5
            column = blending.start_backward(
                d_background, rgba, depth, d_rgba, d_depth, pixel, settings, variant
            )
            while first < end:
                cursor = _stage(
                    records,
                    lists,
                    first,
                    end,
                    corner,
                    lane,
                    settings,
                    variant.ray,
                    staged,
                    masks,
                    words,
                )
                # The sums need every lane, so the subgroup goes on until all its tiles are done.
                while lanes.any_lane(
                    blending.any_open(column, settings, variant) & _has_more(cursor)
                ):
                    found, start = _advance(cursor, words, variant.ray)
                    start = ti.select(found, start, 0)
                    splat = read_record(staged, start, variant.ray)
                    decay = staged[start + record_size(variant.ray)]
                    row = (
                        ti.bit_cast(staged[start + record_size(variant.ray) + 1], ti.i32) ^ 1 << 30
                    )
                    cutoff = ti.select(found, settings.cutoff, 2.0)
                    share = blending.blend_backward(
                        column, splat, decay, top, cutoff, settings, variant
                    )
                    sums = lanes.team_sums(share, lane, exchange)
                    for r in ti.static(range(sums.n)):
                        element = r * team + (lane & team - 1)
                        if (element < size) & (sums[r] != 0):
                            ti.atomic_add(moments[row * size + element], sums[r])
                first = _next_batch(
                    first, end, blending.any_open(column, settings, variant), wanted, lane
                )
            rank += lanes.target.blocks
        if thread // BLOCK < settings.bin_count:
            total = block.add_up(d_background, lane, BLOCK, staged, exchange)
            if lane < 3:
                ti.atomic_add(d_meta[BACKGROUND.start + lane], total)
        check_loops(bins)
