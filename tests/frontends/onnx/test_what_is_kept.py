"""A model that is loaded, rewritten and saved still says what its file said."""

import numpy as np
import onnx
import pytest
from onnx_oracle import parse, session

import npulab
from npulab.frontends.onnx import to_onnx

COOLED = """g (float[n, 4] x, float heat) => (float[n, 4] y) <float heat = {1}> { t = Div(x, heat) y = Softmax(t) }"""
X = np.arange(4, dtype="f")[None]


def through_passes(model):
    result = to_onnx(npulab.optimize(npulab.load(model)).graph)
    onnx.checker.check_model(result, full_check=True)
    return result


@pytest.mark.parametrize("feeds", [{"x": X}, {"x": X, "heat": np.array(0.5, "f")}])
def test_an_input_with_a_default_value_can_be_fed_or_left_out(feeds):
    source = parse(17, COOLED)
    (expected,) = session(source).run(None, feeds)
    np.testing.assert_array_equal(session(through_passes(source)).run(None, feeds)[0], expected)
    for mode in ("step", "jit"):
        np.testing.assert_allclose(npulab.run(npulab.load(source), feeds, mode)["y"], expected, 1e-6)
    np.testing.assert_allclose(npulab.to_jax(npulab.load(source))(*feeds.values())["y"], expected, 1e-6)


def test_the_checker_tries_default_values_and_others():
    graph = npulab.load(parse(17, COOLED))
    ignoring = npulab.load(parse(17, COOLED.replace("Div(x, heat)", "Identity(x)")))
    assert npulab.check(graph, ignoring).counterexample["heat"] != 1
    assert "default value" in npulab.check(graph, npulab.load(parse(17, COOLED.replace("{1}", "{2}")))).reason


def test_default_values_are_frozen_on_request_and_before_ir_version_4():
    graph = npulab.load(source := parse(17, COOLED))
    assert "--freeze-defaults" in str(npulab.optimize(graph, check=False))
    assert [node.op for node in npulab.optimize(npulab.load(source, freeze_defaults=True)).graph.nodes] == ["Softmax"]
    source.ir_version = 3
    assert [value.name for value in npulab.load(source).inputs] == ["x"]


def test_a_default_shape_is_priced_and_checked():
    text = """g (float[2, 8] x, int64[2] s) => (float[?, ?] y) <int64[2] s = {4, 4}> {
      r = Reshape(x, s) i = Identity(r) y = Exp(i) }"""
    result = npulab.optimize(npulab.load(parse(17, text)), strict=True)
    assert npulab.estimate(result.graph).graph.outputs[0].shape == (4, 4)


def test_annotations_stay_on_whatever_survives():
    text = """g (float[n, 4] x, bool c) => (float[n, 4] y) <float[4] w = {1, 2, 3, 4}, float scale = {0.5}> {
      [drop] i = Identity(x) [keep] m = Mul(i, w)
      y = If(c) <then_branch = t () => (float[n, 4] u) { [inner] u = Neg(m) },
        else_branch = e () => (float[n, 4] v) { v = Abs(m) }> }"""
    graph = (source := parse(21, text)).graph
    graph.value_info.append(onnx.helper.make_tensor_value_info("m", 1, None))
    inner = graph.node[2].attribute[0].g.node[0]
    holders = graph, graph.node[1], graph.input[0], graph.output[0], graph.initializer[0], graph.value_info[-1], inner
    for number, holder in enumerate(holders):
        holder.doc_string = f"doc {number}"
        holder.metadata_props.add(key=f"key {number}", value="")
    graph.node[0].doc_string = "dropped"
    graph.input[0].type.denotation, graph.input[0].type.tensor_type.shape.dim[0].denotation = "IMAGE", "DATA_BATCH"
    for name in ("m", "i"):
        graph.quantization_annotation.add(tensor_name=name).quant_parameter_tensor_names.add(key="S", value="scale")
    result = through_passes(source)
    content = result.SerializeToString()
    assert all(content.count(f"{kind} {at}".encode()) == 1 for kind in ("doc", "key") for at in range(len(holders)))
    assert b"dropped" not in content and result.graph.input == graph.input and result.ir_version == source.ir_version
    assert list(result.graph.quantization_annotation) == graph.quantization_annotation[:1]
    assert "scale" in [tensor.name for tensor in result.graph.initializer]


def test_an_output_that_is_listed_twice_keeps_its_name():
    result = through_passes(parse(17, "g (float[2] x) => (float[2] y, float[2] y) { y = Relu(x) }"))
    assert ([info.name for info in result.graph.output], len(result.graph.node)) == (["y", "y"], 1)


def test_a_body_keeps_the_constants_that_shape_inference_reads():
    text = """g (float[1, 1, 4, 4] x, int64 n) => (float[?, ?, ?, ?, ?] y) <bool go = {1}> {
      y = Loop(n, go) <body = b (int64 i, bool c) => (bool d, float[?, ?, ?, ?] o)
        <float[0] none = {}, int64[4] sizes = {1, 1, 2, 2}> { d = Identity(c) o = Resize(x, none, none, sizes) }> }"""
    assert through_passes(parse(11, text)).graph.node[0].attribute[0].g.initializer


def test_a_folded_layer_and_a_constant_keep_their_doc_strings():
    text = """g (float[1, 1, 2] x) => (float[1, 1, 2] y) <float[1, 1, 1] w = {2}, float k = {3}> {
      [conv] c = Conv(x, w) [scale] m = Mul(c, k) p = Constant<value = float[2] {1, 2}>() y = Pow(m, p) }"""
    source = parse(17, text)
    source.graph.node[0].doc_string, source.graph.node[2].doc_string = "the layer", "the powers"
    graph = through_passes(source).graph
    assert [(node.op_type, node.doc_string) for node in graph.node] == [("Conv", "the layer"), ("Pow", "")]
    assert "the powers" in [tensor.doc_string for tensor in graph.initializer]
