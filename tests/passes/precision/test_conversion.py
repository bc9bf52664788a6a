"""Each converted model is saved, checked by ONNX, and held to the source in onnxruntime and with every op rounded."""

import numpy as np
import onnx
import pytest
from rewriting import session

import npulab
from npulab.frontends.onnx import to_onnx

RANDOM = np.random.default_rng(0)


def normal(*shape, scale=1.0, seed=None):
    random = RANDOM if seed is None else np.random.default_rng(seed)
    return (random.standard_normal(shape) * scale).astype("float32")


@pytest.fixture(autouse=True)
def _same_numbers_in_any_order():
    RANDOM.bit_generator.state = np.random.default_rng(0).bit_generator.state


def model(text, opset=17, **weights):
    parsed = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : {opset}, "my" : 1]> test {text}')
    parsed.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(v), k) for k, v in weights.items())
    for node in parsed.graph.node:
        node.name = f"make_{node.output[0]}"
    return parsed


def distance(found, expected):
    return np.linalg.norm(found.astype(float) - expected) / np.linalg.norm(expected.astype(float))


def converted(source, given, *others, within=1e-2, precision="float16", passes=(), **options):
    graph = npulab.load(source)
    result = npulab.optimize(graph, passes, check=False, precision=precision, inputs=given, **options)
    saved = to_onnx(result.graph)
    onnx.checker.check_model(saved, full_check=True)
    for side in ("input", "output"):
        old, new = ([(v.name, v.type.tensor_type.elem_type) for v in getattr(m.graph, side)] for m in (source, saved))
        assert old == new
    for feeds in [*(given if isinstance(given, list) else [given]), *others]:
        runs = [npulab.run(npulab.load(saved), feeds).values()]
        runs += [session(saved).run(None, feeds)] if precision == "float16" else []
        for outputs in runs:
            for found, expected in zip(outputs, session(source).run(None, feeds), strict=True):
                assert distance(found, expected) < within
    return result


def causes(result):
    return {each.name.removeprefix("make_"): each.cause for each in result.precision.kept}


def stored_bytes(graph):
    return sum(len(each.raw_data) for each in to_onnx(graph).graph.initializer)


def rms_norm(opset=17):
    text = """(float[n, 32] x) => (float[n, 32] y) <float two = {2}, float tiny = {1e-6}> {
        h = MatMul(x, A) square = Pow(h, two) mean = ReduceMean<axes = [-1]>(square) guarded = Add(mean, tiny)
        root = Sqrt(guarded) normed = Div(h, root) y = MatMul(normed, B)}"""
    return model(text, opset, A=normal(32, 32, scale=0.2), B=normal(32, 32, scale=0.2))


def test_a_model_that_fits_is_narrow_throughout():
    result = converted(rms_norm(), {"x": normal(8, 32)}, {"x": normal(3, 32)})
    assert not result.precision.kept and result.precision.casts == 2
    assert stored_bytes(result.graph) < 0.51 * stored_bytes(result.original)
    assert not result.verdict and result.steps[-1].outcome == "within 0.005"


def test_what_overflows_is_kept_and_the_error_is_the_true_one():
    source, feeds = rms_norm(), {"x": normal(8, 32, scale=1000)}
    result = converted(source, feeds)
    assert causes(result) == dict.fromkeys(["square", "mean", "guarded", "root"], "overflow")
    assert (result.precision.narrow_products, result.precision.products) == (2, 2)
    true = distance(npulab.run(result.graph, feeds)["y"], session(source).run(None, feeds)[0])
    assert result.precision.error == pytest.approx(true, rel=0.01)


def test_there_is_headroom_for_larger_inputs():
    x = normal(8, 32, scale=40)
    source = rms_norm()
    assert (x @ onnx.numpy_helper.to_array(source.graph.initializer[-2])).max() ** 2 < 65504
    assert "square" in causes(converted(source, {"x": x}, {"x": 2.5 * x}))


LOOKUPS = {
    "plain": "e = Gather(E, ids)",
    "branch": """size = Size(ids) c = Cast<to = 9>(size) small = Cast<to = 6>(ids) e = If(c) <
        then_branch = yes() => (float[b, n, 32] t) {t = Gather(E, small)},
        else_branch = no() => (float[b, n, 32] f) {f = Gather(E, small)}>""",
}


