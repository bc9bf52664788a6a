"""Resize."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from npulab.ir import dims
from npulab.ir.core.definition import Ints, define
from npulab.ir.core.dtypes import FLOATS
from npulab.ir.core.graph import Value
from npulab.ir.core.types import TensorType
from npulab.ir.dims import Dim
from npulab.ir.ops.rules import (
    common_dtype,
    normal_axes,
    require,
    require_choice,
    require_same,
    size_list,
    unknown_dims,
)

_COORDINATES = (
    *("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel"),
    *("align_corners", "asymmetric", "tf_crop_and_resize", "tf_half_pixel_for_nn"),
)
# The last is opset 10's, which has no name in ONNX: down on an axis that grows, and up on one that shrinks.
_ROUNDINGS = ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil", "by_scale")


def common_scale(old: Sequence[int], wanted: Sequence[int], policy: str) -> np.float32:
    """The one scale that keeps the aspect ratio. Like every size of Resize, it is worked out in float32."""
    require(0 not in old, "an empty tensor has no aspect ratio")
    ratios = [np.float32(new) / np.float32(size) for size, new in zip(old, wanted)]
    return min(ratios) if policy == "not_larger" else max(ratios)


def _scaled(size: Dim, scale: float | None) -> Dim:
    if scale is None:
        return None
    require(0 < scale < math.inf, f"a scale must be positive, not {scale}")
    if scale == 1 or size is None:
        return size
    if isinstance(size, int):
        return int(np.float32(min(float(np.float32(size)) * scale, 2.0**62)))
    # With a short binary fraction, the product in float32 is exact at any size that an image has.
    numerator, denominator = scale.as_integer_ratio()
    return size * numerator // denominator if numerator <= 64 else None


def _given(operand: Value | None) -> Value | None:
    """Exporters write an empty tensor for an absent operand."""
    return None if operand is None or operand.shape == (0,) else operand


@define("Resize", static=["roi", "scales", "sizes"])
def resize(
    x: Value,
    roi: Value | None = None,
    scales: Value | None = None,
    sizes: Value | None = None,
    *,
    antialias: int = 0,
    axes: Ints | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> TensorType:
    require_choice("mode", mode, ("nearest", "linear", "cubic"))
    require_choice("nearest_mode", nearest_mode, _ROUNDINGS)
    require_choice("coordinate_transformation_mode", coordinate_transformation_mode, _COORDINATES)
    require_choice("keep_aspect_ratio_policy", keep_aspect_ratio_policy, ("stretch", "not_larger", "not_smaller"))
    scales, sizes = _given(scales), _given(sizes)
    if x.shape is None or (scales and sizes and not (scales.type.is_static and sizes.type.is_static)):
        return TensorType(x.dtype, unknown_dims(x.rank))
    require((scales is None) != (sizes is None), "it needs either scales or sizes")
    chosen = normal_axes(axes or range(len(x.shape)), len(x.shape))
    require_same(scales or sizes, (len(chosen),))
    if coordinate_transformation_mode == "tf_crop_and_resize":
        require_same(_given(roi), (2 * len(chosen),))
    old: list[Any] = [x.shape[axis] for axis in chosen]
    new: Sequence[Any] = (None,) * len(chosen)
    if scales:
        common_dtype(scales, among=FLOATS)
        new = list(map(_scaled, old, scales.elements or new))
    elif sizes:
        wanted: Sequence[Any] = size_list(sizes) or new
        if keep_aspect_ratio_policy == "stretch":
            new = wanted
        elif all(type(size) is int for size in (*old, *wanted)):
            scale = common_scale(old, wanted, keep_aspect_ratio_policy)
            new = [int(scale * np.float32(size) + 0.5) for size in old]
    require(not any(a == 0 and isinstance(b, int) and b for a, b in zip(old, new)), f"{dims.spell(x.shape)} is empty")
    changed = dict(zip(chosen, new))
    return TensorType(x.dtype, [changed.get(axis, size) for axis, size in enumerate(x.shape)], x.type.format)
