"""Attention as one kernel, whose scores never reach global memory."""

from __future__ import annotations

from collections.abc import Sequence

from npulab.hw_model.templates.attention.work import Attention
from npulab.hw_model.templates.work import width
from npulab.hw_model.workloads.decomposed import decomposed
from npulab.hw_model.workloads.launch import Launch, describes, logical
from npulab.hw_model.workloads.vector import flat_kernel
from npulab.ir import Node, TensorType, Trait, Value
from npulab.ir.core.definition import RESULTS
from npulab.ir.core.marks import IN_PLACE

_PRESENT_KEY, _PRESENT_VALUE, _SCORES = 1, 2, 3
# A tile holds whole rows of a head, and for larger ones the buffers have no room.
_LARGEST_HEAD = 512
_WINDOW = "the keys outside its window are priced too"


@describes(Trait.ATTENTION)
def attention(node: Node) -> Sequence[Launch]:
    results = dict(zip(node.attrs.get(RESULTS, (0,)), node.outputs))
    query, key, value, mask, past_key, past_value, lengths = (*node.inputs, *[None] * 4)[:7]
    assert query and key and value
    past = logical(past_key)[2] if past_key else 0
    if _SCORES in results or 0 not in results or not (key.type.size or past):
        return decomposed(node)
    batch, heads, queries, head_size = _by_heads(query, node.attrs.get("q_num_heads"))
    _, kv_heads, keys, value_size = _by_heads(value, node.attrs.get("kv_num_heads"))
    if max(head_size, value_size) > _LARGEST_HEAD:
        return decomposed(node)
    # How full a cache of a fixed size is depends on data, so it is taken to be full.
    diagonal = keys - queries if lengths else past
    work = Attention(
        *(batch, heads, kv_heads, queries, past + keys, head_size, value_size, query.dtype),
        diagonal=diagonal if node.attrs.get("is_causal") else None,
        mask_bytes=mask.type.nbytes if mask else 0.0,
        mask_width=width(mask.dtype) if mask else 0.0,
        softcap=node.attrs.get("softcap", 0) > 0,
    )
    has_window = any(node.attrs.get(f"{side}_window_size", -1) >= 0 for side in ("left", "right"))
    caveat = _WINDOW if has_window else ""
    reads = [query, *((past_key, past_value) if past else (key, value)), *filter(None, [mask])]
    joined = (_PRESENT_KEY, past_key, key), (_PRESENT_VALUE, past_value, value)
    copies = [_joining(results[place], old, new, place) for place, old, new in joined if place in results]
    if len(node.marks.get(IN_PLACE, ())) == len(copies) > 0:  # one kernel writes the new rows of both caches
        copies = [Launch("movement", flat_kernel([key, value], [key, value]), [key, value], part="CacheWrite")]
    return [*copies, Launch("attention", work, reads, caveat=caveat)]


@describes("com.microsoft.GroupQueryAttention")
def attention_on_a_cache(node: Node) -> Sequence[Launch]:
    """Its body copies a cache whose length depends on data. A kernel writes the new rows, and takes it to be full."""
    query, key, _, past_key, past_value = (*node.inputs, None, None, None, None)[:5]
    assert query
    heads, kv_heads, (batch, queries, columns) = node.attrs["num_heads"], node.attrs["kv_num_heads"], logical(query)
    head_size = columns // (heads if key else heads + 2 * kv_heads)
    if not query.type.size or head_size > _LARGEST_HEAD or node.attrs["qk_output"]:
        return decomposed(node)
    past = logical(past_key)[2] if past_key else 0
    work = Attention(
        *(batch, heads, kv_heads, queries, past + queries, head_size, head_size, query.dtype),
        diagonal=past if node.attrs["causal"] else None,
        softcap=node.attrs["softcap"] > 0,
    )

    def over_rows(part: str, count: int, *ops: str) -> Launch:
        rows = Value(part, TensorType(query.dtype, (batch * queries * count * head_size,)))
        return Launch("fused" if ops else "movement", flat_kernel([rows], [rows], ops), [query], part=part)

    turning = [over_rows("RotaryEmbedding", heads + kv_heads, "Mul", "Mul", "Add")] * bool(node.attrs["do_rotary"])
    caveat = _WINDOW if node.attrs["local_window_size"] >= 0 else ""
    reads = [query, *((past_key, past_value) if past else (query, query))]
    return [*turning, over_rows("CacheWrite", 2 * kv_heads), Launch("attention", work, reads, caveat=caveat)]


def _by_heads(value: Value, heads: int | None) -> tuple[int, ...]:
    if len(shape := logical(value)) == 4:
        return shape
    assert heads
    return shape[0], heads, shape[1], shape[2] // heads


def _joining(present: Value, past: Value | None, new: Value, place: int) -> Launch:
    pieces = [value for value in (past, new) if value and value.type.size]
    return Launch("movement", flat_kernel(pieces, [present]), pieces, part=f"Concat{place}")
