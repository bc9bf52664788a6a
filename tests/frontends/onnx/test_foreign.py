"""Functions that stay nodes, and ops that nobody has defined."""

import numpy as np
import onnx
import pytest
from onnx_oracle import assert_agree, parse, random_feeds, round_trip, session

import npulab
from npulab.frontends.onnx import contrib, to_onnx
from npulab.ir import OPS

FUNCTIONS = """g (float[n, 4] x) => (float[n, 4] y) {
  a = local.Twice<slope = 0.5>(x) i = Identity(a) y = local.Twice(i) }
<domain: "local", opset_import: ["" : 17, "local" : 1], doc_string: "twice">
Twice <slope: float = 0.25> (v) => (w) { u = local.Leaky<slope: float = @slope>(v) w = Add(u, u) }
<domain: "local", opset_import: ["" : 17]>
Leaky <slope> (v) => (w) { w = LeakyRelu<alpha: float = @slope>(v) }"""


@pytest.fixture(autouse=True)
def without_onnxruntimes_ops(monkeypatch):
    """So that there are ops which nobody has defined here, and which onnxruntime still runs."""
    for op in [op for op in OPS if contrib.defines(op) and not contrib.is_standard(op)]:
        monkeypatch.delitem(OPS, op)


def optimized(model, **options):
    result = npulab.optimize(npulab.load(model), strict=True, **options)
    return to_onnx(result.graph)


def test_a_models_functions_stay_nodes_and_go_back_as_they_came():
    source = parse(17, FUNCTIONS)
    graph, _ = round_trip(source, {"x": np.float32([[-1, 2, -3, 4]])}, modes=("step", "jit"))
    assert [(node.op, node.attrs.get("slope")) for node in graph.nodes[::2]] == [
        ("local.Twice", 0.5),
        ("local.Twice", 0.25),
    ]
    saved = optimized(source)
    assert sorted(saved.functions, key=str) == sorted(source.functions, key=str) and len(saved.graph.node) == 2


def test_in_another_opset_they_are_written_anew():
    source, feeds = parse(17, FUNCTIONS), {"x": np.float32([[-1, 2, -3, 4]])}
    onnx.checker.check_model(saved := optimized(source, opset=16), full_check=True)
    assert_agree(session(saved).run(None, feeds), session(source).run(None, feeds))


def test_two_models_may_mean_different_things_by_one_name():
    first, second = (npulab.load(parse(17, text)) for text in (FUNCTIONS, FUNCTIONS.replace("Add(u, u)", "Mul(u, u)")))
    location = npulab.check(first, second).location
    assert (location.node, location.op) == ("a", "local.Twice")


@pytest.mark.parametrize(
    "text",
    [
        "(float[1, 4, 5, 8] q, float[1, 2, 5, 8] k) => (float[1, 4, 5, 8] y) { y = Attention<is_causal = 1>(q, k, k) }",
        "(float[1, 2, 5, 8] q, float[1, 5, 4] c) => (float[1, 2, 5, 8] y) { y = RotaryEmbedding(q, c, c) }",
    ],
)
def test_what_an_npu_runs_as_one_kernel_stays_one_node(text):
    graph, _ = round_trip(source := parse(23, f"g {text}"), modes=("step", "jit"))
    (before,), (after,) = source.graph.node, optimized(source).graph.node
    assert (after.op_type, after.attribute) == (before.op_type, before.attribute)
    assert [kernel.op for kernel in npulab.estimate(graph).kernels] == [before.op_type]
    feeds = random_feeds(graph)
    assert_agree(
        session(optimized(source, passes="inline-functions")).run(None, feeds), session(source).run(None, feeds)
    )


def vendor(text, opset=17):
    model = parse(opset, text)
    model.opset_import.add(domain="com.microsoft", version=1)
    return model


def test_an_undefined_op_is_shown_costed_rewritten_and_saved_but_not_run():
    source = vendor("""g (float[n, 8] x) => (float[n, 8] y) {
      i = Identity(x) t = com.microsoft.QuickGelu<alpha = 1.5>(i) a = Neg(t) b = Neg(a) y = Tanh(b) }""")
    graph, feeds = npulab.load(source), {"x": np.ones((2, 8), "f")}
    assert "com.microsoft.QuickGelu(%i, alpha=1.5)" in str(graph)
    assert npulab.estimate(graph, shapes={"x": (2, 8)}).kernels[0].trust.level == "guessed"
    saved = optimized(source)
    assert [node.op_type for node in saved.graph.node] == ["QuickGelu", "Tanh"]
    assert_agree(session(saved).run(None, feeds), session(source).run(None, feeds))
    with pytest.raises(npulab.UnsupportedError, match=r"op com\.microsoft\.QuickGelu"):
        npulab.run(graph, feeds)


