"""Recovers Attention from the pieces that PyTorch and Flax export."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from npulab.ir import Dim, DType, Graph, Node, Value, dims
from npulab.ir.contrib.heads import TOKENS_AND_HEADS
from npulab.ir.contrib.parts import cast
from npulab.ir.core import dtypes
from npulab.ir.tile_program.ops import accumulator_dtype
from npulab.passes.base import Context
from npulab.passes.graph.attention_masks import (
    ABSORBING,
    HIDING,
    Masking,
    is_additive,
    mask_of,
    seen_keys,
    with_fills_in,
)
from npulab.passes.graph.attention_pieces import Heads, Scores, heads_of, scores_of, softmax_of, stretches, unwidened
from npulab.passes.graph.matching import reshape_target
from npulab.passes.graph.reshapes import Reshapes
from npulab.passes.graph.tensor_rewrite import TensorRewrite
from npulab.passes.graph.transposes import Transposes, permutation
from npulab.passes.rewrite import Replacement, Rewriter

_SWAPPED = (0, 1, 3, 2, 4)


class _NoForm(Exception):
    """The pieces are those of an attention, but the op cannot spell it."""


@dataclass(frozen=True)
class Attention(TensorRewrite):
    """Fuse `softmax(q @ k * scale + mask) @ v`, with its shared heads, its cap and its causal mask."""

    name = "attention"
    repeats = False
    changes_special_values = True  # a query that sees no key gives zeros, where the pieces give NaN
    # As a vendor's compiler does: compute in 16 bits wherever one of the products does, and take a mask's -1e4 or
    # -1e9 for minus infinity. Neither is the same function, so this is for costing.
    narrows_scores: bool = False

    def run(self, graph: Graph, context: Context) -> Graph:
        fused = super().run(graph, context)
        for tidy in (Transposes(), Reshapes()) * 2 if fused is not graph else ():
            fused = tidy.run(fused, context)
        return fused

    def rewrite(self, node: Node, rw: Rewriter) -> Replacement:
        if node.op != "MatMul" or node.output.dtype not in dtypes.REALS - {dtypes.FLOAT64}:
            return None
        softmax = softmax_of(node.operands[0], rw) if node.operands[0].rank in (3, 4) else None
        if softmax is None:
            return None
        widening = rw.producer(softmax.operands[0], "Cast", sole_use=True)
        scores = scores_of((widening or softmax).operands[0], rw)
        if not scores:
            return None
        dtype, scored = node.output.dtype, scores.product.output.dtype
        if self.narrows_scores and dtype == accumulator_dtype(scored):
            dtype = scored  # Flax widens the values to meet the weights of a float32 softmax
        if scored not in (dtype, accumulator_dtype(dtype)):
            return None
        if stretches(node.output.shape and node.output.shape[:-2], (scores.product.operands[0].shape or ())[:-2]):
            return None  # the op has a result for each query, and broadcasts no query to fit
        operands, weights = (*scores.product.operands, *node.operands), node.operands[0]
        is_viewed = scores.shape != scores.product.output.shape or softmax.output.shape != weights.shape
        if any(each.rank != weights.rank for each in operands):
            return None
        if is_viewed and weights.shape != scores.product.output.shape:
            return None
        precision = None if softmax.output.dtype == dtype else dtypes.CODES[softmax.output.dtype]
        try:
            attrs = {"softmax_precision": precision, "softcap": scores.softcap}
            return cast(rw, _fused(node, scores, dtype, attrs, self.narrows_scores, rw), node.output.dtype)
        except _NoForm:
            return None


def _fused(node: Node, scores: Scores, dtype: DType, attrs: dict[str, Any], narrows: bool, rw: Rewriter) -> Value:
    folding = _folding(scores)
    query, key, value = (*scores.product.operands, node.operands[1])
    if node.output.rank == 3:
        query, key, value = (_with_heads(each, scores, rw) for each in (query, key, value))
    q = heads_of(_unfolded(query, scores, folding, rw) if folding else query, rw, shared=False)
    k, v = heads_of(key, rw, is_key=True), heads_of(value, rw, scaled=False)
    if k.shape[1] != v.shape[1]:
        k, v = heads_of(key, rw, is_key=True, shared=False), heads_of(value, rw, scaled=False, shared=False)
    heads, groups = q.shape[1], k.shape[1]
    if type(heads) is not int or type(groups) is not int or groups != v.shape[1] or not groups or heads % groups:
        raise _NoForm
    if any(stretches(q.shape[:1], each.shape[:1]) for each in (k, v)) or 0 in (*q.shape, *k.shape, *v.shape):
        raise _NoForm
    attrs["scale"] = float(np.float32(scores.scale * q.factor * k.factor))

    readers = rw.graph.consumers.get(node.output.name, ())
    is_merged = readers and all(each.op == "Transpose" and permutation(each) == TOKENS_AND_HEADS for each in readers)
    are_sequences = is_merged and all(
        each.perm == TOKENS_AND_HEADS and type(each.shape[3]) is int for each in (q, k, v)
    )
    if are_sequences:
        attrs |= {"q_num_heads": heads, "kv_num_heads": groups}
    q, k, v = (each._replace(source=_in_dtype(each.source, dtype, narrows, rw)) for each in (q, k, v))
    operands = [_as_sequence(each, rw) if are_sequences else _as_heads(each, rw) for each in (q, k, v)]
    name = "".join(node.name.rpartition("/")[:2]) + "attention"  # in the layer of its pieces
    mask = _mask(scores, folding, operands, attrs, narrows, rw)
    y: Value = rw.add("Attention", [*operands, mask], attrs, name=name).output
    if are_sequences:
        y = rw.op("Transpose", rw.op("Reshape", y, [0, 0, heads, v.shape[3]]), perm=TOKENS_AND_HEADS)
    if node.output.rank == 3:
        return rw.op("Squeeze", y, [1]) if len(scores.shape) == 3 else _reshaped(y, node.output.shape or (), rw)
    if folding:
        y = _reshaped(y, (*scores.shape[:2], *(scores.shape[axis] for axis in folding), v.shape[3]), rw)
        y = rw.op("Transpose", y, perm=_SWAPPED) if folding == (3, 2) else y
        y = _reshaped(y, node.output.shape or (), rw)
    return y


def _folding(scores: Scores) -> tuple[int, int] | None:
    """JAX multiplies the heads that share their keys as one matrix. Then: the axes of those heads, and of tokens."""
    product, shape = scores.product.output.shape or (), scores.shape
    if shape == product or len(product) == 3:
        return None
    if (len(product), len(shape)) != (4, 5) or shape[:2] != product[:2]:
        raise _NoForm
    # Either reading is right, as the masks are arranged to fit it. But only one can be causal.
    masks = [((1,) * 5 + (step.value.shape or ()))[-5:] for step in scores.masking]
    tokens = max((2, 3), key=lambda axis: (shape[axis] == shape[4], any(mask[axis] != 1 for mask in masks)))
    return 5 - tokens, tokens


def _with_heads(x: Value, scores: Scores, rw: Rewriter) -> Value:
    """An operand of rank 3, with the axis of heads that the scores were given, or else with one head."""
    batch, *rest = x.shape or ()
    if len(scores.shape) == 3 or batch == 1:
        return rw.add("Unsqueeze", [x, [1]]).output
    if batch is None or batch != (scores.product.output.shape or ())[0]:
        raise _NoForm
    return _reshaped(x, (*scores.shape[:2], *rest), rw)


def _unfolded(query: Value, scores: Scores, folding: tuple[int, int], rw: Rewriter) -> Value:
    return _with_one_axis_of_heads(_reshaped(query, (*scores.shape[:4], (query.shape or ())[3]), rw), folding, rw)


def _with_one_axis_of_heads(x: Value, folding: tuple[int, int], rw: Rewriter) -> Value:
    x = rw.op("Transpose", x, perm=_SWAPPED) if folding == (3, 2) else x
    shape = x.shape or ()
    return _reshaped(x, (shape[0], dims.product(shape[1:3]), *shape[3:]), rw)


def _reshaped(x: Value, shape: Sequence[Dim], rw: Rewriter) -> Value:
    if (target := reshape_target(x, shape)) is None:
        raise _NoForm
    return rw.add("Reshape", [x, target[0]], {"allowzero": target[1]}).output


def _in_dtype(x: Value, dtype: DType, narrows: bool, rw: Rewriter) -> Value:
    """JAX widens 16-bit queries and keys for their product. The op does that itself."""
    if narrow := unwidened(x, dtype, rw):
        return narrow
    if not narrows:
        raise _NoForm
    return cast(rw, x, dtype)


def _as_heads(heads: Heads, rw: Rewriter) -> Value:
    is_in_order = list(heads.perm) == sorted(heads.perm)
    return heads.source if is_in_order else rw.add("Transpose", [heads.source], {"perm": heads.perm}).output


def _as_sequence(heads: Heads, rw: Rewriter) -> Value:
    return rw.add("Reshape", [heads.source, [0, 0, dims.product(heads.shape[1::2])]]).output


def _masks_made(graph: Graph) -> dict[object, Value]:
    return {}


def _mask(
    scores: Scores,
    folding: tuple[int, int] | None,
    operands: Sequence[Value],
    attrs: dict[str, Any],
    narrows: bool,
    rw: Rewriter,
) -> Value | None:
    """The op's mask, which layers share. What it means goes into `attrs`."""
    hidden, dtype = HIDING if narrows else ABSORBING, operands[0].dtype
    if not scores.masking or _is_implied(scores, folding, attrs, hidden, rw):
        return None
    if not all(is_additive(step, hidden) for step in scores.masking):
        raise _NoForm
    assert rw.context.allowance is not None
    opset = rw.context.allowance.opsets.first
    attrs["broadcasts_mask"] = int(opset < 24)
    steps = tuple((value.name, fill and fill.data.tobytes(), *rest) for value, fill, *rest in scores.masking)  # type: ignore[union-attr]
    made, key = rw.once(_masks_made), (steps, scores.shape, folding, dtype)
    if key not in made or None in scores.shape or not rw.is_live(made[key]):
        masking = [
            step._replace(value=_with_heads(step.value, scores, rw)) if step.rank == step.value.rank == 3 else step
            for step in scores.masking
        ]
        mask = mask_of(masking, rw)
        if mask.dtype not in (dtypes.BOOL, dtype) and (opset or narrows):  # ONNX wants it in the dtype of the queries
            mask = cast(rw, mask, dtype) if narrows else mask_of(_narrowed(masking, dtype, rw), rw)
        if folding:
            shape = ((1,) * 5 + (mask.shape or ()))[-5:]
            if (shape[1], shape[folding[0]]) != (1, 1):
                if not all(type(size) is int for size in scores.shape[1:4]):
                    raise _NoForm
                mask = rw.op("Expand", mask, [1, *scores.shape[1:4], 1])
            mask = _with_one_axis_of_heads(_reshaped(mask, ((1,) * 5 + (mask.shape or ()))[-5:], rw), folding, rw)
        made[key] = _for_runtimes(mask, operands[0], operands[1], rw) if opset else mask
    return made[key]


