"""`np.matmul` for products that stand between kernels.

BLAS's own threads spin while they wait, and so take the cores from Taichi's, or from another
process: a product of half a millisecond can then take ten. All but the largest products therefore
run on threads that sleep, each with a single-threaded BLAS.
"""

from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np

_LEAST_PER_THREAD = 3 << 20  # multiplications
_LEAST_FOR_BLAS_THREADS = 1 << 30


@cache
def _libraries() -> list[Any]:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas").lib_controllers


@cache
def _pool(threads: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(threads, "rlx-matmul")


def _multiply(a: np.ndarray, b: np.ndarray, out: np.ndarray) -> None:
    with np.errstate(all="ignore"):
        np.matmul(a, b, out=out)


def _in_parts(a: np.ndarray, b: np.ndarray, out: np.ndarray, count: int, cores: int) -> None:
    """Cut the batch if it is long enough, and otherwise the longest axis."""
    rows, depth, columns = *a.shape[-2:], b.shape[-1]
    batched = a.ndim > 2 and len(a) >= count
    length = len(a) if batched else max(rows, depth, columns)
    cuts = [slice(*ends) for ends in pairwise(length * n // count for n in range(count + 1))]
    partials = []
    if batched:
        parts = [(a[cut], b[cut], out[cut]) for cut in cuts]
    elif length == columns:
        parts = [(a, b[..., cut], out[..., cut]) for cut in cuts]
    elif length == rows:
        parts = [(a[..., cut, :], b, out[..., cut, :]) for cut in cuts]
    else:
        partials = [np.empty_like(out) for _ in cuts[1:]]
        parts = [
            (a[..., cut], b[..., cut, :], to)
            for cut, to in zip(cuts, [out, *partials], strict=True)
        ]
    others = [_pool(cores - 1).submit(_multiply, *part) for part in parts[1:]]
    try:
        _multiply(*parts[0])
    finally:
        for other in others:
            other.result()
    for partial in partials:
        with np.errstate(all="ignore"):
            out += partial


def matmul(a: np.ndarray, b: np.ndarray, out: np.ndarray, cores: int) -> None:
    """The leading axes of the three must be the same."""
    work = out.size * a.shape[-1]
    if work >= _LEAST_FOR_BLAS_THREADS:
        return _multiply(a, b, out)
    usual = [library.get_num_threads() for library in _libraries()]
    try:
        for library in _libraries():
            library.set_num_threads(1)
        count = min(cores, work // _LEAST_PER_THREAD)
        if count > 1:
            _in_parts(a, b, out, count, cores)
        else:
            _multiply(a, b, out)
    finally:
        for library, threads in zip(_libraries(), usual, strict=True):
            library.set_num_threads(threads)
