import pytest
from rewriting import assert_rewrites

from npulab.passes.graph import Gelu, Norms, Softmax

CONSTANTS = """int64[1] last = {-1}, int64[1] first = {0}, float zero = {0}, float half = {0.5}, float one = {1},
    float two = {2}, float three = {3}, float four = {4}, float eps = {1e-6}, float[4] w = {?}, float[4] b = {?},
    float[4,1] column = {?}, float root = {1.41421356}, float rough = {1.4142}, float slope = {-0.70710678},
    float k = {0.79788456}, float cubic = {0.044715}"""


def graph(body, shape="n,4"):
    return f"(float[{shape}] x) => (float[{shape}] y) <{CONSTANTS}> {{{body}}}"


CENTRED = "m = ReduceMean(x, last) d = Sub(x, m) s = Pow(d, two) v = ReduceMean(s, last) e = Add(v, eps) r = Sqrt(e)"
MEAN_OF_SQUARES = """t = ReduceSum<keepdims=0>(x, last) m = Div(t, four)
    s = Mul(x, x) u = ReduceSum<keepdims=0>(s, last)
    q = Div(u, four) mm = Mul(m, m) g = Sub(q, mm) v = Max(zero, g) vk = Unsqueeze(v, last) mk = Unsqueeze(m, last)
    d = Sub(x, mk) e = Add(vk, eps) r = Sqrt(e) i = Reciprocal(r) f = Mul(i, w) p = Mul(d, f) y = Add(p, b)"""
ROOT_MEAN_SQUARE = "s = Pow(x, two) v = ReduceMean(s, last) e = Add(v, eps) r = Sqrt(e) i = Div(one, r) p = Mul(x, i)"
LAYER_NORM = "LayerNormalization(x, const[4], const[4], epsilon=1e-06)"


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (graph(f"{CENTRED} p = Div(d, r) q = Mul(p, w) y = Add(b, q)"), LAYER_NORM),
        (graph(f"{CENTRED} y = Div(d, r)"), "LayerNormalization(x, const[4], epsilon=1e-06)"),
        (
            graph(f"{CENTRED} p = Div(d, r) y = Mul(p, column)", "4,4"),
            "Mul(LayerNormalization(x, const[4], epsilon=1e-06), const[4, 1])",
        ),
        (graph(MEAN_OF_SQUARES), LAYER_NORM),
        (graph(f"{ROOT_MEAN_SQUARE} y = Mul(w, p)"), "RMSNormalization(x, const[4], epsilon=1e-06)"),
        (graph(f"{CENTRED} y = Div(x, r)"), None),
        (graph(f"{CENTRED} y = Div(d, r)".replace("last", "first"), "4,4"), None),
        (graph(f"{CENTRED} y = Div(d, r)".replace("v = ReduceMean", "v = ReduceMean<keepdims=0>"), "4,4"), None),
        (graph(MEAN_OF_SQUARES.replace("Div(u, four)", "Div(u, three)")), None),
        (graph(MEAN_OF_SQUARES.replace("Max(zero, g)", "Max(one, g)")), None),
        (graph(MEAN_OF_SQUARES.replace("Unsqueeze(m, last)", "Unsqueeze(m, first)"), "4,4"), None),
    ],
)
def test_norms(before, after):
    assert_rewrites([Norms()], before, after)


ERF = "a = Div(x, root) e = Erf(a) s = Add(e, one) p = Mul(x, s) y = Mul(p, half)"
TANH = """h = Mul(x, half) c = Pow(x, three) d = Mul(c, cubic) u = Add(x, d) a = Mul(u, k) t = Tanh(a) s = Add(t, one)
    y = Mul(h, s)"""


@pytest.mark.parametrize(
    ("body", "after"),
    [
        (ERF, "Gelu(x)"),
        ("h = Mul(half, x) a = Mul(x, slope) e = Erf(a) s = Sub(one, e) y = Mul(h, s)", "Gelu(x)"),
        ("z = Mul(x, three) " + ERF.replace("(x,", "(z,"), "Gelu(Mul(x, 3.0))"),
        (TANH, "Gelu(x, approximate=tanh)"),
        (ERF.replace("root", "rough"), None),
        (ERF.replace("Add(e, one)", "Sub(one, e)"), None),
        (ERF.replace("Erf", "Tanh"), None),
        (TANH.replace("Pow(x, three)", "Pow(x, two)"), None),
    ],
)
def test_gelu(body, after):
    assert_rewrites([Gelu()], graph(body), after)


SHIFTED = "m = ReduceMax(x, first) d = Sub(x, m) e = Exp(d) s = ReduceSum(e, first)"


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (graph(f"{SHIFTED} y = Div(e, s)"), "Softmax(x, axis=0)"),
        (graph(f"{SHIFTED} l = Log(s) y = Sub(d, l)"), "LogSoftmax(x, axis=0)"),
        (graph(f"{SHIFTED} y = Div(e, s)".replace("Max(x, first", "Max(x, last")), None),
        (graph(f"{SHIFTED} y = Div(e, s)".replace("first", "last").replace("Sum", "Sum<keepdims=0>"), "4,4"), None),
        (graph("e = Exp(x) s = ReduceSum(e, last) y = Div(e, s)"), None),
    ],
)
def test_softmax(before, after):
    assert_rewrites([Softmax()], before, after)
