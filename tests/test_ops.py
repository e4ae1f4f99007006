"""Every tensor op on every device against NumPy, and NumPy's own answers against others."""

import numpy as np
import pytest
from threadpoolctl import threadpool_info

import rlx_splat as rs
from rlx_splat.ir import Graph, evaluate, optimize
from rlx_splat.ir.node import FLOAT32, ancestors
from rlx_splat.kernels.tensor import host_matmul, schedule
from rlx_splat.kernels.tensor.tiles import GpuTiles, Side
from rlx_splat.kernels.tensor.tiling import Tiling
from rlx_splat.op_parity import (
    OP_CASES,
    OP_TOLERANCE,
    Inputs,
    array_error,
    op_case,
    run_op_parity,
    with_gradients,
)
from rlx_splat.runtime.formulas import RULES


def assert_like_numpy(device, g, values):
    found = rs.Session(device).compile(g).run(values)
    results = zip(g.outputs, found, evaluate(g, values), strict=True)
    assert not [
        f"{node}: {x.ravel()[:6]}" for node, x, y in results if array_error(x, y) > OP_TOLERANCE
    ]


@pytest.mark.parametrize("name", OP_CASES)
def test_matrix(device, name):
    (result,) = run_op_parity(device, [name])
    assert result.status == "pass", result.message


def test_every_lowering_is_in_the_matrix():
    graphs = [optimize(op_case(name)[0]) for name in OP_CASES]
    used = {node.op for g in graphs for node in ancestors(g.roots)}
    assert {op.name for op in set(RULES) - used} <= {"size"}  # which needs a symbolic dimension


def assert_finite_differences(g, values, leaves):
    """Along one random direction for each leaf, in float64."""
    backward = rs.grad(g, leaves)
    for leaf, gradient in zip(leaves, evaluate(backward, values)[1:], strict=True):
        step = 1e-6 * np.random.default_rng(0).normal(size=leaf.shape)
        ahead, behind = (
            evaluate(g, values | {leaf.name: values[leaf.name] + sign * step})[0]
            for sign in (1, -1)
        )
        assert (ahead - behind) / 2 == pytest.approx(np.sum(gradient * step), rel=1e-4, abs=1e-11)


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("name", OP_CASES)
def test_gradient_rules_against_finite_differences(name, order):
    g = Graph()
    inputs = Inputs(g)
    outputs = OP_CASES[name](g, inputs)
    held = {node.inputs[0] for node in ancestors(outputs) if node.op.name == "stop_gradient"}
    leaves = [
        x for x in g.inputs if x.dtype == FLOAT32 and np.isfinite(inputs.values[x.name]).all()
    ]
    if order == 2:
        with_gradients(g, inputs, outputs)
        outputs = g.outputs[len(outputs) :]
    weighted = [g.sum(y * inputs(*y.shape)) for y in outputs if y.dtype == FLOAT32]
    g.set_outputs([sum(weighted, g.constant(0.0))])
    if (name, order) == ("if and while", 2):
        with pytest.raises(rs.RlxError, match="while_backward has no gradient"):
            rs.grad(g, leaves)
    else:
        assert_finite_differences(g, inputs.values, [x for x in leaves if x not in held])


@pytest.mark.parametrize(
    ("op", "shapes", "options"),
    [
        (
            "conv1d",
            [(2, 4, 11), (6, 2, 3)],
            {"stride": 2, "padding": 2, "dilation": 2, "groups": 2},
        ),
        ("conv2d", [(2, 3, 9, 8), (4, 3, 3, 2)], {"stride": (1, 3), "padding": (1, 0)}),
        ("conv3d", [(1, 2, 5, 4, 6), (3, 2, 2, 3, 2)], {"padding": 1}),
        (
            "conv_transpose2d",
            [(2, 4, 3, 5), (4, 3, 3, 3)],
            {"stride": 2, "output_padding": 1, "groups": 2},
        ),
        ("max_pool2d", [(2, 3, 9, 8)], {"kernel": 3, "stride": 2, "padding": 1, "dilation": 2}),
        ("avg_pool2d", [(2, 3, 9, 8)], {"kernel": (3, 2), "padding": 1}),
    ],
)
def test_references_against_pytorch(op, shapes, options):
    torch, g = pytest.importorskip("torch"), Graph()
    inputs = Inputs(g)
    g.set_outputs([getattr(g, op[:-2])(*(inputs(*shape) for shape in shapes), **options)])
    named = {key.replace("kernel", "kernel_size"): value for key, value in options.items()}
    tensors = [torch.tensor(array).double() for array in inputs.values.values()]
    expected = getattr(torch.nn.functional, op)(*tensors, **named)
    np.testing.assert_allclose(evaluate(g, inputs.values)[0], expected, atol=1e-12)


