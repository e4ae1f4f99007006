"""The parity matrix of the tensor ops: values and gradients on a device, against NumPy."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from rlx_splat.errors import RlxError
from rlx_splat.ir import Graph, Node, backpropagate, evaluate
from rlx_splat.ir.node import FLOAT32
from rlx_splat.runtime import Session

# For each array: the largest error, as a share of the largest value. Other types must be equal.
OP_TOLERANCE = 1e-5


class OpResult(NamedTuple):
    case: str
    device: str
    status: Literal["pass", "fail"]
    error: float
    message: str = ""


class Inputs:
    """Makes random inputs for a case, and remembers their values."""

    def __init__(self, graph: Graph, seed: int = 0) -> None:
        self.graph, self.random = graph, np.random.default_rng(seed)
        self.values: dict[str, np.ndarray] = {}

    def given(self, array: np.ndarray) -> Node:
        name = f"x{len(self.values)}"
        self.values[name] = array
        return self.graph.input(name, array.shape, array.dtype)

    def __call__(self, *shape: int, low: float = -2, high: float = 2) -> Node:
        return self.given(self.random.uniform(low, high, shape).astype(np.float32))

    def integers(self, *shape: int, low: int = -9, high: int = 10, dtype: str = "int32") -> Node:
        return self.given(self.random.integers(low, high, shape).astype(dtype))


def _each(g: Graph, ops: str, *operands: Any) -> list[Node]:
    return [getattr(g, op)(*operands) for op in ops.split()]


def _unary(g: Graph, x: Inputs) -> list[Node]:
    anywhere = "neg abs sign floor ceil round exp sin cos tanh erf sigmoid softplus relu silu gelu"
    outputs = [getattr(g, op)(x(5, 7)) for op in f"{anywhere} gelu_tanh expm1".split()]
    outputs.append(g.log1p(x(5, 7, low=-0.9)))
    return [*outputs, g.log(x(5, 7, low=0.1)), g.sqrt(x(5, 7, low=0.1)), g.clip(x(5, 7), -1, 0.5)]


def _binary(g: Graph, x: Inputs) -> list[Node]:
    ops = ["add", "sub", "mul", "div", "mod", "minimum", "maximum"]
    outputs = [getattr(g, op)(x(3, 1, 5), x(4, 1, low=0.5)) for op in ops]
    return [*outputs, x(3, 5, low=0.1) ** x(5), x(3, 5) ** 3, g.stop_gradient(x(4)) * x(4)]


def _comparisons(g: Graph, x: Inputs) -> list[Node]:
    a, b = g.round(x(6, 5)), g.round(x(5))
    outputs = _each(g, "equal not_equal less less_equal greater greater_equal", a, b)
    outputs += _each(g, "logical_and logical_or", *outputs[1:3])
    special = x.given(np.array([0, -1, np.nan, np.inf, -np.inf], np.float32))
    chosen = g.select(g.logical_not(outputs[2]), x(6, 1), x(5))
    return [*outputs, chosen, *_each(g, "isnan isinf", special)]


def _integers(g: Graph, x: Inputs) -> list[Node]:
    outputs = []
    for dtype, scale in (("int32", 1), ("int64", 2**33)):
        a, b = x.integers(4, 6, dtype=dtype) * scale, x.integers(6, dtype=dtype) * 2 + 1
        outputs += _each(g, "add sub mul div mod minimum maximum less", a, b)
        outputs += [*_each(g, "neg abs sign relu sum max argmin", a), b**3, a @ b]
    return outputs


def _casts(g: Graph, x: Inputs) -> list[Node]:
    dtypes = "float32", "int32", "int64", "bool"
    sources = [x(9), *(x.integers(9, low=0, high=2, dtype=dtype) for dtype in dtypes[1:])]
    widened = g.cast(x.integers(9), "int64")
    return [
        widened,
        widened < 1,
        *(g.cast(source, dtype) for source in sources for dtype in dtypes),
    ]


def _reductions(g: Graph, x: Inputs) -> list[Node]:
    outputs = [g.prod(x(4, 20, low=0.5, high=1.5), 1), g.argmax(x(3, 50)), g.argmin(x(40, 3), 0)]
    outputs += [g.sum(x(3, 40, 5), (0, 2), keepdims=True), g.mean(x(300, 170, low=0))]
    return [*outputs, g.max(x(33, 70), 1), g.min(x(70, 33), 0), g.sum(x(20000, 3, low=0), 0)]


def _layout(g: Graph, x: Inputs) -> list[Node]:
    return [
        g.reshape(g.transpose(x(2, 3, 4), (2, 0, 1)), (6, -1)),
        g.concat([x(2, 3), x(2, 1), g.constant(np.eye(2))], 1),
        g.narrow(x(4, 9), 1, 2, 5) + g.cast(g.arange(5), "float32"),
        g.pad(g.flip(x(3, 4), 1), [(1, 0), (2, 3)], 0.5),
        g.broadcast_to(x(3, 1), (2, 3, 4)),
    ]


def _indexing(g: Graph, x: Inputs) -> list[Node]:
    return [
        g.gather(x(10, 4), x.integers(3, 7)),
        g.gather(x(3, 10, 2), x.integers(5, dtype="int64"), 1),
        g.take_along_axis(x(4, 10), x.integers(4, 6), 1),
    ]


def _softmax(g: Graph, x: Inputs) -> list[Node]:
    return [
        g.softmax(x(5, 40, low=-30, high=100)),
        g.log_softmax(x(3, 6, 4), 1),
        g.softmax_cross_entropy(x(7, 10), x.integers(7, low=0)),
        g.softmax_cross_entropy(x(3, 30), g.softmax(x(3, 30))),
    ]


def _matmul(g: Graph, x: Inputs) -> list[Node]:
    return [
        x(2, 1, 5, 7) @ x(3, 7, 4),
        x(33) @ x(33, 9),
        x(4, 3, 20) @ x(20),
        g.einsum("bhid,bhjd->bihj", x(2, 3, 4, 6), x(2, 3, 5, 6)),
    ]


def _conv(g: Graph, x: Inputs) -> list[Node]:
    return [
        g.conv(x(2, 3, 9, 8), x(4, 3, 3, 3), x(4), padding=1),
        g.conv(x(2, 4, 11, 9), x(6, 2, 3, 2), None, (2, 1), ((1, 0), 2), (2, 3), groups=2),
        g.conv(x(1, 3, 17), x(3, 1, 5), stride=3, groups=3),
        g.conv_transpose(x(2, 4, 3, 5), x(4, 3, 3, 3), x(3), 2, 1, output_padding=1),
    ]


def _pooling(g: Graph, x: Inputs) -> list[Node]:
    return [
        g.max_pool(x(2, 3, 7, 9), 2),
        g.max_pool(x(1, 2, 8, 7), 3, 2, 1),
        g.avg_pool(x(2, 2, 7, 6), (3, 2), (2, 1), 1, count_padding=False),
        g.avg_pool(x(1, 2, 12), 3, 2, 1, 2),
    ]


def _control(g: Graph, x: Inputs) -> list[Node]:
    def body(g: Graph, turn: Node, value: Node, weight: Node) -> list[Node]:
        branches = (lambda g, v, w: g.tanh(v * w)), (lambda g, v, w: v + w)
        return [turn + 1, *g.if_(g.mod(turn, 2), *branches, [value, weight])]

    return g.while_(lambda g, turn, *_: turn < 5, body, [0, x(6)], 8, fixed=[x(6)])


# The large cases take the paths through tiles in shared memory, and through BLAS.
OP_CASES: dict[str, Callable[[Graph, Inputs], Sequence[Node]]] = {
    "unary": _unary,
    "binary": _binary,
    "compare and select": _comparisons,
    "integers": _integers,
    "cast": _casts,
    "reduce": _reductions,
    "layout": _layout,
    "gather": _indexing,
    "softmax": _softmax,
    "matmul": _matmul,
    "large matmul": lambda g, x: [g.silu(x(2, 131, 67) @ x(67, 150) + x(150))],
    "conv": _conv,
    "large conv": lambda g, x: [g.conv(x(3, 8, 29, 31), x(12, 8, 3, 3), x(12), padding=1)],
    "pool": _pooling,
    "if and while": _control,
}


def with_gradients(g: Graph, inputs: Inputs, outputs: Sequence[Node]) -> None:
    """Set the outputs, followed by the gradients of a random weighting of them."""
    floats = [leaf for leaf in g.inputs if leaf.dtype == FLOAT32]
    shapes: Any = {output: output.shape for output in outputs if output.dtype == FLOAT32}
    seeds = {output: inputs(*shape, low=0.5) for output, shape in shapes.items()}
    g.set_outputs([*outputs, *backpropagate(g, seeds, floats)])


def op_case(name: str) -> tuple[Graph, dict[str, np.ndarray]]:
    """A case's graph, and the values of its inputs."""
    g = Graph(name)
    inputs = Inputs(g)
    with_gradients(g, inputs, OP_CASES[name](g, inputs))
    return g, inputs.values


