"""Runs elementwise functions and reductions on chunks of a few fixed sizes, so that one compile serves every shape."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from functools import lru_cache

import numpy as np

from npulab.interp.kernel import Call, Function, apply, as_computed, computed_dtype
from npulab.interp.xla import executable
from npulab.ir import Array, DType, TensorType
from npulab.ir.dtypes import aligned_empty

_SMALL_CHUNK = 2**12
_LARGE_CHUNK = 2**16
_ROW_CHUNK = 2**14
_LEAST_WIDTH = 16


def run_flat(call: Call, operands: Sequence[Array | None]) -> tuple[Array, ...]:
    return (in_chunks(apply, _for_any_shape(call), list(map(as_computed, operands)), call.shape, call.dtype),)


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
    chunk = _SMALL_CHUNK if size <= 4 * _SMALL_CHUNK else _LARGE_CHUNK
    compiled = executable(function, static, tuple(None if x is None else ((chunk,), x.dtype) for x in operands))
    starts = range(0, size, chunk)
    columns = [[None] * len(starts) if each is None else _chunks(each, shape, starts) for each in operands]
    # Every chunk is started before the first is read, so that copying overlaps with XLA's work.
    parts = [compiled(*arguments)[0] for arguments in zip(*columns)]
    if len(parts) == 1:
        return np.asarray(parts[0])[:size].astype(dtype, copy=2 * size < chunk).reshape(shape)
    result = aligned_empty((size,), dtype)
    for start, part in zip(starts, parts):
        result[start : start + chunk] = np.asarray(part)[: size - start]
    return result.reshape(shape)


def _chunks(operand: Array, shape: tuple[int, ...], starts: range) -> list[Array]:
    size, chunk = starts.stop, starts.step
    if operand.size == 1:
        filled = _buffer(chunk, operand.dtype)
        filled[:] = operand.reshape(())
        return [filled] * len(starts)
    whole: list[Array] = []
    if size >= chunk and operand.shape == shape and operand.flags.c_contiguous:
        flat = operand.reshape(-1)
        whole = [flat[start : start + chunk] for start in starts[: size // chunk]]
        operand, shape, size = flat[len(whole) * chunk :], (size % chunk,), size % chunk
    rest = _buffer((len(starts) - len(whole)) * chunk, operand.dtype)
    rest[:size].reshape(shape)[...] = operand
    rest[size:] = 1
    return [*whole, *rest.reshape(-1, chunk)]


def _buffer(size: int, dtype: DType) -> Array:
    # JAX copies an array that is not aligned, which for a small one is quicker than aligning it.
    return np.empty(size, dtype) if size <= _SMALL_CHUNK else aligned_empty((size,), dtype)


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
