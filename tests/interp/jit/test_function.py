"""`to_jax` under JAX's transformations, against finite differences and NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import npulab
from npulab.demos import demo
from npulab.interp import to_jax

RNG = np.random.default_rng(0)


@pytest.mark.parametrize(("name", "shape"), [("cnn", (1, 3, 32, 32)), ("transformer", (1, 32, 64))])
def test_gradients_of_inputs_and_weights_match_finite_differences(name, shape):
    graph, x = demo(name), RNG.normal(size=shape).astype("float32")
    function, (output,), (given,) = to_jax(graph), graph.outputs, graph.inputs

    def loss(x, weights):
        return jnp.sum(function(x, weights=weights)[output.name] ** 2)

    def exact(x):
        return np.sum(npulab.run(graph, {given.name: x}, wide=True)[output.name] ** 2)

    value, (by_x, by_weight) = jax.jit(jax.value_and_grad(loss, (0, 1)))(x, function.weights)
    np.testing.assert_allclose(value, exact(x), 1e-4)
    step = (np.sign(by_x) * 2**-13).astype("float32")
    np.testing.assert_allclose(np.sum(by_x * step), (exact(x + step) - exact(x - step)) / 2, 0.02)
    last = "head.bias" if name == "cnn" else "mlp.down.bias"
    y = npulab.run(graph, {given.name: x})[output.name]
    np.testing.assert_allclose(by_weight[last], 2 * y.reshape(-1, y.shape[-1]).sum(0), 1e-3, 1e-4)
    assert by_weight.keys() == function.weights.keys() and all(np.any(each) for each in by_weight.values())


def lookup():
    """An index that passes through numbers far past 32 bits on its way into a table."""
    b, table = npulab.GraphBuilder("lookup"), np.arange(14, dtype="float32").reshape(7, 2)
    ids, x = b.input("ids", "int64", ("n",)), b.input("x", "float32", ("n", 2))
    large = b.op("Add", b.op("Mul", ids, 2**40), np.array([2**35 + 1] * 3))
    rows = b.op("Gather", b.constant(table, name="table"), b.op("Mod", large, 7))
    picked = b.op("GatherElements", b.op("Mul", rows, x), b.op("ArgMax", x, axis=1), axis=1)
    y = b.op("Mul", picked, b.op("Cast", b.op("ReduceSum", b.op("CumSum", ids, 0)), to="float32"))
    return to_jax(b.build(y=y, large=large)), table


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("inner", [lambda f: f, jax.jit], ids=["plain", "jit"])
def test_int64_stays_right_under_every_transformation(inner):
    (function, table), ids = lookup(), np.array([[1, 2, 3], [4, 0, 6]])
    x = RNG.normal(size=(2, 3, 2)).astype("float32")
    large = ids * 2**40 + 2**35 + 1
    slope = table[large % 7] * (x == x.max(2, keepdims=True)) * ids.cumsum(1).sum(1)[:, None, None]
    for mapped in (jax.vmap(inner(function)), jax.jit(jax.vmap(inner(function)))):
        results = mapped(ids, x)
        np.testing.assert_array_equal(np.asarray(results["large"]), large)
        np.testing.assert_allclose(results["y"], (slope * x).sum(2, keepdims=True), 1e-6)
    gradient = jax.grad(inner(lambda x, ids: function({"x": x, "ids": ids})["y"].sum()))
    np.testing.assert_allclose(gradient(x[0], ids[0]), slope[0], 1e-6)
    np.testing.assert_allclose(jax.jit(jax.vmap(gradient))(x, ids), slope, 1e-6)
    by_table = jax.grad(inner(lambda weights: function(ids[0], x[0], weights=weights)["y"].sum()))(function.weights)
    np.testing.assert_allclose((by_table["table"] * table).sum(), (slope * x)[0].sum(), 1e-5)
    assert not jax.config.jax_enable_x64


def test_wrong_arguments_are_named():
    (function, _), ids, x = lookup(), np.arange(3), np.ones((3, 2), "float32")
    for args, weights, message in [
        ((ids,), None, "takes 2 inputs"),
        ((x, x), None, "'ids' must be int64"),
        ((ids[:2], x), None, "dimension n is 2"),
        ((ids, x), {"tabel": x}, "no weight named 'tabel'"),
        ((ids, x), {"table": x}, r"has shape \[7, 2\]"),
    ]:
        with pytest.raises(npulab.InputError, match=message):
            function(*args, weights=weights)


def test_an_input_that_decides_a_shape_must_be_concrete():
    b = npulab.GraphBuilder()
    function = to_jax(b.build(y=b.op("Reshape", b.input("x", "float32", (6,)), b.input("shape", "int64", (2,)))))
    assert jax.jit(lambda x: function(x, np.array([2, 3])))(jnp.ones(6))["y"].shape == (2, 3)
    with pytest.raises(npulab.InputError, match="decides a shape"):
        jax.jit(function)(jnp.ones(6), np.array([2, 3]))
