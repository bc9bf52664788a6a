"""Runs the reductions."""

from __future__ import annotations

import math

import jax
import jax.numpy as jnp

from npulab.interp.backend.implementation import Call, Function, Tensor, implements
from npulab.ir import Array, DType
from npulab.ir.core import dtypes
from npulab.ir.ops.reduce import reduced_axes


def _extremes(dtype: DType) -> tuple[float, float]:
    if dtype in dtypes.INTEGERS:
        return dtypes.info(dtype).min, dtypes.info(dtype).max
    return (False, True) if dtype == dtypes.BOOL else (-math.inf, math.inf)


def _mean(x: Tensor, axes: tuple[int, ...]) -> Tensor:
    total = jnp.sum(x, axes)  # narrow integers add up in 64 bits
    return jax.lax.div(total, jnp.full_like(total, math.prod(x.shape[axis] for axis in axes) or 1))


def _real(x: Tensor) -> Tensor:
    return x if x.dtype in dtypes.FLOATS else x.astype(jnp.float64)


def _extreme(x: Tensor, axes: tuple[int, ...], largest: bool) -> Tensor:
    initial = jnp.asarray(_extremes(x.dtype)[not largest], x.dtype)
    result = (jnp.max if largest else jnp.min)(x, axes, initial=initial)
    # XLA's vectorized reductions may drop a NaN.
    return jnp.where(jnp.isnan(x).any(axes), jnp.nan, result) if x.dtype in dtypes.FLOATS else result


_FORMULAS: dict[str, Function] = {
    "ReduceSum": lambda x, axes: jnp.sum(x, axes, x.dtype),
    "ReduceMean": _mean,
    "ReduceProd": lambda x, axes: jnp.prod(x, axes, x.dtype),
    "ReduceMax": lambda x, axes: _extreme(x, axes, largest=True),
    "ReduceMin": lambda x, axes: _extreme(x, axes, largest=False),
    "ReduceL1": lambda x, axes: jnp.sum(jnp.abs(x), axes, x.dtype),
    "ReduceL2": lambda x, axes: jnp.sqrt(jnp.sum(jnp.square(_real(x)), axes)),
    "ReduceSumSquare": lambda x, axes: jnp.sum(x * x, axes, x.dtype),
    "ReduceLogSum": lambda x, axes: jnp.log(jnp.sum(_real(x), axes)),
    "ReduceLogSumExp": lambda x, axes: jax.nn.logsumexp(_real(x), axes),
}


@implements(*_FORMULAS)
def reduction(call: Call, x: Tensor, axes: Array | None = None) -> Tensor:
    listed = () if axes is None else tuple(axes.ravel().tolist())
    return _FORMULAS[call.op](x, reduced_axes(x.ndim, listed, call["noop_with_empty_axes"])).reshape(call.shape)


def at_extreme(x: Tensor, axis: int, largest: bool = True) -> Tensor:
    """Where the extreme is. As in a search from the front, a NaN is passed over, but none beats one that is first."""
    usable = x == x
    filled = jnp.where(usable, x, jnp.asarray(_extremes(x.dtype)[not largest], x.dtype))
    found = x == (jnp.max if largest else jnp.min)(filled, axis, keepdims=True)
    return found & jax.lax.slice_in_dim(usable, 0, 1, axis=axis)


@implements("ArgMax", "ArgMin")
def position_of_extreme(call: Call, x: Tensor) -> Tensor:
    axis = call["axis"] % x.ndim
    found, places = at_extreme(x, axis, call.op == "ArgMax"), jax.lax.broadcasted_iota(jnp.int64, x.shape, axis)
    if call["select_last_index"]:
        return jnp.where(found, places, 0).max(axis).reshape(call.shape)
    return (jnp.where(found, places, x.shape[axis]).min(axis) % x.shape[axis]).reshape(call.shape)


@implements("CumSum", "CumProd")
def cumulative(call: Call, x: Tensor, axis: Array) -> Tensor:
    accumulate, neutral = (jnp.cumsum, 0) if call.op == "CumSum" else (jnp.cumprod, 1)
    rows = jnp.moveaxis(x, axis.item(), -1)
    rows = jnp.flip(rows, -1) if call["reverse"] else rows
    if call["exclusive"]:
        rows = jnp.concatenate([jnp.full_like(rows[..., :1], neutral), rows[..., :-1]], -1)
    totals = accumulate(rows, -1, x.dtype)
    return jnp.moveaxis(jnp.flip(totals, -1) if call["reverse"] else totals, -1, axis.item())
