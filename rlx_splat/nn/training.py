"""Starting weights, and optimizers. Their state is parameters, so it stays on the device."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from rlx_splat.checks import check_real, finite_array
from rlx_splat.errors import RlxError
from rlx_splat.ir import Graph, Node, backpropagate
from rlx_splat.ir.node import FLOAT32, Operand, ancestors

Params = Sequence[Node | str] | None


def init_params(g: Graph, seed: int = 0) -> dict[str, np.ndarray]:
    """Values for `set_params`, for each parameter that was declared without one.

    Weights are normal with a variance of 1 / fan-in, and biases zero. An `idt` starts at 0.1.
    """
    random, values = np.random.default_rng(seed), {}
    for param in g.params:
        shape: Any = param.shape
        if param.name.endswith(".idt"):
            values[param.name] = np.full(shape, 0.1, FLOAT32)
        elif param.name in g.initial:
            continue
        elif not isinstance(param.size, int):
            raise RlxError(f"init_params needs fixed shapes, and {param} has none")
        elif param.ndim < 2 or param.dtype != FLOAT32:
            values[param.name] = np.zeros(shape, param.dtype)
        else:
            fan_in = shape[0] if param.ndim == 2 else math.prod(shape[1:])
            values[param.name] = random.normal(0, max(fan_in, 1) ** -0.5, shape).astype(FLOAT32)
    return values


def _gradients(g: Graph, loss: Node, params: Params) -> dict[Node, Node]:
    loss = g.node(loss)
    if loss.shape:
        raise RlxError(f"the loss must be a scalar, not {loss.type}; take its mean")
    if params is None:
        used = set(ancestors([loss]))
        params = [
            p for p in g.params if p in used and p.dtype == FLOAT32 and p.name not in g.updates
        ]
    nodes = [g.find(param) for param in params]
    if not nodes:
        raise RlxError(
            f"the loss depends on no parameter of graph {g.name!r} that is left to train"
        )
    return dict(zip(nodes, backpropagate(g, {loss: g.constant(1.0)}, nodes), strict=True))


def _state(g: Graph, param: Node, role: str) -> Node:
    if not isinstance(param.size, int):
        raise RlxError(f"an optimizer's state needs a fixed shape, and {param} has none")
    return g.param(f"{param.name}.{role}", param.shape, value=0)


def sgd(g: Graph, loss: Node, rate: Operand, momentum: float = 0, params: Params = None) -> None:
    """Make each run of `g` a step of gradient descent. The rate may be a node, such as an input.

    By default it trains each float parameter that the loss depends on and that has no update yet.
    """
    check_real("momentum", momentum, 0, 1)
    for param, step in _gradients(g, loss, params).items():
        if momentum:
            velocity = _state(g, param, "velocity")
            step = momentum * velocity + step
            g.update(velocity, step)
        g.update(param, param - step * rate)


def adam(
    g: Graph,
    loss: Node,
    rate: Operand = 1e-3,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    params: Params = None,
) -> None:
    """Make each run of `g` a step of Adam. `rate` and `params` are as for `sgd`."""
    for beta in finite_array("betas", betas, (2,)):
        check_real("each of betas", beta, 0, 1)
    gradients = _gradients(g, loss, params)
    # What an average of ones has reached. Unlike 1 - beta ** steps, it keeps its digits early on.
    reached = g.param(f"{next(iter(gradients)).name}.adam_reached", 2, value=0)
    now = reached + (1 - reached) * (1 - np.array(betas))
    g.update(reached, now)
    mean_share, square_share = (g.reshape(g.narrow(now, 0, n, 1), ()) for n in range(2))
    for param, gradient in gradients.items():
        averages = []
        for role, beta, sample in zip(
            ("mean", "square"), betas, (gradient, gradient**2), strict=True
        ):
            average = _state(g, param, f"adam_{role}")
            averages.append(beta * average + (1 - beta) * sample)
            g.update(average, averages[-1])
        mean, square = averages[0] / mean_share, averages[1] / square_share
        g.update(param, param - mean / (g.sqrt(square) + eps) * rate)
