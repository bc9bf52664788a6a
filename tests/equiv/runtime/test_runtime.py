"""A function from inputs to outputs under test, with the graph as the reference."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from onnx_oracle import session
from replay import graph, oracle, sketch

import npulab
from npulab.frontends.onnx import to_onnx
from npulab.testing import assert_equivalent

PRODUCT = sketch("(float[m,k] a, float[k,n] b) => (float[m,n] y)", "y = MatMul(a, b)")
ROW_MAX = sketch("(float[3,n] x) => (float[3,1] y)", "y = ReduceMax(x, $[1])")
F = "(float[16,8] x) => (float[16,8] y)"


def tiled_product(tile, fault=None):
    def run(feeds):
        a, b = feeds["a"], feeds["b"]
        (m, k), n = a.shape, b.shape[1]
        y = np.zeros((m, n), np.float32)
        for start in range(0, k, tile):
            if not (fault == "a tail of one is dropped" and start and k - start == 1):
                y += a[:, start : start + tile] @ b[start : start + tile]
        rows, columns = m // tile * tile, n // tile * tile
        if fault == "the rows' tail is a little off" and rows:
            y[rows:] *= 1.001
        if fault == "the corner is not written" and rows and columns:
            y[rows:, columns:] = 0
        if fault == "a last full tile is taken for empty" and n == columns:
            y[:, -tile:] = 0
        return y

    return run


def test_a_tiled_kernel_that_sums_in_another_order_is_equivalent():
    verdict = npulab.check(npulab.load(PRODUCT), tiled_product(64))
    assert (verdict.status, verdict.proved) == ("equivalent", False)
    assert all(high > 1024 for _, high in verdict.coverage.sizes.values())


@pytest.mark.parametrize(
    ("fault", "tile"),
    [
        ("a tail of one is dropped", 256),
        ("the rows' tail is a little off", 48),
        ("the corner is not written", 128),
        ("a last full tile is taken for empty", 64),
    ],
)
def test_a_kernel_that_is_wrong_only_in_a_tiles_tail_is_different(fault, tile):
    verdict = npulab.check(npulab.load(PRODUCT), wrong := tiled_product(tile, fault))
    assert verdict.status == "different"
    feeds = verdict.counterexample
    expected = oracle(PRODUCT, feeds)[0]
    assert np.allclose(tiled_product(tile)(feeds), expected, rtol=1e-4, atol=1e-4)
    assert not np.allclose(wrong(feeds), expected, rtol=1e-4, atol=1e-4)
    assert verdict.difference.before == pytest.approx(expected[verdict.difference.index], rel=1e-4, abs=1e-4)


def test_the_reason_shows_where_the_wrong_elements_lie():
    verdict = npulab.check(npulab.load(PRODUCT), tiled_product(16, "the rows' tail is a little off"))
    assert "all in [16:17, :]" in verdict.reason


def test_zeros_in_the_padding_of_a_later_tile_show_on_negative_values():
    def row_max(feeds):
        n = feeds["x"].shape[1]
        return np.pad(feeds["x"], [(0, 0), (0, -n % 128 if n > 128 else 0)]).max(1, keepdims=True)

    assert (npulab.check(npulab.load(ROW_MAX), row_max).counterexample["x"] <= 0).all()
    assert npulab.check(npulab.load(ROW_MAX), row_max, sizes={"n": (1, 128)})


def test_the_graphs_own_thresholds_and_branches_are_aimed_at():
    body = """c = Equal(rate, $16000) y = If(c) <then_branch = t () => (float[4] p) { p = Tanh(x) },
        else_branch = e () => (float[4] q) { q = Abs(x) }>"""
    model = graph("(float[4] x, int64 rate) => (float[4] y)", body)
    assert npulab.check(model, lambda f: np.tanh(f["x"]) if f["rate"] == 16000 else abs(f["x"]))
    assert npulab.check(model, lambda f: abs(f["x"])).counterexample["rate"] == 16000
    step = graph(F, "c = Greater(x, $2.5) y = Where(c, x, $0.0)")
    assert npulab.check(step, lambda f: np.where(f["x"] > 2.5, f["x"], 0))
    assert npulab.check(step, lambda f: np.where(f["x"] >= 2.5, f["x"], 0)).status == "different"


def test_a_softmax_that_does_not_subtract_the_maximum_overflows():
    def softmax(feeds):
        powers = np.exp(feeds["x"])
        return powers / powers.sum(-1, keepdims=True)

    with np.errstate(all="ignore"):
        assert npulab.check(graph(F, "y = Softmax(x)"), softmax).status == "different"
    assert npulab.check(graph(F, "y = Softmax(x)"), softmax, ranges={"x": (-20, 20)})


@pytest.mark.parametrize("stored", ["float16", "float32"])
def test_a_runtime_that_rounds_to_float16_needs_a_stated_error(stored):
    def halved(feeds):
        return np.tanh(feeds["x"]).astype("float16").astype(stored)

    tanh, ranges = graph(F, "y = Tanh(x)"), {"x": (0.01, 4)}
    statuses = [npulab.check(tanh, halved, max_error=most, ranges=ranges).status for most in (None, 1e-5, 1e-3)]
    assert statuses == ["different", "different", "equivalent"]


@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
@pytest.mark.parametrize("tail", [1, 1.2])
def test_a_narrow_runtime_is_judged_element_by_element_in_its_precision(precision, tail):
    def softmax(feeds):
        x = feeds["x"].astype(precision)
        powers = np.exp(x - x.max(1, keepdims=True)).astype("f")
        y = powers / powers.sum(1, keepdims=True)
        y[:, -1] *= tail if x.shape[1] > 64 and x.shape[1] % 64 else 1
        return y.astype(precision)

    model = graph("(float[4,n] x) => (float[4,n] y)", "y = Softmax(x)")
    with np.errstate(all="ignore"):
        assert npulab.check(model, softmax, precision=precision).status == ("equivalent" if tail == 1 else "different")


def test_a_narrow_runtime_must_hold_your_own_inputs():
    model, x = graph("(float[8] x) => (float[8] y)", "y = Mul(x, x)"), np.full(8, 300, "f")
    with np.errstate(over="ignore"):
        for inputs, status in (None, "equivalent"), ({"x": x}, "different"):
            verdict = npulab.check(model, lambda f: f["x"].astype("e") ** 2, inputs=inputs, precision="float16")
            assert verdict.status == status
    with pytest.raises(npulab.InputError, match="a second graph"):
        npulab.check(model, model, precision="float16")


def test_a_comparison_of_an_input_cannot_flip():
    model = graph(F, "a = Abs(x) c = Greater(a, $0.3) y = Where(c, x, $0.0)")
    for compare, status in (np.greater, "equivalent"), (np.greater_equal, "different"):
        assert npulab.check(model, lambda f, c=compare: f["x"] * c(abs(f["x"]), np.float32(0.3))).status == status


def test_a_stated_error_does_not_accept_anything_in_the_place_of_zeros():
    zeros = graph(F, "y = Sub(x, x)")
    assert npulab.check(zeros, lambda f: np.ones_like(f["x"]), max_error=0.01).status == "different"


def test_a_lower_bound_is_no_mask():
    assert not npulab.check(graph(F, "y = Clip(x, $-3.4e38, $6.0)"), lambda f: np.clip(f["x"], -1024, 6))


def test_a_sum_that_numpy_widens_is_the_same_sum():
    assert npulab.check(
        graph("(int32[4,n] x) => (int32[1,1] y)", "y = ReduceSum(x)"), lambda f: f["x"].sum(keepdims=True)
    )


def test_a_float16_graph_may_be_computed_wider_inside():
    model = graph("(float16[64,64] x) => (float16[64,64] y)", "a = Add(x, x) b = Mul(a, x) y = Sub(b, x)")
    with np.errstate(over="ignore"):
        assert npulab.check(model, lambda f: (2 * f["x"].astype("f") ** 2 - f["x"]).astype("float16"))


def test_nan_counts_only_when_asked_for():
    relu = graph(F, "y = Relu(x)")
    statuses = [npulab.check(relu, lambda f: np.fmax(f["x"], 0), special).status for special in (False, True)]
    assert statuses == ["equivalent", "different"]


def test_exact_allows_no_rounding():
    third = graph(F, "y = Div(x, $3.0)")
    assert npulab.check(third, lambda f: f["x"] / np.float32(3), exact=True)
    statuses = [npulab.check(third, lambda f: f["x"] * np.float32(1 / 3), exact=exact).status for exact in (0, 1)]
    assert statuses == ["equivalent", "different"]


def test_an_output_that_was_never_compared_is_inconclusive():
    model = graph(F, "a = Abs(x) b = Sub($-1.0, a) y = Sqrt(b)")
    assert npulab.check(model, lambda f: f["x"]).status == "inconclusive"


def test_a_runtime_keeps_its_own_jax_settings_and_may_overwrite_its_inputs():
    def runtime(feeds):
        assert not jax.config.jax_enable_x64
        feeds["x"] *= 2
        return {"i": jnp.argmax(feeds["x"], 1, keepdims=True), "y": feeds["x"], "spare": None}

    assert_equivalent(
        graph("(float[4,8] x) => (float[4,8] y, int64[4,1] i)", "y = Add(x, x) i = ArgMax<axis=1>(x)"), runtime
    )


def test_a_runtime_that_fails_on_some_inputs_is_different():
    def runtime(feeds):
        assert feeds["x"].shape[1] <= 100, "the buffer is full"
        return feeds["x"].max(1, keepdims=True)

    with pytest.raises(AssertionError, match="only the runtime fails: AssertionError: the buffer is full"):
        assert_equivalent(ROW_MAX, runtime)


@pytest.mark.parametrize(
    ("runtime", "message"),
    [
        (lambda x: x + 1, r"one dict of the inputs \['x'\]"),
        (lambda feeds: None, "no array of numbers"),
        (lambda feeds: {"out": feeds["x"]}, "no output named 'y'"),
        (lambda feeds: (feeds["x"], feeds["x"]), "the runtime gave 2"),
    ],
)
def test_a_function_that_is_no_runtime_of_this_graph_is_refused(runtime, message):
    with pytest.raises(npulab.InputError, match=message):
        npulab.check(graph(F, "y = Abs(x)"), runtime)


def test_another_shape_is_different():
    verdict = npulab.check(npulab.load(ROW_MAX), lambda feeds: feeds["x"].max(1))
    assert "float32[3], and should be float32[3, 1]" in verdict.reason


@pytest.mark.parametrize("case", range(6))
def test_onnxruntime_raises_no_alarm_on_random_graphs(case):
    model = npulab.fuzz.random_graph(0, case)
    runtime = session(to_onnx(model))
    assert npulab.check(model, lambda feeds: runtime.run(None, feeds), sizes=dict.fromkeys(model.symbols, (1, 40)))


def test_what_a_runtime_makes_of_an_inner_nan_is_no_fault():
    model = graph("(float[4,8] x) => (int64[4,1] y)", "r = Sqrt(x) y = ArgMax<axis=1>(r)")
    with np.errstate(invalid="ignore"):
        assert npulab.check(model, lambda feeds: np.sqrt(feeds["x"]).argmax(1, keepdims=True))
        assert npulab.check(model, lambda feeds: np.sqrt(feeds["x"]).argmin(1, keepdims=True)).status == "different"


def test_a_branch_that_was_solved_for_gets_every_probe():
    body = """c = Equal(rate, $16000) y = If(c) <then_branch = t () => (float[4] p) { p = Round(x) },
        else_branch = e () => (float[4] q) { q = Neg(x) }>"""
    model = graph("(float[4] x, int64 rate) => (float[4] y)", body)
    assert not npulab.check(model, lambda f: np.floor(f["x"] + 0.5) if f["rate"] == 16000 else -f["x"])


@pytest.mark.parametrize(
    ("op", "axis"),
    [
        ("LayerNormalization", 2),
        ("InstanceNormalization", 2),
        ("BatchNormalization", None),
    ],
)
def test_a_norm_may_fold_its_mean_into_its_bias(op, axis):
    gain, bias = np.float32([0.3, -1.7, 0.9]), np.float32([0.11, 1, -0.07])
    b, shape = npulab.GraphBuilder(), (3,) if op.startswith("Layer") else (3, 1)
    moments = [] if axis else [np.ones(3, "f"), np.full(3, 2**-14, "f")]
    model = b.build(y=b.op(op, b.input("x", "float32", (2, 3, 3)), gain, bias, *moments))

    def folded(feeds, epsilon=1e-5):
        x = feeds["x"]
        mean, variance = (x.mean(axis, keepdims=True), x.var(axis, keepdims=True)) if axis else np.float32([1, 2**-14])
        factor = gain.reshape(shape) / np.sqrt(variance + np.float32(epsilon))
        return x * factor + (bias.reshape(shape) - mean * factor)

    assert npulab.check(model, folded)
    assert npulab.check(model, lambda feeds: folded(feeds, 1.1e-5)).status == "different"


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_narrow_sigmoid_may_be_made_of_a_float32_tanh_but_must_keep_its_small_results(dtype):
    def sigmoid(feeds, least=0):
        y = np.tanh(feeds["x"].astype("f") / 2) / 2 + 0.5
        return np.where(y < least, 0, y).astype(dtype)

    model = graph(f"({dtype}[64] x) => ({dtype}[64] y)", "y = Sigmoid(x)")
    assert npulab.check(model, sigmoid)
    assert npulab.check(model, lambda feeds: sigmoid(feeds, 1e-3)).status == "different"


def test_what_onnx_leaves_open_is_neither_a_fault_nor_a_proof():
    def scatter(feeds):
        feeds["x"][feeds["i"][::-1]] = feeds["u"][::-1]  # the first of two updates counts
        return feeds["x"]

    model = graph("(float[9] x, int64[3] i, float[3] u) => (float[9] y)", "y = ScatterElements(x, i, u)")
    assert npulab.check(model, scatter)
    assert npulab.check(model, lambda feeds: feeds["x"]).status == "different"
    top = graph("(float[8] x) => (float[3] y)", "y, i = TopK<sorted = 0>(x, $[3])")
    for part in slice(-3, None), slice(3):
        assert "unsorted TopK" in npulab.check(top, lambda feeds, part=part: np.sort(feeds["x"])[part]).reason


def test_a_gross_error_that_noise_explains_on_ordinary_inputs_is_inconclusive():
    model = graph(F, "a = Add(x, $3000.5) y = Sub(a, $3000.5)")
    verdict = npulab.check(model, lambda f: np.where(abs(f["x"]) < 3, 0, f["x"]), precision="float16")
    assert verdict.status == "inconclusive" and "lost in noise on ordinary values" in verdict.reason
