"""The two oracles: the image model and its exact derivative, in NumPy and float64.

They share nothing with the kernels, and are written to be read. A render has three stages, each
with its derivative beside it: `splats` (camera space, colour, order), `footprints` (a splat's
squared distance at a pixel) and `blending`.
"""

from rlx_splat.reference.oracles import (
    backward_host_slices,
    backward_reference,
    borderline_pixels,
    render_arrays,
    render_reference,
)

__all__ = [
    "backward_host_slices",
    "backward_reference",
    "borderline_pixels",
    "render_arrays",
    "render_reference",
]
