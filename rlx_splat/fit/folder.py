"""The folder that a fit writes to."""

import json
import re
import shutil
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from rlx_splat.capture import View
from rlx_splat.errors import RlxError
from rlx_splat.fit.checkpoint import read_checkpoint
from rlx_splat.fit.plot import plot_losses
from rlx_splat.io.files import PathLike, as_path, atomic_write, naming, open_to_read, parse_json
from rlx_splat.io.images import write_image

_COMPARISON = re.compile(r"\d{3,}_.*\.png")


class FitFolder:
    """A checkpoint lies here from a fit's start until all its results are written."""

    def __init__(self, path: PathLike) -> None:
        self.path = as_path(path)
        self.scene = self.path / "scene.ply"
        self.metrics = self.path / "metrics.json"
        self.plot = self.path / "loss.png"
        self.comparisons = self.path / "heldout"
        self.checkpoint = self.path / "checkpoint.rlx"
        self.poses = self.path / "poses"

    @property
    def is_finished(self) -> bool:
        return self.scene.is_file() and self.metrics.is_file() and not self.checkpoint.exists()

    def require_no_results(self) -> None:
        found = [path for path in (self.scene, self.metrics, self.plot) if path.exists()]
        if found := found + self._old_comparisons():
            raise RlxError(
                f"{found[0]} already exists; choose another folder, or pass --overwrite "
                "to replace it"
            )

    def require_no_progress(self) -> None:
        if self.checkpoint.exists():
            with suppress(RlxError):
                if read_checkpoint(self.checkpoint)[1] is None:
                    return
            raise RlxError(
                f"{self.path} holds an unfinished fit; pass --resume to go on with it, or "
                "--overwrite to start again"
            )

    def _old_comparisons(self) -> list[Path]:
        return [path for path in self.comparisons.glob("*") if _COMPARISON.fullmatch(path.name)]

    def clear_comparisons(self) -> None:
        with naming(self.comparisons, "write"):
            for path in self._old_comparisons():
                path.unlink()

    def clear_partial_files(self) -> None:
        """Remove what a killed fit was in the middle of writing."""
        names = (path.name for path in (self.scene, self.metrics, self.plot, self.checkpoint))
        patterns = [f".{name}.*.partial" for name in names]
        for pattern in (*patterns, f"{self.comparisons.name}/.*.partial"):
            for path in self.path.glob(pattern):
                with suppress(OSError):
                    path.unlink()
        for path in self.path.glob(".poses.*.partial"):
            shutil.rmtree(path, ignore_errors=True)

    def read_metrics(self) -> dict[str, Any]:
        with open_to_read(self.metrics) as file:
            metrics = parse_json(file.read())
            if not isinstance(metrics, dict) or not isinstance(metrics.get("settings"), dict):
                raise RlxError("it is not the result of a fit")
        return metrics

    def finish(self, metrics: dict[str, Any], losses: np.ndarray) -> None:
        write_image(self.plot, plot_losses(losses))
        with atomic_write(self.metrics) as file:
            file.write(json.dumps(metrics, indent=2).encode() + b"\n")
        with naming(self.checkpoint, "remove"):
            self.checkpoint.unlink(missing_ok=True)


def write_comparison(
    folder: Path, number: int, view: View, render: np.ndarray, photo: np.ndarray
) -> None:
    """The render on the left, and the photo on the right."""
    stem = re.sub(r"[^\w.-]", "_", PurePosixPath(view.name).stem)[:48]
    write_image(folder / f"{number:03}_{stem}.png", np.hstack([render, photo]))
