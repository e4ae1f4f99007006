"""Picks a product's tiles, by a model of a large GPU's time for each candidate."""

import math
from collections.abc import Iterator
from functools import lru_cache
from itertools import product
from typing import NamedTuple

from rlx_splat.kernels.tensor.tiles import GpuTiles, Side

_PROCESSORS = 132


class Operand(NamedTuple):
    size: int
    along_depth: bool
    load_cost: int  # instructions, about


class Problem(NamedTuple):
    batch: int
    left: Operand
    right: Operand
    depth: int
    period: int  # the summed index is cheapest to take apart in steps of a multiple of this
    room: int = 8192  # floats of shared memory for a block


class Tiling(NamedTuple):
    tiles: GpuTiles
    piece: int | None  # blocks sum pieces of this length, and a second stage adds those up


def _sides(operand: Operand) -> Iterator[Side]:
    for patch, threads in product((1, 2, 3, 4, 8, 9), (1, 2, 4, 8, 16, 32, 64, 128)):
        length = patch * threads
        exact = operand.size % length == 0
        if length <= 512 and length < 2 * operand.size and (exact or patch % 3):
            yield Side(patch, threads, operand.along_depth)


def candidates(problem: Problem) -> Iterator[Tiling]:
    for left, right, threads in product(_sides(problem.left), _sides(problem.right), (128, 256)):
        slices = threads // (left.threads * right.threads)
        if not slices:
            continue
        depths = {max(slices, n) for n in (8, 16, 32)}
        if slices == 1 and problem.period % 8:
            depths.add(problem.period)
        for depth in sorted(depths):
            tiles = GpuTiles(left, right, depth, slices)
            if tiles.shared_floats > problem.room or _registers(tiles) - 8 > 32768 // threads:
                continue
            yield Tiling(tiles, None)
            blocks, steps = _blocks(problem, tiles), math.ceil(problem.depth / depth)
            for waves in (1, 2, 4, 8):
                if 1 < (pieces := waves * _PROCESSORS // blocks) <= steps // 2:
                    yield Tiling(tiles, math.ceil(steps / pieces) * depth)


def _loads(tiles: GpuTiles, side: Side) -> int:
    return math.ceil(side.length * tiles.depth / tiles.threads)


def _registers(tiles: GpuTiles) -> int:
    left, right = tiles.left, tiles.right
    staged = _loads(tiles, left) + _loads(tiles, right)
    return left.patch * right.patch + left.patch + right.patch + 2 * staged + 24


def _blocks(problem: Problem, tiles: GpuTiles) -> int:
    rows = math.ceil(problem.left.size / tiles.left.length)
    return problem.batch * rows * math.ceil(problem.right.size / tiles.right.length)


def cycles(problem: Problem, tiling: Tiling) -> float:
    """Roughly the longer of the time to issue the instructions and that spent waiting for memory.

    The coefficients are chosen against the times of about 190 tilings on an H100 and an H200.
    """
    tiles, piece = tiling
    left, right = tiles.left, tiles.right
    pieces = math.ceil(problem.depth / piece) if piece else 1
    steps = math.ceil((piece or problem.depth) / tiles.depth)
    reads = sum(s.patch / (s.width if tiles.pitch(s) % 4 == 0 else 1) for s in (left, right))
    step = tiles.depth / tiles.slices * (left.patch * right.patch + 4 * reads) + 20
    for side, operand in ((left, problem.left), (right, problem.right)):
        unpacking = 2 * (tiles.depth % problem.period != 0)
        run = tiles.depth if side.along_depth else side.length
        step += _loads(tiles, side) * (operand.load_cost + unpacking + 32 / min(run, 32))
    ending = left.patch * right.patch * (6 + 20 / tiles.slices) + 150
    queued = math.ceil(_blocks(problem, tiles) * pieces / _PROCESSORS)
    resident = max(
        2, min(65536 // (_registers(tiles) * tiles.threads), 50000 // tiles.shared_floats)
    )
    issuing = queued * (steps * step + ending) * tiles.threads / 128
    waiting = math.ceil(queued / resident) * ((steps + 2) * (600 + step) + 3 * ending)
    results = problem.batch * problem.left.size * problem.right.size
    return math.hypot(issuing, waiting) + (5000 + pieces * results / 200 if piece else 0)


@lru_cache(maxsize=1024)
def best_tiling(problem: Problem) -> Tiling | None:
    return min(candidates(problem), key=lambda tiling: cycles(problem, tiling), default=None)
