"""Every op's gradient through `to_jax` with 64 bits off, against finite differences of a wide step run."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from onnx_oracle import parse
from op_cases import case, floats, graph_of
from op_families import FAMILIES, IMAGE

import npulab
from npulab.interp import run_steps

WINDOW = {"kernel_shape": [2, 3], "strides": [2, 1], "pads": [1, 0, 0, 1]}
CASES = FAMILIES | {
    "windows": [
        *(case(op, IMAGE, **WINDOW) for op in ("MaxPool", "AveragePool", "LpPool")),
        *(case(f"Global{kind}Pool", IMAGE) for kind in ("Max", "Average", "Lp")),
        *(case(op, IMAGE, floats(4, 2, 2, 3), floats(4), group=2, **WINDOW) for op in ("Conv", "ConvTranspose")),
        case("MaxUnpool", floats(1, 1, 2), [[[1, 2]]], kernel_shape=[2], strides=[2]),
    ]
}


def assert_gradients_are_right(graph, feeds, wrap):
    rng, function = np.random.default_rng(0), npulab.to_jax(graph)
    # Moved a little, so that no input sits on a tie or a step.
    start = {
        name: np.asarray(x * rng.uniform(1.001, 1.002, x.shape), "f") for name, x in feeds.items() if x.dtype == "f"
    }
    way = {name: np.asarray(rng.normal(size=x.shape), "f") for name, x in start.items()}
    names = [value.name for value in graph.outputs if value.dtype == "float32"]

    def outputs(moving):
        results = function(feeds | moving)
        return {name: results[name] for name in names}

    def exact(step):
        moved = {name: np.asarray(start[name].astype(float) + step * way[name].astype(float)) for name in start}
        return run_steps(graph, feeds | moved, wide=True)

    ahead, behind = exact(1e-7), exact(-1e-7)
    slopes = {name: (ahead[name] - behind[name]) / 2e-7 for name in names}
    pushed = wrap(lambda x, t: jax.jvp(outputs, [x], [t])[1])(start, way)
    weights = {name: np.asarray(rng.normal(size=slopes[name].shape), "f") for name in names}
    (pulled,) = wrap(lambda x, w: jax.vjp(outputs, x)[1](w))(start, weights)
    for node in graph.nodes:
        reads, writes = (
            [v.name for v in side if v.name in start or v.name in names] for side in (node.operands, node.outputs)
        )
        for name in writes:
            np.testing.assert_allclose(pushed[name], slopes[name], 1e-3, 1e-3, err_msg=repr(node))
        want = sum(np.sum(weights[name] * slopes[name]) for name in writes)
        got = sum(np.sum(np.asarray(pulled[name]) * way[name]) for name in reads)
        np.testing.assert_allclose(got, want, 1e-3, 1e-3, err_msg=repr(node))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("family", [name for name in CASES if name not in ("casts", "quantizers")])
def test_every_op_has_its_gradient(family):
    assert_gradients_are_right(*graph_of(*CASES[family]), jax.jit)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("inner", [lambda f: f, jax.jit], ids=["plain", "jit"])
def test_float64_and_loops_inside_a_graph_survive_every_transformation(inner):
    text = """
    g (float[3] x) => (float y) <int64 three = {3}, double large = {1e12}> {
      wide = Cast<to = 11>(x)
      last = Loop(three, , wide) <body = b (int64 i, bool c, double[3] s) => (bool d, double[3] t) {
        d = Identity(c)
        picked = Gather(wide, i)
        t = Add(s, picked)
      }>
      cubes = Mul(last, last)
      raised = Add(cubes, large)
      lowered = Sub(raised, large)
      total = ReduceSum<keepdims = 0>(lowered)
      y = Cast<to = 1>(total)
    }"""
    function, x = npulab.to_jax(npulab.load(parse(17, text))), floats(2, 3)
    ours, plain = inner(lambda x: function(x)["y"]), lambda x: jnp.sum((x + x.sum()) ** 2)
    for transform in (jax.grad, jax.jacfwd, jax.hessian, lambda f: jax.grad(jax.checkpoint(f))):
        np.testing.assert_allclose(transform(ours)(x[0]), transform(plain)(x[0]), 1e-5)
    np.testing.assert_allclose(jax.grad(lambda x: jax.vmap(ours)(x).sum())(x), jax.vmap(jax.grad(plain))(x), 1e-5)


@pytest.mark.parametrize(
    ("each", "wanted"),
    [
        (case("Det", [[0.0, 1], [0, 2]]), [[[2, 0], [-1, 0]]]),
        (case("Pow", 3.0, 2.0), [6, 9 * np.log(3)]),
        (case("Pow", [-3.0, 0.0], [2, 0]), [[-6, 0]]),
        (case("ScatterElements", [2.0, 7.0], [0, 0, 1], [0.0, 3.0, 5.0], reduction="mul"), [[0, 5], [6, 0, 7]]),
    ],
    ids=str,
)
def test_gradients_where_a_kernel_takes_a_short_cut(each, wanted):
    graph, feeds = graph_of(each)
    function, moving = npulab.to_jax(graph), {name: x for name, x in feeds.items() if x.dtype == "f"}
    found = jax.grad(lambda moving: function(feeds | moving)[graph.outputs[0].name].sum())(moving)
    for got, want in zip(found.values(), wanted, strict=True):
        np.testing.assert_allclose(got, want, 1e-6, 1e-6)
