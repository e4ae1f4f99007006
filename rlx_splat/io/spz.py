"""Niantic's `.spz`. Versions 1 to 4 are read; version 3, which most programs open, is written."""

import gzip
import io
import struct
import warnings
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np

from rlx_splat.errors import RlxError
from rlx_splat.io import packing, splats
from rlx_splat.io.files import open_to_read
from rlx_splat.io.threads import map_ahead
from rlx_splat.scene import GaussianScene

_MAGIC = b"NGSP"
_GZIP_MAGIC = b"\x1f\x8b"
_GZIP_HEADER = _GZIP_MAGIC + b"\x08\0\0\0\0\0\0\xff"  # deflated, with no name, date or system
_LAST_DEFLATE_BLOCK = b"\x03\0"  # an empty one
_HEADER = struct.Struct("<4sIIBBBB")
_PLAIN_HEADER_BYTES = 32
_ANTIALIASED, _HAS_EXTENSIONS = 1, 2
_AXES_EXTENSION = 0xADBE0003
_RIGHT_UP_BACK = 4  # the format's axes, as that extension numbers them

_DC_RANGE = 1 / 0.3
_LOG_SCALE_RANGE = (-10, 255 / 16 - 10)
_ROTATION_BITS = (2, 10, 10, 10)
_POSITION_TOP = (1 << 23) - 1
_READ_STEP = 1 << 24
_WRITE_STEP = 1 << 20

# The axes in which each SH basis function after the first is odd.
_ODD_AXES = ("y", "z", "x", "xy", "yz", "", "xz", "", "y", "xyz", "y", "z", "x", "z", "x")


@dataclass
class _Header:
    magic: bytes
    version: int
    count: int
    sh_degree: int
    fractional_bits: int
    flags: int
    stream_count: int

    @property
    def widths(self) -> tuple[int, ...]:
        """Bytes a splat of position, alpha, colour, scale, rotation and SH, in the file's order."""
        position = 6 if self.version == 1 else 9
        rotation = 3 if self.version < 3 else 4
        return position, 1, 3, 3, rotation, 3 * ((self.sh_degree + 1) ** 2 - 1)


def read(path: Path) -> GaussianScene:
    with open_to_read(path) as file:
        data = file.read()
    if data.startswith(_GZIP_MAGIC):
        header, streams, extensions = _unpack_gzip(data)
    elif data.startswith(_MAGIC):
        header, streams, extensions = _unpack_zstd(data)
    else:
        raise RlxError(f"not an SPZ file: it starts with {data[:24]!a}")
    position, alpha, color, scale, rotation, rest = streams
    sh = splats.empty_sh(header.count, rest.shape[1])
    kept = sh.reshape(header.count, 3 * sh.shape[1])[:, 3:]
    kept[:] = rest[:, : kept.shape[1]]
    kept -= 128
    axis_signs, rotation_signs, sh_signs = _mirror(_stored_axes(extensions))
    kept *= sh_signs[: kept.shape[1]] / 128
    return GaussianScene(
        _decode_positions(position, header) * axis_signs,
        scale / np.float32(16) - 10,
        _decode_rotations(rotation) * rotation_signs,
        alpha[:, 0] / np.float32(255),
        splats.colors_from_dc((color / np.float32(127.5) - 1) * _DC_RANGE),
        sh,
        antialiased=bool(header.flags & _ANTIALIASED),
    )


def _parse_header(start: bytes, versions: tuple[int, ...], packed_size: int) -> _Header:
    if len(start) < _HEADER.size or not start.startswith(_MAGIC):
        raise RlxError("not an SPZ file: its header is missing or truncated")
    header = _Header(*_HEADER.unpack_from(start))
    if header.version not in versions:
        raise RlxError(
            f"it claims SPZ version {header.version}; 1 to 3 are read in gzip, and 4 without"
        )
    if header.sh_degree > 4 or header.fractional_bits > 31:
        raise RlxError(
            f"its header is damaged: SH degree {header.sh_degree}, "
            f"{header.fractional_bits} fractional bits"
        )
    size = packing.scene_bytes(header.count, (header.sh_degree + 1) ** 2)
    packing.check_unpacked_size(size, packed_size)
    return header


