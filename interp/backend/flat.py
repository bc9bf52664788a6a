"""Runs elementwise functions and reductions on chunks of fixed sizes, so that one compile serves all small shapes."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from functools import lru_cache

import numpy as np

from npulab.interp.backend.implementation import Call, Function, as_computed, computed_dtype, unguarded
from npulab.interp.backend.xla import executable, on_xla
from npulab.ir import Array, DType, TensorType
from npulab.ir.core.dtypes import aligned_empty

# A tensor of this many elements is worth a program for its own shape.
LARGE = 2**15
_CHUNK = 2**12
_ROW_CHUNK = 2**14
_LEAST_WIDTH = 16


def run_flat(call: Call, operands: Sequence[Array | None]) -> tuple[Array, ...]:
    return (in_chunks(unguarded, _for_any_shape(call), list(map(as_computed, operands)), call.shape, call.dtype),)


@lru_cache(maxsize=4096)
def _for_any_shape(call: Call) -> Call:
    return Call(call.op, call.attrs, (TensorType(computed_dtype(call.dtype), None),), {}, wide=False)


def in_chunks(
    function: Function, static: Hashable, operands: Sequence[Array | None], shape: tuple[int, ...], dtype: DType
) -> Array:
    """An elementwise `function(static, *operands)`, with the operands broadcast to the shape."""
    size = math.prod(shape)
    if size == 0:
        return np.empty(shape, dtype)
    if size >= LARGE:
        # Now the copies would cost more than a program for this size. Shapes that need no broadcast share one.
        if all(each is None or each.size in (1, size) for each in operands):
            operands = [None if each is None else each.reshape(-1) for each in operands]
        return on_xla(function, static, *operands)[0].astype(dtype, copy=False).reshape(shape)
    compiled = executable(function, static, tuple(None if x is None else ((_CHUNK,), x.dtype) for x in operands))
    count = -(-size // _CHUNK)
    columns = [[None] * count if each is None else _chunks(each, shape, size, count) for each in operands]
    parts = [compiled(*arguments)[0] for arguments in zip(*columns)]
    whole = np.asarray(parts[0]) if count == 1 else np.concatenate([np.asarray(part) for part in parts])
    return whole[:size].astype(dtype).reshape(shape)


def _chunks(operand: Array, shape: tuple[int, ...], size: int, count: int) -> Array:
    chunks = np.empty((count, _CHUNK), operand.dtype)
    flat = chunks.reshape(-1)
    flat[:size].reshape(shape)[...] = operand
    flat[size:] = flat[0]
    return chunks


def in_rows(function: Function, static: Hashable, rows: Array, neutral: Array, dtype: DType) -> Array:
    """One result for each row of a matrix, from a function that `neutral` at the end of a row does not sway."""
    count, width = rows.shape[0], _LEAST_WIDTH
    while width < rows.shape[1]:
        width *= 4
    height = max(_ROW_CHUNK // width, 1)
    blocks = aligned_empty((-(-count // height), height, width), rows.dtype)
    blocks[...] = neutral
    blocks.reshape(-1, width)[:count, : rows.shape[1]] = rows
    compiled = executable(function, static, (((height, width), rows.dtype),))
    parts = [compiled(block)[0] for block in blocks]
    return np.concatenate([np.empty(0, dtype), *map(np.asarray, parts)])[:count]
