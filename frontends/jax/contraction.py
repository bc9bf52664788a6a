"""Rules for matrix products and convolutions."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

from jax import lax

from npulab.frontends.jax.casts import converted
from npulab.frontends.jax.translate import Equation, Translator, rule, shape_of
from npulab.frontends.jax.views import View, sizes_of
from npulab.ir import DType, Value
from npulab.ir.core import dtypes
from npulab.support.errors import UnsupportedError

# The dot algorithms that are one plain product, each with the dtype of its operands and that of its sum.
_ALGORITHMS: dict[object, tuple[DType, DType]] = {
    lax.DotAlgorithmPreset.F16_F16_F16: (dtypes.FLOAT16, dtypes.FLOAT16),
    lax.DotAlgorithmPreset.F16_F16_F32: (dtypes.FLOAT16, dtypes.FLOAT32),
    lax.DotAlgorithmPreset.BF16_BF16_BF16: (dtypes.BFLOAT16, dtypes.BFLOAT16),
    lax.DotAlgorithmPreset.BF16_BF16_F32: (dtypes.BFLOAT16, dtypes.FLOAT32),
    lax.DotAlgorithmPreset.F32_F32_F32: (dtypes.FLOAT32, dtypes.FLOAT32),
    lax.DotAlgorithmPreset.F64_F64_F64: (dtypes.FLOAT64, dtypes.FLOAT64),
}


def _result_type(equation: Equation) -> DType:
    return dtypes.as_dtype(equation.outvars[0].aval.dtype)


def _summed_type(equation: Equation, a: DType, b: DType) -> DType:
    """The dtype in which to multiply and add. A narrow result is rounded once, at the end."""
    result = _result_type(equation)
    if a != b and not {a, b} <= dtypes.FLOATS - dtypes.REALS:
        return result  # JAX itself converts unlike operands to it
    if a not in dtypes.FLOATS:
        return dtypes.FLOAT32 if result in dtypes.FLOATS - {dtypes.FLOAT64} else result
    if dtypes.FLOAT64 in (a, result):
        return dtypes.FLOAT64
    return a if a in dtypes.REALS and (a == result or result not in dtypes.FLOATS) else dtypes.FLOAT32


def _dot_type(equation: Equation, a: DType, b: DType) -> DType:
    algorithm = equation.params["precision"]
    if algorithm == lax.DotAlgorithmPreset.DEFAULT or not isinstance(
        algorithm, lax.DotAlgorithmPreset | lax.DotAlgorithm
    ):
        return _summed_type(equation, a, b)
    known = _ALGORITHMS.get(algorithm)
    # Whether wider operands are first rounded to 16 bits is left to the device.
    if not known or (known[0].itemsize == 2 and {a, b} != {known[0]}):
        raise UnsupportedError(f"JAX dot algorithm {getattr(algorithm, 'name', algorithm)} on {a.name} and {b.name}")
    return known[1]


def _in_type(t: Translator, views: Sequence[View], dtype: DType) -> list[View]:
    return [View(converted(t, view.value, dtype), view.axes, view.shape) for view in views]


@rule("dot_general")
def _dot(t: Translator, equation: Equation, *operands: View) -> View:
    views = _in_type(t, operands, _dot_type(equation, *(view.dtype for view in operands)))
    summed, batched = equation.params["dimension_numbers"]
    free = [
        [axis for axis in view.order if axis not in (*summed[side], *batched[side])] for side, view in enumerate(views)
    ]
    # The result has the batch axes, then the free ones of each side in turn.
    starts = len(batched[0]), len(batched[0]) + len(free[0])
    places = [[start + sorted(axes).index(axis) for axis in axes] for start, axes in zip(starts, free)]

    # einsum may hand over the operands in either order. On the left belongs the one whose rows are summed.
    def belongs_left(side: int) -> tuple[bool, bool]:
        view = views[side]
        return not view.value.is_constant, bool(view.rank) and view.order[-1] in summed[side]

    left, right = (1, 0) if belongs_left(1) > belongs_left(0) else (0, 1)
    stored = views[left].order
    batch = sorted(range(len(batched[left])), key=lambda pair: stored.index(batched[left][pair]))
    inner = sorted(range(len(summed[left])), key=lambda pair: stored.index(summed[left][pair]))
    batches = [[[axes[pair]] for pair in batch] for axes in batched]
    depths = [[axes[pair] for pair in inner] for axes in summed]
    rows = [free[left]] if batch or not free[left] else [[axis] for axis in free[left]]
    a = t.grouped(views[left], *batches[left], *rows, depths[left])
    b = t.grouped(views[right], *batches[right], depths[right], free[right])
    order, shape = [*batch, *places[left], *places[right]], shape_of(equation)
    product = converted(t, t.op("MatMul" if inner else "Mul", a, b), _result_type(equation))
    return View.of(t.reshape(product, [shape[axis] for axis in order]), order)


@rule("conv_general_dilated")
def _conv(t: Translator, equation: Equation, *operands: View) -> View:
    image, kernel = _in_type(t, operands, _summed_type(equation, *(view.dtype for view in operands)))
    params = equation.params
    if params["batch_group_count"] != 1:
        raise UnsupportedError("JAX primitive conv_general_dilated with batch groups")
    if 0 in image.shape:
        return t.zeros(equation.outvars[0].aval)
    image_axes, kernel_axes, result_axes = params["dimension_numbers"]
    x, w = t.full(image, image_axes), t.full(kernel, kernel_axes)
    attrs = {
        "group": params["feature_group_count"],
        "dilations": params["rhs_dilation"],
        "kernel_shape": sizes_of(w)[2:],
    }
    convolve = _plain_conv if set(params["lhs_dilation"]) == {1} else _transposed_conv
    return View.of(converted(t, convolve(t, x, w, params, attrs), _result_type(equation)), result_axes)


def _plain_conv(t: Translator, x: Value, w: Value, params: Mapping[str, Any], attrs: Mapping[str, Any]) -> Value:
    padding = [tuple(map(int, pair)) for pair in params["padding"]]
    x = t.pad(x, [(0, 0), (0, 0), *((min(before, 0), min(after, 0)) for before, after in padding)])
    pads = [max(pair[end], 0) for end in (0, 1) for pair in padding]
    return t.op("Conv", x, w, pads=pads, strides=params["window_strides"], **attrs)


def _transposed_conv(t: Translator, x: Value, w: Value, params: Mapping[str, Any], attrs: Mapping[str, Any]) -> Value:
    (gives, takes, *kernel), group, strides = sizes_of(w), attrs["group"], params["lhs_dilation"]
    w = t.reshape(t.flip(w, range(2, 2 + len(kernel))), (group, gives // group, takes, math.prod(kernel)))
    w = t.reshape(t.transpose(w, (0, 2, 1, 3)), (group * takes, gives // group, *kernel))
    # What is cut from each end of the full result. Where that is negative, zeros are added.
    reaches = [(size - 1) * dilation for size, dilation in zip(kernel, attrs["dilations"])]
    cuts = [(reach - int(before), reach - int(after)) for reach, (before, after) in zip(reaches, params["padding"])]
    extra = [min(max(-after, 0), stride - 1) for (_, after), stride in zip(cuts, strides)]
    pads = [max(pair[end], 0) for end in (0, 1) for pair in cuts]
    y = t.op("ConvTranspose", x, w, strides=strides, pads=pads, output_padding=extra, **attrs)
    y = t.pad(y, [(0, 0), (0, 0), *((max(-a, 0), max(-b, 0) - more) for (a, b), more in zip(cuts, extra))])
    return t.slice(y, {at: range(0, sizes_of(y)[at], step) for at, step in enumerate(params["window_strides"], 2)})
