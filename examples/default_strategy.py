"""A training loop written for gsplat and its DefaultStrategy, run with each rasterizer in turn.

python examples/default_strategy.py CAPTURE    # needs gsplat, and CUDA
"""

import argparse
import time
from collections.abc import Callable
from typing import Any

import gsplat
import numpy as np
import splats
import torch

import rlx_splat as rs
import rlx_splat.torch


def train(rasterization: Callable[..., Any], capture: rs.Capture, steps: int) -> str:
    training, held_out = ([splats.load_shot(v, "cuda") for v in part] for part in capture.split())
    params, optimizers = splats.start(capture, "cuda")
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizers["means"], 0.01 ** (1 / steps))
    strategy = gsplat.DefaultStrategy(refine_stop_iter=steps // 2)
    state = strategy.initialize_state(splats.extent(capture))
    torch.manual_seed(0)
    for step, index in enumerate(np.random.default_rng(0).integers(len(training), size=steps)):
        if step == 1:  # the first step loads the kernels
            torch.cuda.synchronize()
            start = time.perf_counter()
        colors, meta = splats.render(rasterization, params, training[index])
        strategy.step_pre_backward(params, optimizers, state, step, meta)
        splats.loss(colors, training[index]).backward()
        for optimizer in optimizers.values():
            optimizer.step()
            optimizer.zero_grad()
        schedule.step()
        strategy.step_post_backward(params, optimizers, state, step, meta)
    torch.cuda.synchronize()
    seconds = time.perf_counter() - start
    with torch.no_grad():
        errors = [
            splats.render(rasterization, params, s)[0].clamp(0, 1) - s.photo for s in held_out
        ]
    psnr = np.mean([-10 * error.square().mean().log10().item() for error in errors])
    return f"{psnr:.2f} dB held out, {len(params['means']):,} splats, {seconds:.1f} s"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("capture")
    parser.add_argument("--steps", type=int, default=3000)
    options = parser.parse_args()
    capture = rs.load_capture(options.capture)
    for package in (rlx_splat.torch, gsplat):
        print(f"{package.__name__}: {train(package.rasterization, capture, options.steps)}")


if __name__ == "__main__":
    main()
