"""Attention with its projections, in floats or in bytes."""

from __future__ import annotations

from npulab.ir import dims
from npulab.ir.build.builder import Emitter
from npulab.ir.contrib.defining import contrib, picked, refuse
from npulab.ir.contrib.heads import masked_scores, scores_of, split_heads, weighted
from npulab.ir.contrib.parts import not_negative, part, plus, size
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
    if mask and mask.rank == 1:
        batch = size(b, projected, 0)
        ends = not_negative(b, part(b, mask, 0, 0, batch), "no text ends before 0")
        mask = b.op("Concat", ends, part(b, mask, 0, batch, dims.LARGEST_SIZE), axis=0)
    scores = masked_scores(b, scores_of(b, query, key, scale), mask, bias, past and size(b, past, 3), causal, masked)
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
