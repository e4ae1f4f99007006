"""`OnnxModel`: real models against onnxruntime, dynamic sizes, control flow and bad input."""

import os

import numpy as np
import pytest

import rlx_splat as rs
from rlx_splat.kernels.devices import use_device

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")

from rlx_splat.onnx import OnnxModel  # noqa: E402


def parse(text, opset=18):
    return onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": {opset}]>\n{text}')


def assert_like_onnxruntime(source, model, feeds, tolerance=1e-5):
    source = source.SerializeToString() if isinstance(source, onnx.ModelProto) else source
    expected = onnxruntime.InferenceSession(source).run(None, feeds)
    for found, wanted in zip(model.run(feeds), expected, strict=True):
        scale = np.abs(wanted).max(initial=1)
        np.testing.assert_allclose(found, wanted, rtol=0, atol=tolerance * scale, strict=True)


def floats(*shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


def test_mnist_8(device, test_data):
    folder = test_data / "models/mnist-8"
    model = OnnxModel(folder / "model.onnx", device)
    assert model.inputs == [("Input3", np.float32, (1, 1, 28, 28))]
    for number in range(3):
        image, logits = (
            onnx.numpy_helper.to_array(onnx.load_tensor(folder / f"test_data_set_{number}/{name}"))
            for name in ("input_0.pb", "output_0.pb")
        )
        assert_like_onnxruntime(folder / "model.onnx", model, {"Input3": image})
        np.testing.assert_allclose(model.run([image])[0], logits, atol=1e-5 * abs(logits).max())


def test_sine_has_a_dynamic_batch(device, test_data):
    path = test_data / "models/sine.onnx"
    model = OnnxModel(path, device)
    ((name, dtype, shape),) = model.inputs
    assert (dtype, shape, model.outputs[0].shape) == (np.float32, (None, 1), (None, 1))
    assert model.zero_inputs(5)[name].shape == (5, 1)
    for batch in (1, 7):
        assert_like_onnxruntime(path, model, {name: 3 + floats(batch, 1)})


@pytest.mark.parametrize("device", ["cpu", "cuda"], indirect=True)
def test_minilm(device):
    if not os.environ.get("RLX_SPLAT_TEST_MINILM"):
        pytest.skip("RLX_SPLAT_TEST_MINILM does not name Xenova/all-MiniLM-L6-v2's model.onnx")
    path = os.environ["RLX_SPLAT_TEST_MINILM"]
    model = OnnxModel(path, device)
    for batch, length in [(2, 11), (1, 16)]:
        ids = np.random.default_rng(0).integers(1000, 30000, (batch, length))
        mask = (np.arange(length) < length - 3 * np.arange(batch)[:, None]).astype(np.int64)
        feeds = {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids}
        assert_like_onnxruntime(path, model, feeds)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["cnn", "encoder"])
def test_pytorch_exports(kind, tmp_path):
    torch = pytest.importorskip("torch")
    layers = torch.nn
    if kind == "cnn":
        x, network = (
            floats(2, 3, 30, 30),
            layers.Sequential(
                *(layers.Conv2d(3, 8, 5, 2, 2), layers.BatchNorm2d(8), layers.ReLU6()),
                *(layers.MaxPool2d(3, 2, 1, ceil_mode=True), layers.Conv2d(8, 8, 3, groups=8)),
                *(layers.Upsample(scale_factor=1.5, mode="bilinear"), layers.Hardswish()),
                *(layers.AvgPool2d(2, ceil_mode=True), layers.Flatten(), layers.Linear(200, 4)),
            ),
        )
    else:
        x = floats(2, 5, 16)
        encoder = layers.TransformerEncoderLayer(16, 2, 24, activation="gelu", batch_first=True)
        network = layers.Sequential(encoder)
    path = tmp_path / "model.onnx"
    torch.onnx.export(network.eval(), (torch.tensor(x),), path, input_names=["x"], dynamo=False)
    assert_like_onnxruntime(path, OnnxModel(path, "cpu"), {"x": x})


