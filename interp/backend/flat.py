"""Runs elementwise functions and reductions on chunks of fixed sizes, so that one compile serves all shapes."""

from __future__ import annotations

import itertools
import math
import threading
from collections.abc import Hashable, Iterator, Sequence
from functools import lru_cache

import numpy as np

from npulab.interp.backend.implementation import Call, Function, as_computed, computed_dtype, unguarded
from npulab.interp.backend.xla import executable
from npulab.ir import Array, DType, TensorType
from npulab.ir.core.dtypes import aligned_empty

# A tensor of this many elements is worth a program for its own shape, where chunks will not do.
LARGE = 2**18
# A call on a large chunk costs about as much as four on small ones, and a compile as much as 1,000.
_SMALL_CHUNK, _LARGE_CHUNK, _MOST_SMALL_CHUNKS = 2**12, 2**16, 4
_ROW_CHUNK = 2**14
_LEAST_WIDTH = 16


def run_flat(call: Call, operands: Sequence[Array | None]) -> tuple[Array, ...]:
    return (in_chunks(unguarded, _for_any_shape(call), list(map(as_computed, operands)), call.shape, call.dtype),)


@lru_cache(maxsize=4096)
def _for_any_shape(call: Call) -> Call:
    return Call(call.op, call.attrs, (TensorType(computed_dtype(call.dtype), None),), {}, wide=False)


class _Scratch(threading.local):
    """Aligned chunks that calls share, which XLA reads in place. What an earlier call left pads a later one's."""

    def __init__(self) -> None:
        self._chunks: dict[tuple[int, int, DType], Array] = {}

    def holding(self, operand: Array, shape: tuple[int, ...], size: int, length: int, position: int) -> Array:
        if (chunk := self._chunks.get(key := (position, length, operand.dtype))) is None:
            chunk = self._chunks[key] = aligned_empty((length,), operand.dtype)
            chunk[...] = 1
        chunk[:size].reshape(shape)[...] = operand
        return chunk


_SCRATCH = _Scratch()


def in_chunks(
    function: Function, static: Hashable, operands: Sequence[Array | None], shape: tuple[int, ...], dtype: DType
) -> Array:
    """An elementwise `function(static, *operands)`, with the operands broadcast to the shape."""
    size = math.prod(shape)
    if size == 0:
        return np.empty(shape, dtype)
    length = _LARGE_CHUNK if size > _MOST_SMALL_CHUNKS * _SMALL_CHUNK else _SMALL_CHUNK
    compiled = executable(function, static, tuple([None if x is None else ((length,), x.dtype) for x in operands]))

    def on(parts: Sequence[Array | None], shape: tuple[int, ...], size: int) -> Array:
        chunks = [None if x is None else _SCRATCH.holding(x, shape, size, length, at) for at, x in enumerate(parts)]
        return np.asarray(compiled(*chunks)[0])[:size].reshape(shape)

    if size <= length:
        return on(operands, shape, size).astype(dtype)
    result = aligned_empty(shape, dtype)
    spread = [x if x is None or x.shape == shape else np.broadcast_to(x, shape) for x in operands]
    for index in _blocks(shape, length):
        block = result[index]
        block[...] = on([None if x is None else x[index] for x in spread], block.shape, block.size)
    return result


def _blocks(shape: tuple[int, ...], length: int) -> Iterator[tuple[int | slice, ...]]:
    """Indices that cut a larger tensor into blocks of no more elements than that."""
    axis = next(axis for axis in range(len(shape)) if math.prod(shape[axis + 1 :]) <= length)
    step = length // math.prod(shape[axis + 1 :])
    cuts = [slice(start, start + step) for start in range(0, shape[axis], step)]
    return itertools.product(*map(range, shape[:axis]), cuts)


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
