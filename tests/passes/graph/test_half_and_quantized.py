"""16-bit graphs are fused where the checker allows it, and quantizers stay with their readers."""

from collections import Counter

import numpy as np
import pytest
from rewriting import formula, parse, session

import npulab
from npulab.frontends.onnx import to_onnx

HALVES = ["float16", "bfloat16"]


def layers(dtype):
    """A builder, and weights that are the same in every dtype."""
    b, random = npulab.GraphBuilder(), np.random.default_rng(0)

    def weight(*shape, mean=0.0, spread=0.3):
        return b.constant(random.normal(mean, spread, shape).astype("bfloat16"), dtype)

    return b, weight


def norm(b, weight, x):
    centred = b.op("Sub", x, b.op("ReduceMean", x, [-1]))
    spread = b.op("Sqrt", b.op("Add", b.op("ReduceMean", b.op("Pow", centred, 2.0), [-1]), 1e-5))
    return b.op("Add", b.op("Mul", b.op("Div", centred, spread), weight(8, mean=1)), weight(8))


def gelu(b, weight, x):
    return b.op("Mul", b.op("Mul", x, b.op("Add", b.op("Erf", b.op("Div", x, 2**0.5)), 1.0)), 0.5)


def tanh_gelu(b, weight, x):
    inner = b.op("Mul", b.op("Add", x, b.op("Mul", b.op("Pow", x, 3.0), 0.044715)), (2 / np.pi) ** 0.5)
    return b.op("Mul", b.op("Mul", x, 0.5), b.op("Add", b.op("Tanh", inner), 1.0))


def softmax(b, weight, x):
    powers = b.op("Exp", b.op("Sub", x, b.op("ReduceMax", x, [-1])))
    return b.op("Div", powers, b.op("ReduceSum", powers, [-1]))


def linear(b, weight, x):
    return b.op("Mul", b.op("Add", b.op("MatMul", x, weight(8, 8)), weight(8)), weight(8, mean=1))


def conv_norm(b, weight, x):
    y = b.op("Conv", b.op("Reshape", x, [1, 4, 8]), weight(4, 4, 3))
    return b.op("BatchNormalization", y, weight(4, mean=1), weight(4), weight(4), weight(4, mean=2))


def factors(b, weight, x):
    return b.op("Div", b.op("Mul", x, 3.0), b.op("Sqrt", b.constant(7, x.dtype)))


def built(layer, dtype):
    b, weight = layers(dtype)
    return b.build(y=layer(b, weight, b.input("x", dtype, (4, 8))))


def ops(graph):
    return [node.op for node in graph.nodes]


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("layer", [norm, gelu, tanh_gelu, softmax, linear, conv_norm, factors])
def test_a_half_graph_gets_what_a_float32_one_gets(layer, dtype):
    wide, result = built(layer, "float32"), npulab.optimize(built(layer, dtype))
    assert ops(result.graph) == ops(npulab.optimize(wide, check=False).graph) != ops(wide), result
    x = np.random.default_rng(1).standard_normal((4, 8)).astype(dtype)
    expected = session(to_onnx(wide)).run(None, {"x": x.astype("float32")})[0]
    error = np.abs(npulab.run(result.graph, {"x": x})["y"].astype("float32") - expected).max()
    assert error < {"float16": 2e-3, "bfloat16": 2e-2}[dtype] * np.abs(expected).max()


def test_a_step_says_what_it_was_compared_with_and_how_far_it_moved():
    (step,) = npulab.optimize(built(norm, "float16"), ["norms"]).steps
    assert "steps computed in float32" in step.verdict.reason and step.verdict.error > 1e-4


def test_a_fusion_that_cures_an_overflow_is_kept_and_says_so():
    b, weight = layers("float16")
    graph = b.build(y=norm(b, weight, b.op("MatMul", b.input("x", "float16", (4, 8)), weight(8, 8, spread=400))))
    result = npulab.optimize(graph, ["norms"])
    assert ops(result.graph) == ["MatMul", "LayerNormalization"] and result.verdict
    assert "norms has removed a 16-bit step that overflowed" in str(result)