def with_a_loud_token(token, row=1.0, lookup="plain"):
    """The token's embedding alone has a first element, and that overflows on its way."""
    table, loud = normal(5000, 32), normal(32, 32)
    table[:, 0], table[token, 0], loud[0] = 0, 1, 4000
    table[token] *= row
    text = f"""(int64[b, n] ids) => (float[b, n, 32] y) {{{LOOKUPS[lookup]}
        unit = LpNormalization(e) h = MatMul(unit, A) up = Mul(h, gain) n = LpNormalization(up) y = MatMul(n, B)}}"""
    return model(text, E=table, A=loud, B=normal(32, 32), gain=np.float32(200))


@pytest.mark.parametrize(
    ("token", "row", "lookup"), [(3, 1, "branch"), (4999, 1, "plain"), (2345, 0.3, "plain"), (2345, 3, "plain")]
)
def test_there_is_room_for_a_token_that_no_sample_has(token, row, lookup):
    given, other = ({"ids": np.arange(1000, 1040).reshape(2, 20)}, {"ids": np.array([[7, token]])})
    kept = converted(with_a_loud_token(token, row, lookup), given, other).precision.kept
    assert {each.name: each.reason for each in kept}["make_up"].startswith("on other tokens its result reaches")


def test_other_tokens_keep_to_their_range_and_to_what_the_model_accepts():
    given = {"ids": np.arange(1000, 1040).reshape(2, 20)}
    assert not converted(with_a_loud_token(3), given, ranges={"ids": (4, 4999)}).precision.kept
    text = """(int64[n] ids) => (float[n, 8] y) {
        own = Gather(E, ids) at = Add(ids, two) later = Gather(E, at) e = Add(own, later) y = MatMul(e, A)}"""
    source = model(text, E=normal(40, 8), A=normal(8, 8), two=np.int64(2))
    assert not converted(source, {"ids": np.arange(4)}).precision.kept


def cancelling():
    """Of six layers, the third carries its signal on a large offset."""
    text = """(float[n, 32] x) => (float[n, 32] y) <float offset = {300}> {
        a = MatMul(x, A) ta = Tanh(a) b = MatMul(ta, B) up = Add(b, offset) flat = Relu(up) down = Sub(flat, offset)
        c = MatMul(down, C) tc = Tanh(c) y = MatMul(tc, D)}"""
    return model(text, **{name: normal(32, 32, scale=0.18) for name in "ABCD"})


@pytest.mark.parametrize(("precision", "error"), [("float16", 5e-3), ("bfloat16", 2e-2)])
def test_only_the_nodes_that_lose_accuracy_are_kept(precision, error):
    result = converted(
        cancelling(), {"x": normal(16, 32)}, {"x": normal(9, 32)}, within=error, precision=precision, max_error=error
    )
    assert causes(result) == dict.fromkeys(["up", "flat", "down"], "accuracy")


def test_a_node_between_kept_ones_stays_to_spare_two_casts():
    text = """(float[n, 32] x) => (float[n, 32] y) <float big = {5000}> {
        h = MatMul(x, A) up = Mul(h, big) down = Div(up, big) between = Neg(down) again = Mul(between, big)
        back = Div(again, big) y = MatMul(back, A)}"""
    kept = causes(converted(model(text, A=normal(32, 32)), {"x": normal(8, 32)}))
    assert kept == {**dict.fromkeys(["up", "down", "again", "back"], "overflow"), "between": "casts"}


def test_the_dearer_of_two_equally_sensitive_products_is_narrowed():
    text = """(float[n, 64] x, float[n, 2048] z) => (float[n, 64] y) {
        small = MatMul(x, A) large = MatMul(z, B) y = Add(small, large)}"""
    source = model(text, A=normal(64, 64, scale=64**-0.5), B=normal(2048, 64, scale=2048**-0.5))
    feeds = {"x": normal(64, 64), "z": normal(64, 2048)}
    options = {"shapes": {"n": 8192}, "max_error": 3.0e-4}
    assert causes(converted(source, feeds, **options)).keys() == {"small", "y"}


