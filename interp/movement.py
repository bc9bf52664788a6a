"""Kernels of the ops that rearrange, join and cut tensors."""

from __future__ import annotations

import numpy as np

from npulab.interp.kernel import Call, Tensor, kernel, namespace
from npulab.ir import Array, ExecutionError
from npulab.ir.ops.movement import slice_of


@kernel("Transpose", runs="host")
def transpose(call: Call, x: Tensor) -> Tensor:
    return namespace(x).transpose(x, call["perm"])


@kernel("Concat", runs="host")
def concat(call: Call, *pieces: Tensor) -> Tensor:
    return namespace(*pieces).concatenate(pieces, call["axis"])


@kernel("Split", runs="host")
def split(call: Call, x: Tensor, *_: Tensor) -> Tensor:
    ends = np.cumsum([piece.static_shape[call["axis"]] for piece in call.results])
    return namespace(x).split(x, ends[:-1].tolist(), call["axis"])


@kernel("Slice", runs="host")
def slice_(call: Call, x: Tensor, starts: Array, ends: Array, axes: Tensor = None, steps: Tensor = None) -> Tensor:
    window = [slice(None)] * x.ndim
    for index, (start, end) in enumerate(zip(starts.ravel().tolist(), ends.ravel().tolist())):
        axis = index if axes is None else int(axes.flat[index])
        window[axis] = slice_of(x.shape[axis], start, end, 1 if steps is None else int(steps.flat[index]))
    return x[tuple(window)]


def require_in_range(indices: Array, size: int) -> None:
    outside = (indices < -size) | (indices >= size)
    if outside.any():
        raise ExecutionError(f"index {indices[outside].flat[0]} is out of range for an axis of size {size}")


@kernel("Gather", runs="host", guard=lambda call, x, indices: require_in_range(indices, x.shape[call["axis"]]))
def gather(call: Call, x: Tensor, indices: Tensor) -> Tensor:
    xp = namespace(x, indices)
    return xp.zeros(call.shape, x.dtype) if 0 in call.shape else xp.take(x, indices, call["axis"])
