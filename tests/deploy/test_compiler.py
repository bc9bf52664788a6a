"""The compiled graph has the vendor's kernels, and still computes what onnxruntime makes of the source."""

import numpy as np
import pytest
from onnx_oracle import assert_agree, random_feeds, session

import npulab
from npulab.deploy.compiler.pipeline import Compiler
from npulab.frontends.onnx import to_onnx
from npulab.hw_model import load_chip

CASES = {}


def case(*kernels, chip="910b2"):
    def register(build):
        CASES[build.__name__] = build, chip, list(kernels)
        return build

    return register


def weight(*shape, low=-1.0):
    return np.random.default_rng(sum(shape)).uniform(low, 1, shape).astype(np.float32)


def codes(*shape):
    return np.random.default_rng(1).integers(-100, 100, shape, np.int8)


def linear(b, x, *shape):
    return b.op("Add", b.op("MatMul", x, b.op("Transpose", weight(*shape[::-1]))), weight(shape[1]))


def heads(b, x, count, perm=(0, 2, 1, 3)):
    return b.op("Transpose", b.op("Reshape", x, [0, 0, count, -1]), perm=perm)


@case("TransData", "Conv+Relu", "MaxPool", "Conv+Add+Relu", "GlobalAveragePool", "TransData", "Gemm", chip="310p")
def residual_block(b):
    x = b.op("Conv", b.input("x", "float32", (2, 3, 10, 10)), weight(20, 3, 3, 3))
    x = b.op("Relu", b.op("BatchNormalization", x, *[weight(20, low=0.5)] * 4))
    x = b.op("MaxPool", x, kernel_shape=(2, 2), strides=(2, 2))
    y = b.op("Conv", b.op("Pad", x, [0, 0, 1, 1] * 2), weight(20, 1, 3, 3), group=20)
    pooled = b.op("GlobalAveragePool", b.op("Relu", b.op("Add", y, x)))
    return [b.op("Gemm", b.op("Flatten", pooled), weight(5, 20), transB=1)]


@case("MatMul+Add+Gelu", "MatMul+Add", "Add+LayerNorm", "MatMul+Add", chip="310p")
def feed_forward(b):
    x = b.input("x", "float32", (2, 6, 16))
    h = linear(b, x, 16, 24)
    h = b.op("Mul", b.op("Mul", h, 0.5), b.op("Add", b.op("Erf", b.op("Div", h, 2**0.5)), 1.0))
    total = b.op("Add", linear(b, h, 24, 16), x)
    centred = b.op("Sub", total, b.op("ReduceMean", total, [-1]))
    spread = b.op("Sqrt", b.op("Add", b.op("ReduceMean", b.op("Pow", centred, 2.0), [-1]), 1e-5))
    return [b.op("Add", b.op("MatMul", b.op("Mul", b.op("Div", centred, spread), weight(16)), weight(16, 16)), total)]


@case("MatMul", "MatMul", "Swish+Mul", "MatMul")
def gated(b):
    x = b.input("x", "float32", (6, 16))
    gate, up = b.op("MatMul", x, weight(16, 24)), b.op("MatMul", x, -weight(16, 24))
    return [b.op("MatMul", b.op("Mul", b.op("Mul", gate, b.op("Sigmoid", gate)), up), weight(24, 8))]


def dynamic_linear(b, x, w, step):
    wide = b.op("Cast", x, to="float32")
    scale = b.op("Div", b.op("ReduceMax", b.op("Abs", wide), [-1]), 127.0)
    product = b.op("MatMulInteger", b.op("Cast", b.op("Round", b.op("Div", wide, scale)), to="int8"), w)
    return b.op("Cast", b.op("Mul", b.op("Mul", b.op("Cast", product, to="float32"), step), scale), to=x.dtype)


@case(*["Quantize", "MatMulInteger+Mul"] * 2)
def one_row_in_int8(b):
    x = dynamic_linear(b, b.input("x", "float32", (1, 32)), codes(32, 16), b.input("step", "float32", (16,)))
    return [dynamic_linear(b, x, codes(16, 8), weight(8))]


@case("Dequantize+MatMul+Add", "MatMul")
def packed_weights(b):
    w = b.op("Transpose", b.op("DequantizeLinear", codes(24, 16), weight(24, low=0.5), axis=0))
    x = b.op("Add", b.op("MatMul", b.input("x", "float32", (3, 16)), w), weight(24))
    return [b.op("MatMul", x, b.op("Cast", codes(24, 8), to="float32"))]


@case("TransData", "QuantizeLinear", "Dequantize+Conv+Relu+Quantize", "Dequantize+Add", "TransData")
def convolution_in_int8(b):
    def rounded(x):
        return b.op("DequantizeLinear", b.op("QuantizeLinear", x, np.float32(0.5)), np.float32(0.5))

    x = rounded(b.input("x", "float32", (1, 8, 6, 6)))
    w = b.op("DequantizeLinear", codes(8, 8, 1, 1), np.full(8, 2**-6, np.float32), axis=0)
    return [b.op("Add", rounded(b.op("Relu", b.op("Conv", x, w))), x)]


def attention(b, q, k, v):
    scores = b.op("Mul", b.op("MatMul", q, k), 0.25)
    merged = b.op("Transpose", b.op("MatMul", b.op("Softmax", scores), v), perm=(0, 2, 1, 3))
    return b.op("Reshape", merged, [0, 0, -1])