def test_its_dtype_is_found_from_its_readers():
    text = "g (float[4] x) => (float[4] y) { i, m = local.Pick(x) g = Gather(x, i) y = Where(m, g, x) }"
    assert [value.dtype.name for value in npulab.load(parse(17, text)).nodes[0].outputs] == ["int64", "bool"]


def test_no_rewrite_leans_on_a_guessed_dtype():
    source = vendor("""g (float[2] x, float s, uint8 z) => (float[2] y) {
      q = com.microsoft.QuantizeLinear(x, s, z) t = Transpose(q) y = Cast<to = 1>(t) }""")
    feeds = {"x": np.float32([1, 2]), "s": np.array(0.5, "f"), "z": np.array(3, "uint8")}
    assert_agree(session(optimized(source)).run(None, feeds), session(source).run(None, feeds))


def test_random_draws_are_carried_along_and_never_merged():
    text = "g (float[64] x) => (float[64] y) { a = RandomNormalLike(x) b = RandomNormalLike(x) y = Sub(a, b) }"
    assert npulab.load(source := parse(17, text)).values["a"].shape == (64,)
    assert session(optimized(source)).run(None, {"x": np.zeros(64, "f")})[0].any()


def test_attributes_and_absent_outputs_of_an_undefined_op_survive(tmp_path):
    source = parse(17, "g (float[2] x) => (float[2] y) { y = Relu(x) }")
    node = onnx.helper.make_node("Blob", ["x", ""], ["", "y"], "blob", domain="local", code=b"\xff\x00", sizes=[1, 2])
    node.attribute.append(onnx.helper.make_attribute("none", [], attr_type=onnx.AttributeProto.FLOATS))
    source.graph.node[0].CopyFrom(node)
    npulab.save(npulab.load(source), tmp_path / "m.npug")
    assert to_onnx(npulab.load(tmp_path / "m.npug")).graph.node[0] == node


def test_opaque_nodes_that_give_other_results_are_not_equivalent():
    text = (
        "g (float[2, 8] x, float[8] g) => (float[2, 1] y) {{ o, {} = com.microsoft.SkipLayerNormalization(x, x, g) }}"
    )
    mean, deviation = (npulab.load(vendor(text.format(outputs))) for outputs in ("y", '"", y'))
    assert npulab.check(mean, deviation).status == "inconclusive"


def test_a_change_that_rests_on_a_guessed_dtype_is_not_equivalent():
    text = (
        "g (uint8[4] x, float s) => (float[4] y) {{ d = com.microsoft.DequantizeLinear(x, s) {} y = Cast<to = 1>(u) }}"
    )
    cut, whole = (npulab.load(vendor(text.format(node))) for node in ("u = Cast<to = 2>(d)", "u = Identity(d)"))
    assert npulab.check(cut, whole).status == "inconclusive"


def test_a_guess_is_remembered_behind_a_branch():
    branch = "{0}_branch = b () => ({0}_d) {{ {0}_d = com.microsoft.DequantizeLinear(x, s) }}"
    source = vendor(f"""g (uint8[4] x, float s, bool c) => (float[4] y) {{
      d = If(c) <{branch.format("then")}, {branch.format("else")}> u = Cast<to = 2>(d) y = Cast<to = 1>(u) }}""")
    feeds = {"x": np.uint8([1, 3, 5, 7]), "s": np.array(0.5, "f"), "c": np.array(True)}
    assert_agree(session(optimized(source)).run(None, feeds), session(source).run(None, feeds))


def test_a_stale_size_behind_an_opaque_node_is_not_folded():
    source = vendor("g (float[n, 8] x) => (int64[2] y) <float[1, 8] t> { t = com.microsoft.Gelu(x) y = Shape(t) }")
    assert session(optimized(source)).run(None, {"x": np.ones((4, 8), "f")})[0].tolist() == [4, 8]


def test_a_runtimes_op_under_a_later_name_of_onnx_is_opaque():
    source = parse(
        12, "g (float[2, 8] x, float[8] g) => (float[2, 8] y) { i = Identity(x) y = LayerNormalization(i, g) }"
    )
    feeds = random_feeds(npulab.load(source))
    assert_agree(session(optimized(source)).run(None, feeds), session(source).run(None, feeds))


def test_text_keeps_a_functions_default_attributes(tmp_path):
    npulab.save(npulab.load(source := parse(17, FUNCTIONS)), tmp_path / "m.onnxtxt")
    feeds = {"x": np.float32([[-1, 2, -3, 4]])}
    assert_agree(npulab.run(npulab.load(tmp_path / "m.onnxtxt"), feeds).values(), session(source).run(None, feeds))


def test_a_call_may_leave_out_its_last_result():
    round_trip(
        parse(
            17,
            """g (float[2] x) => (float[2] y) { y, "" = local.Both(x) }
    <domain: "local", opset_import: ["" : 17]> Both (v) => (a, b) { a = Neg(v) b = Abs(v) }""",
        )
    )
