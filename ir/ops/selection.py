"""Ops that pick elements by their values. For most, the size of the result depends on the data."""

from __future__ import annotations

import numpy as np

from npulab.ir import dims
from npulab.ir.core.definition import Trait, define
from npulab.ir.core.dtypes import BOOL, FLOATS, INDICES, INT64, NUMBERS
from npulab.ir.core.graph import Value
from npulab.ir.core.types import TensorType
from npulab.ir.ops.rules import (
    common_dtype,
    normal_axis,
    require,
    require_choice,
    require_same,
    require_scalar,
    with_dim,
)


def _picked(x: Value, axis: int | None, count: dims.Dim) -> TensorType:
    """The type of `count` slices along the axis, or of that many elements where there is no axis."""
    if axis is None:
        return TensorType(x.dtype, (count,))
    return TensorType(x.dtype, None if x.shape is None else with_dim(x.shape, normal_axis(axis, len(x.shape)), count))


@define("TopK", Trait.REDUCTION | Trait.DISCONTINUOUS, static=["k"], outputs=2)
def top_k(x: Value, k: Value, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> list[TensorType]:
    common_dtype(x, among=NUMBERS)
    common_dtype(k, among=INDICES)
    require_scalar(k)
    count = k.elements[0] if k.elements else None
    values = _picked(x, axis, count)
    size = x.shape[axis] if x.shape else None
    require(not (isinstance(count, int) and isinstance(size, int) and count > size), f"cannot take {count} of {size}")
    return [values, TensorType(INT64, values.shape)]


@define("NonZero", Trait.DISCONTINUOUS)
def non_zero(x: Value) -> TensorType:
    return TensorType(INT64, (x.rank, None))


@define("Compress", Trait.MOVEMENT, static=["condition"])
def compress(x: Value, condition: Value, *, axis: int | None = None) -> TensorType:
    common_dtype(condition, among={BOOL})
    require_same(condition, (None,))
    _picked(x, axis, None)
    size = None if x.shape is None else dims.product(x.shape) if axis is None else x.shape[axis]
    # What the condition says past the end of the axis is dropped.
    if condition.data is None or not isinstance(size, int):
        return _picked(x, axis, None)
    return _picked(x, axis, int(np.count_nonzero(condition.data[:size])))


@define("Unique", Trait.DISCONTINUOUS)
def unique(x: Value, *, axis: int | None = None, sorted: int = 1) -> list[TensorType]:
    values, each = _picked(x, axis, None), TensorType(INT64, (None,))
    size = None if x.shape is None else dims.product(x.shape) if axis is None else x.shape[axis]
    return [values, each, TensorType(INT64, (size,)), each]


@define("NonMaxSuppression", Trait.DISCONTINUOUS)
def non_max_suppression(
    boxes: Value,
    scores: Value,
    max_output_boxes_per_class: Value | None = None,
    iou_threshold: Value | None = None,
    score_threshold: Value | None = None,
    *,
    center_point_box: int = 0,
) -> TensorType:
    require_choice("center_point_box", center_point_box, (0, 1))
    common_dtype(boxes, scores, iou_threshold, score_threshold, among=FLOATS)
    limits = max_output_boxes_per_class, iou_threshold, score_threshold
    require_scalar(*(limit for limit in limits if limit and limit.shape != (0,)))
    require_same(boxes, (None, None, 4))
    batch, count, _ = boxes.shape or (None,) * 3
    require_same(scores, (batch, None, count))
    return TensorType(INT64, (None, 3))
