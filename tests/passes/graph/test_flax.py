"""Norms, GELU, Softmax and BatchNorm as JAX spells them, against the modules themselves."""

import jax
import numpy as np
import pytest
from flax import nnx

import npulab
from npulab.frontends.jax import from_flax, from_jax

X = np.random.default_rng(0).standard_normal((2, 5, 6, 8)).astype(np.float32)


def trained(module):
    """Fresh scales are 1 and fresh biases 0, which would hide a wrong fold."""
    rng = np.random.default_rng(1)
    state = nnx.state(module, (nnx.Param, nnx.BatchStat))
    nnx.update(module, jax.tree.map(lambda x: rng.uniform(0.5, 1.5, x.shape).astype(x.dtype), state))
    return module


def assert_leaves(graph, expected, ops):
    after = npulab.optimize(graph, check=False).graph
    assert [node.op for node in after.nodes] == ops, str(after)
    (actual,) = npulab.run(after, {after.inputs[0].name: X}).values()
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-5 * np.abs(expected).max())


@pytest.mark.parametrize(
    ("make", "ops"),
    [
        (lambda rngs: nnx.LayerNorm(8, rngs=rngs), ["LayerNormalization"]),
        (lambda rngs: nnx.LayerNorm(8, use_fast_variance=False, rngs=rngs), ["LayerNormalization"]),
        (lambda rngs: nnx.LayerNorm(8, use_scale=False, use_bias=False, rngs=rngs), ["LayerNormalization"]),
        (lambda rngs: nnx.LayerNorm(8, reduction_axes=(2, 3), rngs=rngs), ["LayerNormalization"]),
        (lambda rngs: nnx.RMSNorm(8, rngs=rngs), ["RMSNormalization"]),
        (
            lambda rngs: nnx.Sequential(
                nnx.Conv(8, 4, (3, 3), rngs=rngs),
                nnx.BatchNorm(4, use_running_average=True, rngs=rngs),
                nnx.relu,
                nnx.Conv(4, 4, (1, 1), rngs=rngs),
            ),
            ["Transpose", "Conv", "Relu", "Conv", "Transpose"],
        ),
    ],
)
def test_modules(make, ops):
    module = trained(make(nnx.Rngs(0)))
    assert_leaves(from_flax(module, X), module(X), ops)


@pytest.mark.parametrize(
    ("function", "op"),
    [
        (jax.nn.gelu, "Gelu"),
        (lambda x: jax.nn.gelu(x, approximate=False), "Gelu"),
        (jax.nn.softmax, "Softmax"),
        (lambda x: jax.nn.softmax(x, axis=1), "Softmax"),
        (jax.nn.log_softmax, "LogSoftmax"),
    ],
)
def test_functions(function, op):
    assert_leaves(from_jax(function, X), function(X), [op])
