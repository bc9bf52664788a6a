"""Load and save each of ONNX's node tests, and hold the saved model to onnx.checker and onnxruntime.

python benchmarks/onnx_round_trip.py

A saved model is judged by its results only where onnxruntime passes the original. Exits 1 if any is at fault.
"""

import collections
import sys
import warnings

import numpy as np
import onnx
import onnxruntime
from onnx.backend.test.case.node import collect_testcases

import npulab
from npulab.frontends.onnx import to_onnx

FAULTS = ("invalid", "fails in onnxruntime", "wrong")


def array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)


def agrees(actual, expected, case):
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return False
    if expected.dtype.kind in "iub":
        return np.array_equal(actual, expected)
    tolerance = max(case.rtol, 2**-9 if expected.dtype == np.float16 else 0)
    return np.allclose(actual, expected, tolerance, case.atol, equal_nan=True)


def in_onnxruntime(model, case):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    try:
        session = onnxruntime.InferenceSession(model.SerializeToString(), options)
        for inputs, outputs in case.data_sets:
            results = session.run(None, {info.name: array(each) for info, each in zip(case.model.graph.input, inputs)})
            if not all(agrees(actual, array(expected), case) for actual, expected in zip(results, outputs)):
                return "wrong"
    except Exception:
        return "fails in onnxruntime"
    return "valid, and agrees"


def outcome(case):
    try:
        saved = to_onnx(npulab.load(case.model))
    except npulab.UnsupportedError:
        return "refused"
    try:
        onnx.checker.check_model(saved, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError):
        return "invalid"
    result = in_onnxruntime(saved, case)
    if result in FAULTS and in_onnxruntime(case.model, case) in FAULTS:
        return "valid; onnxruntime fails the original too"
    return result


def main():
    warnings.simplefilter("ignore")
    onnxruntime.set_default_logger_severity(4)
    names = collections.defaultdict(list)
    for case in collect_testcases(None):
        names[outcome(case)].append(case.name)
    for result, cases in sorted(names.items()):
        print(f"{len(cases):5} {result}", *(cases if result in FAULTS else ()))
    return any(result in names for result in FAULTS)


if __name__ == "__main__":
    sys.exit(main())
