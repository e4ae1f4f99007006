"""How many cores this process may use."""

import os

_MOST_THREADS = 16


def usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def thread_count() -> int:
    """How many threads are worth starting for work that releases the GIL."""
    return min(usable_cores(), _MOST_THREADS)
