"""One-op cases, and the means to run each in npulab and in onnxruntime."""

from dataclasses import dataclass

import numpy as np
import onnx
import onnxruntime

import npulab
from npulab.ir import OPS

OPSET = 26
# onnxruntime has no kernel for the newest version of these, which only added dtypes.
OLDER_OPSETS = {"RoiAlign": 21}
rng = np.random.default_rng(0)


def floats(*shape, dtype=np.float32):
    return rng.standard_normal(shape).astype(dtype)


def integers(*shape, low=-9, high=10, dtype=np.int64):
    return rng.integers(low, high, shape).astype(dtype)


def flags(*shape):
    return np.asarray(rng.random(shape) < 0.5)


@dataclass
class Case:
    op: str
    inputs: list
    attrs: dict
    outputs: int
    expected: object  # a NumPy formula, for an op that onnxruntime lacks

    def __str__(self):
        shapes = ("-" if x is None else f"{x.dtype.name}{list(x.shape)}" for x in self.inputs)
        return f"{self.op}({', '.join([*shapes, *(f'{key}={value}' for key, value in self.attrs.items())])})"


def case(op, *inputs, outputs=1, expected=None, **attrs):
    """Python integers become int64, and Python floats float32."""

    def as_array(item):
        if item is None or isinstance(item, np.ndarray):
            return item
        array = np.asarray(item)
        return array.astype(np.float32) if array.dtype == np.float64 else array

    return Case(op, [as_array(item) for item in inputs], attrs, outputs, expected)


def session(nodes, feeds, outputs):
    """onnxruntime on the nodes as they stand. Shapes are left open, so that ONNX's own inference has no say."""
    inputs = [
        onnx.helper.make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(array.dtype), None)
        for name, array in feeds.items()
    ]
    graph = onnx.helper.make_graph(nodes, "case", inputs, [onnx.ValueInfoProto(name=name) for name in outputs])
    opset = min(OLDER_OPSETS.get(node.op_type, OPSET) for node in nodes)
    model = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", opset)], ir_version=13)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def onnx_node(op, inputs, outputs, attrs):
    tensors = {key: onnx.numpy_helper.from_array(item) for key, item in attrs.items() if isinstance(item, np.ndarray)}
    return onnx.helper.make_node(op, inputs, outputs, **attrs | tensors)


def expected_results(case):
    if case.expected:
        results = case.expected(*case.inputs)
        return [np.asarray(each) for each in (results if isinstance(results, tuple) else [results])]
    names = ["" if x is None else f"x{index}" for index, x in enumerate(case.inputs)]
    feeds = {name: x for name, x in zip(names, case.inputs) if name}
    outputs = [f"y{index}" for index in range(case.outputs)]
    return session([onnx_node(case.op, names, outputs, case.attrs)], feeds, outputs).run(None, feeds)


def graph_of(*cases):
    """One graph that holds every case, and its inputs. Operands that fix a shape are constants."""
    builder, feeds, outputs = npulab.GraphBuilder("cases"), {}, []
    for case in cases:
        operands = list(case.inputs)
        for index, x in enumerate(operands):
            if x is not None and index not in OPS[case.op].static:
                operands[index] = builder.input(f"x{len(feeds)}", x.dtype, x.shape)
                feeds[operands[index].name] = x
        outputs += builder.add(case.op, operands, case.attrs, outputs=case.outputs).outputs
    return builder.build(*outputs), feeds


def assert_agrees(actual, expected, case, signed_zeros=False):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), str(case)
    if "float" not in expected.dtype.name:
        np.testing.assert_array_equal(actual, expected, str(case))
        return
    tolerance = {8: 1e-9, 4: 2e-5, 2: 2e-3, 1: 0}[expected.itemsize]
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    np.testing.assert_allclose(actual, expected, tolerance, tolerance, err_msg=str(case))
    if signed_zeros:
        zeros = (actual == 0) & (expected == 0)
        np.testing.assert_array_equal(np.signbit(actual[zeros]), np.signbit(expected[zeros]), str(case))
