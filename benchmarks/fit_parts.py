"""Times what surrounds a fit's steps: reading photos, densifying and scoring.

python benchmarks/fit_parts.py DATA/captures/plush --device cuda
"""

import argparse
import time
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from timing import median_seconds

import rlx_splat as rs
from rlx_splat.fit.densify import SplitAndPrune
from rlx_splat.fit.settings import Settings, device_memory
from rlx_splat.fit.splats import Splats
from rlx_splat.fit.training import scene_origin, train
from rlx_splat.io.capture.photos import read_pixels
from rlx_splat.kernels.devices import use_device


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("capture", type=Path, help="with its photos in images/")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--steps", type=int, default=1500)
    parser.add_argument("--downscale", type=int, default=1)
    args = parser.parse_args()
    capture = rs.load_capture(args.capture, args.downscale)
    views, held_out = capture.split()
    settings, origin = Settings(steps=args.steps), scene_origin(views)
    marks: dict[str, float] = {}

    def mark(progress: Any) -> None:
        marks.setdefault(progress.stage, time.perf_counter())

    state = train(capture, views, settings, args.device, None, None, mark)
    print(f"{len(state.splats):,} splats; photos of {views[0].width}x{views[0].height}")
    print(f"the start: {1e3 * (marks['training'] - marks['finding starting points']):.0f} ms")

    with use_device(args.device) as device:

        def report(name: str, call: Callable[[], Any], each: int = 1) -> None:
            print(
                f"{name}: {1e3 * median_seconds(call, device.synchronize, 0.05, 1) / each:.2f} ms"
            )

        first = min((args.capture / "images").iterdir())
        report("decoding a photo", lambda: read_pixels(first))
        report("decoding and undistorting it", capture.views[0].load)

        splats = Splats(*map(device.upload, state.splats.everything()))
        recipe = settings.recipe(views, device_memory(args.device))
        densify = SplitAndPrune(device, recipe, views, origin, state.clearances)
        report("splitting and pruning", lambda: densify(device, splats, args.steps // 2))

        scene = rs.to_device(rs.GaussianScene(*state.splats.arrays(), origin=origin), args.device)
        report("scoring a photo", lambda: rs.evaluate(scene, held_out), len(held_out))
        decoded = [replace(view, load=cache(view.load)) for view in held_out]
        report("scoring a decoded one", lambda: rs.evaluate(scene, decoded), len(decoded))


if __name__ == "__main__":
    main()
