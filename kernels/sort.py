"""Sorts one list of distinct, positive 64-bit keys with one or more GPU blocks, in one launch.

A short list is sorted in shared memory. A long one is shared out by value: each block picks the
same sample of keys, takes one range between them, and sorts what falls in it. The work is near
linear for any spread of keys, and no block waits for another.
"""

from rlx_splat.kernels import block
from rlx_splat.kernels.language import Ref, Value, ti
from rlx_splat.kernels.vectors import quotient, read_aligned, read_long

BLOCK = 512
_EACH = 4
CAPACITY = BLOCK * _EACH  # keys that shared memory holds, and the number of buckets
PART_SIZE = CAPACITY * 7 // 8  # leaves room for the sample's error
MOST_PARTS = 256
_SAMPLES_PER_PART = 16
_LARGEST = 2**63 - 1
_GATHERED, _BELOW, _LEAST, _MOST = range(4)


@ti.func
def _high_half(key: ti.i64) -> int:
    return ti.cast(key >> 32, ti.i32)


@ti.func
def _bucket(key: ti.i64, base: ti.i64, scale: float) -> int:
    return ti.min(ti.cast(ti.cast(key - base, ti.f32) * scale, ti.i32), CAPACITY - 1)


@ti.func
def _sort_shared(
    keys: Ref,
    count: int,
    low_limit: float,
    out: Ref,
    start: int,
    lane: int,
    starts: Ref,
    scan: Ref,
    tally: Ref,
) -> None:
    """Spread the keys over even buckets, then rank each among the few in its bucket."""
    mine = ti.Vector([ti.i64(0)] * _EACH)
    least, most = 2**31 - 1, 0
    for k in ti.static(range(_EACH)):
        starts[k * BLOCK + lane] = 0
        if k * BLOCK + lane < count:
            mine[k] = keys[k * BLOCK + lane]
            least, most = ti.min(least, _high_half(mine[k])), ti.max(most, _high_half(mine[k]))
    if lane < count:
        ti.atomic_min(tally[_LEAST], least)
        ti.atomic_max(tally[_MOST], most)
    block.sync()
    base = ti.cast(tally[_LEAST], ti.i64) << 32
    scale = CAPACITY / (ti.cast(tally[_MOST] - tally[_LEAST], ti.f32) * 2.0**32 + low_limit)
    place = ti.Vector([0] * _EACH)
    for k in ti.static(range(_EACH)):
        if k * BLOCK + lane < count:
            bucket = _bucket(mine[k], base, scale)
            place[k] = ti.atomic_add(starts[bucket], 1) * CAPACITY + bucket
    block.sync()
    running, _ = block.exclusive_sum(read_aligned(starts, lane, _EACH).sum(), lane, BLOCK, scan)
    sizes = read_aligned(starts, lane, _EACH)  # again, which frees their registers meanwhile
    for k in ti.static(range(_EACH)):
        starts[lane * _EACH + k] = running
        running += sizes[k]
    if lane == BLOCK - 1:
        starts[lane + (CAPACITY - BLOCK + 1)] = count
    block.sync()
    for k in ti.static(range(_EACH)):
        if k * BLOCK + lane < count:
            keys[starts[place[k] & CAPACITY - 1] + quotient(place[k], CAPACITY)] = mine[k]
    block.sync()
    item = lane
    while item < count:
        key = keys[item]
        bucket = _bucket(key, base, scale)
        rank, other, end = starts[bucket], starts[bucket], starts[bucket + 1]
        while other < end:
            rank += ti.select(keys[other] < key, 1, 0)
            other += 1 + (other >> 30)  # just 1: a loop this short should not be unrolled
        out[start + rank] = ti.cast(key, ti.i32)
        item += BLOCK


@ti.func
def _choose_range(
    source: Ref, start: int, count: int, part: int, parts: int, lane: int, keys: Ref
) -> Value:
    """The range of keys, [low, high), that this part sorts."""
    samples = ti.min(parts * _SAMPLES_PER_PART, BLOCK)
    if lane < samples:
        keys[lane] = read_long(source, start + lane * (count // samples))
    if lane < 2:
        keys[BLOCK + lane] = ti.select(lane == 0, ti.i64(0), ti.i64(_LARGEST))
    block.sync()
    if lane < samples:
        key, rank = keys[lane], 0
        for other in range(samples):
            rank += ti.select(keys[other] < key, 1, 0)
        for side in ti.static(range(2)):
            if (rank > 0) & (rank == (part + side) * samples // parts):
                keys[BLOCK + side] = key
    block.sync()
    return keys[BLOCK], keys[BLOCK + 1]


@ti.func
def _gather(
    source: Ref, start: int, count: int, low: ti.i64, high: ti.i64, lane: int, keys: Ref, tally: Ref
) -> None:
    """Bring the keys in [low, high) to shared memory, as far as they fit, and count the lower."""
    below, first = 0, 0
    while first < count:
        found, wanted = ti.Vector([ti.i64(0)] * _EACH), 0
        for k in ti.static(range(_EACH)):
            found[k] = read_long(source, start + ti.min(first + k * BLOCK + lane, count - 1))
        if count <= CAPACITY:
            for k in ti.static(range(_EACH)):
                keys[k * BLOCK + lane] = found[k]
        else:
            for k in ti.static(range(_EACH)):
                inside = first + k * BLOCK + lane < count
                below += ti.select(inside & (found[k] < low), 1, 0)
                wanted |= ti.select(inside & (low <= found[k]) & (found[k] < high), 1 << k, 0)
        if wanted != 0:
            place = ti.atomic_add(tally[_GATHERED], ti.math.popcnt(wanted))
            for k in ti.static(range(_EACH)):
                if (wanted & 1 << k != 0) & (place < CAPACITY):
                    keys[place] = found[k]
                    place += 1
        first += CAPACITY
    if below > 0:
        ti.atomic_add(tally[_BELOW], below)


@ti.func
def sort_part(
    source: Ref,
    out: Ref,
    start: int,
    count: int,
    low_limit: float,
    part: int,
    parts: int,
    lane: int,
) -> None:
    """Do one of `parts` shares of sorting `count` keys from `start`.

    The keys' low halves, all below `low_limit`, go to the same places in `out`.
    """
    keys = block.shared(CAPACITY, ti.i64)
    starts = block.shared(CAPACITY + 1, ti.i32)
    scan = block.shared(block.scan_size(BLOCK), ti.i32)
    tally = block.shared(4, ti.i32)
    low, end = ti.i64(0), ti.i64(_LARGEST)
    if (count > CAPACITY) & (parts > 1):
        low, end = _choose_range(source, start, count, part, parts, lane, keys)
    elif (part > 0) | (count == 0):
        end = low
    high = end
    while low < end:
        if lane < 4:
            tally[lane] = ti.select(lane == _LEAST, 2**31 - 1, 0)
        block.sync()
        _gather(source, start, count, low, high, lane, keys, tally)
        block.sync()
        gathered = ti.select(count <= CAPACITY, count, tally[_GATHERED])
        if gathered <= CAPACITY:
            _sort_shared(
                keys, gathered, low_limit, out, start + tally[_BELOW], lane, starts, scan, tally
            )
            low, high = high, end
        else:
            # The range holds too much: split it at the median of three of its keys.
            a, b, c = keys[0], keys[CAPACITY // 2], keys[CAPACITY - 1]
            high = ti.max(ti.min(a, b), ti.min(ti.max(a, b), c))
        block.sync()
