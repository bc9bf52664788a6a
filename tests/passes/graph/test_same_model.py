"""What the default passes save is the same model: its results in onnxruntime, its opset and its size."""

import numpy as np
import onnx
import pytest
from onnx_oracle import opset_of, parse, session

import npulab
from npulab.frontends.onnx import to_onnx
from npulab.passes.graph import FoldConstants

RNG = np.random.default_rng(0)
NORM = "m = ReduceMean<axes = [-1]>(x) c = Sub(x, m) p = Mul(c, c) v = ReduceMean<axes = [-1]>(p) a = Add(v, e) "
NORM += "s = Sqrt(a) y = Div(c, s)"


def rand(*shape):
    return RNG.standard_normal(shape).astype("float32")


def model(text, opset=17, **weights):
    parsed = parse(opset, text)
    parsed.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(w), name) for name, w in weights.items())
    return parsed


def saved(source, **options):
    return to_onnx(npulab.optimize(npulab.load(source), check=False, **options).graph)


def ops(proto):
    return [node.op_type for node in proto.graph.node]


def assert_same_bits(source, **feeds):
    result = saved(source)
    for got, want in zip(session(result).run(None, feeds), session(source).run(None, feeds), strict=True):
        np.testing.assert_array_equal(got, want, strict=True)
    return result


def layer_norm(opset):
    return model(f"g (float[n, 8] x) => (float[n, 8] y) <float e = {{1e-5}}> {{ {NORM} }}", opset)


def test_the_opset_stays_and_the_result_says_what_a_later_one_would_fuse():
    result = npulab.optimize(npulab.load(layer_norm(13)), check=False)
    assert opset_of(to_onnx(result.graph)) == 13
    assert result.notes == ("kept opset 13; a later one would fuse 1 LayerNormalization (--opset 17)",)
    assert result.notes[0] in str(result)


@pytest.mark.parametrize("allowed, opset, fuses", [(11, 11, False), (16, 13, False), (17, 17, True), (23, 17, True)])
def test_an_opset_that_is_allowed_is_used_as_far_as_it_is_needed(allowed, opset, fuses):
    result, x = saved(layer_norm(13), opset=allowed), rand(3, 8)
    assert (opset_of(result), ops(result) == ["LayerNormalization"]) == (opset, fuses)
    np.testing.assert_allclose(session(result).run(None, {"x": x}), session(layer_norm(13)).run(None, {"x": x}), 1e-4)


def test_a_later_op_from_a_users_pass_is_not_saved_in_silence():
    class ToGelu(npulab.RewritePass):
        def rewrite(self, node, rw):
            return rw.op("Gelu", node.inputs[0]) if node.op == "Relu" else None

    source = model("g (float[2] x) => (float[2] y) { y = Relu(x) }", 13)
    with pytest.raises(npulab.InputError, match="needs opset 20, but the model is held to opset 13"):
        saved(source, passes=[ToGelu])
    assert opset_of(saved(source, passes=[ToGelu], opset=20)) == 20


def test_no_rewrite_needs_a_later_opset():
    text = """g (float[b, n, 4] x, float[m, k] z) => (float[?, ?, 4] y) <int64[1] four = {4}> {
      s = Shape(z) t = Concat<axis = 0>(s, four) y = Reshape(x, t) }"""
    assert opset_of(assert_same_bits(model(text, 11), x=rand(2, 3, 4), z=rand(3, 2))) == 11


JUMPS = {
    "ceil": "y = Ceil(d)",
    "cast": "k = Cast<to = 7>(d) y = Cast<to = 1>(k)",
    "comparison": "k = Greater(d, limit) y = Cast<to = 1>(k)",
    "further on": "n = Neg(d) t = Transpose(n) y = Floor(t)",
    "behind a product": "u = Unsqueeze(d, last) p = MatMul(u, one) s = Squeeze(p, last) y = Ceil(s)",
    "at a domain's edge": "s = Sub(limit, d) y = Sqrt(s)",
    "as an exponent": "n = Neg(one) s = Squeeze(n) y = Pow(s, d)",
    "in a branch": """y = If(go) <then_branch = t () => (float[n] u) { u = Ceil(d) },
        else_branch = e () => (float[n] w) { w = Neg(d) }>""",
}


@pytest.mark.parametrize("jump", JUMPS.values(), ids=JUMPS)
def test_floats_that_feed_a_discontinuous_op_keep_their_bits(jump):
    text = f"""g (float[n] x, bool go) => (float[n] y) <float a = {{3}}, float b = {{10}}, float limit = {{15}},
      int64[1] last = {{-1}}, float[1, 1] one = {{1}}> {{
      m = Mul(x, a) d = Div(m, b) {jump} }}"""
    assert "Div" in ops(assert_same_bits(model(text), x=np.arange(999, dtype="f"), go=np.array(True)))


def test_a_branch_whose_result_feeds_a_discontinuous_op_keeps_its_bits():
    text = """g (float[n] x, bool go) => (float[n] y) <float a = {3}, float b = {10}> {
      d = If(go) <then_branch = t () => (float[n] u) { m = Mul(x, a) u = Div(m, b) },
        else_branch = e () => (float[n] w) { w = Neg(x) }>
      y = Ceil(d) }"""
    assert_same_bits(model(text), x=np.arange(999, dtype="f"), go=np.array(True))


