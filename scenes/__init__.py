"""The parity scenes and the demo scene, made by code."""

from rlx_splat.scenes.case import Case
from rlx_splat.scenes.catalogue import CASE_NAMES, make_case
from rlx_splat.scenes.rlx_parity import (
    PARITY_BACKGROUND,
    make_parity_scene,
    parity_camera,
    parity_tiny_render_params,
)

__all__ = [
    "CASE_NAMES",
    "PARITY_BACKGROUND",
    "Case",
    "make_case",
    "make_parity_scene",
    "parity_camera",
    "parity_tiny_render_params",
]
