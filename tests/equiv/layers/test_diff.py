"""Errors agree with NumPy's and onnxruntime's, faults are blamed on their layers, and right rewrites on nothing."""

import json

import numpy as np
import onnx
import pandas
import pytest
from dumps import with_scaled_constant
from onnx import numpy_helper
from onnx_oracle import parse, session
from onnxruntime import quantization
from pictures import ODD_NAMES, Page, oddly_named

import npulab
from npulab.equiv.layers import tuning

rng = np.random.default_rng(0)
X = rng.standard_normal((24, 32), np.float32)
WEIGHTS = [rng.standard_normal((32, 32), np.float32) / 4 for _ in range(4)]
BIASES = [rng.standard_normal(32, np.float32) / 4 for _ in range(4)]
FEEDS = {"x": X}


def relative(expected, found):
    return np.linalg.norm(found.astype(float) - expected) / np.linalg.norm(expected.astype(float))


def blamed(found):
    return [row.reference_node for row in found.layers if row.added > 0.1]


def mlp(dtype="float32", weights=WEIGHTS, biases=BIASES, product=None, name="{}{}".format):
    b = npulab.GraphBuilder()
    h = b.input(name("x", ""), dtype, ("rows", 32))
    for at, (w, bias) in enumerate(zip(weights, biases)):
        h = product(b, h, w, at) if product else b.op("MatMul", h, w.astype(dtype), name=name("product", at))
        h = b.op("Relu", b.op("Add", h, bias.astype(dtype), name=name("biased", at)), name=name("active", at))
    return b.build(h)


def int8_mlp(fault=lambda at, codes, scale: (codes, scale), weights=WEIGHTS, biases=BIASES):
    """It shares no name with the reference."""

    def product(b, h, w, at):
        step = np.abs(w).max() / 127
        codes, step = fault(at, np.rint(w / step).astype(np.int8), step)
        q, scale, zero = b.op("DynamicQuantizeLinear", h)
        sums = b.op("Cast", b.op("MatMulInteger", q, codes, zero), to="float32")
        return b.op("Mul", sums, b.op("Mul", scale, np.float32(step)), name=f"rescale{at}")

    return mlp(weights=weights, biases=biases, product=product, name=lambda kind, at: f"n{kind[::-1]}{at}")


def changed(arrays, at, change):
    return [change(array) if place == at else array for place, array in enumerate(arrays)]


MLP = mlp()


def test_a_graph_is_no_distance_from_itself():
    found = npulab.diff(MLP, MLP, FEEDS)
    assert found.error == 0 and found.location is None and not found.random_inputs
    assert [(row.node, row.reference_node) for row in found.layers] == [(node.name,) * 2 for node in MLP.nodes]


def test_float16_inputs_and_outputs_give_numpys_errors():
    found = npulab.diff(MLP, mlp("float16", name=lambda kind, at: f"half {kind}{at}"), [FEEDS])
    rows, wide, half = {row.reference_node: row for row in found.layers}, X, X.astype("float16")

    def product(h, w):
        return (h.astype("float16").astype("float32") @ w.astype("float16").astype("float32")).astype("float16")

    for at, (w, bias) in enumerate(zip(WEIGHTS, BIASES)):
        row, own, wide, half = rows[f"product{at}"], product(wide, w), wide @ w, product(half, w)
        assert (row.added, row.error) == pytest.approx((relative(wide, own), relative(wide, half)), rel=0.02)
        assert (row.low, row.high) == pytest.approx((own.min(), own.max()), rel=1e-3)
        wide, half = np.maximum(wide + bias, 0), np.maximum(half + bias.astype("float16"), 0)
    assert found.error == pytest.approx(relative(wide, half), rel=0.02) and len(rows) == len(MLP.nodes)


FAULTS = {
    "doubled": lambda codes, step: (codes, 2 * step),
    "halved": lambda codes, step: (codes, step / 2),
    "a fifth more": lambda codes, step: (codes, 1.2 * step),
    "a hundredfold": lambda codes, step: (codes, 100 * step),
    "transposed": lambda codes, step: (codes.T.copy(), step),
    "negated": lambda codes, step: (codes, -step),
}