def test_an_error_that_cannot_be_met_names_one_that_can():
    source, feeds = cancelling(), {"x": normal(16, 32)}
    with pytest.raises(npulab.PrecisionError, match=r"cannot meet an error of 1e-06: it reaches (\S+) with") as caught:
        converted(source, feeds, max_error=1e-6)
    possible = float(str(caught.value).split("reaches ")[1].split()[0])
    assert converted(source, feeds, max_error=possible, within=possible * 1.01).precision.narrow_products


MASKS = {
    "where": "hidden = Where(keep, zero, huge) masked = Add(scores, hidden)",
    "fill": "masked = Where(keep, scores, huge)",
    "product": "f = Cast<to = 1>(keep) drop = Sub(one, f) hidden = Mul(drop, huge) masked = Add(scores, hidden)",
    "minus": "f = Cast<to = 1>(keep) drop = Sub(one, f) h = Neg(huge) m = Mul(drop, h) masked = Sub(scores, m)",
    "two": "hidden = Where(keep, zero, huge) both = Add(hidden, causal) masked = Add(scores, both)",
    "three": "hidden = Where(keep, zero, huge) a = Add(scores, hidden) b = Add(a, causal) masked = Add(b, hidden)",
    "scaled": "hidden = Where(keep, zero, huge) a = Add(scores, hidden) masked = Mul(a, half)",
    "looked for": """hidden = Where(keep, zero, huge) is = Equal(hidden, huge) m = Where(is, huge, zero)
        masked = Add(scores, m)""",
    "integers": """i = Cast<to = 7>(keep) f = Cast<to = 1>(i) drop = Sub(one, f) hidden = Mul(drop, huge)
        masked = Add(scores, hidden)""",
    "filled": """size = Shape(scores) full = ConstantOfShape<value = float[1] {-1e9}>(size)
        future = Trilu(full, first) hidden = Where(keep, future, huge) masked = Add(scores, hidden)""",
}


def attention(masking, huge, ending="p = Softmax(masked) y = MatMul(p, x)"):
    text = f"""(float[6, 16] x, bool[6] keep) => (float[6, ?] y)
        <float zero = {{0}}, float one = {{1}}, float half = {{0.5}}, int64 first = {{1}}, float huge = {{{huge}}}> {{
        q = MatMul(x, Q) k = Transpose(x) scores = MatMul(q, k) {masking} {ending}}}"""
    return model(text, Q=normal(16, 16, scale=0.1), causal=np.triu(np.full((6, 6), huge, "float32"), 1))


@pytest.mark.parametrize("huge", [-3.4028234e38, -1e9, -65504])
@pytest.mark.parametrize("masking", MASKS)
def test_masks_are_narrowed_though_the_sample_has_no_padding(masking, huge):
    whole, padded = ({"x": normal(6, 16), "keep": np.arange(6) < length} for length in (6, 3))
    result = converted(attention(MASKS[masking], huge), whole, padded)
    assert not result.precision.kept
    inner = npulab.run(result.graph, padded, keep=["masked"])["masked"]
    assert inner.dtype == np.float16 and np.isfinite(inner).all()


@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
def test_a_row_that_is_all_masked_stays_as_it_was_when_every_op_rounds(precision):
    whole, empty = ({"x": normal(6, 16), "keep": np.arange(6) < length} for length in (6, 0))
    source = attention(MASKS["where"], -3.4028234e38)
    graph = converted(source, whole, precision=precision, within=4e-2).graph
    assert distance(npulab.run(graph, empty)["y"], session(source).run(None, empty)[0]) < 4e-2


def test_a_mask_that_reaches_an_output_keeps_its_size_and_hides_no_error():
    source = attention(MASKS["fill"], -1e9, "y = Identity(masked)")
    whole, padded = ({"x": normal(6, 16), "keep": np.arange(6) < length} for length in (6, 3))
    assert causes(converted(source, whole, padded)) == {"masked": "overflow", "y": "overflow"}
    assert converted(source, padded).precision.error > 1e-4


