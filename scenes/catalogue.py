"""The cases by name."""

import zlib
from collections.abc import Callable

import numpy as np

from rlx_splat.errors import RlxError
from rlx_splat.scenes import hazards, island
from rlx_splat.scenes.case import Case
from rlx_splat.scenes.ordering import separate_sort_keys
from rlx_splat.scenes.rlx_parity import (
    PARITY_BACKGROUND,
    make_parity_scene,
    parity_camera,
    parity_tiny_render_params,
)

_GENERATED: dict[str, tuple[Callable[[np.random.Generator], hazards.Setup], str]] = {
    "needles": (hazards.needles, "rotated needles, hundreds of times longer than they are wide"),
    "flat_discs": (hazards.flat_discs, "discs with next to no thickness, some seen edge on"),
    "sh3": (hazards.sh3, "strong degree-3 harmonics in a wide view, with colours clamped at zero"),
    "opaque_stack": (hazards.opaque_stack, "clamped alphas, and pixels that stop early"),
    "equal_depths": (hazards.equal_depths, "thousands of exact ties, which go by splat index"),
    "camera_inside": (hazards.camera_inside, "splats around the camera and across the near plane"),
    "offscreen_giants": (hazards.offscreen_giants, "huge splats centred far outside the image"),
    "subpixel": (hazards.subpixel, "splats much smaller than a pixel"),
    "odd_size": (hazards.odd_size, "part-filled tiles, oblong pixels and an off-centre lens"),
    "sheared_view": (hazards.sheared_view, "a view matrix that scales and shears"),
    "long_list": (hazards.long_list, "6,000 faint splats on 32x32 pixels, none of them hidden"),
    "empty_view": (hazards.empty_view, "every splat is clipped, off screen or too faint"),
    "demo": (island.island, "a whole scene of surfaces, foliage and fine detail"),
}

CASE_NAMES = ("parity", *_GENERATED)


def make_case(name: str) -> Case:
    """The case with one of `CASE_NAMES`. Each call makes the same arrays afresh."""
    if name == "parity":
        view = parity_camera(), parity_tiny_render_params(), PARITY_BACKGROUND
        return Case(name, "RLX's own parity scene", make_parity_scene(), *view)
    if name not in _GENERATED:
        raise RlxError(f"there is no scene named {name!r}; the names are {', '.join(CASE_NAMES)}")
    build, hazard = _GENERATED[name]
    scene, camera, params = build(np.random.default_rng(zlib.crc32(name.encode())))
    if name != "equal_depths":
        separate_sort_keys(scene, camera)
    background = island.BACKGROUND if name == "demo" else PARITY_BACKGROUND
    return Case(name, hazard, scene, camera, params, background)