ENCODER = """
encoder (int64[B, S] ids, float[20, 8] table, float[6, 8] places) => (float[B, S, 8] y) {
    zero = Constant<value_ints = [0]>()
    heads = Constant<value_ints = [2, -1]>()
    size = Shape(ids)
    length = Shape<start = 1>(ids)
    words = Gather(table, ids)
    seen = Slice(places, zero, length, zero)
    x = Add(words, seen)
    split = Concat<axis = 0>(size, heads)
    q = Reshape(x, split)
    scores = Einsum<equation = "bihd,bjhd->bhij">(q, q)
    shares = Softmax(scores)
    mixed = Einsum<equation = "bhij,bjhd->bihd">(shares, q)
    joined = Shape(x)
    y = Reshape(mixed, joined)
}"""


def test_new_dynamic_sizes_compile_no_kernel(device):
    source = parse(ENCODER)
    model, weights = OnnxModel(source, device), {"table": floats(20, 8), "places": floats(6, 8)}
    assert_like_onnxruntime(source, model, {"ids": np.arange(12).reshape(3, 4), **weights})
    with use_device(device) as held:
        compiled = set(held.launcher.compiled)
        assert_like_onnxruntime(source, model, {"ids": np.arange(20).reshape(4, 5), **weights})
        assert set(held.launcher.compiled) == compiled
    with pytest.raises(rs.RlxError, match="input 'ids' holds the index 20"):
        model.run({"ids": np.full((3, 4), 20), **weights})


def test_a_slice_past_the_end_of_a_dynamic_axis_is_cut_short():
    source = parse("""
    g (float[N] x) => (float[M] y, int64[1] n) {
        start = Constant<value_ints = [1]>()
        end = Constant<value_ints = [5]>()
        y = Slice(x, start, end)
        n = Shape(y)
    }""")
    model = OnnxModel(source, "cpu")
    for length in (9, 3, 1, 0):
        assert_like_onnxruntime(source, model, {"x": floats(length)})


def test_an_input_that_decides_a_shape_may_change():
    source = parse("g (float[12] x, int64[2] shape) => (float[A, B] y) { y = Reshape(x, shape) }")
    model = OnnxModel(source, "cpu")
    for shape in ([3, 4], [2, -1], [3, 4]):
        assert_like_onnxruntime(source, model, {"x": floats(12), "shape": np.array(shape)})
    with pytest.raises(rs.RlxError, match="depends on the values of input 'shape'"):
        model.to_graph()


LOOP = """
g (float[N] x, float limit, int64 trips) => (float[N] y) {
    go = Constant<value = bool {1}>()
    y = Loop(trips, go, x) <body = b (int64 i, bool going, float[N] v) => (bool on, float[N] next) {
        two = Constant<value = int64 {2}>()
        odd = Mod(i, two)
        pick = Cast<to = 9>(odd)
        next = If(pick) <
            then_branch = t () => (float[N] a) { a = Add(v, x) },
            else_branch = e () => (float[N] b) { b = Add(v, v) }
        >
        top = ReduceMax<keepdims = 0>(next)
        on = Less(top, limit)
    }>
}"""


def test_loop_and_if_become_control_flow(device):
    source = parse(LOOP)
    model = OnnxModel(source, device)
    assert "= while(" in str(model.to_graph())
    for limit, trips in [(50, 100), (1e9, 3), (1e9, 0)]:
        feeds = {"x": floats(4), "limit": np.array(limit, np.float32), "trips": np.array(trips)}
        assert_like_onnxruntime(source, model, feeds)


def test_a_loop_may_grow_its_values_and_stop_by_them():
    source = parse("""
    g (float[N] x) => (float[M] y, float[T] sums) {
        go = Constant<value = bool {1}>()
        y, sums = Loop("", go, x) <
            body = b (int64 i, bool going, float[K] v) => (bool on, float[L] next, float total) {
                next = Concat<axis = 0>(v, x)
                total = ReduceSum<keepdims = 0>(next)
                limit = Constant<value = float {20}>()
                on = Less(total, limit)
            }
        >
    }""")
    model = OnnxModel(source, "cpu")
    for value in (2, 4):
        assert_like_onnxruntime(source, model, {"x": np.full(2, value, np.float32)})


def test_a_model_is_a_graph_that_can_be_differentiated():
    source = parse("""
    g (float[N, 2] x) => (float y) <float[2] w = {2, 3}> {
        z = MatMul(x, w)
        y = ReduceSumSquare<keepdims = 0>(z)
    }""")
    graph = rs.grad(OnnxModel(source, "cpu").to_graph(), ["w"])
    x = floats(5, 2)
    _, gradient = rs.Session("cpu").compile(graph).run({"x": x})
    np.testing.assert_allclose(gradient, 2 * (x @ [2, 3]) @ x, rtol=1e-5)


