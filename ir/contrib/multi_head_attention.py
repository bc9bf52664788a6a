"""Attention over projected queries, keys and values, whose cache either grows or is a buffer that they are put in."""

from __future__ import annotations

import math

from npulab.ir.build.builder import Emitter
from npulab.ir.contrib.defining import contrib, picked, rank_of, refuse
from npulab.ir.contrib.heads import (
    TOKENS_AND_HEADS,
    masked_scores,
    merge_heads,
    over_slots,
    scores_of,
    split_heads,
    weighted,
)
from npulab.ir.contrib.parts import below, cast, counting, fixed_size, listed, part, plus, size
from npulab.ir.core.definition import Ints
from npulab.ir.core.dtypes import INT64
from npulab.ir.core.graph import Value
from npulab.ir.ops.rules import require


def _unpacked(b: Emitter, packed: Value, count: int) -> list[Value]:
    """From (batch, token, head, which, feature), each as a batch of sequences."""
    require(packed.shape and packed.shape[3:4] == (count,), f"{packed.type} does not pack {count} tensors")
    heads = (b.op("Transpose", b.op("Gather", packed, at, axis=3), perm=TOKENS_AND_HEADS) for at in range(count))
    return [merge_heads(b, each) for each in heads]


def _written(b: Emitter, buffer: Value, new: Value, cached: Value) -> Value:
    """The buffer with the new tokens after the cached ones. Its other slots stay as they are."""
    slots = counting(b, capacity := size(b, buffer, 2))
    offsets = b.op("Sub", slots, cached)
    is_new = b.op("And", b.op("GreaterOrEqual", offsets, 0), b.op("Less", offsets, size(b, new, 2)))
    rows = b.op("Where", is_new, b.op("Add", capacity, offsets), slots)
    return b.add("Gather", [b.op("Concat", buffer, new, axis=2), rows], {"axis": 2}).output


def _along_beams(b: Emitter, buffer: Value, indirection: Value, cached: Value) -> Value:
    """Each cached token from the beam that made it. `indirection` is (text, beam, slot), and the batch has both."""
    slots, beams = counting(b, size(b, buffer, 2)), size(b, indirection, 1)
    own = b.op("Unsqueeze", counting(b, size(b, buffer, 0)), [1])
    sources = b.op("Flatten", over_slots(b, cast(b, indirection, INT64), slots), axis=2)
    is_followed = b.op("And", b.op("Less", slots, cached), b.op("Greater", beams, 1))
    own_beam = b.op("Mod", own, beams)
    sources = below(b, b.op("Where", is_followed, sources, own_beam), beams, "cache_indirection names a beam")
    rows = b.op("Unsqueeze", b.op("Add", b.op("Sub", own, own_beam), sources), [1, 3])
    return b.add("GatherElements", [buffer, b.op("Expand", rows, b.op("Shape", buffer))], {"axis": 0}).output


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
    """Keys and values that come as heads have had their bias already. With its length, the past is a buffer."""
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
    if not (past_key and past_value and past_sequence_length):
        if past_key:
            key, value = b.op("Concat", past_key, key, axis=2), b.op("Concat", past_value, value, axis=2)
        scores, cached = scores_of(b, query, key, scale), past_key and size(b, past_key, 2)
        scores = masked_scores(b, scores, mask, attention_bias, cached, unidirectional, mask_filter_value)
        y = weighted(b, b.op("Softmax", scores), value)
        return picked(results, y, key, value, cast(b, scores, y.dtype))

    starts = b.op("Add", b.op("Sub", size(b, past_key, 2), size(b, key, 2)), 1)
    cached = below(b, b.op("Reshape", cast(b, past_sequence_length, INT64), [1]), starts, "the buffer has room")
    slots, total = counting(b, size(b, past_key, 2)), b.op("Add", cached, size(b, key, 2))
    present = key, value = _written(b, past_key, key, cached), _written(b, past_value, value, cached)
    if cache_indirection:  # which counts only where a call brings one token
        is_per_row = attention_bias and fixed_size(attention_bias, 0) != 1  # which onnxruntime reads as one per text
        refuse(**{"both cache_indirection and an attention_bias whose batch is not 1": is_per_row})
        followed = b.op("Where", b.op("Equal", size(b, query, 2), 1), cached, 0)
        key, value = (_along_beams(b, each, cache_indirection, followed) for each in present)
    mask, attention_bias = (over_slots(b, x, slots) if x and rank_of(x) > 1 else x for x in (mask, attention_bias))
    scores = scores_of(b, query, key, scale)
    scores = masked_scores(b, scores, mask, attention_bias, cached, unidirectional, mask_filter_value)
    # The free slots may hold anything, and no weight is small enough for a NaN.
    is_used = b.op("Less", slots, total)
    value = b.op("Where", b.op("Unsqueeze", is_used, [1]), value, 0.0)
    y = weighted(b, b.op("Softmax", b.op("Where", is_used, scores, -math.inf)), value)
    return picked(results, y, *present, cast(b, part(b, scores, 3, 0, total), y.dtype))


@contrib("DecoderMaskedMultiHeadAttention")
def decoder_masked_attention(
    b: Emitter,
    query: Value,
    key: Value | None = None,
    value: Value | None = None,
    mask: Value | None = None,
    attention_bias: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    past_sequence_length: Value | None = None,
    beam_width: Value | None = None,
    cache_indirection: Value | None = None,
    bias: Value | None = None,
    *,
    num_heads: int,
    scale: float = 0.0,
    mask_filter_value: float = -10000.0,
    past_present_share_buffer: int = 0,
    output_qk: int = 0,
    results: Ints = (0,),
) -> list[Value]:
    """One step of a decoder. The keys lie in their buffer as on a CPU, not in the order of the CUDA kernel."""
    refuse(**{"a past that is no buffer": past_key and not (past_present_share_buffer and past_sequence_length)})
    indirection = beam_width and cache_indirection
    operands = query, key, value, bias, mask, attention_bias, past_key, past_value, past_sequence_length, indirection
    return multi_head_attention(
        b, *operands, num_heads=num_heads, scale=scale, mask_filter_value=mask_filter_value, results=results
    )
