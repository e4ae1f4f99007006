"""The camera and the settings, as kernels read them. Both are run-time values in small buffers."""

import math
from typing import NamedTuple

import numpy as np

from rlx_splat.kernels.language import Ref, Value, ti
from rlx_splat.kernels.splat.layout import BIN_HEIGHT, BIN_WIDTH
from rlx_splat.kernels.vectors import quotient, read_vector
from rlx_splat.meta import BACKGROUND, CLIP, PINHOLE, VIEWMAT
from rlx_splat.params import BackwardParams

LEAST_BLUR = 1e-12  # only keeps a splat of no width from dividing by zero
_NO_LIMIT = 1e30
_LEAST_CUTOFF = 1e-10  # gives every splat a finite reach; anything fainter changes no picture


class Dialect(NamedTuple):
    """How to read a scene. The defaults are this package's own; front ends may need others."""

    linear_scales: bool = False
    grey_base: bool = False  # ignore the base colours, and take 0.5
    blur: float = 0.3  # square pixels that the ewa footprints add to the covariance
    least_radius: int = 0  # a splat that reaches no more pixels than this is not drawn


def pack_settings(params: BackwardParams, dialect: Dialect) -> np.ndarray:
    """The vector that `read_settings` takes."""
    render = params.render
    cutoff = max(render.alpha_cutoff, _LEAST_CUTOFF)
    values = (
        render.width,
        render.height,
        math.log(render.radius_scale),
        cutoff,
        math.log(cutoff),
        abs(render.transmittance_threshold),  # compared by its bits, so never -0
        min(render.max_splat_steps or _NO_LIMIT, _NO_LIMIT),
        render.footprint == "ewa_antialiased",
        math.log(params.max_anisotropy) if params.max_anisotropy else _NO_LIMIT,
        min(params.loss_grad_clip or 0, _NO_LIMIT),
        max(dialect.blur, LEAST_BLUR),
        dialect.least_radius,
    )
    return np.array(values, np.float32)


@ti.func
def read_settings(packed: Ref) -> Value:
    size = ti.cast(read_vector(packed, 0, 2), ti.i32)
    columns = quotient(size.x + BIN_WIDTH - 1, BIN_WIDTH)
    rows = quotient(size.y + BIN_HEIGHT - 1, BIN_HEIGHT)
    return ti.Struct(
        size=size,
        bin_columns=columns,
        bin_rows=rows,
        bin_count=columns * rows,
        log_radius_scale=packed[2],
        cutoff=packed[3],
        log_cutoff=packed[4],
        threshold=packed[5],
        step_limit=packed[6],
        antialiased=packed[7],
        log_anisotropy=packed[8],
        gradient_clip=packed[9],
        blur=packed[10],
        least_radius=packed[11],
    )


@ti.func
def bin_corner(index: int, settings: Ref) -> Value:
    """The first pixel of a bin."""
    row = index // settings.bin_columns
    return ti.Vector([(index - row * settings.bin_columns) * BIN_WIDTH, row * BIN_HEIGHT])


@ti.func
def read_background(meta: Ref) -> Value:
    return read_vector(meta, BACKGROUND.start, 3)


@ti.func
def read_camera(meta: Ref) -> Value:
    first = ti.static(VIEWMAT.start)
    x, y, z = (
        read_vector(meta, first, 3),
        read_vector(meta, first + 4, 3),
        read_vector(meta, first + 8, 3),
    )
    shift = ti.Vector([meta[first + 3], meta[first + 7], meta[first + 11]])
    inverse = ti.Matrix.cols([y.cross(z), z.cross(x), x.cross(y)]) / x.dot(y.cross(z))
    return ti.Struct(
        turn=ti.Matrix.rows([x, y, z]),
        shift=shift,
        inverse=inverse,
        eye=-(inverse @ shift),
        focal=read_vector(meta, PINHOLE.start, 2),
        principal=read_vector(meta, PINHOLE.start + 2, 2),
        near=meta[CLIP.start],
        far=meta[CLIP.start + 1],
    )


# The camera's gradient: the top three rows of the view matrix, then fx, fy, cx and cy.
CAMERA_GRADIENTS = 16


@ti.func
def camera_gradient_slot(k: int) -> int:
    """Where element k of the camera's gradient belongs in the gradient of meta."""
    return ti.select(k < 12, VIEWMAT.start + k, PINHOLE.start + k - 12)
