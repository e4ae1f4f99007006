"""The GPU's schedule for projection and its backward: a thread a splat."""

from rlx_splat.kernels import block, lanes
from rlx_splat.kernels.language import (
    Floats,
    Ints,
    Longs,
    Nothing,
    Ref,
    Static,
    Words,
    ti,
)
from rlx_splat.kernels.splat import listing, projection, projection_backward, view
from rlx_splat.kernels.splat.gpu_order import check_loops
from rlx_splat.kernels.splat.gpu_plan import clear_bins, plan_lists
from rlx_splat.kernels.splat.layout import record_size, write_record
from rlx_splat.kernels.vectors import as_pair, long_type, write_long, write_vector

_FORWARD_BLOCK = 64
BLOCK = 96  # whole rows of SH, and whole groups of moments
_STORES = 6  # that a thread has in flight
_WIDTHS = (3, 3, 4, 1, 3, 4)  # of the first five scene arrays, and the screen gradients
_OFFSETS = tuple(BLOCK * sum(_WIDTHS[:k]) for k in range(7))  # where the backward stages them


@ti.kernel
def project(
    positions: Floats,
    scales: Floats,
    rotations: Floats,
    opacities: Floats,
    colors: Floats,
    sh_coeffs: Words,
    count: int,
    meta: Floats,
    packed: Floats,
    shading: Static,
    records: Longs,
    boxes: Longs,
    bins: Ints,
    report: Longs,
) -> Nothing:
    """Fill `records`, `boxes` and the plan in `bins`."""
    clear_bins(bins, packed)
    size = ti.static(record_size(shading.ray) // 2)
    ti.loop_config(block_dim=_FORWARD_BLOCK)
    for thread in range(lanes.target.warps * _FORWARD_BLOCK):
        staged = block.shared(_FORWARD_BLOCK * size, long_type())
        any_drawn = block.shared(1, ti.i32)
        first = thread & -_FORWARD_BLOCK
        while first < count:
            lane = block.afresh(thread, first) & _FORWARD_BLOCK - 1
            camera, settings = view.read_camera(meta), view.read_settings(packed)
            rows = ti.min(count - first, _FORWARD_BLOCK)
            index = first + ti.min(lane, rows - 1)
            splat = projection.read_splat(positions, scales, rotations, opacities, index, shading)
            record, box, key = projection.project(splat, camera, settings, shading)
            if (box != 0) & (lane < rows):
                listing.count_box(bins, box, settings)
                projection.add_colour(record, box, splat, colors, sh_coeffs, index, camera, shading)
                write_record(staged, lane, record, shading.ray)
                any_drawn[block.opaque_zero(lane)] = first
            if lane < rows:
                listing.write_box(boxes, index, box, key)
            block.sync()
            if any_drawn[block.opaque_zero(lane)] == first:
                block.store_rows(records, first, rows, size, staged, 0, lane, _FORWARD_BLOCK)
            block.sync()
            first += lanes.target.warps * _FORWARD_BLOCK
        check_loops(bins)
    plan_lists(bins, packed, report)


@ti.func
def _harmonic(staged: Ref, row: int, column: int, stored: Static) -> float:
    basis = staged[_OFFSETS[6] + row * (stored | 1) + column // 3]
    return basis * staged[_OFFSETS[4] + row * 3 + column % 3]


@ti.func
def _store_harmonics(
    d_sh: Ref, first: int, rows: int, staged: Ref, lane: int, shading: Static
) -> None:
    """Multiply staged bases and colours out as they are stored. Each lane keeps to one column."""
    width = ti.static(3 * shading.stored // (1 + shading.paired))
    together = ti.static(BLOCK // width)
    column, top = lane % width, lane // width
    top = ti.select(top < together, top, rows)
    while top < rows:
        for offset in ti.static(range(0, _STORES * together, together)):
            row = ti.min(top + offset, rows - 1)  # the last row may be stored again
            place = (first + row) * width + column
            if ti.static(shading.paired):
                pair = as_pair(
                    _harmonic(staged, row, 2 * column, shading.stored),
                    _harmonic(staged, row, 2 * column + 1, shading.stored),
                )
                write_long(d_sh, place, pair)
            else:
                d_sh[place] = _harmonic(staged, row, column, shading.stored)
        top += _STORES * together


@ti.kernel
def project_backward(
    positions: Floats,
    scales: Floats,
    rotations: Floats,
    opacities: Floats,
    colors: Floats,
    sh_coeffs: Words,
    count: int,
    meta: Floats,
    packed: Floats,
    shading: Static,
    variant: Static,
    moments: Floats,
    origin: int,
    spacing: int,
    d_positions: Floats,
    d_scales: Floats,
    d_rotations: Floats,
    d_opacities: Floats,
    d_colors: Floats,
    d_sh_coeffs: Words,
    d_meta: Floats,
    d_screen: Floats,
) -> Nothing:
    ti.loop_config(block_dim=BLOCK)
    for thread in range(lanes.target.warps * BLOCK):
        staged = block.shared(_OFFSETS[6] + BLOCK * max(shading.stored | 1, 2), ti.f32)
        first = thread - thread % BLOCK
        d_camera = ti.Vector([0.0] * view.CAMERA_GRADIENTS)
        while first < count:
            lane = block.afresh(thread % BLOCK, first)
            index = first + lane
            gradient = projection_backward.no_gradient(shading)
            if index < count:
                sums, touched = projection_backward.read_moments(
                    moments, origin, spacing, index, variant
                )
                if touched:
                    camera, settings = view.read_camera(meta), view.read_settings(packed)
                    splat = projection.read_splat(
                        positions, scales, rotations, opacities, index, shading
                    )
                    projection_backward.project_backward(
                        gradient,
                        d_camera,
                        splat,
                        sums,
                        colors,
                        sh_coeffs,
                        index,
                        camera,
                        settings,
                        shading,
                        variant,
                    )
            write_vector(staged, _OFFSETS[0] + lane * 3, gradient.position)
            write_vector(staged, _OFFSETS[1] + lane * 3, gradient.scale)
            write_vector(staged, _OFFSETS[2] + lane * 4, gradient.rotation)
            staged[_OFFSETS[3] + lane] = gradient.opacity
            write_vector(staged, _OFFSETS[4] + lane * 3, gradient.colour)
            write_vector(staged, _OFFSETS[6] + lane * (shading.stored | 1), gradient.basis)
            if ti.static(variant.screen):
                write_vector(staged, _OFFSETS[5] + lane * 4, gradient.screen)
            block.sync()
            rows = ti.min(count - first, BLOCK)
            block.store_rows(d_positions, first, rows, 3, staged, _OFFSETS[0], lane, BLOCK)
            block.store_rows(d_scales, first, rows, 3, staged, _OFFSETS[1], lane, BLOCK)
            block.store_rows(d_rotations, first, rows, 4, staged, _OFFSETS[2], lane, BLOCK)
            block.store_rows(d_opacities, first, rows, 1, staged, _OFFSETS[3], lane, BLOCK)
            if ti.static(shading.base):
                block.store_rows(d_colors, first, rows, 3, staged, _OFFSETS[4], lane, BLOCK)
            if ti.static(variant.screen):
                block.store_rows(d_screen, first, rows, 4, staged, _OFFSETS[5], lane, BLOCK)
            if ti.static(shading.stored):
                _store_harmonics(d_sh_coeffs, first, rows, staged, lane, shading)
            block.sync()
            first += lanes.target.warps * BLOCK
        lane = thread % BLOCK
        if thread - lane < count:
            total = block.add_up(d_camera, lane, BLOCK, staged)
            if lane < view.CAMERA_GRADIENTS:
                ti.atomic_add(d_meta[view.camera_gradient_slot(lane)], total)
