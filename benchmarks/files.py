"""Seconds to save and load a scene in each format: `python benchmarks/files.py [SPLATS]`."""

import sys
import tempfile
import timeit
import warnings
from functools import partial
from pathlib import Path

import numpy as np

import rlx_splat as rs
from rlx_splat.io.scene_files import FORMATS

REPEATS = 3


def random_scene(count: int) -> rs.GaussianScene:
    rng = np.random.default_rng(0)
    return rs.GaussianScene(
        rng.normal(size=(count, 3)),
        rng.uniform(-6, -3, (count, 3)),
        rng.normal(size=(count, 4)),
        rng.uniform(size=count),
        rng.uniform(size=(count, 3)),
        0.1 * rng.standard_normal((count, 16, 3), np.float32),
    )


def main(count: int = 1_000_000) -> None:
    warnings.simplefilter("ignore")
    scene = random_scene(count)
    print("| Format | Size, MB | Load, s | Save, s |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for suffix in (each.suffix for each in FORMATS if each.write):
            path = Path(folder, f"scene{suffix}")
            calls = partial(rs.save_scene, scene, path), partial(rs.load_scene, path)
            save, load = (min(timeit.repeat(call, number=1, repeat=REPEATS)) for call in calls)
            print(f"| `{suffix}` | {path.stat().st_size / 1e6:.0f} | {load:.2f} | {save:.2f} |")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
