"""Holds one node of onnxruntime's own to onnxruntime."""

from typing import NamedTuple

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from onnx_oracle import session

import npulab
from npulab.frontends.onnx import to_onnx

# Few sizes, since each new shape is compiled anew. b texts of s tokens see p past ones, and so t in all.
SIZES = {"b": 2, "s": 3, "p": 2, "t": 5}


class Fed(NamedTuple):
    """An input of the model. A plain array is a constant."""

    array: np.ndarray
    shape: list


def _dims(text):
    return [int(size) if size.isdigit() else size for size in text.split()]


def weight(shape, dtype="float32"):
    sizes = [SIZES.get(size, size) for size in _dims(shape)]
    weight.draws += 1
    rng = np.random.default_rng(weight.draws)
    if np.dtype(dtype).kind == "f":
        return np.asarray(rng.standard_normal(sizes), dtype)
    return np.asarray(rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, sizes, dtype, endpoint=True))


weight.draws = 0


def fed(shape, dtype="float32", values=None):
    return Fed(weight(shape, dtype) if values is None else np.array(values, dtype), _dims(shape))


def case(op, *operands, outputs="y", label="", **attrs):
    """`outputs` has a letter for each result, and a dash for one that is left out."""
    places = "".join("-" if each is None else "x" for each in operands)
    name = " ".join(filter(None, [op, label, places, outputs, *(f"{key}={item}" for key, item in attrs.items())]))
    return pytest.param(model_of(op, operands, outputs, attrs), id=name)


def model_of(op, operands, outputs="y", attrs=None, opset=16):
    """A model of the one node, and its feeds. An op of the default domain starts with a dot."""
    names = ["" if each is None else f"x{index}" for index, each in enumerate(operands)]
    results = [letter.strip("-") for letter in outputs]
    domain = "" if op.startswith(".") else "com.microsoft"
    node = helper.make_node(op.lstrip("."), names, results, "node", domain=domain or None, **attrs or {})
    inputs = {name: each for name, each in zip(names, operands) if isinstance(each, Fed)}
    graph = helper.make_graph(
        [node],
        "g",
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(each.array.dtype), each.shape)
            for name, each in inputs.items()
        ],
        # Nothing else tells onnxruntime the dtype of an attention's scores, which the cases call q.
        [
            helper.make_tensor_value_info("q", 1, None) if n == "q" else onnx.ValueInfoProto(name=n)
            for n in results
            if n
        ],
        [
            numpy_helper.from_array(np.asarray(x), name)
            for name, x in zip(names, operands)
            if name and name not in inputs
        ],
    )
    imports = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=imports, ir_version=10), {k: v.array for k, v in inputs.items()}


def assert_close(actual, expected, steps=0):
    """`steps` is how far a quantized result may be off, as it is where a tie rounds the other way."""
    for got, want in zip(actual, expected, strict=True):
        assert (got.dtype, got.shape) == (want.dtype, want.shape)
        got, want, share = got.astype(float), want.astype(float), {"e": 4e-3, "f": 2e-5}.get(want.dtype.char)
        if share:
            np.testing.assert_allclose(got, want, share, share * np.abs(want[np.abs(want) < 1e3]).max(initial=0))
        else:
            np.testing.assert_allclose(got, want, 0, steps)
            assert np.mean(got != want) < 0.05


HELPERS = ("TransData", "CacheWrite", "RotaryEmbedding")


def assert_as_onnxruntime(model, feeds, expected=None, steps=0):
    """The node runs as in onnxruntime, has the right types, is one kernel, and is saved as it came."""
    expected = session(model).run(None, feeds) if expected is None else expected
    graph = npulab.load(model)
    assert_close(npulab.run(graph, feeds).values(), expected, steps)
    for value, array in zip(graph.outputs, expected):
        assert value.type.agrees_with(npulab.TensorType(array.dtype, array.shape))
    kernels = npulab.estimate(graph, shapes={name: array.shape for name, array in feeds.items()}).kernels
    assert [kernel.op for kernel in kernels if kernel.op == graph.nodes[0].op or kernel.op not in HELPERS] in (
        [graph.nodes[0].op],
        [],
    )
    saved = to_onnx(graph)
    assert not saved.functions and list(saved.opset_import) == list(model.opset_import)
    assert _plain(saved.graph.node[0]) == _plain(model.graph.node[0])
    return graph


def _plain(node):
    return node.domain, node.op_type, list(node.input), list(node.output), {each.name: each for each in node.attribute}
