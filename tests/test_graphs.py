"""Building graphs, the passes, and sessions."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import rlx_splat as rs
from rlx_splat import nn
from rlx_splat.ir import evaluate, optimize, symbol
from rlx_splat.ir.node import ancestors


def dense():
    g = rs.Graph("demo")
    x, w = g.input("x", ("N", 16)), g.param("w", (16, 4))
    g.set_outputs([g.mean(g.relu(g.matmul(x, w)))])
    return g


def ops(g):
    return [node.op.name for node in ancestors(g.roots) if node.inputs]


def stages(device, g, **sizes):
    launches = rs.Session(device).compile(g).compiled.steps_for(sizes)
    return [len(launch.program.stages) for launch in launches]


def test_a_graph_prints_readably():
    assert str(dense()).splitlines() == [
        "graph demo {",
        "  input x: float32[N, 16]",
        "  param w: float32[16, 4]",
        "  %0: float32[N, 4] = matmul(x, w)",
        "  %1: float32[N, 4] = relu(%0)",
        "  %2: float32[] = mean(%1, axes=(0, 1))",
        "  return %2",
        "}",
    ]


def test_symbolic_shapes_are_inferred():
    g, n, side = rs.Graph(), symbol("N"), symbol("S")
    x = g.input("x", ("N", 3, "S", "S"))
    y = g.max_pool(g.conv(x, g.param("w", (8, 3, 3, 3)), padding=1), 2)
    assert y.shape == (n, 8, side // 2, side // 2)
    assert g.reshape(x, (n, -1)).shape == (n, 3 * side * side)
    assert g.concat([x, x, g.full((2, 3, side, side), 0)]).shape[0] == 2 * n + 2


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda g, a, b: a @ b, r"matmul\(float32\[2, 3\], float32\[4, 5, 6\]\): the inner dim"),
        (lambda g, a, b: a + b, r"add\(float32\[2, 3\], float32\[4, 5, 6\]\): .* not broadcast"),
        (lambda g, a, b: a * g.arange(3), r"mul\(float32\[2, 3\], int32\[3\]\): .* use cast"),
        (lambda g, a, b: g.reshape(a, (4, -1)), r"reshape\(float32\[2, 3\]\): 6 elements"),
        (lambda g, a, b: g.sum(a, 2), r"sum\(float32\[2, 3\]\): axis 2"),
        (lambda g, a, b: g.max(a, a), "minimum and maximum take two arrays"),
        (lambda g, a, b: g.select(a == a, 1, 2), "use g.equal"),
        (lambda g, a, b: a[2], r"narrow\(.*do not fit"),
        (lambda g, a, b: a[::2], r"subscript\(.*use gather"),
        (lambda g, a, b: a[0, 0, 0], "too many indices"),
        (lambda g, a, b: g.pad(a, [(0, -1), (0, 0)]), r"pad\(.*negative"),
        (lambda g, a, b: g.concat([a, b]), r"concat\(.*must agree"),
        (lambda g, a, b: g.narrow(a, 1, 2, 2), r"narrow\(.*do not fit"),
        (lambda g, a, b: g.conv(b, np.ones((2, 4, 3))), r"conv\(.*for 4 channels, not 5"),
        (lambda g, a, b: g.conv(b, np.ones((2, 5, 7))), r"conv\(.*does not fit"),
        (lambda g, a, b: g.conv(b, b, stride=0), r"conv\(.*stride must be"),
        (lambda g, a, b: g.conv(b, b, bias=a), r"conv\(.*bias must have shape \(4,\)"),
        (lambda g, a, b: g.max_pool(a, 2), r"max_pool\(.*\(batch, channels"),
        (lambda g, a, b: g.gather(a, a), r"gather\(.*needs int32 or int64"),
        (lambda g, a, b: g.einsum("ij,jk->ik", a, b), r"einsum\(.*axes do not match"),
        (lambda g, a, b: g.softmax_cross_entropy(a, [0, 3]), "index 3, outside the range 0 to 2"),
        (lambda g, a, b: g.cast(a, "float64"), "float32, int32, int64 or bool"),
        (lambda g, a, b: g.input("a", 1), "already has"),
        (lambda g, a, b: rs.Graph().relu(a), "belongs to graph"),
        (lambda g, a, b: bool(a > 0), "use select or if_"),
        (lambda g, a, b: g.param("p", 3, value=[1, 2]), "does not fill"),
    ],
)
def test_mistakes_are_refused_where_the_node_is_made(build, message):
    g = rs.Graph()
    with pytest.raises(rs.RlxError, match=message):
        build(g, g.input("a", (2, 3)), g.input("b", (4, 5, 6)))


@pytest.mark.parametrize(
    "index",
    [np.s_[..., :3], np.s_[-1], np.s_[1:, None, 2], np.s_[:-1, ..., 9:], np.s_[None, :, -2:]],
)
def test_subscripts_and_comparisons_follow_numpy(index):
    g, x = rs.Graph(), np.arange(24.0).reshape(2, 3, 4)
    node = g.input("x", ("N", 3, 4))
    g.set_outputs([node[index], node == 5, node != 5])
    for found, expected in zip(evaluate(g, {"x": x}), [x[index], x == 5, x != 5], strict=True):
        np.testing.assert_array_equal(found, expected, strict=True)


def test_constants_fold_and_common_and_dead_nodes_go():
    g = rs.Graph()
    x = g.input("x", (2, 3))
    g.exp(x)
    scale = g.sqrt(g.constant([4.0, 9.0, 16.0])) + 1
    g.set_outputs([g.tanh(x * 1) * scale + g.tanh(g.transpose(g.transpose(x)))])
    assert ops(optimize(g)) == ["tanh", "mul", "add"]


def test_elementwise_ops_fuse_into_a_product(device):
    g = rs.Graph()
    x = g.input("x", (8, 32))
    g.set_outputs([nn.dense_layer(g, x, "layer", 32, "gelu", resnet=True, resnet_dt=True)])
    assert stages(device, g) == [1]


def test_many_ops_share_a_launch_and_its_memory(device):
    g = rs.Graph()
    x = g.input("x", (32, 32))
    for _ in range(6):
        x = g.tanh(x @ g.transpose(x))
    g.set_outputs([x])
    (launch,) = rs.Session(device).compile(g).compiled.steps_for({})
    assert len(launch.program.stages) == 6
    assert [buffer.size for buffer in launch.writes] == [32 * 32, 2 * 32 * 32]


def test_a_gradient_for_any_batch(device):
    executable = rs.Session(device).compile(rs.grad(dense(), wrt=["w"]))
    w = np.random.default_rng(0).normal(size=(16, 4))
    executable.set_param("w", w)
    for batch in (8, 5):
        x = np.random.default_rng(batch).normal(size=(batch, 16))
        loss, gradient = executable.run({"x": x})
        assert loss == pytest.approx(np.maximum(x @ w, 0).mean())
        np.testing.assert_allclose(gradient, x.T @ (x @ w > 0) / (4 * batch), atol=1e-6)


@pytest.mark.parametrize(
    ("feeds", "message"),
    [
        ({}, "input 'x' is missing"),
        ({"x": np.ones((2, 16)), "w": 1}, "'w' is set with set_param"),
        ({"x": np.ones((2, 15))}, r"input 'x' must have shape \(N, 16\)"),
        ({"x": "text"}, "must be an array of real numbers"),
        ([np.ones((2, 16))], "takes a dictionary"),
    ],
)
def test_bad_feeds(feeds, message):
    executable = rs.Session("cpu").compile(dense())
    with pytest.raises(rs.RlxError, match="parameter 'w' has no value"):
        executable.run({"x": np.ones((2, 16))})
    executable.set_param("w", np.ones((16, 4)))
    with pytest.raises(rs.RlxError, match=message):
        executable.run(feeds)


def test_a_symbolic_size_is_checked_when_it_is_known():
    g = rs.Graph()
    g.set_outputs([g.conv(g.input("x", (1, 1, "S")), np.ones((1, 1, 5)))])
    with pytest.raises(rs.RlxError, match=r"conv\(float32\[1, 1, 3\], .*does not fit"):
        rs.Session("cpu").compile(g).run({"x": np.ones((1, 1, 3))})


def test_updated_parameters_can_be_read_and_set_between_runs(device):
    g = rs.Graph()
    a, b, c = (g.param(name, shape) for name, shape in zip("abc", [(), (2, 2), 2], strict=True))
    for param, value in [(a, a + 1), (b, b * a), (c, g.sum(b, 0))]:
        g.update(param, value)
    g.set_outputs([a])
    executable = rs.Session(device).compile(g)
    executable.set_params({"a": 2, "b": np.eye(2)})
    with pytest.raises(rs.RlxError, match="parameter 'c' has no value"):
        executable.run()
    executable.set_param("c", [0, 0])
    assert [executable.run()[0] for _ in range(2)] == [2, 3]
    kept = executable.get_param("b", on_device=True)
    executable.set_param("a", 10)
    executable.run()
    found = {name: value.tolist() for name, value in executable.get_params().items()}
    assert found == {"a": 11, "b": [[60, 0], [0, 60]], "c": [6, 6]}
    assert kept.numpy().tolist() == [[6, 0], [0, 6]]


def test_results_share_memory_with_nothing(device):
    g = rs.Graph()
    x = g.input("x", 3)
    g.set_outputs([x, x, g.reshape(x, (3, 1)), g.constant([1.0, 2, 3])])
    executable, given = rs.Session(device).compile(g), np.float32([1, 2, 3])
    for _ in range(2):
        for result in executable.run({"x": given}, on_device=True):
            assert result.numpy().ravel().tolist() == [1, 2, 3]
            result.write(np.zeros(result.shape))


def test_runs_from_several_threads(device):
    executable = rs.Session(device).compile(dense())
    executable.set_param("w", np.ones((16, 4)))
    with ThreadPoolExecutor(4) as pool:
        losses = pool.map(lambda n: executable.run({"x": np.full((8, 16), n)})[0], range(40))
    assert list(losses) == [16 * n for n in range(40)]


def test_a_long_chain_compiles():
    g = rs.Graph()
    x = g.input("x", 4)
    for _ in range(1100):
        x = x + 1
    g.set_outputs([x])
    assert rs.Session("cpu").compile(g).run({"x": np.zeros(4)})[0].tolist() == [1100] * 4


@pytest.mark.parametrize("disk_cache", ["0", "1"])
def test_large_cpu_stages_are_told_apart(python, disk_cache):
    """Their bodies are functions of their own, and all else about the two kernels is the same."""
    program = """if True:
        import numpy as np, rlx_splat as rs
        for op in (rs.Graph.floor, rs.Graph.ceil):
            g = rs.Graph()
            g.set_outputs([op(g, g.input("x", 100_000))])
            print(rs.Session("cpu").compile(g).run({"x": np.full(100_000, 1.5)})[0].mean())"""
    assert python("-c", program, TI_OFFLINE_CACHE=disk_cache).stdout.split() == ["1.0", "2.0"]
