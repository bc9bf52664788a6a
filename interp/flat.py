"""Runs an elementwise kernel on chunks of a few fixed sizes, so that one compile serves every shape."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from npulab.interp.kernel import Call, apply, computed_dtype
from npulab.interp.xla import executable
from npulab.ir import Array, TensorType
from npulab.ir.dtypes import aligned_empty

_SMALL_CHUNK = 2**12
_LARGE_CHUNK = 2**16


def run_flat(call: Call, operands: Sequence[Array | None]) -> tuple[Array, ...]:
    result = aligned_empty(call.shape, call.dtype)
    if result.size == 0:
        return (result,)
    chunk = _SMALL_CHUNK if result.size <= 4 * _SMALL_CHUNK else _LARGE_CHUNK
    sources = [None if each is None else _flattened(each, call.shape) for each in operands]
    # Lanes past the end keep an earlier chunk's elements, and their results are dropped.
    buffers = [None if each is None else aligned_empty((chunk,), computed_dtype(each.dtype)) for each in sources]
    for source, buffer in zip(sources, buffers):
        if source is not None and buffer is not None:
            buffer[0 if source.size == 1 else min(result.size, chunk) :] = source[0]
    signature = tuple(None if buffer is None else (buffer.shape, buffer.dtype) for buffer in buffers)
    compiled = executable(apply, _for_any_shape(call), signature)
    flat = result.reshape(-1)
    for start in range(0, flat.size, chunk):
        count = min(chunk, flat.size - start)
        for source, buffer in zip(sources, buffers):
            if source is not None and buffer is not None and source.size > 1:
                buffer[:count] = source[start : start + count]
        flat[start : start + count] = np.asarray(compiled(*buffers)[0])[:count]
    return (result,)


def _flattened(operand: Array, shape: tuple[int, ...]) -> Array:
    return (operand if operand.size == 1 or operand.shape == shape else np.broadcast_to(operand, shape)).reshape(-1)


@lru_cache(maxsize=4096)
def _for_any_shape(call: Call) -> Call:
    return Call(call.op, call.attrs, (TensorType(computed_dtype(call.dtype), None),), {}, wide=False)
