"""Launches a kernel's PTX through the driver, as Taichi would, with far fewer calls."""

import ctypes
import hashlib
from collections.abc import Callable, Sequence
from functools import cache
from itertools import count
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np

from rlx_splat.kernels.cuda_driver import cuda_driver
from rlx_splat.kernels.language import ti
from rlx_splat.kernels.ptx import Ptx
from rlx_splat.kernels.signature import Binder, picker

_SCALARS = {
    "i32": ctypes.c_int32,
    "i64": ctypes.c_int64,
    "f32": ctypes.c_float,
    "f64": ctypes.c_double,
}
_NO_EFFECT_ON_CODE = ("_", "offline_cache", "print_")  # one print_ setting is uninitialised memory
_RUNTIME_WORDS = 1 << 13  # more than Taichi's struct has
_TEMPORARY_BYTES = 1 << 20
_ARGUMENT_SETS = 64
_ADDRESS = attrgetter("block.handle")


def ptx_path(config: Any, fingerprint: bytes) -> Path:
    """Where a kernel's PTX is kept, for this card and these settings."""
    names = [name for name in dir(config) if not name.startswith(_NO_EFFECT_ON_CODE)]
    settings = [(name, str(getattr(config, name))) for name in names]
    facts = fingerprint, ti._lib.core.get_commit_hash(), cuda_driver().name(), settings
    name = hashlib.sha256(repr(facts).encode()).hexdigest()
    return Path(config.offline_cache_file_path, "rlx-splat", f"{name}.gz")


@cache
def _runtime() -> int:
    """Stands for Taichi's runtime, from which a kernel reads one pointer: that to the temporaries
    that its loops hand on. Here every word is that pointer.
    """
    driver = cuda_driver()
    words = np.full(_RUNTIME_WORDS, driver.allocate(_TEMPORARY_BYTES), np.uint64)
    address = driver.allocate(words.nbytes)
    driver.copy(address, words.ctypes.data, words.nbytes)
    return address


def argument_packer(kinds: Sequence[Any]) -> Callable[[Sequence[Any], Sequence[Any]], bytes]:
    """A function from a launch's arguments and arrays to the struct that its kernel reads."""
    types: list[Any] = []
    places: list[int] = []  # in the arguments, followed by the arrays' addresses and a zero
    addresses = count(len(kinds))
    for position, kind in enumerate(kinds):
        if isinstance(kind, ti.types.ndarray):  # a length, which no kernel reads, and an address
            types += [ctypes.c_uint64] * 2
            places += [-1, next(addresses)]
        elif not isinstance(kind, ti.template):
            types.append(_SCALARS[str(ti.lang.util.cook_dtype(kind))])
            places.append(position)
    fields = [(f"field{number}", kind) for number, kind in enumerate(types)]
    struct, pick = type("Arguments", (ctypes.Structure,), {"_fields_": fields}), picker(places)
    return lambda args, arrays: bytes(struct(*pick((*args, *map(_ADDRESS, arrays), 0))))


class CudaKernel:
    """Recent sets of arguments stay on the device, as a loop soon repeats them and a copy leaves
    the GPU idle. The stream runs in order, so a set can be replaced at once.
    """

    def __init__(self, ptx: Ptx, kinds: Sequence[Any]) -> None:
        self._driver = cuda_driver()
        self._pack = argument_packer(kinds)
        self._size = ptx.argument_bytes
        self._buffer = self._driver.allocate(max(_ARGUMENT_SETS * self._size, 1))
        self._sent: dict[bytes, int] = {}
        # Taichi's RuntimeContext: the arguments, the runtime, a CPU thread, and the results.
        self._context = (ctypes.c_uint64 * 4)(0, _runtime())
        module = self._driver.load_module(ptx.text)
        self._launches = [
            self._driver.prepare_launch(module, name, blocks, threads, self._context)
            for name, blocks, threads in ptx.tasks
            if blocks
        ]

    def launch(self, args: Sequence[Any], arrays: Sequence[Any], _: Binder) -> None:
        packed, sent = self._pack(args, arrays), self._sent
        address = sent.get(packed)
        if address is None:
            assert len(packed) == self._size
            if len(sent) == _ARGUMENT_SETS:
                sent.clear()
            address = self._buffer + len(sent) * self._size
            self._driver.send(address, packed)
            sent[packed] = address
        self._context[0] = address
        self._driver.launch(self._launches)
