"""Fits one scene on several processes, each of which renders its share of a batch of photos.

torchrun --standalone --nproc-per-node 2 examples/data_parallel.py CAPTURE scene.ply
"""

import argparse
import os
from functools import cache
from pathlib import Path

import numpy as np
import splats
import torch
import torch.distributed as dist

import rlx_splat as rs
from rlx_splat.torch import rasterization


def take_own_gpu() -> None:
    """The rasterizer uses the first GPU that it sees. Call this before anything starts CUDA."""
    local = int(os.environ["LOCAL_RANK"])
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    os.environ["CUDA_VISIBLE_DEVICES"] = visible.split(",")[local] if visible else str(local)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("capture")
    parser.add_argument("output", type=Path)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--batch", type=int, default=8, help="photos a step, over all processes")
    parser.add_argument("--steps", type=int, default=1000)
    options = parser.parse_args()
    if options.output.exists():
        parser.error(f"{options.output} exists")
    if options.device == "cuda":
        take_own_gpu()
    dist.init_process_group("nccl" if options.device == "cuda" else "gloo")
    rank, processes = dist.get_rank(), dist.get_world_size()
    if options.batch < processes:
        parser.error("the batch needs a photo for each process")

    capture = rs.load_capture(options.capture)
    params, optimizers = splats.start(capture, options.device)
    load = cache(lambda index: splats.load_shot(capture.views[index], options.device))
    rng = np.random.default_rng(0)  # every process draws the same batches
    for _ in range(options.steps):
        for index in rng.integers(len(capture.views), size=options.batch)[rank::processes]:
            colors, _ = splats.render(rasterization, params, load(index))
            torch.autograd.backward(splats.loss(colors, load(index)) / options.batch)
        for name, optimizer in optimizers.items():
            dist.all_reduce(params[name].grad)
            optimizer.step()
            optimizer.zero_grad()
    if rank == 0:
        rs.save_scene(splats.as_scene(params), options.output)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
