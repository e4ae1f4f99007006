"""TinyConv, a small classifier of 28 x 28 digits."""

from rlx_splat.errors import RlxError
from rlx_splat.ir import Graph, Node

_IMAGE = (1, 28, 28)


def tinyconv(g: Graph, images: Node) -> Node:
    """The (batch, 10) logits. This declares conv1_w, conv1_b, conv2_w, conv2_b, fc_w and fc_b."""
    x = g.node(images)
    if x.shape[1:] != _IMAGE:
        raise RlxError(f"tinyconv({x.type}): the images must have shape (batch, 1, 28, 28)")
    for name, filters in (("conv1", 8), ("conv2", 16)):
        weights = g.param(f"{name}_w", (filters, x.shape[1], 3, 3))
        x = g.max_pool(g.relu(g.conv(x, weights, g.param(f"{name}_b", filters))), 2)
    return g.reshape(x, (x.shape[0], 400)) @ g.param("fc_w", (400, 10)) + g.param("fc_b", 10)


class TinyConv:
    """A graph from the inputs `images` and `labels` to the mean cross-entropy and the logits."""

    def __init__(self, batch: int | str = "N") -> None:
        g = self.graph = Graph("tinyconv")
        self.images, self.labels = (
            g.input("images", (batch, *_IMAGE)),
            g.input("labels", batch, "int32"),
        )
        self.logits = tinyconv(g, self.images)
        self.loss = g.mean(g.softmax_cross_entropy(self.logits, self.labels))
        self.params = g.params
        g.set_outputs([self.loss, self.logits])
