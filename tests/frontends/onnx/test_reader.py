import subprocess
import sys

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import TensorProto, helper, numpy_helper
from onnx_oracle import opset_of, parse, random_feeds, round_trip

import npulab
from npulab.frontends.onnx import to_onnx
from npulab.ir import specialize
from npulab.ir.core import dtypes

CHAIN = "g (float[3] x) => (float[3] y) { a = Relu(x) b = Neg(a) c = Exp(x) y = Add(b, c) }"
FUNCTION = '<domain: "local", opset_import: ["" : 18, "local" : 1]>'


def test_unnamed_nodes_take_their_results_names_and_repeated_names_get_a_number():
    model = parse(18, CHAIN)
    model.graph.node[1].name = model.graph.node[2].name = "twin"
    model.graph.node[3].name = "twin_1"
    graph = npulab.load(model)
    assert [node.name for node in graph.nodes] == ["a", "twin", "twin_2", "twin_1"]
    assert [node.output.name for node in graph.nodes] == ["a", "b", "c", "y"]


def test_unsorted_nodes():
    model = parse(18, CHAIN)
    model.graph.node.reverse()
    graph, _ = round_trip(model)
    assert [node.name for node in graph.nodes] == ["c", "a", "b", "y"]


def test_an_initializer_that_an_old_file_had_to_list_as_an_input_is_a_weight():
    model = parse(9, "g (float[2] x, float[2] w) => (float[2] y) <float[2] w = {1, 2}> { y = Add(x, w) }")
    model.ir_version = 3
    graph, _ = round_trip(model)
    assert [value.name for value in graph.inputs] == ["x"]
    weight = graph.constants["w"].data
    assert not weight.flags.writeable and weight.ctypes.data % 64 == 0


def test_outputs_that_no_node_makes_keep_their_names():
    text = "g (float[2] x) => (float[2] x, float[2] w, int64 c) <float[2] w = {1, 2}> { c = Constant<value_int = 4>() }"
    _, exported = round_trip(parse(18, text))
    assert [info.name for info in exported.graph.output] == ["x", "w", "c"]


def test_absent_inputs_and_outputs():
    text = """g (float[2,3] x) => (float[2,3] y, float[2,1] inverse) <float top = {0.5}, float[3] s = {1, 2, 3}> {
      t = Clip(x, "", top)
      y, "", inverse = LayerNormalization(t, s, "")
    }"""
    round_trip(parse(18, text))


def test_stale_shapes_in_the_file_are_not_trusted():
    graph = npulab.load(parse(18, "g (float[n,3] x) => (float[1,3] y) <float[7] t> { t = Relu(x) y = Neg(t) }"))
    assert graph.values["t"].shape == graph.outputs[0].shape == ("n", 3)
    assert to_onnx(graph).graph.output[0].type == to_onnx(graph).graph.input[0].type


def test_the_header_and_declared_dimensions_survive_until_they_are_bound():
    model = parse(13, "g (float[n,3] x) => (float[twice,width] y) { y = Concat<axis = 0>(x, x) }")
    model.producer_name, model.doc_string, model.model_version = "maker", "About it.", 7
    helper.set_model_props(model, {"labels": "cat,dog"})
    graph = npulab.load(model)
    exported = to_onnx(graph)
    for field in ("producer_name", "doc_string", "model_version", "metadata_props"):
        assert getattr(exported, field) == getattr(model, field)
    assert exported.graph.output == model.graph.output
    assert to_onnx(specialize(graph, {"x": (2, 3)})).graph.output[0].type == helper.make_tensor_type_proto(1, (4, 3))


def test_negative_and_question_mark_sizes_are_unknown():
    model = parse(18, "g (float[1,a,b] x) => (float[] y) { y = Relu(x) }")
    first, second, _ = model.graph.input[0].type.tensor_type.shape.dim
    first.dim_value, second.dim_param = -1, "?"
    assert npulab.load(model).inputs[0].shape == (None, None, "b")


