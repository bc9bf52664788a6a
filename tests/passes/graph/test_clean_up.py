import numpy as np
import pytest
from rewriting import assert_rewrites, formula

import npulab
from npulab.passes import Context
from npulab.passes.graph import (
    AddZero,
    CommonSubexpressions,
    ConstantBranches,
    DeadCode,
    FoldConstants,
    Identities,
    ShapeArithmetic,
)

SIZES_OF_X = "s = Shape(x) a = Gather(s, i0) b = Gather(s, i1)"
INDICES = "int64[1] i0 = {0}, int64[1] i1 = {1}, int64[1] rest = {-1}, int64[1] two = {2}, int64[1] four = {4}"


def reshaped(shape, target):
    body = f"{SIZES_OF_X} ab = Mul(a, b) t = Concat<axis=0>({target}) y = Reshape(x, t)"
    return f"(float[{shape}] x) => (float[] y) <{INDICES}> {{{body}}}"


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (reshaped("3,4", "b, a"), "Reshape(x, [4, 3])"),
        (reshaped("n,m,8", "a, b, two, four"), "Reshape(x, [0, 0, 2, 4])"),
        (reshaped("n,m,8", "a, b, rest, four"), "Reshape(x, [0, 0, 2, 4])"),
        (reshaped("n,m,4", "ab, four"), "Reshape(x, [-1, 4])"),
        (reshaped("n,m,4", "a, rest"), "Reshape(x, [0, -1])"),
        (
            "(float[n,m,5] x) => (int64[3] y) {r = Relu(x) t = Transpose<perm=[2,0,1]>(r) y = Shape(t)}",
            None,
        ),
        (
            "(float[n,6] x) => (int32[1] y) <int32 k = {2}> {s = Shape<start=1>(x) c = Cast<to=6>(s) y = Div(c, k)}",
            "[3]",
        ),
        ("(float[n,m] x) => (int64[1] y) {y = Shape<start=1>(x)}", None),
        (
            """(float[n] x) => (int64[1] y) <int32 k = {1000000000}>
            {s = Shape(x) c = Cast<to=6>(s) p = Mul(c, k) q = Div(p, k) y = Cast<to=7>(q)}""",
            None,
        ),
    ],
)
def test_shape_arithmetic(before, after):
    assert_rewrites([ShapeArithmetic()], before, after)


def test_sizes_are_not_trusted_behind_a_reshape_whose_computed_zero_would_copy():
    # At m = 0 the target is [0, -1], so r is [n, 0] and not [m, n].
    before = f"""(float[n,m] x) => (int64[2] y) <{INDICES}>
        {{{SIZES_OF_X} t = Concat<axis=0>(b, rest) r = Reshape(x, t) y = Shape(r)}}"""
    assert_rewrites([ShapeArithmetic()], before, "Shape(Reshape(x, Concat(Shape(x, start=1), [-1], axis=0)))")


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("(float[n] x) => (float[n] y) <float a = {2}, float b = {3}> {c = Mul(a, b) y = Add(x, c)}", "Add(x, 6.0)"),
        ("(float[n] x) => (int64 y) <int64 a = {7}, int64 b = {-2}> {y = Div(a, b)}", "-3"),
        ("(float[n] x) => (int64 y) <int64 a = {7}, int64 b = {0}> {y = Div(a, b)}", None),
        ("(float[n] x) => (float[] y) <int64[2] s = {1024, 1024}> {y = ConstantOfShape(s)}", None),
        ("(float[n] x) => (float[] y) <int8[2] q = {1, 2}, float s = {0.5}> {y = DequantizeLinear(q, s)}", None),
    ],
)
def test_fold_constants(before, after):
    assert_rewrites([FoldConstants()], before, after)


def test_a_folded_view_shares_the_weights():
    b = npulab.GraphBuilder()
    weights = b.constant(np.ones((4, 6), np.float32))
    folded = FoldConstants().run(b.build(b.op("Reshape", weights, [2, 12])), Context())
    assert folded.outputs[0].shape == (2, 12) and np.shares_memory(folded.outputs[0].data, weights.data)


def inside(line, constants="", dtype="float", shape="n,3"):
    constants = constants and f"<{constants}>"
    return f"({dtype}[{shape}] x) => ({dtype}[] y) {constants} {{{line} y = Abs(t)}}"


