"""Runs the convolutions."""

from __future__ import annotations

import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import lax

from npulab.interp.backend.flat import in_chunks
from npulab.interp.backend.implementation import Call, Tensor, as_computed, implements
from npulab.interp.backend.product import product
from npulab.interp.backend.windows import padded, padding, patches
from npulab.interp.ops.linalg import scaled_sum
from npulab.ir import Array
from npulab.ir.core import dtypes
from npulab.ir.ops.conv import Slide, slides, transposed_slides

# Step mode lays out this many elements of patches and weights at a time, or one image's.
_MOST_PATCHES = 2**20


def _convolve(call: Call, x: Tensor, w: Tensor, window: Sequence[Slide]) -> Tensor:
    group = call["group"]
    if 0 in call.shape or x.size == 0:
        return jnp.zeros(call.shape, x.dtype)
    if x.dtype == dtypes.FLOAT32:
        strides, dilations = [s.stride for s in window], [s.dilation for s in window]
        # XLA can give wrong sums for an axis that it cuts at one end and pads at the other, so the cuts come first.
        amounts = np.array(padding(x.shape[2:], window))
        x = padded(x, np.minimum(amounts, 0).tolist(), 0)
        return lax.conv_general_dilated(x, w, strides, np.maximum(amounts, 0).tolist(), None, dilations, None, group)
    # XLA has a fast convolution for float32 alone, but a fast matrix product for more.
    columns = patches(x, window)
    columns = columns.reshape(x.shape[0], group, -1, columns.shape[-1])
    return jnp.matmul(w.reshape(group, w.shape[0] // group, -1), columns).reshape(call.shape)


def _per_channel(vector: Tensor, rank: int) -> Tensor:
    return vector.reshape(vector.size, *(1,) * (rank - 2))


def _biased(y: Tensor, bias: Tensor) -> Tensor:
    return y if bias is None else y + _per_channel(bias, y.ndim)


def _conv_step(call: Call, x: Array, w: Array, bias: Array | None = None) -> Array:
    """Patches laid out on the host, times the weights. No shape needs a convolution compiled for it."""
    x, w, group = as_computed(x), as_computed(w), call["group"]
    if 0 in call.shape or x.size == 0:
        y = np.zeros(call.shape, x.dtype)
    else:
        window, rows = slides(x.shape[2:], w.shape[2:], call.attrs), w.reshape(group, w.shape[0] // group, -1)
        images = max(_MOST_PATCHES // (w.size + group * rows.shape[2] * math.prod(call.shape[2:])), 1)
        batches = (patches(x[start : start + images], window) for start in range(0, len(x), images))
        parts = [product(rows, each.reshape(len(each), group, rows.shape[2], -1)) for each in batches]
        y = (parts[0] if len(parts) == 1 else np.concatenate(parts)).reshape(call.shape)
    if bias is None:
        return y
    return in_chunks(scaled_sum, (1, 1), [y, _per_channel(as_computed(bias), y.ndim)], call.shape, call.dtype)


@implements("Conv", step=_conv_step)
def conv(call: Call, x: Tensor, w: Tensor, bias: Tensor = None) -> Tensor:
    return _biased(_convolve(call, x, w, slides(x.shape[2:], w.shape[2:], call.attrs)), bias)


@implements("ConvTranspose")
def conv_transpose(call: Call, x: Tensor, w: Tensor, bias: Tensor = None) -> Tensor:
    window, group = transposed_slides(x.shape[2:], w.shape[2:], call.attrs), call["group"]
    spread = lax.pad(x, np.zeros((), x.dtype), [(0, 0, 0)] * 2 + [(0, 0, s.stride - 1) for s in window])
    turned = jnp.flip(w, range(2, w.ndim)).reshape(group, w.shape[0] // group, *w.shape[1:]).swapaxes(1, 2)
    turned = turned.reshape(call.shape[1], w.shape[0] // group, *w.shape[2:])
    forward = [s._replace(stride=1, before=s.reach - 1 - s.before) for s in window]
    return _biased(_convolve(call, spread, turned, forward), bias)


@implements("ConvInteger")
def conv_integer(call: Call, x: Tensor, w: Tensor, x_zero_point: Tensor = None, w_zero_point: Tensor = None) -> Tensor:
    # Sums of products of bytes are exact in float64, where the product is far faster than in integers.
    x, w = x.astype(jnp.float64), w.astype(jnp.float64)
    x = x if x_zero_point is None else x - x_zero_point.reshape(())
    w = w if w_zero_point is None else w - _per_channel(w_zero_point, w.ndim + 1)
    return conv(call, x, w).astype(jnp.int64).astype(jnp.int32)


@implements("QLinearConv")
def quantized_conv(
    call: Call,
    x: Tensor,
    x_scale: Tensor,
    x_zero_point: Tensor,
    w: Tensor,
    w_scale: Tensor,
    w_zero_point: Tensor,
    y_scale: Tensor,
    y_zero_point: Tensor,
    bias: Tensor = None,
) -> Tensor:
    sums = _biased(conv_integer(call, x, w, x_zero_point, w_zero_point), bias)
    scale = x_scale.reshape(()) * _per_channel(w_scale, x.ndim) / y_scale.reshape(())
    limits = dtypes.info(call.dtype)
    return jnp.clip(jnp.rint(sums.astype(scale.dtype) * scale) + y_zero_point.reshape(()), limits.min, limits.max)
