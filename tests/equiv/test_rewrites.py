"""Wrong and right rewrites of many kinds, model-labelled. onnxruntime must confirm each counterexample."""

# ruff: noqa: E501 (a case reads best on one line)

import pytest
from replay import graph, replays, sketch

import npulab

pytestmark = pytest.mark.filterwarnings("ignore:.*less accurate")

F = "(float[3,8] x) => (float[3,8] y)"
F2 = "(float[3,8] x, float[3,8] z) => (float[3,8] y)"
FB = "(float[3,8] x) => (bool[3,8] y)"
FI = "(float[3,8] x) => (int64[3,1] y)"
H = "(float16[4,8] x) => (float16[4,8] y)"
D = "(double[4,8] x, double[8,8] z) => (double[4,8] y)"
I32 = "(int32[12] x) => (int32[12] y)"
I64 = "(int64[12] x) => (int64[12] y)"
N = "(float[N,4] x) => (float[A,B] y)"
NM = "(float[N,M] x) => (float[A,B] y)"
CACHE = "(float[3,4] x, float[N,4] z) => (float[1,4] y)"
IMAGE = "(float[1,2,H,W] x) => (float[1,2,A,B] y)"
LOOKUP = "(float[6,4] x, int64[3] i) => (float[3,4] y)"