def test_a_mask_is_not_shrunk_below_the_scores():
    feeds = {"x": normal(6, 16, scale=300), "keep": np.arange(6) < 6}
    result = converted(attention(MASKS["where"], -1e9), feeds, {**feeds, "keep": np.arange(6) < 2})
    assert {"hidden", "masked", "p"} <= causes(result).keys()


def test_a_large_factor_is_no_mask_and_a_tiny_guard_is_kept():
    text = """(float[n, 32] x) => (float[n, 32] y) <float big = {1e6}, float tiny = {1e-12}> {
        up = Mul(x, big) h = MatMul(up, A) norm = ReduceL2<axes = [-1]>(h)
        guarded = Add(norm, tiny) y = Div(h, guarded)}"""
    x = normal(4, 32, scale=1e-6)
    result = converted(model(text, A=normal(32, 32)), {"x": x}, {"x": x * np.float32([[0], [1], [1], [1]])})
    assert causes(result) == {"up": "overflow", **dict.fromkeys(["norm", "guarded", "y"], "underflow")}


# Each with the nodes that it keeps, beside the squares.
GUARDS = {
    "log": ("g = Add(power, tiny) f = Log(g)", "g f"),
    "filters": ("bands = MatMul(power, M) g = Clip(bands, tiny) f = Log(g)", "bands g f"),
    "amplitude": ("r = Sqrt(power) g = Max(r, tiny) f = Log(g)", "r g f"),
    "norm": ("m = ReduceMean<axes = [-1]>(power) g = Add(m, tiny) r = Sqrt(g) f = Div(h, r)", "m g r f"),
    "inverse": ("g = Add(power, tiny) r = Sqrt(g) i = Reciprocal(r) f = Mul(h, i)", "g r i f"),
    "gate": ("quiet = Less(power, tiny) f = Where(quiet, one, h)", "quiet"),
}


@pytest.mark.parametrize("use", GUARDS)
def test_a_guard_holds_on_silence_that_no_sample_has(use):
    text = f"""(float[n, 32] x) => (float[n, 32] y) <float tiny = {{1e-10}}, float one = {{1}}> {{
        h = MatMul(x, A) power = Mul(h, h) {GUARDS[use][0]} y = MatMul(f, B)}}"""
    weights = np.eye(32, dtype="float32") + normal(32, 32, scale=0.01)
    source, loud = model(text, A=weights, B=normal(32, 32), M=np.abs(normal(32, 32))), 3 + normal(8, 32, scale=0.3)
    result = converted(source, {"x": loud}, {"x": loud * np.float32([[0], [1]] * 4)}, {"x": loud * np.float32(3e-5)})
    assert causes(result) == dict.fromkeys(["power", *GUARDS[use][1].split()], "underflow")


def test_a_guard_that_the_dtype_holds_can_still_have_an_inverse_that_it_does_not():
    text = """(float[n, 32] x) => (float[n, 32] y) <float small = {1e-5}> {h = MatMul(x, A)
        size = ReduceL1<axes = [-1]>(h) g = Add(size, small) i = Reciprocal(g) f = Mul(h, i) y = MatMul(f, A)}"""
    x = normal(8, 32)
    result = converted(model(text, A=normal(32, 32)), {"x": x}, {"x": x * np.float32([[0], [1]] * 4)})
    assert causes(result)["i"] == causes(result)["f"] == "underflow"


def test_a_tiny_constant_that_guards_nothing_keeps_nothing():
    text = "(float[n, 32] x) => (float[n, 32] y) <float tiny = {1e-10}> {g = Add(x, tiny) y = MatMul(g, A)}"
    assert not converted(model(text, A=normal(32, 32)), {"x": normal(8, 32)}).precision.kept


@npulab.define_op("test.precision.Decibels")
def decibels(b, x, *, widens: int = 0):
    inner = b.op("Cast", x, to="float32") if widens else x
    return b.op("Cast", b.op("Log", b.op("Add", b.op("Mul", inner, inner), 1e-10)), to=x.dtype)


