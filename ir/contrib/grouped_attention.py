"""Attention in which several heads share their keys and values, over a cache that each text fills to its own length."""

from __future__ import annotations

from npulab.ir.build.builder import Emitter
from npulab.ir.contrib.defining import contrib, picked, refuse
from npulab.ir.contrib.heads import LOWEST, merge_heads, over_slots, scores_of, split_heads
from npulab.ir.contrib.parts import below, cast, counting, fixed_size, listed, part, plus, size, wide
from npulab.ir.contrib.rotary import pairs_in, rotated
from npulab.ir.core.definition import Ints
from npulab.ir.core.dtypes import INT64, DType, as_dtype
from npulab.ir.core.graph import Value
from npulab.ir.ops.rules import require, require_choice

INT8 = as_dtype("int8")


def _appended(b: Emitter, past: Value | None, new: Value, cached: Value, added: Value, capacity: Value) -> Value:
    """Each text's `cached` tokens, then `added` new ones, then zeros. Both counts broadcast as (batch, 1, 1, 1)."""
    slots = b.op("Unsqueeze", counting(b, capacity), [1])
    offsets = b.op("Sub", slots, cached)
    is_used = b.op("Less", offsets, added)
    rows = b.op("Where", b.op("Less", offsets, 0), slots, plus(b, offsets, past and size(b, past, 2)))
    rows = b.op("Expand", b.op("Where", is_used, rows, 0), listed(b, 1, size(b, new, 1), 1, 1))
    tokens = b.op("GatherND", b.op("Concat", past, new, axis=2) if past else new, rows, batch_dims=2)
    return b.add("Where", [is_used, tokens, b.constant(0, tokens.dtype)]).output


def _zeros_if_sizes_fit(b: Emitter, query: Value, held: Value, total: Value) -> list[Value]:
    """onnxruntime's rules on sizes. As sizes that must be 0, the checker can solve them."""
    count = size(b, query, 2)
    grown, earlier = b.op("Sub", b.op("Max", total, held), held), b.op("Sub", total, count)
    chunked = b.op("Mul", b.op("Sub", size(b, query, 0), 1), b.op("Sub", count, 1))
    rules = {
        "total_sequence_length counts the new tokens": b.op("Sub", b.op("Max", total, count), total),
        "the cache grows by the new tokens at most": b.op("Sub", b.op("Max", grown, count), count),
        "the cache grows by all new tokens or none": b.op("Mul", grown, b.op("Sub", count, grown)),
        "a chunk after a past has a batch of 1": b.op("Mul", chunked, earlier),
    }
    return [below(b, each, b.constant([1]), rule) for rule, each in rules.items()]


def _per_channel(b: Emitter, step: Value, heads: Value) -> Value:
    """One step for all, or one for each feature of each head."""
    return step if step.type.size == 1 else b.add("Reshape", [step, listed(b, size(b, heads, 1), 1, -1)]).output


def _in_steps(b: Emitter, x: Value, step: Value) -> Value:
    steps = b.op("Round", b.op("Div", wide(b, x), _per_channel(b, step, x)))
    return cast(b, b.op("Clip", steps, -128.0, 127.0), INT8)


def _real(b: Emitter, steps: Value, step: Value, dtype: DType) -> Value:
    return cast(b, b.op("Mul", cast(b, steps, step.dtype), _per_channel(b, step, steps)), dtype)


def _regrouped(b: Emitter, x: Value, heads: int, rows: Value) -> Value:
    """The queries of heads that share their keys are rows of one matrix, so that no key is copied."""
    return b.add("Reshape", [x, listed(b, 0, heads, rows, 0)]).output


def _softmax_with_sink(b: Emitter, scores: Value, sink: Value) -> Value:
    """As if each row had one more score, whose value is zero."""
    top = b.op("Max", b.op("ReduceMax", scores, [3]), sink)
    terms, rest = (b.op("Exp", b.op("Sub", each, top)) for each in (scores, sink))
    return b.add("Div", [terms, b.op("Add", b.op("ReduceSum", terms, [3]), rest)]).output


