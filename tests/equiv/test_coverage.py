"""Branches, loops, bounds and sizes: what must run before two graphs are called equivalent."""

# ruff: noqa: E501 (a case reads best on one line)

import numpy as np
import pytest
from replay import graph, oracle, replays, sketch

import npulab
from npulab.equiv.checker import ordinary_inputs

MODE = "(int64 k, float[4] x) => (float[4] y)"
ROWS = "(float[N,4] x) => (float[A,4] y)"
LIST = "(float[N] x) => (float[A] y)"


def branching(test, then, otherwise="q = Abs(x)"):
    return f"{test} y = If(c) <then_branch = a () => (float[?] p) {{ {then} }}, else_branch = b () => (float[?] q) {{ {otherwise} }}>"


def looping(trips, step):
    return f"y = Loop({trips}, , x) <body = r (int64 i, bool go, float[4] s) => (bool on, float[4] t) {{ on = Identity(go) {step} }}>"


def scanning(step):
    return f"n, y = Scan($0, x) <num_scan_inputs = 1, body = r (int64 m, float v) => (int64 o, float w) {{ u = Add(m, $1) e = Equal(u, $40) {step} g = Neg(v) w = Where(e, g, v) }}>"


LONG = "s = Size(x) c = Greater(s, $300)"
# A signature, a body with a gap, what fills it before and after, and the value whose node is to blame.
FAULTS = {
    "a branch behind a hash": (MODE, branching("m = Mul(k, $48271) h = Mod(m, $65536) c = Equal(h, $12345)", "u = @(x) p = Exp(u)"), "Sin", "Cos", "u"),
    "a branch within a branch": (MODE, branching("c = Greater(k, $5000)", "h = Mod(k, $97) d = Equal(h, $13) p = If(d) <then_branch = e () => (float[4] u) { u = @(x) }, else_branch = f () => (float[4] v) { v = Neg(x) }>"), "Sin", "Cos", "u"),
    "a rare value in a rare branch": (MODE, branching("c = Equal(k, $777)", "t = Mul(x, $0.5) u = Min(t, $@) p = Sin(u)"), "900.0", "901.0", "u"),
    "a branch behind a narrow window on what it reads": (LIST, branching("s = ReduceSum<keepdims=0>(x) g = Greater(s, $37.0) l = Less(s, $37.1) c = And(g, l)", "p = @(x)"), "Relu", "Abs", "p"),
    "a branch behind the first of its tokens": ("(int64[N] k, float[N] x) => (float[N] y)", branching("s = Gather(k, $0) c = Equal(s, $101)", "m = Mod<fmod=@>(k, $7) p = Cast<to=1>(m)"), "0", "1", "m"),
    "a fault beside what the condition rules out": (LIST, branching("s = Gather(x, $0) c = Equal(s, $7.0)", "t = @ p = Mul(t, x)"), "Abs(s)", "Min(x, $7.0)", None),
    "a position in 16 bits": ("(float[N] x) => (int64[1] y)", "a = ArgMax(x) t = Cast<to=@>(a) y = Cast<to=7>(t)", "6", "5", "t"),
    "a square of the round": (MODE, looping("k", "q = Mul(i, i) e = Greater(q, $40000) u = @(s) t = Where(e, u, s)"), "Sin", "Cos", "u"),
    "a branch for long inputs": (LIST, branching(LONG, "u = @(x) p = Exp(u)"), "Sin", "Cos", "u"),
    "a late round": (MODE, looping("k", "l = Less(i, $60) u = @(s) t = Where(l, s, u)"), "Sin", "Cos", "u"),
    "a counter that is not reset": (LIST, scanning("o = Where(e, @, u)"), "$0", "u", "o"),
    "the third tile": (LIST, "s = Size(x) d = Div(s, $48) m = Min(d, $@) f = Cast<to=1>(m) y = Mul(x, f)", "9223372036854775807", "4", "m"),
    "a size that meets a fixed axis": ("(float[N,24] x) => (float[N,24] y)", "a = Shape<end=1>(x) b = Shape<start=1>(x) e = @(a, b) f = Cast<to=1>(e) y = Mul(x, f)", "Less", "LessOrEqual", "e"),
    "two tests on a size": (LIST, "s = Size(x) a = Mod(s, $16) b = Mod(s, $5) e = Equal(a, $0) f = Equal(b, $3) c = And(e, f) u = @(x) y = Where(c, u, x)", "Sin", "Cos", "u"),
    "a square of a size in 32 bits": (LIST, "s = Size(x) c = Cast<to=@>(s) m = Mul(c, c) f = Cast<to=1>(m) y = Mul(x, f)", "7", "6", None),
    "a cap on an input that is a size": ("(float[1] x, int64[1] k) => (float[A] y)", "m = @ y = Expand(x, m)", "Identity(k)", "Min(k, $[20000])", None),
    "a length in half precision": (LIST, "s = Size(x) h = Cast<to=@>(s) f = Cast<to=1>(h) y = Div(x, f)", "1", "10", "h"),
    "a cap on a scaled length": (LIST, "s = Size(x) f = Cast<to=1>(s) q = Mul(f, $0.001) m = @ y = Mul(x, m)", "Min(q, $8.0)", "Identity(q)", None),
    "a length under a mask of bits": ("(float[N] x) => (int64 y)", "s = Size(x) y = BitwiseAnd(s, $@)", "2097151", "4194303", "y"),
    "a tensor that is empty at small sizes": (ROWS, "s = Slice(x, $[700], $[9223372036854775807], $[0]) u = @(s) y = Concat<axis=0>(x, u)", "Sin", "Cos", "u"),
}  # fmt: skip


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_off_the_usual_path_is_caught_and_located(name):
    signature, body, *fillings, culprit = FAULTS[name]
    before, after = (sketch(signature, body.replace("@", filling)) for filling in fillings)
    verdict = npulab.check(npulab.load(before), second := npulab.load(after))
    assert verdict.status == "different", verdict
    assert replays(before, after, verdict.counterexample)
    blamed = next(node for node in second.walk() if node.name == (verdict.location.inner or verdict.location.node))
    assert culprit in (None, blamed.output.name), verdict


