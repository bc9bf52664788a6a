import pytest
from rewriting import assert_rewrites

from npulab.passes.graph import FoldAffine, FoldPad, Gemm

STATISTICS = "float[4] g = {?}, float[4] o = {?}, float[4] m = {?}, float[4] v = {?}"
NORM = "y = BatchNormalization<epsilon=0.01>(t, g, o, m, v)"


def graph(shape, constants, body):
    return f"(float[{shape}] x) => (float[] y) <{STATISTICS}, {constants}> {{{body}}}"


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (
            graph("n,4,5,5", "float[4,2,3,3] w = {?}", f"t = Conv<group=2>(x, w) {NORM}"),
            "Conv(x, const[4, 2, 3, 3], const[4], group=2)",
        ),
        (
            graph("n,6,3", "float[6,2,2] w = {?}", f"t = ConvTranspose<group=2>(x, w, g) {NORM}"),
            "ConvTranspose(x, const[6, 2, 2], const[4], group=2)",
        ),
        (
            graph("n,4", "float[4,4] w = {?}", f"t = Gemm<alpha=2.0, beta=0.5, transB=1>(x, w, g) {NORM}"),
            "Gemm(x, const[4, 4], const[4], alpha=2, transB=1)",
        ),
        (
            graph("n,2,4", "float[4,4] w = {?}", "p = MatMul(x, w) q = Add(o, p) y = Mul(q, g)"),
            "Add(MatMul(x, const[4, 4]), const[4])",
        ),
        (
            graph("n,4,4", "float[4,4,1] w = {?}, float[4,1] c = {?}", "p = Conv(x, w) q = Sub(p, c) y = Div(q, c)"),
            "Conv(x, const[4, 4, 1], const[4])",
        ),
        (graph("n,4,4", "float[4,4,1] w = {?}", "t = Conv(x, w) y = Mul(t, g)"), None),
        (graph("n,4,4", "float[4,4] w = {?}", f"t = MatMul(x, w) {NORM}"), None),
        (graph("n,4", "float[4,4] w = {?}", "t = MatMul(x, w) y = Div(g, t)"), None),
        (graph("n,4", "float[4,4] w = {?}, float c = {1e-9}", "t = Gemm(x, w, g) y = Add(t, c)"), None),
        (graph("n,4", "float[4,4] w = {?}, float c = {0}", "t = MatMul(x, w) y = Div(t, c)"), None),
        (graph("n,4", "float[4,4] w = {?}", "t = MatMul(x, w) u = Mul(t, g) y = Add(t, u)"), None),
    ],
)
def test_fold_affine(before, after):
    assert_rewrites([FoldAffine()], before, after)


def padded(body, pads="0,0,1,0,0,1", fill=0):
    return graph("n,2,6", f"float[2,2,3] w = {{?}}, int64[6] p = {{{pads}}}, float c = {{{fill}}}", body)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (padded("t = Pad(x, p) y = Conv<pads=[0,2]>(t, w)"), "Conv(x, const[2, 2, 3], pads=[1, 3])"),
        (
            padded("t = Pad(x, p) y = AveragePool<kernel_shape=[3]>(t)"),
            "AveragePool(x, kernel_shape=[3], count_include_pad=1, pads=[1, 1])",
        ),
        (
            padded("r = Relu(x) t = Pad(r, p) y = MaxPool<kernel_shape=[3]>(t)"),
            "MaxPool(Relu(x), kernel_shape=[3], pads=[1, 1])",
        ),
        (
            padded("t = Pad(x, p, c) y = MaxPool<kernel_shape=[3]>(t)", fill="-inf"),
            "MaxPool(x, kernel_shape=[3], pads=[1, 1])",
        ),
        (padded("t = Pad(x, p) y = MaxPool<kernel_shape=[3]>(t)"), None),
        (padded("r = Relu(x) t = Pad(r, p) y = MaxPool<kernel_shape=[1]>(t)"), None),
        (padded("t = Pad(x, p) y = AveragePool<kernel_shape=[3], pads=[1,0]>(t)"), None),
        (padded("t = Pad(x, p) y = AveragePool<kernel_shape=[3], strides=[2], ceil_mode=1>(t)"), None),
        (padded("t = Pad(x, p, c) y = Conv(t, w)", fill=1), None),
        (padded('t = Pad<mode="reflect">(x, p) y = Conv(t, w)'), None),
        (padded('t = Pad(x, p) y = Conv<auto_pad="SAME_UPPER">(t, w)'), None),
        (padded("t = Pad(x, p) y = Conv(t, w)", pads="1,0,0,0,0,0"), None),
        (padded("t = Pad(x, p) y = Conv(t, w)", pads="0,0,-1,0,0,0"), None),
    ],
)
def test_fold_pad(before, after):
    assert_rewrites([FoldPad()], before, after)


@pytest.mark.parametrize(
    ("shape", "body", "after"),
    [
        ("n,4", "t = MatMul(x, w) y = Add(g, t)", "Gemm(x, const[4, 4], const[4])"),
        ("4,n", "u = Transpose(x) t = MatMul(u, w) y = Add(t, g)", "Gemm(x, const[4, 4], const[4], transA=1)"),
        ("4,4", "u = Transpose<perm=[0,1]>(x) y = MatMul(u, w)", None),
        ("n,4", "t = MatMul(x, w) y = Add(t, w)", None),
        ("n,2,4", "t = MatMul(x, w) y = Add(t, g)", None),
    ],
)
def test_gemm(shape, body, after):
    assert_rewrites([Gemm()], graph(shape, "float[4,4] w = {?}", body), after)
