"""Converts between the rasterizer's buffers and the tensors of gsplat's call.

PyTorch could do most of this, but each of its operations costs the host as much as a whole kernel.
"""

from rlx_splat.kernels import lanes
from rlx_splat.kernels.language import (
    Floats,
    Longs,
    Nothing,
    Ref,
    Static,
    Value,
    Words,
    compile_time,
    ti,
)
from rlx_splat.kernels.splat import coverage, listing, view
from rlx_splat.kernels.splat.layout import read_record
from rlx_splat.kernels.vectors import member, write_vector
from rlx_splat.meta import BACKGROUND, CLIP, PINHOLE, VIEWMAT

PINHOLE_IN_K = (0, 4, 2, 5)
COLUMNS = {"radii": (2,), "means2d": (2,), "depths": (), "conics": (3,), "opacities": ()}


@compile_time
def _threads(size: Value) -> Value:
    """For a loop whose threads stride over `size` items. The CPU takes them in order."""
    return size if lanes.target.name == "cpu" else lanes.target.blocks * 128


@ti.kernel
def make_meta(
    viewmat: Floats,
    intrinsics: Floats,
    background: Floats,
    black: Static,
    near: float,
    far: float,
    meta: Floats,
) -> Nothing:
    for k in range(16):
        meta[VIEWMAT.start + k] = viewmat[k]
        if k < 3:
            meta[BACKGROUND.start + k] = 0.0 if ti.static(black) else background[k]
        if k == 3:
            write_vector(meta, PINHOLE.start, ti.Vector([intrinsics[at] for at in PINHOLE_IN_K]))
            write_vector(meta, CLIP.start, ti.Vector([near, far]))


@ti.kernel
def split_picture(rgba: Floats, size: int, rgb: Floats, alpha: Floats) -> Nothing:
    for thread in range(_threads(size)):
        item = thread
        while item < size:
            if item & 3 < 3:
                rgb[item - (item >> 2)] = rgba[item]
            else:
                alpha[item >> 2] = rgba[item]
            item += _threads(size)


@ti.kernel
def join_picture(rgba: Floats, size: int, rgb: Floats, alpha: Floats, given: Static) -> Nothing:
    """`given` says which of the two parts to read. Any other is zero."""
    for thread in range(_threads(size)):
        item = thread
        while item < size:
            value = 0.0
            if item & 3 < 3:
                value = rgb[item - (item >> 2)] if ti.static(given[0]) else 0.0
            elif ti.static(given[1]):
                value = alpha[item >> 2]
            rgba[item] = value
            item += _threads(size)


@ti.kernel
def copy(source: Floats, size: int, target: Floats) -> Nothing:
    for item in range(size):
        target[item] = source[item]


@ti.func
def _column(splat: Ref, packed: Ref, name: Static) -> Value:
    a, b, c = splat.whiten
    half = coverage.half_size(splat, view.read_settings(packed), False)
    columns = ti.Struct(
        radii=ti.ceil(ti.min(half, 2.0**30), ti.i32),
        means2d=splat.centre,
        depths=splat.features[3:],
        conics=ti.Vector([a * a + b * b, b * c, c * c]),
        opacities=ti.Vector([ti.exp(splat.log_opacity)]),
    )
    return member(columns, name)


@ti.kernel
def describe(
    records: Longs, boxes: Longs, count: int, packed: Floats, name: Static, out: Words
) -> Nothing:
    """One of `COLUMNS` for each splat, under an ewa footprint. Undrawn splats get zeros."""
    for index in range(count):
        row = _column(read_record(records, index, False), packed, name)
        write_vector(out, index * row.n, ti.select(listing.read_box(boxes, index).x != 0, row, 0))
