"""The one exception that users need to catch."""


class RlxError(Exception):
    """A problem that the caller can fix. The message names the cause."""
