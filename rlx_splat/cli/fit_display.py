"""Showing a fit's progress: a bar on a terminal, and a line now and then elsewhere."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from rlx_splat.cli.console import note
from rlx_splat.fit.progress import FitProgress, OnProgress

_LINE_SECONDS = 5.0


class _Wording:
    """Words for each report. The time left follows the pace of the last steps, which slow down."""

    def __init__(self) -> None:
        self._marks: list[tuple[float, int]] = []

    def details(self, progress: FitProgress) -> str:
        if progress.scene is None:
            return ""
        now = time.monotonic()
        self._marks = [*self._marks[-50:], (now, progress.step)]
        then, step = self._marks[0]
        text = f"{progress.step:,}/{progress.steps:,}  loss {progress.loss:.4f}"
        text += f"  {len(progress.scene):,} splats"
        if progress.step > step:
            left = (progress.steps - progress.step) * (now - then) / (progress.step - step)
            text += f"  {timedelta(seconds=round(left))} left"
        return text


@contextmanager
def fit_display() -> Iterator[OnProgress]:
    wording = _Wording()
    with _bar(wording) if sys.stderr.isatty() else _lines(wording) as show:

        def report(progress: FitProgress) -> None:
            if progress.news:
                note(progress.news)
            show(progress)

        yield report


@contextmanager
def _bar(wording: _Wording) -> Iterator[OnProgress]:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn

    columns = TextColumn("{task.description}"), BarColumn(20), TextColumn("{task.fields[details]}")
    console = Console(stderr=True)
    with Progress(
        *columns, console=console, transient=True, redirect_stdout=False, refresh_per_second=4
    ) as bar:
        task = bar.add_task("reading poses", total=None, details="")
        yield lambda progress: bar.update(
            task,
            description=progress.stage,
            total=progress.steps or None,
            completed=progress.step,
            details=wording.details(progress),
        )


@contextmanager
def _lines(wording: _Wording) -> Iterator[OnProgress]:
    stage, due = "", 0.0

    def show(progress: FitProgress) -> None:
        nonlocal stage, due
        details = wording.details(progress)
        if progress.stage != stage or time.monotonic() >= due:
            note(f"{progress.stage}  {details}".rstrip())
            stage, due = progress.stage, time.monotonic() + _LINE_SECONDS

    yield show