@pytest.mark.parametrize(("widens", "kept"), [(0, {"level": "underflow"}), (1, {})])
def test_a_guard_inside_a_fused_op(widens, kept):
    b = npulab.GraphBuilder()
    level = b.op("test.precision.Decibels", b.input("x", "float32", (8, 32)), widens=widens, name="level")
    graph, silence = b.build(y=b.op("MatMul", level, normal(32, 32))), {"x": np.zeros((8, 32), "float32")}
    result = npulab.optimize(graph, [], False, precision="float16", inputs={"x": normal(8, 32)})
    assert causes(result) == kept
    assert distance(npulab.run(result.graph, silence)["y"], session(to_onnx(graph)).run(None, silence)[0]) < 5e-3


SENTINELS = {
    "replaced": "e = Equal(x, missing) c = Where(e, zero, x)",
    "multiplied": "v = Identity(x) e = Equal(v, missing) k = Not(e) f = Cast<to = 1>(k) s = Sub(x, one) c = Mul(s, f)",
    "below": "e = LessOrEqual(x, missing) k = Not(e) f = Cast<to = 1>(k) c = Mul(x, f)",
    "filled": "g = Greater(x, one) v = Where(g, missing, x) e = Equal(v, missing) c = Where(e, zero, x)",
}


@pytest.mark.parametrize("use", SENTINELS)
def test_a_sentinel_that_no_sample_has_is_still_found(use):
    text = f"""(float[n, 32] x) => (float[n, 32] y) <float missing = {{-99999}}, float zero = {{0}}, float one = {{1}}>
        {{{SENTINELS[use]} y = MatMul(c, A)}}"""
    x = normal(8, 32, scale=0.2)
    gaps = np.where(np.arange(32) == 3, np.float32(-99999), x)
    assert converted(model(text, A=normal(32, 32)), {"x": x}, {"x": gaps}).precision.narrow_products == 1


def test_a_mask_keeps_its_size_through_a_log_softmax():
    whole, padded = ({"x": normal(6, 16), "keep": np.arange(6) < length} for length in (6, 3))
    assert causes(converted(attention(MASKS["fill"], -1e9, "y = LogSoftmax(masked)"), whole, padded))["y"] == "overflow"


def test_a_weight_that_a_kept_node_shares_is_stored_once_and_narrow():
    text = """(int64[n] ids) => (float[n, 64] y) <float big = {20000}> {
        e = Gather(E, ids) h = MatMul(e, A) up = Mul(h, big) y = Gemm<transB = 1>(up, E)}"""
    result = converted(model(text, E=normal(64, 32), A=normal(32, 32)), {"ids": np.arange(9)})
    assert causes(result) == {"up": "overflow", "y": "overflow"}
    assert stored_bytes(result.graph) < 0.51 * stored_bytes(result.original)


def test_resize_keeps_its_scales_and_what_computes_them():
    text = """(float[1, 2, 4, 4] x, float[4] s) => (float[?, ?, ?, ?] y) <float[4] k = {1, 1, 0.5, 0.5}> {
        scales = Mul(s, k) c = Conv(x, W) y = Resize<mode = "linear">(c, , scales)}"""
    x = normal(1, 2, 4, 4)
    feeds = [{"x": x, "s": np.float32([1, 1, size, size])} for size in (4, 3.4999)]
    assert causes(converted(model(text, W=normal(2, 2, 1, 1)), *feeds)) == {"scales": "index"}


@pytest.mark.parametrize(
    "positions",
    ["count = Range(zero, n, one) at = Cast<to = 1>(count)", "end = Cast<to = 1>(n) at = Range(f0, end, f1)"],
)
def test_positions_stay_exact_at_lengths_that_no_sample_had(positions):
    text = f"""(float[length, 4] x) => (float[length, 4] y)
        <int64 zero = {{0}}, int64 one = {{1}}, int64[1] last = {{1}}, float f0 = {{0}}, float f1 = {{1}}> {{
        size = Shape(x) n = Gather(size, zero) {positions} column = Unsqueeze(at, last) angle = MatMul(column, F)
        wave = Sin(angle) h = MatMul(x, A) y = Mul(h, wave)}}"""
    source = model(text, F=np.float32([[1, 0.3, 0.1, 0.03]]), A=normal(4, 4))
    kept = causes(converted(source, {"x": normal(2, 4)}, {"x": normal(5000, 4)}))
    assert kept["angle"] == kept["wave"] == "index" and not {"h", "y"} & kept.keys()