def _read_stream(read: Callable[[int], bytes], count: int, width: int) -> np.ndarray:
    """(count, width) bytes. Memory grows with what is there, not with what the header claims."""
    data = bytearray()
    while missing := count * width - len(data):
        piece = read(min(missing, _READ_STEP))
        if not piece:
            raise RlxError(f"the file is truncated: its header promises {count:,} splats")
        data += piece
    return np.frombuffer(data, np.uint8).reshape(count, width)


def _unpack_gzip(data: bytes) -> tuple[_Header, list[np.ndarray], bytes]:
    try:
        with gzip.GzipFile(fileobj=io.BytesIO(data)) as stream:
            header = _parse_header(stream.read(_HEADER.size), (1, 2, 3), len(data))
            streams = [_read_stream(stream.read, header.count, each) for each in header.widths]
            tail = stream.read(_READ_STEP)  # reaching the end also verifies the checksum
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise RlxError(f"the file is truncated or damaged: {error}") from None
    if header.flags & _HAS_EXTENSIONS:
        return header, streams, tail
    if tail:
        warnings.warn("ignored SPZ data that the header does not describe", stacklevel=2)
    return header, streams, b""


def _unpack_zstd(data: bytes) -> tuple[_Header, list[np.ndarray], bytes]:
    header = _parse_header(data, (4,), len(data))
    try:
        import zstandard
    except ImportError:
        raise RlxError("SPZ version 4 needs zstandard: pip install zstandard") from None

    table = int.from_bytes(data[_HEADER.size : _HEADER.size + 4], "little")
    start = table + 16 * header.stream_count
    if table < _PLAIN_HEADER_BYTES or start > len(data):
        raise RlxError("the file is truncated or damaged: its table of streams is missing")
    entries = [each for each in struct.iter_unpack("<QQ", data[table:start]) if each[1]]
    expected = [header.count * width for width in header.widths if header.count * width]
    if [size for _, size in entries[: len(expected)]] != expected:
        raise RlxError(f"its streams do not match the {header.count:,} splats in its header")
    streams = []
    for width in header.widths:
        end = start + (entries.pop(0)[0] if header.count * width else 0)
        try:
            with zstandard.ZstdDecompressor().stream_reader(data[start:end]) as stream:
                streams.append(_read_stream(stream.read, header.count, width))
        except zstandard.ZstdError as error:
            raise RlxError(f"the file is damaged: {error}") from None
        start = end
    has_extensions = header.flags & _HAS_EXTENSIONS
    return header, streams, data[_PLAIN_HEADER_BYTES:table] if has_extensions else b""


def _stored_axes(extensions: bytes) -> int:
    """The number of the file's coordinate system, which an extension record may give."""
    start = 0
    while start + 12 <= len(extensions):
        kind, length, axes = struct.unpack_from("<III", extensions, start)
        if kind == _AXES_EXTENSION and axes > 8:
            raise RlxError(f"its coordinate system (number {axes}) swaps axes, which is not read")
        if kind == _AXES_EXTENSION and axes:
            return axes
        start += 8 + length
    return _RIGHT_UP_BACK


