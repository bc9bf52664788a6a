"""Layer and group norms, alone or behind a residual sum or an embedding."""

from __future__ import annotations

import numpy as np

from npulab.ir.build.builder import Emitter
from npulab.ir.contrib.activations import quick_gelu
from npulab.ir.contrib.defining import contrib, picked, rank_of, refuse
from npulab.ir.contrib.parts import cast, channels_to_back, channels_to_front, counting, not_negative, plus, size, wide
from npulab.ir.core.definition import Ints
from npulab.ir.core.dtypes import FLOAT32, FLOAT64, INT32, as_dtype
from npulab.ir.core.graph import Value
from npulab.ir.ops.rules import normal_axis, require, require_choice

_EPSILON = 9.999999747378752e-06
_BERTS_EPSILON = 9.999999960041972e-13


def _along_rows(b: Emitter, x: Value, axis: int, parameter: Value | None) -> Value | None:
    """A parameter in the dtype of x. It may be one flat list for rows that span several axes."""
    row = (x.shape or ())[axis:]
    if parameter and len(row) > 1 and parameter.rank == 1 and parameter.shape not in ((1,), row[-1:]):
        parameter = b.op("Reshape", parameter, b.op("Shape", x, start=axis))
    return parameter and cast(b, parameter, x.dtype)


def _in_common(b: Emitter, x: Value, scale: Value) -> Value:
    """The input and the scale may differ in dtype, and the result has the scale's."""
    return x if x.dtype == scale.dtype else cast(b, x, FLOAT64 if FLOAT64 in (x.dtype, scale.dtype) else FLOAT32)


def _inverse_root_mean_square(b: Emitter, x: Value, axis: int, epsilon: float) -> Value:
    axes = range(axis if axis < 0 else normal_axis(axis, rank_of(x)) - rank_of(x), 0)
    mean = b.op("ReduceMean", b.op("Mul", inner := wide(b, x), inner), list(axes))
    return b.add("Reciprocal", [b.op("Sqrt", b.op("Add", mean, epsilon))]).output


@contrib("LayerNormalization", "ai.onnx")
def layer_norm(
    b: Emitter,
    x: Value,
    scale: Value,
    bias: Value | None = None,
    *,
    axis: int = -1,
    epsilon: float = _EPSILON,
    stash_type: int = 1,
    results: Ints = (0,),
) -> list[Value]:
    """onnxruntime had this op before ONNX did, and writes it into models older than opset 17."""
    x = _in_common(b, x, scale)
    operands = [x, *(_along_rows(b, x, axis, each) for each in (scale, bias))]
    attrs = {"axis": axis, "epsilon": epsilon, "stash_type": stash_type}
    y, *statistics = b.add("LayerNormalization", operands, attrs, outputs=1 if results == (0,) else 3).outputs
    return picked(results, cast(b, y, scale.dtype), *statistics)


@contrib("SimplifiedLayerNormalization", "")
def simplified_layer_norm(
    b: Emitter,
    x: Value,
    scale: Value,
    *,
    axis: int = -1,
    epsilon: float = _EPSILON,
    stash_type: int = 1,
    results: Ints = (0,),
) -> list[Value]:
    x = _in_common(b, x, scale)
    y = b.op("RMSNormalization", x, _along_rows(b, x, axis, scale), axis=axis, epsilon=epsilon, stash_type=stash_type)
    inverse = cast(b, _inverse_root_mean_square(b, x, axis, epsilon), as_dtype(stash_type)) if 1 in results else None
    return picked(results, cast(b, y, scale.dtype), inverse)


@contrib("SkipLayerNormalization")
def skip_layer_norm(
    b: Emitter,
    x: Value,
    skip: Value,
    gamma: Value,
    beta: Value | None = None,
    bias: Value | None = None,
    *,
    epsilon: float = _BERTS_EPSILON,
    results: Ints = (0,),
) -> list[Value]:
    total = plus(b, wide(b, x), skip, bias)
    operands = [total, wide(b, gamma), beta and wide(b, beta)]
    count = 3 if {1, 2} & set(results) else 1
    y, *statistics = b.add("LayerNormalization", operands, {"epsilon": epsilon}, outputs=count).outputs
    return picked(results, cast(b, y, x.dtype), *(statistics or (None, None)), cast(b, total, x.dtype))


@contrib("SkipSimplifiedLayerNormalization")
def skip_simplified_layer_norm(
    b: Emitter,
    x: Value,
    skip: Value,
    gamma: Value,
    bias: Value | None = None,
    *,
    epsilon: float = _BERTS_EPSILON,
    results: Ints = (0,),
) -> list[Value]:
    total = plus(b, wide(b, x), skip, bias)
    y = b.op("RMSNormalization", total, wide(b, gamma), epsilon=epsilon)
    inverse = cast(b, _inverse_root_mean_square(b, total, -1, epsilon), FLOAT32)
    mean = b.op("ConstantOfShape", b.op("Shape", inverse))
    return picked(results, cast(b, y, x.dtype), mean, inverse, cast(b, total, x.dtype))


