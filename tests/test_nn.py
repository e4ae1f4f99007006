"""Layers and optimizers, against PyTorch and DeePMD."""

import numpy as np
import pytest

import rlx_splat as rs
from rlx_splat import nn
from rlx_splat.ir import evaluate
from rlx_splat.kernels.devices import probe_device
from rlx_splat.op_parity import array_error
from rlx_splat.scene import SCENE_ARRAYS

RANDOM = np.random.default_rng


def random_params(g, scale=0.3):
    return {p.name: RANDOM(n).normal(0, scale, p.shape).astype("f") for n, p in enumerate(g.params)}


def test_tinyconv_gradients_match_pytorch(device):
    torch = pytest.importorskip("torch")
    model, functional = nn.TinyConv(), torch.nn.functional
    assert " ".join(p.name for p in model.params) == "conv1_w conv1_b conv2_w conv2_b fc_w fc_b"
    values = random_params(model.graph)
    images, labels = RANDOM(0).random((5, 1, 28, 28), np.float32), np.array([3, 0, 9, 9, 1])
    images[:, :, :9] = 0  # flat, as around a digit, so that windows tie
    exe = rs.Session(device).compile(rs.grad(model.graph, model.params))
    exe.set_params(values)
    found = exe.run({"images": images, "labels": labels})

    p = {
        name: torch.tensor(x, dtype=torch.float64, requires_grad=True) for name, x in values.items()
    }
    x = torch.tensor(images).double()
    for layer in ("conv1", "conv2"):
        x = functional.max_pool2d(functional.conv2d(x, p[f"{layer}_w"], p[f"{layer}_b"]).relu(), 2)
    logits = x.flatten(1) @ p["fc_w"] + p["fc_b"]
    loss = functional.cross_entropy(logits, torch.tensor(labels))
    expected = [loss, logits, *torch.autograd.grad(loss, list(p.values()))]
    assert max(map(array_error, found, (x.detach().numpy() for x in expected))) < 1e-5


def test_tinyconv_learns_digits(device, test_data):
    if probe_device(device).software:
        pytest.skip("too slow on a software driver")
    digits = np.load(test_data / "mnist/mnist.npz")
    train, test = (
        digits[f"{part}_images"][:, None] / np.float32(255) for part in ("train", "test")
    )
    labels, session, model = digits["train_labels"], rs.Session(device), nn.TinyConv()
    classify = session.compile(model.graph)
    nn.adam(model.graph, model.loss, model.graph.input("rate", ()))
    step = session.compile(model.graph)
    step.set_params(nn.init_params(model.graph))
    batches = np.concatenate([RANDOM(n).permutation(len(train)) for n in range(5)]).reshape(-1, 50)
    for n, batch in enumerate(batches):
        rate = 0.01 * (1 - n / len(batches))
        step.run({"images": train[batch], "labels": labels[batch], "rate": rate}, on_device=True)
    classify.set_params({p.name: step.get_param(p.name, on_device=True) for p in model.params})
    _, logits = classify.run({"images": test, "labels": digits["test_labels"]})
    accuracy = np.mean(logits.argmax(1) == digits["test_labels"])
    print(f"accuracy {accuracy:.4f}")
    assert accuracy >= 0.97


@pytest.mark.parametrize("name", ["sgd", "adam"])
def test_optimizers_match_pytorch(name):
    torch = pytest.importorskip("torch")
    g, start = rs.Graph(), RANDOM(0).normal(size=6)
    w, frozen = g.param("w", 6, value=start), g.param("unused", 2, value=1)
    g.set_outputs([g.sum(g.sin(w) * w)])
    theirs = torch.tensor(start, requires_grad=True)
    if name == "sgd":
        nn.sgd(g, g.outputs[0], 0.1, momentum=0.9)
        optimizer = torch.optim.SGD([theirs], 0.1, momentum=0.9)
    else:
        nn.adam(g, g.outputs[0], 0.1)
        optimizer = torch.optim.Adam([theirs], 0.1)
    exe = rs.Session("cpu").compile(g)
    for _ in range(10):
        exe.run()
        optimizer.zero_grad()
        (theirs.sin() * theirs).sum().backward()
        optimizer.step()
    np.testing.assert_allclose(exe.get_param("w"), theirs.detach(), atol=2e-6)
    assert frozen.name not in g.updates


