"""Holds ONNX import and export to onnxruntime."""

import numpy as np
import onnx
import onnx.parser
import onnxruntime

import npulab
from npulab.frontends.onnx import to_onnx


def parse(opset, text):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : {opset}, "local" : 1]>\n{text}')


def session(model):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    return onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])


def assert_agree(actual, expected):
    """Floats to within 1e-4 of the largest expected value, and all else exactly."""
    for got, want in zip(actual, expected, strict=True):
        assert (got.dtype, got.shape) == (want.dtype, want.shape)
        margin = 1e-4 * np.abs(want[np.isfinite(want)]).max(initial=0) if want.dtype.kind == "f" else 0
        np.testing.assert_allclose(got, want, rtol=0, atol=margin)


def random_feeds(graph, **sizes):
    rng = np.random.default_rng(0)
    shapes = {value.name: [sizes.get(size, size) for size in value.shape] for value in graph.inputs}
    return {value.name: np.asarray(rng.standard_normal(shapes[value.name]), value.dtype) for value in graph.inputs}


def round_trip(model, *feeds, modes=("step",)):
    """Check that the graph, and its export, compute what the model does. Gives both."""
    graph = npulab.load(model)
    npulab.verify(graph)
    exported = to_onnx(graph)
    onnx.checker.check_model(exported, full_check=True)
    original, copy, reloaded = session(model), session(exported), npulab.load(exported)
    for feed in feeds or [random_feeds(graph)]:
        expected = original.run(None, feed)
        assert_agree(copy.run(None, feed), expected)
        assert_agree(npulab.run(reloaded, feed).values(), expected)
        for mode in modes:
            assert_agree(npulab.run(graph, feed, mode).values(), expected)
        for value, array in zip(graph.outputs, expected):
            assert value.type.agrees_with(npulab.TensorType(array.dtype, array.shape))
    return graph, exported


def opset_of(model):
    return model.opset_import[0].version
