"""What onnxruntime's quantizer writes. Most of these dequantize, run a plain op, and quantize again."""

from __future__ import annotations

from npulab.ir.build.builder import Emitter
from npulab.ir.contrib.defining import contrib, refuse
from npulab.ir.contrib.parts import cast, channels_to_back, channels_to_front, plus, times, wide
from npulab.ir.core.definition import Ints
from npulab.ir.core.dtypes import FLOAT32, DType
from npulab.ir.core.graph import Value
from npulab.ir.ops.rules import require


def _real(b: Emitter, x: Value, scale: Value, zero: Value | None) -> Value:
    return b.add("DequantizeLinear", [x, scale, zero]).output


def _stored(b: Emitter, y: Value, scale: Value, zero: Value | None, dtype: DType) -> Value:
    return b.add("QuantizeLinear", [y, scale, zero or b.constant(0, dtype)]).output


@contrib("QuantizeLinear")
def quantize(b: Emitter, x: Value, scale: Value, zero: Value | None = None, *, axis: int = 1) -> Value:
    return b.add("QuantizeLinear", [x, scale, zero], {"axis": axis}).output


@contrib("DequantizeLinear")
def dequantize(b: Emitter, x: Value, scale: Value, zero: Value | None = None, *, axis: int = 1) -> Value:
    return b.add("DequantizeLinear", [x, scale, zero], {"axis": axis}).output


@contrib("MatMulIntegerToFloat")
def matmul_integer_to_float(
    b: Emitter,
    left: Value,
    right: Value,
    left_scale: Value,
    right_scale: Value,
    left_zero: Value | None = None,
    right_zero: Value | None = None,
    bias: Value | None = None,
) -> Value:
    sums = cast(b, b.op("MatMulInteger", left, right, left_zero, right_zero), FLOAT32)
    y = b.op("Mul", sums, b.op("Mul", wide(b, left_scale), wide(b, right_scale)))
    return cast(b, plus(b, y, bias), left_scale.dtype)


@contrib("DynamicQuantizeMatMul")
def dynamic_quantize_matmul(
    b: Emitter, x: Value, weights: Value, scale: Value, zero: Value | None = None, bias: Value | None = None
) -> Value:
    steps, own_scale, own_zero = b.op("DynamicQuantizeLinear", wide(b, x))
    return cast(b, matmul_integer_to_float(b, steps, weights, own_scale, scale, own_zero, zero, bias), x.dtype)