CORRECT = {
    "factors merged in a loop": (MODE, looping("k", "a = Mul(s, $0.3) b = Mul(a, $0.7) t = Tanh(b)"), looping("k", "b = Mul(s, $0.21) t = Tanh(b)")),
    "a step taken out of a loop": (MODE, looping("k", "e = Sigmoid(x) t = Mul(s, e)"), "e = Sigmoid(x) " + looping("k", "t = Mul(s, e)")),
    "a branch made a choice": (MODE, branching("c = Greater(k, $3)", "p = Sin(x)"), "c = Greater(k, $3) p = Sin(x) q = Abs(x) y = Where(c, p, q)"),
    "a shape folded into a branch": (MODE, *(branching(f"n = {size} m = ReduceMax<keepdims=0>(x) c = Greater(m, $0.5)", "f = Cast<to=1>(n) p = Exp(f)", "q = Cast<to=1>(n)").replace("y = If", "z = If") + " y = Mul(x, z)" for size in ("Shape(x)", "Identity($[4])"))),
    "what the condition implies": (MODE, *(branching("m = ReduceMin<keepdims=0>(x) c = Greater(m, $0.0)", f"p = {op}(x)") for op in ("Abs", "Identity"))),
}  # fmt: skip


@pytest.mark.parametrize("name", CORRECT)
def test_a_right_rewrite_of_control_flow_raises_no_alarm(name):
    signature, *bodies = CORRECT[name]
    verdict = npulab.check(*(graph(signature, body) for body in bodies))
    assert verdict.status == "equivalent", verdict


