"""onnxruntime's own ops in files, builders and passes. tests/ir/contrib holds what each computes."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import onnx
import pytest
from contrib_oracle import fed, model_of, weight
from onnx_oracle import assert_agree, opset_of, parse, random_feeds, session
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema

import npulab
from npulab.frontends.onnx import contrib, to_onnx
from npulab.ir import OPS
from npulab.support.workers import SENT_ALONG


def vendor(text, opset=14):
    model = parse(opset, text.replace("ms.", "com.microsoft."))
    model.opset_import.add(domain="com.microsoft", version=1)
    return model


BLOCK = """g (float[n, 3, 8] x, float[8] g) => (float[n, 3, 8] y) {
  i = Identity(x)
  [norm] a, "", "", s = ms.SkipLayerNormalization<epsilon = 1e-5>(i, x, g)
  b = SimplifiedLayerNormalization(a, g) c = LayerNormalization<axis = -1>(s, g)
  y = ms.BiasGelu(m, g) m = Mul(b, c) }"""


def assert_same_in_onnxruntime(saved, source):
    feeds = random_feeds(npulab.load(source), n=2)
    assert_agree(session(saved).run(None, feeds), session(source).run(None, feeds))


def test_operands_attributes_and_defaults_are_those_of_onnxruntimes_schemas():
    schemas = {(each.domain, each.name): each for each in get_all_operator_schema() if each.since_version == 1}
    for op in (op for op in OPS if contrib.defines(op) and not contrib.is_standard(op)):
        domain, _, name = op.removeprefix("ai.onnx").rpartition(".")
        schema, record = schemas[domain, name], OPS[op]
        needed = tuple(each.option.name == "Single" for each in schema.inputs if each.option.name != "Variadic")
        assert record.decomposition.needed == needed, op
        assert record.attributes.keys() - {"results"} == schema.attributes.keys(), op
        assert ("results" in record.attributes) == (len(schema.outputs) > 1), op
        for key, attribute in schema.attributes.items():
            assert record.attributes[key].kind.upper().replace("STR", "STRING") == attribute.type.name, (op, key)
            if (default := onnx.AttributeProto.FromString(attribute._default_value)).type:
                stated = onnx.helper.get_attribute_value(default)
                assert record.attributes[key].default == (stated.decode() if default.s else stated), (op, key)


def test_they_come_through_the_passes_and_a_stored_graph_as_they_were(tmp_path):
    npulab.save(npulab.optimize(npulab.load(source := vendor(BLOCK)), strict=True).graph, tmp_path / "m.npug")
    saved = to_onnx(npulab.load(tmp_path / "m.npug"))
    assert not saved.functions and opset_of(saved) == 14
    ours, theirs = ({(n.domain, n.op_type, *n.output, str(n.attribute)) for n in m.graph.node} for m in (saved, source))
    assert {node[1] for node in theirs - ours} == {"Identity"} and ours <= theirs
    assert_same_in_onnxruntime(saved, source)


@pytest.mark.parametrize("options", [{"opset": 23, "passes": "inline-functions"}, {"opset": 12}])
def test_they_can_be_dissolved_into_standard_ops_or_saved_in_another_opset(options):
    saved = to_onnx(npulab.optimize(npulab.load(source := vendor(BLOCK)), strict=True, **options).graph)
    if "passes" in options:
        onnx.checker.check_model(saved, full_check=True)
        assert not any(node.domain for node in saved.graph.node)
    assert_same_in_onnxruntime(saved, source)


@pytest.mark.parametrize("level", ["kernel", "tile"])
def test_they_are_lowered(level):
    source = vendor(BLOCK.replace("[n, ", "[2, "))
    feeds, lowered = random_feeds(graph := npulab.load(source)), npulab.optimize(graph, to=level, check=False).graph
    assert_agree(npulab.run(lowered, feeds).values(), session(source).run(None, feeds))


class Blunter(npulab.RewritePass):
    def rewrite(self, node, rw):
        if node.name == "norm" and node.attrs["epsilon"] < 0.1:
            return replace(node, attrs=node.attrs | {"epsilon": 0.5})


def test_a_pass_may_change_an_attribute_and_the_checker_finds_the_node():
    graph = npulab.load(vendor(BLOCK))
    changed = npulab.optimize(graph, [Blunter], check=False).graph
    assert_same_in_onnxruntime(to_onnx(changed), vendor(BLOCK.replace("1e-5", "0.5")))
    location = npulab.check(graph, changed).location
    assert (location.node, location.op) == ("norm", "com.microsoft.SkipLayerNormalization")


DECODER = """g (float[b, s, 32] q, float[b, s, 16] k, float[b, 1, p, 16] past, int64[b, t] mask) => (float[b, s, 32] y)
<int64[1] axes = {1}, int64 one = {1}> {
  ends = ReduceSum(mask, axes) l = Sub(ends, one) last = Cast<to = 6>(l)
  sizes = Shape(mask) t = Gather(sizes, one) total = Cast<to = 6>(t)
  y, keys, values = ms.GroupQueryAttention<num_heads = 2, kv_num_heads = 1>(q, k, k, past, past, last, total) }"""


def test_a_counterexample_to_a_decoder_has_lengths_that_onnxruntime_accepts():
    models = vendor(DECODER), vendor(DECODER.replace("= 1>", "= 1, local_window_size = 4>"))
    feeds = dict(npulab.check(*map(npulab.load, models)).counterexample)
    (before,), (after,) = (session(model).run(None, feeds) for model in models)
    assert np.abs(before - after).max() > 0.01


def test_a_builder_and_a_users_op_can_make_them():
    @npulab.define_op("test.contrib.Block")
    def block(b, x, gamma):
        return b.op("com.microsoft.QuickGelu", b.op("ai.onnx.LayerNormalization", x, gamma), alpha=2)

    b = npulab.GraphBuilder()
    x, gamma = b.input("x", "float32", (2, 3, 8)), b.input("gamma", "float32", (8,))
    y, total = b.op("com.microsoft.SkipLayerNormalization", x, block(b, x, gamma), gamma, results=(0, 3))
    saved, feeds = to_onnx(graph := b.build(y=y, total=total)), random_feeds(graph)
    assert list(saved.graph.node[-1].output) == ["y", "", "", "total"]
    assert [node.op_type for node in saved.functions[0].node][:2] == ["LayerNormalization", "QuickGelu"]
    assert_agree(npulab.run(graph, feeds).values(), session(saved).run(None, feeds))


def test_a_function_of_the_model_keeps_its_own_meaning():
    text = """g (float[2] x) => (float[2] y) { y = ms.Gelu(x) }
    <domain: "com.microsoft", opset_import: ["" : 14]> Gelu (v) => (w) { w = Neg(v) }"""
    graph = npulab.load(vendor(text))
    assert npulab.run(graph, {"x": np.float32([1, 2])})["y"].tolist() == [-1, -2] and to_onnx(graph).functions


def test_a_user_may_define_one_anew(monkeypatch):
    monkeypatch.setitem(OPS, name := "com.microsoft.Gelu", OPS[name])
    npulab.define_op(name)(lambda b, x: b.op("Neg", x))
    del SENT_ALONG[name]
    graph = npulab.load(vendor("g (float[2] x) => (float[2] y) { y = ms.Gelu(x) }"))
    assert npulab.run(graph, {"x": np.float32([1, 2])})["y"].tolist() == [-1, -2]


X, PAST, LENGTHS = fed("b s 8"), fed("b 2 p 4"), (fed("b", "int32"), fed("", "int32"))
PROJECTED, GROUPED = [X, weight("8 24"), weight("24")], {"num_heads": 2, "kv_num_heads": 2}
BNB = {"K": 8, "N": 8, "block_size": 16, "quant_type": 1}
BYTES = [fed("b 2 t t", "uint8"), np.float32(1), np.uint8(0), np.float32(1), np.uint8(0)]


@pytest.mark.parametrize(
    "op, operands, attrs, form",
    [
        ("Attention", PROJECTED, {"num_heads": 2, "do_rotary": 1}, "do_rotary"),
        ("Attention", PROJECTED, {"num_heads": 2, "past_present_share_buffer": 1}, "past_present_share_buffer"),
        ("Attention", [*PROJECTED, fed("b 1 t t", "int32")], {"num_heads": 2}, "a mask of rank 4"),
        ("MultiHeadAttention", [X, X, X, None, None, None, PAST, PAST], {"num_heads": 2}, "a past but no present"),
        ("GroupQueryAttention", [X, X, X, PAST, PAST, *LENGTHS], {**GROUPED, "k_quant_type": "PER_TENSOR"}, "a quant"),
        ("MatMulBnb4", [X, weight("32", "uint8"), weight("4")], {**BNB, "transB": 0}, "transB=0"),
        ("GroupQueryAttention", [X, X, X, PAST, PAST, *LENGTHS], {**GROUPED, "sliding_window_cache": 1}, "sliding"),
        ("FusedGemm", [fed("b 8"), weight("8 8")], {"activation": "ScaledTanh"}, "the activation 'ScaledTanh'"),
        ("QLinearAveragePool", BYTES, {"kernel_shape": [2, 2], "ceil_mode": 1, "count_include_pad": 1}, "both ceil"),
        ("Gelu", [X], {"from_a_later_release": 1}, "the attribute from_a_later_release"),
        ("Gelu", [X, X], {}, "2 inputs"),
    ],
)
def test_a_form_that_is_left_out_is_carried_along_and_named_when_it_is_run(op, operands, attrs, form):
    model, feeds = model_of(op, operands, attrs=attrs)
    graph = npulab.load(model)
    assert to_onnx(npulab.optimize(graph).graph).graph.node[0] == model.graph.node[0]
    with pytest.raises(npulab.UnsupportedError, match=f"op com.microsoft.{op} with {form}"):
        npulab.run(graph, feeds)


def test_no_body_is_made_for_a_guessed_dtype():
    graph = npulab.load(vendor("g (uint8[2] x) => (float[2] y) { t = local.Unknown(x) y = ms.Gelu(t) }"))
    assert graph.nodes[1].decomposition is None


@pytest.mark.parametrize(
    "op, operands, attrs, cause",
    [
        ("Attention", PROJECTED, {}, "'num_heads' is missing"),
        ("Attention", PROJECTED, {"num_heads": 3}, "8 features do not make 3 heads"),
        ("EmbedLayerNormalization", [fed("b s", "int32"), None, X], {}, r"input 3 \(positions\) is missing"),
        ("BiasGelu", [X, weight("5")], {}, "do not broadcast"),
        ("QuickGelu", [X], {"alpha": "steep"}, "'alpha' must be float"),
    ],
)
def test_a_bad_node_is_named(op, operands, attrs, cause):
    with pytest.raises(npulab.ShapeError, match=f"{op} node 'node': .*{cause}"):
        npulab.load(model_of(op, operands, attrs=attrs)[0])


def latency(op, *operands, precision=None, **attrs):
    b = npulab.GraphBuilder()
    inputs = [b.input(f"x{at}", *x) if isinstance(x, tuple) else b.constant(x) for at, x in enumerate(operands)]
    (kernel,) = npulab.estimate(b.build(b.op(op, *inputs, **attrs)), precision=precision).kernels
    return kernel


@pytest.mark.parametrize("precision", [None, "float16"])
def test_a_transpose_and_a_factor_cost_a_matmul_nothing(precision):
    square = ("float16", (1024, 1024))
    fused = latency("com.microsoft.FusedMatMul", square, square, transB=1, alpha=0.125, precision=precision)
    assert fused.latency_us == latency("MatMul", square, square).latency_us


def test_packed_weights_are_read_as_they_are_stored():
    row, weights, scales = ("float16", (1, 1024)), np.zeros((1024, 32, 16), "uint8"), np.ones((1024, 32), "float16")
    kernel = latency("com.microsoft.MatMulNBits", row, weights, scales, K=1024, N=1024, block_size=32)
    assert kernel.path_bytes["gm->ub"] == pytest.approx(weights.nbytes + scales.nbytes, rel=0.05)


def test_loading_and_costing_them_never_starts_jax(tmp_path):
    onnx.save(vendor(BLOCK), tmp_path / "m.onnx")
    script = "import sys, npulab; npulab.estimate(npulab.load('m.onnx'), shapes={'x': (2, 3, 8)}); print(*sys.modules)"
    assert "jax" not in subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True).split()
