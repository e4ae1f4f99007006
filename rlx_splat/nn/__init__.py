"""Network layers and optimizers. Each adds nodes and parameters to a graph."""

from rlx_splat.nn.dense import ACTIVATIONS, activation, dense_layer, embedding_mlp, fitting_mlp
from rlx_splat.nn.tinyconv import TinyConv, tinyconv
from rlx_splat.nn.training import adam, init_params, sgd

__all__ = [
    "ACTIVATIONS",
    "TinyConv",
    "activation",
    "adam",
    "dense_layer",
    "embedding_mlp",
    "fitting_mlp",
    "init_params",
    "sgd",
    "tinyconv",
]
