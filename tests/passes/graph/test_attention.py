"""The pieces of an attention become the op, and onnxruntime computes from it what it did from them."""

import math
import warnings

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import pytest
import real_models
from onnx_oracle import assert_agree, parse, random_feeds, session

import npulab
from npulab.frontends.onnx import to_onnx
from npulab.ir import GraphBuilder

LOWEST = float(np.finfo(np.float32).min)


def attentions(graph):
    return [node for node in graph.nodes if node.op == "Attention"]


def recovered(graph, *feeds, checked=False, **options):
    result = npulab.optimize(graph, check=checked, strict=checked, **options).graph
    for each in feeds or [random_feeds(graph)]:
        assert_agree(session(to_onnx(result)).run(None, each), session(to_onnx(graph)).run(None, each))
    return result


def layer(masked=lambda b, scores: scores, tokens=5, groups=2, batch=2, weighed=lambda b, weights: weights):
    """As transformers' eager attention is exported."""
    b = GraphBuilder()

    def heads(name, count):
        x = b.op("Reshape", b.input(name, "float32", (batch, tokens, count * 8)), [0, 0, count, 8])
        x = b.op("Transpose", x, perm=(0, 2, 1, 3))
        if count < 4:
            copies = b.op("Expand", b.op("Unsqueeze", x, [2]), [1, 1, 4 // count, 1, 1])
            x = b.op("Reshape", copies, b.op("Concat", b.op("Shape", x, end=1), [4], b.op("Shape", x, start=2), axis=0))
        return x

    q, k, v = heads("q", 4), heads("k", groups), heads("v", groups)
    scores = b.op("Mul", b.op("MatMul", q, b.op("Transpose", k, perm=(0, 1, 3, 2))), 0.3)
    y = b.op("MatMul", weighed(b, b.op("Softmax", masked(b, scores), axis=-1)), v)
    return b.build(y=b.op("Reshape", b.op("Transpose", y, perm=(0, 2, 1, 3)), [0, 0, 32]))


def future(tokens=5, shift=0):
    return ~np.tri(tokens, k=shift, dtype=bool)


def test_repeated_heads_and_a_causal_mask_become_attributes():
    graph = layer(lambda b, scores: b.op("Add", scores, np.float32(LOWEST * future())))
    (node,) = recovered(graph, checked=True).nodes
    assert [value.name for value in node.operands] == ["q", "k", "v"]
    assert (node.attrs["is_causal"], node.attrs["q_num_heads"], node.attrs["kv_num_heads"]) == (1, 4, 2)


def test_a_causal_mask_that_is_too_large_to_fold_is_found():
    def masked(b, scores):
        places = b.op("Range", 0, 300, 1)
        return b.op("Where", b.op("Greater", places, b.op("Unsqueeze", places, [1])), -math.inf, scores)

    (node,) = recovered(layer(masked, tokens=300)).nodes
    assert node.attrs["is_causal"]


@pytest.mark.parametrize(
    "mask", [LOWEST * future(shift=1), LOWEST * future().T, -3.0 * future(), LOWEST * future()[:1]]
)
def test_any_other_mask_stays_a_mask(mask):
    (node,) = attentions(recovered(layer(lambda b, scores: b.op("Add", scores, np.float32(mask)))))
    assert not node.attrs["is_causal"] and len(node.operands) == 4


@pytest.mark.parametrize("is_causal", [False, True])
def test_a_query_that_sees_only_padding_still_weighs_all_keys_alike(is_causal):
    def masked(b, scores):
        kept = b.input("kept", "bool", ("batch", 1, 1, 5))
        return b.op("Where", b.op("And", kept, ~future()) if is_causal else kept, scores, LOWEST)

    graph = layer(masked, batch="batch")
    kept = np.array([[0, 0, 1, 1, 1], [0] * 5], bool).reshape(2, 1, 1, 5)
    assert attentions(recovered(graph, random_feeds(graph, batch=2) | {"kept": kept}))


def test_a_cap_is_kept_with_symbolic_sizes():
    graph = layer(lambda b, s: b.op("Mul", b.op("Tanh", b.op("Div", s, 2.0)), 2.0), batch="batch", tokens="tokens")
    (node,) = attentions(recovered(graph, random_feeds(graph, batch=3, tokens=4)))
    assert (node.attrs["softcap"], node.attrs["scale"], node.attrs["kv_num_heads"]) == (2, pytest.approx(0.3), 2)


@pytest.mark.parametrize(
    "options",
    [
        {"masked": lambda b, scores: b.op("Where", b.input("kept", "bool", (5, 5)), scores, -1e4)},
        {"masked": lambda b, scores: b.op("Tanh", b.op("Add", scores, b.input("bias", "float32", (5, 5))))},
        {"weighed": lambda b, weights: b.op("Cast", b.op("Cast", weights, to="float16"), to="float32")},
        {"weighed": lambda b, weights: b.op("Transpose", weights, perm=(0, 1, 3, 2))},
    ],
)
def test_what_the_op_does_not_mean_stays(options):
    assert not attentions(npulab.optimize(layer(**options), check=False).graph)


def test_a_model_keeps_its_opset_unless_a_later_one_is_allowed():
    text = """g (float[b, s, 8] q, float[b, 8, t] k, float[b, t, 4] v, float[b, 1, t] m) => (float[b, s, 4] y) {
      p = MatMul(q, k) a = Add(p, m) w = Softmax<axis = 2>(a) y = MatMul(w, v) }"""
    graph = npulab.load(parse(17, text))
    kept = npulab.optimize(graph, check=False)
    assert not attentions(kept.graph) and "1 Attention (--opset 23)" in str(kept)
    assert attentions(recovered(graph, random_feeds(graph, b=2, s=3, t=5), checked=True, opset=23))


@pytest.mark.parametrize("joins_first", [False, True])
@pytest.mark.parametrize("bias", [(6, 1, 5), (1, 4, 5)])
@pytest.mark.parametrize("mask", [(2, 1, 4, 5), (3, 1, 5)])
def test_heads_that_share_an_axis_with_the_batch(mask, bias, joins_first):
    b = GraphBuilder()
    shapes = {"q": (6, 4, 8), "k": (6, 8, 5), "v": (6, 5, 7), "bias": bias, "mask": mask}
    q, k, v, bias, mask = (b.input(name, "float32", shape) for name, shape in shapes.items())
    scores = b.op("Add", b.op("Reshape", b.op("Add", b.op("MatMul", q, k), bias), [2, 3, 4, 5]), mask)
    if joins_first:
        weights = b.op("Softmax", b.op("Add", b.op("Reshape", scores, [6, 4, 5]), bias))
    else:
        weights = b.op("Reshape", b.op("Softmax", scores), [6, 4, 5])
    (node,) = attentions(recovered(b.build(y=b.op("MatMul", weights, v))))
    assert node.operands[0].shape == (2, 3, 4, 8)


def test_scores_that_are_widened_for_their_mask():
    text = """g (float16[2, 4, 8] q, float16[2, 8, 5] k, float16[2, 5, 7] v, float16[5] m) => (float16[2, 4, 7] y) {
      p = MatMul(q, k) s = Cast<to = 1>(p) wide = Cast<to = 1>(m) a = Add(s, wide)
      w = Softmax(a) h = Cast<to = 10>(w) y = MatMul(h, v) }"""
    graph = npulab.load(parse(23, text))
    fused, feeds = npulab.optimize(graph, strict=True).graph, random_feeds(graph)
    assert attentions(fused)
    np.testing.assert_allclose(*(session(to_onnx(each)).run(None, feeds)[0] for each in (fused, graph)), atol=5e-3)


def arrays(*shapes):
    return [np.zeros(shape, np.float32) for shape in shapes]


QUERIES, KEYS = (2, 5, 6, 8), (2, 5, 2, 8)


@pytest.mark.parametrize(
    ("function", "examples", "is_causal", "groups"),
    [
        (lambda q, k, v: jax.nn.dot_product_attention(q, k, v, is_causal=True), (QUERIES, KEYS, KEYS), 1, 2),
        (lambda q, k, bias: jax.nn.dot_product_attention(q, k, k, bias), (QUERIES, KEYS, (1, 6, 5, 5)), 0, 2),
        (lambda q, m: jax.nn.dot_product_attention(q, q, q, mask=m > 0), (QUERIES, (2, 1, 5, 5)), 0, 6),
        (lambda q, k: nn.dot_product_attention(q, k, k, mask=nn.make_causal_mask(q[..., 0, 0])), [QUERIES] * 2, 1, 6),
    ],
)
def test_jax_and_flax(function, examples, is_causal, groups):
    (node,) = attentions(recovered(npulab.from_jax(function, *arrays(*examples))))
    assert (node.attrs["is_causal"], node.attrs["kv_num_heads"] or node.operands[1].shape[1]) == (is_causal, groups)


@pytest.mark.parametrize(
    ("function", "examples"),
    [
        (lambda q, k: jax.nn.dot_product_attention(q, k, k, is_causal=True), (QUERIES, KEYS)),
        (lambda q, m: jax.nn.dot_product_attention(q, q, q, mask=m > 0.7), (QUERIES, (2, 1, 5, 5))),
        (lambda q, k, b: jax.nn.dot_product_attention(q, k, k, b, is_causal=True), (QUERIES, KEYS, (1, 6, 5, 5))),
    ],
)
def test_jax_in_bfloat16_with_rows_that_see_no_key(function, examples):
    rng = np.random.default_rng(0)
    given = [rng.normal(size=shape).astype(jnp.bfloat16) for shape in examples]
    graph = npulab.optimize(npulab.from_jax(function, *given), strict=True).graph
    (node,) = attentions(graph)
    assert {value.dtype.name for value in node.operands} == {"bfloat16"}
    (found,) = npulab.run(graph, {value.name: array for value, array in zip(graph.inputs, given)}).values()
    np.testing.assert_allclose(np.float32(found), np.float32(function(*given)), atol=0.02)


@pytest.mark.parametrize("fill", [-1e4, -1e9])
@pytest.mark.parametrize("kept", [lambda b: ~future(64), lambda b: b.input("kept", "bool", (64, 64))])
def test_the_compiled_price_does_not_depend_on_the_number_that_hides_a_key(kept, fill):
    graphs = (layer(lambda b, s, x=x: b.op("Where", kept(b), s, x), tokens=64) for x in (fill, LOWEST))
    found, wanted = (npulab.estimate(graph, compiled=True) for graph in graphs)
    assert attentions(found.graph) and found.latency_us == wanted.latency_us


def test_flax_with_a_float32_softmax_is_priced_as_one_16_bit_kernel():
    x = np.zeros(QUERIES, jnp.bfloat16)
    graph = npulab.from_jax(lambda x: nn.dot_product_attention(x, x, x, force_fp32_for_softmax=True), x)
    (kernel,) = (each for each in npulab.estimate(graph, compiled=True).kernels if each.kind in ("attention", "matmul"))
    assert (kernel.kind, kernel.cost.work.dtype.name) == ("attention", "bfloat16")


def test_a_constant_float16_mask_is_read_without_a_warning():
    text = """g (float16[1, 2, 8] q, float16[1, 8, 2] k, float16[1, 2, 4] v) => (float16[1, 2, 4] y) {
      m = Constant<value = float16[2, 2] {0, 64512, 0, 0}>()
      p = MatMul(q, k) a = Add(p, m) w = Softmax(a) y = MatMul(w, v) }"""
    with warnings.catch_warnings(action="error", category=RuntimeWarning):
        (node,) = attentions(npulab.optimize(npulab.load(parse(23, text))).graph)
    assert node.attrs["is_causal"]


def test_flax_multi_head_attention_is_its_projections_and_the_op():
    module, (x,) = nn.MultiHeadDotProductAttention(2), arrays((3, 5, 16))
    weights = module.init(jax.random.key(0), x)
    graph = recovered(npulab.from_jax(lambda x: module.apply(weights, x), x))
    assert sorted(node.op for node in graph.nodes) == ["Attention", *["MatMul"] * 4]


@pytest.mark.models
@pytest.mark.parametrize(("name", "layers"), [("minilm", 6), ("distilgpt2_ts", 6), ("smollm2_135m_ts", 30)])
def test_real_models_with_padding_on_either_side(name, layers):
    path, feeds = real_models.path(name), real_models.feeds(name, 2, 9)
    feeds["attention_mask"][0, :3] = feeds["attention_mask"][1, 5:] = 0
    graph = npulab.optimize(npulab.load(path), check=False, opset=23).graph
    assert len(attentions(graph)) == layers
    found, wanted = (
        onnxruntime.InferenceSession(each).run(None, feeds) for each in (to_onnx(graph).SerializeToString(), path)
    )
    np.testing.assert_allclose(found[0], wanted[0], atol=2e-3)