FAULTS = {
    "strict comparison": (FB, "y = Greater(x, $0.37)", "y = GreaterOrEqual(x, $0.37)"),
    "strict comparison behind arithmetic": (FB, "a = Mul(x, $4.0) b = Add(a, $3.0) y = Less(b, $10.0)", "a = Mul(x, $4.0) b = Add(a, $3.0) y = LessOrEqual(b, $10.0)"),
    "strict comparison of two inputs": ("(float[3,8] x, float[3,8] z) => (bool[3,8] y)", "a = Less(x, z) y = Not(a)", "y = Greater(x, z)"),
    "strict comparison behind a product": (F, "a = MatMul(x, W) s = Sigmoid(a) c = Greater(s, $0.5) y = Where(c, $1.0, s)", "a = MatMul(x, W) s = Sigmoid(a) c = GreaterOrEqual(s, $0.5) y = Where(c, $1.0, s)"),
    "threshold narrowed from double": (FB, "d = Cast<to=11>(x) y = Greater(d, $0.1d)", "y = Greater(x, $0.1)"),
    "round half up": (F, "y = Round(x)", "a = Add(x, $0.5) y = Floor(a)"),
    "floor for truncation": (F, "a = Cast<to=6>(x) y = Cast<to=1>(a)", "y = Floor(x)"),
    "narrow window": (F, "y = Tanh(x)", "a = Sub(x, $41.5) b = Abs(a) c = Less(b, $0.01) t = Tanh(x) y = Where(c, a, t)"),
    "narrow window behind a product": (F, "m = MatMul(x, W) y = Tanh(m)", "m = MatMul(x, W) a = Sub(m, $41.5) b = Abs(a) c = Less(b, $0.001) t = Tanh(m) y = Where(c, a, t)"),
    "far clip": (F, "y = Relu(x)", "y = Clip(x, $0.0, $20000.0)"),
    "very far clip": (F, "y = Relu(x)", "y = Clip(x, $0.0, $1e12)"),
    "clip deep inside": (F, "a = MatMul(x, W) t = Tanh(a) y = MatMul(t, W)", "a = MatMul(x, W) t = Tanh(a) b = MatMul(t, W) y = Min(b, $4.0)"),
    "softmax without its maximum": (F, "y = Softmax(x)", "e = Exp(x) s = ReduceSum(e, $[-1]) y = Div(e, s)"),
    "naive softplus": (F, "y = Softplus(x)", "e = Exp(x) a = Add(e, $1.0) y = Log(a)"),
    "guard against zero dropped": (F, "n = ReduceL2(x, $[1]) m = Max(n, $1e-12) y = Div(x, m)", "n = ReduceL2(x, $[1]) y = Div(x, n)"),
    "epsilon outside the root": (F, "p = Mul(x, x) m = ReduceMean(p, $[1]) e = Add(m, $1e-8) r = Sqrt(e) y = Div(x, r)", "p = Mul(x, x) m = ReduceMean(p, $[1]) e = Sqrt(m) r = Add(e, $1e-8) y = Div(x, r)"),
    "root of a square": (F, "p = Mul(x, x) y = Sqrt(p)", "y = Identity(x)"),
    "power of a power": (F, "p = Pow(x, $2.0) y = Pow(p, $1.5)", "y = Pow(x, $3.0)"),
    "quotient with itself": (F2, "q = Div(x, x) y = Mul(q, z)", "y = Identity(z)"),
    "mask by product": (F, "c = Greater(x, $0.0) l = Log(x) y = Where(c, l, $0.0)", "c = Greater(x, $0.0) l = Log(x) m = Cast<to=1>(c) y = Mul(m, l)"),
    "tiny addend dropped": (F, "y = Add(x, $1e-7)", "y = Identity(x)"),
    "constant with six digits": (F, "y = Mul(x, $0.00012345678)", "y = Mul(x, $0.000123)"),
    "error beside a huge mask": (F, "c = Greater(x, $0.0) a = Mul(x, $2.0) y = Where(c, a, $-1e9)", "c = Greater(x, $0.0) a = Mul(x, $2.01) y = Where(c, a, $-1e9)"),
    "finite mask for an infinite one": ("(float[3,8] x, bool[3,8] m) => (float[3,8] y)", "a = Where(m, x, $-1e30) y = Softmax(a)", "a = Where(m, x, $-10000.0) y = Softmax(a)"),
    "last index on a tie": (FI, "y = ArgMax<axis=1>(x)", "y = ArgMax<axis=1, select_last_index=1>(x)"),
    "clip before argmax": (FI, "a = Clip(x, $-50.0, $50.0) y = ArgMax<axis=1>(a)", "y = ArgMax<axis=1>(x)"),
    "saturation before argmax": (FI, "a = Tanh(x) y = ArgMax<axis=1>(a)", "y = ArgMax<axis=1>(x)"),
    "one position left out": ("(float[1,200] x) => (float[1,1] y)", "y = ReduceMax(x, $[1])", "a = Slice(x, $[0], $[77], $[1]) b = Slice(x, $[78], $[200], $[1]) c = Concat<axis=1>(a, b) y = ReduceMax(c, $[1])"),
    "half sum overflows": ("(float16[4,8] x) => (float16[4,1] y)", "f = Cast<to=1>(x) m = ReduceMean(f, $[1]) y = Cast<to=10>(m)", "f = Cast<to=1>(x) s = ReduceSum(f, $[1]) h = Cast<to=10>(s) g = Cast<to=1>(h) m = Div(g, $8.0) y = Cast<to=10>(m)"),
    "half epsilon vanishes": (F, "a = Abs(x) e = Add(a, $1e-12) y = Log(e)", "a = Abs(x) h = Cast<to=10>($1e-12) f = Cast<to=1>(h) e = Add(a, f) y = Log(e)"),
    "double constant narrowed": (D, "a = MatMul(x, z) y = Mul(a, $0.1d)", "a = MatMul(x, z) y = Mul(a, $0.10000000149011612d)"),
    "integer through float": (I32, "f = Cast<to=1>(x) y = Cast<to=6>(f)", "y = Identity(x)"),
    "integer product and quotient": (I64, "a = Div(x, $3) y = Mul(a, $3)", "y = Identity(x)"),
    "integer quotient by a float reciprocal": (I64, "y = Div(x, $7)", "f = Cast<to=1>(x) b = Mul(f, $0.14285715) y = Cast<to=7>(b)"),
    "sign of a remainder": (I64, "y = Mod(x, $8)", "y = Mod<fmod=1>(x, $8)"),
    "one integer value": (I64, "y = Identity(x)", "c = Equal(x, $123456) y = Where(c, $0, x)"),
    "midpoint overflows": ("(uint8[9] x, uint8[9] z) => (int32[9] y)", "a = Cast<to=6>(x) b = Cast<to=6>(z) y = Add(a, b)", "s = Add(x, z) y = Cast<to=6>(s)"),
    "trip through bool": (I64, "b = Cast<to=9>(x) y = Cast<to=7>(b)", "y = Min(x, $1)"),
    "negative index": (LOOKUP, "y = Gather(x, i)", "j = Max(i, $0) y = Gather(x, j)"),
    "index guard dropped": (LOOKUP, "j = Clip(i, $-6, $5) y = Gather(x, j)", "y = Gather(x, i)"),
    "repeated index": ("(float[6] x, int64[3] i, float[3] u) => (float[6] y)", 'y = ScatterElements<reduction="add">(x, i, u)', "g = Gather(x, i) s = Add(g, u) y = ScatterElements(x, i, s)"),
    "slice bound": (N, "y = Slice(x, $[0], $[1000], $[0])", "y = Identity(x)"),
    "large slice bound": (N, "y = Slice(x, $[0], $[65536], $[0])", "y = Identity(x)"),
    "slice from the end": (N, "y = Slice(x, $[-40], $[9223372036854775807], $[0])", "y = Identity(x)"),
    "sizes taken as equal": (NM, "s = Shape(x) t = Transpose(x) y = Reshape(t, s)", "y = Transpose(x)"),
    "size of one broadcasts": ("(float[N,4] x, float[M,4] z) => (float[A,4] y)", "s = Shape(z) y = Expand(x, s)", "y = Identity(x)"),
    "size through a narrow type": (N, "s = Shape<end=1>(x) b = Cast<to=2>(s) f = Cast<to=1>(b) y = Mul(x, f)", "s = Shape<end=1>(x) f = Cast<to=1>(s) y = Mul(x, f)"),
    "ceil mode on odd sizes": (IMAGE, "y = MaxPool<kernel_shape=[2,2], strides=[2,2], ceil_mode=1>(x)", "y = MaxPool<kernel_shape=[2,2], strides=[2,2]>(x)"),
    "padding counted": (IMAGE, "y = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1]>(x)", "y = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1], count_include_pad=1>(x)"),
    "quantizer removed": (F, "q = QuantizeLinear(x, $0.05) y = DequantizeLinear(q, $0.05)", "y = Clip(x, $0.0, $12.75)"),
    "scale before a quantizer": (F, "a = Mul(x, $1.01) q = QuantizeLinear(a, $0.05) y = DequantizeLinear(q, $0.05)", "q = QuantizeLinear(x, $0.05) y = DequantizeLinear(q, $0.05)"),
    "sign of a tiny result": (F, "a = Tanh(x) y = Mul(a, $1e-20)", "a = Tanh(x) y = Mul(a, $-1e-20)"),
    "sign of an infinite mask": ("(float[3,8] x, bool[3,8] m) => (float[3,8] y)", "i = Div($-1.0, $0.0) y = Where(m, x, i)", "i = Div($1.0, $0.0) y = Where(m, x, i)"),
    "NaN for minus infinity": (F, "r = Relu(x) y = Log(r)", "y = Log(x)"),
    "beside an empty input": ("(float[3,8] x, float[0,8] z) => (float[3,8] y)", "c = Concat<axis=0>(z, x) y = Relu(c)", "c = Concat<axis=0>(z, x) s = Sqrt(c) y = Mul(s, s)"),
    "NaN with an empty cache": (CACHE, "c = Concat<axis=0>(z, x) y = ReduceMean(c, $[0])", "m = ReduceSum(z, $[0]) s = Shape<end=1>(z) n = Cast<to=1>(s) a = Div(m, n) p = Mul(a, n) q = ReduceSum(x, $[0]) t = Add(p, q) k = Add(n, $3.0) y = Div(t, k)"),
    "maximum of an empty cache subtracted": (CACHE, "c = Concat<axis=0>(z, x) y = ReduceMax(c, $[0])", "m = ReduceMax(z, $[0]) o = ReduceMax(x, $[0]) d = Sub(o, m) r = Relu(d) y = Add(m, r)"),
    "beside an undefined cast": ("(float[3,8] x) => (uint8[3,8] y, float[3,8] w)", "a = Mul(x, $255.0) y = Cast<to=2>(a) w = Relu(x)", "a = Mul($255.0, x) y = Cast<to=2>(a) w = Clip(x, $0.0, $6.0)"),
    "underflow on the way": (F, "y = Tanh(x)", "a = Tanh(x) b = Mul(a, $1e-30) c = Mul(b, $1e-30) d = Mul(c, $1e30) y = Mul(d, $1e30)"),
    "overflow test skipped": (FB, "h = Cast<to=10>(x) f = Cast<to=1>(h) y = IsInf(f)", "y = IsInf(x)"),
    "two sizes past a bound": (NM, "y = Identity(x)", "s = Shape(x) g = Greater(s, $40) i = Cast<to=1>(g) m = ReduceMin(i) y = Add(x, m)"),
    "offset at the largest integer": ("(int64[4] x) => (bool[4] y)", "a = Add(x, $5) y = Greater(a, $9)", "y = Greater(x, $4)"),
    "bound on an input that is a size": ("(int64 x) => (int64[A] y)", "y = Range($0, x, $1)", "m = Min(x, $512) y = Range($0, m, $1)"),
    "one token id": ("(int64[4] i) => (float[4] y)", "r = Range($0.0, $30000.0, $1.0) y = Gather(r, i)", "r = Range($0.0, $30000.0, $1.0) e = Equal(i, $103) j = Where(e, $0, i) y = Gather(r, j)"),
    "last boolean left out": ("(bool[32] x) => (int64[1] y)", "c = Cast<to=7>(x) y = ReduceMax(c)", "c = Cast<to=7>(x) s = Slice(c, $[0], $[31]) y = ReduceMax(s)"),
    "rare branch": (F, "m = ReduceMax<keepdims=0>(x) c = Greater(m, $300.0) y = If(c) <then_branch = a () => (float[3,8] p) {p = Neg(x)}, else_branch = b () => (float[3,8] q) {q = Abs(x)}>", "y = Abs(x)"),
}  # fmt: skip

