"""Renders and differentiates scenes of changing sizes, and reports the memory held as it goes.

python benchmarks/soak.py --device cuda
"""

import argparse
import resource
from pathlib import Path

import numpy as np

import rlx_splat as rs
from rlx_splat.kernels.cuda_driver import cuda_driver
from rlx_splat.kernels.devices import use_device


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="auto")
    parser.add_argument("--renders", type=int, default=10_000)
    options = parser.parse_args()
    rng, most = np.random.default_rng(0), 5_000
    arrays = (
        *(rng.normal(size=(most, 3)), rng.normal(-4, 0.7, (most, 3)), rng.normal(size=(most, 4))),
        *(rng.random(most), rng.random((most, 3)), rng.normal(0, 0.1, (most, 16, 3))),
    )
    arrays32 = [array.astype(np.float32) for array in arrays]
    print("renders   largest pool MB   process MB   free on CUDA MB")
    largest = 0
    for done in range(1, options.renders + 1):
        count = rng.integers(1, most)
        scene = rs.GaussianScene(*(array[:count] for array in arrays32))
        camera = rs.Camera.look_at(rng.normal(0, 3, 3), (0, 0, 0), (0, 1, 0), 60)
        params = rs.RenderParams(*rng.integers(1, 1200, 2).tolist())
        rgba = rs.render(scene, camera, params, device=options.device, on_device=True)
        if done % 4 == 0:
            rs.render_backward(scene, camera, params, rgba, device=options.device)
        with use_device(options.device) as device:
            largest = max(largest, device.memory.held_bytes)
        if done % (options.renders // 5) == 0:
            process = int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()
            free = cuda_driver().free_bytes() if device.name == "cuda" else np.nan
            print(
                f"{done:7}{largest / 1e6:18.0f}{process / 1e6:13.0f}{free / 1e6:18.0f}", flush=True
            )
            largest = 0


if __name__ == "__main__":
    main()