@pytest.mark.parametrize("layer", [0, 2, 3])
@pytest.mark.parametrize("fault", FAULTS)
def test_wrong_int8_weights_are_blamed_on_their_layer_alone(fault, layer):
    candidate = int8_mlp(lambda at, *weights: FAULTS[fault](*weights) if at == layer else weights)
    found = npulab.diff(MLP, candidate, FEEDS)
    assert blamed(found) == [found.location.before_node] and found.location.before_node[-1] == str(layer)
    assert {f"active{at}" for at in range(4)} <= {row.reference_node for row in found.layers}
    if fault == "doubled":
        assert found.location.node == f"rescale{layer}" and found.blamed.added == pytest.approx(1, abs=0.02)


def test_a_lost_bias_is_blamed_on_the_add():
    assert blamed(npulab.diff(MLP, mlp(biases=changed(BIASES, 1, np.zeros_like)), FEEDS)) == ["biased1"]


@pytest.mark.parametrize("build", [mlp, int8_mlp])
@pytest.mark.parametrize("factors", [np.float32(8), rng.uniform(0.5, 2, 32).astype("float32")], ids=["one", "each"])
@pytest.mark.parametrize("fault", [None, 3])
def test_a_factor_that_moved_to_the_next_layer_is_no_error(build, factors, fault):
    weights = changed(changed(WEIGHTS, 1, lambda w: w * factors), 2, lambda w: (w.T / factors).T)
    candidate = build(
        weights=changed(weights, fault, lambda w: 2 * w), biases=changed(BIASES, 1, lambda b: b * factors)
    )
    assert blamed(npulab.diff(MLP, candidate, FEEDS)) == ([] if fault is None else ["product3"])


def test_a_moved_factor_after_a_fault_does_not_take_the_blame():
    weights = [2 * WEIGHTS[0], 8 * WEIGHTS[1], WEIGHTS[2] / 8, WEIGHTS[3]]
    candidate = mlp(weights=weights, biases=changed(BIASES, 1, lambda bias: 8 * bias))
    assert blamed(npulab.diff(MLP, candidate, FEEDS)) == ["product0"]


def graph(body, signature="(float[24,32] x) => (float[24,32] y)"):
    return npulab.load(parse(20, f"g {signature} {{ {body} }}"))


SPELLINGS = {
    "softmax": (
        "t = Tanh(x) s = Softmax(t) y = Sqrt(s)",
        "t = Tanh(x) a = Constant<value_ints=[1]>() e = Exp(t) n = ReduceSum(e, a) s = Div(e, n) y = Sqrt(s)",
    ),
    "variance": (
        """a = Constant<value_ints=[1]>() m = ReduceMean(x, a) c = Sub(x, m) q = Mul(c, c) v = ReduceMean(q, a)
        y = Div(c, v)""",
        """a = Constant<value_ints=[1]>() m = ReduceMean(x, a) q = Mul(x, x) r = ReduceMean(q, a) n = Mul(m, m)
        v = Sub(r, n) c = Sub(x, m) y = Div(c, v)""",
    ),
    "shift": (
        "k = Constant<value_float=0.25>() u = Add(x, k) y = Softmax(u)",
        "k = Constant<value_float=0.5>() u = Add(x, k) y = Softmax(u)",
    ),
    "gelu": (
        "y = Gelu(x)",
        """r = Constant<value_float=0.70710678>() h = Constant<value_float=0.5>() o = Constant<value_float=1.0>()
        a = Mul(x, h) s = Mul(x, r) e = Erf(s) g = Add(e, o) y = Mul(a, g)""",
    ),
}


@pytest.mark.parametrize("way", [1, -1])
@pytest.mark.parametrize("name", SPELLINGS)
def test_another_spelling_adds_only_rounding(name, way):
    found = npulab.diff(*map(graph, SPELLINGS[name][::way]), FEEDS)
    assert max(row.added for row in found.layers) < 1e-5


def test_the_steps_of_a_fused_op_take_no_blame_beside_int8_noise():
    def gelus(spelled, product):
        b = npulab.GraphBuilder()
        h = b.input("x", "float32", X.shape)
        for at, w in enumerate(WEIGHTS):
            h = b.op("Sub", b.op("MatMul", h, product(at, w), name=f"product{at}"), 1.5)
            gate = b.op("Add", b.op("Erf", b.op("Div", h, 2**0.5)), 1.0)
            h = b.op("Mul", b.op("Mul", h, gate), 0.5) if spelled else b.op("Gelu", h)
        return b.build(h)

    coarse = gelus(True, lambda at, w: np.rint(w * 24) / (12 if at == 1 else 24))
    assert blamed(npulab.diff(gelus(False, lambda at, w: w), coarse, FEEDS)) == ["product1"]


