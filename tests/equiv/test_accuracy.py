"""Lost accuracy: when it is a fault, what the verdict says of it, and what `max_error` accepts."""

# ruff: noqa: E501 (a case reads best on one line)

import re

import numpy as np
import pytest
from replay import graph, oracle, replays, sketch

import npulab
from npulab.equiv.numeric.accuracy import distance

pytestmark = pytest.mark.filterwarnings("ignore:.*less accurate")

F = "(float[16,8] x) => (float[16,8] y)"
BOUNDED = {"ranges": {"x": (-4, 4)}}
TRIP = "h = Cast<to=10>(s) t = Cast<to=1>(h)"
# A signature, and a body in which `s` becomes `t`, either as it is or through float16.
RUINS = {
    "an offset": (F, "s = Add(x, $300.0) @ d = Sub(t, $300.0) y = Tanh(d)"),
    "deep among harmless roundings": (F, "a = MatMul(x, W) g = Cast<to=11>(a) b = Cast<to=1>(g) s = Add(b, $300.0) @ d = Sub(t, $300.0) e = Tanh(d) y = MatMul(e, W)"),
    "before a choice": (F, "s = Add(x, $300.0) @ d = Sub(t, $300.0) c = Greater(d, $-2.0) y = Where(c, d, $0.0)"),
    "before a choice that mostly gives 0": (F, "s = Add(x, $300.0) @ d = Sub(t, $300.0) c = Greater(d, $0.6) y = Where(c, d, $0.0)"),
    "before a label": ("(float[64,8] x) => (int64[64,1] y)", "s = Add(x, $8000.0) @ y = ArgMax<axis=1>(t)"),
    "beside a mask": (F, "s = Add(x, $300.0) @ d = Sub(t, $300.0) m = Expand($-1e9, $[1,8]) c = Concat<axis=0>(m, d) y = Slice(c, $[0], $[16], $[0])"),
    "of a float16 output": ("(float[16,8] x) => (float16[16,8] y)", "s = Add(x, $600.0) @ d = Sub(t, $600.0) y = Cast<to=10>(d)"),
}  # fmt: skip


def models(name):
    signature, body = RUINS[name]
    return [sketch(signature, body.replace("@", filling)) for filling in ("t = Identity(s)", TRIP)]


@pytest.mark.parametrize("name", RUINS)
def test_ruined_accuracy_is_different_and_blamed_on_the_node_that_rounds(name):
    verdict = npulab.check(*map(npulab.load, models(name)), **BOUNDED)
    assert (verdict.status, verdict.difference.kind, verdict.location.value) == ("different", "accuracy", "h"), verdict
    assert "adds most" in str(verdict)


def test_the_error_that_it_states_is_the_one_that_onnxruntime_shows():
    pair = models("an offset")
    verdict = npulab.check(*map(npulab.load, pair), **BOUNDED)
    assert replays(*pair, verdict.counterexample)
    before, after = (oracle(model, verdict.counterexample)[0] for model in pair)
    stated = float(re.search(r"L2 error is (\S+),", verdict.reason)[1])
    assert stated == pytest.approx(np.linalg.norm(after - before) / np.linalg.norm(before), rel=0.05)
    assert verdict.error == pytest.approx(np.abs(after - before).max(), rel=0.01)


def test_a_loss_that_only_the_users_own_sample_shows_counts():
    body = "s = Identity(x) @ m = ReduceMean(t, $[1]) y = Sub(t, m)"
    pair = [graph(F, body.replace("@", filling)) for filling in ("t = Identity(s)", TRIP)]
    sample = {"x": np.random.default_rng(0).normal(500, 1, (16, 8)).astype(np.float32)}
    assert npulab.check(*pair, **BOUNDED).status == "equivalent"
    assert npulab.check(*pair, inputs=sample, **BOUNDED).input_kind == "your own sample 1"