def test_a_branch_that_differs_where_few_inputs_lead_is_not_equivalent():
    test = "m = ReduceProd<keepdims=0>(x) c = Equal(m, $1.0)"
    before, after = (sketch(MODE, branching(test, f"p = {op}(x)")) for op in ("Abs", "Identity"))
    assert replays(before, after, {"k": np.int64(0), "x": np.float32([-2, -0.5, 1, 1])})
    assert npulab.check(npulab.load(before), npulab.load(after)).status != "equivalent"


def test_a_loop_is_entered_with_few_rounds_whatever_a_branch_in_it_needs():
    inner = "a = Greater(i, $12) t = If(a) <then_branch = e () => (float[4] u) { u = @(s) }, else_branch = f () => (float[4] v) { v = Neg(s) }>"
    verdict = npulab.check(*(graph(MODE, looping("k", inner.replace("@", op))) for op in ("Sin", "Cos")))
    assert verdict.status == "different" and verdict.counterexample["k"] <= 64


def test_a_causal_mask_from_shapes_is_checked():
    mask = "r = Range($0, $3, $1) k = Range($0, $5, $1) q = Unsqueeze(r, $[1]) c = LessOrEqual(k, q)"
    mask = f"a = Shape<start=1,end=2>(x) n = Squeeze(a) {mask.replace('$3', 'n')}"
    bodies = (f"{mask} u = {twice} y = Where(c, u, x)" for twice in ("Add(x, x)", "Mul(x, $2.0)"))
    assert npulab.check(*(graph("(float[N,3,5] x) => (float[N,3,5] y)", body) for body in bodies))


def test_a_scalar_input_may_meet_thresholds_beyond_its_dtype():
    body = "s = Size(x) e = Add(s, k) r = Range(k, e, $1) c = Cast<to=@>(r) d = Cast<to=7>(c) y = Add(x, d)"
    pair = [graph("(int64[N] x, int64 k) => (int64[N] y)", body.replace("@", to)) for to in ("7", "1")]
    assert npulab.check(*pair, ranges={"x": (0, 9)}).status == "equivalent"
    assert npulab.check(*pair, inputs={"x": np.int64([1]), "k": np.int64(2**24 + 1)}).status == "different"


def test_a_right_rewrite_in_a_rare_branch_is_covered_and_proved():
    pair = (graph(MODE, branching("c = Equal(k, $16000)", then)) for then in ("p = Add(x, x)", "p = Mul(x, $2.0)"))
    verdict = npulab.check(*pair)
    assert (verdict.proved, verdict.coverage.branches) == (True, ("the then-branch of y",)), verdict


def test_a_changed_branch_that_never_ran_is_named():
    test = "t = Tanh(x) m = ReduceMax<keepdims=0>(t) c = Greater(m, $2.0)"
    inner = "{} p = If(c) <then_branch = e () => (float[4] u) {{ u = {}(x) }}, else_branch = f () => (float[4] v) {{ v = Neg(x) }}>"
    pair = (graph(MODE, branching("c = Greater(k, $0)", inner.format(test, op).replace("c =", "d =").replace("If(c", "If(d"))) for op in ("Sin", "Cos"))  # fmt: skip
    verdict = npulab.check(*pair)
    assert verdict.status == "inconclusive"
    assert "the then-branch of p" in verdict.reason


def test_a_branch_that_the_users_ranges_rule_out_need_not_run():
    pair = [graph(MODE, branching("c = Equal(k, $16000)", f"p = {op}(x)")) for op in ("Sin", "Cos")]
    assert npulab.check(*pair, ranges={"k": (0, 8000)}).status == "equivalent"


def test_a_second_graph_that_never_ends_is_not_equivalent():
    body = "y = Loop(, go, x) <body = r (int64 i, bool on, float[4] s) => (bool more, float[4] t) {{ more = Less(i, ${}) t = Abs(s) }}>"
    pair = (graph("(bool go, float[4] x) => (float[4] y)", body.format(end)) for end in (3, 2**62))
    verdict = npulab.check(*pair, ranges={"go": (1, 1)}, budget=2)
    assert verdict.status == "inconclusive"


