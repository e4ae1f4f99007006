"""The one exception that users need to catch."""

import os


class RlxError(Exception):
    """A problem that the caller can fix. The message names the cause, and any file (`path`)."""

    def __init__(self, *args: object, path: str | os.PathLike[str] | None = None) -> None:
        super().__init__(*args)
        self.path = path


class OutOfMemory(RlxError, MemoryError):
    """A pool makes room and tries again. From any other call to a driver, it reaches the user."""
