from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
from replay import graph, replays

import npulab
from npulab.equiv.numeric import control
from npulab.ir.formats.npz import load_arrays, save_arrays
from npulab.testing import assert_equivalent, assert_preserves

F = "(float[3,8] x) => (float[3,8] y)"
RELU, RELU6 = graph(F, "y = Relu(x)"), graph(F, "y = Clip(x, $0.0, $6.0)")


def stack(change=lambda b, x: x, layers=30, at=17):
    """Too large for every probe to run on the whole. Its inner values stay small, whatever the input."""
    b, rng = npulab.GraphBuilder(), np.random.default_rng(0)
    x = b.op("Tanh", b.input("x", "float32", ("n", 16)))
    for layer in range(layers):
        x = b.op("MatMul", x, rng.standard_normal((16, 16), np.float32) / 3, name=f"layer{layer}/product")
        x = b.op("Tanh", change(b, x) if layer == at else x, name=f"layer{layer}/tanh")
    return b.build(y=x)


def test_a_verdict_names_the_node_the_element_the_band_and_the_input():
    before = graph(F, "a = Tanh(x) b = Mul(a, $0.3) y = Sin(b)")
    verdict = npulab.check(before, graph(F, "p = Tanh(x) q = Mul(p, $0.31) y = Sin(q)"))
    assert (verdict.location.value, verdict.location.op, bool(verdict)) == ("q", "Mul", False)
    there = verdict.location.difference
    assert there.before == pytest.approx(0.3 * np.tanh(verdict.counterexample["x"][there.index]), rel=1e-6)
    assert there.after == pytest.approx(there.before * 0.31 / 0.3, rel=1e-6)
    assert 0 < there.band < 1e-6
    assert all(part in str(verdict) for part in ("different", "noise band", "ordinary values"))


def test_the_seed_decides_the_counterexample():
    first, again, other = (npulab.check(RELU, RELU6, seed=seed).counterexample["x"] for seed in (1, 1, 2))
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)


def test_ranges_hold_the_inputs_in():
    assert npulab.check(RELU, RELU6, ranges={"x": (-100, 6)}).status == "equivalent"
    verdict = npulab.check(RELU, RELU6, ranges={"x": (-100, 6.5)})
    assert 6 < verdict.counterexample["x"].max() <= 6.5


