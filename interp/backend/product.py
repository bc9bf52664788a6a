"""Step mode's matrix product. Small ones are padded with zeros to a few sizes, so that they share compiles."""

from __future__ import annotations

import itertools
import math

import jax.numpy as jnp
import numpy as np

from npulab.interp.backend.implementation import Tensor
from npulab.interp.backend.xla import on_xla
from npulab.ir import Array
from npulab.ir.core.dtypes import aligned_empty

_SIDES = 32, 128, 512
# In multiply-adds: what one call is filled up to, and the most that a padded product may cost in all.
_A_CALL = 2**18
_MOST_PADDED = 2**26
_MOST_ROWS = 128
# Copying more elements than this costs more than a call.
_MOST_COPIED = 2**16
_SIDE_MULTIPLE = 16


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
    is_dear_to_pad = count == 1 and max(a.size, b.size) > _MOST_COPIED
    if not is_dear_to_pad and max(k, n) <= _SIDES[-1] and count * m * k * n <= _MOST_PADDED:
        return _in_blocks(a, b, min(m, _MOST_ROWS), k, n)
    # The larger operand is mostly a weight, and is left in place. The other follows the batch, sequence or image.
    if count == 1 and a.size < b.size:
        a = _grown(a, (1, rows + -rows % _SIDE_MULTIPLE, depth))
    elif count == 1 and columns > 1:
        b = _grown(b, (1, depth, columns + -columns % _SIDE_MULTIPLE))
    return _multiply(a, b)[:, :rows, :columns]


def _in_blocks(a: Array, b: Array, m: int, k: int, n: int) -> Array:
    (count, rows, _), columns = a.shape, b.shape[2]
    group = max(_A_CALL // (m * k * n), 1)
    a, b = _grown(a, (count + -count % group, rows + -rows % m, k)), _grown(b, (count + -count % group, k, n))
    result = np.empty((count, rows, columns), a.dtype)
    for at, row in itertools.product(range(0, count, group), range(0, rows, m)):
        block = _multiply(a[at : at + group, row : row + m], b[at : at + group])
        result[at : at + group, row : row + m] = block[: count - at, : rows - row, :columns]
    return result


def _multiply(a: Array, b: Array) -> Array:
    return on_xla(_matmul, None, a[0], b[0])[0][None] if len(a) == 1 else on_xla(_matmul, None, a, b)[0]


def _grown(x: Array, shape: tuple[int, ...]) -> Array:
    if x.shape == shape:
        return x
    grown = aligned_empty(shape, x.dtype)
    grown[...] = 0
    grown[tuple(map(slice, x.shape))] = x
    return grown
