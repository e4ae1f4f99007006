"""One GPU block puts the bins in order, longest list first, and shares out the longest sorts.

It runs beside the blocks that fill the lists, so it goes by the room that each list was given.
"""

from rlx_splat.kernels import block, sort
from rlx_splat.kernels.language import Ref, Value, ti
from rlx_splat.kernels.splat.layout import (
    ENTRIES_LOW,
    EXTRA_PARTS,
    LONGEST,
    PARTS,
    START,
    bin_field,
)
from rlx_splat.kernels.vectors import quotient

BLOCK = 256  # a thread for each class of length; the bits of a float give eight to each doubling
MOST_EXTRA_PARTS = 1 << 17  # the room for sorting jobs, which follows the rows in `bins`
_EACH = 4  # neighbouring bins that a thread takes at a time


@ti.func
def _length_class(count: int) -> int:
    """Falls from the last class, for an empty list, as lists grow."""
    return BLOCK - 1 - ti.max((ti.bit_cast(ti.cast(count, ti.f32), ti.i32) >> 20) - 127 * 8, 0)


@ti.func
def _read_lengths(bins: Ref, first: int, bin_count: int) -> Value:
    starts = ti.Vector([0] * (_EACH + 1))
    for k in ti.static(range(_EACH + 1)):
        starts[k] = bins[ti.select(first + k < bin_count, bin_field(first + k, START), ENTRIES_LOW)]
    return starts[1:] - starts[:_EACH]


@ti.func
def _share_out(bins: Ref, index: int, length: int, bin_count: int, extra: Ref, lane: int) -> None:
    """Make sorting jobs of a long list."""
    part_size = ti.max(sort.PART_SIZE, quotient(bins[ENTRIES_LOW], MOST_EXTRA_PARTS) + 1)
    parts = ti.min((length - 1) // part_size + 1, sort.MOST_PARTS)
    bins[bin_field(index, PARTS)] = parts
    job = bin_field(bin_count, 0) + ti.atomic_add(extra[block.opaque_zero(lane)], parts - 1)
    for part in range(1, parts):
        bins[job + part - 1] = index * sort.MOST_PARTS + part


@ti.func
def make_jobs(bins: Ref, bin_count: int, lane: int, classes: Ref, extra: Ref, scan: Ref) -> None:
    """`classes` and `extra` are shared arrays with an integer for each thread."""
    classes[lane], extra[lane] = 0, 0
    for placing in ti.static([False, True]):
        block.sync()
        top = 0
        while top < bin_count:
            first = top + lane * _EACH
            lengths = _read_lengths(bins, first, bin_count)
            for k in ti.static(range(_EACH)):
                if first + k < bin_count:
                    rank = ti.atomic_add(classes[_length_class(lengths[k])], 1)
                    if ti.static(placing):
                        bins[bin_field(rank, LONGEST)] = first + k
                        if lengths[k] > sort.CAPACITY:
                            _share_out(bins, first + k, lengths[k], bin_count, extra, lane)
            top += BLOCK * _EACH
        block.sync()
        if ti.static(not placing):
            classes[lane] = block.exclusive_sum(classes[lane], lane, BLOCK, scan)[0]
    if lane == 0:
        bins[EXTRA_PARTS] = extra[lane]