def _mirror(axes: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Signs for positions, quaternions and SH values, between these axes and right, down, front."""
    right, up, front = ((axes - 1) >> bit & 1 for bit in range(3))
    x, y, z = (1 if same else -1 for same in (right, not up, front))
    signs = {"x": x, "y": y, "z": z}
    sh = [np.prod([signs[axis] for axis in odd]) for odd in _ODD_AXES]
    return (
        np.array([x, y, z], np.float32),
        np.array([1, y * z, x * z, x * y], np.float32),
        np.repeat(sh, 3).astype(np.float32),
    )


def _decode_positions(stored: np.ndarray, header: _Header) -> np.ndarray:
    if header.version == 1:
        return stored.view("<f2")
    words = np.zeros((header.count, 3, 4), np.uint8)
    words[..., 1:] = stored.reshape(-1, 3, 3)  # in the high bytes, which hold the sign
    return words.view("<i4")[..., 0].astype(np.float32) / 2.0 ** (header.fractional_bits + 8)


def _decode_rotations(stored: np.ndarray) -> np.ndarray:
    """Quaternions with w first, from the file's, which have it last."""
    if stored.shape[1] == 3:
        xyz = stored / np.float32(127.5) - 1
        return np.column_stack([np.sqrt((1 - np.einsum("ij,ij->i", xyz, xyz)).clip(0)), xyz])
    fields = packing.split_bits(stored.view("<u4")[:, 0], _ROTATION_BITS)
    sizes = (fields[:, 1:] & 511) / 511
    xyzw = packing.from_smallest_three(fields[:, 0], np.where(fields[:, 1:] >> 9, -sizes, sizes))
    return np.roll(xyzw, 1, axis=1)


def write(scene: GaussianScene, file: BinaryIO) -> list[str]:
    axis_signs, rotation_signs, sh_signs = _mirror(_RIGHT_UP_BACK)
    world = packing.world_positions(scene)
    bits = _fractional_bits(scene, float(np.abs(world).max(initial=0)))
    fixed = np.rint(world * 2.0**bits)
    losses = packing.position_losses(scene, fixed / 2.0**bits) + _scale_losses(scene)

    colors = splats.base_colors(scene)
    color_range = splats.colors_from_dc(np.array([-_DC_RANGE, _DC_RANGE]))
    rest = scene.sh_coeffs.reshape(len(scene), 3 * scene.sh_coeffs.shape[1])[:, 3:]
    losses += packing.clipping_losses("colour", colors, *color_range)
    losses += packing.clipping_losses("SH coefficients", rest, -1, 1)

    largest, others = packing.to_smallest_three(np.roll(scene.rotations * rotation_signs, -1, 1))
    signed = packing.to_levels(511 * np.abs(others), 511) + 512 * (others < 0)
    streams = (
        (fixed * axis_signs).astype("<i4").view(np.uint8).reshape(-1, 4)[:, :3],
        packing.to_levels(255 * scene.opacities),
        packing.to_levels(127.5 * (splats.dc_from_colors(colors) / _DC_RANGE + 1)),
        packing.to_levels(16 * (scene.scales + 10)),
        packing.join_bits(np.column_stack([largest, signed]), _ROTATION_BITS).astype("<u4"),
        packing.to_levels(rest, scale=128 * sh_signs[: rest.shape[1]], offset=128),
    )
    flags = _ANTIALIASED if scene.antialiased else 0
    header = _HEADER.pack(_MAGIC, 3, len(scene), scene.sh_degree, bits, flags, 0)
    _write_gzip(file, [header, *(each.tobytes() for each in streams)])
    return losses


def _write_gzip(file: BinaryIO, parts: list[bytes]) -> None:
    """One gzip member, as some readers stop after the first, packed in pieces side by side."""

    def deflate(piece: memoryview) -> bytes:
        # Quantised splats have few repeats to look for: runs alone are faster, and as tight.
        packer = zlib.compressobj(wbits=-zlib.MAX_WBITS, strategy=zlib.Z_RLE)
        return packer.compress(piece) + packer.flush(zlib.Z_SYNC_FLUSH)

    pieces = [
        memoryview(part)[start : start + _WRITE_STEP]
        for part in parts
        for start in range(0, len(part), _WRITE_STEP)
    ]
    file.write(_GZIP_HEADER)
    checksum = 0
    for piece, packed in zip(pieces, map_ahead(deflate, pieces), strict=True):
        checksum = zlib.crc32(piece, checksum)
        file.write(packed)
    file.write(_LAST_DEFLATE_BLOCK + struct.pack("<II", checksum, sum(map(len, parts)) % 2**32))


def _fractional_bits(scene: GaussianScene, reach: float) -> int:
    """The usual 12; more for small splats, and fewer if the farthest splat needs the range."""
    wanted = max(12, np.ceil(np.log2(32 / packing.typical_size(scene))))
    room = np.floor(np.log2(_POSITION_TOP / max(reach, 0.5)))
    if room < 4:
        raise RlxError(
            f"SPZ cannot hold a coordinate of {reach:.7g}; it ends at {_POSITION_TOP >> 4:,}. "
            "Save as .ply"
        )
    return int(min(wanted, room))


def _scale_losses(scene: GaussianScene) -> list[str]:
    """Thickening thin axes is a small loss, but shrinking a splat or swelling most is an error."""
    low, high = _LOG_SCALE_RANGE
    largest, typical = scene.scales.max(initial=0), np.log(packing.typical_size(scene))
    if largest > high + 1 / 32 or typical < low + 1:
        raise RlxError(
            f"SPZ holds sizes from {np.exp(low):.2g} to {np.exp(high):.0f}, but the typical splat "
            f"here is {np.exp(typical):.2g} and the largest {np.exp(scene.scales.max()):.3g}; "
            "save as .compressed.ply or .ply"
        )
    return packing.clipping_losses("log scale", scene.scales, low, high)
