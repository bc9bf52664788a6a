"""Softmax and the norms."""

from __future__ import annotations

from npulab.ir.dtypes import FLOAT32, FLOATS, DType
from npulab.ir.graph import Value
from npulab.ir.ops.definition import Trait, define
from npulab.ir.ops.rules import common_dtype, like, normal_axis, require_stretches
from npulab.ir.types import TensorType


@define("Softmax", Trait.NORMALIZATION)
@define("LogSoftmax", Trait.NORMALIZATION)
def softmax(x: Value, *, axis: int = -1) -> TensorType:
    if x.shape is not None:
        normal_axis(axis, len(x.shape))
    return like(x, common_dtype(x, among=FLOATS))


@define("LayerNormalization", Trait.NORMALIZATION)
def layer_norm(
    x: Value,
    scale: Value,
    bias: Value | None = None,
    *,
    axis: int = -1,
    epsilon: float = 9.999999747378752e-06,
    stash_type: DType = FLOAT32,
) -> list[TensorType]:
    for operand in (scale, bias):
        require_stretches(operand and operand.shape, x.shape)
    statistics = TensorType(stash_type, None)
    if x.shape is not None:
        axis = normal_axis(axis, len(x.shape))
        statistics = TensorType(stash_type, x.shape[:axis] + (1,) * (len(x.shape) - axis))
    return [like(x, common_dtype(x, scale, bias, among=FLOATS)), statistics, statistics]


@define("RMSNormalization", Trait.NORMALIZATION)
def rms_norm(
    x: Value, scale: Value, *, axis: int = -1, epsilon: float = 9.999999747378752e-06, stash_type: DType = FLOAT32
) -> TensorType:
    require_stretches(scale.shape, softmax(x, axis=axis).shape)
    return like(x, common_dtype(scale, among=FLOATS))