@pytest.mark.parametrize(
    "tiling",
    [
        Tiling(GpuTiles(Side(8, 16, True), Side(8, 16), 8), None),
        Tiling(GpuTiles(Side(3, 2), Side(9, 8, True), 32, 8), 64),
        Tiling(GpuTiles(Side(4, 1), Side(2, 128), 9), None),
        Tiling(GpuTiles(Side(8, 1, True), Side(1, 1, True), 128, 128), 128),
    ],
    ids=["large", "sliced", "thin", "all depth"],
)
@pytest.mark.parametrize("device", ["vulkan", "cuda", "metal"], indirect=True)
def test_any_tiles_suit_any_size(device, tiling, monkeypatch):
    monkeypatch.setattr(schedule, "best_tiling", lambda problem: tiling)
    monkeypatch.setattr(schedule, "_LEAST_TILED", 0)
    g, random = Graph(), np.random.default_rng(0)
    g.set_outputs([g.relu(g.input("a", (2, "M", "K")) @ g.input("b", ("K", "N")) + 1)])
    executable = rs.Session(device).compile(g)
    for m, k, n in [(131, 130, 129), (23, 171, 64)]:
        a, b = random.normal(size=(2, m, k)), random.normal(size=(k, n))
        (found,) = executable.run({"a": a, "b": b})
        assert array_error(found, np.maximum(a @ b + 1, 0)) <= OP_TOLERANCE


def test_rows_that_the_cpu_cuts_at_their_padding():
    g = Graph()
    inputs = Inputs(g)
    x = inputs(1, 4, 41, 67)
    g.set_outputs(
        [
            g.conv(x, inputs(4, 1, 3, 3), padding=[1, (2, 0)], groups=4),
            g.conv(x, inputs(8, 4, 3, 5), stride=2, padding=[0, (1, 4)], dilation=[1, 2]),
            g.max_pool(x, 3, 2, padding=1),
        ]
    )
    assert_like_numpy("cpu", g, inputs.values)


def test_masks_and_infinities_survive(device):
    g = Graph()
    inputs = Inputs(g)
    scores, keep = inputs(3, 40), inputs.given(np.float32(np.arange(40) % 3 > 0))
    odd = inputs.given(np.array([np.nan, np.inf, -np.inf, 0, -100], np.float32))
    g.set_outputs(
        [
            g.softmax(scores + (1 - keep) * np.finfo(np.float32).min),
            g.softmax(scores + g.select(keep > 0, 0.0, -np.inf)),
            g.log(g.full(3, 0)),
            *(op(odd) for op in (g.exp, g.tanh, g.sigmoid, g.relu, g.max, g.argmax)),
            g.minimum(odd, 1),
        ]
    )
    assert_like_numpy(device, g, inputs.values)


def test_empty_arrays(device):
    g = Graph()
    x, w = g.input("x", ("N", 3)), g.input("w", (3, 2))
    g.set_outputs(
        [x @ w, g.transpose(x) @ x, g.sum(x, 0), g.concat([x, g.transpose(w)]), g.softmax(x)]
    )
    assert_like_numpy(device, g, {"x": np.ones((0, 3)), "w": np.ones((3, 2))})


def test_an_index_out_of_range_is_an_error_or_nan(device):
    g = Graph()
    table, picks = g.input("table", ("N", 2)), g.input("picks", "N", "int32")
    g.set_outputs([g.gather(table, picks), g.softmax_cross_entropy(table, picks)])
    session = rs.Session(device)
    executable = session.compile(rs.grad(g, [table]))
    feeds = {"table": np.ones((3, 2)), "d_output": np.ones((3, 2))}
    with pytest.raises(rs.RlxError, match="input 'picks' holds the index -1, outside the range 0"):
        executable.run(feeds | {"picks": [0, -1, 1]})
    rows, losses, gradient = executable.run(feeds | {"picks": session.to_device([1, -1, 2**30])})
    assert np.isnan(rows[:, 0]).tolist() == [False, False, True]
    assert np.isnan(losses).tolist() == [False, True, True]
    assert gradient[:, 0].tolist() == [0, 1, 1]
    with pytest.raises(rs.RlxError, match=r"gather\(.*index 2, outside the range -2 to 1"):
        g.gather(table, [2], axis=1)


@pytest.mark.parametrize(
    "sizes", [(5, 90, 200, 110), (1, 3001, 60, 70), (1, 60, 3001, 70), (1, 60, 70, 3001)]
)
def test_host_products_are_cut_along_any_axis(sizes):
    (batch, rows, depth, columns), random = sizes, np.random.default_rng(0)
    a, b = (
        random.random((batch, *shape), np.float32) for shape in [(rows, depth), (depth, columns)]
    )
    out, threads = np.empty((batch, rows, columns), np.float32), threadpool_info()
    host_matmul.matmul(a, b, out, cores=3)
    assert array_error(out, a.astype(float) @ b) <= OP_TOLERANCE
    assert threadpool_info() == threads
