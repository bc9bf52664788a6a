"""Runs the quantizers, and of the products that work on their results."""

from __future__ import annotations

import jax.numpy as jnp
import numpy as np

from npulab.interp.backend.implementation import Call, Tensor, computed_dtype, implements
from npulab.interp.backend.pieces import run_traced
from npulab.interp.ops.cast import converted
from npulab.ir import DType
from npulab.ir.core import dtypes


def _spread(call: Call, parameter: Tensor, x: Tensor, dtype: DType) -> Tensor:
    """A scale or a zero point in a shape that broadcasts against x."""
    if parameter is None:
        return jnp.zeros((), dtype)
    parameter = parameter.astype(dtype)
    if parameter.size == 1:
        return parameter.reshape(())
    axis = call["axis"] % x.ndim
    if call["block_size"]:
        return jnp.take(parameter, np.arange(x.shape[axis]) // call["block_size"], axis, mode="clip")
    return parameter.reshape(parameter.shape + (1,) * (x.ndim - axis - 1))


def quantized(steps: Tensor, zero_point: Tensor, dtype: DType, saturate: bool = True) -> Tensor:
    """Round a number of steps, shift it and store it. As in onnxruntime, NaN becomes the lowest integer."""
    if dtype in dtypes.FLOATS:
        return converted(jnp.where(zero_point == 0, steps, steps + zero_point), dtype, saturate)
    limits = dtypes.info(dtype)
    shifted = jnp.where(jnp.isnan(steps), limits.min, jnp.rint(steps) + zero_point)
    return jnp.clip(shifted, limits.min, limits.max).astype(jnp.int64).astype(dtype)


# As a host implementation it gets its operands in their declared dtypes, and the scale's sets the precision.
@implements("QuantizeLinear", runs="host", step=lambda call, *operands: run_traced(call, operands))
def quantize(call: Call, x: Tensor, scale: Tensor, zero_point: Tensor = None) -> Tensor:
    precision = scale.dtype if call["precision"] is None else call["precision"]
    precision = precision if precision in dtypes.REALS and not call.wide else None
    real = dtypes.FLOAT64 if call.wide or precision == dtypes.FLOAT64 else dtypes.FLOAT32

    def stored(tensor: Tensor) -> Tensor:
        return jnp.asarray(tensor if precision is None else tensor.astype(precision), real)

    steps = stored(stored(x) / stored(_spread(call, scale, x, real)))
    return quantized(steps, _spread(call, zero_point, x, real), call.dtype, call["saturate"])


@implements("DequantizeLinear")
def dequantize(call: Call, x: Tensor, scale: Tensor, zero_point: Tensor = None) -> Tensor:
    real = computed_dtype(call.dtype)
    return (x.astype(real) - _spread(call, zero_point, x, real)) * _spread(call, scale, x, real)


@implements("DynamicQuantizeLinear")
def dynamic_quantize(call: Call, x: Tensor) -> Tensor:
    low, high = jnp.min(x, initial=0), jnp.max(x, initial=0)
    scale = jnp.where(high == low, 1, (high - low) / 255)
    zero_point = jnp.rint(jnp.clip(-low / scale, 0, 255))
    return quantized(x / scale, zero_point, call.dtype), scale, zero_point


def _per_row(parameter: Tensor) -> Tensor:
    return parameter[:, None] if parameter.ndim == 1 and parameter.size != 1 else _per_column(parameter)


def _per_column(parameter: Tensor) -> Tensor:
    return parameter.reshape(()) if parameter.size == 1 else parameter


def _exact_product(a: Tensor, b: Tensor, a_zero_point: Tensor, b_zero_point: Tensor) -> Tensor:
    # float64 holds these sums exactly, and XLA multiplies floats many times faster than integers.
    a, b = a.astype(jnp.float64), b.astype(jnp.float64)
    a = a if a_zero_point is None else a - _per_row(a_zero_point).astype(a.dtype)
    return jnp.matmul(a, b if b_zero_point is None else b - _per_column(b_zero_point).astype(b.dtype))


@implements("MatMulInteger")
def matmul_integer(
    call: Call, a: Tensor, b: Tensor, a_zero_point: Tensor = None, b_zero_point: Tensor = None
) -> Tensor:
    return _exact_product(a, b, a_zero_point, b_zero_point).astype(jnp.int64)


@implements("QLinearMatMul")
def quantized_matmul(call: Call, *operands: Tensor) -> Tensor:
    a, a_scale, a_zero_point, b, b_scale, b_zero_point, y_scale, y_zero_point = operands
    scale = _per_row(a_scale) * _per_column(b_scale) / _per_row(y_scale)
    steps = _exact_product(a, b, a_zero_point, b_zero_point).astype(scale.dtype) * scale
    return quantized(steps, _per_row(y_zero_point).astype(scale.dtype), call.dtype)