def _positions(b: Emitter, ids: Value) -> Value:
    return counting(b, size(b, ids, 1))


def _mask_index(b: Emitter, ids: Value, mask: Value | None) -> Value:
    """How many tokens each text has, which says all about a mask that pads on the right."""
    if mask is None:
        return b.add("ConstantOfShape", [size(b, ids, 0)], {"value": np.zeros(1, np.int32)}).output
    return b.add("ReduceSum", [cast(b, b.op("Equal", mask, 1), INT32), [1]], {"keepdims": 0}).output


def _looked_up(b: Emitter, table: Value | None, ids: Value) -> Value:
    return b.add("Gather", [table, not_negative(b, ids, "no id is negative")]).output


@contrib("EmbedLayerNormalization")
def embed_layer_norm(
    b: Emitter,
    ids: Value,
    segment_ids: Value | None,
    words: Value,
    positions: Value,
    segments: Value | None,
    gamma: Value,
    beta: Value,
    mask: Value | None = None,
    position_ids: Value | None = None,
    *,
    epsilon: float = _BERTS_EPSILON,
    mask_index_type: int | None = None,
    results: Ints = (0,),
) -> list[Value]:
    require(segments or not segment_ids, "it has segment ids, but no table for them")
    total = plus(
        b,
        wide(b, _looked_up(b, words, ids)),
        _looked_up(b, positions, position_ids) if position_ids else b.op("Gather", positions, _positions(b, ids)),
        segment_ids and _looked_up(b, segments, segment_ids),
    )
    y = b.op("LayerNormalization", total, wide(b, gamma), wide(b, beta), epsilon=epsilon)
    return picked(results, cast(b, y, words.dtype), _mask_index(b, ids, mask), cast(b, total, words.dtype))


@contrib("QEmbedLayerNormalization")
def quantized_embed_layer_norm(
    b: Emitter,
    ids: Value,
    segment_ids: Value | None,
    words: Value,
    positions: Value,
    segments: Value | None,
    gamma: Value,
    beta: Value,
    mask: Value | None,
    words_scale: Value,
    positions_scale: Value,
    segments_scale: Value | None,
    gamma_scale: Value,
    beta_scale: Value,
    words_zero: Value,
    positions_zero: Value,
    segments_zero: Value | None,
    gamma_zero: Value,
    beta_zero: Value,
    *,
    epsilon: float = _BERTS_EPSILON,
    results: Ints = (0, 1),
) -> list[Value]:
    total = plus(
        b,
        b.op("DequantizeLinear", _looked_up(b, words, ids), words_scale, words_zero),
        b.op("DequantizeLinear", b.op("Gather", positions, _positions(b, ids)), positions_scale, positions_zero),
        segment_ids and b.op("DequantizeLinear", _looked_up(b, segments, segment_ids), segments_scale, segments_zero),
    )
    gamma = b.op("DequantizeLinear", gamma, gamma_scale, gamma_zero)
    beta = b.op("DequantizeLinear", beta, beta_scale, beta_zero)
    return picked(results, b.op("LayerNormalization", total, gamma, beta, epsilon=epsilon), _mask_index(b, ids, mask))


@contrib("GroupNorm")
def group_norm(
    b: Emitter,
    x: Value,
    gamma: Value,
    beta: Value,
    *,
    activation: int,
    groups: int,
    channels_last: int = 1,
    epsilon: float = _EPSILON,
) -> Value:
    """The activation 1 is SiLU."""
    require_choice("activation", activation, (0, 1))
    inner = channels_to_front(b, wide(b, x), channels_last)
    parameters = (cast(b, each, inner.dtype) for each in (gamma, beta))
    y = b.op("GroupNormalization", inner, *parameters, num_groups=groups, epsilon=epsilon)
    return cast(b, channels_to_back(b, quick_gelu(b, y, alpha=1) if activation else y, channels_last), x.dtype)


@contrib("SkipGroupNorm")
def skip_group_norm(
    b: Emitter,
    x: Value,
    gamma: Value,
    beta: Value,
    skip: Value,
    bias: Value | None = None,
    *,
    activation: int,
    groups: int,
    channels_last: int = 1,
    epsilon: float = _EPSILON,
    results: Ints = (0,),
) -> list[Value]:
    refuse(**{"channels_last=0": not channels_last})
    total = plus(b, wide(b, x), b.op("Unsqueeze", skip, [1, 2]) if rank_of(skip) == 2 else skip, bias)
    y = group_norm(b, total, gamma, beta, activation=activation, groups=groups, epsilon=epsilon)
    return picked(results, cast(b, y, x.dtype), cast(b, total, x.dtype))