def test_swapped_operands_are_blamed_on_their_node():
    graphs = (graph(f"a = Exp(x) b = Cos(x) d = Sub({pair}) y = Tanh(d)") for pair in ("a, b", "b, a"))
    assert npulab.diff(*graphs, FEEDS).location.value == "d"


def test_an_error_that_reaches_no_output_is_said_to_be_so():
    graphs = (graph(f"k = Constant<value_float={k}>() m = Mul(x, k) y = Sign(m)") for k in (1.0, 2.0))
    found = npulab.diff(*graphs, FEEDS)
    assert (found.error, found.location.value) == (0, "m") and "reaches the outputs" in found.notes[0]


def test_a_flip_that_makes_a_small_error_large_is_named_and_shown():
    def picking(weights):
        b = npulab.GraphBuilder()
        h = x = b.input("x", "float32", X.shape)
        for w in weights * 3:
            h = b.op("Add", h, b.op("MatMul", h, w / 8))
        _, best = b.add("TopK", [h, b.constant(np.array([16]))], {}, name="best").outputs
        return b.build(b.op("GatherElements", x, best, axis=1))

    found = npulab.diff(picking(WEIGHTS), picking([np.rint(w * 100) / 100 for w in WEIGHTS]), FEEDS)
    assert found.error > 10 * found.blamed.added
    assert "at best (TopK): a small error flips" in found.notes[0] and "\nbest " in str(found)
    assert not npulab.diff(MLP, int8_mlp(), FEEDS).notes


def test_values_match_in_another_layout():
    turned = graph(
        "t = Transpose(x) a = Tanh(t) k = Constant<value_float=1.5>() m = Mul(a, k) e = Exp(m) y = Transpose(e)"
    )
    found = npulab.diff(graph("a = Tanh(x) e = Exp(a) y = Identity(e)"), turned, FEEDS)
    assert found.location.value == "m" and found.blamed.added == pytest.approx(0.5)


def norm(dtype):
    b = npulab.GraphBuilder()
    x = b.op("Cast", b.input("x", "float32", X.shape), to=dtype)
    mean = b.op("ReduceMean", b.op("Mul", x, x, name="squares"), [1], name="mean")
    return b.build(b.op("Div", x, b.op("Sqrt", mean, name="root"), name="y"))


def test_an_overflow_is_blamed_where_it_begins():
    x = 400 * X
    found = npulab.diff(norm("float32"), norm("float16"), {"x": x})
    rows = {row.node: row for row in found.layers}
    assert found.error == 1 and found.location.node == "squares" and "float16 cannot hold" in found.blamed.note
    assert rows["squares"].overflow == pytest.approx(np.mean(x * x > 65520), abs=0.002)
    assert rows["mean"].added is None and rows["y"].added < 1e-3
    assert not found.notes and str(found).startswith("the output 'y' is 1.0e+00 off")
    assert json.loads(json.dumps(found.to_dict()))["location"]["node"] == "squares"


def test_the_share_that_underflows():
    x = 1e-3 * X
    row = next(row for row in npulab.diff(norm("float32"), norm("float16"), {"x": x}).layers if row.node == "squares")
    assert row.underflow == pytest.approx(np.mean(np.square(x.astype("float16")) == 0), abs=0.002) and row.underflow


def test_a_quantizers_clipping_is_counted():
    clipped = graph(
        """s = Constant<value_float=0.01>() z = Constant<value=int8 {0}>()
        q = QuantizeLinear(x, s, z) d = DequantizeLinear(q, s, z) y = Tanh(d)"""
    )
    row = npulab.diff(graph("y = Tanh(x)"), clipped, FEEDS).blamed
    assert (row.value, row.saturated, row.underflow) == (
        "d",
        np.mean((X > 1.275) | (X < -1.285)),
        np.mean(abs(X) < 0.005),
    )