def test_own_samples_are_tried():
    key = np.random.default_rng(5).integers(-99, 99, (3, 8)).astype(np.float32)
    b = npulab.GraphBuilder()
    x = b.input("x", "float32", (3, 8))
    is_key = b.op("Equal", b.op("ReduceMax", b.op("Abs", b.op("Sub", x, key))), 0)
    backdoor = b.build(y=b.op("Where", is_key, x, b.op("Relu", x)))
    verdict = npulab.check(RELU, backdoor, inputs=[{"x": key + 1}, {"x": key}])
    assert verdict.input_kind == "your own sample 2"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"inputs": {"z": np.zeros(1)}}, "no input is named 'z'"),
        ({"inputs": {"x": np.zeros((3, 8))}}, "must be float32"),
        ({"shapes": {"x": (4, 8)}}, "has shape"),
        ({"ranges": {"x": (2, 1)}}, "holds no float32"),
        ({"budget": 0}, "positive"),
        ({"seed": -1}, "seed"),
        ({"max_error": 0}, "max_error must be a positive"),
        ({"max_error": "1%"}, "max_error must be a positive"),
        ({"max_error": 0.1, "exact": True}, "cannot go with exact"),
        ({"progress": True}, "progress must be a function"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(npulab.InputError, match=message):
        npulab.check(RELU, RELU, **options)


def test_running_out_of_budget_is_said():
    verdict = npulab.check(RELU, graph(F, "y = Max(x, $0.0)"), budget=1e-9)
    assert (verdict.status, "budget" in verdict.reason) == ("inconclusive", True)


@pytest.mark.parametrize(
    ("signature", "body", "message"),
    [
        ("(float[3,8] z) => (float[3,8] y)", "y = Relu(z)", "input 'z'"),
        ("(float[3,8] x) => (float[3,8] w)", "w = Relu(x)", "outputs are"),
        ("(double[3,8] x) => (double[3,8] y)", "y = Relu(x)", "float64"),
        ("(float[3,8] x) => (float[24] y)", "r = Relu(x) y = Reshape(r, $[24])", r"\[24\]"),
    ],
)
def test_another_signature_is_different(signature, body, message):
    with pytest.raises(AssertionError, match=f"different: .*{message}"):
        assert_equivalent(RELU, graph(signature, body))


def test_a_frozen_dimension_is_different():
    symbolic = graph("(float[N,8] x) => (float[N,8] y)", "y = Relu(x)")
    verdict = npulab.check(symbolic, RELU, shapes={"x": (3, 8)})
    assert verdict.status == "different"
    assert verdict.counterexample["x"].shape != (3, 8)


def test_special_values_are_a_note_unless_asked_for():
    before, after = graph(F, "z = Sub(x, x) y = Add(z, $1.0)"), graph(F, "s = Shape(x) y = Expand($1.0, s)")
    assert "special_values=True" in assert_equivalent(before, after).notes[0]
    assert npulab.check(before, after, special_values=True).status == "different"


def test_a_detour_through_float16_is_a_loss_of_accuracy():
    with pytest.warns(npulab.AccuracyWarning):
        verdict = npulab.check(
            RELU, graph(F, "h = Cast<to=10>(x) f = Cast<to=1>(h) y = Relu(f)"), ranges={"x": (-99, 99)}
        )
    assert verdict.status == "equivalent"
    assert 2**10 < verdict.accuracy_loss < 2**14


def test_exact_allows_no_rounding():
    before, after = graph(F, "y = Div(x, $3.0)"), graph(F, "y = Mul(x, $0.33333334)")
    assert [npulab.check(before, after, exact=exact).status for exact in (False, True)] == ["equivalent", "different"]


@pytest.mark.parametrize(
    ("prefix", "message"),
    [("a = Abs(x) n = Sub($-1.0, a) v = Sqrt(n)", "NaN"), ("t = Gather(x, $[7,7,7]) v = Add(t, x)", "index 7")],
)
def test_where_nothing_valid_was_compared_it_is_inconclusive(prefix, message):
    verdict = npulab.check(graph(F, f"{prefix} y = Neg(v)"), graph(F, f"{prefix} y = Mul(v, $-1.0)"))
    assert (verdict.status, message in verdict.reason) == ("inconclusive", True), verdict


def test_a_fault_in_a_large_graph_is_located_among_correct_changes():
    def wrong(b, x):
        return b.op("Mul", b.op("Neg", b.op("Neg", x)), 1.002, name="culprit")

    verdict = npulab.check(stack(), stack(wrong))
    assert (verdict.status, verdict.location.node) == ("different", "culprit")


def test_a_region_that_differs_on_one_inner_value_is_never_passed():
    verdict = npulab.check(stack(at=3), stack(lambda b, x: b.op("Where", b.op("Equal", x, 0.123456), 9, x), at=3))
    assert verdict.status != "equivalent"
    assert verdict.location.op in ("Equal", "Where")


def test_a_region_is_not_blamed_for_values_that_its_producers_cannot_give():
    def through_sine(clipped):
        return lambda b, x: b.op("Sin", b.op("Clip", x, -50, 50) if clipped else x)

    assert_equivalent(stack(through_sine(False)), stack(through_sine(True)))


@pytest.mark.parametrize(
    ("producer", "no_op"),
    [
        (lambda b, x: b.op("Mul", x, b.op("Sigmoid", x)), lambda b, x: b.op("Max", x, -1)),
        (
            lambda b, x: b.op("DequantizeLinear", b.op("QuantizeLinear", x, 0.1), np.float32(0.1)),
            lambda b, x: b.op("Relu", x),
        ),
    ],
)
def test_an_op_that_its_producers_make_needless_may_go(producer, no_op):
    assert_equivalent(stack(lambda b, x: no_op(b, producer(b, x))), stack(producer))


def test_a_second_trip_through_float16_may_go():
    def trip(b, x):
        return b.op("Cast", b.op("Cast", x, to="float16"), to="float32")

    assert_equivalent(
        stack(lambda b, x: trip(b, b.op("Relu", trip(b, x)))), stack(lambda b, x: b.op("Relu", trip(b, x)))
    )


def test_the_guard_of_a_fully_masked_softmax_may_not_go():
    def masked(b, x):
        return b.op("Softmax", b.op("Where", b.op("Greater", b.op("ReduceMax", x, [1]), 1.5), x, -np.inf))

    def guarded(b, x):
        weights = masked(b, x)
        return b.op("Where", b.op("IsNaN", weights), 0, weights)

    assert npulab.check(stack(guarded), stack(masked)).status == "different"


def test_whatever_is_in_an_own_sample_counts():
    before, after = graph(F, "y = Abs(x)"), graph(F, "p = Mul(x, x) y = Sqrt(p)")
    verdict = npulab.check(before, after, inputs={"x": np.full((3, 8), 1e20, np.float32)})
    assert verdict.input_kind == "your own sample 1"


def test_an_empty_main_size_hides_nothing():
    signature = "(float[N,4] x) => (float[N,4] y)"
    pair = graph(signature, "y = Relu(x)"), graph(signature, "y = Clip(x, $0.0, $6.0)")
    assert npulab.check(*pair, shapes={"x": (0, 4)}).status == "different"


def test_a_small_change_costs_about_one_run_an_input(monkeypatch):
    products, run_node = [], control.run_node

    def counting(node, operands, wide=False):
        products.append(node.op == "MatMul")
        return run_node(node, operands, wide)

    monkeypatch.setattr(control, "run_node", counting)
    verdict = assert_equivalent(stack(), stack(lambda b, x: b.op("Neg", b.op("Neg", x)), at=2))
    assert 3 * 5 < sum(products) < 1.25 * 30 * verdict.coverage.inputs


def test_the_reducer_leaves_a_few_nodes_and_small_shapes_that_still_replay(tmp_path):
    before, after = stack(lambda b, x: b.op("Relu", x)), stack(lambda b, x: b.op("LeakyRelu", x))
    small = npulab.reduce(before, after)
    assert [[node.op for node in side.nodes] for side in (small.before, small.after)] == [["Relu"], ["LeakyRelu"]]
    assert small.before.inputs[0].type.size <= 2
    small.save(tmp_path / "report")
    models = [onnx.load(tmp_path / "report" / f"{side}.onnx") for side in ("before", "after")]
    assert replays(*models, dict(np.load(tmp_path / "report" / "counterexample.npz")))


def test_arrays_of_any_name_and_dtype_survive_the_npz(tmp_path):
    arrays = {"file": np.array([1.5], ml_dtypes.bfloat16), "/a/b:0": np.array(3, ml_dtypes.int4), "x": np.eye(2)}
    save_arrays(arrays, tmp_path / "a.npz")
    again = load_arrays(tmp_path / "a.npz")
    assert [(name, a.dtype, a.tolist()) for name, a in again.items()] == [
        (n, a.dtype, a.tolist()) for n, a in arrays.items()
    ]


def test_a_version_1_counterexample_still_opens():
    arrays = load_arrays(Path(__file__).parent.parent / "samples" / "counterexample-v1.npz")
    assert {name: (a.dtype.name, a.tolist()) for name, a in arrays.items()} == {
        "x": ("float32", [[1.0, -2.5]]),
        "half": ("bfloat16", [0.5]),
    }


def test_assert_preserves_gives_the_result_or_a_readable_failure():
    twice = graph(F, "a = Neg(x) b = Neg(a) y = Relu(b)")
    assert len(assert_preserves("default", twice, must_change=True).nodes) == 1
    with pytest.raises(AssertionError, match="unchanged"):
        assert_preserves("dead-code", twice, must_change=True)
    with pytest.raises(
        AssertionError, match=r"(?s)'<lambda>' changed the results.*first at.*input +x: float32\[3, 8\]"
    ):
        assert_preserves(lambda _: RELU6, twice)


def test_a_fault_is_not_blamed_on_an_exact_cast_before_it_or_on_a_node_after_it():
    signature, rest = "(int64[8] n, float[8] x) => (float[8] y)", "f = Cast<to=1>(m) y = Mul(f, x)"
    before = graph(signature, f"m = Min(n, $200) {rest}")
    after = graph(signature, f"i = Cast<to=6>(n) c = Cast<to=7>(i) d = Min(c, $199) m = Max(d, c) {rest}")
    assert npulab.check(before, after, ranges={"n": (0, 300)}).location.value == "d"
