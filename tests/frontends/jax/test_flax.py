"""Flax modules against themselves, and their saved form against onnxruntime."""

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import onnxruntime
import pytest
from flax import linen as nn
from flax import nnx

import npulab
from npulab.files import save
from npulab.frontends.jax import from_flax

RNG = np.random.default_rng(0)
VECTORS, IMAGES = RNG.normal(size=(3, 8)).astype("float32"), RNG.normal(size=(2, 8, 8, 3)).astype("float32")
TOKENS = RNG.integers(0, 20, (2, 6))


class Mlp(nnx.Module):
    def __init__(self, rngs):
        self.layers = nnx.List([nnx.Linear(8, 16, rngs=rngs), nnx.Linear(16, 4, rngs=rngs)])
        self.dropout = nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, x):
        return self.layers[1](self.dropout(nnx.gelu(self.layers[0](x))))


class Cnn(nnx.Module):
    def __init__(self, rngs):
        self.conv, self.norm = nnx.Conv(3, 4, (3, 3), rngs=rngs), nnx.BatchNorm(4, rngs=rngs)
        self.second, self.head = (
            nnx.Conv(4, 6, (3, 3), 2, feature_group_count=2, rngs=rngs),
            nnx.Linear(6, 5, rngs=rngs),
        )

    def __call__(self, x):
        x = nnx.max_pool(nnx.relu(self.norm(self.conv(x))), (2, 2), (2, 2))
        return self.head(nnx.avg_pool(self.second(x), (2, 2), padding="SAME").mean((1, 2)))


class Block(nnx.Module):
    def __init__(self, rngs):
        self.embed, self.norm = nnx.Embed(20, 8, rngs=rngs), nnx.LayerNorm(8, rngs=rngs)
        self.attention, self.up = nnx.MultiHeadAttention(2, 8, decode=False, rngs=rngs), nnx.Linear(8, 8, rngs=rngs)

    def __call__(self, tokens):
        x = self.embed(tokens)
        x += self.attention(self.norm(x), mask=nnx.make_causal_mask(tokens))
        return self.embed.attend(x + nnx.gelu(self.up(x), approximate=False))


class LinenCnn(nn.Module):
    @nn.compact
    def __call__(self, x, train=True):
        x = nn.relu(nn.BatchNorm(use_running_average=not train)(nn.Conv(4, (3, 3), name="stem")(x)))
        x = nn.GroupNorm(2)(nn.ConvTranspose(4, (3, 3), (2, 2))(nn.max_pool(x, (3, 3), (2, 2), "SAME")))
        x = nn.Dropout(0.1, deterministic=not train)(nn.avg_pool(x, (2, 2), (2, 2)))
        return nn.log_softmax(nn.Dense(5)(x.reshape(len(x), -1)))


class LinenBlock(nn.Module):
    @nn.compact
    def __call__(self, tokens, train=True):
        x = nn.Embed(20, 8)(tokens) + nn.Embed(6, 8, name="positions")(jnp.arange(6))
        x += nn.MultiHeadDotProductAttention(2, name="attention")(nn.LayerNorm()(x), mask=nn.make_causal_mask(tokens))
        return nn.RNN(nn.GRUCell(4))(nn.silu(nn.Dense(8)(nn.RMSNorm()(x))))


def shaken(tree):
    """Biases start as 0 and variances as 1, which would hide mistakes."""
    return jax.tree.map(lambda a: np.asarray(a) + RNG.uniform(0.1, 0.3, a.shape).astype(a.dtype), tree)


def made(cls):
    module = cls(nnx.Rngs(0))
    nnx.update(module, shaken(nnx.state(module, (nnx.Param, nnx.BatchStat))))
    module.eval()
    return module


def agrees(graph, x, expected, path):
    feeds = {graph.inputs[0].name: x}
    for mode in ("step", "jit"):
        np.testing.assert_allclose(npulab.run(graph, feeds, mode)["output"], expected, 1e-4, 1e-5)
    save(graph, path)
    onnx.checker.check_model(path, full_check=True)
    np.testing.assert_allclose(onnxruntime.InferenceSession(path).run(None, feeds)[0], expected, 1e-4, 1e-5)


