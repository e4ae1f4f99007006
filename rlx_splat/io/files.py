"""Opening files so that every failure names the file, and a failed write loses nothing."""

import json
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from rlx_splat.errors import RlxError

PathLike = str | os.PathLike[str]


def as_path(path: PathLike) -> Path:
    """`path` as a `Path`, with a leading `~` expanded."""
    if not isinstance(path, str | os.PathLike):
        raise RlxError(f"expected the path of a file, not a {type(path).__name__}")
    if "\0" in os.fspath(path):
        raise RlxError(f"{path!r} is not a valid path")
    return Path(os.path.expanduser(path))


@contextmanager
def naming(path: PathLike, action: str) -> Iterator[None]:
    """Report a failure in the block as "cannot <action> <path>: <cause>", once."""
    try:
        yield
    except (RlxError, OSError, MemoryError) as error:
        if isinstance(error, RlxError) and error.path is not None:
            raise
        cause = "not enough memory" if isinstance(error, MemoryError) else error
        cause = getattr(error, "strerror", None) or cause
        raise RlxError(f"cannot {action} {path}: {cause}", path=path) from None


@contextmanager
def open_to_read(path: PathLike) -> Iterator[BinaryIO]:
    """A binary file. An OSError or RlxError in the block becomes an RlxError that names it."""
    source = as_path(path)
    with naming(source, "read"), open(source, "rb") as file:
        yield file


def bytes_left(file: BinaryIO) -> int:
    """How many bytes follow the current position."""
    return os.fstat(file.fileno()).st_size - file.tell()


def parse_json(data: bytes) -> Any:
    try:
        return json.loads(data)
    except (ValueError, RecursionError) as error:
        raise RlxError(f"not valid JSON: {error}") from None


@contextmanager
def atomic_write(path: PathLike) -> Iterator[BinaryIO]:
    """A binary file that replaces `path` only once it is complete and on the disk.

    Missing folders are made. After any failure, a kill included, the previous file is intact.
    """
    given = as_path(path)
    with naming(given, "write"):
        target = Path(os.path.realpath(given))
        if target.exists() and not target.is_file():
            raise RlxError("it is a folder" if target.is_dir() else "it is not a regular file")
        if target.exists() and not os.access(target, os.W_OK):
            raise RlxError("it is read-only")
        with suppress(FileExistsError):  # a file in the way: open() says so more clearly
            target.parent.mkdir(parents=True, exist_ok=True)
        partial = target.with_name(f".{target.name[:40]}.{secrets.token_hex(4)}.partial")
        try:
            with open(partial, "xb") as file:
                with suppress(OSError):
                    shutil.copymode(target, partial)
                yield file
                file.flush()
                os.fsync(file.fileno())
            os.replace(partial, target)
        finally:
            with suppress(OSError):
                partial.unlink()