@case("RotaryEmbedding", "Concat", "Attention")
def decoder_with_a_cache(b):
    q, k, v = (b.input(name, "float32", (2, 3, 16)) for name in "qkv")
    q = heads(b, q, 2)
    turned = b.op("Concat", b.op("Neg", b.op("Slice", q, [4], [8], [3])), b.op("Slice", q, [0], [4], [3]), axis=-1)
    q = b.op("Add", b.op("Mul", q, weight(3, 8)), b.op("Mul", turned, -weight(3, 8)))
    new = b.op("Reshape", k, [2, 2, 3, 8])
    keys = b.op("Concat", b.input("past", "float32", (2, 2, 9, 8)), new, axis=2)
    values = heads(b, b.input("values", "float32", (2, 12, 16)), 2)
    return [attention(b, q, b.op("Transpose", keys, perm=(0, 1, 3, 2)), values), keys, b.op("Identity", v)]


@case("Relu", "MatMul", "Add+Sigmoid")
def a_run_that_leaves_and_returns(b):
    """One kernel for both vector ops would have to run before and after the matmul."""
    first = b.op("Relu", b.input("x", "float32", (4, 16)))
    product = b.op("MatMul", first, weight(16, 16))
    return [b.op("Sigmoid", b.op("Add", first, product)), product]


@case("Exp+Neg")
def views_that_others_read(b):
    flat = b.op("Reshape", b.op("Exp", b.input("x", "float32", (4, 16))), [64])
    return [flat, b.op("Reshape", b.op("Neg", flat), [8, 8])]


@case("MatMul+Relu")
def a_branch(b):
    inner = npulab.GraphBuilder("branch")
    body = inner.build(inner.op("Relu", inner.op("MatMul", inner.input("x", "float32", (4, 16)), weight(16, 16))))
    x = b.input("x", "float32", (4, 16))
    return [b.op("If", b.input("flag", "bool", ()), x, then_branch=body, else_branch=body)]


@case("TransData", "Dequantize+Mul+Conv+Quantize", "Dequantize+Mul+Conv+Quantize", "TransData")
def integer_convolutions(b):
    x, step, zero = b.input("x", "int8", (1, 8, 6, 6)), np.float32(0.5), np.int8(0)
    for size in 3, 1:  # steps that are powers of two keep the floats exact
        weights = codes(8, 8, size, size), np.float32([2**-9, 2**-10] * 4), np.zeros(8, np.int8)
        x = b.op("QLinearConv", x, step, zero, *weights, step, zero, np.arange(8, dtype=np.int32) * 300)
    return [x]


@case("TransData", "Conv+Relu", "Conv+Relu", "TransData")
def convolutions_that_onnxruntime_fused(b):
    x = b.input("x", "float32", (1, 8, 6, 6))
    for size in 3, 1:
        x = b.op("com.microsoft.FusedConv", x, weight(8, 8, size, size), weight(8), activation="Relu")
    return [x]


@case("Attention", "MatMul", "Add+LayerNorm")
def a_layer_that_onnxruntime_fused(b):
    q, k, v = (b.input(name, "float32", (2, 6, 16)) for name in "qkv")
    x = b.op("MatMul", b.add("com.microsoft.MultiHeadAttention", [q, k, v], {"num_heads": 2}).output, weight(16, 16))
    return [b.add("com.microsoft.SkipLayerNormalization", [x, q, weight(16), weight(16)]).output]


def compiled_for(chip, graph):
    return [*Compiler(load_chip(chip)).stages(graph, None)][-1]


def built(name):
    b = npulab.GraphBuilder(name)
    return b.build(*CASES[name][0](b))


@pytest.mark.parametrize("name", CASES)
def test_it_has_the_vendors_kernels_and_means_the_same(name):
    graph, (_, chip, kernels) = built(name), CASES[name]
    cost = npulab.estimate(graph, chip, compiled=True)
    assert [kernel.op for kernel in cost.kernels] == kernels
    assert name == "a_branch" or all(kernel.trust.level != "guessed" for kernel in cost.kernels)
    npulab.verify(cost.graph)
    npulab.verify(compiled := compiled_for(chip, graph))
    feeds = random_feeds(graph)
    assert_agree(npulab.run(compiled, feeds).values(), session(to_onnx(graph)).run(None, feeds))


@pytest.mark.parametrize("name", ["residual_block", "gated"])
def test_the_checker_agrees(name):
    graph = built(name)
    assert npulab.check(graph, compiled_for("310p", graph)).status == "equivalent"


def test_attention_is_one_kernel_however_it_is_written():
    b = npulab.GraphBuilder()
    q, k, v = (b.input(name, "float32", (2, 8, 16)) for name in "qkv")
    pieces = attention(b, heads(b, q, 2), heads(b, k, 2, (0, 2, 3, 1)), heads(b, v, 2))
    graph = b.build(pieces, b.op("Attention", q, k, v, q_num_heads=4, kv_num_heads=4))
    compiled = compiled_for("310p", graph)
    assert [kernel.op for kernel in npulab.estimate(graph, compiled=True).kernels] == ["Attention"] * 2
    feeds = random_feeds(graph)
    assert_agree(npulab.run(compiled, feeds).values(), session(to_onnx(graph)).run(None, feeds))
