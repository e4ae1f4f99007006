"""Batches in the CPU's vector lanes, against NumPy."""

import numpy as np
import pytest

import rlx_splat as rs
from rlx_splat import nn
from rlx_splat.ir import backpropagate, evaluate
from rlx_splat.ir.shapes import resolve
from rlx_splat.kernels.tensor.batch import BatchProgram
from rlx_splat.op_parity import OP_TOLERANCE, array_error
from rlx_splat.runtime import batching


@pytest.fixture
def eager(monkeypatch):
    """Even a small batch goes to the lanes, on several threads."""
    monkeypatch.setattr(batching, "_LEAST_PRODUCTS", 1)
    monkeypatch.setattr(batching, "_PRODUCTS_PER_WORKER", 1)
    monkeypatch.setattr(batching, "_PRODUCTS_PER_COPY", 1e-9)
    monkeypatch.setattr(batching, "_WINDOWED_PER_COPY", 1e-9)


def batches_of_checked_run(g, sizes, **given):
    """Compare with NumPy at each size of N, and count the stages of each batch."""
    executable, random = rs.Session("cpu").compile(g), np.random.default_rng(0)
    for size in sizes:
        values = {
            name: given[name](size)
            if name in given
            else random.normal(0, 0.3, resolve(leaf.shape, {"N": size})).astype(leaf.dtype)
            for name, leaf in g.leaves.items()
        }
        executable.set_params({param.name: values[param.name] for param in g.params})
        found = executable.run({leaf.name: values[leaf.name] for leaf in g.inputs})
        assert max(map(array_error, found, evaluate(g, values))) <= OP_TOLERANCE
    programs = [getattr(x, "program", None) for x in executable.compiled.steps_for({"N": size})]
    return [len(x.stages) for x in programs if isinstance(x, BatchProgram)]


def test_a_training_step_is_one_batch_at_any_size():
    model = nn.TinyConv("N")
    g = rs.grad(model.graph, model.params)
    (stages,) = batches_of_checked_run(g, [64, 49, 23], labels=lambda n: np.arange(n) % 10)
    assert stages > 15


@pytest.mark.parametrize("lanes", [8, 16])
def test_reductions_over_the_items_skip_the_idle_lanes(eager, monkeypatch, lanes):
    monkeypatch.setattr(batching, "vector_lanes", lambda: lanes)
    g = rs.Graph()
    y = g.input("x", (37, 5)) @ g.input("w", (5, 3))
    counts = g.cast(y > 0, "int64")
    g.set_outputs([g.sum(y, 0), g.max(y, 0), g.prod(1 + y, 0), g.sum(counts, 0), y > 0.1, g.sin(y)])
    assert batches_of_checked_run(g, [0])


def test_items_that_depend_on_each_other_end_a_batch(eager):
    g = rs.Graph()
    x, w = g.input("x", ("N", 2, 9)), g.input("w", (2, 2, 3))
    y = g.conv(x, w, padding=1)
    y = g.conv(y - g.mean(y, 0, keepdims=True), w, stride=2)
    shifted = g.reshape(g.pad(g.reshape(y, (-1,))[1:], [(0, 1)]), y.shape)
    y = g.conv(shifted + g.flip(y, 0), w)
    g.set_outputs([y, *backpropagate(g, {y: g.input("d", y.shape)}, [w])])
    assert len(batches_of_checked_run(g, [35])) >= 3


def test_nan_stays_in_its_lane(eager):
    g = rs.Graph()
    y = g.conv(g.input("x", (20, 2, 9)), g.input("w", (2, 2, 3)))
    g.set_outputs([g.max_pool(y, 2), g.minimum(0.1, y), g.relu(y)])
    x = np.random.default_rng(1).normal(size=(20, 2, 9)).astype(np.float32)
    x[[3, 4, 19], 0, [0, 3, 8]] = np.nan
    assert batches_of_checked_run(g, [0], x=lambda n: x)
