"""Fits captures with several seeds, and prints the mean scores and times.

python benchmarks/fit.py DATA/captures/bottle DATA/captures/plush --seeds 3 --device cuda

The fits share one process, whose start-up is paid once. `--command` also times the whole command
in a new process. `--gsplat` scores the first seed's scene.ply as gsplat renders it.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean

import numpy as np

import rlx_splat as rs
from rlx_splat.kernels.cuda_driver import cuda_driver
from rlx_splat.kernels.devices import use_device
from rlx_splat.scene import SH_C0


def gsplat_psnr(path: Path, capture: rs.Capture) -> float:
    import gsplat
    import torch

    def tensor(array: np.ndarray) -> torch.Tensor:
        return torch.tensor(array, dtype=torch.float32, device="cuda")

    scene, scores = rs.load_scene(path), []
    sh = scene.sh_coeffs.copy()
    sh[:, 0] = (scene.colors - 0.5) / SH_C0
    arrays = scene.positions, scene.rotations, np.exp(scene.scales), scene.opacities, sh
    for view in capture.split()[1]:
        camera = view.camera.viewmat[None], view.camera.intrinsics[None]
        image = gsplat.rasterization(
            *map(tensor, (*arrays, *camera)), view.width, view.height, sh_degree=scene.sh_degree
        )[0][0]
        error = (image.clamp(0, 1) - tensor(view.load().pixels[..., :3] / 255)).square().mean()
        scores.append(-10 * float(error.log10()))
    return fmean(scores)


def whole_command(capture: Path, output: Path, options: dict[str, object]) -> dict[str, float]:
    """On CUDA, also the most memory that the card gave the process, its context included."""
    flags = [f"--{name}={value}" for name, value in options.items() if value is not None]
    command = [sys.executable, "-m", "rlx_splat", "fit", capture, "-o", output, *flags]
    free = cuda_driver().free_bytes if options["device"] == "cuda" else lambda: 0
    before = least = free()
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as child:
        while child.poll() is None:
            least = min(least, free())
            time.sleep(0.02)
    seconds = time.perf_counter() - start
    metrics = json.loads((output / "metrics.json").read_text())
    return {
        "command_psnr": metrics["psnr"],
        "command_fit_seconds": metrics["fit_seconds"],
        "command_seconds": seconds,
        "command_card_mb": (before - least) / 1e6,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("captures", nargs="+", type=Path)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--presets", nargs="+", default=["default"])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps", type=int)
    parser.add_argument("--downscale", type=int, default=1)
    parser.add_argument("--command", action="store_true")
    parser.add_argument("--gsplat", action="store_true")
    args = parser.parse_args()
    for preset in args.presets:
        options = {"device": args.device, "preset": preset, "steps": args.steps}
        options["downscale"] = args.downscale
        for capture in args.captures:
            with tempfile.TemporaryDirectory() as work:
                first = Path(work, "first")
                runs = [
                    rs.fit_scene(capture, None if seed else first, seed=seed, **options).metrics
                    for seed in range(args.seeds)
                ]
                names = "psnr", "ssim", "splats", "steps", "fit_seconds"
                row = {name: fmean(run[name] for run in runs) for name in names}
                with use_device(args.device) as device:
                    row["peak_buffers_mb"] = device.memory.peak_bytes / 1e6
                    device.memory.trim()
                    device.memory.peak_bytes = 0
                if args.gsplat:
                    photos = rs.load_capture(capture, args.downscale)
                    row["gsplat_gap"] = gsplat_psnr(first / "scene.ply", photos) - runs[0]["psnr"]
                if args.command:
                    row |= whole_command(capture, Path(work, "command"), options)
            cells = {name: round(value, 3) for name, value in row.items()}
            each = [round(run["psnr"], 2) for run in runs]
            print(capture.name, args.device, preset, json.dumps(cells), each, flush=True)


if __name__ == "__main__":
    main()
