"""Ops that make a tensor from a few scalars."""

from __future__ import annotations

import math

import numpy as np

from npulab.ir import dims
from npulab.ir.core.definition import Trait, define
from npulab.ir.core.dtypes import FLOAT32, INTEGERS, NUMBERS, Array, DType
from npulab.ir.core.graph import Value
from npulab.ir.core.types import MAX_CARRIED, TensorType
from npulab.ir.dims import Dim
from npulab.ir.ops.rules import carrying, common_dtype, require, require_same, require_scalar, size_list


@define("ConstantOfShape", Trait.FILL, static=["shape"])
def constant_of_shape(shape: Value, *, value: Array | None = None) -> TensorType:
    fill = np.zeros((), FLOAT32) if value is None else value
    require(fill.size == 1, "the value must have one element")
    result = TensorType(fill.dtype, size_list(shape))
    small = result.is_static and result.size <= MAX_CARRIED
    return carrying(fill.dtype, result.shape, [fill.item()] * result.size if small else None)


@define("Range", Trait.FILL, static=["start", "limit", "delta"])
def range_(start: Value, limit: Value, delta: Value, *, stash_type: int = 1) -> TensorType:
    dtype = common_dtype(start, limit, delta, among=NUMBERS)
    require_scalar(start, limit, delta)
    first, last, step = (value.elements[0] if value.elements else None for value in (start, limit, delta))
    require(step != 0, "delta is 0")
    count: Dim
    if first is None or last is None or not isinstance(step, int | float):
        count = None
    elif dtype in INTEGERS:
        count = dims.ceildiv(dims.maximum(last - first if step > 0 else first - last, 0), int(abs(step)))
        if isinstance(count, int) and count <= MAX_CARRIED:
            return carrying(dtype, (count,), [first + index * step for index in range(count)])
    else:
        steps = (last - first) / step  # in float64, as onnxruntime does
        require(math.isfinite(steps), "the bounds are not finite")
        count = max(math.ceil(steps), 0)
    return TensorType(dtype, (count,))


@define("EyeLike", Trait.FILL | Trait.SHAPE_ONLY)
def eye_like(x: Value, *, dtype: DType | None = None, k: int = 0) -> TensorType:
    require_same(x, (None, None))
    return TensorType(x.dtype if dtype is None else dtype, x.shape or (None, None))
