"""Jit mode and `to_jax` reject what step mode rejects, in the same words."""

import jax
import numpy as np
import pytest
from onnx_oracle import parse

import npulab

X = np.float32([1, 2, 3, 4])
BODIES = {
    "computed": "j = Add(i, i) y = Gather(x, j)",
    "divisor": "d = Sub(i, two) q = Div(two, d) y = Gather(x, q)",
    "unused": "j = Add(i, i) z = Gather(x, j) y = Gather(x, two)",
    "branch": """c = Less(i, three) j = Add(i, i)
        y = If(c) <then_branch = a () => (float t) { t = Gather(x, j) },
                   else_branch = b () => (float t) { t = Gather(x, two) }>""",
    "branch that always fails": """c = Equal(i, two)
        y = If(c) <then_branch = a () => (float t) { t = Gather(x, nine) },
                   else_branch = b () => (float t) { t = Gather(x, two) }>""",
    "loop": """n = Add(i, three) y = Loop(n, , zero) <body = b (int64 k, bool c, float s) => (bool d, float t) {
        d = Identity(c) e = Gather(x, k) t = Add(s, e) }>""",
    "loop that always fails": """n = Div(i, two)
        y = Loop(n, , zero) <body = b (int64 k, bool c, float s) => (bool d, float t) {
        d = Identity(c) t = Gather(x, nine) }>""",
    "loop that a bad index would never end": """
        y = Loop(, yes, zero) <body = b (int64 k, bool c, float s) => (bool d, float t) {
        j = Mul(i, i) t = Gather(x, j) found = Greater(t, zero) d = Not(found) }>""",
    "branch in a scan": """y = Scan(zero, x) <num_scan_inputs = 1, body = b (float s, float e) => (float t) {
        c = Greater(s, zero) j = Add(i, i)
        t = If(c) <then_branch = a () => (float u) { u = Gather(x, j) },
                   else_branch = b () => (float u) { u = Identity(e) }> }>""",
}


def outcome(graph, feeds, mode):
    try:
        return npulab.run(graph, feeds, mode)["y"].item()
    except npulab.ExecutionError as error:
        return str(error)


@pytest.mark.parametrize("name", BODIES)
def test_jit_mode_fails_where_step_mode_does_and_nowhere_else(name):
    constants = "int64 two = {2}, int64 three = {3}, int64 nine = {9}, float zero = {0}, bool yes = {1}"
    graph = npulab.load(parse(17, f"g (float[4] x, int64 i) => (float y) <{constants}> {{ {BODIES[name]} }}"))
    step, jit = ([outcome(graph, {"x": X, "i": i}, mode) for i in (1, 2, 9, 0)] for mode in ("step", "jit"))
    assert jit == step and isinstance(step[0], float) and isinstance(step[1], str)


def test_a_taken_branch_that_does_not_fit_the_shapes_fails():
    text = """g (float[n] x, bool c) => (float y) <int64[1] first = {0}> {
        y = If(c) <then_branch = a () => (float t) { t = Squeeze(x, first) },
                   else_branch = b () => (float t) { t = ReduceSum<keepdims = 0>(x) }> }"""
    graph = npulab.load(parse(17, text))
    assert outcome(graph, {"x": X, "c": False}, "jit") == 10
    assert "cannot squeeze" in outcome(graph, {"x": X, "c": True}, "jit")


def test_to_jax_raises_when_it_can_and_otherwise_gives_nan():
    b = npulab.GraphBuilder()
    x, index = b.input("x", "float32", (4,)), b.op("Mul", b.input("i", "int64", ()), 2**40)
    positive = b.op("Greater", picked := b.op("Gather", x, index), 0.0)
    function = npulab.to_jax(b.build(y=b.op("Where", positive, x, b.op("Neg", x)), picked=picked, positive=positive))

    def total(x, i):
        return function(x, i)["y"].sum()

    for eager in (total, jax.grad(total)):
        with pytest.raises(npulab.ExecutionError, match=f"Gather.*index {2**40} is out of range"):
            eager(X, 1)
    for traced, right in ((total, 10), (jax.grad(total), 1)):
        good, bad = jax.jit(jax.vmap(traced, (None, 0)))(X, np.arange(2))
        assert np.all(good == right) and np.isnan(bad).all()
    flags = jax.jit(jax.vmap(lambda i: function(X, i)["positive"]))
    assert flags(np.zeros(2, int)).all()
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=f"index {2**40} is out of range"):
        flags(np.arange(2)).block_until_ready()