def test_a_mask_that_was_narrowed_is_no_error():
    def attention(dtype):
        b = npulab.GraphBuilder()
        x, hidden = (b.op("Cast", b.input(name, "float32", X.shape), to=dtype) for name in ("x", "hidden"))
        return b.build(b.op("Softmax", b.op("Add", x, b.op("Mul", hidden, np.finfo(dtype).min))))

    found = npulab.diff(attention("float32"), attention("float16"), {"x": X, "hidden": np.float32(X[::-1] > 0)})
    assert len(found.layers) == 5 and max(row.added for row in found.layers) < 2e-3


def cnn():
    model = parse(
        17,
        """g (float[1,8,12,12] x) => (float[1,8,12,12] y) {
        [conv0] a = Conv<pads=[1,1,1,1]>(x, w0) b = Relu(a) [conv1] c = Conv<pads=[1,1,1,1]>(b, w1) d = Relu(c)
        [conv2] e = Conv<pads=[1,1,1,1]>(d, w2) [sum] f = Add(e, b) [conv3] y = Conv<pads=[1,1,1,1]>(f, w3) }""",
    )
    for at in range(4):
        weights = np.random.default_rng(at).standard_normal((8, 8, 3, 3), np.float32) / 6
        model.graph.initializer.append(numpy_helper.from_array(weights, f"w{at}"))
    return model


@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
def test_a_statically_quantized_cnn(form, tmp_path):
    model, feeds = cnn(), {"x": np.random.default_rng(0).standard_normal((1, 8, 12, 12), np.float32)}

    class Samples(quantization.CalibrationDataReader):
        left = iter([feeds])

        def get_next(self):
            return next(self.left, None)

    del model.opset_import[1:]
    onnx.save(model, tmp_path / "float.onnx")
    # With signed weights, onnxruntime's sums saturate on some processors.
    options = dict.fromkeys(("activation_type", "weight_type"), quantization.QuantType.QUInt8)
    options["quant_format"] = quantization.QuantFormat[form]
    quantization.quantize_static(tmp_path / "float.onnx", tmp_path / "int8.onnx", Samples(), **options)
    quantized = onnx.load(tmp_path / "int8.onnx")
    found = npulab.diff(npulab.load(model), npulab.load(quantized), feeds)
    assert found.error == pytest.approx(
        relative(*(session(m).run(None, feeds)[0] for m in (model, quantized))), rel=0.05
    )
    assert not blamed(found)
    for at in range(4):
        node = next(node for node in quantized.graph.node if f"w{at}_scale" in node.input)
        wrong = with_scaled_constant(quantized, node.name, 2, list(node.input).index(f"w{at}_scale"))
        found = npulab.diff(npulab.load(model), npulab.load(wrong), feeds)
        assert found.location.node.startswith(f"conv{at}") and len(blamed(found)) == 1


BODIES = {
    "If": """t = ReduceSum<keepdims=0>(x) z = Constant<value_float=0.0>() c = Greater(t, z) [holder] y = If(c) <
        then_branch = a () => (float[24,32] p) { h = Tanh(x) [bad] m = Mul(h, k) p = Sin(m) },
        else_branch = b () => (float[24,32] q) { q = Cos(x) }>""",
    "Loop": """n = Constant<value=int64 {3}>() [holder] last, all = Loop(n, , x) <
        body = b (int64 i, bool c, float[24,32] v) => (bool d, float[24,32] w, float[24,32] s) {
        d = Identity(c) h = Tanh(v) [bad] m = Mul(h, k) w = Add(m, x) s = Sin(w) }>
        top = ReduceMax<keepdims=0>(all, axes) y = Add(top, last)""",
    "Scan": """first = ReduceMax<keepdims=0>(x, axes) [holder] last, y = Scan(first, x) <num_scan_inputs=1,
        scan_input_directions=[1], scan_output_directions=[1],
        body = b (float[32] v, float[32] row) => (float[32] w, float[32] s) {
        h = Tanh(v) [bad] m = Mul(h, k) w = Add(m, row) s = Sin(w) }>""",
}


def with_body(op, factor):
    constants = f"k = Constant<value_float={factor}>() axes = Constant<value_ints=[0]>()"
    return parse(20, f"g (float[24,32] x) => (float[24,32] y) {{ {constants} {BODIES[op]} }}")


