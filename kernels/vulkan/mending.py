"""Mends what Taichi gets wrong, or leaves out, in SPIR-V.

- It applies bitwise operations to booleans, and leaves capabilities undeclared. A driver is free
  to refuse such a shader, or to crash on it.
- It fences all memory before each integer atomic, which it does not on CUDA. No kernel relies on
  the fence, and it costs far more than the atomic.
- Its shuffle cannot be called from Python. So a broadcast becomes one: that gives the same where
  all lanes name one source, and lets each name its own.
"""

from array import array
from collections.abc import Iterator

_HEADER_WORDS = 5
_CAPABILITY, _TYPE_BOOL, _MEMORY_BARRIER = 17, 20, 225  # opcodes
_INTEGER_ATOMICS = range(234, 243)
_LOGICAL = {197: 166, 198: 165, 199: 167, 200: 168}  # for bitwise or, xor, and, not
_BROADCAST, _SHUFFLE = 337, 345
# Subgroups, their sums, their shuffles, and bytes in storage buffers.
_CAPABILITIES = (61, 63, 65, 4448)


def _instructions(words: array) -> Iterator[tuple[int, array]]:
    """Each opcode, with its operands."""
    at = _HEADER_WORDS
    while at < len(words):
        length, opcode = divmod(words[at], 1 << 16)
        yield opcode, words[at + 1 : at + length]
        at += length


def mend(code: bytes) -> bytes:
    words, boolean = array("I", code), None
    kept = [(_CAPABILITY, array("I", [capability])) for capability in _CAPABILITIES]
    for opcode, operands in _instructions(words):
        if opcode == _TYPE_BOOL:
            boolean = operands[0]
        elif opcode in _LOGICAL and operands[0] == boolean:
            opcode = _LOGICAL[opcode]
        elif opcode == _BROADCAST:
            opcode = _SHUFFLE
        elif opcode in _INTEGER_ATOMICS and kept[-1][0] == _MEMORY_BARRIER:
            kept.pop()
        kept.append((opcode, operands))
    mended = words[:_HEADER_WORDS]
    for opcode, operands in kept:
        mended.append(len(operands) + 1 << 16 | opcode)
        mended += operands
    return mended.tobytes()
