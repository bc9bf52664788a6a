"""Runs Resize: each axis in turn is a weighted sum of a few taps, which are worked out on the host."""

from __future__ import annotations

import math
from typing import Any

import jax.numpy as jnp
import numpy as np

from npulab.interp.backend.implementation import Call, Tensor, implements, namespace
from npulab.ir import Array
from npulab.ir.core import dtypes
from npulab.ir.ops.resize import common_scale


def cubic_weights(distance: Tensor, a: float) -> Tensor:
    """Keys' cubic convolution kernel."""
    xp, d = namespace(distance), abs(distance)
    return xp.where(d <= 1, ((a + 2) * d - (a + 3)) * d * d + 1, xp.where(d < 2, a * (((d - 5) * d + 8) * d - 4), 0))


def _sources(mode: str, old: int, new: int, scale: Any, start: Any, end: Any) -> Any:
    """Where each place of the result lies in the input, in the precision of `scale`."""
    places = np.arange(new).astype(scale.dtype)
    if mode == "asymmetric":
        return places / scale
    if mode == "tf_half_pixel_for_nn":
        return (places + 0.5) / scale
    if mode == "tf_crop_and_resize":
        if new == 1:
            return places + 0.5 * (start + end) * (old - 1)
        return start * (old - 1) + places * (end - start) * (old - 1) / (new - 1)
    if new == 1 and mode in ("align_corners", "pytorch_half_pixel"):
        return places
    if mode == "align_corners":
        return places * (old - 1) / (new - 1)
    if mode == "half_pixel_symmetric":
        # onnxruntime divides in float64 here, which settles ties its own way.
        offset = old / 2 * (1 - new / (scale * old))
        return (offset + (places.astype(np.float64) + 0.5) / scale - 0.5).astype(scale.dtype)
    return (places + 0.5) / scale - 0.5


def _nearest(sources: Array, mode: str, scale: float) -> Array:
    if mode == "by_scale":
        mode = "floor" if scale >= 1 else "ceil"
    if mode in ("floor", "round_prefer_ceil"):
        return np.floor(sources + (0 if mode == "floor" else 0.5))
    return np.ceil(sources - (0 if mode == "ceil" else 0.5))


def _interpolated(call: Call, x: Tensor, axis: int, sources: Array, scale: float) -> Tensor:
    squeeze = min(scale, 1) if call["antialias"] else 1
    reach = math.ceil((1 if call["mode"] == "linear" else 2) / squeeze)
    taps = np.floor(sources).astype(np.int64)[:, None] + np.arange(1 - reach, reach + 1)
    distance = (taps - sources[:, None]) * squeeze
    linear = np.maximum(1 - abs(distance), 0)
    weights = linear if call["mode"] == "linear" else cubic_weights(distance, call["cubic_coeff_a"])
    if call["exclude_outside"]:
        weights = np.where((taps < 0) | (taps >= x.shape[axis]), 0, weights)
    total = weights.sum(1, keepdims=True)
    weights = (weights / np.where(total == 0, 1, total)).reshape(taps.shape + (1,) * (x.ndim - axis - 1))
    return (jnp.take(x, taps, axis, mode="clip") * weights.astype(x.dtype)).sum(axis + 1)


@implements("Resize")
def resize(call: Call, x: Tensor, roi: Tensor = None, scales: Tensor = None, sizes: Tensor = None) -> Tensor:
    if 0 in call.shape:
        return jnp.zeros(call.shape, call.dtype)
    axes = [axis % x.ndim for axis in call["axes"] or range(x.ndim)]
    picks, coordinates = call["mode"] == "nearest", call["coordinate_transformation_mode"]
    # Which element is the nearest turns on ties, so it is decided in float32, as onnxruntime decides it.
    real = np.float32 if picks else np.float64
    if scales is None or scales.size == 0:
        old, policy = [x.shape[axis] for axis in axes], call["keep_aspect_ratio_policy"]
        scales = sizes / old if policy == "stretch" else np.full(len(axes), common_scale(old, sizes, policy))
    crops = coordinates == "tf_crop_and_resize"
    # As in onnxruntime and PyTorch, scales that are too near 1 to change the shape change nothing.
    if call.shape == x.shape and not crops:
        return x
    window = roi.reshape(2, -1) if crops and roi is not None and roi.size else np.array([[0], [1]]).repeat(len(axes), 1)
    x = x if picks or x.dtype in dtypes.FLOATS else x.astype(jnp.float64)
    outside = np.zeros((1,) * x.ndim, bool)
    for axis, scale, start, end in zip(axes, scales.astype(real), *window.astype(real)):
        size = x.shape[axis]
        if not crops and (scale == 1 or (call["antialias"] and size == call.shape[axis])):
            continue
        sources = _sources(coordinates, size, call.shape[axis], scale, start, end)
        if crops:
            outside = outside | ((sources < 0) | (sources > size - 1)).reshape((-1,) + (1,) * (x.ndim - axis - 1))
        if picks:
            taps = _nearest(sources, call["nearest_mode"], scale).clip(0, size - 1).astype(np.int64)
            x = x if np.array_equal(taps, np.arange(size)) else jnp.take(x, taps, axis, mode="clip")
        elif not np.array_equal(sources, np.arange(size)):
            x = _interpolated(call, x, axis, sources, float(scale))
    if outside.any():
        x = jnp.where(outside, jnp.asarray(call["extrapolation_value"]).astype(x.dtype), x)
    if call.dtype in dtypes.INTEGERS and not picks:
        # onnxruntime truncates unless it antialiases. The factor keeps a whole number from falling just short.
        whole = jnp.rint(x) if call["antialias"] else jnp.trunc(x * (1 + 2.0**-40))
        return jnp.clip(whole, dtypes.info(call.dtype).min, dtypes.info(call.dtype).max)
    return x