@pytest.mark.parametrize("op", BODIES)
def test_a_fault_is_found_inside_a_body(op):
    models, samples = (with_body(op, 0.5), with_body(op, 0.6)), [{"x": X}, {"x": -X}]
    found = npulab.diff(*map(npulab.load, models), samples)
    errors = [relative(*(session(model).run(None, feeds)[0] for model in models)) for feeds in samples]
    assert found.error == pytest.approx(max(errors), rel=1e-4)
    assert found.location.node == "holder" and found.location.inner.endswith("bad")
    assert {round(row.added, 4) for row in found.layers} == {0, 0.2}


def test_a_long_loop_is_one_layer(monkeypatch):
    monkeypatch.setattr(tuning, "MOST_UNROLLED", 8)
    found = npulab.diff(*(npulab.load(with_body("Loop", factor)) for factor in (0.5, 0.6)), FEEDS)
    assert (found.location.node, found.location.inner) == ("holder", None)


def test_values_that_wait_on_disk_give_the_same(monkeypatch):
    expected = npulab.diff(MLP, int8_mlp(), FEEDS).to_dict()
    monkeypatch.setattr(tuning, "BYTES_IN_MEMORY", 3 * X.nbytes)
    assert npulab.diff(MLP, int8_mlp(), FEEDS).to_dict() == expected


def test_indices_count_by_the_share_that_differs():
    signature = "(float[24,32] x) => (int64[24,1] y)"
    rounded = graph("r = Round(x) y = ArgMax<axis=1>(r)", signature)
    found = npulab.diff(graph("y = ArgMax<axis=1>(x)", signature), rounded, FEEDS)
    assert found.error == pytest.approx(np.mean(X.argmax(1) != X.round().argmax(1))) and found.error


def test_the_worst_output_counts_and_one_of_another_shape_is_infinitely_far():
    signature = "(float[24,32] x) => (float[24,32] y, float[a,b] z)"
    found = npulab.diff(
        graph("y = Tanh(x) z = Neg(x)", signature), graph("z = Transpose(x) y = Tanh(x)", signature), FEEDS
    )
    assert found.outputs == {"y": 0, "z": np.inf} and found.error == np.inf and "should be [24, 32]" in str(found)


def test_a_candidate_that_fails_is_infinitely_far():
    body = "k = Constant<value_float={}>() a = Abs(x) m = Mul(a, k) i = Cast<to=7>(m) y = GatherElements(x, i)"
    found = npulab.diff(graph(body.format(2.0)), graph(body.format(200.0)), FEEDS)
    assert found.error == np.inf and found.location.value == "m"


def test_random_inputs_are_said_to_be_so():
    found = npulab.diff(MLP, mlp("float16"), shapes={"rows": 5})
    assert found.random_inputs and "inputs are random" in str(found) and 0 < found.error < 0.01


@pytest.mark.parametrize(
    ("candidate", "inputs", "message"),
    [
        (MLP, {}, "no array was given"),
        (MLP, {"x": X.astype(float)}, "must be float32"),
        (graph("y = Add(x, z)", "(float[24,32] x, float z) => (float[24,32] y)"), FEEDS, "only the candidate has"),
        (graph("y = Neg(x)", "(float[2,32] x) => (float[2,32] y)"), FEEDS, "the candidate does not take"),
        (graph("y = Neg(x) z = Abs(x)", "(float[24,32] x) => (float[24,32] y, float[24,32] z)"), FEEDS, "in common"),
    ],
)
def test_what_cannot_be_compared_is_refused(candidate, inputs, message):
    with pytest.raises(npulab.InputError, match=message):
        npulab.diff(MLP, candidate, [inputs])


def test_the_table_fits_a_terminal_and_a_data_frame():
    found = npulab.diff(MLP, int8_mlp(), FEEDS)
    assert max(map(len, str(found).splitlines())) <= 80
    assert not {"verdict", "passes_cosine_rule"} & found.blamed.to_dict().keys()
    assert pandas.DataFrame(found.layers).added.max() == found.blamed.added


@pytest.mark.parametrize("name", ODD_NAMES)
def test_names_stay_text(name, tmp_path):
    odd = oddly_named(name)
    found = npulab.diff(odd, odd)
    npulab.viz.save_report(found, tmp_path / "report.html")
    Page((tmp_path / "report.html").read_text()).assert_self_contained()
    assert "\x1b" not in str(found)