@contrib("GroupQueryAttention")
def group_query_attention(
    b: Emitter,
    query: Value,
    key: Value | None,
    value: Value | None,
    past_key: Value | None,
    past_value: Value | None,
    seqlens_k: Value,
    total_sequence_length: Value,
    cos_cache: Value | None = None,
    sin_cache: Value | None = None,
    position_ids: Value | None = None,
    attention_bias: Value | None = None,
    head_sink: Value | None = None,
    k_scale: Value | None = None,
    v_scale: Value | None = None,
    q_norm_weight: Value | None = None,
    k_norm_weight: Value | None = None,
    query_seqlens: Value | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0.0,
    softcap: float = 0.0,
    causal: int = 1,
    local_window_size: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    smooth_softmax: int = -1,
    qk_output: int = 0,
    sliding_window_cache: int = 0,
    k_quant_type: str = "NONE",
    v_quant_type: str = "NONE",
    kv_cache_bit_width: int = 0,
    qk_norm_epsilon: float = 9.999999974752427e-07,
    q_norm_epsilon: float | None = None,
    k_norm_epsilon: float | None = None,
    results: Ints = (0, 1, 2),
) -> list[Value]:
    """`seqlens_k` has the place of each text's last token. A call that brings all tokens is a prompt, with no past."""
    is_quantized = k_scale or v_scale or {k_quant_type, v_quant_type} != {"NONE"}
    refuse(q_norm_weight=q_norm_weight, k_norm_weight=k_norm_weight, sliding_window_cache=sliding_window_cache)
    refuse(**{"a quantized cache that is not int8": is_quantized and not (past_key and past_key.dtype == INT8)})
    require(not is_quantized or (k_scale and v_scale), "a quantized cache needs k_scale and v_scale")
    require_choice("qk_output", qk_output, (0, 1, 2))
    require(bool(key) == bool(value) and bool(past_key) == bool(past_value), "keys and values go together")
    require(kv_num_heads > 0 and num_heads % kv_num_heads == 0, "num_heads must be a multiple of kv_num_heads")
    require(causal or local_window_size < 0, "a window needs causal=1")
    if key and value:
        lengths = {fixed_size(each, 1) for each in (query, key)} - {None}
        refuse(**{"more or fewer new keys than queries": len(lengths) > 1 or 0 in lengths})
        query = split_heads(b, query, num_heads)
        key, value = split_heads(b, key, kv_num_heads), split_heads(b, value, kv_num_heads)
        # Where the sizes are open, this rejects what the line above refuses.
        key = b.op("Reshape", key, listed(b, 0, 0, size(b, query, 2), 0))
    else:
        heads = split_heads(b, query, num_heads + 2 * kv_num_heads)
        query, key, value = b.op("Split", heads, [num_heads, kv_num_heads, kv_num_heads], axis=1)
    assert key and value

    count, total = size(b, query, 2), b.op("Reshape", cast(b, total_sequence_length, INT64), [1])
    last = below(b, b.op("Reshape", cast(b, seqlens_k, INT64), [-1, 1]), total, "seqlens_k is below the total")
    ends = b.op("Add", last, 1)
    added = b.op("Reshape", cast(b, query_seqlens, INT64), [-1, 1]) if query_seqlens else b.op("Unsqueeze", count, [1])
    is_prompt = b.constant(False) if query_seqlens else b.op("Equal", count, total)
    cached = b.op("Where", is_prompt, 0, b.op("Sub", ends, added))
    held = size(b, past_key, 2) if past_key else b.constant([0])
    cached = below(b, cached, b.op("Add", held, 1), "the past holds all earlier tokens")
    if not query_seqlens:
        cached = plus(b, cached, *_zeros_if_sizes_fit(b, query, held, total))
    places = b.op("Add", cached, counting(b, count))
    if do_rotary:
        require(cos_cache and sin_cache, "do_rotary needs cos_cache and sin_cache")
        assert cos_cache and sin_cache
        turns = places
        if position_ids:
            from_first = b.op("Add", part(b, b.op("Reshape", position_ids, [-1]), 0, 0, 1), places)
            turns = b.op("Where", is_prompt, from_first, position_ids)
        tables = turns, cos_cache, sin_cache, pairs_in(cos_cache), rotary_interleaved
        query, key = rotated(b, query, *tables), rotated(b, key, *tables)
    capacity = b.op("Max", total, held) if past_key else total
    cached, added, ends = (b.op("Unsqueeze", each, [2, 3]) for each in (cached, added, ends))
    present = [
        _appended(b, past, _in_steps(b, new, step) if step else new, cached, added, capacity)
        for past, new, step in ((past_key, key, k_scale), (past_value, value, v_scale))
    ]
    key, value = (_real(b, x, step, query.dtype) if step else x for x, step in zip(present, (k_scale, v_scale)))

    rows = b.op("Mul", count, num_heads // kv_num_heads)
    scores = _regrouped(b, scores_of(b, _regrouped(b, query, kv_num_heads, rows), key, scale), num_heads, count)
    if softcap > 0:
        scores = b.op("Mul", b.op("Tanh", b.op("Div", scores, softcap)), softcap)
    slots = counting(b, capacity)
    if attention_bias:
        scores = plus(b, scores, over_slots(b, attention_bias, slots))
    limits = b.op("Add", b.op("Unsqueeze", places, [1, 3]), 1)
    is_seen = b.op("Less", slots, b.op("Min", ends, limits) if causal else ends)
    if local_window_size >= 0:
        is_seen = b.op("And", is_seen, b.op("Not", b.op("Less", slots, b.op("Sub", limits, local_window_size))))
    scores = b.op("Where", is_seen, scores, LOWEST)
    if head_sink:
        weights = _softmax_with_sink(b, scores, b.op("Reshape", cast(b, head_sink, scores.dtype), [-1, 1, 1]))
    elif smooth_softmax == 1:
        weights = _softmax_with_sink(b, scores, b.constant(0, scores.dtype))
    else:
        weights = b.op("Softmax", scores)
    if local_window_size >= 0:  # the window of a token that only pads may hold no key
        weights = b.op("Where", is_seen, weights, 0.0)
    y = b.op("MatMul", _regrouped(b, cast(b, weights, value.dtype), kv_num_heads, rows), value)
    shown = part(b, b.op("Where", is_seen, scores, 0.0) if qk_output == 1 else weights, 3, 0, total)
    y = merge_heads(b, _regrouped(b, y, num_heads, count))
    return picked(results, y, *present, cast(b, shown, y.dtype) if qk_output else None)
