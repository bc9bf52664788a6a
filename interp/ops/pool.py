"""Runs the pools."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce

import jax.numpy as jnp
import numpy as np
from jax import lax

from npulab.interp.backend.guards import reject
from npulab.interp.backend.implementation import Call, Tensor, implements, namespace
from npulab.interp.backend.windows import padding, patches
from npulab.ir import Array, DType
from npulab.ir.core import dtypes
from npulab.ir.ops.conv import Slide, slides
from npulab.support.errors import UnsupportedError


def pool_window(call: Call, sizes: Sequence[int]) -> list[Slide]:
    if call.op.startswith("Global"):
        return [Slide(size, 1, 1, 0, 0, 1) for size in sizes]
    return slides(sizes, call["kernel_shape"], call.attrs)


def _lowest(dtype: DType) -> float:
    return -math.inf if dtype in dtypes.FLOATS else int(dtypes.info(dtype).min)


def _largest(x: Tensor, axes: tuple[int, ...]) -> Tensor:
    result = jnp.max(x, axes, initial=np.asarray(_lowest(x.dtype), x.dtype))
    # XLA's vectorized reductions may drop a NaN.
    return jnp.where(jnp.isnan(x).any(axes), jnp.nan, result) if x.dtype in dtypes.FLOATS else result


def _sums(call: Call, x: Tensor) -> Tensor:
    if call.op.startswith("Global"):
        return x.sum(tuple(range(2, x.ndim)), keepdims=True)
    if 0 in call.shape:
        return jnp.zeros(call.shape, x.dtype)
    window = pool_window(call, x.shape[2:])
    kernel, strides, dilations = ((1, 1, *field) for field in list(zip(*window))[:3])
    amounts = [(0, 0), (0, 0), *padding(x.shape[2:], window)]
    return lax.reduce_window(x, np.zeros((), x.dtype), lax.add, kernel, strides, amounts, None, dilations)


def _counts(sizes: Sequence[int], window: Sequence[Slide], with_pads: bool) -> Array:
    """How many elements each window averages. What `ceil_mode` adds never counts."""
    counts = []
    for size, s in zip(sizes, window):
        places = np.arange(s.size)[:, None] * s.stride + np.arange(s.kernel) * s.dilation - s.before
        counts.append((places < size + s.after if with_pads else (places >= 0) & (places < size)).sum(1))
    return reduce(np.multiply.outer, counts, np.ones((), np.int64))


def averaged(call: Call, sums: Tensor, sizes: Sequence[int], trailing: int = 0) -> Tensor:
    """Each window's sum over its count, where `trailing` axes follow the spatial ones."""
    window, with_pads = pool_window(call, sizes), bool(call.attrs.get("count_include_pad"))
    counts = _counts(sizes, window, with_pads)
    # Without dilations PyTorch and onnxruntime settle what an overhanging window counts. With them, ONNX's tests
    # count the overhang and onnxruntime does not, so either answer would be wrong for someone.
    if with_pads and any(s.dilation > 1 for s in window) and (counts != math.prod(s.kernel for s in window)).any():
        raise UnsupportedError("a dilated AveragePool with count_include_pad and an overhanging window")
    # A dilated window may hold nothing but padding.
    counts = counts if call.op.startswith("Global") else np.maximum(counts, 1)
    return sums / counts.astype(sums.dtype).reshape(counts.shape + (1,) * trailing)


@implements("AveragePool", "GlobalAveragePool")
def average_pool(call: Call, x: Tensor) -> Tensor:
    return averaged(call, _sums(call, x), x.shape[2:])


@implements("LpPool", "GlobalLpPool")
def lp_pool(call: Call, x: Tensor) -> Tensor:
    sums = _sums(call, jnp.abs(x) ** call["p"])
    return sums if call["p"] == 1 else jnp.sqrt(sums) if call["p"] == 2 else sums ** (1 / call["p"])


@implements("GlobalMaxPool")
def global_max_pool(call: Call, x: Tensor) -> Tensor:
    return _largest(x, tuple(range(2, x.ndim))).reshape(call.shape)


@implements("MaxPool")
def max_pool(call: Call, x: Tensor) -> Tensor:
    if 0 in call.shape:
        return [jnp.zeros(call.shape, result.dtype) for result in call.results]
    window = pool_window(call, x.shape[2:])
    seen = patches(x, window, _lowest(x.dtype))
    largest = _largest(seen, (2,))
    if len(call.results) == 1:
        return largest.reshape(call.shape)
    area = math.prod(x.shape[2:])
    places = patches(np.arange(area).reshape(x.shape[2:], order="F" if call["storage_order"] else "C"), window, -1)
    tap = jnp.argmax(((seen == largest[:, :, None]) | (seen != seen)) & (places >= 0), 2)
    planes = np.arange(math.prod(x.shape[:2])).reshape(*x.shape[:2], 1) * area
    indices = jnp.asarray(places)[tap, np.arange(places.shape[1])] + planes
    return largest.reshape(call.shape), indices.reshape(call.shape)


def _refuse_stray_index(call: Call, x: Tensor, indices: Tensor, *_: Tensor) -> None:
    size = call.results[0].size
    reject((indices < 0) | (indices >= size), f"index {{}} is out of range for a result of {size} elements", indices)


@implements("MaxUnpool", runs="host", guard=_refuse_stray_index)
def max_unpool(call: Call, x: Tensor, indices: Tensor, *_: Array) -> Tensor:
    xp, size = namespace(x, indices), call.results[0].size
    # Where an index repeats, the last element wins. Position 0 stands for the zero of a place that none names.
    last, order = xp.zeros(size, np.int64), np.arange(1, x.size + 1)
    if xp is np:
        np.maximum.at(last, indices.ravel(), order)
    else:
        last = last.at[indices.ravel()].max(order)
    return xp.concatenate([np.zeros(1, x.dtype), x.ravel()])[last].reshape(call.shape)
