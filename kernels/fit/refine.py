"""Ranking splats, and rebuilding their arrays without some and with others split in two."""

import math

from rlx_splat.kernels.fit.adam import sigmoid
from rlx_splat.kernels.fit.layout import (
    DISTANCE,
    LOGIT,
    MOMENTUM,
    PARAMETERS,
    PULL,
    RANKS,
    RANKS_PER_OCTAVE,
    SEEN,
)
from rlx_splat.kernels.language import Floats, Ints, Nothing, ti
from rlx_splat.kernels.splat.projection import rotation_matrix
from rlx_splat.kernels.vectors import read_vector, write_vector

CHUNK = 256  # splats that one thread numbers
FRUSTUM_SIZE = 16  # a camera's centre, its clearance, and three rows that give u, v and depth
_RANKS_PER_E = RANKS_PER_OCTAVE / math.log(2)
_WHOLE, _FIRST_HALF, _SECOND_HALF = range(3)  # the low two bits of a source


@ti.kernel
def measure_distances(
    positions: Floats, notes: Floats, count: int, frusta: Floats, cameras: int, near: float
) -> Nothing:
    """Note each splat's distance, and make those within a camera's clearance transparent."""
    for index in range(count):
        position = read_vector(positions, 3 * index, 3)
        nearest, nearest_facing = 1e30, 1e30
        intrudes = False
        for camera in range(cameras):
            first = camera * FRUSTUM_SIZE
            offset = position - read_vector(frusta, first, 3)
            u = read_vector(frusta, first + 4, 3).dot(offset)
            v = read_vector(frusta, first + 8, 3).dot(offset)
            depth = read_vector(frusta, first + 12, 3).dot(offset)
            distance = offset.norm()
            nearest = ti.min(nearest, distance)
            intrudes |= distance < frusta[first + 3]
            if ti.max(ti.abs(u), ti.abs(v)) < depth:
                nearest_facing = ti.min(nearest_facing, distance)
        distance = ti.select(nearest_facing < 1e30, nearest_facing, nearest)
        notes[DISTANCE * count + index] = ti.max(distance, near)
        if intrudes:
            notes[LOGIT * count + index] = -9.0


@ti.kernel
def rank_splats(
    notes: Floats, count: int, faintest: float, least_pull: float, ranks: Ints, histogram: Ints
) -> Nothing:
    """Rank by the mean pull on the screen."""
    for rank in range(RANKS):
        histogram[rank] = 0
    for index in range(count):
        pull = notes[PULL * count + index] / ti.max(notes[SEEN * count + index], 1.0)
        rank = 1
        if sigmoid(notes[LOGIT * count + index]) < faintest:
            rank = 0
        elif pull > least_pull:
            above = ti.log(pull / least_pull) * _RANKS_PER_E
            rank = 2 + ti.cast(ti.min(above, RANKS - 3), ti.i32)
        ranks[index] = rank
        if rank != 1:
            ti.atomic_add(histogram[rank], 1)


@ti.func
def _copies(rank: int, splitting: int) -> int:
    return ti.select(rank == 0, 0, ti.select(rank < splitting, 1, 2))


@ti.kernel
def list_sources(
    ranks: Ints, count: int, splitting: int, chunks: int, starts: Ints, sources: Ints
) -> Nothing:
    """The old splat behind each new one, in the old order, so that neighbours stay together.

    `starts` has room for each chunk, and then for each chunk of chunks.
    """
    for chunk in range(chunks):
        total = 0
        for index in range(chunk * CHUNK, ti.min(count, (chunk + 1) * CHUNK)):
            total += _copies(ranks[index], splitting)
        starts[chunk] = total
    for group in range((chunks + CHUNK - 1) // CHUNK):
        total = 0
        for chunk in range(group * CHUNK, ti.min(chunks, (group + 1) * CHUNK)):
            size = starts[chunk]
            starts[chunk] = total
            total += size
        starts[chunks + group] = total
    for chunk in range(chunks):
        place = starts[chunk]
        for group in range(chunk // CHUNK):
            place += starts[chunks + group]
        for index in range(chunk * CHUNK, ti.min(count, (chunk + 1) * CHUNK)):
            copies = _copies(ranks[index], splitting)
            for copy in range(copies):
                sources[place + copy] = 4 * index + ti.select(
                    copies == 1, _WHOLE, _FIRST_HALF + copy
                )
            place += copies


@ti.kernel
def gather_rows(
    old: Floats, old_width: int, sources: Ints, new: Floats, width: int, count: int
) -> Nothing:
    """Rows that get wider are filled with zeros."""
    for place in range(count * width):
        index = place // width
        column = place - index * width
        value = 0.0
        if column < old_width:
            value = old[(sources[index] >> 2) * old_width + column]
        new[place] = value


@ti.kernel
def gather_planes(
    old: Floats, old_count: int, sources: Ints, new: Floats, planes: int, count: int
) -> Nothing:
    for place in range(planes * count):
        plane = place // count
        new[place] = old[plane * old_count + (sources[place - plane * count] >> 2)]


@ti.kernel
def settle(
    positions: Floats,
    scales: Floats,
    rotations: Floats,
    opacities: Floats,
    notes: Floats,
    sources: Ints,
    count: int,
    offset: float,
    along: float,
    across: float,
    dimming: float,
) -> Nothing:
    """Move the halves of each split apart along its longest axis, and count pulls anew.

    `offset` is in standard deviations. `along` and `across` multiply a half's sizes.
    """
    for index in range(count):
        kind = sources[index] & 3
        if kind != _WHOLE:
            log_scale = read_vector(scales, 3 * index, 3)
            axis = ti.select(log_scale.x == log_scale.max(), 0, 1)
            axis = ti.select(log_scale.z > log_scale.xy.max(), 2, axis)
            longest = ti.Vector([0, 1, 2]) == axis
            shift = ti.select(longest, ti.exp(log_scale), 0.0)
            shift *= ti.select(kind == _FIRST_HALF, offset, -offset)
            turn = rotation_matrix(read_vector(rotations, 4 * index, 4))
            write_vector(positions, 3 * index, read_vector(positions, 3 * index, 3) + turn @ shift)
            write_vector(scales, 3 * index, log_scale + ti.log(ti.select(longest, along, across)))
            opacity = dimming * sigmoid(notes[LOGIT * count + index])
            opacities[index] = opacity
            notes[LOGIT * count + index] = ti.log(opacity / (1 - opacity))
            for k in range(PARAMETERS):
                notes[(MOMENTUM + k) * count + index] = 0.0
        notes[PULL * count + index] = 0.0
        notes[SEEN * count + index] = 0.0
