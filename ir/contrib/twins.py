"""Ops that ONNX has too, under onnxruntime's name or with their channels last."""

from __future__ import annotations

from npulab.ir.build.builder import Emitter
from npulab.ir.contrib.defining import contrib
from npulab.ir.contrib.parts import cast, channels_to_back, channels_to_front, scalar
from npulab.ir.core.definition import Ints
from npulab.ir.core.dtypes import INT32, INT64, as_dtype
from npulab.ir.core.graph import Value
from npulab.ir.ops.rules import common_dtype


@contrib("GatherND")
def gather_nd(b: Emitter, x: Value, indices: Value) -> Value:
    return b.add("GatherND", [x, cast(b, indices, INT64)]).output


@contrib("Trilu")
def trilu(b: Emitter, x: Value, k: Value | None = None, *, upper: int = 1) -> Value:
    return b.add("Trilu", [x, k], {"upper": upper}).output


@contrib("Range")
def range_(b: Emitter, start: Value, limit: Value, delta: Value | None = None) -> Value:
    return b.add("Range", [scalar(b, each) for each in (start, limit, delta or b.constant(1, start.dtype))]).output


@contrib("Pad")
def pad(b: Emitter, x: Value, pads: Value, value: Value | None = None, *, mode: str = "constant") -> Value:
    return b.add("Pad", [x, b.op("Reshape", pads, [-1]), value and scalar(b, value)], {"mode": mode}).output


@contrib("ExpandDims")
def expand_dims(b: Emitter, x: Value, axis: Value) -> Value:
    return b.add("Unsqueeze", [x, b.op("Reshape", cast(b, axis, INT64), [1])]).output


@contrib("GridSample")
def grid_sample(
    b: Emitter, x: Value, grid: Value, *, align_corners: int = 0, mode: str = "bilinear", padding_mode: str = "zeros"
) -> Value:
    attrs = {"align_corners": align_corners, "mode": mode.removeprefix("bi"), "padding_mode": padding_mode}
    return b.add("GridSample", [x, grid], attrs).output


@contrib("MatMulInteger16")
def matmul_integer_16(b: Emitter, left: Value, right: Value) -> Value:
    kinds = {common_dtype(each, among={as_dtype("int16"), as_dtype("uint16")}).kind for each in (left, right)}
    dtype = as_dtype("uint32") if kinds == {"u"} else INT32
    return b.add("MatMul", [cast(b, left, dtype), cast(b, right, dtype)]).output


@contrib("NhwcMaxPool")
def nhwc_max_pool(
    b: Emitter,
    x: Value,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Value:
    window = {"kernel_shape": kernel_shape, "auto_pad": auto_pad, "ceil_mode": ceil_mode, "dilations": dilations}
    y = b.add("MaxPool", [channels_to_front(b, x)], {**window, "pads": pads, "strides": strides}).output
    return channels_to_back(b, y)


@contrib("QLinearConv")
def quantized_conv(
    b: Emitter,
    x: Value,
    x_scale: Value,
    x_zero: Value,
    weights: Value,
    weights_scale: Value,
    weights_zero: Value,
    y_scale: Value,
    y_zero: Value,
    bias: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints | None = None,
    group: int = 1,
    kernel_shape: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
    channels_last: int = 0,
) -> Value:
    window = {"auto_pad": auto_pad, "dilations": dilations, "kernel_shape": kernel_shape, "pads": pads}
    x = channels_to_front(b, x, channels_last)
    operands = [x, x_scale, x_zero, weights, weights_scale, weights_zero, y_scale, y_zero, bias]
    y = b.add("QLinearConv", operands, {**window, "strides": strides, "group": group}).output
    return channels_to_back(b, y, channels_last)
