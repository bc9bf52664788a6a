"""Convolutions, and the sliding window that they share with the pools."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from npulab.ir import dims
from npulab.ir.core.definition import Ints, Trait, define
from npulab.ir.core.dtypes import FLOATS, INT32, DType
from npulab.ir.core.graph import Value
from npulab.ir.core.types import TensorType
from npulab.ir.dims import Dim, Shape
from npulab.ir.ops.rules import common_dtype, conflict, require, same_dim

_BYTES = frozenset(map(np.dtype, ("int8", "uint8")))
_SAME = ("SAME_UPPER", "SAME_LOWER")


class Slide(NamedTuple):
    """How a window moves along one axis. The fields are ints wherever the sizes were."""

    kernel: Any
    stride: int
    dilation: int
    before: Any
    after: Any
    size: Any  # of the result

    @property
    def reach(self) -> Any:
        return (self.kernel - 1) * self.dilation + 1


def slides(sizes: Sequence[Dim], kernel: Sequence[Dim], attrs: Mapping[str, Any]) -> list[Slide]:
    """The window of a convolution or a pool on each spatial axis, with `auto_pad` and `ceil_mode` worked out."""
    result = []
    for size, slide in zip(sizes, _as_given(kernel, attrs)):
        if size is None or slide.kernel is None:
            result.append(slide)
        elif attrs.get("auto_pad") in _SAME:
            count = dims.ceildiv(size, slide.stride)
            padding = dims.maximum((count - 1) * slide.stride + slide.reach - size, 0)
            result.append(_split(slide, padding, attrs["auto_pad"])._replace(size=count))
        else:
            room = size + slide.before + slide.after - slide.reach
            count = room // slide.stride + 1
            if attrs.get("ceil_mode"):
                # A last window that would start in the padding is left out.
                starts = dims.ceildiv(size + slide.before, slide.stride)
                count = dims.minimum(dims.ceildiv(room, slide.stride) + 1, dims.maximum(starts, count))
            elif "ceil_mode" in attrs and slide.stride > 1 and slide.reach > 1 + slide.before + slide.after:
                # ONNX's inference and onnxruntime round a pool towards zero, so a short axis may still get a window.
                count = dims.quotient(room, slide.stride) + 1
            require(
                not isinstance(count, int) or count >= 0, f"a window of {slide.reach} does not fit a size of {size}"
            )
            result.append(slide._replace(size=count))
    return result


def transposed_slides(sizes: Sequence[Dim], kernel: Sequence[Dim], attrs: Mapping[str, Any]) -> list[Slide]:
    """The same for a transposed convolution, where `before` and `after` are cut from the full result."""
    rank = len(sizes)
    extra, wanted = _per_axis(attrs, "output_padding", rank, 0), attrs.get("output_shape")
    require(not wanted or len(wanted) in (rank, rank + 2), f"output_shape must have {rank} entries")
    result = []
    for axis, (size, slide) in enumerate(zip(sizes, _as_given(kernel, attrs))):
        if size is None or slide.kernel is None:
            result.append(slide._replace(size=wanted[axis - rank] if wanted else None))
            continue
        full = (size - 1) * slide.stride + slide.reach + extra[axis]
        if wanted or attrs.get("auto_pad") in _SAME:
            count = wanted[axis - rank] if wanted else dims.minimum(size * slide.stride, full)
            slide = _split(slide, dims.maximum(full - count, 0), attrs["auto_pad"])
        else:
            count = full - slide.before - slide.after
        result.append(slide._replace(size=count, after=full - extra[axis] - slide.before - count))
    return result


def _per_axis(attrs: Mapping[str, Any], name: str, count: int, least: int) -> Ints:
    entries: Ints = attrs.get(name) or (least,) * count
    require(len(entries) == count, f"{name} must have {count} entries, not {len(entries)}")
    require(all(entry >= least for entry in entries), f"{name} must be at least {least}, not {list(entries)}")
    return entries


def _as_given(kernel: Sequence[Dim], attrs: Mapping[str, Any]) -> list[Slide]:
    rank, mode = len(kernel), attrs.get("auto_pad") or "NOTSET"
    require(mode in ("NOTSET", "VALID", *_SAME), f"auto_pad must be NOTSET, VALID, {' or '.join(_SAME)}, not {mode!r}")
    require(not any(isinstance(size, int) and size < 1 for size in kernel), f"the kernel {dims.spell(kernel)} is empty")
    pads = _per_axis(attrs if mode == "NOTSET" else {}, "pads", 2 * rank, 0)
    strides, dilations = _per_axis(attrs, "strides", rank, 1), _per_axis(attrs, "dilations", rank, 1)
    return [Slide(*fields, size=None) for fields in zip(kernel, strides, dilations, pads[:rank], pads[rank:])]


def _split(slide: Slide, padding: dims.Known, mode: str) -> Slide:
    before = padding // 2 if mode == "SAME_UPPER" else padding - padding // 2
    return slide._replace(before=before, after=padding - before)


def _result_shape(x: Value, w: Value, bias: Value | None, attrs: Mapping[str, Any], transposed: bool) -> Shape | None:
    group, given = attrs["group"], attrs["kernel_shape"]
    require(group >= 1, f"group must be at least 1, not {group}")
    ranks = {x.rank, w.rank, len(given) + 2 if given else None} - {None}
    if not ranks:
        return None
    rank = ranks.pop() or 0
    require(rank >= 3, f"it needs a batch, channels and a spatial axis, not {x.type}")
    require(not ranks, f"the ranks of the input {x.type}, the weights {w.type} and kernel_shape differ")
    (batch, channels, *sizes), (rows, columns, *kernel) = x.shape or (None,) * rank, w.shape or (None,) * rank
    if given:
        kernel = [same_dim(a, b, f"kernel_shape {list(given)} does not fit {w.type}") for a, b in zip(kernel, given)]
    takes, gives = (rows, dims.product([columns, group])) if transposed else (dims.product([columns, group]), rows)
    require(not conflict(channels, takes), f"the weights {w.type} take {takes} channels, not {channels}")
    require(not isinstance(rows, int) or rows % group == 0, f"the weights {w.type} do not split into {group} groups")
    if bias is not None and bias.shape is not None:
        require(bias.rank == 1 and not conflict(bias.shape[0], gives), f"the bias must be [{gives}], not {bias.type}")
    return batch, gives, *(slide.size for slide in (transposed_slides if transposed else slides)(sizes, kernel, attrs))


@define("Conv", Trait.CONVOLUTION)
def conv(
    x: Value,
    w: Value,
    bias: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints | None = None,
    group: int = 1,
    kernel_shape: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> TensorType:
    return TensorType(common_dtype(x, w, bias, among=FLOATS), _result_shape(x, w, bias, locals(), transposed=False))


@define("ConvTranspose", Trait.CONVOLUTION)
def conv_transpose(
    x: Value,
    w: Value,
    bias: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints | None = None,
    group: int = 1,
    kernel_shape: Ints | None = None,
    output_padding: Ints | None = None,
    output_shape: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> TensorType:
    return TensorType(common_dtype(x, w, bias, among=FLOATS), _result_shape(x, w, bias, locals(), transposed=True))


def _quantized(tensor: Value, scale: Value | None, zero_point: Value | None, channels: Dim = 1) -> DType:
    for each in (scale, zero_point):
        if each is not None and each.type.is_static:
            fits = each.type.size == 1 or not conflict(each.type.size, channels)
            require(fits, f"{each.name!r} must be a scalar, or one for each channel of the weights, not {each.type}")
    if scale is not None:
        common_dtype(scale, among=FLOATS)
    return common_dtype(tensor, zero_point, among=_BYTES)


@define("ConvInteger", Trait.CONVOLUTION)
def conv_integer(
    x: Value,
    w: Value,
    x_zero_point: Value | None = None,
    w_zero_point: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints | None = None,
    group: int = 1,
    kernel_shape: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> TensorType:
    shape = _result_shape(x, w, None, locals(), transposed=False)
    _quantized(x, None, x_zero_point)
    _quantized(w, None, w_zero_point, shape[1] if shape else None)
    return TensorType(INT32, shape)


@define("QLinearConv", Trait.CONVOLUTION | Trait.DISCONTINUOUS)
def quantized_conv(
    x: Value,
    x_scale: Value,
    x_zero_point: Value,
    w: Value,
    w_scale: Value,
    w_zero_point: Value,
    y_scale: Value,
    y_zero_point: Value,
    bias: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints | None = None,
    group: int = 1,
    kernel_shape: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> TensorType:
    shape = _result_shape(x, w, bias, locals(), transposed=False)
    _quantized(x, x_scale, x_zero_point)
    _quantized(w, w_scale, w_zero_point, shape[1] if shape else None)
    require(bias is None or bias.dtype == INT32, "the bias must be int32")
    return TensorType(_quantized(y_zero_point, y_scale, y_zero_point), shape)