@pytest.mark.parametrize("dtype", dtypes.CODES, ids=str)
@pytest.mark.parametrize("external", [False, True])
def test_weights_of_every_dtype(dtype, external, tmp_path):
    array = (np.arange(1503) % 2).astype(dtype).reshape(3, 501)
    output = helper.make_tensor_value_info("w", dtypes.CODES[dtype], array.shape)
    graph = npulab.load(
        helper.make_model(helper.make_graph([], "g", [], [output], [numpy_helper.from_array(array, "w")]))
    )
    npulab.save(graph, tmp_path / "m.onnx", external_data=external)
    by_onnx = numpy_helper.to_array(onnx.load(tmp_path / "m.onnx").graph.initializer[0])
    for found in (by_onnx, npulab.load(tmp_path / "m.onnx").outputs[0].data):
        assert (found.dtype, found.shape, found.tobytes()) == (dtype, array.shape, array.tobytes())


@pytest.mark.parametrize("indices", [[1, 5], [[0, 1], [1, 2]]])
def test_sparse_initializers(indices):
    model = parse(18, "g (float[2,3] x) => (float[2,3] y) { y = Add(x, w) }")
    values = numpy_helper.from_array(np.array([4, 5], np.float32), "w")
    model.graph.sparse_initializer.add(values=values, indices=numpy_helper.from_array(np.array(indices)), dims=[2, 3])
    assert npulab.load(model).constants["w"].data.tolist() == [[0, 4, 0], [0, 0, 5]]


def test_local_functions_with_attributes_defaults_and_absent_inputs():
    text = f"""
    g (float[2,3] x) => (float[2,3] y, float[2,3] z) <float top = {{0.1}}> {{
      y = local.outer<slope = 0.3>(x, top)
      z = local.outer(x)
    }}
    {FUNCTION} outer <slope: float = 0.5> (a, most) => (b)
    {{ t = local.inner<alpha: float = @slope>(a) b = Clip(t, "", most) }}
    {FUNCTION} inner <alpha> (a) => (b) {{ b = LeakyRelu<alpha: float = @alpha>(a) }}
    """
    graph, _ = round_trip(parse(18, text))
    inlined = npulab.optimize(graph, ["inline-functions"]).graph
    assert [(node.name, node.attrs.get("alpha")) for node in inlined.nodes] == [
        *(("y/t", pytest.approx(0.3)), ("y", None), ("z/t", 0.5), ("z", None))
    ]


def test_an_op_that_the_ir_lacks_is_read_from_its_function_body():
    model = parse(18, "g (float[4,5] x) => (float[6,3] y) <int64[2] s = {6, 3}> { y = CenterCropPad(x, s) }")
    graph, exported = round_trip(model)
    assert len(graph.nodes) > 1 and opset_of(exported) == 18


def test_a_body_that_depends_on_its_operands_keeps_symbolic_sizes():
    text = """g (float[b,s,8] q, float[b,t,4] k, float[b,t,4] v) => (float[b,s,8] y) {
      y = Attention<q_num_heads = 2, kv_num_heads = 1>(q, k, v)
    }"""
    model = parse(23, text)
    feeds = [random_feeds(npulab.load(model), b=b, s=s, t=t) for b, s, t in ((1, 3, 3), (2, 4, 5))]
    graph, _ = round_trip(model, *feeds)
    assert graph.outputs[0].shape == ("b", "s", 8)


def test_everything_missing_is_named_at_once():
    text = f"""
    g (float[3] x, string[1] s, seq(float[2]) many) => (float[3] y) {{
      a = com.vendor.Secret(x)
      b = Foo(a)
      c = RandomNormalLike(x)
      d = local.f(c)
      y = If(d) <then_branch = t () => (float[3] r) {{ r = Bar(x) }},
                 else_branch = e () => (float[3] r) {{ r = Abs(x) }}>
    }}
    {FUNCTION} f (a) => (b) {{ b = Baz(a) }}"""
    with pytest.raises(npulab.UnsupportedError) as refusal:
        npulab.load(parse(18, text))
    ops = "Bar", "Baz", "Foo", "RandomNormalLike", "com.vendor.Secret"
    assert refusal.value.missing == ("element type string", *(f"op {op}" for op in ops), "sequence values")


