"""The CPU's schedule for projection, its backward, and the lists: threads take runs of splats."""

import numpy as np

from rlx_splat.kernels.arrays import DeviceArray
from rlx_splat.kernels.device import Device
from rlx_splat.kernels.language import (
    Floats,
    Ints,
    Longs,
    Nothing,
    Ref,
    Static,
    Words,
    compile_time,
    ti,
)
from rlx_splat.kernels.splat import coverage, listing, projection, projection_backward, view
from rlx_splat.kernels.splat.layout import (
    BIN_ROW,
    END,
    HEADER,
    START,
    STEP,
    bin_field,
    write_record,
)
from rlx_splat.kernels.vectors import write_pairs, write_vector

_RUN = 512


@compile_time
def _run_count(count: int) -> int:
    return (count + _RUN - 1) // _RUN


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
    for _ in range(1):
        for item in range(bin_field(view.read_settings(packed).bin_count, 0)):
            bins[item] = 0
    ti.loop_config(block_dim=1)
    for run in range(_run_count(count)):
        camera, settings = view.read_camera(meta), view.read_settings(packed)
        for index in range(run * _RUN, ti.min(run * _RUN + _RUN, count)):
            splat = projection.read_splat(positions, scales, rotations, opacities, index, shading)
            record, box, key = projection.project(splat, camera, settings, shading)
            if box != 0:
                projection.add_colour(record, box, splat, colors, sh_coeffs, index, camera, shading)
            listing.write_box(boxes, index, box, key)
            if box != 0:
                write_record(records, index, record, shading.ray)
                listing.count_box(bins, box, settings)
    for _ in range(1):
        settings = view.read_settings(packed)
        total, large = ti.i64(0), 0
        for index in range(settings.bin_count):
            if index >= settings.bin_columns:
                above = bins[bin_field(index - settings.bin_columns, STEP)]
                bins[bin_field(index, STEP)] = bins[bin_field(index, STEP)] + above
            large += bins[bin_field(index, STEP)]
            start = ti.cast(total, ti.i32)
            total += bins[bin_field(index, END)] + large
            bins[bin_field(index, START)], bins[bin_field(index, END)] = start, start
        listing.write_total(bins, report, total)


@ti.kernel
def emit(
    records: Longs,
    boxes: Longs,
    count: int,
    packed: Floats,
    ray: Static,
    bins: Ints,
    entries: Longs,
) -> Nothing:
    ti.loop_config(block_dim=1)
    for run in range(_run_count(count)):
        settings = view.read_settings(packed)
        for index in range(run * _RUN, ti.min(run * _RUN + _RUN, count)):
            box, key = listing.read_box(boxes, index)
            area = coverage.unpack_box(box, settings)
            for row in range(area.rows):
                for column in range(area.columns):
                    listing.emit(
                        bins, entries, records, index, key, area, column, row, settings, ray
                    )


def sort_lists(bins: np.ndarray, bin_count: int, entries: np.ndarray, lists: np.ndarray) -> None:
    """NumPy's vectorised sort is several times faster than any that Taichi compiles for a CPU."""
    rows = bins[HEADER:][: bin_count * BIN_ROW].reshape(bin_count, BIN_ROW)
    for start, end in rows[rows[:, END] > rows[:, START] + 1][:, [START, END]].tolist():
        entries[start:end].sort()
    lists[:] = entries  # keeps the low halves


@ti.func
def _store_harmonics(d_sh: Ref, index: int, gradient: Ref, shading: Static) -> None:
    size = ti.static(3 * shading.stored)
    row = ti.Vector(
        [gradient.basis[k // 3] * gradient.colour[k % 3] for k in ti.static(range(size))]
    )
    if ti.static(shading.paired):
        write_pairs(d_sh, index * (size // 2), row)
    else:
        write_vector(d_sh, index * size, row)


def room_for_cameras(device: Device, count: int) -> DeviceArray:
    return device.empty((_run_count(count), view.CAMERA_GRADIENTS))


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
    d_cameras: Floats,
) -> Nothing:
    """Each run leaves its share of the camera's gradient in `d_cameras`, to be added in order."""
    ti.loop_config(block_dim=1)
    for run in range(_run_count(count)):
        camera, settings = view.read_camera(meta), view.read_settings(packed)
        d_camera = ti.Vector([0.0] * view.CAMERA_GRADIENTS)
        end = ti.min(run * _RUN + _RUN, count)
        for back in range(end - run * _RUN):
            index = end - 1 - back  # so that no gradient overwrites moments that are yet to be read
            gradient = projection_backward.no_gradient(shading)
            sums, touched = projection_backward.read_moments(
                moments, origin, spacing, index, variant
            )
            if touched:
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
            write_vector(d_positions, 3 * index, gradient.position)
            write_vector(d_scales, 3 * index, gradient.scale)
            write_vector(d_rotations, 4 * index, gradient.rotation)
            d_opacities[index] = gradient.opacity
            if ti.static(shading.base):
                write_vector(d_colors, 3 * index, gradient.colour)
            if ti.static(variant.screen):
                write_vector(d_screen, 4 * index, gradient.screen)
            if ti.static(shading.stored):
                _store_harmonics(d_sh_coeffs, index, gradient, shading)
        write_vector(d_cameras, run * view.CAMERA_GRADIENTS, d_camera)
    ti.loop_config(serialize=True)
    for k in range(view.CAMERA_GRADIENTS):
        total = 0.0
        for run in range(_run_count(count)):
            total += d_cameras[run * view.CAMERA_GRADIENTS + k]
        d_meta[view.camera_gradient_slot(k)] = total
