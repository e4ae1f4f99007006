"""PlayCanvas's SOG: `meta.json` and lossless WebP textures, in a zip or loose. Versions 1 and 2."""

import io
import zipfile
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

import numpy as np

from rlx_splat.checks import check_integer, finite_array, real_array
from rlx_splat.errors import RlxError
from rlx_splat.io import packing, splats
from rlx_splat.io.files import open_to_read, parse_json
from rlx_splat.scene import GaussianScene, split_origin

META_NAME = "meta.json"

_MAX_META_BYTES = 1 << 22
_PALETTE_COLUMNS = 64
_MAX_PALETTE = 1 << 16
_FIRST_ROTATION_TAG = 252
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError, OverflowError)


def read_loose(path: Path) -> GaussianScene:
    """Read `meta.json`, with the textures beside it."""

    def fetch(name: str) -> bytes:
        if not (path.parent / name).is_file():
            raise RlxError(f"{name} is missing from its folder")
        with open_to_read(path.parent / name) as file:
            return file.read()

    with open_to_read(path) as file:
        return _decode(file.read(_MAX_META_BYTES), fetch)


def read_zipped(path: Path) -> GaussianScene:
    with open_to_read(path) as file:
        data = file.read()
    try:
        archive = zipfile.ZipFile(io.BytesIO(data))
    except _ZIP_ERRORS:
        raise RlxError("it is truncated, or not a zip archive as a .sog file is") from None
    members = {PurePosixPath(info.filename): info for info in archive.infolist()}
    packing.check_unpacked_size(sum(info.file_size for info in members.values()), len(data))
    folders = [name.parent for name in members if name.name == META_NAME]
    if len(folders) != 1:
        raise RlxError(f"the archive must hold one {META_NAME}, but holds {len(folders)}")

    def fetch(name: str, limit: int | None = None) -> bytes:
        info = members.get(folders[0] / name)
        if info is None:
            raise RlxError(f"{name} is missing from the archive")
        if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise RlxError(f"{name} must be stored or deflated in the archive")
        try:
            with archive.open(info) as member:
                return member.read(limit or info.file_size)
        except _ZIP_ERRORS as error:
            raise RlxError(f"{name} is damaged in the archive: {error}") from None

    return _decode(fetch(META_NAME, _MAX_META_BYTES), fetch, len(data))


