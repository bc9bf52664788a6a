"""Runs the matrix products."""

from __future__ import annotations

import jax.numpy as jnp

from npulab.interp.backend.flat import in_chunks
from npulab.interp.backend.implementation import Call, Tensor, as_computed, implements
from npulab.interp.backend.product import product
from npulab.ir import Array


@implements("MatMul", step=lambda call, a, b: product(as_computed(a), as_computed(b)))
def matmul(call: Call, a: Tensor, b: Tensor) -> Tensor:
    return jnp.matmul(a, b)


def scaled_sum(factors: tuple[float, float], y: Tensor, c: Tensor = None) -> tuple[Tensor]:
    alpha, beta = factors
    y = y if alpha == 1 else y * alpha
    return (y if c is None or beta == 0 else y + (c if beta == 1 else c * beta),)


def _gemm_step(call: Call, a: Array, b: Array, c: Array | None = None) -> Array:
    y = product(as_computed(a.T if call["transA"] else a), as_computed(b.T if call["transB"] else b))
    if c is None and call["alpha"] == 1:
        return y
    return in_chunks(scaled_sum, (call["alpha"], call["beta"]), [y, as_computed(c)], call.shape, call.dtype)


@implements("Gemm", step=_gemm_step)
def gemm(call: Call, a: Tensor, b: Tensor, c: Tensor = None) -> Tensor:
    y = jnp.matmul(a.T if call["transA"] else a, b.T if call["transB"] else b)
    return scaled_sum((call["alpha"], call["beta"]), y, c)
