"""Runs the activations that take attributes, and of Dropout."""

from __future__ import annotations

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from npulab.interp.backend.implementation import Call, Function, Tensor, implements
from npulab.ir import Array
from npulab.ir.core import dtypes
from npulab.support.errors import UnsupportedError


def _elu(x: Tensor, alpha: float, width: float = 1) -> Tensor:
    # The branch that is not taken must stay finite, or it spoils the gradient.
    return jnp.where(x < 0, alpha * jnp.expm1(jnp.minimum(x, 0) / width), x)


def _plain_zero(x: Tensor) -> Tensor:
    """Turn -0 into 0, as onnxruntime's Celu and Selu do."""
    return jnp.where(x < 0, x, jnp.abs(x))


def _gelu(x: Tensor, approximate: str) -> Tensor:
    if approximate == "tanh":
        # (1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel for a negative x.
        return x * jax.nn.sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x * x * x))
    return 0.5 * x * (1 + lax.erf(x * math.sqrt(0.5)))


def _shrink(x: Tensor, bias: float, lambd: float) -> Tensor:
    real = x if x.dtype in dtypes.FLOATS else x.astype(jnp.float64)
    return jnp.where(real < -lambd, real + bias, jnp.where(real > lambd, real - bias, 0))


# Each takes the operands, and the op's attributes by name.
ACTIVATIONS: dict[str, Function] = {
    "Celu": lambda x, alpha: _elu(_plain_zero(x), alpha, alpha),
    "Elu": _elu,
    "Gelu": _gelu,
    "HardSigmoid": lambda x, alpha, beta: jnp.clip(alpha * x + beta, 0, 1),
    "LeakyRelu": lambda x, alpha: jnp.where(x < 0, alpha * x, x),
    "PRelu": lambda x, slope: jnp.where(x < 0, x * slope, x),
    "Selu": lambda x, alpha, gamma: gamma * _elu(_plain_zero(x), alpha),
    "Shrink": _shrink,
    "Swish": lambda x, alpha: x * jax.nn.sigmoid(alpha * x),
    "ThresholdedRelu": lambda x, alpha: jnp.where(x > alpha, x, 0),
}


@implements(*ACTIVATIONS, runs="flat")
def activation(call: Call, *operands: Tensor) -> Tensor:
    return ACTIVATIONS[call.op](*operands, **call.attrs)


@implements("Dropout", runs="host")
def dropout(call: Call, x: Tensor, ratio: Array | None = None, training: Array | None = None) -> Tensor:
    if training is not None and training.any() and (ratio is None or ratio.any()):
        raise UnsupportedError("Dropout in training mode, which is random")
    return x, np.broadcast_to(True, x.shape)