@pytest.mark.parametrize(
    "use", ["angle = Mul(at, F) w = Sin(angle)", "f = Abs(F) angle = Mul(at, f) w = Cos(angle)", "w = Sub(at, K)"]
)
@pytest.mark.parametrize("first", [0, 1])
def test_a_position_is_no_flag_at_a_decoder_s_first_steps(use, first):
    text = f"""(float[1, 4] x, int64[1] position) => (float[1, 4] y) {{
        at = Cast<to = 1>(position) {use} r = Relu(w) h = MatMul(x, A) y = Add(h, r)}}"""
    source = model(text, F=np.float32([1, 0.3, 0.1, 0.03]), K=np.float32([-1, 2999, 3000, 3001]), A=normal(4, 4))
    feeds = ({"x": np.float32([[0.01, 1, 1, 1]]), "position": np.array([at])} for at in (first, 3001))
    kept = causes(converted(source, *feeds))
    assert kept["at"] == kept["w"] == "index" and "h" not in kept


def test_an_integer_input_that_switches_a_mask_is_a_flag():
    text = """(float[6, 6] x, int64[6] keep) => (float[6, 6] y) <float one = {1}, float huge = {-1e9}> {
        f = Cast<to = 1>(keep) drop = Sub(one, f) m = Mul(drop, huge) s = Add(x, m) p = Softmax(s)
        again = Cast<to = 1>(keep) shown = Mul(p, again) y = MatMul(shown, x)}"""
    feeds = ({"x": normal(6, 6), "keep": np.int64(np.arange(6) < length)} for length in (6, 3))
    assert not converted(model(text), *feeds).precision.kept


def test_a_float_that_is_an_index_is_not_rounded():
    text = """(float[n] x) => (float[n, 4] y) <float one = {1}> {
        next = Add(x, one) at = Cast<to = 7>(next) rows = Gather(E, at) y = MatMul(rows, A)}"""
    source = model(text, E=normal(5000, 4), A=normal(4, 4))
    assert causes(converted(source, {"x": np.float32([1, 2])}, {"x": np.float32([4001, 4003])})) == {"next": "index"}


def test_quantizers_keep_their_scales_and_their_neighbours():
    text = """(float[n, 32] x) => (float[n, 32] y) <float s = {0.05}, int8 z = {0}> {
        r = Relu(x) q = QuantizeLinear(r, s, z) d = DequantizeLinear(q, s, z) h = MatMul(d, A) y = MatMul(h, B)}"""
    result = converted(model(text, 21, A=normal(32, 32), B=normal(32, 32)), {"x": normal(8, 32)})
    assert causes(result) == dict.fromkeys("rqdh", "quantizer")


def test_packed_weights_get_float16_activations_but_a_dynamic_quantizer_does_not():
    def product(op, **weights):
        source = model(f"(float[n, 32] x) => (float[n, 32] y) {{h = com.microsoft.{op} y = Tanh(h)}}", **weights)
        source.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
        return converted(source, {"x": normal(8, 32)}, {"x": normal(3, 32)})

    packed, scales = RANDOM.integers(0, 256, (32, 2, 8), "uint8"), np.abs(normal(64, scale=0.05))
    result = product("MatMulNBits<K = 32, N = 32, bits = 4, block_size = 16>(x, W, S)", W=packed, S=scales)
    assert not result.precision.kept and result.graph.node("make_h").output.dtype == "float16"
    with pytest.raises(npulab.PrecisionError, match="for 1 of 2 nodes: it is a quantized op"):
        product("DynamicQuantizeMatMul(x, W, S)", W=RANDOM.integers(0, 4, (32, 32), "uint8"), S=np.float32(0.02))


def test_an_op_that_the_opset_lacks_in_bfloat16_is_kept_until_a_later_one_is_allowed():
    text = "(float[1, 2, 4, 4] x) => (float[1, 2, 4, 4] y) {c = Conv(x, W) y = MatMul(c, A)}"
    weights, feeds = {"W": normal(2, 2, 1, 1), "A": normal(4, 4)}, {"x": normal(1, 2, 4, 4)}
    result = converted(model(text, **weights), feeds, precision="bfloat16")
    assert causes(result) == {"c": "unsupported"} and "1 Conv (--opset 22)" in str(result)
    assert not converted(model(text, **weights), feeds, precision="bfloat16", opset=22).precision.kept
    with pytest.raises(npulab.InputError, match="no bfloat16 in opset 11"):
        converted(model(text, 11, **weights), feeds, precision="bfloat16")