def test_a_cure_that_only_the_users_sample_shows_is_told_too():
    x = np.random.default_rng(0).normal(0, 1000, (4, 8)).astype("float16")
    assert "norms has removed a 16-bit step" in str(npulab.optimize(built(norm, "float16"), ["norms"], inputs={"x": x}))


def test_a_site_that_would_overflow_costs_no_other_its_rewrite():
    b, weight = layers("float16")
    x, outputs = b.input("x", "float16", (2, 4, 8)), {}
    outputs["first"] = b.op("BatchNormalization", b.op("Conv", x, weight(4, 4, 3)), *[weight(4, mean=2)] * 4)
    # At x = 1000 this product is 70,000 once the gain is in its weights, and its bias comes too late.
    shifted = b.op("Add", b.op("MatMul", x, b.constant(np.eye(8), "float16")), weight(8, mean=-900))
    outputs["risky"] = b.op("Mul", shifted, 70.0, name="risky")
    outputs["last"] = b.op("Mul", b.op("MatMul", x, weight(8, 8)), weight(8, mean=1))
    result = npulab.optimize(b.build(**outputs), ["fold-affine"])
    assert Counter(ops(result.graph)) == {"Conv": 1, "MatMul": 2, "Add": 1, "Mul": 1}
    assert "left risky as it was" in str(result) and result.verdict
    assert np.isfinite(npulab.run(result.graph, {"x": np.full((2, 4, 8), 1000, "float16")})["risky"]).all()


@pytest.mark.parametrize("gain", [3e4, 1e-7])
def test_weights_that_would_leave_the_range_are_not_folded(gain):
    b, weight = layers("float16")
    graph = b.build(y=b.op("Mul", b.op("MatMul", b.input("x", "float16", (4, 8)), weight(8, 8, spread=4)), gain))
    assert npulab.optimize(graph).graph is graph


@pytest.mark.parametrize("body", ["s = Add(big, one) c = Sub(s, big)", "c = Mul(big, big)"])
def test_no_constant_is_folded_that_a_wider_runtime_computes_otherwise(body):
    constants = "<float16 big = {26624}, float16 one = {15360}>"  # the bits of 2048 and of 1
    graph = npulab.load(parse(f"(float16[2] x) => (float16[2] y) {constants} {{{body} y = Mul(x, c)}}"))
    assert npulab.optimize(graph, ["fold-constants"]).graph is graph


def test_without_a_check_nothing_is_regrouped_in_16_bits():
    result = npulab.optimize(graph := built(conv_norm, "float16"), check=False)
    assert result.graph is graph and "fold-affine left 16-bit arithmetic alone" in str(result)


PAIR = "{0}q = QuantizeLinear({1}, s, z) {0} = DequantizeLinear({0}q, s, z)"


@pytest.mark.parametrize(
    "body",
    [
        f"{PAIR.format('a', 'x')} {PAIR.format('b', 'x')} r = Relu(a) y = Add(r, b)",
        "a = DequantizeLinear(W, s, z) b = DequantizeLinear(W, s, z) h = MatMul(x, a) y = MatMul(h, b)",
        f"{PAIR.format('a', 'x')} t = Transpose(a) r = Relu(t) y = Transpose(r)",
        f"{PAIR.format('a', 'x')} t = Slice(a, one, nine) u = Slice(t, one, nine) y = Concat<axis = 0>(t, u)",
        f"f = Mul(V, V) {PAIR.format('a', 'f')} y = MatMul(x, a)",
    ],
)
def test_each_quantizer_pair_stays_with_its_reader(body):
    constants = "float s = {0.1}, int8 z = {0}, int8[2, 2] W = {1, 2, 3, 4}, float[2, 2] V = {?}, int64[1] one = {1}"
    graph = npulab.load(parse(f"(float[2, 2] x) => (float[] y) <{constants}, int64[1] nine = {{9}}> {{{body}}}"))
    result = npulab.optimize(graph, regroup=True).graph

    def readers(each):
        pairs = (node for node in each.nodes if node.op == "DequantizeLinear")
        return sorted([reader.op for reader in each.consumers[node.output.name]] for node in pairs)

    assert readers(result) == readers(graph), formula(result)
    assert ops(result).count("QuantizeLinear") == ops(graph).count("QuantizeLinear")
