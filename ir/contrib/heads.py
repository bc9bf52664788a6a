"""What the attention ops share: heads, masks, scores and the weighted sum. Heads are (batch, head, token, feature)."""

from __future__ import annotations

import math

import numpy as np

from npulab.ir.build.builder import Emitter
from npulab.ir.contrib.defining import rank_of
from npulab.ir.contrib.parts import cast, counting, fixed_size, part, plus, size, times, wide
from npulab.ir.core.dtypes import INT64
from npulab.ir.core.graph import Value
from npulab.ir.ops.rules import require
from npulab.support.errors import UnsupportedError

TOKENS_AND_HEADS = (0, 2, 1, 3)
LOWEST = float(np.finfo(np.float32).min)


def split_heads(b: Emitter, x: Value, count: int) -> Value:
    require(x.rank in (None, 3), f"it needs a batch of sequences, not {x.type}")
    hidden = fixed_size(x, 2)
    require(count > 0 and not (hidden or 0) % count, f"{hidden} features do not make {count} heads")
    grouped = b.op("Reshape", x, [0, 0, count, hidden // count if hidden else -1])
    return b.add("Transpose", [grouped], {"perm": TOKENS_AND_HEADS}).output


def merge_heads(b: Emitter, x: Value) -> Value:
    count, features = fixed_size(x, 1), fixed_size(x, 3)
    tokens = b.op("Transpose", x, perm=TOKENS_AND_HEADS)
    return b.add("Reshape", [tokens, [0, 0, count * features if count and features else -1]]).output


def scores_of(b: Emitter, query: Value, key: Value, scale: float) -> Value:
    """In float32 at least. A scale of 0 stands for one over the root of the head's size."""
    product = b.op("MatMul", wide(b, query), wide(b, b.op("Transpose", key, perm=(0, 1, 3, 2))))
    if scale or (features := fixed_size(query, 3)):
        return times(b, product, scale or 1 / math.sqrt(features or 1))
    return b.add("Div", [product, b.op("Sqrt", cast(b, size(b, query, 3), product.dtype))]).output


def _within_lengths(b: Emitter, bounds: Value, scores: Value) -> Value:
    """The list has each text's end. If it is twice as long as the batch, each text's start comes after those."""
    batch, keys, bounds = size(b, scores, 0), counting(b, size(b, scores, 3)), cast(b, bounds, INT64)
    kept: Value = b.op("Less", keys, b.op("Unsqueeze", part(b, bounds, 0, 0, batch), [1]))
    if bounds.shape and scores.shape and bounds.shape[0] is not None and bounds.shape[0] == scores.shape[0]:
        return kept
    length = size(b, bounds, 0)
    has_starts = cast(b, b.op("Equal", length, b.op("Mul", batch, 2)), INT64)
    starts = b.op("Mul", part(b, bounds, 0, b.op("Sub", length, batch), length), has_starts)
    return b.add("And", [kept, b.op("Not", b.op("Less", keys, b.op("Unsqueeze", starts, [1])))]).output


def _padding(b: Emitter, mask: Value, scores: Value, masked: float) -> Value:
    """What a mask adds to the scores."""
    if (rank := rank_of(mask)) not in (1, 2, 3):
        raise UnsupportedError(f"a mask of rank {rank}")
    kept = _within_lengths(b, mask, scores) if rank == 1 else b.op("Greater", mask, 0)
    kept = b.op("Unsqueeze", kept, [1] if rank == 3 else [1, 2])
    return b.add("Where", [kept, b.constant(0, scores.dtype), masked]).output


def _without_future(b: Emitter, added: Value, scores: Value, cached: Value | None) -> Value:
    """The first query comes straight after the cached keys. The last sees every key, however many there are."""
    queries, keys = size(b, scores, 2), size(b, scores, 3)
    is_last = b.op("Equal", rows := counting(b, queries), b.op("Sub", queries, 1))
    places = b.op("Unsqueeze", b.op("Where", is_last, keys, plus(b, rows, cached)), [1])
    return b.add("Where", [b.op("Greater", counting(b, keys), places), LOWEST, added]).output


def masked_scores(
    b: Emitter, scores: Value, mask: Value | None, bias: Value | None, cached: Value | None, causal: int, masked: float
) -> Value:
    """Padding lowers a score by `masked`, so that a text that is all padding still attends to its tokens."""
    added = mask and _padding(b, mask, scores, masked)
    if causal:
        added = _without_future(b, added or b.constant(0, scores.dtype), scores, cached)
    return plus(b, scores, plus(b, added, bias) if added else bias)


def over_slots(b: Emitter, x: Value, slots: Value) -> Value:
    """A mask or a bias has a column for each key. This repeats the last for those slots of a cache that hold none."""
    return b.add("Gather", [x, b.op("Min", slots, b.op("Sub", size(b, x, -1), 1))], {"axis": -1}).output


def weighted(b: Emitter, weights: Value, value: Value) -> Value:
    return merge_heads(b, b.op("MatMul", cast(b, weights, value.dtype), value))