def branching():
    text = """(float[n, 32] x, bool c) => (float[n, 32] y) <float big = {30000}> {
        h = MatMul(x, A)
        y = If(c) <
            then_branch = yes() => (float[n, 32] t) {p = MatMul(h, B) up = Mul(p, big) t = Div(up, big)},
            else_branch = no() => (float[n, 32] e) {e = MatMul(h, B)}>}"""
    return model(text, A=normal(32, 32), B=normal(32, 32))


def test_branches_are_converted_inside_but_not_those_that_no_sample_takes():
    yes, no = ({"x": normal(4, 32), "c": np.array(taken)} for taken in (True, False))
    result = converted(branching(), [yes, no])
    assert {"up", "t"} <= causes(result).keys() and result.precision.narrow_products == 3
    assert stored_bytes(result.graph) < 0.51 * stored_bytes(result.original)
    assert causes(converted(branching(), no, yes))["p"] == "untested"


LOOPS = {
    "Loop": """total, all = Loop(trips, , start) <body = step(int64 i, bool go, float[32] sum) =>
        (bool on, float[32] next, float[32] out) {on = Identity(go) row = Gather(x, i) h = MatMul(row, A)
        next = Add(sum, h) out = Tanh(h)}>""",
    "Scan": """total, all = Scan(start, x) <num_scan_inputs = 1, body = step(float[32] sum, float[32] row) =>
        (float[32] next, float[32] out) {h = MatMul(row, A) next = Add(sum, h) out = Tanh(h)}>""",
}


@pytest.mark.parametrize("op", LOOPS)
def test_a_loop_keeps_its_running_sum_and_narrows_its_product(op):
    text = f"""(float[20, 32] x) => (float[32] y, float[20, 32] all) <int64 trips = {{20}}> {{
        {LOOPS[op]} y = Sub(total, start)}}"""
    source = model(text, A=normal(32, 32, scale=0.2), start=np.full(32, 1000, "float32"))
    result = converted(source, {"x": normal(20, 32)}, {"x": normal(20, 32)})
    assert {"next", "total", "y"} <= causes(result).keys() and result.precision.narrow_products == 1


def test_a_function_is_converted_node_by_node_and_listed_by_its_call():
    text = """(float[n, 32] x) => (float[n, 32] y) {h = my.Layer(x, A) y = MatMul(h, A)}
        <domain: "my", opset_import: ["" : 17]> Layer(x, w) => (y) {
            h = MatMul(x, w) s = Mul(h, h) m = ReduceMean<axes = [-1]>(s) r = Sqrt(m) y = Div(h, r)}"""
    result = converted(model(text, A=normal(32, 32)), {"x": normal(8, 32, scale=100)})
    assert result.precision.narrow_products == 2 and result.precision.keep_list == ("make_h",)


@npulab.define_op("test.precision.Normed")
def normed(b, x):
    return b.op("Div", x, b.op("Sqrt", b.op("ReduceMean", b.op("Mul", x, x), [-1])))


@pytest.mark.parametrize(("scale", "kept"), [(1, {}), (100, {"norm": "overflow"})])
def test_a_fused_op_is_kept_or_narrowed_as_a_whole(scale, kept):
    b = npulab.GraphBuilder()
    h = b.op("MatMul", b.input("x", "float32", ("n", 32)), normal(32, 32))
    source = to_onnx(b.build(y=b.op("MatMul", b.op("test.precision.Normed", h, name="norm"), normal(32, 32))))
    graph = b.build(y=b.nodes[-1].output)
    feeds = {"x": normal(8, 32, scale=scale)}
    result = npulab.optimize(graph, [], precision="float16", inputs=feeds, max_error=2e-3)
    assert causes(result) == kept and result.graph.node("norm").op == "test.precision.Normed"
    assert distance(session(to_onnx(result.graph)).run(None, feeds)[0], session(source).run(None, feeds)[0]) < 2e-3


