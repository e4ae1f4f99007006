"""Seeded random graphs and their gradients, against NumPy, with and without the passes."""

import os

import numpy as np
import pytest

import rlx_splat as rs
from rlx_splat.ir import backpropagate, evaluate, optimize, symbol
from rlx_splat.ir.shapes import resolve

SEEDS = [*range(*map(int, os.environ.get("RLX_SPLAT_GRAPH_SEEDS", "0 24").split()))]
SEEDS.append(130)  # many tiny stages in one launch, on which LLVM can hang


class Maker:
    """Grows a graph by applying random ops to random earlier nodes."""

    def __init__(self, seed):
        self.random, self.g = np.random.default_rng(seed), rs.Graph(f"seed{seed}")
        self.large = seed % 4 == 3  # enough for tiles, BLAS, threads and split reductions
        first = symbol("N") if seed % 3 == 0 else self.size()
        self.nodes = [self.input(first, *(self.size() for _ in range(self.integer(1, 3))))]

    def integer(self, low, high):
        return int(self.random.integers(low, high + 1))

    def pick(self, options):
        return options[self.integer(0, len(options) - 1)]

    def size(self):
        return self.pick([3, 8, 17, 32, 45] if self.large else [1, 2, 3, 4, 5, 6, 19])

    def input(self, *shape):
        return self.g.input(f"x{len(self.g.leaves)}", shape)

    def axis(self, x):
        return self.integer(0, x.ndim - 1)

    def unary(self, x):
        ops = "neg abs sin tanh erf sigmoid softplus relu silu gelu gelu_tanh stop_gradient"
        return getattr(self.g, self.pick(ops.split()))(x)

    def binary(self, x):
        shape = [self.pick([n, n, 1]) for n in x.shape[self.integer(0, x.ndim) :]]
        fitting = [node for node in self.nodes if node.shape == x.shape]
        other = self.pick([self.input(*shape), self.pick(fitting), self.pick([0, 1, 0.5])])
        op = self.pick(["add", "sub", "mul", "minimum", "maximum", "select", "div"])
        if op == "select":
            return self.g.select(self.input(*shape) > 0, x, other)
        return x / (2 + other * other) if op == "div" else getattr(self.g, op)(other, x)

    def reduce(self, x):
        axes = {self.axis(x), self.axis(x)}
        op = getattr(self.g, self.pick(["mean", "mean", "max", "min"]))
        return self.pick([op(x, axes), x - op(x, axes, keepdims=True)])

    def softmax(self, x):
        return self.pick([self.g.softmax, self.g.log_softmax])(x, self.axis(x))

    def transpose(self, x):
        return self.g.transpose(x, self.random.permutation(x.ndim).tolist())

    def reshape(self, x):
        return self.g.reshape(x, self.pick([x.shape[::-1], (-1, x.shape[0]), (1, *x.shape)]))

    def cut(self, x):
        axis = self.axis(x)
        length = x.shape[axis]
        return self.g.flip(self.g.narrow(x, axis, length // 3, length - length // 3), self.axis(x))

    def grow(self, x):
        widths = [(self.integer(0, 1), self.integer(0, 2)) for _ in x.shape]
        return self.pick([self.g.pad(x, widths, 0.25), self.g.concat([x, -x], self.axis(x))])

    def gather(self, x):
        axis = self.axis(x)
        picks = self.g.constant(self.random.integers(0, 99, self.size()).astype(np.int32))
        return self.g.gather(x, self.g.mod(picks, x.shape[axis]), axis)

    def matmul(self, x):
        return (
            x
            @ self.input(x.shape[-1], self.size())
            / self.g.sqrt(self.g.node(x.shape[-1], x.dtype))
        )

    def gram(self, x):
        return self.g.einsum("...ik,...jk->...ij", x, self.g.tanh(x)) / x.shape[-1]

    def window(self, x):
        count = x.ndim - 2
        kernel, stride, dilation = (
            [self.integer(1, top) for _ in range(count)] for top in (3, 2, 2)
        )
        padding = [(self.integer(0, k - 1), self.integer(0, k - 1)) for k in kernel]
        kind = self.pick(["conv", "conv", "conv_transpose", "max_pool", "avg_pool"])
        if kind.endswith("pool"):
            return getattr(self.g, kind)(x, kernel, stride, padding)
        x = x[None] if x.ndim == 1 else x  # which conv then refuses
        groups = self.pick([n for n in (1, 1, 2, 3) if x.shape[1] % n == 0])
        filters = groups * self.size(), x.shape[1] // groups
        weights = self.input(*(filters if kind == "conv" else (x.shape[1], self.size())), *kernel)
        return getattr(self.g, kind)(x, weights, None, stride, padding, dilation, groups) / 8

    def branch(self, x):
        ways = (lambda g, v: g.sin(v)), (lambda g, v: v * 0.5)
        return self.g.if_(self.input() > 0, *ways, [x])[0]

    def graph(self, sizes):
        steps = [self.unary, self.binary, self.binary, self.reduce, self.softmax, self.transpose]
        steps += [self.reshape, self.cut, self.grow, self.gather, self.matmul, self.matmul]
        steps += [self.gram, self.window, self.window, self.branch]
        while len(self.nodes) < 8:
            x = self.pick(self.nodes[-3:])
            try:
                y = self.pick(steps)(x)
            except rs.RlxError:
                continue
            if y.ndim and all(0 < resolve(y.size, {"N": n}) < 400_000 for n in sizes):
                self.nodes.append(y)
        g, outputs = self.g, list(dict.fromkeys(self.nodes[-3:]))
        floats = g.inputs
        seeds = {output: self.input(*output.shape) for output in outputs}
        g.set_outputs([*outputs, *backpropagate(g, seeds, floats)])
        return g


def assert_close(found, expected, tolerance, graph):
    for number, (a, b) in enumerate(zip(found, expected, strict=True)):
        message = f"output {number} of {graph}"
        atol = tolerance * np.abs(b).max(initial=1)
        np.testing.assert_allclose(a, b, rtol=0, atol=atol, err_msg=message)


@pytest.mark.parametrize("seed", SEEDS)
def test_random_graph(device, seed):
    sizes = (50, 37) if seed % 4 == 3 else (7, 6)
    maker = Maker(seed)
    g = maker.graph(sizes)
    executables = [rs.Session(device).compile(g)]
    if seed % 2 == 0:
        executables.append(rs.Session(device).compile(g, passes=False))
    for size in sizes:
        values = {
            leaf.name: maker.random.normal(size=resolve(leaf.shape, {"N": size})).astype("f")
            for leaf in g.inputs
        }
        expected = evaluate(g, values)
        assert_close(evaluate(optimize(g), values), expected, 1e-6, g)
        for executable in executables:
            assert_close(executable.run(values), expected, 5e-5, g)
