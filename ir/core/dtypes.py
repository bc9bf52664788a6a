"""Element types. They are NumPy dtypes, with the narrow ones from ml_dtypes."""

import math
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from npulab.support.errors import UnsupportedError

Array: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]

# ONNX's number for each type, so that `Cast` takes `to=1` as well as `to="float32"`.
_NAMES = {
    1: "float32", 2: "uint8", 3: "int8", 4: "uint16", 5: "int16", 6: "int32", 7: "int64", 9: "bool", 10: "float16",
    11: "float64", 12: "uint32", 13: "uint64", 16: "bfloat16", 17: "float8_e4m3fn", 18: "float8_e4m3fnuz",
    19: "float8_e5m2", 20: "float8_e5m2fnuz", 21: "uint4", 22: "int4", 23: "float4_e2m1fn", 24: "float8_e8m0fnu",
    25: "uint2", 26: "int2", 27: "float6_e2m3fn", 28: "float6_e3m2fn",
}  # fmt: skip
BY_CODE: dict[int, DType] = {code: np.dtype(name) for code, name in _NAMES.items()}
CODES: dict[DType, int] = {dtype: code for code, dtype in BY_CODE.items()}

BOOL: DType = np.dtype("bool")
INT32: DType = np.dtype("int32")
INT64: DType = np.dtype("int64")
FLOAT16: DType = np.dtype("float16")
BFLOAT16: DType = np.dtype("bfloat16")
FLOAT32: DType = np.dtype("float32")
FLOAT64: DType = np.dtype("float64")

FLOATS = frozenset(dtype for dtype in CODES if "float" in dtype.name)
INTEGERS = frozenset(dtype for dtype in CODES if "int" in dtype.name)
NUMBERS = FLOATS | INTEGERS
INDICES = frozenset({INT32, INT64})
# The floats that ops compute in. Narrower ones only store quantized values, and a wide run leaves them alone.
REALS = frozenset({FLOAT16, BFLOAT16, FLOAT32, FLOAT64})


def as_dtype(spec: Any) -> DType:
    """Read a name, a NumPy type or ONNX's number as an element type."""
    if isinstance(spec, np.dtype) and spec in CODES:
        return spec
    try:
        dtype = BY_CODE[spec] if isinstance(spec, int) else np.dtype(FLOAT32 if str(spec) == "float" else spec)
    except (KeyError, TypeError, ValueError, SyntaxError):
        raise UnsupportedError(f"element type {spec!r}") from None
    if dtype not in CODES or spec is None:
        raise UnsupportedError(f"element type {spec}")
    return dtype


def info(dtype: DType) -> Any:
    """`finfo` or `iinfo`, whichever fits."""
    return ml_dtypes.finfo(dtype) if dtype in FLOATS else ml_dtypes.iinfo(dtype)


BITS: dict[DType, int] = {dtype: 8 if dtype == BOOL else info(dtype).bits for dtype in CODES}


def widened(dtype: DType) -> DType:
    return FLOAT64 if dtype in REALS else dtype


def aligned_empty(shape: tuple[int, ...], dtype: DType) -> Array:
    """An array on a 64-byte boundary, which XLA on a CPU reads without a copy."""
    size = dtype.itemsize * math.prod(shape)
    storage = np.empty(size + 64, np.uint8)
    start = -storage.ctypes.data % 64
    return storage[start : start + size].view(dtype).reshape(shape)


def frozen_copy(array: Any) -> Array:
    """A read-only copy, fit to be a constant that many graphs share."""
    source = np.asarray(array)
    copy = aligned_empty(source.shape, as_dtype(source.dtype.name))
    copy[...] = source
    copy.flags.writeable = False
    return copy
