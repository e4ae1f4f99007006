"""The `.splat` format: 32 bytes a splat, with no header and no spherical harmonics."""

from pathlib import Path
from typing import BinaryIO

import numpy as np

from rlx_splat.errors import RlxError
from rlx_splat.io import packing, splats
from rlx_splat.io.files import open_to_read
from rlx_splat.scene import GaussianScene

_RECORD = np.dtype(
    [("position", "<f4", 3), ("scale", "<f4", 3), ("rgba", "u1", 4), ("rotation", "u1", 4)]
)


def read(path: Path) -> GaussianScene:
    with open_to_read(path) as file:
        data = file.read()
    start = data[: _RECORD.itemsize]
    if start.isascii() and "".join(start.decode().split()).isprintable() and start.strip():
        raise RlxError(f"not a .splat file: it starts with the text {start.decode()!a}")
    if len(data) % _RECORD.itemsize:
        raise RlxError(
            f"it is truncated or not a .splat file: {len(data):,} bytes is not a multiple of 32"
        )
    rows = np.frombuffer(data, _RECORD)
    rgba = rows["rgba"] / np.float32(255)
    return GaussianScene(
        rows["position"].copy(),
        splats.thicken_flat(np.log(rows["scale"])),
        rows["rotation"] / np.float32(128) - 1,
        rgba[:, 3],
        rgba[:, :3],
    )


def write(scene: GaussianScene, file: BinaryIO) -> list[str]:
    colors = splats.base_colors(scene)
    rows = np.empty(len(scene), _RECORD)
    rows["position"] = packing.world_positions(scene)
    rows["scale"] = np.exp(scene.scales)
    if not np.isfinite(rows["scale"]).all():
        raise RlxError(f".splat cannot hold a log scale of {scene.scales.max():g}; save as .ply")
    rows["rgba"] = packing.to_levels(255 * np.column_stack([colors, scene.opacities]))
    rows["rotation"] = packing.to_levels(128 * packing.unit_quaternions(scene.rotations) + 128)

    losses = packing.position_losses(scene, rows["position"])
    if scene.sh_coeffs[:, 1:].any():
        losses.append(f"dropped the view-dependent colour (SH degree {scene.sh_degree})")
    if scene.antialiased:
        losses.append("dropped the antialiased mark; draw it with the ewa_antialiased footprint")
    # With no SH left to raise it, a colour below zero is drawn as zero anyway.
    losses += packing.clipping_losses("colour", colors.clip(0), 0, 1)
    file.write(rows.view(np.uint8).data)
    return losses
