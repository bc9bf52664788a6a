"""Quantizers, and the products that work on their results."""

from __future__ import annotations

from npulab.ir import dims
from npulab.ir.core import dtypes
from npulab.ir.core.definition import Trait, define
from npulab.ir.core.dtypes import FLOAT32, FLOATS, INT32, INT64, NUMBERS, REALS, DType
from npulab.ir.core.graph import Value
from npulab.ir.core.types import TensorType
from npulab.ir.ops.linalg import product_shape
from npulab.ir.ops.rules import common_dtype, conflict, like, normal_axis, require, require_stretches, with_dim

UINT8 = dtypes.as_dtype("uint8")
BYTES = frozenset({UINT8, dtypes.as_dtype("int8")})
QUANTIZED = NUMBERS - REALS - {INT64, dtypes.as_dtype("uint64")}


def _require_grain(x: Value, parameter: Value | None, axis: int, block_size: int) -> None:
    """A scale or a zero point is one number, one for each place on the axis, or one for each block on it."""
    require(block_size >= 0, "block_size is negative")
    if parameter is None or parameter.shape is None or x.shape is None:
        return
    if not conflict(dims.product(parameter.shape), 1):
        return
    axis = normal_axis(axis, len(x.shape))
    wanted = x.shape[axis : axis + 1]
    if block_size:
        wanted = (*x.shape[:axis], dims.known(dims.ceildiv, x.shape[axis], block_size), *x.shape[axis + 1 :])
    require(
        parameter.rank == len(wanted) and not any(map(conflict, parameter.shape, wanted)),
        f"{parameter.name!r} must be a scalar or {dims.spell(wanted)}, not {dims.spell(parameter.shape)}",
    )


@define("QuantizeLinear", Trait.DISCONTINUOUS)
def quantize(
    x: Value,
    scale: Value,
    zero_point: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: DType | None = None,
    precision: DType | None = None,
    saturate: int = 1,
) -> TensorType:
    for operand in (x, scale):
        common_dtype(operand, among=FLOATS | {INT32})
    for parameter in (scale, zero_point):
        _require_grain(x, parameter, axis, block_size)
    dtype = zero_point.dtype if zero_point else UINT8 if output_dtype is None else output_dtype
    require(output_dtype is None or output_dtype == dtype, f"output_dtype is not the zero point's {dtype.name}")
    require(dtype in QUANTIZED, f"it cannot quantize to {dtype.name}")
    return like(x, dtype)


@define("DequantizeLinear")
def dequantize(
    x: Value,
    scale: Value,
    zero_point: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: DType | None = None,
) -> TensorType:
    common_dtype(x, zero_point, among=QUANTIZED)
    for parameter in (scale, zero_point):
        _require_grain(x, parameter, axis, block_size)
    dtype = common_dtype(scale, among=FLOATS) if output_dtype is None else output_dtype
    require(dtype in REALS, f"it cannot dequantize to {dtype.name}")
    return like(x, dtype)


@define("DynamicQuantizeLinear", Trait.DISCONTINUOUS | Trait.REDUCTION, outputs=3)
def dynamic_quantize(x: Value) -> list[TensorType]:
    common_dtype(x, among={FLOAT32})
    return [like(x, UINT8), TensorType(FLOAT32, ()), TensorType(UINT8, ())]


@define("MatMulInteger", Trait.MATMUL)
def matmul_integer(
    a: Value, b: Value, a_zero_point: Value | None = None, b_zero_point: Value | None = None
) -> TensorType:
    common_dtype(a, a_zero_point, among=BYTES)
    common_dtype(b, b_zero_point, among=BYTES)
    _require_per_line(a, -2, a_zero_point)
    _require_per_line(b, -1, b_zero_point)
    return TensorType(INT32, product_shape(a.shape, b.shape))


@define("QLinearMatMul", Trait.MATMUL | Trait.DISCONTINUOUS)
def quantized_matmul(
    a: Value,
    a_scale: Value,
    a_zero_point: Value,
    b: Value,
    b_scale: Value,
    b_zero_point: Value,
    y_scale: Value,
    y_zero_point: Value,
) -> TensorType:
    common_dtype(a, a_zero_point, among=QUANTIZED)
    common_dtype(b, b_zero_point, among=QUANTIZED)
    common_dtype(a_scale, b_scale, y_scale, among=REALS)
    result = TensorType(common_dtype(y_zero_point, among=QUANTIZED), product_shape(a.shape, b.shape))
    _require_per_line(a, -2, a_scale, a_zero_point)
    _require_per_line(b, -1, b_scale, b_zero_point)
    _require_per_line(Value("y", result), -2, y_scale, y_zero_point)
    return result


def _require_per_line(matrix: Value, axis: int, *parameters: Value | None) -> None:
    """A matrix's parameter is one number, or one for each row (axis -2) or column (axis -1)."""
    for parameter in parameters:
        if parameter and parameter.shape and matrix.shape is not None:
            shape = (*parameter.shape, 1) if parameter.rank == 1 and axis == -2 else parameter.shape
            if conflict(dims.product(shape), 1):
                require_stretches(shape, with_dim(matrix.shape, len(matrix.shape) - 3 - axis, 1))