def test_fitting_mlp_gives_deepmd_energies(device, test_data):
    yaml, folder = pytest.importorskip("yaml"), test_data / "models/deepmd"
    fitting = yaml.safe_load((folder / "deeppot_sea.yaml").read_text())["model"]["fitting"]
    result = yaml.safe_load((folder / "deeppot-testcase.yaml").read_text())["results"][0]
    descriptor, kinds = np.reshape(result["descriptor"], (6, 24)), np.array(result["atype"])
    g = rs.Graph()
    x = g.input("x", (6, 24))
    g.set_outputs([nn.fitting_mlp(g, x, "fit", fitting["neuron"], resnet_dt=True)])
    for kind, network in enumerate(fitting["nets"]["networks"]):
        values = {
            f"fit.layer{number}.{name}": saved["value"]
            for number, layer in enumerate(network["layers"])
            for name, saved in layer["@variables"].items()
            if saved
        }
        exe = rs.Session(device).compile(rs.grad(g, [x]))
        exe.set_params(values)
        energy, gradient = exe.run({"x": descriptor, "d_output": np.ones((6, 1))})
        bias = fitting["@variables"]["bias_atom_e"]["value"][kind][0]
        expected = np.array(result["atomic_energy"]) - bias
        np.testing.assert_allclose(energy[kinds == kind, 0], expected[kinds == kind], atol=1e-6)

        ahead, behind = (
            np.hstack([evaluate(g, values | {"x": descriptor + step})[0] for step in steps])
            for steps in (1e-6 * np.eye(24), -1e-6 * np.eye(24))
        )
        assert array_error(gradient, (ahead - behind) / 2e-6) < 1e-5


def test_skip_connections():
    g = rs.Graph()
    g.set_outputs(
        [nn.embedding_mlp(g, g.input("x", (5, 3)), "e", [3, 6, 4], "TANH", resnet_dt=True)]
    )
    values = random_params(g) | {"x": RANDOM(9).normal(size=(5, 3))}
    x = values["x"]
    for number, copies in enumerate([1, 2, 0]):
        w, b, idt = (values[f"e.layer{number}.{name}"] for name in ("w", "b", "idt"))
        x = np.tanh(x @ w + b) * idt + (np.tile(x, copies) if copies else 0)
    np.testing.assert_allclose(evaluate(g, values)[0], x)
    nn.dense_layer(g, g.inputs[0], "plain", 2, bias=False)
    assert [p.name for p in g.params if p.name.startswith("plain")] == ["plain.w"]


def test_activations_are_finite_far_from_zero(device):
    x = np.array([-100, -3, -0.5, 0.5, 3, 7, 100])
    sigmoid, gelu = (
        1 / (1 + np.exp(-x)),
        x / 2 * (1 + np.tanh(0.7978845608 * (x + 0.044715 * x**3))),
    )
    expected = {"tanh": np.tanh(x), "relu": x.clip(0), "relu6": x.clip(0, 6), "gelu": gelu}
    expected |= {"gelu_tf": gelu, "sigmoid": sigmoid, "softplus": np.log1p(np.exp(x))}
    expected |= {"silu": x * sigmoid, "none": x, "linear": x}
    g = rs.Graph()
    rows = g.input("x", (len(expected), len(x)))
    parts = [
        nn.activation(g, g.narrow(rows, 0, n, 1), name.upper()) for n, name in enumerate(expected)
    ]
    g.set_outputs([g.concat(parts)])
    feeds = {"x": np.tile(x, (len(expected), 1)), "d_output": np.ones(rows.shape)}
    values, slopes = rs.Session(device).compile(rs.grad(g, [rows])).run(feeds)
    np.testing.assert_allclose(values, list(expected.values()), rtol=1e-6, atol=1e-6)
    ahead, behind = (evaluate(g, {"x": feeds["x"] + step})[0] for step in (1e-6, -1e-6))
    np.testing.assert_allclose(slopes, (ahead - behind) / 2e-6, atol=1e-5)
    with pytest.raises(rs.RlxError, match=r"one of tanh, .* not 'swish'"):
        nn.activation(g, rows, "swish")


def test_a_network_a_render_and_a_conv_train_together(device):
    scene, camera, params = rs.make_parity_scene(), rs.parity_camera(), rs.RenderParams(32, 24)
    g = rs.Graph("paint")
    arrays = dict(zip(SCENE_ARRAYS, map(g.constant, scene.arrays()), strict=True))
    arrays["colors"] = g.sigmoid(nn.fitting_mlp(g, arrays["positions"], "mlp", [16], outputs=3))
    rgba = g.gaussian_splat_render(*arrays.values(), rs.render_meta(camera, params), params)
    planes = g.reshape(g.transpose(rgba, (2, 0, 1)), (1, 4, 24, 32))
    picture = g.conv(planes, g.param("filter", (3, 4, 3, 3)), padding=1)
    target = rs.render_reference(scene, camera, params)[..., :3].transpose(2, 0, 1)
    g.set_outputs([g.mean((picture - target) ** 2)])
    nn.adam(g, g.outputs[0], 0.03)
    exe, start = rs.Session(device).compile(g), nn.init_params(g)
    exe.set_params(start)
    losses = [exe.run()[0] for _ in range(60)]
    assert losses[0] == pytest.approx(evaluate(g, start)[0], rel=1e-4)
    assert losses[-1] < 0.05 * losses[0]
    assert all(np.abs(exe.get_param(name) - value).max() > 0.05 for name, value in start.items())
