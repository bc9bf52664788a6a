"""Traced functions against JAX itself. Each case gives many results, so that JAX compiles few programs."""

import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import pytest
from jax import lax

import npulab
from npulab.files import save
from npulab.frontends.jax import from_jax

RNG = np.random.default_rng(0)
X, INDEX = RNG.normal(size=(3, 4, 5)).astype("float32"), np.array([[2, -1, 0], [1, 1, -3]], "int32")
W = RNG.normal(size=(3, 2, 4)).astype("float32")


def arithmetic(x, i):
    return (
        *(f(x) for f in (jnp.expm1, jnp.cbrt, jnp.exp2, lax.erfc, jnp.round, jnp.isfinite, lax.stop_gradient)),
        *(f(x) for f in (jax.nn.softplus, jax.nn.elu, jax.nn.hard_swish, jax.nn.relu6, jax.nn.selu, jnp.sign)),
        *(
            jax.nn.leaky_relu(x, 0.3),
            x**3,
            x**-2,
            x**0,
            i**3,
            i // 2,
            i % 3,
            x % 0.7,
            lax.round(i / 2),
            jnp.clip(x, 0, 1),
        ),
        *(jnp.arctan2(x, x[0]), jnp.arctan2(i * 0.0, i * 1.0), i << 2, i >> 1, ~i & 5, (i > 0) < (i > -2), x != x),
        *(jnp.where(x > 0, x < 1, x < -1), lax.select_n(i % 3, i, -i, i * i), x.astype("int32"), jnp.zeros((2, 2)) + 1),
    )


def movement(x, i):
    return (
        *(x.T + x[:, 0, 0], x.T.reshape(10, 6), x[::-1, 1:3, ::2], x[None, :, None], jnp.broadcast_to(x[0, 0], (2, 5))),
        *(jnp.concatenate([x.T, x.T * 2], 1), jnp.stack([x, x], 2), *jnp.split(x.T, [2], 0), *jnp.unstack(i), x, x),
        *(jnp.tile(i, (2, 1)), jnp.pad(x, 1, "reflect"), lax.pad(x, 2.0, [(1, -1, 2), (0, 0, 0), (-1, 2, 1)])),
        *(jnp.roll(x, 2, 1), jnp.tril(x), jnp.repeat(x, 2, 1), jax.image.resize(x, (3, 8, 7), "linear")),
    )


def reductions(x, i):
    return (
        *(x.sum(), x.T.max(0), x.var((0, 2)), x.prod(1), (x > 1).any(1), (x > -1).all(0), x.T.argmin(1), i.sum(0)),
        *(x - x.mean(1, keepdims=True), x.mean(0).T * x[0].T, jax.nn.softmax(x, 1), jax.nn.logsumexp(x, 2)),
        *(x.T.cumsum(1), lax.cummax(x, 2, reverse=True), jnp.sort(x, 1), jnp.argsort(i), *lax.top_k(x, 2)),
        lax.reduce_window(x, np.inf, lax.min, (2, 2, 2), (1, 2, 1), "SAME"),
        lax.reduce_window(x, 0.0, lax.add, (1, 1, 2), (1, 1, 1), [(0, 0), (0, 0), (3, 1)], None, (1, 1, 2)),
    )


def products(x, i):
    def conv(*args, **kwargs):
        return lax.conv_general_dilated(x, W.transpose(2, 1, 0), *args, feature_group_count=2, **kwargs)

    return (
        *(x @ x[0].T, x[0, 0] @ x[0, 1], x[0] @ x[0, 0], W @ x, jnp.outer(x[0, 0], x[1, 1]), i @ i.T),
        *(jnp.einsum("abc,dbc->da", x, x), jnp.einsum("abc,ab->ca", x, x[..., 0]), jnp.tensordot(x[0], x[1, 0], 0)),
        jnp.einsum("abc,abd->bdac", x, x),
        jax.nn.dot_product_attention(x[None], x[None], x[None], is_causal=True),
        *(conv((2,), [(-1, 2)], rhs_dilation=(2,)), conv((2,), [(4, 5)], (2,)), conv((1,), [(-1, 0)], (3,))),
    )


def indexing(x, i):
    far, k = i * 3, i[0, 0]
    return (
        *(x[i], x[:, i], x[i, :, i], x[np.array([0, 2]), 1], x[k], jnp.take(x, far, 1, mode="clip")),
        *(
            jnp.take(x, far, 2, mode="fill", fill_value=7),
            jnp.take_along_axis(x[:2, :3, 0], i, 1),
            jax.nn.one_hot(i, 3),
        ),
        *(lax.dynamic_slice(x, (k, 1, k * 9), (2, 2, 3)), lax.dynamic_update_slice(x, x[:2, :, :2] * 2, (k, 0, 1))),
        jax.vmap(lambda row, at: lax.dynamic_slice(row, (at, at), (2, 3)))(x, i[0]),
        *(x.at[far].add(1.0), x.at[:, k].set(x[:, 0]), x.at[i[0], 1:3, i[1]].max(0.5), x.at[1].multiply(2)),
    )