@pytest.mark.parametrize(
    ("cls", "x", "weight", "node", "fused"),
    [
        (Mlp, VECTORS, "layers.1.kernel", "layers.0/MatMul", {"Gelu"}),
        (Cnn, IMAGES, "norm.var", "second/Conv", {"Conv"}),
        (Block, TOKENS, "attention.query.bias", "attention.out/MatMul", {"Gelu", "LayerNormalization", "Attention"}),
    ],
)
def test_nnx(cls, x, weight, node, fused, tmp_path):
    module = made(cls)
    graph = from_flax(module, x)
    assert type(module) is cls and weight in graph.constants and graph.node(node)
    agrees(graph, x, expected := nnx.jit(cls.__call__)(module, x), tmp_path / "model.onnx")
    optimized = npulab.optimize(graph, check=False).graph
    ops = {node.op for node in optimized.nodes}
    assert fused <= ops and not ops & {"Sqrt", "Expand"}
    np.testing.assert_allclose(npulab.run(optimized, {graph.inputs[0].name: x})["output"], expected, 1e-4, 1e-5)


@pytest.mark.parametrize(
    ("module", "x", "weight", "node"),
    [
        (LinenCnn(), IMAGES, "BatchNorm_0.mean", "stem/Conv"),
        (LinenBlock(), TOKENS, "attention.key.kernel", "attention.key/MatMul"),
    ],
)
def test_linen(module, x, weight, node, tmp_path):
    shapes = jax.eval_shape(lambda: module.init(jax.random.key(0), x, train=False))
    variables = jax.tree.map(lambda leaf: RNG.normal(0, 0.4, leaf.shape).astype(leaf.dtype), shapes)
    variables["batch_stats"] = jax.tree.map(np.abs, variables.get("batch_stats", {}))
    graph = from_flax(module, x, variables=variables, train=False)
    assert weight in graph.constants and graph.node(node)
    agrees(graph, x, jax.jit(lambda v: module.apply(v, x, train=False))(variables), tmp_path / "model.onnx")


def test_a_cnn_is_transposed_once():
    assert [node.op for node in from_flax(made(Cnn), IMAGES).nodes].count("Transpose") == 1


def test_an_embedding_gives_nan_for_a_token_out_of_range(tmp_path):
    module, tokens = nnx.Embed(20, 8, rngs=nnx.Rngs(0)), np.int32([[3, 20, -20, -21, 19]])
    graph = from_flax(module, tokens)
    assert [node.op for node in graph.nodes] == ["Clip", "Gather", "Equal", "Reshape", "Where"]
    agrees(graph, tokens, module(tokens), tmp_path / "model.onnx")


def test_guards_leave_a_softmax_and_a_relu_alone():
    def function(x):
        scores = jax.nn.relu(x @ x.T + 1)
        powers = jnp.exp(scores - scores.max(1, keepdims=True))
        return scores, powers / powers.sum(1, keepdims=True), jax.vmap(jax.nn.log_softmax, 1)(scores)

    assert not {node.op for node in npulab.from_jax(function, VECTORS).nodes} & {"Abs", "IsNaN"}


def test_mistakes_are_named():
    with pytest.raises(npulab.UnsupportedError, match=r"module\.eval"):
        from_flax(Mlp(nnx.Rngs(0)), VECTORS)
    with pytest.raises(npulab.InputError, match="needs variables"):
        from_flax(nn.Dense(2), VECTORS)
    with pytest.raises(npulab.InputError, match="Flax cannot apply Dense"):
        from_flax(nn.Dense(2), VECTORS, variables={})
    with pytest.raises(npulab.InputError, match="try from_jax"):
        from_flax(jnp.sin, VECTORS)


def test_a_model_from_eval_shape_gives_the_same_graph_without_data():
    def make():
        rngs = nnx.Rngs(0)
        attention = nnx.MultiHeadAttention(2, 16, decode=False, rngs=rngs)
        return nnx.Sequential(nnx.Conv(4, 16, 3, rngs=rngs), nnx.LayerNorm(16, rngs=rngs), attention)

    x = jax.ShapeDtypeStruct((2, 5, 4), np.float32)
    bare, whole = (npulab.from_flax(model, x) for model in (nnx.eval_shape(make), make()))
    assert [node.op for node in bare.nodes] == [node.op for node in whole.nodes]
    assert bare.constants["layers.0.kernel"].type == whole.constants["layers.0.kernel"].type
    assert npulab.estimate(bare).latency_us == npulab.estimate(whole).latency_us
    assert len(npulab.optimize(bare, check=False).graph.nodes) < len(bare.nodes)
    with pytest.raises(npulab.InputError, match="needs the weights"):
        npulab.run(bare, {bare.inputs[0].name: np.zeros(x.shape, x.dtype)})
