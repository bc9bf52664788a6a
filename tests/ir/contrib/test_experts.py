import numpy as np
import onnxruntime
import pytest

import npulab
from npulab.ir.contrib.experts import EXPERTS

COUNT, HIDDEN, INNER, CHOICES = 5, 8, 6, 2
RANDOM = np.random.default_rng(0)
SHAPES = [(COUNT, HIDDEN, INNER), (COUNT, HIDDEN, INNER), (COUNT, INNER, HIDDEN)]
FEED = {
    "x": RANDOM.normal(size=(2, 3, HIDDEN)).astype("float32"),
    "chosen": RANDOM.integers(COUNT, size=(2, 3, CHOICES)),
    "shares": RANDOM.random((2, 3, CHOICES), "float32"),
}
FEED["x"][0, 0] = 0


def layer(*weights, **attrs):
    b = npulab.GraphBuilder()
    inputs = [b.input(name, array.dtype, ("batch", "length", array.shape[-1])) for name, array in FEED.items()]
    return b.build(y=b.op(EXPERTS, *inputs, *weights, **attrs))


def as_int8(row):
    step = np.abs(row).max() / 127
    return np.rint(row / step) * step if step else row


def token_by_token(gate, up, down, rounded):
    y = np.zeros_like(FEED["x"])
    for place in np.ndindex(FEED["chosen"].shape):
        x, expert = rounded(FEED["x"][place[:2]]), FEED["chosen"][place]
        opened = x @ gate[expert]
        y[place[:2]] += (
            FEED["shares"][place] * rounded(opened / (1 + np.exp(-opened)) * (x @ up[expert])) @ down[expert]
        )
    return y


@pytest.mark.parametrize(("dtype", "block_size"), [("float32", 0), ("int8", 0), ("int4", 2)])
def test_each_token_gets_the_weighted_sum_of_its_experts(dtype, block_size, tmp_path):
    real = stored = [RANDOM.integers(-7, 8, shape).astype("float32") for shape in SHAPES]
    scales = []
    if dtype != "float32":
        scales = [RANDOM.random((COUNT, k // (block_size or k), n), "float32") for _, k, n in SHAPES]
        real = [w * np.repeat(scale, w.shape[1] // scale.shape[1], 1) for w, scale in zip(stored, scales)]
    graph = layer(*(w.astype("int8").astype(dtype) for w in stored), *scales, block_size=block_size)
    assert graph.outputs[0].shape == graph.inputs[0].shape
    npulab.save(graph, path := tmp_path / "experts.onnx")
    assert [node.op for node in npulab.load(path).nodes] == [EXPERTS]
    expected = token_by_token(*real, as_int8 if dtype == "int8" else np.asarray)
    for y in npulab.run(graph, FEED)["y"], onnxruntime.InferenceSession(path).run(None, FEED)[0]:
        assert np.abs(y - expected).max() < 1e-5 * np.abs(expected).max()


def test_weights_of_other_experts_are_refused():
    gate, up, down = (np.zeros(shape, "float32") for shape in SHAPES)
    with pytest.raises(npulab.ShapeError, match="down"):
        layer(gate, up, down[:1])
