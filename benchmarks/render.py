"""Times rendering and its gradient beside the peers, and compares the pictures.

python benchmarks/render.py --renderers cuda gsplat faster-gs
taskset -c 0,1 python benchmarks/render.py --renderers cpu --workloads small
"""

import argparse
import json
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import workloads
from renderers import RENDERERS, Renderer
from timing import median_seconds

BATCH_SECONDS = 0.04
CAMERAS = 3


def milliseconds(call: Callable[[int], Any], wait: Callable[[], None]) -> float:
    """Wall time for a call: the median over batches that take the cameras in turn."""

    def each_camera() -> None:
        for camera in range(CAMERAS):
            call(camera)

    for _ in range(2):
        each_camera()
    return 1000 * median_seconds(each_camera, wait, BATCH_SECONDS, fewest=1) / CAMERAS


def measure(renderer: Renderer) -> dict[str, float]:
    row = {"forward_ms": milliseconds(renderer.forward, renderer.wait), "both_ms": np.nan}
    with suppress(NotImplementedError):
        row["both_ms"] = milliseconds(renderer.both, renderer.wait)
    return row | {"peak_gb": renderer.peak_bytes() / 1e9}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--renderers", nargs="+", choices=RENDERERS, default=["cuda", "gsplat"])
    parser.add_argument("--workloads", nargs="+", default=list(workloads.WORKLOADS))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--json", type=Path, help="also write the figures here")
    options = parser.parse_args()
    with ThreadPoolExecutor() as pool:
        loaded = list(pool.map(lambda name: workloads.load(name, options.seed), options.workloads))

    print("Ratios and the mean picture error are against the first renderer.")
    print("renderer   workload          forward ms  ratio   +backward  ratio  peak GB     error")
    rows, first = [], {}
    for name in options.renderers:
        for workload, work in zip(options.workloads, loaded, strict=True):
            try:
                renderer = RENDERERS[name](work)
            except ImportError as error:
                print(f"{name:10} absent: {error}")
                break
            row = measure(renderer)
            pictures = np.array([renderer.picture(camera) for camera in range(CAMERAS)])
            del renderer
            base, base_pictures = first.setdefault(workload, (row, pictures))
            row["error"] = float(np.abs(pictures - base_pictures).mean())
            times = "".join(
                f"{row[key]:12.3f}{row[key] / base[key]:7.2f}" for key in ("forward_ms", "both_ms")
            )
            label = f"{name:10} {Path(workload).name:16}"
            print(f"{label}{times}{row['peak_gb']:9.3f}{row['error']:10.1e}")
            rows.append({"renderer": name, "workload": workload, **row})
    if options.json:
        options.json.write_text(json.dumps(rows, indent=1))


if __name__ == "__main__":
    main()
