"""Runs the ops that pick elements by their values. Where the data decides a size, only the host can run it."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from npulab.interp.backend.implementation import Call, Tensor, as_dtype, computed_dtype, implements
from npulab.ir import Array
from npulab.support.errors import ExecutionError


@implements("TopK")
def top_k(call: Call, x: Tensor, k: Array) -> Tensor:
    order = jnp.argsort(x, call["axis"], stable=True, descending=bool(call["largest"]))
    places = lax.slice_in_dim(order, 0, k.item(), axis=call["axis"] % x.ndim)
    return jnp.take_along_axis(x, places, call["axis"], mode="clip"), places


@implements("NonZero", runs="host")
def non_zero(call: Call, x: Array) -> Array:
    return np.argwhere(x.astype(bool)).T


@implements("Compress", runs="host")
def compress(call: Call, x: Tensor, condition: Array) -> Tensor:
    x, axis = (x.reshape(-1), 0) if call["axis"] is None else (x, call["axis"] % x.ndim)
    return x[(slice(None),) * axis + (np.flatnonzero(condition[: x.shape[axis]]),)]


@implements("Unique", runs="host")
def unique(call: Call, x: Array) -> tuple[Array, ...]:
    comparable = as_dtype(x, computed_dtype(x.dtype))
    _, first, inverse, counts = np.unique(comparable, True, True, True, call["axis"])
    order = np.arange(first.size) if call["sorted"] else np.argsort(first)
    return np.take(x, first[order], call["axis"]), first[order], np.argsort(order)[inverse.ravel()], counts[order]


def _survivors(boxes: Array, candidates: Array, centred: bool, most_overlap: Any) -> Iterator[int]:
    """The candidates, in order, that overlap no earlier survivor by too much."""
    one, other = boxes[:, :2], boxes[:, 2:]
    low, high = (one - other / 2, one + other / 2) if centred else (np.minimum(one, other), np.maximum(one, other))
    areas = (high - low).prod(1)
    while candidates.size:
        best, rest = candidates[0], candidates[1:]
        yield best
        shared = np.maximum(np.minimum(high[best], high[rest]) - np.maximum(low[best], low[rest]), 0).prod(1)
        candidates = rest[~(shared / (areas[best] + areas[rest] - shared) > most_overlap)]


@implements("NonMaxSuppression", runs="host")
def non_max_suppression(call: Call, boxes: Array, scores: Array, *limits: Array | None) -> Array:
    most, overlap, floor = (
        None if each is None or not each.size else each.flat[0] for each in (*limits, *[None] * 3)[:3]
    )
    if not 0 <= (overlap or 0) <= 1:
        raise ExecutionError(f"iou_threshold must be between 0 and 1, not {overlap}")
    chosen = []
    for batch, label in np.ndindex(scores.shape[:2]):
        order = np.argsort(-scores[batch, label], stable=True)
        order = order if floor is None else order[scores[batch, label, order] > floor]
        survivors = _survivors(boxes[batch], order, call["center_point_box"], overlap or 0)
        chosen += [(batch, label, box) for box in islice(survivors, max(int(most or 0), 0))]
    return np.array(chosen, np.int64).reshape(-1, 3)
