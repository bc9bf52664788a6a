"""ONNX's RotaryEmbedding as a record of the IR, against onnxruntime's kernel."""

import numpy as np
import onnxruntime
import pytest

import npulab
from npulab.frontends.onnx import to_onnx

SIZES = {"b": 2, "s": 3, "hidden": 16}


def built(x, wave, has_positions=False, **attrs):
    b = npulab.GraphBuilder()
    operands = [b.input(name, "float32", shape) for name, shape in (("x", x), ("cos", wave), ("sin", wave))]
    positions = b.input("positions", "int64", ("b", "s")) if has_positions else None
    return b.build(y=b.op("RotaryEmbedding", *operands, positions, **attrs))


@pytest.mark.parametrize(
    ("operands", "attrs"),
    [
        ([("b", 2, "s", 8), ("b", "s", 4)], {"interleaved": 1}),
        ([("b", "s", 16), (5, 2), True], {"num_heads": 2, "rotary_embedding_dim": 4}),
        ([("b", "s", "hidden"), ("b", "s", 4)], {"num_heads": 2}),
    ],
)
def test_it_is_saved_as_the_op_and_agrees_with_its_kernel(operands, attrs):
    model, random = to_onnx(graph := built(*operands, **attrs)), np.random.default_rng(0)
    assert [node.op_type for node in model.graph.node] == [node.op for node in npulab.load(model).nodes]
    assert graph.outputs[0].shape == graph.inputs[0].shape
    feeds = {
        value.name: random.uniform(0, 5, [SIZES.get(str(size), size) for size in value.shape]).astype(value.dtype)
        for value in graph.inputs
    }
    (expected,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)
    np.testing.assert_allclose(npulab.run(graph, feeds)["y"], expected, atol=1e-5)


def test_waves_of_another_width_are_refused():
    with pytest.raises(npulab.ShapeError, match="cos"):
        built(("b", 2, "s", 8), ("b", "s", 1))