@pytest.mark.parametrize(
    "before",
    [
        inside("t = Identity(x)"),
        inside("t = Cast<to=1>(x)"),
        inside("t = Transpose<perm=[0,1]>(x)"),
        inside("t = Concat<axis=0>(x)"),
        inside("t = Reshape(x, s)", "int64[2] s = {0, 3}"),
        inside("t = Slice(x, a, b)", "int64[2] a = {0, 0}, int64[2] b = {9223372036854775807, 3}"),
        inside("t = Pad(x, p)", "int64[4] p = {0, 0, 0, 0}"),
        inside("t = Mul(c, x)", "float[3] c = {1, 1, 1}"),
        inside("t = Sub(x, c)", "float c = {0}"),
        inside("t = Add(x, c)", "int32 c = {0}", dtype="int32"),
        inside("u = Neg(x) t = Neg(u)"),
        inside("t = Where(c, x, z)", "bool c = {1}, float z = {5}"),
    ],
)
def test_identities_go(before):
    assert_rewrites([Identities()], before, "Abs(x)")


@pytest.mark.parametrize(
    "before",
    [
        inside("t = Mul(x, c)", "float c = {0.999992}"),
        inside("t = Mul(x, c)", "float[1,1,1] c = {1}"),
        inside("t = Mul(x, c)", "float[2,1] c = {1, 1}"),
        inside("t = Div(c, x)", "float c = {1}"),
        inside("t = Clip(x)"),  # it makes an infinity finite
        inside("t = Add(x, c)", "float c = {0}"),
        inside("t = Slice(x, a, b)", "int64[1] a = {0}, int64[1] b = {-1}"),
        inside("t = Slice(x, a, b)", "int64[1] a = {0}, int64[1] b = {100000}"),
        inside("t = Slice(x, a, b, k, a)", "int64[1] a = {-1}, int64[1] b = {-9}, int64[1] k = {1}"),
        inside("t = Pad(x, p)", "int64[4] p = {0, 1, 0, -1}"),
        inside("t = Transpose(x)", shape="3,3"),
        "(float[n] x) => (float[n] y) {y = Identity(x)}",
    ],
)
def test_near_identities_stay(before):
    assert_rewrites([Identities()], before, None)


def test_a_float_zero_is_dropped_unless_a_division_reads_its_sign():
    assert_rewrites([AddZero()], inside("t = Add(x, c)", "float c = {0}"), "Abs(x)")
    assert_rewrites([AddZero()], inside("u = Add(x, c) v = Neg(u) t = Reciprocal(v)", "float c = {0}"), None)


def test_common_subexpressions_merge_across_equal_constants_and_operand_order():
    before = """(float[n] x) => (float[n] y) <float a = {2}, float b = {2}>
        {p = Mul(x, a) q = Mul(b, x) r = Exp(p) s = Exp(q) y = Add(r, s)}"""
    assert_rewrites([CommonSubexpressions()], before, "Add(Exp(Mul(x, 2.0)), Exp(Mul(x, 2.0)))")
    b = npulab.GraphBuilder()
    x = b.input("x", "float32", ("n",))
    merged = CommonSubexpressions().run(b.build(p=b.op("Exp", x), q=b.op("Exp", x), r=b.op("Exp", x)), Context())
    assert formula(merged) == "Exp(x); Identity(Exp(x)); Identity(Exp(x))"
    assert [value.name for value in merged.outputs] == ["p", "q", "r"]


@pytest.mark.parametrize(
    "lines",
    [
        "p = Sub(x, a) q = Sub(a, x)",
        "p = Mul(x, a) q = Mul(x, minus)",
        "p = Softmax<axis=0>(x) q = Softmax<axis=1>(x)",
        "p = Mul(x, a) q = Mul(x, deep)",
    ],
)
def test_unlike_nodes_are_not_merged(lines):
    constants = "float a = {0.0}, float minus = {-0.0}, float[1,1,1] deep = {0.0}"
    assert_rewrites(
        [CommonSubexpressions()], f"(float[n,n] x) => (float[] p, float[] q) <{constants}> {{{lines}}}", None
    )


def test_dead_code():
    b = npulab.GraphBuilder()
    x = b.input("x", "float32", ("n",))
    b.op("Exp", b.op("Neg", x))
    assert [node.op for node in DeadCode().run(b.build(b.op("Abs", x)), Context()).nodes] == ["Abs"]


@pytest.mark.parametrize(("condition", "after"), [(1, "Neg(Mul(x, 3.0))"), (0, "Neg(Exp(x))")])
def test_an_if_on_a_constant_becomes_its_branch(condition, after):
    before = f"""(float[n] x) => (float[n] y) <bool c = {{{condition}}}> {{
        t = If(c) <then_branch = a () => (float[n] p) <float k = {{3}}> {{p = Mul(x, k)}},
                   else_branch = b () => (float[n] q) {{q = Exp(x)}}>
        y = Neg(t)}}"""
    assert_rewrites([ConstantBranches()], before, after)
