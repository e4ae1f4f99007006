"""The PLY container: elements as NumPy structured arrays. It knows nothing of splats."""

import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import BinaryIO

import numpy as np
from numpy.typing import DTypeLike

from rlx_splat.errors import RlxError
from rlx_splat.io.files import PathLike, bytes_left, open_to_read

MAX_HEADER_BYTES = 1 << 20
BLOCK_ROWS = 2048  # rows moved at a time, so that a pass over each column stays in the cache

_CLASSIC_TYPES = {
    "char": "i1",
    "uchar": "u1",
    "short": "i2",
    "ushort": "u2",
    "int": "i4",
    "uint": "u4",
    "float": "f4",
    "double": "f8",
}
_TYPES = {
    **_CLASSIC_TYPES,
    **{np.dtype(code).name: code for code in (*_CLASSIC_TYPES.values(), "i8", "u8", "f2")},
    "half": "f2",
}
_BYTE_ORDERS = {"ascii": "=", "binary_little_endian": "<", "binary_big_endian": ">"}


class Ply(dict[str, np.ndarray]):
    """A structured array for each element, by name, and the header's comments."""

    def __init__(
        self, elements: Mapping[str, np.ndarray] | None = None, comments: Iterable[str] = ()
    ) -> None:
        super().__init__(elements or {})
        self.comments = list(comments)


@dataclass
class _Property:
    name: str
    dtype: np.dtype
    length_dtype: np.dtype | None  # set for a list


@dataclass
class _Element:
    name: str
    count: int
    properties: list[_Property] = field(default_factory=list)

    @property
    def has_lists(self) -> bool:
        return any(each.length_dtype is not None for each in self.properties)

    @property
    def scalars(self) -> list[tuple[str, np.dtype]]:
        return [(each.name, each.dtype) for each in self.properties if each.length_dtype is None]


def read_ply(path: PathLike) -> Ply:
    """Read an ASCII or binary PLY file.

    List properties are left out, and so are elements of lists at the end, such as a mesh's faces.
    An ASCII file's real numbers come back as float64, to keep every digit that was written.
    """
    with open_to_read(path) as file:
        encoding, elements, comments = _read_header(file)
        wanted = list(elements)
        while wanted and wanted[-1].has_lists and wanted[-1].name != "vertex":
            wanted.pop()
        read = _read_ascii if encoding == "ascii" else _read_binary
        ply = Ply({each.name: read(file, each) for each in wanted if each.properties}, comments)
        spare = bytes_left(file)
        if len(wanted) == len(elements) and file.read(MAX_HEADER_BYTES).strip(b"\0\x1a \t\r\n"):
            warnings.warn(
                f"{path}: ignored {spare:,} bytes that its header does not describe", stacklevel=2
            )
    return ply


def read_layout(path: PathLike) -> dict[str, list[str]]:
    """The names of each element's properties, from the header alone."""
    with open_to_read(path) as file:
        _, elements, _ = _read_header(file)
    return {element.name: [each.name for each in element.properties] for element in elements}


def read_comments(path: PathLike) -> list[str]:
    with open_to_read(path) as file:
        return _read_header(file)[2]


def write_ply(file: BinaryIO, ply: Ply) -> None:
    """Write binary little-endian PLY."""
    type_names = {np.dtype(f"<{code}"): name for name, code in _CLASSIC_TYPES.items()}
    lines = ["ply", "format binary_little_endian 1.0"]
    lines += [f"comment {comment}" for comment in ply.comments]
    for name, rows in ply.items():
        lines.append(f"element {name} {len(rows)}")
        lines += [f"property {type_names[rows.dtype[key]]} {key}" for key in property_names(rows)]
    file.write("\n".join([*lines, "end_header\n"]).encode())
    for rows in ply.values():
        file.write(np.ascontiguousarray(rows).view(np.uint8).data)


def property_names(rows: np.ndarray) -> tuple[str, ...]:
    return rows.dtype.names or ()


def columns(
    rows: np.ndarray, names: Sequence[str], dtype: DTypeLike, out: np.ndarray | None = None
) -> np.ndarray:
    """The named properties side by side, as a (rows, names) array."""
    if out is None:
        out = np.empty((len(rows), len(names)), dtype)
    sources = [rows[name] for name in names]
    with np.errstate(over="ignore", invalid="ignore"):
        for start in range(0, len(rows), BLOCK_ROWS):
            block = slice(start, start + BLOCK_ROWS)
            for index, source in enumerate(sources):
                out[block, index] = source[block]
    return out


def from_columns(named: Mapping[str, np.ndarray]) -> np.ndarray:
    """A little-endian structured array with these one-dimensional arrays as its properties."""
    count = len(next(iter(named.values())))
    rows = np.empty(count, [(name, each.dtype.newbyteorder("<")) for name, each in named.items()])
    pairs = [(rows[name], source) for name, source in named.items()]
    for start in range(0, count, BLOCK_ROWS):
        block = slice(start, start + BLOCK_ROWS)
        for target, source in pairs:
            target[block] = source[block]
    return rows


def _header_lines(file: BinaryIO) -> Iterator[list[str]]:
    """The words of each line between `ply` and `end_header`."""
    first = file.readline(256).decode("utf-8-sig", "replace")
    if first.strip().lower() != "ply":
        found = f"it starts with {first[:24]!a}" if first else "it is empty"
        raise RlxError(f"not a PLY file: {found}")
    while line := file.readline(max(0, MAX_HEADER_BYTES - file.tell())):
        words = line.decode("utf-8", "replace").split()
        if words == ["end_header"]:
            return
        if words:
            yield words
    raise RlxError("the PLY header has no end_header line; the file is truncated or damaged")