def _narrowed(steps: Sequence[Masking], dtype: DType, rw: Rewriter) -> list[Masking]:
    """The same masking in 16 bits, which hold one widened bias but not the sum of two."""
    filled = with_fills_in(dtype, steps, rw)
    if not filled or sum(step.fill is None for step in steps) > 1:
        raise _NoForm
    return [step if step.fill else Masking(_in_dtype(step.value, dtype, False, rw)) for step in filled]


def _is_implied(
    scores: Scores, folding: tuple[int, int] | None, attrs: dict[str, Any], hidden: float, rw: Rewriter
) -> bool:
    """Whether the only mask hides nothing, or just the future.

    Beside padding, a causal mask must stay: a query that sees no key then weighs all keys alike, the later ones too.
    """
    seen = seen_keys(scores.masking[0], hidden, rw) if len(scores.masking) == 1 else None
    if seen is None or seen.all():
        return seen is not None
    seen = seen.reshape((1,) * (len(scores.shape) - seen.ndim) + seen.shape)
    axis = folding[1] if folding else -2
    if (seen.shape[axis], seen.shape[-1]) != (scores.shape[axis], scores.shape[-1]):
        return False
    seen = np.moveaxis(seen, axis, -2)
    attrs["is_causal"] = int((seen == np.tri(seen.shape[-2], seen.shape[-1], dtype=np.bool_)).all())
    return bool(attrs["is_causal"])


def _for_runtimes(mask: Value, query: Value, key: Value, rw: Rewriter) -> Value:
    """onnxruntime wants a row for each query, and takes the lowest finite number for minus infinity."""
    if mask.dtype != dtypes.BOOL:
        lowest = np.array(dtypes.info(mask.dtype).min, mask.dtype)
        mask = rw.op("Where", rw.op("Equal", mask, lowest), np.nextafter(lowest, np.zeros_like(lowest)), mask)
    lengths = [(each.shape or ())[-2] for each in (query, key)]
    if None not in lengths and list((mask.shape or ())[-2:]) == lengths:
        return mask
    if all(type(size) is int for size in lengths):
        return rw.add("Expand", [mask, lengths]).output
    sizes = (rw.op("Shape", each, start=-2, end=-1) for each in (query, key))
    return rw.add("Expand", [mask, rw.op("Concat", *sizes, axis=0)]).output