def test_a_bound_that_is_too_dear_to_pass_is_inconclusive_until_the_size_is_bounded():
    pair = graph(ROWS, "y = Slice(x, $[0], $[1000000000], $[0])"), graph(ROWS, "y = Identity(x)")
    verdict = npulab.check(*pair)
    assert (verdict.status, "N past 1,000,000,000" in verdict.coverage.untried[0]) == ("inconclusive", True)
    verdict = npulab.check(*pair, sizes={"N": (1, 512)})
    assert (verdict.status, verdict.coverage.sizes) == ("equivalent", {"N": (1, 512)})


def test_sizes_include_both_ends_and_nothing_beyond():
    pair = graph(ROWS, "y = Slice(x, $[0], $[100], $[0])"), graph(ROWS, "y = Identity(x)")
    assert npulab.check(*pair, sizes={"N": (20, 100)}).status == "equivalent"
    assert len(npulab.check(*pair, sizes={"N": (20, 101)}).counterexample["x"]) == 101


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sizes": {"M": (1, 2)}}, "no symbol is named 'M'; the symbols are 'N'"),
        ({"sizes": {"N": 5}}, "two integers"),
        ({"sizes": {"N": (3, 2)}}, "rising order"),
        ({"sizes": {"N": (1, 4)}, "shapes": {"N": 8}}, "outside its sizes"),
        ({"shapes": {"N": (1, 2)}}, "takes one size"),
        ({"shapes": {"N": 3, "x": (2, 4)}}, "dimension N is 3"),
    ],
)
def test_bad_sizes_are_named(options, message):
    same = graph(ROWS, "y = Relu(x)")
    with pytest.raises(npulab.InputError, match=message):
        npulab.check(same, same, **options)


def test_a_symbols_name_gives_the_main_size_and_survives_lowering():
    result = npulab.optimize(graph(ROWS, "a = Neg(x) y = Abs(a)"), to="device", shapes={"N": 6}, sizes={"N": (1, 8)})
    assert result.graph.inputs[0].shape == (6, 4)


@pytest.mark.parametrize(
    ("signature", "body"),
    [
        ("(float[P,4] past, float[T,4] x, float[M,4] mask) => (float[A,4] y)", "c = Concat<axis=0>(past, x) y = Sub(c, mask)"),
        ("(float[N,K] x) => (float[N,8] y)", "c = Concat<axis=0>(W, W, W, W, W) y = MatMul(x, c)"),
        ("(float[1,1,N] x) => (float[1,1,A] y)", "y = AveragePool<kernel_shape=[30], dilations=[50]>(x)"),
    ],
)  # fmt: skip
def test_valid_sizes_are_solved_for(signature, body):
    model = sketch(signature, body)
    assert oracle(model, ordinary_inputs(npulab.load(model), None, 0))[0].size


@pytest.mark.parametrize("behind", [0, 60])
def test_a_verdict_does_not_depend_on_the_size_of_the_graph(behind):
    def centred(times):
        b = npulab.GraphBuilder()
        x = b.input("x", "float32", (3, 8))
        for _ in range(behind):
            x = b.op("Mul", x, 1.25)
        for _ in range(times):
            x = b.op("Sub", x, b.op("ReduceMean", x, [1]))
        return b.build(y=b.op("Tanh", x))

    assert npulab.check(centred(2), centred(1)).status == "equivalent"


def test_the_error_of_a_different_verdict_is_measured():
    verdict = npulab.check(graph(ROWS, "y = Mul(x, $1.5)"), graph(ROWS, "y = Mul(x, $2.0)"))
    assert verdict.error == pytest.approx(0.25)


