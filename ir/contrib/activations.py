"""The Gelu family, and other elementwise ops that take in a bias."""

from __future__ import annotations

from npulab.ir.build.builder import Emitter
from npulab.ir.contrib.defining import contrib, picked
from npulab.ir.contrib.parts import cast, listed, plus, size, times, wide
from npulab.ir.core.definition import Ints
from npulab.ir.core.graph import Value


@contrib("Gelu")
def gelu(b: Emitter, x: Value) -> Value:
    return b.add("Gelu", [x]).output


@contrib("BiasGelu")
def bias_gelu(b: Emitter, x: Value, bias: Value) -> Value:
    return cast(b, b.op("Gelu", plus(b, wide(b, x), bias)), x.dtype)


@contrib("FastGelu")
def fast_gelu(b: Emitter, x: Value, bias: Value | None = None) -> Value:
    return cast(b, b.op("Gelu", plus(b, wide(b, x), bias) if bias else x, approximate="tanh"), x.dtype)


@contrib("QuickGelu")
def quick_gelu(b: Emitter, x: Value, *, alpha: float = 1.7020000219345093) -> Value:
    inner = wide(b, x)
    return cast(b, b.op("Mul", inner, b.op("Sigmoid", times(b, inner, alpha))), x.dtype)


@contrib("BiasSplitGelu")
def bias_split_gelu(b: Emitter, x: Value, bias: Value) -> Value:
    left, right = b.op("Split", plus(b, wide(b, x), bias), axis=-1, num_outputs=2)
    return cast(b, b.op("Mul", left, b.op("Gelu", right)), x.dtype)


@contrib("BiasAdd")
def bias_add(b: Emitter, x: Value, bias: Value, skip: Value) -> Value:
    return cast(b, plus(b, wide(b, x), bias, skip), x.dtype)


@contrib("BiasDropout")
def bias_dropout(
    b: Emitter,
    x: Value,
    bias: Value,
    residual: Value | None = None,
    ratio: Value | None = None,
    training_mode: Value | None = None,
    *,
    seed: int | None = None,
    results: Ints = (0,),
) -> list[Value]:
    kept, mask = b.op("Dropout", plus(b, wide(b, x), bias), ratio, training_mode, seed=seed, outputs=2)
    return picked(results, cast(b, plus(b, kept, residual), x.dtype), mask)


@contrib("BiasSoftmax")
def bias_softmax(b: Emitter, x: Value, bias: Value, *, axis: int = 1, is_inner_broadcast: int) -> Value:
    """A row is all axes from `axis` on. Each row of the bias serves a run of rows, or else its rows come round."""
    rows = b.op("Flatten", wide(b, x), axis=axis)
    length = size(b, rows, 1)
    bias = b.op("Reshape", bias, listed(b, -1, length))
    groups = (size(b, bias, 0), -1) if is_inner_broadcast else (-1, size(b, bias, 0))
    rows = b.op("Reshape", rows, listed(b, *groups, length))
    y = b.op("Softmax", plus(b, rows, b.op("Unsqueeze", bias, [1 if is_inner_broadcast else 0])))
    return cast(b, b.op("Reshape", y, b.op("Shape", x)), x.dtype)
