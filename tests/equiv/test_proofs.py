"""Proofs, and attacks on them: no mutant that onnxruntime tells apart may be proved."""

# ruff: noqa: E501 (a case reads best on one line)

import re

import numpy as np
import pytest
import z3
from replay import graph, oracle, replays, sketch

import npulab
from npulab.equiv.numeric.terms import Side, Terms
from npulab.equiv.proof.formulas import FORMULAS, literal

F = "(float[3,8] x, float[3,8] z) => (float[3,8] y)"
I64 = "(int64[N] x) => (int64[N] y)"
PROVED = {
    "integers regrouped": (I64, "a = Add(x, $5) b = Mul(a, $3) y = Sub(b, x)", "a = Mul(x, $2) y = Add(a, $15)"),
    "a remainder by a mask": (I64, "y = Mod(x, $8)", "y = BitwiseAnd(x, $7)"),
    "a clip in two steps": (I64, "y = Clip(x, $-3, $1000)", "a = Max(x, $-3) y = Min(a, $1000)"),
    "every byte": ("(uint8[N] x) => (int64[N] y)", "c = Cast<to=7>(x) y = Div(c, $3)", "c = Cast<to=7>(x) m = Mul(c, $171) y = Div(m, $512)"),
    "a factor taken out": (F, "a = Mul(x, $4.0) b = Mul(z, $4.0) y = Add(a, b)", "a = Add(x, z) y = Mul(a, $4.0)"),
    "a choice as a maximum": (F, "c = Less(x, z) w = Where(c, z, x) y = Tanh(w)", "m = Max(x, z) y = Tanh(m)"),
    "a transposed product": ("(float[3,3] x, float[3,3] z) => (float[3,3] y)", "m = MatMul(x, z) y = Transpose(m)", "a = Transpose(x) b = Transpose(z) y = MatMul(b, a)"),
}  # fmt: skip
SWAPS = {"Add": "Sub", "Mul": "Add", "Div": "Mod", "Max": "Min", "Min": "Max", "BitwiseAnd": "BitwiseOr", "Tanh": "Sin", "Transpose": "Identity"}  # fmt: skip


def mutants(body):
    for match in re.finditer(r"\w+(?=\()|(?<=\$)-?\d+|(?<=\()\w, \w(?=\))", body):
        old = match[0]
        new = old[::-1].replace(" ,", ", ") if "," in old else SWAPS.get(old) if old.isalpha() else str(int(old) + 1)
        if new:
            yield body[: match.start()] + new + body[match.end() :]


@pytest.mark.parametrize("name", PROVED)
def test_a_right_rewrite_is_proved_and_no_wrong_mutant_of_it(name):
    signature, first, second = PROVED[name]
    before = sketch(signature, first)
    original = npulab.load(before)
    assert npulab.check(original, graph(signature, second)).proved
    rng, wrong = np.random.default_rng(0), 0
    shapes = {value: [4096 if size == "N" else size for size in value.shape] for value in original.inputs}
    feeds = {value.name: (rng.standard_normal(shape) * 900).astype(int).astype(value.dtype) for value, shape in shapes.items()}  # fmt: skip
    for after in (sketch(signature, body) for body in mutants(second)):
        if replays(before, after, feeds):
            verdict = npulab.check(original, npulab.load(after))
            assert (verdict.status, verdict.proved) == ("different", False)
            wrong += 1
    assert wrong >= 2


@pytest.mark.filterwarnings("ignore:.*less accurate")
@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("y = Add(x, z)", "a = Mul(x, $1e37) b = Div(a, $1e37) y = Add(b, z)"),
        ("y = Add(x, z)", "a = Add(x, $65536.0) b = Sub(a, $65536.0) y = Add(b, z)"),
        ("y = Add(x, z)", "h = Cast<to=16>(x) f = Cast<to=1>(h) y = Add(f, z)"),
        ("q = Div(x, x) y = Mul(q, z)", "y = Identity(z)"),
        ("y = Softmax(x)", "a = Add(x, $1.0) y = Softmax(a)"),
    ],
)
def test_what_overflows_or_loses_accuracy_or_was_only_tried_is_not_proved(before, after):
    assert not npulab.check(graph(F, before), graph(F, after)).proved


