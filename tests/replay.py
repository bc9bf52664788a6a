"""Small models from text, and onnxruntime as the judge of a counterexample."""

import re

import numpy as np
import onnx.parser
import onnxruntime
from onnxruntime.capi import onnxruntime_pybind11_state as state

import npulab

REJECTIONS = state.Fail, state.InvalidArgument, state.RuntimeException


def _session(proto):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(proto.SerializeToString(), options)


def _run(session, feeds):
    optional = [value.name for value in session.get_overridable_initializers() if value.name in feeds]
    return session.run(
        None, {name: np.asarray(feeds[name]) for name in [v.name for v in session.get_inputs()] + optional}
    )


def oracle(proto, feeds):
    return _run(_session(proto), feeds)


def replays(before, after, feeds):
    """Whether onnxruntime runs the first model, and the second rejects the inputs or is over 16 rounding units away.

    A model that does not load confirms nothing, so that raises.
    """
    expected, second = oracle(before, feeds), _session(after)
    try:
        actual = _run(second, feeds)
    except REJECTIONS:
        return True
    return len(expected) != len(actual) or not all(map(_agree, expected, actual))


def _agree(a, b):
    if (a.dtype, a.shape) != (b.dtype, b.shape):
        return False
    if a.dtype.kind != "f":
        return np.array_equal(a, b)
    unit = 16 * float(np.finfo(a.dtype).eps) * float(np.abs(a[np.isfinite(a)]).max(initial=0))
    return np.allclose(a.astype(float), b.astype(float), rtol=0, atol=unit, equal_nan=True)


def sketch(signature, body):
    """A model in which `$1.5`, `$1.5d`, `$2` and `$[0,1]` are float, double and int64 constants, and W a weight."""
    constants = {}

    def declare(match):
        text, name = match[1], f"k{len(constants)}"
        kind = "double" if text.endswith("d") else "float" if re.search("[.e]", text) else "int64"
        kind += f"[{text.count(',') + 1}]" if text.startswith("[") else ""
        constants[name] = f"{kind} {name} = {{{text.strip('[]d')}}}"
        return name

    body = re.sub(r"\$(\[[^]]*]|[-0-9.ed]+)", declare, body)
    if re.search(r"\bW\b", body):
        weight = np.random.default_rng(0).standard_normal(64).astype(np.float32)
        constants["W"] = f"float[8,8] W = {{{', '.join(map(str, weight))}}}"
    declared = f"<{', '.join(constants.values())}>" if constants else ""
    return onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : 20]> g {signature} {declared} {{ {body} }}')


def graph(signature, body):
    return npulab.load(sketch(signature, body))
