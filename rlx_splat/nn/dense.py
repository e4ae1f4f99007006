"""DeePMD's blocks: a dense layer with a skip connection, and the two stacks made of it."""

from collections.abc import Callable, Sequence

from rlx_splat.checks import check_integer
from rlx_splat.errors import RlxError
from rlx_splat.ir import Graph, Node

ACTIVATIONS: dict[str, Callable[[Graph, Node], Node]] = {
    "tanh": Graph.tanh,
    "relu": Graph.relu,
    "relu6": lambda g, x: g.select(x < 6, g.relu(x), g.select(g.isnan(x), x, 6)),
    "gelu": Graph.gelu_tanh,
    "gelu_tf": Graph.gelu_tanh,
    "sigmoid": Graph.sigmoid,
    "softplus": Graph.softplus,
    "silu": Graph.silu,
    "none": lambda g, x: x,
    "linear": lambda g, x: x,
}


def activation(g: Graph, x: Node, name: str) -> Node:
    """One of `ACTIVATIONS`, named in any letter case. Both gelus are the tanh form."""
    return _activation_named(name)(g, x)


def _activation_named(name: str) -> Callable[[Graph, Node], Node]:
    if not isinstance(name, str) or name.lower() not in ACTIVATIONS:
        raise RlxError(f"the activation must be one of {', '.join(ACTIVATIONS)}, not {name!r}")
    return ACTIVATIONS[name.lower()]


def dense_layer(
    g: Graph,
    x: Node,
    prefix: str,
    width: int,
    activation: str = "tanh",
    *,
    bias: bool = True,
    resnet: bool = False,
    resnet_dt: bool = False,
) -> Node:
    """`act(x W + b)` over the last axis, with the parameters PREFIX.w and PREFIX.b.

    resnet_dt: multiply by PREFIX.idt. That is 1 until it is set, as DeePMD saves none for a layer
        that does without.
    resnet: then add `x` if the widths match, or `[x, x]` if the width doubles.
    """
    x, activate = g.node(x), _activation_named(activation)
    check_integer("width", width, 1)
    if not x.ndim:
        raise RlxError(f"dense_layer({x.type}): the input needs an axis of features")
    y = x @ g.param(f"{prefix}.w", (x.shape[-1], width))
    y = activate(g, y + g.param(f"{prefix}.b", width) if bias else y)
    if resnet_dt:
        y = y * g.param(f"{prefix}.idt", width, value=1)
    if resnet and width in (x.shape[-1], 2 * x.shape[-1]):
        y = y + (x if width == x.shape[-1] else g.concat([x, x], -1))
    return y


def embedding_mlp(
    g: Graph,
    x: Node,
    prefix: str,
    widths: Sequence[int],
    activation: str = "tanh",
    *,
    resnet_dt: bool = False,
) -> Node:
    """A resnet layer for each width, named PREFIX.layer0, PREFIX.layer1 and so on."""
    if not isinstance(widths, Sequence):
        raise RlxError(f"widths must be a list with one width for each layer, not {widths!r}")
    for number, width in enumerate(widths):
        name = f"{prefix}.layer{number}"
        x = dense_layer(g, x, name, width, activation, resnet=True, resnet_dt=resnet_dt)
    return x


def fitting_mlp(
    g: Graph,
    x: Node,
    prefix: str,
    widths: Sequence[int],
    outputs: int = 1,
    activation: str = "tanh",
    *,
    resnet_dt: bool = False,
    bias_out: bool = True,
) -> Node:
    """`embedding_mlp`, and then a plain linear layer that takes the next number."""
    hidden = embedding_mlp(g, x, prefix, widths, activation, resnet_dt=resnet_dt)
    return dense_layer(g, hidden, f"{prefix}.layer{len(widths)}", outputs, "none", bias=bias_out)
