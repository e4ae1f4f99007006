"""Work shared by a block of GPU threads. Every thread of the block must make each call."""

import inspect
import traceback

from rlx_splat.kernels import lanes
from rlx_splat.kernels.language import Ref, Static, Value, compile_time, ti
from rlx_splat.kernels.vectors import quotient

_RAKE = 16

sync = ti.simt.block.sync


class _Numbering:
    """Keeps apart the shared arrays of a kernel's top-level loops, on CUDA.

    Taichi names an array by its statement's position in the loop, and merges arrays of one name
    whatever their sizes. So each later loop gets more empty statements before its first array.
    """

    _SPACING = 32
    kernel: object = None
    loops = 0

    def make_room(self) -> None:
        kernel = ti.lang.impl.get_runtime().compiling_callable
        frames = [frame for frame, _ in traceback.walk_stack(inspect.currentframe())]
        loop = [frame for frame in frames if frame.f_code.co_name.endswith("range_for")][-1]
        if "has_room" not in loop.f_locals:  # a mark, as holding the frame would hold its arrays
            loop.f_locals["has_room"] = True
            self.loops = self.loops + 1 if kernel is self.kernel else 0
            self.kernel = kernel
            for _ in range(self.loops * self._SPACING):
                statement = ti.lang.impl.call_internal("do_nothing")
                kernel.ast_builder().insert_expr_stmt(statement.ptr)


_numbering = _Numbering()


@compile_time
def shared(size: int, dtype: Value) -> Value:
    """An array in the block's shared memory, with anything in it. Make these first in a loop."""
    if lanes.target.name == "cuda":
        _numbering.make_room()
    return ti.simt.block.SharedArray(int(size), dtype)


@ti.func
def opaque_zero(lane: int) -> int:
    """Zero, to add to a constant index into shared memory.

    Taichi miscompiles a kernel in which two top-level loops use the same constant index.
    """
    return lane >> 16


@ti.func
def afresh(lane: int, turn: int) -> int:
    """`lane`, seeming to depend on a loop's counter.

    Compilers hoist all that depends on the lane alone out of loops, and hold it in registers.
    """
    return lane ^ (turn >> 31 & 1)


@compile_time
def scan_size(block: int) -> int:
    """The integers of shared memory that `exclusive_sum` needs."""
    return block + 3 * (block // _RAKE) + 1


@ti.func
def exclusive_sum(value: int, lane: int, block: Static, scratch: Ref) -> Value:
    """The sum of `value` over the lower lanes, and over all lanes.

    A barrier must separate two calls that use the same scratch memory.
    """
    runs = ti.static(block // _RAKE)
    totals = block + runs + opaque_zero(lane)
    run = quotient(lane, _RAKE)
    scratch[lane + run] = value  # each run is padded by one, to spread it over the banks
    sync()
    if lane < runs:
        running = 0
        for k in ti.static(range(_RAKE)):
            item = scratch[lane * (_RAKE + 1) + k]
            scratch[lane * (_RAKE + 1) + k] = running
            running += item
        scratch[totals + lane] = running
    sync()
    if lane <= runs:
        running = 0
        for k in ti.static(range(runs)):
            running += ti.select(k < lane, scratch[totals + k], 0)
        scratch[totals + runs + lane] = running
    sync()
    return scratch[lane + run] + scratch[totals + runs + run], scratch[totals + 2 * runs]


@ti.func
def add_up(values: Ref, lane: int, block: Static, scratch: Ref) -> float:
    """Lane k gets the block's sum of `values[k]`.

    `scratch` holds `values.n` floats a team, and `lanes.exchange_size` at least.
    """
    team = ti.static(lanes.target.team)
    sync()
    sums = lanes.team_sums(values, lane, scratch)
    sync()
    for r in ti.static(range(sums.n)):
        element = r * team + lane % team
        if element < values.n:
            scratch[lane // team * values.n + element] = sums[r]
    sync()
    total = 0.0
    if lane < values.n:
        for other in range(block // team):
            total += scratch[other * values.n + lane]
    return total


@ti.func
def store_rows(
    out: Ref,
    first: int,
    rows: int,
    width: Static,
    staged: Ref,
    offset: int,
    lane: int,
    block: Static,
) -> None:
    """Copy up to `block` staged rows to `out`, from row `first` on.

    Neighbouring lanes write neighbouring values: a thread that wrote its own row would be over
    ten times slower.
    """
    values = ti.Vector([staged[offset + k * block + lane] for k in ti.static(range(width))])
    for k in ti.static(range(width)):
        if k * block + lane < rows * width:
            out[first * width + k * block + lane] = values[k]
