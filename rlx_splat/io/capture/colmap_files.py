"""The three files of a COLMAP model, each in binary and in text."""

import os
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from rlx_splat.errors import RlxError
from rlx_splat.io.capture.lens import MODELS, unsupported_model
from rlx_splat.io.capture.shots import Points
from rlx_splat.io.files import bytes_left, naming, open_to_read

# A point's record, up to its track of 8 bytes an observation.
POINT = np.dtype(
    [("id", "<u8"), ("xyz", "<f8", 3), ("rgb", "u1", 3), ("error", "<f8"), ("track", "<u8")]
)
LONGEST_NAME = 4096


class CameraRecord(NamedTuple):
    model: str
    width: int
    height: int
    params: tuple[float, ...]


class ImageRecord(NamedTuple):
    name: str
    camera_id: int
    pose: tuple[float, ...]  # world to camera: a quaternion with w first, then a translation


def read_cameras(path: Path) -> dict[int, CameraRecord]:
    """cameras.bin or cameras.txt, by id."""
    with naming(path, "read"):
        return dict(_binary_cameras(path) if path.suffix == ".bin" else _text_cameras(path))


def read_images(path: Path) -> list[ImageRecord]:
    """images.bin or images.txt, without the observations."""
    with naming(path, "read"):
        return list(_binary_images(path) if path.suffix == ".bin" else _text_images(path))


def read_points(path: Path) -> Points:
    """points3D.bin or points3D.txt, without the tracks."""
    with naming(path, "read"):
        return _binary_points(path) if path.suffix == ".bin" else _text_points(path)


class _Binary:
    """Reads that are checked against the file's size before they are made."""

    def __init__(self, file: BinaryIO) -> None:
        self.file = file
        self.left = bytes_left(file)

    def damaged(self, cause: str) -> RlxError:
        return RlxError(f"it is truncated or damaged: {cause}")

    def _claim(self, size: int) -> int:
        if size > self.left:
            raise self.damaged(f"a record needs {size} more bytes, but {self.left} are left")
        self.left -= size
        return size

    def unpack(self, layout: str) -> tuple:
        return struct.unpack(layout, self.file.read(self._claim(struct.calcsize(layout))))

    def skip(self, size: int) -> None:
        self.file.seek(self._claim(size), os.SEEK_CUR)

    def count(self, smallest_record: int) -> int:
        (count,) = self.unpack("<Q")
        if count * smallest_record > self.left:
            raise self.damaged(f"it claims {count} records, but holds {self.left} bytes")
        return count

    def name(self) -> str:
        ahead = self.file.read(LONGEST_NAME)
        name, terminator, _ = ahead.partition(b"\0")
        if not terminator:
            raise self.damaged("a photo's name has no end")
        self.file.seek(self._claim(len(name) + 1) - len(ahead), os.SEEK_CUR)
        return name.decode("utf-8", "surrogateescape")

    def finish(self) -> None:
        if self.left:
            raise self.damaged(f"{self.left} bytes follow its last record")


def _binary_cameras(path: Path) -> Iterator[tuple[int, CameraRecord]]:
    with open_to_read(path) as file:
        reader = _Binary(file)
        for _ in range(reader.count(24)):
            camera_id, model_id, width, height = reader.unpack("<IiQQ")
            if not 0 <= model_id < len(MODELS):
                raise unsupported_model(f"with id {model_id}")
            model = list(MODELS)[model_id]
            params = reader.unpack(f"<{len(MODELS[model][1].split())}d")
            yield camera_id, CameraRecord(model, width, height, params)
        reader.finish()


def _binary_images(path: Path) -> Iterator[ImageRecord]:
    with open_to_read(path) as file:
        reader = _Binary(file)
        for _ in range(reader.count(73)):
            _, *pose, camera_id = reader.unpack("<I7dI")
            name = reader.name()
            reader.skip(24 * reader.count(24))
            yield ImageRecord(name, camera_id, tuple(pose))
        reader.finish()


def _binary_points(path: Path) -> Points:
    with open_to_read(path) as file:
        reader = _Binary(file)
        count = reader.count(POINT.itemsize)
        data = file.read()
    # Models have millions of points, so this loop does no more than find where each starts.
    track_length = struct.Struct(f"<{POINT.itemsize - 8}xQ").unpack_from
    starts, offset, size = [], 0, POINT.itemsize
    last_start = len(data) - size
    for _ in range(count):
        if offset > last_start:
            break
        starts.append(offset)
        offset += size + 8 * track_length(data, offset)[0]
    if len(starts) < count or offset != len(data):
        raise reader.damaged(f"its size does not match the {count} points it claims")
    at_any_byte = np.ndarray(max(last_start + 1, 0), f"V{size}", data, strides=(1,))
    records = at_any_byte[starts].view(POINT)
    return records["xyz"], records["rgb"]


def _text_lines(path: Path) -> Iterator[tuple[int, str]]:
    """The numbered lines that hold data."""
    with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
        for number, line in enumerate(file, 1):
            if (stripped := line.strip()) and not stripped.startswith("#"):
                yield number, stripped


def _bad_line(number: int, line: str, layout: str) -> RlxError:
    if "\0" in line:
        return RlxError("it is not UTF-8 text; save it as UTF-8")
    return RlxError(f"line {number}: expected {layout}, but found {line[:120]!r}")


def _number(text: str) -> float:
    """A float, or NaN as Windows prints it: -nan(ind)."""
    return float("nan" if "nan(" in text else text)


def _text_cameras(path: Path) -> Iterator[tuple[int, CameraRecord]]:
    for number, line in _text_lines(path):
        try:
            camera_id, model, width, height, *params = line.split()
            values = tuple(map(_number, params))
            yield int(camera_id), CameraRecord(model, int(width), int(height), values)
        except ValueError:
            raise _bad_line(number, line, "CAMERA_ID MODEL WIDTH HEIGHT PARAMS") from None


def _is_observations(line: str) -> bool:
    """Whether this is an image's second line, which editors drop when it is empty."""
    ends_in_number = line.rsplit(None, 1)[-1].removeprefix("-").isdecimal()
    return len(line) > LONGEST_NAME or (ends_in_number and len(line.split()) % 3 == 0)


def _text_images(path: Path) -> Iterator[ImageRecord]:
    follows_image = False
    for number, line in _text_lines(path):
        if follows_image and _is_observations(line):
            follows_image = False
            continue
        follows_image = True
        try:
            fields = line.split(None, 9)
            pose, (camera_id, name) = fields[1:8], fields[8:]
            yield ImageRecord(name, int(camera_id), tuple(map(_number, pose)))
        except ValueError:
            layout = "IMAGE_ID QW QX QY QZ TX TY TZ CAMERA_ID NAME"
            raise _bad_line(number, line, layout) from None


def _text_points(path: Path) -> Points:
    positions: list[float] = []
    colors = bytearray()
    for number, line in _text_lines(path):
        try:
            _, x, y, z, red, green, blue = line.split(None, 7)[:7]
            positions += _number(x), _number(y), _number(z)
            colors.extend((int(red), int(green), int(blue)))
        except ValueError:
            raise _bad_line(number, line, "POINT3D_ID X Y Z R G B (0 to 255)") from None
    return np.array(positions).reshape(-1, 3), np.array(colors, np.uint8).reshape(-1, 3)