def test_layers_before_an_argmax_are_folded_only_on_request():
    text = """g (float[2, 4] x) => (int64[2, 1] y) <float k = {0.3}> {
      a = MatMul(x, u) b = Mul(a, k) c = Relu(b) d = MatMul(c, v) e = Mul(d, k) y = ArgMax<axis = 1>(e) }"""
    source = model(text, u=rand(4, 4), v=rand(4, 4))
    result = npulab.optimize(npulab.load(source), check=False)
    assert ops(to_onnx(result.graph)) == ops(source) and "fold-affine left alone" in result.notes[0]
    assert ops(saved(source, regroup=True)) == ["MatMul", "Relu", "MatMul", "ArgMax"]


@pytest.mark.parametrize("tail", ["a = Add(p, tiny) y = Log(a)", "a = Add(p, huge) y = Sub(a, huge)"])
def test_a_guard_or_a_rounding_addend_stays_out_of_the_bias(tail):
    text = f"""g (float[1, 2] x) => (float[1, 2] y) <float[2] tiny = {{1e-9, 1e-9}}, float huge = {{12582912}}> {{
      p = Gemm(x, w, b) {tail} }}"""
    assert_same_bits(model(text, w=np.eye(2, dtype="f"), b=np.float32([1, 1])), x=np.float32([[-1, 0.3]]))


@pytest.mark.parametrize("opset", [9, 11])
def test_an_old_softmax_over_several_axes_stays_one_node(opset):
    source = model("g (float[n, c, ?] x) => (float[n, c, ?] y) { i = Identity(x) y = Softmax(i) }", opset)
    x = rand(2, 3, 4)
    assert ops(assert_same_bits(source, x=x)) == ["Softmax"]
    other = saved(source, opset=8)
    np.testing.assert_allclose(session(other).run(None, {"x": x}), session(source).run(None, {"x": x}), 1e-5)


DISPUTED = {
    "underflow": ("float", "float a = {1e-20}", "c = Mul(a, a)"),
    "subnormal operand": ("float", "float a = {1e-30}, float b = {1e-10}", "s = Mul(a, b) c = Sqrt(s)"),
    "float64 underflow": ("double", "double a = {1e-160}", "c = Mul(a, a)"),
    "NaN in a maximum": ("float", "float[3] a = {1, nan, 3}", "c = ReduceMax<keepdims = 0>(a)"),
    "cast out of range": ("int32", "float a = {3e9}", "c = Cast<to = 6>(a)"),
    "saturating sum": ("int32", "int32[2] a = {2000000000, 2000000000}", "c = ReduceSum<keepdims = 0>(a)"),
    "large power": ("int64", "int64 a = {3}, int64 b = {39}", "c = Pow(a, b)"),
    "Log before Floor": ("float", "float a = {8}, float b = {0.6931472}", "l = Log(a) q = Div(l, b) c = Floor(q)"),
    "a tail": ("float", "float a = {-20}", "s = Sigmoid(a) c = Log(s)"),
    "a range of floats": ("int64", "float a = {0.1}, float b = {1.1}", "r = Range(a, b, a) c = Size(r)"),
    "cancelling sum": ("float", "float[3] a = {1e8, 1, -1e8}", "c = ReduceSum<keepdims = 0>(a)"),
}  # fmt: skip


@pytest.mark.parametrize("dtype, constants, nodes", DISPUTED.values(), ids=DISPUTED)
def test_a_value_on_which_runtimes_disagree_is_not_folded(dtype, constants, nodes):
    source = model(f"g ({dtype} x) => ({dtype} y) <{constants}> {{ {nodes} y = Add(x, c) }}")
    assert len(ops(assert_same_bits(source, x=np.zeros((), {"float": "f"}.get(dtype, dtype))))) > 1


def test_ordinary_constants_are_folded():
    text = """g (float[2] x) => (float[2] y) <float[2] a = {2, 3}, int64[2] n = {4, 5}> {
      e = Exp(a) p = ReduceProd(n) f = Cast<to = 1>(p) c = Mul(e, f) y = Add(x, c) }"""
    assert ops(saved(model(text))) == ["Add"]


def test_random_draws_are_neither_merged_nor_called_equal():
    head = "g (float[64] x, bool t) => (float[64] y) <float r = {0.5}> { a = Dropout(x, r, t) "
    two, one = model(head + "b = Dropout(x, r, t) y = Sub(a, b) }"), model(head + "y = Sub(a, a) }")
    assert ops(to_onnx(npulab.optimize(npulab.load(two)).graph)).count("Dropout") == 2
    assert npulab.check(npulab.load(two), npulab.load(one)).status == "inconclusive"


