"""Runs Einsum and the determinant."""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jax import lax

from npulab.interp.backend.implementation import Call, Tensor, implements
from npulab.ir.ops.algebra import einsum_terms


@implements("Einsum")
def einsum(call: Call, *operands: Tensor) -> Tensor:
    terms, result = einsum_terms(call["equation"])
    return jnp.einsum(f"{','.join(terms)}->{result}", *operands)


def _eliminate_column(column: Tensor, state: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    matrix, product = state
    rows = jnp.arange(len(matrix))
    best = jnp.argmax(jnp.where(rows >= column, jnp.abs(matrix[:, column]), -1))
    matrix = matrix[rows.at[column].set(best).at[best].set(column)]
    pivot = matrix[column, column]
    factors = jnp.where(rows > column, matrix[:, column] / jnp.where(pivot == 0, 1, pivot), 0)
    return matrix - jnp.outer(factors, matrix[column]), product * jnp.where(best == column, pivot, -pivot)


@jax.custom_jvp
def _determinant(matrix: Tensor) -> Tensor:
    # jnp.linalg.det calls LAPACK, which is set up only while tracing, so that program could not be cached on disk.
    return lax.fori_loop(0, len(matrix), _eliminate_column, (matrix, jnp.ones((), matrix.dtype)))[1]


def _cofactors(matrix: Tensor) -> Tensor:
    """The determinant's gradient. That of the elimination, like that of an inverse, fails for a singular matrix."""
    left, values, right = jnp.linalg.svd(matrix, full_matrices=False)
    others = jnp.where(jnp.eye(len(matrix), dtype=bool), 1, values).prod(1)
    return jnp.sign(_determinant(left @ right)) * (left * others) @ right


_determinant.defjvps(lambda tangent, _, matrix: jnp.sum(_cofactors(matrix) * tangent))


@implements("Det")
def determinant(call: Call, x: Tensor) -> Tensor:
    return jnp.vectorize(_determinant, signature="(n,n)->()")(x) if x.size else jnp.ones(call.shape, x.dtype)
