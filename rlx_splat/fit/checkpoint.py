"""A fit's checkpoint: a line of JSON, raw float32 arrays, and a CRC-32 of both. Nothing is run."""

import json
import math
import zlib
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from rlx_splat.checks import check_integer, check_real
from rlx_splat.errors import RlxError
from rlx_splat.fit.splats import Splats
from rlx_splat.fit.state import FitState
from rlx_splat.io.files import atomic_write, bytes_left, open_to_read, parse_json
from rlx_splat.kernels.fit.layout import NOTE_PLANES
from rlx_splat.scene import SH_COUNTS, scene_shapes

VERSION = 1
_MAGIC = b"rlx-splat checkpoint\n"
_LONGEST_HEADER = 1 << 16
_FLOAT = np.dtype("<f4")
_CRC_BYTES = 4


def write_checkpoint(path: Path, settings: dict[str, Any], state: FitState | None) -> None:
    """Without a state, it records only how a fit was started."""
    header: dict[str, Any] = {"version": VERSION, "settings": settings, "state": None}
    arrays: list[np.ndarray] = []
    if state is not None:
        header["state"] = {
            "step": state.step,
            "steps": len(state.losses),
            "views": len(state.clearances),
            "splats": len(state.splats),
            "sh_count": state.splats.sh_coeffs.shape[1],
            "skipped": state.skipped,
            "seconds": state.seconds,
        }
        arrays = [*state.splats.everything(), state.exposures, state.clearances, state.losses]
    parts: list[Any] = [_MAGIC, json.dumps(header).encode() + b"\n"]
    parts += [np.ascontiguousarray(array, _FLOAT).ravel() for array in arrays]
    crc = 0
    with atomic_write(path) as file:
        for part in parts:
            file.write(part)
            crc = zlib.crc32(part, crc)
        file.write(crc.to_bytes(_CRC_BYTES, "little"))


def read_checkpoint(path: Path) -> tuple[dict[str, Any], FitState | None]:
    """The settings, and the state if training had begun."""
    with open_to_read(path) as file:
        if file.read(len(_MAGIC)) != _MAGIC:
            raise RlxError("it is not an rlx-splat checkpoint")
        line = file.readline(_LONGEST_HEADER)
        header = parse_json(line)
        if not isinstance(header, dict) or not isinstance(header.get("settings"), dict):
            raise RlxError("its header is damaged")
        if header.get("version") != VERSION:
            raise RlxError(
                f"it has version {header.get('version')!r}, and this release reads version "
                f"{VERSION}; finish the fit with the release that began it"
            )
        facts = header.get("state")
        arrays = _read_arrays(file, [] if facts is None else _shapes(facts), _MAGIC + line)
    if facts is None:
        return header["settings"], None
    *splats, exposures, clearances, losses = arrays
    return header["settings"], FitState(
        facts["step"],
        Splats(*splats),
        exposures,
        clearances,
        losses,
        facts["skipped"],
        facts["seconds"],
    )


def _shapes(facts: Any) -> list[tuple[int, ...]]:
    if not isinstance(facts, dict):
        raise RlxError("its header is damaged")
    for name in ("steps", "views", "splats", "sh_count", "skipped"):
        check_integer(name, facts.get(name), 0, 2**31 - 1)
    check_integer("step", facts.get("step"), 0, facts["steps"])
    check_real("seconds", facts.get("seconds"), 0)
    if facts["sh_count"] not in SH_COUNTS:
        raise RlxError(f"sh_count must be one of {SH_COUNTS}, not {facts['sh_count']}")
    count, views = facts["splats"], facts["views"]
    scene = scene_shapes(count, facts["sh_count"])
    return [*scene, (NOTE_PLANES, count), (views, 2, 3), (views,), (facts["steps"],)]


def _read_arrays(file: BinaryIO, shapes: list[tuple[int, ...]], before: bytes) -> list[np.ndarray]:
    sizes = [math.prod(shape) * _FLOAT.itemsize for shape in shapes]
    if (found := bytes_left(file)) != (wanted := sum(sizes) + _CRC_BYTES):
        raise RlxError(
            f"it is damaged: {wanted:,} bytes should follow its header, and {found:,} do"
        )
    crc, arrays = zlib.crc32(before), []
    for shape, size in zip(shapes, sizes, strict=True):
        data = file.read(size)
        crc = zlib.crc32(data, crc)
        arrays.append(np.frombuffer(data, _FLOAT).reshape(shape))
    if file.read() != crc.to_bytes(_CRC_BYTES, "little"):
        raise RlxError("it is damaged: its checksum does not match")
    return arrays