def _read_header(file: BinaryIO) -> tuple[str, list[_Element], list[str]]:
    encoding = None
    elements: dict[str, _Element] = {}
    names: set[str] = set()
    comments = []
    for words in _header_lines(file):
        match words:
            case ["comment" | "obj_info", *text]:
                comments.append(" ".join(text))
            case ["format", name, _] if name in _BYTE_ORDERS and not encoding:
                encoding = name
            case ["element", name, count] if encoding and count.isdecimal() and len(count) < 40:
                if name in elements:
                    raise RlxError(f"the PLY header lists element {name!a} twice")
                elements[name] = element = _Element(name, int(count))
                names = set()
            case ["property", *types, name] if encoding and elements and _are_types(types):
                if name in names:
                    raise RlxError(f"the PLY header lists property {name!a} twice")
                names.add(name)
                dtypes = [np.dtype(_BYTE_ORDERS[encoding] + _TYPES[each]) for each in types[-2:]]
                length_dtype = dtypes[0] if len(dtypes) == 2 else None
                element.properties.append(_Property(name, dtypes[-1], length_dtype))
            case _:
                raise RlxError(f"bad line in the PLY header: {' '.join(words)[:60]!a}")
    if encoding is None:
        raise RlxError("the PLY header has no format line")
    return encoding, list(elements.values()), comments


def _are_types(words: list[str]) -> bool:
    match words:
        case [scalar]:
            return scalar in _TYPES
        case ["list", length, item]:
            return _TYPES.get(length, "f")[0] in "iu" and item in _TYPES
    return False


def _truncated(element: _Element, detail: str = "") -> RlxError:
    return RlxError(
        f"the file is truncated: its header promises {element.count:,} {element.name} rows{detail}"
    )


def _read_binary(file: BinaryIO, element: _Element) -> np.ndarray:
    least_row = sum((each.length_dtype or each.dtype).itemsize for each in element.properties)
    if element.count * least_row > bytes_left(file):
        raise _truncated(element, f", and there is room for {bytes_left(file) // least_row:,}")
    dtype = np.dtype(element.scalars)
    if element.has_lists:
        data = _skip_binary_lists(file, element)
        return np.frombuffer(data, dtype) if dtype.itemsize else np.empty(element.count, dtype)
    raw = np.fromfile(file, np.uint8, element.count * least_row)
    if len(raw) < element.count * least_row:
        raise _truncated(element)
    return raw.view(dtype)


def _skip_binary_lists(file: BinaryIO, element: _Element) -> bytearray:
    """The bytes of the scalar properties alone."""
    end = file.tell() + bytes_left(file)
    kept = bytearray()
    for _ in range(element.count):
        for each in element.properties:
            size = (each.length_dtype or each.dtype).itemsize
            data = file.read(size)
            if len(data) < size:
                raise _truncated(element)
            if each.length_dtype is None:
                kept += data
                continue
            skip = int(np.frombuffer(data, each.length_dtype)[0]) * each.dtype.itemsize
            if not 0 <= skip <= end - file.tell():
                raise _truncated(element)
            file.seek(skip, 1)
    return kept


def _read_ascii(file: BinaryIO, element: _Element) -> np.ndarray:
    if element.count * (2 * len(element.properties) - 1) > bytes_left(file):
        raise _truncated(element)
    scalars = [(name, "f8" if dtype.kind == "f" else dtype) for name, dtype in element.scalars]
    rows = np.empty(element.count, scalars)
    lines = (line for line in file if not line.isspace())
    for start in range(0, element.count, BLOCK_ROWS):
        block = rows[start : start + BLOCK_ROWS]
        text = list(islice(lines, len(block)))
        if len(text) < len(block):
            raise _truncated(element, f", and it holds {start + len(text):,}")
        values = np.empty((len(block), len(scalars)))
        for index, line in enumerate(text):
            try:
                values[index] = _ascii_scalars(line, element, len(scalars))
            except ValueError as error:
                raise RlxError(f"{element.name} row {start + index + 1}: {error}") from None
        for name, column in zip(property_names(rows), values.T, strict=True):
            with np.errstate(invalid="ignore"):
                block[name] = column
            if block[name].dtype.kind != "f" and (block[name] != column).any():
                value = column[block[name] != column][0]
                raise RlxError(f"property {name} is {block[name].dtype}, but holds {value:g}")
    return rows


def _ascii_scalars(line: bytes, element: _Element, scalar_count: int) -> list[float]:
    words = line.replace(b"(ind)", b"").split()  # Microsoft's C library prints -nan(ind)
    if len(element.properties) > scalar_count:
        for start, end in reversed(list(_list_spans(words, element))):
            del words[start:end]
    if len(words) != scalar_count:
        raise ValueError(f"it has {len(words)} values, but the header lists {scalar_count}")
    return list(map(float, words))


def _list_spans(words: list[bytes], element: _Element) -> Iterator[tuple[int, int]]:
    """Where each list starts and ends among the words of a row."""
    start = 0
    for each in element.properties:
        end = start + 1
        if each.length_dtype is not None:
            if start >= len(words) or not words[start].isdigit():
                raise ValueError(f"list {each.name} has no length")
            end += int(words[start])
            yield start, end
        start = end