@contrib("QGemm")
def quantized_gemm(
    b: Emitter,
    left: Value,
    left_scale: Value,
    left_zero: Value,
    right: Value,
    right_scale: Value,
    right_zero: Value,
    bias: Value | None = None,
    y_scale: Value | None = None,
    y_zero: Value | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    """The bias is added to the integer sums. Without a scale for the result, that stays a float."""
    require(bool(y_scale) == bool(y_zero), "y_scale and y_zero go together")
    left, right = (b.op("Transpose", x, perm=(1, 0)) if flag else x for x, flag in ((left, transA), (right, transB)))
    sums = plus(b, b.op("MatMulInteger", left, right, left_zero, right_zero), bias)
    y: Value = b.op("Mul", cast(b, sums, FLOAT32), b.op("Mul", times(b, left_scale, alpha), right_scale))
    return _stored(b, y, y_scale, y_zero, left.dtype) if y_scale else y


def _define_binary(op: str) -> None:
    @contrib(f"QLinear{op}")
    def binary(
        b: Emitter,
        left: Value,
        left_scale: Value,
        left_zero: Value | None,
        right: Value,
        right_scale: Value,
        right_zero: Value | None,
        y_scale: Value,
        y_zero: Value | None = None,
    ) -> Value:
        y = b.op(op, _real(b, left, left_scale, left_zero), _real(b, right, right_scale, right_zero))
        return _stored(b, y, y_scale, y_zero, left.dtype)


_define_binary("Add")
_define_binary("Mul")


@contrib("QLinearSigmoid")
def sigmoid(
    b: Emitter, x: Value, x_scale: Value, x_zero: Value | None, y_scale: Value, y_zero: Value | None = None
) -> Value:
    return _stored(b, b.op("Sigmoid", _real(b, x, x_scale, x_zero)), y_scale, y_zero, x.dtype)


@contrib("QLinearLeakyRelu")
def leaky_relu(
    b: Emitter,
    x: Value,
    x_scale: Value,
    x_zero: Value | None,
    y_scale: Value,
    y_zero: Value | None = None,
    *,
    alpha: float = 0.009999999776482582,
) -> Value:
    return _stored(b, b.op("LeakyRelu", _real(b, x, x_scale, x_zero), alpha=alpha), y_scale, y_zero, x.dtype)


@contrib("QLinearSoftmax")
def softmax(
    b: Emitter,
    x: Value,
    x_scale: Value,
    x_zero: Value | None,
    y_scale: Value,
    y_zero: Value,
    *,
    opset: int,
    axis: int = -1,
) -> Value:
    """`opset` is that of the Softmax that it stands for. Before 13, that took all the axes from `axis` on as one."""
    real = _real(b, x, x_scale, x_zero)
    if opset >= 13 or axis == -1:
        y = b.op("Softmax", real, axis=axis)
    else:
        y = b.op("Reshape", b.op("Softmax", b.op("Flatten", real, axis=axis)), b.op("Shape", x))
    # onnxruntime takes a whole number of steps to make 1, as they do with the usual scale of 1/256.
    steps = b.op("Mul", y, b.op("Floor", b.op("Reciprocal", y_scale)))
    return _stored(b, steps, b.constant(1, steps.dtype), y_zero, x.dtype)


@contrib("QLinearConcat")
def concat(b: Emitter, y_scale: Value, y_zero: Value, *parts: Value, axis: int) -> Value:
    require(parts and len(parts) % 3 == 0 and all(parts), "each part needs a tensor, a scale and a zero point")
    reals = (_real(b, *triple) for triple in zip(parts[::3], parts[1::3], parts[2::3]))
    return _stored(b, b.op("Concat", *reals, axis=axis), y_scale, y_zero, y_zero.dtype)


@contrib("QLinearWhere")
def where(
    b: Emitter,
    condition: Value,
    x: Value,
    x_scale: Value,
    x_zero: Value,
    y: Value,
    y_scale: Value,
    y_zero: Value,
    z_scale: Value,
    z_zero: Value,
) -> Value:
    z = b.op("Where", condition, _real(b, x, x_scale, x_zero), _real(b, y, y_scale, y_zero))
    return _stored(b, z, z_scale, z_zero, x.dtype)


@contrib("QLinearReduceMean")
def reduce_mean(
    b: Emitter,
    x: Value,
    x_scale: Value,
    x_zero: Value | None,
    y_scale: Value,
    y_zero: Value | None = None,
    *,
    axes: Ints,
    keepdims: int,
) -> Value:
    y = b.op("ReduceMean", _real(b, x, x_scale, x_zero), list(axes), keepdims=keepdims)
    return _stored(b, y, y_scale, y_zero, x.dtype)


@contrib("QLinearGlobalAveragePool")
def global_average_pool(
    b: Emitter, x: Value, x_scale: Value, x_zero: Value, y_scale: Value, y_zero: Value, *, channels_last: int = 0
) -> Value:
    y = b.op("GlobalAveragePool", _real(b, channels_to_front(b, x, channels_last), x_scale, x_zero))
    return channels_to_back(b, _stored(b, y, y_scale, y_zero, x.dtype), channels_last)


@contrib("QLinearAveragePool")
def average_pool(
    b: Emitter,
    x: Value,
    x_scale: Value,
    x_zero: Value | None,
    y_scale: Value,
    y_zero: Value | None = None,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    pads: Ints | None = None,
    strides: Ints | None = None,
    channels_last: int = 0,
) -> Value:
    refuse(**{"both ceil_mode and count_include_pad": ceil_mode and count_include_pad})
    window = {"kernel_shape": kernel_shape, "auto_pad": auto_pad, "ceil_mode": ceil_mode, "pads": pads}
    real = _real(b, channels_to_front(b, x, channels_last), x_scale, x_zero)
    y = b.add("AveragePool", [real], {**window, "strides": strides, "count_include_pad": count_include_pad}).output
    return channels_to_back(b, _stored(b, y, y_scale, y_zero, x.dtype), channels_last)