CORRECT = {
    "factors merged before a product": (F, "a = Mul(x, $0.3) b = Mul(a, $0.7) y = MatMul(b, W)", "b = Mul(x, $0.21) y = MatMul(b, W)"),
    "factors that cancel": (F, "a = Mul(x, $0.1) b = Mul(a, $10.0) y = MatMul(b, W)", "y = MatMul(x, W)"),
    "addends that nearly cancel": (F, "a = Add(x, $1000.1) y = Sub(a, $1000.0)", "y = Add(x, $0.1)"),
    "reciprocal before floor": (F, "a = Div(x, $3.0) y = Floor(a)", "a = Mul(x, $0.33333334) y = Floor(a)"),
    "reciprocal before a comparison": (FB, "a = Div(x, $7.0) y = Greater(a, $2.0)", "a = Mul(x, $0.14285715) y = Greater(a, $2.0)"),
    "sum regrouped before round": (F2, "a = Add(x, z) b = Add(a, $0.3) y = Round(b)", "a = Add(z, $0.3) b = Add(x, a) y = Round(b)"),
    "scale moved before argmax": (FI, "a = MatMul(x, W) b = Mul(a, $0.3) y = ArgMax<axis=1>(b)", "a = Mul(x, $0.3) b = MatMul(a, W) y = ArgMax<axis=1>(b)"),
    "regrouped before a quantizer": (F, "a = Mul(x, $0.3) b = Mul(a, $0.7) q = QuantizeLinear(b, $0.01) d = DequantizeLinear(q, $0.01) y = MatMul(d, W)", "b = Mul(x, $0.21) q = QuantizeLinear(b, $0.01) d = DequantizeLinear(q, $0.01) y = MatMul(d, W)"),
    "slopes merged": (F, "a = LeakyRelu<alpha=0.3>(x) b = LeakyRelu<alpha=0.7>(a) y = MatMul(b, W)", "b = LeakyRelu<alpha=0.21>(x) y = MatMul(b, W)"),
    "clip scaled": (F, "a = Clip(x, $-1.0, $6.0) y = Mul(a, $0.1)", "a = Mul(x, $0.1) y = Clip(a, $-0.1, $0.6)"),
    "exponents merged": (F, "a = Abs(x) p = Pow(a, $0.3) y = Pow(p, $0.7)", "a = Abs(x) y = Pow(a, $0.21)"),
    "stable softmax": (F, "m = ReduceMax(x, $[-1]) d = Sub(x, m) e = Exp(d) s = ReduceSum(e, $[-1]) y = Div(e, s)", "y = Softmax(x)"),
    "sigmoid spelled out": (F, "n = Neg(x) e = Exp(n) a = Add(e, $1.0) y = Reciprocal(a)", "y = Sigmoid(x)"),
    "gelu that cancels in its tail": (F, "c = Pow(x, $3.0) d = Mul(c, $0.044715) s = Add(x, d) u = Mul(s, $0.7978846) t = Tanh(u) a = Add(t, $1.0) h = Mul(x, $0.5) y = Mul(h, a)", 'y = Gelu<approximate="tanh">(x)'),
    "cancellation that both sides have": ("(float[3,8] x) => (float[3,8] y, float[3,8] a)", "u = Mul(x, $4.0) t = Tanh(u) a = Add(t, $1.0) y = Mul(a, $0.5)", "u = Mul(x, $4.0) t = Tanh(u) a = Add(t, $1.0) v = Mul(x, $8.0) y = Sigmoid(v)"),
    "stable log-softmax": (F, "m = ReduceMax(x, $[-1]) d = Sub(x, m) e = Exp(d) s = ReduceSum(e, $[-1]) l = Log(s) y = Sub(d, l)", "y = LogSoftmax(x)"),
    "tanh by sigmoid": (F, "y = Tanh(x)", "a = Mul(x, $2.0) s = Sigmoid(a) b = Mul(s, $2.0) y = Sub(b, $1.0)"),
    "hard swish": (F, "a = Add(x, $3.0) c = Clip(a, $0.0, $6.0) m = Mul(x, c) y = Div(m, $6.0)", "y = HardSwish(x)"),
    "hard sigmoid": (F, "a = Add(x, $3.0) c = Clip(a, $0.0, $6.0) y = Div(c, $6.0)", "y = HardSigmoid<alpha=0.16666667>(x)"),
    "relu of a probability": (F, "a = MatMul(x, W) s = Softmax(a) r = Relu(s) y = MatMul(r, W)", "a = MatMul(x, W) s = Softmax(a) y = MatMul(s, W)"),
    "abs of a distance from the minimum": (F, "m = ReduceMin(x, $[1]) d = Sub(x, m) a = Abs(d) y = Sqrt(a)", "m = ReduceMin(x, $[1]) d = Sub(x, m) y = Sqrt(d)"),
    "clip beyond reach": (F, "t = Tanh(x) a = MatMul(t, W) c = Clip(a, $-100.0, $100.0) y = Erf(c)", "t = Tanh(x) a = MatMul(t, W) y = Erf(a)"),
    "floor of a whole number": (F, "r = Round(x) a = Mul(r, $3.0) f = Floor(a) y = Sin(f)", "r = Round(x) a = Mul(r, $3.0) y = Sin(a)"),
    "probabilities sum to one": (F, "s = Softmax(x) t = ReduceSum(s, $[1]) y = Div(s, t)", "y = Softmax(x)"),
    "relu undone later": (IMAGE, "a = Sin(x) r = Relu(a) p = GlobalMaxPool(r) y = Relu(p)", "a = Sin(x) p = GlobalMaxPool(a) y = Relu(p)"),
    "shift before softmax": (F, "a = MatMul(x, W) b = Add(a, $1e-5) y = Softmax(b)", "a = MatMul(x, W) y = Softmax(a)"),
    "centred twice": (F, "m = ReduceMean(x, $[1]) d = Sub(x, m) e = ReduceMean(d, $[1]) t = Sub(d, e) y = Tanh(t)", "m = ReduceMean(x, $[1]) d = Sub(x, m) y = Tanh(d)"),
    "symmetric transpose": ("(float[8,8] x) => (float[8,8] y)", "t = Transpose(x) s = Add(x, t) u = Transpose(s) y = MatMul(u, W)", "t = Transpose(x) s = Add(x, t) y = MatMul(s, W)"),
    "sum that is zero": (F, "a = Mul(x, $0.3) b = Mul(x, $0.7) s = Add(a, b) y = Sub(s, x)", "y = Sub(x, x)"),
    "periodic in a scaled input": (F, "a = Mul(x, $0.3) b = Mul(a, $0.7) y = Sin(b)", "b = Mul(x, $0.21) y = Sin(b)"),
    "pole in a scaled input": (F, "a = Mul(x, $0.1) b = Sub(a, $0.3) y = Reciprocal(b)", "a = Sub(x, $3.0) b = Mul(a, $0.1) y = Reciprocal(b)"),
    "exponential at its limit": (F, "a = Div(x, $3.0) y = Exp(a)", "a = Mul(x, $0.33333334) y = Exp(a)"),
    "half factors": (H, "t = Tanh(x) a = Add(t, t) y = Add(a, t)", "t = Tanh(x) f = Cast<to=1>(t) a = Mul(f, $3.0) y = Cast<to=10>(a)"),
    "doubles regrouped": (D, "a = MatMul(x, z) y = MatMul(a, z)", "a = MatMul(z, z) y = MatMul(x, a)"),
    "double reciprocal": (D, "a = Div(x, $7.0d) y = MatMul(a, z)", "a = MatMul(x, z) y = Mul(a, $0.14285714285714285d)"),
    "integers regrouped": (I64, "a = Add(x, $5) b = Mul(a, $3) y = Sub(b, x)", "a = Mul(x, $2) y = Add(a, $15)"),
    "integer comparison": ("(int64[12] x) => (bool[12] y)", "y = Greater(x, $4)", "y = GreaterOrEqual(x, $5)"),
    "integer divisor from an input": ("(int32[9] x, int32[9] z) => (int32[9] y)", "q = Div(x, z) p = Mul(q, z) y = Sub(x, p)", "y = Mod<fmod=1>(x, z)"),
    "scale folded between integers": (I32, "f = Cast<to=1>(x) a = Mul(f, $0.3) b = Mul(a, $0.7) y = Cast<to=6>(b)", "f = Cast<to=1>(x) b = Mul(f, $0.21) y = Cast<to=6>(b)"),
    "integers as floats": ("(int64[3,8] x) => (float[3,8] y)", "f = Cast<to=1>(x) a = Mul(f, $0.3) y = Mul(a, $0.7)", "f = Cast<to=1>(x) y = Mul(f, $0.21)"),
    "index with an offset": (LOOKUP, "j = Add(i, $2) t = Exp(x) y = Gather(t, j)", "j = Add(i, $2) t = Gather(x, j) y = Exp(t)"),
    "slice to the end": (N, "y = Slice(x, $[0], $[9223372036854775807], $[0])", "y = Identity(x)"),
    "size that must divide": ("(float[N] x) => (float[A,12] y)", "r = Reshape(x, $[-1,12]) y = Relu(r)", "r = Relu(x) y = Reshape(r, $[-1,12])"),
    "target from an input": ("(float[3,8] x, int64[2] s) => (float[A,B] y)", "r = Reshape(x, s) y = Relu(r)", "r = Relu(x) y = Reshape(r, s)"),
    "mean by its count": (NM, "y = ReduceMean(x, $[1])", "s = ReduceSum(x, $[1]) n = Shape<start=1>(x) f = Cast<to=1>(n) y = Div(s, f)"),
    "a count that cancels": (NM, "n = Shape<start=1>(x) f = Cast<to=1>(n) s = ReduceSum(x, $[1]) m = Div(s, f) y = Mul(m, f)", "y = ReduceSum(x, $[1])"),
    "pools merged": (IMAGE, "a = MaxPool<kernel_shape=[3,3]>(x) y = MaxPool<kernel_shape=[3,3]>(a)", "y = MaxPool<kernel_shape=[5,5]>(x)"),
    "quantized twice": (F, "q = QuantizeLinear(x, $0.1) d = DequantizeLinear(q, $0.1) r = QuantizeLinear(d, $0.1) y = DequantizeLinear(r, $0.1)", "q = QuantizeLinear(x, $0.1) y = DequantizeLinear(q, $0.1)"),
    "comparison that differs on NaN alone": ("(float[3,8] x, float[3,8] z) => (bool[3,8] y)", "a = Less(x, z) y = Not(a)", "y = GreaterOrEqual(x, z)"),
    "flip that changes a shape": ("(float[3,8] x) => (int64[2,A] y)", "a = Div(x, $7.0) c = Greater(a, $0.3) y = NonZero(c)", "a = Mul(x, $0.14285715) c = Greater(a, $0.3) y = NonZero(c)"),
    "booleans": ("(bool[5] x, bool[5] z) => (bool[5] y)", "a = And(x, z) y = Not(a)", "a = Not(x) b = Not(z) y = Or(a, b)"),
}  # fmt: skip


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_caught_with_inputs_that_replay(name):
    signature, *bodies = FAULTS[name]
    before, after = (sketch(signature, body) for body in bodies)
    verdict = npulab.check(npulab.load(before), npulab.load(after))
    assert verdict.status == "different", verdict
    assert replays(before, after, verdict.counterexample), verdict
    assert verdict.location is not None


@pytest.mark.parametrize("name", CORRECT)
def test_a_correct_rewrite_raises_no_alarm(name):
    signature, *bodies = CORRECT[name]
    verdict = npulab.check(*(graph(signature, body) for body in bodies))
    assert verdict.status == "equivalent", verdict
