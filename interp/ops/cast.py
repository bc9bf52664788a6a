"""Runs the conversions between element types."""

from __future__ import annotations

import numpy as np
from jax import lax

from npulab.interp.backend.implementation import Call, Tensor, implements, namespace
from npulab.ir import DType
from npulab.ir.core import dtypes

_POWERS_OF_TWO = dtypes.as_dtype("float8_e8m0fnu")


def converted(x: Tensor, dtype: DType, saturate: bool = True, round_mode: str = "up") -> Tensor:
    """The tensor in another dtype, by the rules of ONNX's Cast."""
    xp = namespace(x)
    if x.dtype == dtype:
        return x
    if x.dtype != dtypes.BOOL and (dtypes.BITS[x.dtype] < 8 or x.dtype in dtypes.FLOATS - dtypes.REALS):
        x = x.astype(np.float32 if x.dtype in dtypes.FLOATS else np.int8)
    if dtype == _POWERS_OF_TWO:
        return _power_of_two(x.astype(np.float64), saturate, round_mode)
    if dtype in dtypes.FLOATS - dtypes.REALS:
        largest = float(dtypes.info(dtype).max)
        x = x if x.dtype == dtypes.FLOAT64 else x.astype(np.float32)
        return (xp.clip(x, -largest, largest) if saturate else x).astype(dtype)
    if dtype in dtypes.INTEGERS and x.dtype in dtypes.FLOATS:
        return _truncated(x, dtype)
    return x.astype(dtype)


def _truncated(x: Tensor, dtype: DType) -> Tensor:
    """ONNX leaves a float that does not fit undefined. On any device, this gives what x86's vector units give."""
    xp = namespace(x)
    x = x if x.dtype == dtypes.FLOAT64 else x.astype(np.float32)
    register = dtypes.INT64 if dtype.itemsize == 8 else dtypes.INT32
    if dtype in (np.uint32, np.uint64):
        half = 2 ** (dtypes.BITS[dtype] - 1)
        upper = x >= float(half)
        return _truncated(xp.where(upper, x - float(half), x), register).astype(dtype) ^ upper * dtype.type(half)
    lowest = float(dtypes.info(register).min)
    return xp.where((x >= lowest) & (x < -lowest), x, lowest).astype(register).astype(dtype)


def _power_of_two(x: Tensor, saturate: bool, round_mode: str) -> Tensor:
    xp = namespace(x)
    fraction, exponent = xp.frexp(xp.abs(x))
    rounds_up = {"up": fraction > 0.5, "down": False, "nearest": fraction >= 0.75}[round_mode]
    code = xp.where(x == 0, -1, xp.where(xp.isinf(x), 255, exponent + 126 + rounds_up))
    code = xp.clip(code, 0, 254) if saturate else xp.where((code < 0) | (code > 254), 255, code)
    return _reinterpreted(xp.where(xp.isnan(x), 255, code).astype(np.uint8), _POWERS_OF_TWO)


def _reinterpreted(x: Tensor, dtype: DType) -> Tensor:
    if dtype == dtypes.BOOL:
        return _reinterpreted(x, np.dtype(np.uint8)) != 0
    x = x.astype(np.uint8) if x.dtype == dtypes.BOOL else x
    return x.view(dtype) if namespace(x) is np else lax.bitcast_convert_type(x, dtype)


@implements("Cast", runs="host")
def cast(call: Call, x: Tensor) -> Tensor:
    return converted(x, call.dtype, call["saturate"], call["round_mode"])


@implements("BitCast", runs="host")
def bit_cast(call: Call, x: Tensor) -> Tensor:
    # Bits mean something only in the declared dtype, so this is the one op that narrows in a wide run.
    return _reinterpreted(x.astype(call.declared), call["to"])