def array_error(found: np.ndarray, expected: np.ndarray) -> float:
    """As `OP_TOLERANCE` measures it. It is infinite unless NaNs and infinities agree."""
    if found.shape != expected.shape or found.dtype.kind != expected.dtype.kind:
        return math.inf
    exact = ~np.isfinite(expected) | ~np.isfinite(found) | (expected.dtype.kind != "f")
    if not np.array_equal(found[exact], expected[exact], equal_nan=True):
        return math.inf
    found, expected = found[~exact].astype(np.float64), expected[~exact].astype(np.float64)
    return float(np.abs(found - expected).max(initial=0) / (np.abs(expected).max(initial=0) or 1))


def run_op_parity(device: str, cases: Iterable[str] | None = None) -> Iterator[OpResult]:
    """The result of each case on a device that is present. By default, all cases."""
    session = Session(device)
    for name in OP_CASES if cases is None else cases:
        graph, values = op_case(name)
        try:
            found = session.compile(graph).run(values)
        except RlxError as problem:
            yield OpResult(name, device, "fail", math.nan, str(problem))
            continue
        errors = list(map(array_error, found, evaluate(graph, values)))
        worst = int(np.argmax(errors))
        if errors[worst] <= OP_TOLERANCE:
            yield OpResult(name, device, "pass", errors[worst])
        else:
            message = f"output {worst}, {graph.outputs[worst]}, is off by {errors[worst]:.2g}"
            yield OpResult(name, device, "fail", errors[worst], message)
