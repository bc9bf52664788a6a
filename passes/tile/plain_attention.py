"""Brings an Attention to the form that one tiled kernel computes."""

from __future__ import annotations

from typing import Any

from npulab.ir import Node, Trait, Value, has_trait
from npulab.ir.contrib.heads import split_heads
from npulab.ir.contrib.parts import cast
from npulab.ir.core import dtypes
from npulab.ir.core.definition import RESULTS
from npulab.ir.core.graph import DECOMPOSITION
from npulab.ir.functions.attention import UNBOUNDED, mask_bias
from npulab.ir.tile_program.ops import accumulator_dtype
from npulab.passes.rewrite import Replacement, Rewriter

_WINDOWS = ("left_window_size", "right_window_size")


def is_tileable(node: Node) -> bool:
    """Its scores are not asked for, its softmax is as wide as the cube's sums, and nothing is broadcast to fit."""
    if not has_trait(node, Trait.ATTENTION) or node.attrs[RESULTS][0] != 0 or 3 in node.attrs[RESULTS]:
        return False
    query, key, value, mask = (*node.inputs, None)[:4]
    assert query and key and value
    if not all(each.type.is_static and each.type.size for each in (query, key, value, mask or key, node.output)):
        return False
    precision = dtypes.BY_CODE.get(node.attrs["softmax_precision"], query.dtype)
    first, second, third, result = (each.type.static_shape for each in (query, key, value, node.output))
    is_regular = first[0] == second[0] == third[0] and second[:-1] == third[:-1] and first[:-1] == result[:-1]
    return is_regular and query.dtype.itemsize <= precision.itemsize <= accumulator_dtype(query.dtype).itemsize


def split_off_extras(node: Node, rw: Rewriter) -> Replacement:
    """The present keys and values get copies of their own. Windows, lengths and a short mask become one mask."""
    query, key, value, mask, past_key, past_value, lengths = (*node.inputs, *[None] * 4)[:7]
    assert query and key and value
    attrs = {name: item for name, item in node.attrs.items() if name != DECOMPOSITION} | {RESULTS: (0,)}
    wide = accumulator_dtype(query.dtype)
    if past_key and not past_key.type.size:
        past_key = past_value = None
    presents = [_present(rw, node, *((past_key, key), (past_value, value))[at - 1]) for at in node.attrs[RESULTS][1:]]
    queries, keys = query.type.static_shape[-2], sum(each.type.static_shape[-2] for each in (past_key, key) if each)
    is_short = mask and not attrs["broadcasts_mask"] and mask.type.static_shape[-1:] not in ((), (keys,))
    if is_short or lengths or any(attrs[name] != UNBOUNDED for name in _WINDOWS):
        # With lengths, where the future begins depends on data.
        right = 0 if attrs["is_causal"] else attrs["right_window_size"]
        sizes = rw.constant([queries], dtypes.INT64), rw.constant([keys], dtypes.INT64)
        reach: tuple[Any, Any] = attrs["left_window_size"], right
        mask = mask_bias(rw, wide, *sizes, mask, past_key, lengths, reach, bool(is_short))
        attrs |= dict.fromkeys(_WINDOWS, UNBOUNDED) | {"is_causal": int(attrs["is_causal"] and not lengths)}
    elif mask and mask.dtype not in (dtypes.BOOL, query.dtype):
        mask = cast(rw, mask, wide)
    value, past_value = (each and cast(rw, each, query.dtype) for each in (value, past_value))
    operands = [query, key, value, mask, past_key, past_value]
    if not presents and list(filter(None, operands)) == list(node.operands):
        return None
    return [rw.add("Attention", operands, attrs).output, *presents]


def _present(rw: Rewriter, node: Node, past: Value | None, new: Value) -> Value:
    heads = split_heads(rw, new, node.attrs["kv_num_heads"]) if new.rank == 3 else new
    return rw.add("Concat", list(filter(None, (past, heads))), {"axis": 2}).output
