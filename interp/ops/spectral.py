"""Runs the Fourier transforms."""

from __future__ import annotations

import jax.numpy as jnp
import numpy as np
from jax import lax

from npulab.interp.backend.implementation import Call, Function, Tensor, implements
from npulab.ir import Array
from npulab.support.errors import ExecutionError


def _numbers(x: Tensor) -> Tensor:
    return x[..., 0] if x.shape[-1] == 1 else lax.complex(x[..., 0], x[..., 1])


def _parts(z: Tensor) -> Tensor:
    return jnp.stack([z.real, z.imag], -1) if jnp.iscomplexobj(z) else z[..., None]


def _two_sided(z: Tensor, length: int | None = None, axis: int = -1) -> Tensor:
    """A real signal's upper half mirrors its lower half. Copying it keeps that exact, and saves half of the work."""
    if jnp.iscomplexobj(z):
        return jnp.fft.fft(z, length, axis)
    lower = jnp.fft.rfft(z, length, axis)
    upper = lax.slice_in_dim(lower, 1, ((length or z.shape[axis]) + 1) // 2, axis=axis)
    return jnp.concatenate([lower, jnp.flip(upper, axis).conj()], axis)


@implements("DFT")
def dft(call: Call, x: Tensor, length: Array | None = None, axis: Array | None = None) -> Tensor:
    transform: Function
    if call["onesided"]:
        transform = jnp.fft.irfft if call["inverse"] else jnp.fft.rfft
    else:
        transform = jnp.fft.ifft if call["inverse"] else _two_sided
    chosen = (-2 if axis is None else axis.item()) % x.ndim
    return _parts(transform(_numbers(x), None if length is None else length.item(), chosen))


@implements("STFT")
def stft(call: Call, x: Tensor, step: Array, window: Tensor = None, length: Array | None = None) -> Tensor:
    size = length.item() if length is not None else x.shape[1] if window is None else len(window)
    frames = jnp.take(_numbers(x), np.arange(call.shape[1])[:, None] * step.item() + np.arange(size), 1, mode="clip")
    return _parts((jnp.fft.rfft if call["onesided"] else _two_sided)(frames if window is None else frames * window))


@implements("MelWeightMatrix", runs="host")
def mel_weights(call: Call, *operands: Array) -> Array:
    bins, length, rate, *edges = (operand.item() for operand in operands)
    # The mel scale is a multiple of this logarithm, so even steps in one are even steps in the other.
    low, high = np.log1p(np.array(edges) / 700)
    corners = (length + 1) * 700 * np.expm1(np.linspace(low, high, bins + 2, endpoint=False)) // rate
    if not (corners.min() >= 0 and corners.max() < call.shape[0]):
        raise ExecutionError(f"the band from {edges[0]} to {edges[1]} Hz lies outside the spectrum")
    rows, left, peak, right = np.arange(call.shape[0])[:, None], corners[:-2], corners[1:-1], corners[2:]
    rising, falling = (rows - left) / np.maximum(peak - left, 1), (right - rows) / np.maximum(right - peak, 1)
    return np.where(rows == peak, 1, np.maximum(np.where(rows < peak, rising, falling), 0))