@pytest.mark.parametrize(
    ("body", "before", "after", "x"),
    [
        ("p = Add(x, $50.0) r = Sqrt(p) a = Less(r, $1.0) b = GreaterOrEqual(r, $1.0) n = Not(a) y = @(n, b)", "Or", "And", -60),
        ("a = Less(x, $1.0) b = GreaterOrEqual(x, $1.0) n = Not(a) y = @(n, b)", "Or", "And", np.nan),
        ("p = Add(x, $1000.0) a = Greater(p, $1000.0) b = Greater(x, $0.0) y = @(a, b)", "Or", "And", 1e-6),
        ("p = Add(x, $1000.0) y = Greater(@)", "p, $1000.0", "x, $0.0", 1e-6),
        ("p = Mul(x, x) y = @", "Greater(p, $0.0)", "Cast<to=9>(x)", 1e-30),
    ],
)  # fmt: skip
def test_logic_that_holds_over_the_reals_alone_is_not_proved(body, before, after, x):
    models = [sketch("(float[4] x) => (bool[4] y)", body.replace("@", each)) for each in (before, after)]
    assert replays(*models, {"x": np.full(4, x, np.float32)})
    assert not npulab.check(*map(npulab.load, models), special_values=bool(np.isnan(x))).proved


def test_a_second_graph_that_may_divide_by_zero_is_not_proved():
    after = graph(I64, "s = Sub(x, $123456789) d = Div(s, s) e = Mul(d, $0) y = Add(x, e)")
    verdict = npulab.check(graph(I64, "y = Identity(x)"), after)
    assert 123456789 in verdict.counterexample["x"]


def test_the_solver_finds_one_integer_in_billions():
    before = sketch(I64, "y = Identity(x)")
    after = sketch(I64, "m = Mul(x, $2654435761) h = BitwiseAnd(m, $4294967295) e = Equal(h, $99) y = Where(e, $0, x)")
    verdict = npulab.check(npulab.load(before), npulab.load(after))
    assert replays(before, after, verdict.counterexample)


def test_each_step_of_a_pipeline_counts_its_proved_regions():
    result = npulab.optimize(graph(F, "a = Neg(x) b = Neg(a) y = Add(b, z)"))
    (step,) = (step for step in result.steps if step.changed and step.verdict.coverage.regions)
    assert step.verdict.coverage.proved_regions == 1
    assert "1 of 1 changed regions" in str(result)


@pytest.mark.parametrize("kind", ["int32", "uint32"])
@pytest.mark.parametrize(
    "call",
    [
        *(f"{op}(x, z)" for op in ("Add", "Sub", "Mul", "Div", "Mod", "Max", "Min", "BitwiseAnd", "BitwiseXor")),
        *("Mod<fmod=1>(x, z)", "Abs(x)", "BitwiseNot(x)", "Cast<to=3>(x)", "Cast<to=7>(x)", "Cast<to=9>(x)"),
    ],
)
def test_a_formula_gives_what_onnxruntime_gives(kind, call):
    result = {"3": "int8", "7": "int64", "9": "bool"}.get(call[8], kind) if call.startswith("Cast") else kind
    model = sketch(f"({kind}[6] x, {kind}[6] z) => ({result}[6] y)", f"y = {call}")
    x, z = np.array([[7, -7, 7, -7, 2**31 - 1, 0], [2, 2, -2, -2, 300, 5]]).astype(kind)
    step, context = Side(npulab.load(model), Terms()).outputs[0].step, z3.Context()
    for *operands, expected in zip(x, z, oracle(model, {"x": x, "z": z})[0]):
        formula = FORMULAS.get(step.node)(step, *(literal(n, x.dtype, context) for n in operands[: len(step.reads)]))
        assert z3.simplify(formula).eq(literal(expected, expected.dtype, context))
