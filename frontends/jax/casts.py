"""Rules for the conversions between element types."""

from __future__ import annotations

import math

import numpy as np

from npulab.frontends.jax.elementwise import elementwise, where
from npulab.frontends.jax.translate import Equation, Translator
from npulab.ir import DType, Value
from npulab.ir.core import dtypes
from npulab.support.errors import UnsupportedError


def converted(t: Translator, x: Value, dtype: DType) -> Value:
    """The value in another dtype, by XLA's rules."""
    truncates = x.dtype in dtypes.FLOATS and dtype in dtypes.INTEGERS
    # XLA takes the largest float4 for an infinity, and ONNX rounds to powers of two by other rules.
    if (truncates and dtypes.BITS[x.dtype] < 8) or (x.dtype != dtype and dtype.name == "float8_e8m0fnu"):
        raise UnsupportedError(f"JAX conversion of {x.dtype.name} to {dtype.name}")
    return _saturated(t, x, dtype) if truncates else t.cast(x, dtype)


def _saturated(t: Translator, x: Value, dtype: DType) -> Value:
    """NaN becomes 0 and a float out of range the nearest end, where Cast leaves both undefined."""
    x = x if x.dtype == dtypes.FLOAT64 else t.cast(x, dtypes.FLOAT32)
    low, high = dtypes.info(dtype).min, dtypes.info(dtype).max
    # The largest whole float that fits. A wide integer's own end would round up, out of range.
    top = math.floor(np.nextafter(x.dtype.type(high + 1), x.dtype.type(0)))
    whole = t.cast(t.op("Clip", t.op("Where", t.op("IsNaN", x), 0, x), float(low), float(top)), dtype)
    if top == high:
        return whole
    return where(t, t.op("GreaterOrEqual", x, float(high + 1)), t.constant(high, dtype), whole)


@elementwise("convert_element_type")
def _convert(t: Translator, equation: Equation, x: Value) -> Value:
    return converted(t, x, equation.params["new_dtype"])


@elementwise("bitcast_convert_type")
def _bitcast(t: Translator, equation: Equation, x: Value) -> Value:
    if dtypes.BITS[equation.params["new_dtype"]] != dtypes.BITS[x.dtype]:
        raise UnsupportedError("JAX primitive bitcast_convert_type between widths")
    return t.op("BitCast", x, to=equation.params["new_dtype"])


@elementwise("reduce_precision")
def _reduce_precision(t: Translator, equation: Equation, x: Value) -> Value:
    own, exponent, mantissa = dtypes.info(x.dtype), equation.params["exponent_bits"], equation.params["mantissa_bits"]
    if exponent >= own.nexp and mantissa >= own.nmant:
        return x
    for dtype in dtypes.REALS:
        narrow = dtypes.info(dtype)
        if (narrow.nexp, narrow.nmant) == (exponent, mantissa) and exponent <= own.nexp:
            rounded = t.cast(t.cast(x, dtype), x.dtype)
            if exponent == own.nexp:
                return rounded
            # What does not round up to the smallest normal number becomes zero, where Cast gives a denormal.
            least = float(narrow.smallest_normal) * (1 - 2.0 ** -(min(mantissa, own.nmant + 1) + 2))
            return t.op("Where", t.op("Less", t.op("Abs", x), least), t.op("Mul", x, 0), rounded)
    raise UnsupportedError("JAX primitive reduce_precision to the bits of no narrower float type")
