"""What kernels know of their back end, and what they do in its own way: lane exchange and votes."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from rlx_splat.kernels.cuda_driver import cuda_driver
from rlx_splat.kernels.language import Ints, Nothing, Ref, Static, Value, compile_time, ti
from rlx_splat.kernels.vulkan.adapter import Adapter

if TYPE_CHECKING:
    from rlx_splat.kernels.device import Device

WARP = 32  # threads in a block that may call `ballot`
_WHOLE_WARP = 0xFFFFFFFF
_WIDEST_TEAM = 8
_ROOMY_BYTES = 160 << 10


@dataclass
class Target:
    """Facts about the current device, which kernels read while they compile."""

    name: str = "cpu"
    # Neighbouring lanes that are sure to share a subgroup. Some drivers choose a width for each
    # kernel, but none of those goes below eight.
    team: int = 1
    # Blocks in every launch, each striding over the work. On CUDA a grid that depends on an
    # argument costs a second launch.
    blocks: int = 1
    warps: int = 1  # the same, for blocks of `WARP` threads
    # Mesa's lavapipe. It silently ends a thread's loops once they have turned 65,535 times in all.
    # It also takes every fence for a barrier of the whole block, and Taichi puts one before each
    # integer atomic: so those may stand only in loops that the whole block turns alike.
    software: bool = False
    # Whether shared memory is so plentiful that 8 KB for each subgroup leaves the GPU full. That
    # holds for CUDA on data-centre cards. Under Vulkan the same cards gain nothing from it.
    roomy: bool = False
    # Whether 64-bit words are declared as floats. On CUDA, Taichi takes a 64-bit integer to be
    # aligned to four bytes, so each access to one becomes two.
    float_longs: bool = False
    # Whether lanes can read each other's registers. Taichi has no call for that in shaders, but
    # `vulkan.mending` lets its broadcast take a different lane in each.
    shuffles: bool = False
    whole_warps: bool = False  # whether a block of `WARP` threads is sure to be one subgroup


target = Target()


@ti.kernel
def _count_lanes(width: Ints) -> Nothing:
    ti.loop_config(block_dim=128)
    for thread in range(128):
        lanes = ti.simt.subgroup.reduce_add(ti.min(thread + 1, 1))
        if thread == 0:
            width[0] = lanes


def describe_target(device: "Device", adapter: Adapter | None) -> int:
    """Point `target` at a device that has just started, and return its subgroup width.

    `adapter` is given if kernels go straight to its Vulkan driver.
    """
    width = 32 if device.name == "cuda" else 1
    if device.name in ("vulkan", "metal"):
        found = device.empty((1,), np.int32)
        device.launch(_count_lanes, found)
        width = int(found.numpy()[0])
    target.name = device.name
    target.team = min(width, _WIDEST_TEAM)
    target.blocks = 256 if device.software else 3072
    target.warps = 1024 if device.software else 16384
    target.software = device.software
    target.roomy = device.name == "cuda" and cuda_driver().shared_bytes() >= _ROOMY_BYTES
    target.float_longs = device.name == "cuda"
    target.shuffles = device.name == "cuda" or adapter is not None
    target.whole_warps = adapter.least_lanes >= WARP if adapter else device.name == "cuda"
    return width


@ti.func
def any_lane(condition: Ref) -> Value:
    """Whether the condition holds anywhere in the subgroup, all of which must call this."""
    found = ti.select(condition, 1, 0)
    if ti.static(target.name == "cuda"):
        found = ti.simt.warp.any_nonzero(ti.u32(_WHOLE_WARP), found)
    else:
        found = ti.simt.subgroup.reduce_or(found)
    return found != 0


@ti.func
def warp_is_whole() -> Value:
    """Whether a block of `WARP` threads is one subgroup. Some drivers decide for each kernel."""
    lanes = WARP
    if ti.static(not target.whole_warps):
        lanes = ti.simt.subgroup.reduce_add(1)
    return lanes == WARP


@ti.func
def ballot(condition: Ref, lane: int, whole: Ref, votes: Ref) -> int:
    """A bit for each thread of a block of `WARP`, all of which must call this."""
    bits = ti.select(condition, 1, 0)
    if ti.static(target.name == "cuda"):
        bits = ti.bit_cast(ti.simt.warp.ballot(bits), ti.i32)
    else:
        bits = ti.simt.subgroup.reduce_or(bits << lane)
        if not whole:
            votes[lane] = bits
            ti.simt.block.sync()
            for other in ti.static(range(0, WARP, target.team)):
                bits |= votes[lane ^ other]
            ti.simt.block.sync()
    return bits


@ti.func
def _sync_subgroup() -> None:
    # On Metal the fence would become a barrier for the whole block, which subgroups that loop
    # a different number of times would never pass.
    if ti.static(not target.software):  # its lanes run in step
        if ti.static(target.name == "vulkan"):
            ti.simt.block.mem_sync()
        ti.simt.subgroup.barrier()


@compile_time
def exchange_size(block: int) -> int:
    """The floats of shared memory that `team_sums` needs in a block of this many threads."""
    return 1 if target.shuffles else target.team * (block + 4)


@compile_time
def spread(count: int) -> int:
    """How many lanes `team_sums` spreads this many sums over; the rest of the team gets copies."""
    return 1 << int(count - 1).bit_length()


@ti.func
def _shuffle(value: float, distance: Static) -> float:
    bits = ti.bit_cast(value, ti.i32)
    if ti.static(target.name == "cuda"):
        bits = ti.simt.warp.shfl_xor_i32(ti.u32(_WHOLE_WARP), bits, distance)
    else:
        other = ti.simt.subgroup.invocation_id() ^ distance
        bits = ti.simt.subgroup.broadcast(bits, ti.cast(other, ti.u32))
    return ti.bit_cast(bits, ti.f32)


@ti.func
def _fold_by_shuffle(values: Ref, first: Static, count: Static, lane: int) -> float:
    """A butterfly in which each lane hands over the half of the values that it will not keep."""
    held = ti.Vector([values[first + min(k, count - 1)] for k in ti.static(range(target.team))])
    for half in ti.static([half for half in (4, 2, 1) if half < target.team]):
        upper = (lane & half) != 0
        for k in ti.static(range(min(half, count))):
            if ti.static(k + half < count):
                given = ti.select(upper, held[k], held[k + half])
                held[k] = ti.select(upper, held[k + half], held[k]) + _shuffle(given, half)
            else:
                held[k] += _shuffle(held[k], half)
    return held[0]


@ti.func
def _fold_in_shared(values: Ref, first: Static, count: Static, lane: int, exchange: Ref) -> float:
    """Without a shuffle, the team transposes through shared memory."""
    stride = ti.static(exchange.shape[0] // target.team)
    member = lane & (target.team - 1)
    for k in ti.static(range(count)):
        exchange[k * stride + lane] = values[first + k]
    _sync_subgroup()
    row = ti.min(member & spread(count) - 1, count - 1) * stride + (lane & -target.team)
    total = 0.0
    for k in ti.static(range(target.team)):
        total += exchange[row + k]
    _sync_subgroup()
    return total


@ti.func
def team_sums(values: Ref, lane: int, exchange: Ref) -> Value:
    """Sum a vector over each team. The whole subgroup must call this.

    Element r of the result is the sum of element `r * team + lane % spread(count)`, where that
    exists; `count` is the number of elements from `r * team` on, up to the size of a team.
    """
    sums = ti.Vector([0.0] * -(-values.n // target.team))
    for r in ti.static(range(sums.n)):
        first = ti.static(r * target.team)
        count = ti.static(min(target.team, values.n - first))
        if ti.static(target.shuffles):
            sums[r] = _fold_by_shuffle(values, first, count, lane)
        else:
            sums[r] = _fold_in_shared(values, first, count, lane, exchange)
    return sums
