import numpy as np
import pytest
from rewriting import assert_rewrites, formula

import npulab
from npulab.passes import Context
from npulab.passes.graph import Algebra, Broadcasts, Casts, Reshapes, Slices, Transposes


def graph(inputs, body, result="float", **lists):
    """Keywords are constants: a list is int64, and a string is a declaration such as "float {2}"."""
    constants = [
        item.replace(" {", f" {name} = {{")
        if isinstance(item, str)
        else f"int64[{len(item)}] {name} = {{{str(item)[1:-1]}}}"
        for name, item in lists.items()
    ]
    return f"({inputs}) => ({result}[] y) {'<' + ', '.join(constants) + '>' if constants else ''} {{{body}}}"


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (graph("float[n,3] x", "t = Expand(x, s) y = Abs(t)", s=[1, 3]), "Abs(x)"),
        (graph("float[n,1,1] x", "t = Expand(x, a) y = Expand(t, b)", a=[2, 1], b=[3]), "Expand(x, [1, 2, 3])"),
        (graph("float[n,3] x, float[3] z", "s = Shape(x) t = Expand(z, s) y = Add(x, t)"), "Add(x, z)"),
        (graph("float[n,3] x", "s = Shape(x) t = ConstantOfShape(s) y = Max(x, t)"), "Max(x, 0.0)"),
        (
            graph("float[2,1] x, float[1,1] z", "p = Expand(x, s) q = Expand(z, s) y = Add(p, q)", s=[2, 3]),
            "Add(x, Expand(z, [2, 3]))",
        ),
        (graph("float[n,3] x", "y = Expand(x, s)", s=[2, 3]), None),
        (graph("float[n,3] x", "y = Expand(x, s)", s=[1, 1, 3]), None),
        (graph("float[n,3] x, float[3] z", "t = Expand(z, s) y = Add(x, t)", s=[2, 3]), None),
    ],
)
def test_broadcasts(before, after):
    assert_rewrites([Broadcasts()], before, after)


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_a_chain_of_broadcast_to_becomes_one(dtype):
    b = npulab.GraphBuilder()
    y = b.input("x", "float32", ("n", 1))
    for target in ([-1, 1], [-1, 3], [2, -1, -1]):
        y = b.op("BroadcastTo", y, np.array(target, dtype))
    after = Broadcasts().run(b.build(y=y), Context())
    assert formula(after) == "BroadcastTo(x, [2, -1, 3])"
    x = np.arange(4, dtype=np.float32).reshape(4, 1)
    np.testing.assert_array_equal(npulab.run(after, {"x": x})["y"], np.broadcast_to(x, (2, 4, 3)))


CODES = {"float": 1, "uint8": 2, "int8": 3, "int16": 5, "int32": 6, "int64": 7, "bool": 9, "float16": 10, "double": 11}


@pytest.mark.parametrize(
    ("chain", "after"),
    [
        ("int32 int64 int32", "Identity(x)"),
        ("float16 float float16", "Identity(x)"),
        ("bool int64 float", "Cast(x, to=float32)"),
        ("uint8 int16 int8", "Cast(x, to=int8)"),
        ("int32 double float", "Cast(x, to=float32)"),
        ("float int32 float", None),
        ("float float16 float", None),
        ("int8 uint8 int16", None),
        ("int32 float int32", None),
        ("int64 double int64", None),
        ("int16 float int8", None),
        ("int32 bool int32", None),
    ],
)
def test_casts(chain, after):
    first, via, last = chain.split()
    before = graph(f"{first}[n] x", f"t = Cast<to={CODES[via]}>(x) y = Cast<to={CODES[last]}>(t)", last)
    assert_rewrites([Casts()], before, after)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (
            graph("float[n,6] x", "t = Reshape(x, a) y = Reshape(t, b)", a=[0, 2, 3], b=[0, 3, 2]),
            "Reshape(x, [0, 3, 2])",
        ),
        (
            graph("float[n,6] x", "t = Reshape(x, a) y = Reshape(t, b)", a=[-1, 3], b=[0, 3, 1]),
            "Reshape(x, [-1, 3, 1])",
        ),
        (graph("float[n,m] x", "t = Unsqueeze(x, a) y = Unsqueeze(t, b)", a=[-1], b=[0, 2]), "Unsqueeze(x, [0, 2, 4])"),
        (graph("float[1,n,1,1] x", "t = Squeeze(x, a) y = Squeeze(t, a)", a=[-1]), "Squeeze(x, [2, 3])"),
        (graph("float[n,6] x", "t = Reshape(x, a) u = Erf(t) y = Flatten(u)", a=[0, 2, 3]), "Erf(x)"),
        (graph("float[n,6] x", "t = ReduceSum<keepdims=0>(x, a) y = Unsqueeze(t, a)", a=[1]), "ReduceSum(x, [1])"),
        (graph("float[n,6] x", "t = ReduceSum<keepdims=0>(x, a) y = Unsqueeze(t, b)", a=[1], b=[0]), None),
        (graph("float[n,1,4] x", "t = Squeeze(x) y = Unsqueeze(t, a)", a=[0]), None),
        (graph("float[n,m,2] x", "t = Unsqueeze(x, a) y = Reshape(t, b)", a=[0], b=[0, 0, 0, 1, 2]), None),
    ],
)
def test_reshapes(before, after):
    assert_rewrites([Reshapes()], before, after)