def test_a_runtime_s_own_op_shows_its_table_and_the_casts_inside_it_are_not_counted():
    text = """(int32[1, n] ids) => (float[1, n, 32] y) {
        e, lengths = com.microsoft.EmbedLayerNormalization(ids, , E, P, , g, g)
        h = MatMul(e, A) up = Mul(h, gain) unit = LpNormalization(up) y = MatMul(unit, A)}"""
    table = np.tile(np.float32([1, -1]), (300, 16)) * normal(300, 1)
    table[2], weights = np.eye(32)[0], normal(32, 32, scale=0.1)
    weights[0] = 3
    constants = {"E": table, "P": 0 * table, "A": weights, "g": np.ones(32, "float32"), "gain": np.float32(1000)}
    source = model(text, **constants)
    source.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    result = converted(source, {"ids": np.arange(100, 140, dtype="int32")[None]})
    assert {each.name: each.reason for each in result.precision.kept}["make_up"].startswith("on other tokens")
    assert result.precision.casts == [node.op for node in result.graph.nodes].count("Cast")


def test_the_keep_list_names_all_that_a_fused_or_merged_node_stands_for(tmp_path):
    result = converted(rms_norm(), {"x": normal(8, 32, scale=5000)}, passes="default", opset=23)
    assert "RMSNormalization" in {each.op for each in result.precision.kept}
    assert set(result.precision.keep_list) == {
        f"make_{n}" for n in ("h", "square", "mean", "guarded", "root", "normed")
    }

    text = """(float[1, 2, 4, 4] x) => (float[1, 2, 4, 4] y) {
        c = Conv(x, W) n = BatchNormalization(c, g, g, g, g) t = Tanh(n) same = Tanh(n)
        s = Add(t, same) y = Conv(s, W)}"""
    source = model(text, W=normal(2, 2, 1, 1), g=np.float32([1, 2]))
    result = converted(source, {"x": normal(1, 2, 4, 4, scale=1e5)}, passes="default")
    result.precision.save_keep_list(tmp_path / "keep.txt")
    assert sorted((tmp_path / "keep.txt").read_text().splitlines()) == ["make_c", "make_n", "make_same", "make_t"]


def test_labels_are_judged_by_the_share_that_changes():
    text = """(float[n, 32] x) => (int64[n] y) <float offset = {1000}> {
        h = MatMul(x, A) up = Add(h, offset) y = ArgMax<axis = 1, keepdims = 0>(up)}"""
    result = converted(model(text, A=normal(32, 32, scale=0.1)), {"x": normal(50, 32)})
    assert causes(result) == {"up": "accuracy", "y": "accuracy"}


def test_it_is_lowered_afterwards_with_every_pass_checked():
    text = "(float[1, 4, 8, 8] x) => (float[1, 4, 6, 6] logits) {c = Conv(x, W) logits = Relu(c)}"
    graph, feeds = npulab.load(model(text, W=normal(4, 4, 3, 3))), {"x": normal(1, 4, 8, 8)}
    result = npulab.optimize(graph, to="device", precision="float16", inputs=feeds)
    assert {node.output.dtype.name for node in result.graph.nodes if node.op == "Conv"} == {"float16"}
    expected = session(to_onnx(graph)).run(None, feeds)[0]
    assert distance(npulab.run(result.graph, feeds, "memory")["logits"], expected) < 5e-3
    assert result.verdict and not result.verdict.proved and "within the stated error" in result.verdict.reason


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": "int8"}, "float16 or bfloat16"),
        ({"precision": "fp16"}, "float16 or bfloat16"),
        ({"precision": "float16", "max_error": 0}, "positive number"),
        ({"precision": "float16", "max_error": float("nan")}, "positive number"),
        ({"max_error": 1e-2}, "needs a precision"),
        ({"precision": "float16", "inputs": {"x": np.zeros((0, 64), "float32")}}, "no finite number"),
    ],
)
def test_a_bad_call_is_refused(options, message):
    with pytest.raises(npulab.InputError, match=message):
        npulab.optimize(npulab.load("demo:mlp"), [], **options)