@dataclass
class _Section:
    """One part of `meta.json`, such as `means`, with the bytes of its textures."""

    name: str
    fields: dict[str, Any]
    files: list[bytes]

    def texture(self, index: int, most_pixels: int) -> np.ndarray:
        """(H, W, 4) bytes. Colours under zero alpha are data, and are kept."""
        from PIL import Image

        name = self.fields["files"][index]
        try:
            with Image.open(io.BytesIO(self.files[index]), formats=["WEBP", "PNG"]) as image:
                if image.width * image.height > most_pixels:
                    raise RlxError(f"{name} is {image.width}x{image.height}, too large for its use")
                return np.asarray(image.convert("RGBA"))
        except (OSError, EOFError, SyntaxError, ValueError, Image.DecompressionBombError):
            raise RlxError(f"{name} is damaged, or not a WebP image") from None

    def per_splat(self, count: int, index: int = 0) -> np.ndarray:
        """(count, 4) bytes, one pixel a splat."""
        pixels = self.texture(index, 4 * count + (1 << 20)).reshape(-1, 4)
        if len(pixels) < count:
            name = self.fields["files"][index]
            raise RlxError(f"{name} has {len(pixels):,} pixels, too few for {count:,} splats")
        return pixels[:count]

    def numbers(self, key: str) -> Any:
        if key not in self.fields:
            raise RlxError(f"{META_NAME} lacks {self.name}.{key}")
        return self.fields[key]

    def between_bounds(self, fractions: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        low, high = (
            finite_array(f"{self.name}.{key}", self.numbers(key), shape) for key in ("mins", "maxs")
        )
        return low + (high - low) * fractions

    def look_up(self, indices: np.ndarray) -> np.ndarray:
        name, entries = f"{self.name}.codebook", self.numbers("codebook")
        if isinstance(entries, list):  # JavaScript writes a NaN or an infinity as null
            entries = [np.nan if entry is None else entry for entry in entries]
        codebook = real_array(name, entries, np.float32)
        if codebook.ndim != 1 or len(codebook) <= indices.max(initial=0):
            raise RlxError(f"{name} must be a list of 256 numbers")
        return codebook[indices]


def _section(
    meta: dict[str, Any], name: str, files: int, fetch: Callable[[str], bytes]
) -> _Section:
    fields = meta.get(name)
    names = fields.get("files") if isinstance(fields, dict) else None
    if not isinstance(names, list) or len(names) != files:
        raise RlxError(f"not a SOG scene: {name}.files must list {files} of its textures")
    for each in names:
        inside = isinstance(each, str) and each.isprintable() and not PureWindowsPath(each).anchor
        if not inside or ".." in PureWindowsPath(each).parts:
            raise RlxError(f"{name}.files must name files in the scene's folder, not {each!a}")
    return _Section(name, meta[name], [fetch(each) for each in names])


def _decode(text: bytes, fetch: Callable[[str], bytes], zip_size: int = 0) -> GaussianScene:
    meta = parse_json(text)
    if not isinstance(meta, dict) or "means" not in meta:
        several = isinstance(meta, dict) and "lodLevels" in meta
        raise RlxError(
            f"it lists levels of detail; open the {META_NAME} of one of them"
            if several
            else "not a SOG scene: it has no means"
        )
    version = meta.get("version", 1)
    if version not in (1, 2):
        raise RlxError(f"SOG version {version!a} is not read; versions 1 and 2 are")
    layout = {"means": 2, "scales": 1, "quats": 1, "sh0": 1}
    if meta.get("shN"):
        layout["shN"] = 2
    sections = [_section(meta, name, files, fetch) for name, files in layout.items()]
    means, scales, quats, base, *rest = sections
    count: Any = meta.get("count") if version == 2 else _first(means.numbers("shape"))
    check_integer("the splat count", count, 0, 1 << 32)
    packed_size = zip_size or sum(len(each) for section in sections for each in section.files)
    packing.check_unpacked_size(packing.scene_bytes(count, 16 if rest else 1), packed_size)

    levels = means.per_splat(count, 0)[:, :3] + 256.0 * means.per_splat(count, 1)[:, :3]
    logs = means.between_bounds(levels / 65535, (3,))
    scale_bytes, base_bytes = scales.per_splat(count)[:, :3], base.per_splat(count)
    if version == 2:
        log_scales = scales.look_up(scale_bytes)
        dc, opacities = base.look_up(base_bytes[:, :3]), base_bytes[:, 3] / 255
    else:
        log_scales = scales.between_bounds(scale_bytes / 255, (3,))
        values = base.between_bounds(base_bytes / 255, (4,))
        dc, opacities = values[:, :3], splats.sigmoid(values[:, 3])
    origin, positions = split_origin(np.sign(logs) * np.expm1(np.abs(logs)), log_scales)
    return GaussianScene(
        positions,
        log_scales,
        _rotations(quats.per_splat(count)),
        opacities,
        splats.colors_from_dc(dc),
        _harmonics(rest[0], count, version) if rest else None,
        antialiased=meta.get("antialias") is True,
        origin=origin,
    )


def _first(shape: Any) -> Any:
    return shape[0] if isinstance(shape, list) and shape else shape


def _rotations(pixels: np.ndarray) -> np.ndarray:
    rotations = packing.from_smallest_three(pixels[:, 3] & 3, pixels[:, :3] / 127.5 - 1)
    rotations[pixels[:, 3] < _FIRST_ROTATION_TAG] = 0  # not a rotation: dropped and counted
    return rotations


def _harmonics(section: _Section, count: int, version: int) -> np.ndarray:
    """Each splat's label picks an entry of a palette, whose pixels are its coefficients."""
    pixels = section.texture(0, 2 * 24 * _MAX_PALETTE)[..., :3]
    length, remainder = divmod(pixels.shape[1], _PALETTE_COLUMNS)
    if remainder:
        raise RlxError(f"its SH palette is {pixels.shape[1]} pixels wide, not 192, 512 or 960")
    entries = pixels.reshape(-1, length, 3)
    palette = splats.empty_sh(len(entries), 3 * length)
    kept = entries[:, : palette.shape[1] - 1]
    palette[:, 1:] = (
        section.look_up(kept) if version == 2 else section.between_bounds(kept / 255, ())
    )
    label_bytes = section.per_splat(count, 1)
    labels = label_bytes[:, 0] + 256 * label_bytes[:, 1].astype(np.intp)
    if labels.max(initial=0) >= len(palette):
        raise RlxError(f"SH label {labels.max()} is past its palette of {len(palette)} entries")
    return palette[labels]