@pytest.mark.parametrize(
    ("opset", "body", "message"),
    [
        (18, "y = Add(x, ghost)", "Add node 'y': it reads 'ghost', which nothing makes"),
        (18, "t = Relu(y) y = Neg(t)", "is on a cycle"),
        (18, "y = Relu(x) y = Neg(x)", "'y' has a second producer"),
        (18, "t = Relu(x)", "reads 'y', which nothing makes"),
        (18, "y = Add(x)", r"Add node 'y': input 1 \(B\) is missing"),
        (18, "y = Concat(x, x)", "the attribute 'axis' is missing"),
        (18, "y = Softmax<axis = 1.5>(x)", "the attribute 'axis' must be INT"),
        (18, "y = ReduceMean<axes = [0]>(x)", "no attribute 'axes' in opset 18"),
        (18, "y = Softmax<axis = 3>(x)", "Softmax node 'y': axis 3 is out of range"),
        (18, "y = Shape(x)", "declared float32, but comes out int64"),
        (6, "y = Add(x, x)", "op Add in opset 6"),
        (99, "y = Relu(x)", "opset 99"),
    ],
)
def test_broken_models_get_one_line(opset, body, message):
    with pytest.raises(npulab.NpulabError, match=message):
        npulab.load(parse(opset, f"g (float[3] x) => (float[3] y) {{ {body} }}"))


def test_a_small_file_cannot_ask_for_the_whole_machine():
    model = parse(18, CHAIN)
    model.graph.initializer.add(name="w", data_type=TensorProto.FLOAT, dims=[2**20, 2**20])
    doubling = [f"{FUNCTION} f{n} (a) => (b) {{ t = local.f{n + 1}(a) b = local.f{n + 1}(t) }}" for n in range(30)]
    bomb = parse(18, "g (float x) => (float y) { y = local.f0(x) }" + "\n".join(doubling))
    for each in (model, bomb, parse(18, CHAIN.replace("[3]", "[1000000,1000000]"))):
        with pytest.raises(npulab.LimitError, match="limit"):
            npulab.load(each)


def test_a_function_that_calls_itself():
    text = f"g (float x) => (float y) {{ y = local.f(x) }} {FUNCTION} f (a) => (b) {{ b = local.f(a) }}"
    with pytest.raises(npulab.GraphError, match="'f' calls itself"):
        npulab.load(parse(18, text))


SAMPLE = parse(
    11,
    """g (float[n,2,4,4] x, bool c) => (float[n,?] y) <float[2,2,1,1] w = {1, 2, 3, 4}, int64[2] s = {0, -1}> {
      a = Conv<strides = [1, 2]>(x, w)
      b = If(c) <then_branch = t () => (float[] r) { r = Softmax(a) }, else_branch = e () => (float[] r) { r = Abs(a) }>
      d = ReduceMean<axes = [1]>(b)
      y = Reshape(d, s)
    }""",
).SerializeToString()


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.integers(0, len(SAMPLE) - 1), st.integers(0, 255), st.booleans())
def test_a_damaged_file_loads_or_gets_one_line(tmp_path_factory, position, byte, cut):
    path = tmp_path_factory.getbasetemp() / "damaged.onnx"
    path.write_bytes(SAMPLE[:position] + (b"" if cut else bytes([byte]) + SAMPLE[position + 1 :]))
    try:
        graph = npulab.load(path)
    except npulab.NpulabError as error:
        assert len(str(error).splitlines()) == 1
    else:
        npulab.verify(graph)


def test_loading_and_saving_never_import_jax(tmp_path):
    (tmp_path / "m.onnx").write_bytes(SAMPLE)
    code = "import sys, npulab; npulab.save(npulab.load('m.onnx'), 'out.onnx'); assert 'jax' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
