"""Kernels of the matrix products."""

from __future__ import annotations

import jax.numpy as jnp

from npulab.interp.kernel import Call, Tensor, kernel


@kernel("MatMul")
def matmul(call: Call, a: Tensor, b: Tensor) -> Tensor:
    return jnp.matmul(a, b)


@kernel("Gemm")
def gemm(call: Call, a: Tensor, b: Tensor, c: Tensor = None) -> Tensor:
    product = jnp.matmul(a.T if call["transA"] else a, b.T if call["transB"] else b)
    product = product if call["alpha"] == 1 else product * call["alpha"]
    if c is None or call["beta"] == 0:
        return product
    return product + (c if call["beta"] == 1 else c * call["beta"])