def test_max_error_accepts_a_loss_up_to_it():
    pair = list(map(npulab.load, models("an offset")))
    assert npulab.check(*pair, max_error=0.02, **BOUNDED).status == "different"
    verdict = npulab.check(*pair, max_error=0.2, **BOUNDED)
    assert (verdict.status, verdict.proved, "up to 0.2 was accepted" in str(verdict)) == ("equivalent", False, True)


def test_max_error_can_ask_for_more_than_the_default():
    pair = graph(F, "y = Abs(x)"), graph(F, f"s = Abs(x) {TRIP} y = Identity(t)")
    assert [npulab.check(*pair, max_error=most, **BOUNDED).status for most in (None, 1e-5)] == [
        "equivalent",
        "different",
    ]


def test_max_error_excuses_no_fault():
    assert (
        npulab.check(graph(F, "y = Mul(x, $0.3)"), graph(F, "y = Mul(x, $0.3001)"), max_error=0.1).status == "different"
    )


def test_max_error_accepts_what_a_quantizer_loses():
    body = "q, scale, zero = DynamicQuantizeLinear(x) d = DequantizeLinear(q, scale, zero) y = MatMul(d, W)"
    pair = graph(F, "y = MatMul(x, W)"), graph(F, body)
    statuses = [npulab.check(*pair, max_error=most, **BOUNDED).status for most in (None, 1e-4, 0.05)]
    assert statuses == ["different", "different", "equivalent"]


def test_max_error_is_a_bound_where_the_first_graph_is_narrow_too():
    body = "h = Cast<to=10>(x) k = Cast<to=10>($@) s = Add(h, k) d = Sub(s, k) y = Cast<to=1>(d)"
    pair = [sketch(F, body.replace("@", offset)) for offset in ("24.0", "200.0")]
    verdicts = [npulab.check(*map(npulab.load, pair), max_error=most, **BOUNDED) for most in (0.01, 0.1)]
    assert [each.status for each in verdicts] == ["different", "equivalent"]


def test_max_error_accepts_another_calibration_on_ordinary_inputs():
    body = "q = QuantizeLinear(a, $@) y = DequantizeLinear(q, $@)"
    pair = [graph(F, "a = Abs(x) " + body.replace("@", scale)) for scale in ("0.02", "0.03")]
    assert [npulab.check(*pair, max_error=most).status for most in (1e-3, 0.05)] == ["different", "equivalent"]


def test_a_stated_loss_allows_overflow_only_on_inputs_that_the_user_does_not_expect():
    pair = graph(F, "y = Mul(x, x)"), graph(F, "h = Cast<to=10>(x) s = Mul(h, h) y = Cast<to=1>(s)")
    assert "overflow on large inputs" in npulab.check(*pair, max_error=0.01).notes[-1]
    assert npulab.check(*pair, max_error=0.01, **BOUNDED)
    for options in {"ranges": {"x": (-500, 500)}}, {"inputs": {"x": np.full((16, 8), 300, "f")}}:
        assert npulab.check(*pair, max_error=0.01, **options).difference.kind == "overflow"


def test_float16_outputs_still_get_their_numbers():
    narrow = graph("(float[16,8] x) => (float16[16,8] y)", "a = Mul(x, $1.1) y = Cast<to=10>(a)")
    verdict = npulab.check(graph(F, "y = Identity(x)"), narrow)
    assert verdict.status == "different"
    assert verdict.error == pytest.approx(1 / 11, rel=0.02)
    assert "9.1e-02" in str(verdict)


def test_a_distance_is_the_relative_l2_error():
    exact, noise = np.random.default_rng(0).normal(size=(2, 500))
    assert distance(exact + noise / 100, exact) == pytest.approx(np.linalg.norm(noise) / np.linalg.norm(exact) / 100)
    assert distance(np.array([1, 2, 3, 4]), np.array([1, 2, 3, 5])) == 0.25


def test_a_ruin_is_reduced_to_the_nodes_that_cause_it():
    before, after = map(npulab.load, models("deep among harmless roundings"))
    small = npulab.reduce(before, after, npulab.check(before, after, **BOUNDED))
    assert len(small.after.nodes) < len(after.nodes) - 3
    assert "Cast" in [node.op for node in small.after.nodes]
