"""What commands say. Results go to stdout, and everything else to stderr."""

import sys
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

_PATIENCE_SECONDS = 1.5

Item = TypeVar("Item")


def note(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


@contextmanager
def working(message: str) -> Iterator[None]:
    """A spinner on a terminal. Elsewhere, one line if the block turns out to be slow."""
    if sys.stderr.isatty():
        from rich.console import Console
        from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

        columns = SpinnerColumn(), TextColumn("{task.description}", markup=False)
        with Progress(
            *columns,
            TimeElapsedColumn(),
            console=Console(stderr=True),
            transient=True,
            redirect_stdout=False,
        ) as progress:
            progress.add_task(message, total=None)
            yield
        return
    timer = threading.Timer(_PATIENCE_SECONDS, note, [message])
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


def counting(items: Iterable[Item], total: int, label: str, device: str) -> Iterator[Item]:
    """Pass on items that `device` computes, showing how many are done.

    The first may have to wait for kernels to compile.
    """
    rest = iter(items)
    with working(f"{label} on {device} (a first run compiles kernels, which later runs reuse)"):
        first = [item for _, item in zip(range(1), rest, strict=False)]
    yield from first
    if total > 1 and sys.stderr.isatty():
        from rich.console import Console
        from rich.progress import track

        rest = iter(
            track(rest, label, total, completed=1, console=Console(stderr=True), transient=True)
        )
    yield from rest


def print_table(rows: Sequence[Sequence[str]]) -> None:
    """Rows of cells, in left-aligned columns."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
