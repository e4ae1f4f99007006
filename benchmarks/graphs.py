"""Times products, convolutions and a TinyConv training step beside PyTorch, and compares results.

python benchmarks/graphs.py --device cuda
python benchmarks/graphs.py --device cpu --only "TinyConv 128"

Inputs and results stay on the device. PyTorch runs eagerly, in float32 without TF32.
"""

import argparse
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from graph_workloads import WORKLOADS
from timing import median_seconds

import rlx_splat as rs
from rlx_splat import nn
from rlx_splat.kernels.devices import use_device
from rlx_splat.op_parity import array_error

BATCH_SECONDS = 0.02
NAMES = ["TinyConv 128", "TinyConv 4096", *WORKLOADS]

torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False


class Pair(NamedTuple):
    """The same work twice. Each call returns a list of results."""

    ours: Callable[[], Any]
    theirs: Callable[[], Any]


def torch_device(device: str) -> str:
    return "cpu" if device == "cpu" or not torch.cuda.is_available() else "cuda"


def training_step(batch: int, device: str) -> Pair:
    """Forward, backward and SGD with momentum."""
    random, session, model = np.random.default_rng(0), rs.Session(device), nn.TinyConv(batch)
    images = random.random((batch, 1, 28, 28), np.float32)
    labels = random.integers(0, 10, batch, np.int32)
    start = nn.init_params(model.graph)
    nn.sgd(model.graph, model.loss, 0.01, momentum=0.9)
    model.graph.set_outputs([model.loss])
    step = session.compile(model.graph)
    step.set_params(start)
    feeds = {"images": session.to_device(images), "labels": session.to_device(labels)}

    where, functional = torch_device(device), torch.nn.functional
    p = {name: torch.tensor(x, device=where, requires_grad=True) for name, x in start.items()}
    optimizer = torch.optim.SGD(p.values(), 0.01, momentum=0.9)
    inputs, classes = torch.tensor(images, device=where), torch.tensor(labels, device=where).long()

    def theirs() -> list[torch.Tensor]:
        x = inputs
        for layer in ("conv1", "conv2"):
            x = functional.max_pool2d(
                functional.conv2d(x, p[f"{layer}_w"], p[f"{layer}_b"]).relu(), 2
            )
        loss = functional.cross_entropy(torch.addmm(p["fc_b"], x.flatten(1), p["fc_w"]), classes)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return [loss]

    return Pair(lambda: step.run(feeds, on_device=True), theirs)


def single_op(name: str, device: str) -> Pair:
    workload, session = WORKLOADS[name], rs.Session(device)
    graph, random = workload.graph(), np.random.default_rng(0)
    arrays = {leaf.name: random.random(leaf.shape, np.float32) - 0.5 for leaf in graph.inputs}
    executable = session.compile(graph)
    feeds = {name: session.to_device(array) for name, array in arrays.items()}
    a, b, *seed = (torch.tensor(array, device=torch_device(device)) for array in arrays.values())
    if workload.backward:
        y = workload.theirs(torch, a.requires_grad_(), b.requires_grad_())

    def theirs() -> Any:
        if workload.backward:
            return torch.autograd.grad(y, [a, b], seed, retain_graph=True)
        return [workload.theirs(torch, a, b)]

    return Pair(lambda: executable.run(feeds, on_device=True), theirs)


def prepare(name: str, device: str) -> tuple[Pair, float]:
    """Both sides, compiled, and the relative difference of their second results."""
    is_step = name.startswith("TinyConv")
    pair = training_step(int(name.split()[1]), device) if is_step else single_op(name, device)
    for _ in range(2):
        results = zip(pair.ours(), pair.theirs(), strict=True)
    return pair, max(array_error(x.numpy(), y.detach().cpu().numpy()) for x, y in results)


def microseconds(call: Callable[[], Any], device: str) -> float:
    def wait() -> None:
        with use_device(device) as held:
            held.synchronize()
        if torch_device(device) == "cuda":
            torch.cuda.synchronize()

    return 1e6 * median_seconds(call, wait, BATCH_SECONDS, fewest=3)


def row(name: str, device: str, pair: Pair, difference: float) -> str:
    ours, theirs = (microseconds(call, device) for call in pair)
    return f"| {name} | {ours:,.0f} | {theirs:,.0f} | {theirs / ours:.2f} | {difference:.0e} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="auto")
    parser.add_argument("--only", nargs="+", choices=NAMES, default=NAMES, metavar="NAME")
    arguments = parser.parse_args()
    device = rs.Session(arguments.device).device
    print(f"| Work | {device}, us | PyTorch, us | Speed ratio | Difference |\n" + "|---" * 5 + "|")
    for name in arguments.only:
        print(row(name, device, *prepare(name, device)), flush=True)


if __name__ == "__main__":
    main()