LABELLED = {
    "size": "s = Shape(b) n = Gather(s, one) c = Cast<to = 1>(n) y = Div(a, c)",
    "difference": "s = Shape(b) t = Shape(a) d = Sub(s, t) n = Gather(d, one) c = Cast<to = 1>(n) y = Add(a, c)",
    "broadcast": "s = Shape(b) e = Expand(a, s) y = Neg(e)",
    "condition": """s = Shape(b) t = Shape(a) m = Gather(s, one) n = Gather(t, one) q = Equal(m, n)
        y = If(q) <then_branch = t () => (float[?, ?] u) { u = Neg(a) },
            else_branch = e () => (float[?, ?] w) { w = Abs(b) }>""",
}


@pytest.mark.parametrize("nodes", LABELLED.values(), ids=LABELLED)
def test_inputs_that_share_a_label_may_differ_in_size(nodes):
    source = model(f"g (float[1, seq] a, float[1, seq] b) => (float[?, ?] y) <int64 one = {{1}}> {{ {nodes} }}")
    result = assert_same_bits(source, a=rand(1, 1), b=rand(1, 5))
    assert result.graph.input == source.graph.input
    feeds = {"a": rand(1, 1), "b": rand(1, 5)}
    np.testing.assert_allclose(npulab.run(npulab.load(source), feeds)["y"], session(source).run(None, feeds)[0], 1e-6)


def test_passes_that_may_change_special_values_are_skipped_on_request():
    graph = npulab.load(model("g (float[4] x) => (float[4] y) <float z = {0}> { a = Add(x, z) y = Tanh(a) }"))
    result = npulab.optimize(graph, special_values=True)
    assert [node.op for node in result.graph.nodes] == ["Add", "Tanh"]
    assert next(step for step in result.steps if step.name == "add-zero").outcome == "skipped"


def layers(step, count=12):
    return " ".join(step.replace("#", str(at)).replace("@", str(at + 1)) for at in range(count))


W = rand(64, 64) / 8
GROWING = {
    "shared transpose": (layers("t# = Transpose(w) p# = MatMul(h#, t#) h@ = Tanh(p#)"), {"w": W}),
    "shared and scaled": (layers("p# = MatMul(h#, w) q# = Mul(p#, k) h@ = Tanh(q#)"), {"w": W, "k": rand(64)}),
    "tied": ("t = Transpose(w) p = MatMul(h0, w) h12 = MatMul(p, t)", {"w": W}),
    "narrow weights": (
        layers("f# = Cast<to = 1>(w#) p# = MatMul(h#, f#) h@ = Tanh(p#)"),
        {f"w{at}": RNG.integers(-2, 2, (64, 64), "int8") for at in range(12)},
    ),
    "fills": (layers("c# = ConstantOfShape<value = float[1] {@}>(s) h@ = MatMul(h#, c#)"), {"s": np.array([64, 64])}),
}


@pytest.mark.parametrize("nodes, weights", GROWING.values(), ids=GROWING)
def test_the_model_does_not_grow(nodes, weights):
    source, feeds = (
        model(f"g (float[1, 2, 64] h0) => (float[1, 2, 64] h12) {{ {nodes} }}", **weights),
        {"h0": rand(1, 2, 64)},
    )
    result = saved(source)
    assert result.ByteSize() < 1.05 * source.ByteSize() + 2**12
    np.testing.assert_allclose(session(result).run(None, feeds), session(source).run(None, feeds), 1e-3, 1e-3)


def test_a_shared_weight_is_still_transposed_or_cut_once():
    head = "g (float[1, 2, 64] h0) => (float[1, 2, ?] h12)"
    assert "Transpose" not in ops(saved(model(f"{head} {{ {GROWING['shared transpose'][0]} }}", w=W)))
    text = f"""{head} <int64[1] a = {{0}}, int64[1] b = {{64}}, int64[1] c = {{128}}> {{
      u = Slice(w, a, b) v = Slice(w, b, c) p = MatMul(h0, u) h12 = MatMul(p, v) }}"""
    assert ops(saved(model(text, w=rand(128, 64)))) == ["MatMul", "MatMul"]


def test_growth_that_is_allowed_is_one_budget_for_the_model():
    source = model(f"g (float[2, 64] h0) => (float[2, 64] h12) {{ {GROWING['fills'][0]} }}", s=np.array([64, 64]))
    assert ops(saved(source, passes=[FoldConstants(max_growth=3 * W.nbytes)])).count("ConstantOfShape") == 9


def test_a_norm_whose_pieces_are_read_elsewhere_is_not_fused():
    source = model(f"g (float[n, 8] x) => (float[n, 8] y, float[n, 1] s) <float e = {{1e-5}}> {{ {NORM} }}")
    assert "LayerNormalization" not in ops(saved(source))
    assert ops(saved(layer_norm(17))) == ["LayerNormalization"]


def test_a_level_that_is_not_reached_is_an_error():
    graph = npulab.load(
        model("g (float[8, 32] x, float[32, 16] w) => (float[8, 16] y) { m = MatMul(x, w) y = Tanh(m) }")
    )
    with pytest.raises(npulab.InconclusiveError, match="the tile level needs it"):
        npulab.optimize(graph, to="tile", budget=1e-6)
    with pytest.raises(npulab.InputError, match="stop at the graph level"):
        npulab.optimize(graph, ["dead-code"], to="device")