def test_inner_values_are_solved_for():
    """No random input makes all eight products negative, and only then does the padding win."""
    signature, product = "(float[1,8] x) => (float[1,1] y)", "a = MatMul(x, W) b = MatMul(a, W)"
    before = sketch(signature, f"{product} y = ReduceMax(b, $[1])")
    after = sketch(signature, f"{product} p = Pad(b, $[0,0,0,8]) y = ReduceMax(p, $[1])")
    verdict = npulab.check(npulab.load(before), npulab.load(after))
    assert replays(before, after, verdict.counterexample)
    assert np.all(oracle(before, verdict.counterexample)[0] < 0)


def test_progress_is_reported():
    lines = []
    npulab.check(graph(ROWS, "y = Relu(x)"), graph(ROWS, "y = Max(x, $0.0)"), progress=lines.append)
    assert lines[1].startswith("checking: 2 trials")


def test_a_branch_that_only_rounding_reaches_is_not_taken_for_dead():
    test = "f = Cast<to=1>(k) g = Add(f, $1.0) a = Equal(f, g) r = Mod(k, $1009) b = Equal(r, $77) c = And(a, b)"
    before, after = (sketch(MODE, branching(test, f"p = {op}(x)")) for op in ("Relu", "Neg"))
    assert replays(before, after, {"k": np.array(100_900_077), "x": np.ones(4, np.float32)})
    assert npulab.check(npulab.load(before), npulab.load(after)).status != "equivalent"


def test_a_verdict_names_the_branch_that_it_excused():
    before, after = (graph(LIST, branching(LONG, f"p = {op}(x)")) for op in ("Relu", "Neg"))
    verdict = npulab.check(before, after, sizes={"N": (1, 300)})
    assert verdict.status == "equivalent"
    assert verdict.coverage.unreachable[0].startswith("the then-branch")
    assert "no input reaches" in str(verdict)


@pytest.mark.parametrize("option", ["sizes", "ranges", "shapes"])
def test_bounds_that_are_no_mapping_are_refused(option):
    model = graph(LIST, "y = Relu(x)")
    with pytest.raises(npulab.InputError, match=f"{option} must be a dict"):
        npulab.check(model, model, **{option: [("N", (1, 2))]})


def test_a_size_that_must_agree_with_an_inputs_elements_is_not_taken_for_fixed():
    signature = "(float[N] x, int64[1] n) => (float[A] y)"
    body = "s = Shape(x) t = Mul(s, $1000) d = Sub(t, n) e = Abs(d) z = Gather($[0], e) c = Cast<to=1>(z) a = Add(x, c) y = Slice(a, $[0], $[@])"
    pair = [graph(signature, body.replace("@", end)) for end in ("40", "50")]

    def status(*lengths, **options):
        samples = [{"x": np.ones(n, np.float32), "n": np.array([1000 * n])} for n in lengths]
        return npulab.check(*pair, inputs=samples, **options).status

    assert [status(5), status(5, 9), status(5, 45)] == ["inconclusive", "inconclusive", "different"]
    assert status(5, 9, sizes={"N": (5, 9)}) == "equivalent"


def test_a_dear_graph_is_tried_with_an_empty_cache():
    w = np.random.default_rng(0).normal(0, 1 / 64, (2048, 2048)).astype(np.float32)

    def pooled(in_two):
        b = npulab.GraphBuilder()
        x, past = (b.input(name, "float32", ("batch", f"{name}_length", 2048)) for name in ("x", "past"))

        def total(rows):
            return b.op("ReduceSum", b.op("Exp", b.op("Tanh", b.op("MatMul", rows, w))), [1])

        if not in_two:
            return b.build(y=b.op("Div", x, total(b.op("Concat", past, x, axis=1))))
        cached = total(past)
        return b.build(y=b.op("Div", x, b.op("Add", b.op("Div", b.op("Mul", cached, cached), cached), total(x))))

    verdict = npulab.check(pooled(False), pooled(True))
    assert verdict.status == "different" and verdict.counterexample["past"].shape[1] == 0
    assert npulab.check(pooled(False), pooled(True), sizes={"past_length": (1, 64)}).status == "equivalent"
