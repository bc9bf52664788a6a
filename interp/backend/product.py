"""Step mode's matrix product. Small ones are padded with zeros to a few sizes, so that they share compiles."""

from __future__ import annotations

import math

import jax.numpy as jnp
import numpy as np

from npulab.interp.backend.flat import LARGE
from npulab.interp.backend.implementation import Tensor
from npulab.interp.backend.xla import on_xla
from npulab.ir import Array
from npulab.ir.core.dtypes import aligned_empty

_SIDES = 32, 128, 512
# In multiply-adds: what one call is filled up to, and the most that a padded product may cost in all.
_A_CALL = 2**18
_MOST_PADDED = 2**24
ROW_MULTIPLE = 16


def _matmul(_: None, a: Tensor, b: Tensor) -> tuple[Tensor]:
    return (jnp.matmul(a, b),)


def product(a: Array, b: Array) -> Array:
    """`numpy.matmul` of two arrays of one dtype, on XLA."""
    if a.ndim == 1:
        return product(a[None], b).squeeze(-2 if b.ndim > 1 else -1)
    if b.ndim == 1:
        return product(a, b[:, None])[..., 0]
    batch = a.shape[:-2] if a.shape[:-2] == b.shape[:-2] else np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    shape = (*batch, a.shape[-2], b.shape[-1])
    if a.size == 0 or b.size == 0:
        return np.zeros(shape, a.dtype)
    if math.prod(b.shape[:-2]) == 1:
        return _stacked(a.reshape(1, -1, a.shape[-1]), b.reshape(1, *b.shape[-2:])).reshape(shape)
    a, b = (np.broadcast_to(x, (*batch, *x.shape[-2:])).reshape(-1, *x.shape[-2:]) for x in (a, b))
    return _stacked(a, b).reshape(shape)


def _stacked(a: Array, b: Array) -> Array:
    (count, rows, depth), columns = a.shape, b.shape[2]
    m, k, n = (next((side for side in _SIDES if side >= size), size) for size in (rows, depth, columns))
    if max(m, k, n) <= _SIDES[-1] and count * m * k * n <= _MOST_PADDED and count * rows * columns < LARGE:
        group = max(_A_CALL // (m * k * n), 1)
        calls = -(-count // group)
        a, b = _grown(a, (calls * group, m, k)), _grown(b, (calls * group, k, n))
        parts = [_multiply(a[at : at + group], b[at : at + group]) for at in range(0, count, group)]
        return np.concatenate([part[: count - call * group, :rows, :columns] for call, part in enumerate(parts)])
    # The right operand is mostly a weight, and is left in place. The rows follow the batch or the sequence.
    m = rows + -rows % ROW_MULTIPLE if count == 1 and rows % ROW_MULTIPLE and a.size < b.size else rows
    return _multiply(_grown(a, (count, m, depth)), b)[:, :rows]


def _multiply(a: Array, b: Array) -> Array:
    return on_xla(_matmul, None, a[0], b[0])[0][None] if len(a) == 1 else on_xla(_matmul, None, a, b)[0]


def _grown(x: Array, shape: tuple[int, ...]) -> Array:
    if x.shape == shape:
        return x
    grown = aligned_empty(shape, x.dtype)
    grown[...] = 0
    grown[tuple(map(slice, x.shape))] = x
    return grown
