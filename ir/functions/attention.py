"""ONNX's Attention. Heads are (batch, head, token, feature)."""

from __future__ import annotations

import math
from functools import partial, reduce

import numpy as np

from npulab.ir.build.builder import Emitter
from npulab.ir.contrib.defining import picked
from npulab.ir.contrib.heads import merge_heads, scores_of, split_heads
from npulab.ir.contrib.parts import cast, counting, fixed_size, listed, plus, size
from npulab.ir.core import dtypes
from npulab.ir.core.definition import Ints, Trait
from npulab.ir.core.dtypes import DType
from npulab.ir.core.graph import Value
from npulab.ir.functions.defining import standard
from npulab.ir.ops.rules import common_dtype, require

UNBOUNDED = -1


@standard("Attention", Trait.ATTENTION)
def attention(
    b: Emitter,
    query: Value,
    key: Value,
    value: Value,
    attn_mask: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    nonpad_kv_seqlen: Value | None = None,
    *,
    is_causal: int = 0,
    q_num_heads: int | None = None,
    kv_num_heads: int | None = None,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int | None = None,
    qk_matmul_output_mode: int = 0,
    left_window_size: int = UNBOUNDED,
    right_window_size: int = UNBOUNDED,
    broadcasts_mask: int = 0,
    results: Ints = (0,),
) -> list[Value]:
    """Gives the attended values, the present keys and values, and the scores. A query that sees no key gives zeros.

    As in a fused kernel, the scores are in float32 at least. No query sees the keys for which a mask has no column.
    `broadcasts_mask` is ours, for the older rule of opset 23.
    """
    dtype = common_dtype(query, key, among=dtypes.REALS)
    require(bool(past_key) == bool(past_value), "past_key and past_value go together")
    require(not (past_key and nonpad_kv_seqlen), "nonpad_kv_seqlen does not go with a past")
    require(0 <= qk_matmul_output_mode <= 3, f"there is no qk_matmul_output_mode {qk_matmul_output_mode}")
    require(min(left_window_size, right_window_size) >= UNBOUNDED, "a window's size must be -1 or more")
    precision = dtype if softmax_precision is None else dtypes.BY_CODE.get(softmax_precision, dtypes.BOOL)
    require(precision in dtypes.REALS, f"softmax_precision {softmax_precision} is no float type")
    ranks = {each.rank for each in (query, key, value)} - {None} or {3 if q_num_heads else 4}
    require(ranks in ({3}, {4}), "queries, keys and values must all have rank 3, or all rank 4")
    if ranks == {3}:
        require(q_num_heads and kv_num_heads, "operands of rank 3 need q_num_heads and kv_num_heads")
        query = split_heads(b, query, q_num_heads or 0)
        key, value = (split_heads(b, each, kv_num_heads or 0) for each in (key, value))
    if past_key:
        key, value = b.op("Concat", past_key, key, axis=2), b.op("Concat", past_value, value, axis=2)

    scores = capped = scores_of(b, query, _for_each_head(b, key, query), scale or 0)
    if scale == 0:  # which for onnxruntime's own ops stands for the usual scale
        scores = capped = b.op("Mul", scores, 0.0)
    if softcap > 0:
        capped = b.op("Mul", b.op("Tanh", b.op("Div", scores, softcap)), softcap)

    reach = left_window_size, 0 if is_causal else right_window_size
    sizes = size(b, scores, 2), size(b, scores, 3)
    require(not attn_mask or (attn_mask.rank or 0) <= 4, "a mask has at most 4 axes")
    is_padded = not broadcasts_mask and (attn_mask and fixed_size(attn_mask, -1)) != (fixed_size(scores, 3) or -1)
    bias = mask_bias(b, scores.dtype, *sizes, attn_mask, past_key, nonpad_kv_seqlen, reach, is_padded)
    biased = plus(b, capped, bias)
    weights = cast(b, b.op("Softmax", cast(b, biased, _softmax_dtype(precision, dtype))), dtype)
    if bias and (attn_mask or nonpad_kv_seqlen or left_window_size != UNBOUNDED):  # else each query sees the first key
        weights = b.op("Where", b.op("Equal", b.op("ReduceMax", bias, [-1]), -math.inf), 0.0, weights)
    y = b.op("MatMul", weights, _for_each_head(b, cast(b, value, dtype), query))
    shown = (scores, capped, biased, weights)[qk_matmul_output_mode]
    return picked(results, merge_heads(b, y) if ranks == {3} else y, key, value, cast(b, shown, dtype))


def _softmax_dtype(asked: DType, operands: DType) -> DType:
    """16-bit operands have their scores in float32 anyway."""
    return dtypes.FLOAT32 if max(asked.itemsize, operands.itemsize) == 2 else asked


def _for_each_head(b: Emitter, shared: Value, query: Value) -> Value:
    """Neighbouring heads of the queries share one of the keys or values."""
    heads, groups = fixed_size(query, 1), fixed_size(shared, 1)
    if heads and groups:
        require(heads % groups == 0, f"{heads} heads cannot share {groups} heads of keys and values")
        places = b.constant(np.arange(heads, dtype=np.int64) // (heads // groups))
    else:
        count = size(b, query, 1)
        places = b.op("Div", b.op("Mul", counting(b, count), size(b, shared, 1)), count)
    return shared if heads and heads == groups else b.add("Gather", [shared, places], {"axis": 1}).output


def mask_bias(
    b: Emitter,
    dtype: DType,
    queries: Value,
    keys: Value,
    mask: Value | None,
    past: Value | None,
    lengths: Value | None,
    reach: tuple[int, int],
    is_padded: bool,
) -> Value | None:
    """What is added to the scores of so many queries and keys. `reach` is how far a query sees to either side."""
    if mask and mask.dtype != dtypes.BOOL:
        mask = cast(b, mask, dtype)
    if mask and is_padded and mask.rank != 0:
        lacking = b.op("Max", b.op("Sub", keys, size(b, mask, -1)), 0)  # Pad would crop a mask that is too long
        unseen = b.constant(False if mask.dtype == dtypes.BOOL else -math.inf, mask.dtype)
        mask = b.add("Pad", [mask, listed(b, 0, lacking), unseen, [-1]]).output
    columns, places = counting(b, keys), b.op("Unsqueeze", counting(b, queries), [1])
    seen, added = ([mask], None) if mask and mask.dtype == dtypes.BOOL else ([], mask)
    if lengths:
        lengths = b.op("Unsqueeze", lengths, [1, 2, 3])
        seen.append(b.op("Less", columns, lengths))
    places = plus(b, places, past and size(b, past, 2), lengths and b.op("Sub", lengths, queries))
    if reach[0] != UNBOUNDED:
        seen.append(b.op("LessOrEqual", b.op("Sub", places, reach[0]), columns))
    if reach[1] != UNBOUNDED:
        seen.append(b.op("LessOrEqual", b.op("Sub", columns, reach[1]) if reach[1] else columns, places))
    if not seen:
        return added
    return b.add("Where", [reduce(partial(b.op, "And"), seen), added or b.constant(0, dtype), -math.inf]).output
