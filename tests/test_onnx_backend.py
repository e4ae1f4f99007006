"""ONNX's own node tests, for every model among them that loads."""

import re
import warnings

import numpy as np
import pytest

from rlx_splat.kernels.devices import probe_device
from tests.conftest import ROOT

onnx = pytest.importorskip("onnx")

from onnx.backend.test.loader import load_model_tests  # noqa: E402

from rlx_splat.onnx import SUPPORTED_OPS, backend  # noqa: E402

with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # the cases overflow on purpose as they are made
    CASES = [case for case in load_model_tests(kind="node") if backend.is_compatible(case.model)]

# These write LogSoftmax out as Log(ReduceSum(...)), and then expect 3e-8 from log(1 + 3e-8).
BEYOND_FLOAT32 = re.compile(r"test_logsoftmax_small_log_probability.*_expanded(_ver18)?$")
BY_OP = {}
for _case in CASES:
    if not BEYOND_FLOAT32.match(_case.name):
        _first, *_others = _case.model.graph.node
        BY_OP.setdefault("several ops" if _others else _first.op_type, []).append(_case)


def array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def check(case, device):
    prepared = backend.prepare(case.model, device)
    for inputs, outputs in case.data_sets:
        for found, expected in zip(prepared.run([*map(array, inputs)]), outputs, strict=True):
            np.testing.assert_allclose(
                found, array(expected), case.rtol, case.atol, err_msg=case.name, strict=True
            )


@pytest.mark.parametrize("op", BY_OP)
def test_cases(device, op):
    """A software Vulkan driver takes one case of each op, to save time."""
    for case in BY_OP[op][-1:] if probe_device(device).software else BY_OP[op]:
        check(case, device)


def test_the_cases_cover_the_ops_that_the_manual_lists():
    tested = {node.op_type for case in CASES for node in case.model.graph.node}
    assert len(CASES) >= 400
    assert set(SUPPORTED_OPS) - tested <= {"Einsum"}  # all of its cases are float64
    manual = (ROOT / "docs/onnx.md").read_text().split("## Ops")[1].split("\n\n")[1]
    assert tuple(re.findall(r"\w+", manual)) == SUPPORTED_OPS


def test_run_node_and_devices():
    node = onnx.helper.make_node("Einsum", ["a", "b"], ["y"], equation="bij,jk->kb")
    a, b = (np.random.default_rng(0).random(shape, np.float32) for shape in [(2, 3, 4), (4, 5)])
    found = backend.run_node(node, [a, b])["y"]
    np.testing.assert_allclose(found, np.einsum("bij,jk->kb", a, b), rtol=1e-6)
    assert backend.supports_device("CPU")
    assert not backend.supports_device("TPU")
