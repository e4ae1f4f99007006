"""If, While, and the cache of subgraphs."""

import numpy as np
import pytest

import rlx_splat as rs


def subgraph(function, *shapes, name="same name"):
    g = rs.Graph(name)
    g.set_outputs(function(g, *(g.input(f"v{n}", shape) for n, shape in enumerate(shapes))))
    return g


DOUBLE = subgraph(lambda g, x: [2 * x], "N")
NEGATE = subgraph(lambda g, x: [-x], "N")
SMALL = subgraph(lambda g, x: [g.sum(x) < 100], "N")


def test_only_the_chosen_branch_is_compiled_and_only_once(device):
    cache = rs.SubgraphCache(device)
    for predicate in (1, -0.5, True, [7]):
        assert rs.run_if(cache, predicate, DOUBLE, NEGATE, [[1, 2]])[0].tolist() == [2, 4]
    assert (len(cache), DOUBLE in cache, NEGATE in cache) == (1, True, False)
    assert rs.run_if(cache, 0, DOUBLE, NEGATE, {"v0": [1, 2]})[0].tolist() == [-1, -2]
    again = subgraph(lambda g, x: [2 * x], "N", name="another name")
    assert cache.run(again, [[5, 6]])[0].tolist() == [10, 12]
    assert len(cache) == 2


def test_graphs_that_differ_in_a_constant_or_were_changed_do_not_collide():
    cache, changing = rs.SubgraphCache("cpu"), subgraph(lambda g, x: [3 * x], "N")
    assert [cache.run(g, [[1]])[0][0] for g in (DOUBLE, changing)] == [2, 3]
    changing.set_outputs([changing.outputs[0] + 1])
    assert cache.run(changing, [[1]])[0][0] == 4


@pytest.mark.parametrize(
    ("start", "limit", "end"), [(1, None, 64), (1, 3, 8), (1, 0, 1), (50, 9, 50)]
)
def test_run_while(device, start, limit, end):
    cache, given = rs.SubgraphCache(device), np.full(2, start, np.float32)
    (found,) = rs.run_while(cache, SMALL, DOUBLE, [given], limit, on_device=True)
    assert found.numpy().tolist() == [end, end]
    found.write([0, 0])
    assert given.tolist() == [start, start]


def test_if_in_a_graph_runs_one_branch_and_has_its_gradient(device):
    g = rs.Graph()
    x, which = g.input("x", "N"), g.input("which", (), "int32")
    root = subgraph(lambda g, x: [g.sqrt(x)], "N")
    g.set_outputs([g.sum(g.if_(which, root, NEGATE, [x])[0])])
    session = rs.Session(device)
    executable = session.compile(rs.grad(g, [x]))
    total, gradient = executable.run({"x": [-4, -9], "which": 0})
    assert (total, gradient.tolist(), root in session.subgraphs) == (13, [-1, -1], False)
    total, gradient = executable.run({"x": [4, 16], "which": 2})
    assert [total, *gradient] == pytest.approx([6, 1 / 4, 1 / 8])


def power(limit):
    """x * w ** (2 * turns), by a loop in a loop."""
    g = rs.Graph()
    x, w, turns = g.input("x", ()), g.input("w", ()), g.input("turns", (), "int32")

    def twice(g, turn, value, w, turns):
        inner = g.while_(lambda g, *_: True, lambda g, value, w: value * w, [value], 2, fixed=[w])
        return [turn + 1, *inner]

    _, y = g.while_(lambda g, turn, x, w, n: turn < n, twice, [0, x], limit, fixed=[w, turns])
    g.set_outputs([y])
    return g


def test_nested_bounded_loops_have_gradients(device):
    executable = rs.Session(device).compile(rs.grad(power(3), ["x", "w"]))
    for turns, n in [(2, 4), (0, 0), (9, 6)]:
        found = executable.run({"x": 3, "w": 2, "turns": turns})
        assert found == [3 * 2**n, 2**n, 3 * n * 2 ** (n - 1)]


def test_the_gradient_of_an_unbounded_loop_names_the_way_out():
    with pytest.raises(rs.RlxError, match="give it max_iterations"):
        rs.grad(power(None), ["x"])


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda g, x: g.if_(x, DOUBLE, NEGATE, [x]), "predicate must have one element"),
        (lambda g, x: g.if_(1, DOUBLE, SMALL, [x]), r"branches give \[float32\[3\]\] and \[bool"),
        (lambda g, x: g.if_(1, DOUBLE, NEGATE, [x, x]), "takes 1 operands"),
        (lambda g, x: g.if_(1, lambda sub: x + 1, NEGATE), "takes outer values as inputs"),
        (lambda g, x: g.if_(1, lambda sub: sub.param("p", 1), NEGATE), "has parameters"),
        (lambda g, x: g.while_(DOUBLE, DOUBLE, [x]), "not one element"),
        (lambda g, x: g.while_(SMALL, lambda g, x: g.concat([x, x]), [x]), "the body turns"),
        (lambda g, x: g.while_(SMALL, DOUBLE, [x], -1), "max_iterations must be"),
        (lambda g, x: rs.run_if(rs.SubgraphCache("cpu"), 1, DOUBLE, NEGATE, []), "takes a list"),
    ],
)
def test_mistakes(build, message):
    g = rs.Graph()
    with pytest.raises(rs.RlxError, match=message):
        build(g, g.input("x", 3))
