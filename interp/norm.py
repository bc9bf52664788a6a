"""Kernels of Softmax and the norms."""

from __future__ import annotations

import jax
import jax.numpy as jnp

from npulab.interp.kernel import Call, Tensor, kernel


@kernel("Softmax")
def softmax(call: Call, x: Tensor) -> Tensor:
    return jax.nn.softmax(x, call["axis"])


@kernel("LogSoftmax")
def log_softmax(call: Call, x: Tensor) -> Tensor:
    return jax.nn.log_softmax(x, call["axis"])


def _trailing_mean(call: Call, x: Tensor) -> Tensor:
    return jnp.mean(x, tuple(range(call["axis"] % x.ndim, x.ndim)), keepdims=True)


@kernel("LayerNormalization")
def layer_norm(call: Call, x: Tensor, scale: Tensor, bias: Tensor = None) -> Tensor:
    mean = _trailing_mean(call, x)
    centred = x - mean
    deviation = jnp.sqrt(_trailing_mean(call, centred * centred) + call["epsilon"])
    scaled = centred / deviation * scale
    return scaled if bias is None else scaled + bias, mean, 1 / deviation


@kernel("RMSNormalization")
def rms_norm(call: Call, x: Tensor, scale: Tensor) -> Tensor:
    return x / jnp.sqrt(_trailing_mean(call, x * x) + call["epsilon"]) * scale
