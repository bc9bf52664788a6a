"""Attention with its projections, in floats or in bytes, and without them."""

from __future__ import annotations

from npulab.ir.build.builder import Emitter
from npulab.ir.contrib.defining import contrib, picked, rank_of, refuse
from npulab.ir.contrib.heads import TOKENS_AND_HEADS, masked_scores, merge_heads, scores_of, split_heads, weighted
from npulab.ir.contrib.parts import cast, listed, plus, size
from npulab.ir.contrib.quantized import matmul_integer_to_float
from npulab.ir.core.definition import Ints
from npulab.ir.core.graph import Value
from npulab.ir.ops.rules import require


def _self_attention(
    b: Emitter,
    projected: Value,
    sizes: Ints,
    count: int,
    mask: Value | None,
    past: Value | None,
    bias: Value | None,
    causal: int,
    scale: float,
    masked: float,
) -> tuple[Value, Value | None]:
    """The result, and the keys and values so far as one tensor."""
    require(len(sizes) in (0, 3), "qkv_hidden_sizes must have three entries")
    parts = b.op("Split", projected, list(sizes) or None, axis=2, num_outputs=None if sizes else 3)
    query, key, value = (split_heads(b, each, count) for each in parts)
    if past:
        key, value = (b.op("Concat", b.op("Gather", past, at), new, axis=2) for at, new in enumerate((key, value)))
    scores = masked_scores(b, scores_of(b, query, key, scale), mask, bias, past, causal, masked)
    y = weighted(b, b.op("Softmax", scores), value)
    if sizes and sizes[1] != sizes[2]:
        return y, None
    return y, b.op("Concat", *(b.op("Unsqueeze", each, [0]) for each in (key, value)), axis=0)


@contrib("Attention")
def attention(
    b: Emitter,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    past: Value | None = None,
    attention_bias: Value | None = None,
    past_sequence_length: Value | None = None,
    *,
    num_heads: int,
    unidirectional: int = 0,
    scale: float = 0.0,
    mask_filter_value: float = -10000.0,
    qkv_hidden_sizes: Ints = (),
    do_rotary: int = 0,
    rotary_embedding_dim: int = 0,
    past_present_share_buffer: int = 0,
    results: Ints = (0,),
) -> list[Value]:
    refuse(do_rotary=do_rotary, past_present_share_buffer=past_present_share_buffer)
    projected = plus(b, b.op("MatMul", x, weights), bias)
    settings = unidirectional, scale, mask_filter_value
    both = _self_attention(b, projected, qkv_hidden_sizes, num_heads, mask, past, attention_bias, *settings)
    return picked(results, *both)


@contrib("QAttention")
def quantized_attention(
    b: Emitter,
    x: Value,
    weights: Value,
    bias: Value,
    x_scale: Value,
    weights_scale: Value,
    mask: Value | None = None,
    x_zero: Value | None = None,
    weights_zero: Value | None = None,
    past: Value | None = None,
    *,
    num_heads: int,
    unidirectional: int = 0,
    scale: float = 0.0,
    mask_filter_value: float = -10000.0,
    do_rotary: int = 0,
    past_present_share_buffer: int = 0,
    results: Ints = (0,),
) -> list[Value]:
    refuse(do_rotary=do_rotary, past_present_share_buffer=past_present_share_buffer)
    projected = matmul_integer_to_float(b, x, weights, x_scale, weights_scale, x_zero, weights_zero, bias)
    settings = unidirectional, scale, mask_filter_value
    return picked(results, *_self_attention(b, projected, (), num_heads, mask, past, None, *settings))


def _unpacked(b: Emitter, packed: Value, count: int) -> list[Value]:
    """From (batch, token, head, which, feature), each as a batch of sequences."""
    require(packed.shape and packed.shape[3:4] == (count,), f"{packed.type} does not pack {count} tensors")
    heads = (b.op("Transpose", b.op("Gather", packed, at, axis=3), perm=TOKENS_AND_HEADS) for at in range(count))
    return [merge_heads(b, each) for each in heads]


@contrib("MultiHeadAttention")
def multi_head_attention(
    b: Emitter,
    query: Value,
    key: Value | None = None,
    value: Value | None = None,
    bias: Value | None = None,
    mask: Value | None = None,
    attention_bias: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    past_sequence_length: Value | None = None,
    cache_indirection: Value | None = None,
    *,
    num_heads: int,
    unidirectional: int = 0,
    scale: float = 0.0,
    mask_filter_value: float = -10000.0,
    results: Ints = (0,),
) -> list[Value]:
    """Keys and values that come as heads have had their bias already."""
    refuse(past_sequence_length=past_sequence_length, cache_indirection=cache_indirection)
    require(bool(past_key) == bool(past_value), "past_key and past_value go together")
    if key is None:
        refuse(**{"a packed query that is not of rank 5": rank_of(query) != 5})
        query, key, value = _unpacked(b, query, 3)
    elif value is None:
        key, value = _unpacked(b, key, 2)
    are_heads = rank_of(key) == 4
    refuse(**{"both a past and keys that come as heads": are_heads and past_key})
    refuse(**{"a past but no present": past_key and not {1, 2} <= set(results)})
    biases = [None] * 3
    if bias:
        hidden = size(b, query, 2)
        biases = b.op("Split", bias, listed(b, hidden, hidden, b.op("Sub", size(b, bias, 0), b.op("Mul", hidden, 2))))
    query = split_heads(b, plus(b, query, biases[0]), num_heads)
    if not are_heads:
        key, value = (split_heads(b, plus(b, each, own), num_heads) for each, own in zip((key, value), biases[1:]))
    if past_key:
        key, value = b.op("Concat", past_key, key, axis=2), b.op("Concat", past_value, value, axis=2)
    scores = scores_of(b, query, key, scale)
    scores = masked_scores(b, scores, mask, attention_bias, past_key, unidirectional, mask_filter_value)
    y = weighted(b, b.op("Softmax", scores), value)
    return picked(results, y, *((None, None) if are_heads else (key, value)), cast(b, scores, y.dtype))