TYPED = """
g (float[N] f, int64[N] l, int32[N] i, bool[N] b) => (float[N] F, int64[N] L, int32[N] I, bool[N] B)
{ F = Neg(f)  L = Neg(l)  I = Neg(i)  B = Not(b) }"""


def test_typed_tensors(device):
    model = OnnxModel(parse(TYPED).SerializeToString(), device)
    feeds = model.zero_inputs(3) | {"l": np.array([2**40, 0, -1])}
    assert [x.dtype for x in model.run(feeds)] == [info.dtype for info in model.outputs]
    assert model.run(feeds)[1].tolist() == [-(2**40), 0, 1]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"f": np.zeros(3)}, "input 'f' must be float32, not float64"),
        ({"l": np.zeros(3, np.int32)}, "input 'l' must be int64, not int32"),
        ({"i": [0.5, 1, 2]}, "input 'i' must hold int32"),
        ({"b": np.zeros((3, 1), bool)}, r"input 'b' must have shape \(None,\)"),
        ({"extra": 1}, "takes the inputs"),
    ],
)
def test_a_wrong_input_is_named(change, message):
    model = OnnxModel(parse(TYPED), "cpu")
    with pytest.raises(rs.RlxError, match=message):
        model.run(model.zero_inputs(3) | change)


def test_all_that_is_unsupported_is_listed_at_load():
    source = parse("""
    g (double[2] x, bool c) => (float[2] y) {
        a = Atan(x)
        b = com.example.Thing(a)
        d, where = MaxPool<kernel_shape = [1]>(b)
        e = Gelu<approximate = "fast">(d)
        f = Relu<leak = 1>(e)
        h = Cast<to = 10>(f)
        y = If(c) <
            then_branch = t () => (float[2] p) { p = NonZero(h) },
            else_branch = u () => (float[2] q) { q = Atan(h) }
        >
    }""")
    with pytest.raises(rs.RlxError) as raised:
        OnnxModel(source, "cpu")
    assert str(raised.value).split(": ")[1].split(", ") == [
        *("type double", "op Atan", "op com.example.Thing", "MaxPool with 2 outputs"),
        *("Gelu with approximate=fast", "Relu with leak", "type float16", "op NonZero"),
    ]
    with pytest.raises(rs.RlxError, match="op Relu in opset 99"):
        OnnxModel(parse("g (float x) => (float y) { y = Relu(x) }", 99), "cpu")


def test_files_that_are_no_models(tmp_path):
    whole = parse(TYPED).SerializeToString()
    dangling = parse("g (float x) => (float y) { y = Relu(z) }").SerializeToString()
    for data in (b"", b"version https://git-lfs.github.com/spec/v1\n", whole[:-20], dangling):
        (tmp_path / "m.onnx").write_bytes(data)
        with pytest.raises(rs.RlxError, match=r"m\.onnx is not a valid ONNX model"):
            OnnxModel(tmp_path / "m.onnx", "cpu")
    with pytest.raises(rs.RlxError, match=r"cannot read .*absent\.onnx"):
        OnnxModel(tmp_path / "absent.onnx", "cpu")


def test_a_node_with_impossible_attributes_is_named():
    source = parse("g (float[1, 4, 2, 2] x) => (float[A] y) { y = DepthToSpace<blocksize = 0>(x) }")
    with pytest.raises(rs.RlxError, match="DepthToSpace node 'y' has invalid"):
        OnnxModel(source, "cpu").run([floats(1, 4, 2, 2)])


def test_weights_in_a_file_of_their_own(tmp_path):
    source = parse("g (float[3] x) => (float[3] y) { y = Mul(x, w) }")
    source.graph.initializer.append(onnx.numpy_helper.from_array(floats(3), "w"))
    onnx.save(
        source, tmp_path / "m.onnx", save_as_external_data=True, location="w", size_threshold=0
    )
    (found,) = OnnxModel(tmp_path / "m.onnx", "cpu").run([floats(3)])
    np.testing.assert_array_equal(found, floats(3) ** 2)
    (tmp_path / "w").unlink()
    with pytest.raises(rs.RlxError, match=r"m\.onnx"):
        OnnxModel(tmp_path / "m.onnx", "cpu")
