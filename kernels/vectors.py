"""Moves short vectors between registers and flat memory, and tests them."""

from typing import Any

from rlx_splat.kernels import lanes
from rlx_splat.kernels.language import Ref, Static, Value, compile_time, ti

_MAGNITUDE = 0x7FFFFFFF
_INFINITY = 0x7F800000


@compile_time
def join(*parts: Any) -> Value:
    """One vector of floats from vectors and scalars."""
    size = sum(1 if isinstance(part, float) or not part.is_tensor() else part.n for part in parts)
    return ti.types.vector(size, ti.f32)(*parts)


@compile_time
def member(struct: Value, name: str) -> Value:
    return getattr(struct, name)


@ti.func
def bounded(start: int, size: Static) -> int:
    """`start`, in a form that shows the compiler that no offset overflows it.

    A run of accesses then shares one address, and each saves two instructions.
    """
    return ti.min(start, 2**31 - 1 - size) if ti.static(size > 2) else start


@ti.func
def read_vector(memory: Ref, start: int, size: Static) -> Value:
    first = bounded(start, size)
    return ti.Vector([memory[first + k] for k in ti.static(range(size))])


@ti.func
def read_aligned(memory: Ref, row: int, size: Static) -> Value:
    """A row of shared memory, which the compiler can read 16 bytes at a time."""
    return ti.Vector([memory[row * size + k] for k in ti.static(range(size))])


@ti.func
def write_aligned(memory: Ref, row: int, values: Ref) -> None:
    write_vector(memory, row * values.n, values)


@compile_time
def long_type() -> Value:
    """The type of the elements of `Longs`."""
    return ti.f64 if lanes.target.float_longs else ti.i64


@ti.func
def read_long(memory: Ref, index: int) -> ti.i64:
    return ti.bit_cast(memory[index], ti.i64)


@ti.func
def write_long(memory: Ref, index: int, value: ti.i64) -> None:
    memory[index] = ti.bit_cast(value, long_type())


@ti.func
def read_longs(memory: Ref, start: int, size: Static) -> Value:
    return ti.bit_cast(read_vector(memory, start, size), ti.i64)


@ti.func
def as_floats(words: Ref) -> Value:
    halves = ti.Vector(
        [ti.cast(words[k // 2] >> k % 2 * 32, ti.i32) for k in ti.static(range(2 * words.n))]
    )
    return ti.bit_cast(halves, ti.f32)


@ti.func
def read_pairs(memory: Ref, start: int, size: Static) -> Value:
    """`size` floats from 64-bit words. Scattered loads cost the same at either width."""
    words = read_longs(memory, start, (size + 1) // 2)
    if ti.static(lanes.target.float_longs):
        words |= ti.cast(start >> 31, ti.i64)  # zero; it keeps LLVM from loading the halves apart
    return as_floats(words)[:size]


@ti.func
def as_long(low: int, high: int) -> ti.i64:
    return ti.cast(high, ti.i64) << 32 | ti.cast(ti.bit_cast(low, ti.u32), ti.i64)


@ti.func
def as_pair(first: float, second: float) -> ti.i64:
    return as_long(ti.bit_cast(first, ti.i32), ti.bit_cast(second, ti.i32))


@ti.func
def write_pairs(memory: Ref, start: int, values: Ref) -> None:
    for k in ti.static(range(values.n // 2)):
        write_long(memory, start + k, as_pair(values[2 * k], values[2 * k + 1]))


@ti.func
def write_vector(memory: Ref, start: int, values: Ref) -> None:
    for k in ti.static(range(values.n)):
        memory[start + k] = values[k]


@ti.func
def root(value: Ref) -> Value:
    """The square root, in a third of the instructions and a little less exact; about 0 below 0."""
    positive = ti.max(value, 1e-30)
    return positive * ti.rsqrt(positive)


@ti.func
def nonzero(value: float) -> Value:
    """True for a NaN too."""
    return ti.bit_cast(value, ti.i32) & _MAGNITUDE != 0


@ti.func
def all_finite(values: Ref) -> Value:
    """Tests the bits, since the compiler assumes that no float is NaN or infinite."""
    return (ti.bit_cast(values, ti.i32) & _MAGNITUDE).max() < _INFINITY


@ti.func
def take_lowest(bits: Ref) -> int:
    """Clear the lowest bit that is set, and return its place: the word's width if there is none."""
    below = bits - 1
    bits &= below
    return ti.cast(ti.math.popcnt(below - bits), ti.i32)


@compile_time
def quotient(value: Any, power_of_two: int) -> Value:
    """`value // power_of_two` as one shift. Taichi's own division takes six instructions."""
    assert power_of_two.bit_count() == 1
    return value >> power_of_two.bit_length() - 1
