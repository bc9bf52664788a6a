"""Whole models go down to tiles, with every pass checked, and agree with Flax or onnxruntime."""

import jax
import numpy as np
import onnxruntime
import pytest
import real_models
from flax import nnx

import npulab
from npulab.interp.tile.observation import observe_tiles


class Mlp(nnx.Module):
    def __init__(self, width, hidden, rngs):
        bias = nnx.initializers.normal(0.5)
        self.up = nnx.Linear(width, hidden, bias_init=bias, rngs=rngs)
        self.down = nnx.Linear(hidden, width, bias_init=bias, rngs=rngs)

    def __call__(self, x):
        return self.down(jax.nn.gelu(self.up(x)))


class Block(nnx.Module):
    def __init__(self, width, heads, hidden, rngs):
        self.first, self.second = nnx.LayerNorm(width, rngs=rngs), nnx.LayerNorm(width, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(heads, width, decode=False, rngs=rngs)
        self.mlp = Mlp(width, hidden, rngs)

    def __call__(self, x):
        x = x + self.attention(self.first(x))
        return x + self.mlp(self.second(x))


def lowered(graph, tmp_path, **options):
    """The graph at the tile level, after a trip through a file."""
    result = npulab.optimize(graph, to="tile", **options)
    assert {step.verdict.status for step in result.steps} == {result.verdict.status} == {"equivalent"}
    npulab.save(result.graph, tmp_path / "tiled.npug")
    loaded = npulab.load(tmp_path / "tiled.npug")
    assert loaded.digest == result.graph.digest and loaded.level == "tile"
    return loaded


def tiled_share(graph, chip="910b2"):
    cost = npulab.estimate(graph, chip)
    return sum(kernel.latency_us for kernel in cost.kernels if kernel.op == "tile.Kernel") / cost.latency_us


@pytest.mark.parametrize(
    ("make", "shape", "chip"),
    [
        pytest.param(lambda rngs: Mlp(53, 211, rngs), (131, 53), "310p", id="mlp"),
        pytest.param(lambda rngs: Block(51, 3, 101, rngs), (2, 37, 51), "910b2", id="block"),
    ],
)
def test_a_flax_model_with_sizes_that_no_tile_divides(make, shape, chip, tmp_path):
    module, x = make(nnx.Rngs(0)), np.random.default_rng(0).normal(size=shape).astype(np.float32)
    graph = lowered(npulab.from_flax(module, x), tmp_path, chip=chip)
    feeds = {graph.inputs[0].name: x}
    np.testing.assert_allclose(*npulab.run(graph, feeds, mode="memory").values(), module(x), atol=2e-5)
    assert tiled_share(graph, chip) == pytest.approx(1)
    seen = observe_tiles(graph, feeds)
    for kernel in npulab.estimate(graph, chip).kernels:
        assert (seen[kernel.name].peak_bytes, seen[kernel.name].moved_bytes) == (kernel.peak_bytes, kernel.path_bytes)
        assert kernel.kind != "matmul" or any(kernel.cost.tails)


@pytest.mark.models
def test_minilm(tmp_path):
    path, feeds = real_models.path("minilm"), real_models.feeds("minilm", 1, 128)
    graph = lowered(npulab.load(path), tmp_path, shapes=real_models.shapes("minilm", 1, 128))
    expected = onnxruntime.InferenceSession(path).run(None, feeds)
    for ours, theirs in zip(npulab.run(graph, feeds, mode="memory").values(), expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4)
    assert tiled_share(graph) >= 0.9
