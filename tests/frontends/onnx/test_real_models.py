from pathlib import Path

import numpy as np
import onnx
import onnx.backend.test
import pytest
import real_models
from onnx_oracle import assert_agree, opset_of, session

import npulab
from npulab.interp import run_node, running
from npulab.ir import specialize

pytestmark = pytest.mark.models

SIZES = [(1, 16), (2, 23)]
LIGHT = sorted(Path(onnx.backend.test.__file__).parent.glob("data/light/*.onnx"))


def signature(path):
    model = onnx.load(path, load_external_data=False)
    return opset_of(model), [(info.name, info.type) for info in (*model.graph.input, *model.graph.output)]


@pytest.mark.parametrize("name", real_models.NAMES)
def test_every_value_has_a_shape(name):
    graph = npulab.load(real_models.path(name))
    assert [value for value in graph.values.values() if value.shape is None or None in value.shape] == []
    fixed = specialize(graph, real_models.shapes(name, 2, 23))
    assert [value for value in fixed.values.values() if not value.type.is_static] == []


@pytest.mark.parametrize("name", real_models.NAMES)
def test_runs_and_exports_as_onnxruntime_runs_the_original(name, tmp_path):
    source, target = real_models.path(name), tmp_path / "out.onnx"
    graph = npulab.load(source)
    npulab.save(graph, target)
    onnx.checker.check_model(target)
    assert signature(target) == signature(source)
    original, copy = session(source), session(target)
    for size in SIZES:
        feeds = real_models.feeds(name, *size)
        expected = original.run(None, feeds)
        assert_agree(copy.run(None, feeds), expected)
        if "quantized" not in name:
            assert_agree(npulab.run(graph, feeds).values(), expected)
    target.unlink()


@pytest.mark.parametrize("size", SIZES)
def test_quantized_minilm_agrees_node_by_node(size):
    """One flipped quantum moves its output by percents, so each node gets onnxruntime's own operands."""
    model = onnx.load(real_models.path("minilm_quantized"))
    graph = npulab.load(model)
    names = list(graph.producers)
    del model.graph.output[:]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    feeds = real_models.feeds("minilm_quantized", *size)
    values = feeds | dict(zip(names, session(model).run(names, feeds)))
    values |= {name: value.data for name, value in graph.constants.items()}
    with running():
        for node in graph.nodes:
            results = run_node(node, [value and values[value.name] for value in node.inputs])
            for value, got in zip(node.outputs, results):
                if value.dtype.itemsize == 1:
                    np.testing.assert_allclose(got.astype(int), values[value.name].astype(int), 0, 1, err_msg=node.name)
                else:
                    assert_agree([got], [values[value.name]])


def with_random_weights(model):
    """As shipped, each weight is a ConstantOfShape, and the output is a constant."""
    rng = np.random.default_rng(0)
    given = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    # Scales below 1 keep the last Softmax from saturating, and variances must be positive.
    norms = [node for node in model.graph.node if node.op_type == "BatchNormalization"]
    floors = {node.input[1]: 0.5 for node in norms} | {node.input[4]: 1 for node in norms}
    for node in [node for node in model.graph.node if node.op_type == "ConstantOfShape"]:
        shape, name = given[node.input[0]], node.output[0]
        weight = rng.standard_normal(shape, np.float32) / np.float32(np.sqrt(shape[1:].prod() if len(shape) > 1 else 9))
        weight = floors[name] + np.abs(weight) if name in floors else weight
        model.graph.initializer.append(onnx.numpy_helper.from_array(weight, name))
        model.graph.node.remove(node)
    model.ir_version = 4
    return model


@pytest.mark.parametrize("path", LIGHT, ids=lambda path: path.stem)
def test_light_models(path, tmp_path):
    source, target = tmp_path / "in.onnx", tmp_path / "out.onnx"
    onnx.save(with_random_weights(onnx.load(path)), source)
    graph = npulab.load(source, freeze_defaults=True)  # their listed weights are default values in IR version 4
    assert all(value.type.is_static for value in graph.values.values())
    (image,) = graph.inputs
    feeds = {image.name: np.random.default_rng(1).standard_normal(image.shape, np.float32)}
    expected = session(source).run(None, feeds)
    assert np.count_nonzero(expected[0] > 1e-6) > 1 and expected[0].std() > 0
    assert_agree(npulab.run(graph, feeds).values(), expected)
    npulab.save(graph, target)
    onnx.checker.check_model(target)
    assert signature(target)[0] == 9
    assert_agree(session(target).run(None, feeds), expected)
    source.unlink()
    target.unlink()
