"""Softmax and the norms."""

from __future__ import annotations

from npulab.ir.core.definition import Ints, Trait, define
from npulab.ir.core.dtypes import FLOAT32, FLOATS, DType
from npulab.ir.core.graph import Value
from npulab.ir.core.types import TensorType
from npulab.ir.ops.rules import (
    common_dtype,
    like,
    normal_axes,
    normal_axis,
    require,
    require_choice,
    require_same,
    require_stretches,
)


@define("Softmax", Trait.NORMALIZATION)
@define("LogSoftmax", Trait.NORMALIZATION)
@define("Hardmax", Trait.NORMALIZATION | Trait.DISCONTINUOUS)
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


def _per_channel(x: Value, *parameters: Value) -> TensorType:
    """The type of a norm's result, where each parameter holds one number a channel."""
    require(x.rank != 0, "it does not take a scalar")
    for parameter in parameters:
        common_dtype(parameter, among=FLOATS)
        require_same(parameter, (None,) if x.shape is None else x.shape[1:2] or (1,))
    return like(x, common_dtype(x, among=FLOATS))


@define("BatchNormalization", Trait.NORMALIZATION)
def batch_norm(
    x: Value,
    scale: Value,
    bias: Value,
    mean: Value,
    variance: Value,
    *,
    epsilon: float = 9.999999747378752e-06,
    momentum: float = 0.8999999761581421,
    training_mode: int = 0,
) -> list[TensorType]:
    result = _per_channel(x, scale, bias, mean, variance)
    return [result, like(mean), like(variance)] if training_mode else [result]


@define("InstanceNormalization", Trait.NORMALIZATION)
def instance_norm(x: Value, scale: Value, bias: Value, *, epsilon: float = 9.999999747378752e-06) -> TensorType:
    require(x.rank != 1, f"it needs a batch and channels, not {x.type}")
    return _per_channel(x, scale, bias)


@define("GroupNormalization", Trait.NORMALIZATION)
def group_norm(
    x: Value,
    scale: Value,
    bias: Value,
    *,
    num_groups: int,
    epsilon: float = 9.999999747378752e-06,
    stash_type: DType = FLOAT32,
) -> TensorType:
    result = instance_norm(x, scale, bias)
    channels = x.shape[1] if x.shape else None
    require(
        num_groups > 0 and not (isinstance(channels, int) and channels % num_groups),
        f"{channels} channels do not make {num_groups} groups",
    )
    return result


@define("LRN", Trait.NORMALIZATION)
def local_response_norm(
    x: Value, *, size: int, alpha: float = 9.999999747378752e-05, beta: float = 0.75, bias: float = 1.0
) -> TensorType:
    require(size > 0, "size must be positive")
    return softmax(x, axis=1)


@define("LpNormalization", Trait.NORMALIZATION)
def lp_norm(x: Value, *, axis: int = -1, p: int = 2) -> TensorType:
    require_choice("p", p, (1, 2))
    return softmax(x, axis=axis)


@define("MeanVarianceNormalization", Trait.NORMALIZATION)
def mean_variance_norm(x: Value, *, axes: Ints = (0, 2, 3), epsilon: float = 9.999999717180685e-10) -> TensorType:
    if x.shape is not None:
        normal_axes(axes, len(x.shape))
    return like(x, common_dtype(x, among=FLOATS))
