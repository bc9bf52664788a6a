"""Runs Softmax and the norms."""

from __future__ import annotations

import jax
import jax.numpy as jnp

from npulab.interp.backend.implementation import Call, Tensor, computed_dtype, implements
from npulab.interp.ops.reduce import at_extreme


@implements("Softmax")
def softmax(call: Call, x: Tensor) -> Tensor:
    return jax.nn.softmax(x, call["axis"])


@implements("LogSoftmax")
def log_softmax(call: Call, x: Tensor) -> Tensor:
    shifted = x - jax.lax.stop_gradient(jnp.max(x, call["axis"], keepdims=True, initial=-jnp.inf))
    # The largest term is 1. Kept out of the sum, it cannot swallow the small ones.
    top = (shifted == 0).astype(x.dtype)
    rest = jnp.sum(jnp.exp(shifted) - top, call["axis"], keepdims=True)
    return shifted - jnp.log1p(rest + (jnp.sum(top, call["axis"], keepdims=True) - 1))


def _stashed(call: Call, x: Tensor) -> Tensor:
    """`stash_type` can widen the statistics, but never narrows them."""
    return x.astype(jnp.promote_types(x.dtype, computed_dtype(call.attrs.get("stash_type", x.dtype))))


def _trailing_mean(call: Call, x: Tensor) -> Tensor:
    return jnp.mean(x, tuple(range(call["axis"] % x.ndim, x.ndim)), keepdims=True)


@implements("LayerNormalization")
def layer_norm(call: Call, x: Tensor, scale: Tensor, bias: Tensor = None) -> Tensor:
    x = _stashed(call, x)
    mean = _trailing_mean(call, x)
    centred = x - mean
    deviation = jnp.sqrt(_trailing_mean(call, centred * centred) + call["epsilon"])
    scaled = centred / deviation * scale
    return scaled if bias is None else scaled + bias, mean, 1 / deviation


@implements("RMSNormalization")
def rms_norm(call: Call, x: Tensor, scale: Tensor) -> Tensor:
    x = _stashed(call, x)
    return x / jnp.sqrt(_trailing_mean(call, x * x) + call["epsilon"]) * scale


@implements("Hardmax")
def hardmax(call: Call, x: Tensor) -> Tensor:
    if x.size == 0:
        return x
    found = at_extreme(x, axis := call["axis"] % x.ndim)
    return found & (jnp.cumsum(found, axis) == 1)


def _per_channel(x: Tensor, *parameters: Tensor) -> list[Tensor]:
    return [parameter.reshape(parameter.shape + (1,) * (x.ndim - 2)) for parameter in parameters]


def _standardized(x: Tensor, axes: tuple[int, ...], epsilon: float) -> Tensor:
    centred = x - jnp.mean(x, axes, keepdims=True)
    return centred / jnp.sqrt(jnp.mean(centred * centred, axes, keepdims=True) + epsilon)


@implements("BatchNormalization")
def batch_norm(call: Call, x: Tensor, scale: Tensor, bias: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
    running = []
    if call["training_mode"]:
        axes, kept = (0, *range(2, x.ndim)), call["momentum"]
        found = jnp.mean(x, axes).reshape(mean.shape), jnp.var(x, axes).reshape(mean.shape)
        running = [old * kept + new * (1 - kept) for old, new in zip((mean, variance), found)]
        mean, variance = found
    mean, gain, bias = _per_channel(x, mean, scale / jnp.sqrt(variance + call["epsilon"]), bias)
    return (x - mean) * gain + bias, *running


@implements("InstanceNormalization", "GroupNormalization")
def group_norm(call: Call, x: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    if x.size == 0:
        return x
    groups = _stashed(call, x).reshape(x.shape[0], call.attrs.get("num_groups", x.shape[1]), -1)
    scale, bias = _per_channel(x, scale, bias)
    return _standardized(groups, (2,), call["epsilon"]).reshape(x.shape) * scale + bias


@implements("LRN")
def local_response_norm(call: Call, x: Tensor) -> Tensor:
    size, rest = call["size"], x.ndim - 2
    padding = ((0, 0), ((size - 1) // 2, size // 2), *[(0, 0)] * rest)
    sums = jax.lax.reduce_window(x * x, 0.0, jax.lax.add, (1, size, *[1] * rest), (1,) * x.ndim, padding)
    return x / (call["bias"] + call["alpha"] / size * sums) ** call["beta"]


@implements("LpNormalization")
def lp_norm(call: Call, x: Tensor) -> Tensor:
    total = jnp.sum(jnp.abs(x) if call["p"] == 1 else x * x, call["axis"], keepdims=True)
    norm = total if call["p"] == 1 else jnp.sqrt(total)
    return jnp.where(norm == 0, 0, x / norm)


@implements("MeanVarianceNormalization")
def mean_variance_norm(call: Call, x: Tensor) -> Tensor:
    axes = call["axes"] or None
    return (x - jnp.mean(x, axes, keepdims=True)) / (jnp.std(x, axes, keepdims=True) + call["epsilon"])