THERE, BACK = "Transpose<perm=[1,2,0]>", "Transpose<perm=[2,0,1]>"


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (graph("float[n,2,3] x", f"t = {THERE}(x) y = {THERE}(t)"), "Transpose(x, perm=[2, 0, 1])"),
        (graph("float[n,2,3] x", f"t = {THERE}(x) u = Relu(t) y = {BACK}(u)"), "Relu(x)"),
        (
            graph("float[3,3,3] x", f"t = {THERE}(x) u = Sub(c, t) y = {BACK}(u)", c="float[3] {?}"),
            "Sub(const[3, 1, 1], x)",
        ),
        (
            graph("float[n,2,3] x, float[n,2,3] z", f"p = {THERE}(x) q = {THERE}(z) u = Add(p, q) y = {BACK}(u)"),
            "Add(x, z)",
        ),
        (graph("float[3,3,3] x, float[3] z", f"t = {THERE}(x) u = Add(t, z) y = {BACK}(u)"), None),
        (graph("float[3,3,3] x", f"t = {THERE}(x) u = Softmax(t) y = {BACK}(u)"), None),
        (graph("float[n,2,3] x", f"t = {THERE}(x) y = Relu(t)"), None),
    ],
)
def test_transposes(before, after):
    assert_rewrites([Transposes()], before, after)


TWO_SLICES = "t = Slice(x, a, b, k) y = Slice(t, c, d, k)"


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (graph("float[9] x", TWO_SLICES, a=[2], b=[-1], c=[1], d=[-2], k=[0]), "Slice(x, [3], [6], [0], [1])"),
        (graph("float[n] x", TWO_SLICES, a=[1], b=[5], c=[1], d=[9], k=[0]), "Slice(x, [2], [5], [0], [1])"),
        (graph("float[n] x", TWO_SLICES, a=[1], b=[5], c=[0], d=[-1], k=[0]), None),
        (
            graph("float[2] x, float[3] z", "t = Concat<axis=0>(x, z) u = Slice(t, a, b) y = Abs(u)", a=[2], b=[5]),
            "Abs(z)",
        ),
        (graph("float[2] x, float[3] z", "t = Concat<axis=0>(x, z) y = Slice(t, a, b)", a=[1], b=[5]), None),
        (graph("float[n,4] x", "p, q = Split<axis=1>(x, s) t = Concat<axis=-1>(p, q) y = Abs(t)", s=[1, 3]), "Abs(x)"),
        (graph("float[n,4] x", "p, q = Split<axis=1>(x, s) y = Concat<axis=1>(q, p)", s=[1, 3]), None),
        (
            graph("float[n] x, float[2] z", "t = Concat<axis=0>(x, z) y = Concat<axis=0>(t, x)"),
            "Concat(x, z, x, axis=0)",
        ),
    ],
)
def test_slices(before, after):
    assert_rewrites([Slices()], before, after)


def test_any_two_slices_of_a_fixed_axis_join_as_numpy_composes_them():
    rng, x = np.random.default_rng(0), np.arange(9, dtype=np.float32)
    for _ in range(150):
        b = npulab.GraphBuilder()
        y, expected = b.input("x", "float32", (9,)), x
        for _ in range(2):
            start, end, step = int(rng.integers(0, 7)), int(rng.integers(-11, 11)), int(rng.choice([-2, -1, 1, 2, 3]))
            y, expected = b.op("Slice", y, [start], [end], [0], [step]), expected[start:end:step]
        np.testing.assert_array_equal(npulab.run(Slices().run(b.build(y=y), Context()), {"x": x})["y"], expected)


X = "float[n] x"


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (graph(X, "y = Pow(x, c)", c="float {2}"), "Mul(x, x)"),
        (graph(X, "y = Pow(x, c)", c="int64 {-1}"), "Reciprocal(x)"),
        (graph(X, "t = Abs(x) y = Pow(t, c)", c="float {0.5}"), "Sqrt(Abs(x))"),
        (graph(X, "y = Pow(x, c)", c="float {0.5}"), None),
        (graph("int32[n] x", "y = Pow(x, c)", "int32", c="int32 {-1}"), None),
        (graph(X, "t = Mul(a, x) y = Div(t, b)", a="float {3}", b="float {4}"), "Mul(x, 0.75)"),
        (graph(X, "t = Div(a, x) y = Mul(t, b)", a="float {3}", b="float {4}"), None),
        (graph(X, "t = Mul(x, a) y = Mul(t, b)", a="float {1e36}", b="float {1e-36}"), None),
        (graph(X, "t = Add(x, a) y = Add(t, b)", a="float {1}", b="float {1e-9}"), None),
        (graph("int32[n] x", "t = Mul(x, a) y = Mul(a, t)", "int32", a="int32 {70000}"), "Mul(x, 605032704)"),
        (graph("int32[n] x", "t = Mul(x, a) y = Div(t, a)", "int32", a="int32 {4}"), None),
        (graph(X, "e = Erf(x) t = Neg(e) y = Add(t, x)"), "Sub(x, Erf(x))"),
        (graph(X, "t = Relu(x) y = Clip(t, a, b)", a="float {-2}", b="float {6}"), "Clip(x, 0.0, 6.0)"),
        (graph(X, "t = Relu(x) y = Clip(t, a, b)", a="float {-2}", b="float {-1}"), None),
    ],
)
def test_algebra(before, after):
    assert_rewrites([Algebra()], before, after)