def control(x, i):
    def step(carry, row):
        return carry * 0.5 + row @ x[0].T @ x[0], carry.sum()

    return (
        *(lax.cond(flag, lambda a: a.T + i[0], lambda a: a.T * W[:, 0, 0], x) for flag in (i[0, 0] > 0, i[0, 0] < 0)),
        *(lax.switch(k, [jnp.sin, jnp.cos, lambda a: a, lambda a: a * x], x) for k in (i[0, 0], i[0, 1], i[0, 0] * 9)),
        *lax.scan(step, x[0], x),
        *lax.scan(step, x[0], x, reverse=True),
        lax.fori_loop(0, 3, lambda k, a: a + x[k], x[0]),
        lax.while_loop(lambda a: a.sum() < x.size, lambda a: a + x * x, x),
        jax.checkpoint(jnp.tanh)(x),
        jax.grad(lambda a: jax.nn.relu(a @ a[0].T).mean())(x),
    )


def transformed_activations(x, i):
    functions = jax.nn.elu, jax.nn.hard_silu, jax.nn.leaky_relu, jax.nn.mish, jax.nn.soft_sign, jax.nn.softplus
    return (
        *(jax.vmap(f, axis)(x[:, :3, :3]) for f in functions for axis in (0, 1)),
        *(jax.grad(lambda a, f=f: f(a).sum())(x) for f in functions),
        *(jax.grad(f)(x[0, 0, 0]) for f in functions),
        *(jax.jvp(f, (x,), (x * x,))[1] for f in functions),
    )


def searches_and_empty_tensors(x, i):
    keys = jnp.where(x[0] > 1, jnp.nan, jnp.round(x[0])).ravel()
    return (
        *(jnp.searchsorted(jnp.sort(keys), -keys, side, method="compare_all") for side in ("left", "right")),
        *(jnp.searchsorted(jnp.sort(i[0]), i[1]), jnp.interp(x[1, 0], jnp.sort(x[0, 0]), x[2, 0])),
        *(x[:0].mean(0), jnp.sort(x[:0], 0)),
    )


@pytest.mark.parametrize(
    "function",
    [
        arithmetic,
        movement,
        reductions,
        products,
        indexing,
        control,
        transformed_activations,
        searches_and_empty_tensors,
    ],
)
def test_agrees_with_jax(function, tmp_path):
    graph, feeds, expected = from_jax(function, X, INDEX), {"x": X, "i": INDEX}, jax.jit(function)(X, INDEX)
    save(graph, tmp_path / "model.onnx")
    exported = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, feeds)
    for results in (npulab.run(graph, feeds).values(), npulab.run(graph, feeds, "jit").values(), exported):
        for number, (got, want) in enumerate(zip(results, expected, strict=True)):
            np.testing.assert_allclose(got, np.asarray(want), 1e-4, 1e-5, err_msg=f"result {number}", strict=True)


def test_arguments_and_results_name_the_inputs_and_outputs():
    def model(params, x, negate=False, *, mask):
        return {"y": (-x if negate else x) @ params["w"], "more": [mask, mask]}

    graph = from_jax(model, {"w": X[0].T}, jax.ShapeDtypeStruct((2, 5), "float32"), True, mask=np.arange(3))
    assert [(value.name, value.dtype) for value in graph.inputs] == [("params.w", "f"), ("x", "f"), ("mask", "int64")]
    assert [value.name for value in graph.outputs] == ["more.0", "more.1", "y"]


def test_every_unknown_primitive_is_named_at_once():
    def function(x):
        return lax.cond(x[0] > 0, lax.digamma, jnp.sin, lax.lgamma(x)), jnp.fft.fft(x).real

    with pytest.raises(npulab.UnsupportedError, match=r"digamma.*fft.*lgamma"):
        from_jax(function, X[0, 0])


def test_python_control_flow_on_an_input_is_explained():
    with pytest.raises(npulab.InputError, match="JAX cannot trace"):
        from_jax(lambda x: x if x > 0 else -x, 1.0)


def test_the_graph_keeps_its_own_copy_of_a_closed_over_array():
    weight = np.ones(5, "float32")
    graph = from_jax(lambda x: x * weight, X)
    weight[:] = 2
    np.testing.assert_array_equal(npulab.run(graph, {"x": X})["output"], X)


def test_an_activation_of_jax_is_one_op_but_its_namesake_is_not():
    @jax.jit
    def softplus(x):
        return -x

    def function(x):
        x = jax.nn.leaky_relu(jax.nn.elu(x), negative_slope=0.3)
        return softplus(jax.nn.softplus(jax.nn.soft_sign(jax.nn.mish(jax.nn.hard_swish(x)))))

    # A Clip takes the infinities away from Softsign, where JAX gives their limits.
    ops = [node.op for node in from_jax(function, X).nodes if node.op != "Clip"]
    assert ops == ["Elu", "LeakyRelu", "HardSwish", "Mish", "Softsign", "Softplus", "Neg"]


def test_an_example_of_the_wrong_shape_is_explained():
    with pytest.raises(npulab.InputError, match=r"JAX cannot trace lambda: .*\(5,\) and \(4,\)"):
        from_jax(lambda x: x @ np.ones((4, 4)), X)
