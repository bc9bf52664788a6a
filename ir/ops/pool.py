"""Pools, and their inverse."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from npulab.ir.core.definition import Ints, Trait, define
from npulab.ir.core.dtypes import FLOATS, INT64, NUMBERS
from npulab.ir.core.graph import Value
from npulab.ir.core.types import TensorType
from npulab.ir.dims import Shape
from npulab.ir.ops.conv import slides, transposed_slides
from npulab.ir.ops.rules import common_dtype, like, require, size_list, unknown_dims


def _image_shape(x: Value, kernel: Ints) -> Shape:
    require(kernel and x.rank in (None, len(kernel) + 2), f"kernel_shape {list(kernel)} does not fit {x.type}")
    return x.shape or (None,) * (len(kernel) + 2)


def _pooled_shape(x: Value, attrs: Mapping[str, Any]) -> Shape:
    shape = _image_shape(x, attrs["kernel_shape"])
    return *shape[:2], *(slide.size for slide in slides(shape[2:], attrs["kernel_shape"], attrs))


@define("MaxPool", Trait.POOLING)
def max_pool(
    x: Value,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints | None = None,
    pads: Ints | None = None,
    storage_order: int = 0,
    strides: Ints | None = None,
) -> list[TensorType]:
    shape = _pooled_shape(x, locals())
    return [TensorType(common_dtype(x, among=NUMBERS), shape), TensorType(INT64, shape)]


@define("AveragePool", Trait.POOLING)
def average_pool(
    x: Value,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> TensorType:
    return TensorType(common_dtype(x, among=FLOATS), _pooled_shape(x, locals()))


@define("LpPool", Trait.POOLING)
def lp_pool(
    x: Value,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints | None = None,
    p: int = 2,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> TensorType:
    require(p >= 1, f"p must be at least 1, not {p}")
    return TensorType(common_dtype(x, among=FLOATS), _pooled_shape(x, locals()))


@define("GlobalAveragePool", Trait.POOLING)
@define("GlobalMaxPool", Trait.POOLING)
def global_pool(x: Value) -> TensorType:
    require(x.rank not in (0, 1), f"it needs a batch and channels, not {x.type}")
    return TensorType(common_dtype(x, among=FLOATS), x.shape and x.shape[:2] + (1,) * (len(x.shape) - 2))


@define("GlobalLpPool", Trait.POOLING)
def global_lp_pool(x: Value, *, p: int = 2) -> TensorType:
    require(p >= 1, f"p must be at least 1, not {p}")
    return global_pool(x)


@define("MaxUnpool", static=["output_shape"])
def max_unpool(
    x: Value,
    indices: Value,
    output_shape: Value | None = None,
    *,
    kernel_shape: Ints,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> TensorType:
    shape, dtype = _image_shape(x, kernel_shape), common_dtype(x, among=FLOATS)
    require(indices.type.agrees_with(like(x, INT64)), f"the indices must be {like(x, INT64)}, not {indices.type}")
    if output_shape is None:
        window = transposed_slides(shape[2:], kernel_shape, {"pads": pads, "strides": strides})
        return TensorType(dtype, (*shape[:2], *(slide.size for slide in window)))
    sizes = size_list(output_shape)
    require(sizes is None or len(sizes) == len(shape), f"output_shape must have {len(shape)} entries")
    return TensorType(dtype, sizes or unknown_dims(len(shape)))
