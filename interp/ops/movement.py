"""Runs the ops that rearrange, join and cut tensors."""

from __future__ import annotations

import numpy as np

from npulab.interp.backend.guards import reject
from npulab.interp.backend.implementation import Call, Tensor, implements, namespace
from npulab.ir import Array
from npulab.ir.ops.movement import slice_of
from npulab.support.errors import ExecutionError


@implements("Transpose", runs="host")
def transpose(call: Call, x: Tensor) -> Tensor:
    return namespace(x).transpose(x, call["perm"])


@implements("Concat", runs="host")
def concat(call: Call, *pieces: Tensor) -> Tensor:
    return namespace(*pieces).concatenate(pieces, call["axis"])


@implements("Split", runs="host")
def split(call: Call, x: Tensor, *_: Tensor) -> Tensor:
    ends = np.cumsum([piece.static_shape[call["axis"]] for piece in call.results])
    return namespace(x).split(x, ends[:-1].tolist(), call["axis"])


@implements("Slice", runs="host")
def slice_(call: Call, x: Tensor, starts: Array, ends: Array, axes: Tensor = None, steps: Tensor = None) -> Tensor:
    window = [slice(None)] * x.ndim
    for index, (start, end) in enumerate(zip(starts.ravel().tolist(), ends.ravel().tolist())):
        axis = index if axes is None else int(axes.flat[index])
        window[axis] = slice_of(x.shape[axis], start, end, 1 if steps is None else int(steps.flat[index]))
    return x[tuple(window)]


def require_in_range(indices: Tensor, size: int) -> None:
    reject((indices < -size) | (indices >= size), f"index {{}} is out of range for an axis of size {size}", indices)


@implements("Gather", runs="host", guard=lambda call, x, indices: require_in_range(indices, x.shape[call["axis"]]))
def gather(call: Call, x: Tensor, indices: Tensor) -> Tensor:
    xp = namespace(x, indices)
    return xp.zeros(call.shape, x.dtype) if 0 in call.shape else xp.take(x, indices, call["axis"])


@implements("Pad", runs="host")
def pad(call: Call, x: Tensor, pads: Array, fill: Tensor = None, axes: Array | None = None) -> Tensor:
    xp = namespace(x, fill)
    amounts = np.zeros((x.ndim, 2), np.int64)
    amounts[slice(None) if axes is None else axes.ravel()] = pads.reshape(2, -1).T
    cuts, widths = np.maximum(-amounts, 0).tolist(), np.maximum(amounts, 0).tolist()
    kept = x[tuple(slice(before, max(size - after, 0)) for size, (before, after) in zip(x.shape, cuts))]
    fill = np.zeros((), x.dtype) if fill is None else fill.reshape(())
    if kept.size == 0:
        if call["mode"] != "constant" and 0 not in call.shape:
            raise ExecutionError(f"an empty tensor cannot be padded in mode {call['mode']!r}")
        return xp.full(call.shape, fill, x.dtype)
    if x.ndim == 0:
        return x
    return (
        xp.pad(kept, widths, constant_values=fill) if call["mode"] == "constant" else xp.pad(kept, widths, call["mode"])
    )


@implements("Tile", runs="host")
def tile(call: Call, x: Tensor, repeats: Array) -> Tensor:
    return namespace(x).tile(x, repeats.ravel().tolist())


@implements("Trilu", runs="host")
def triangle(call: Call, x: Tensor, k: Tensor = None) -> Tensor:
    rows, columns = np.indices(x.shape[-2:], sparse=True)
    diagonal = 0 if k is None else k.reshape(())
    kept = diagonal <= columns - rows if call["upper"] else diagonal >= columns - rows
    return namespace(x, k).where(kept, x, np.zeros((), x.dtype))


@implements("DepthToSpace", runs="host")
def depth_to_space(call: Call, x: Tensor) -> Tensor:
    batch, channels, block = *call.shape[:2], call["blocksize"]
    if call["mode"] == "DCR":
        return x.reshape(batch, block, block, channels, *x.shape[2:]).transpose(0, 3, 4, 1, 5, 2).reshape(call.shape)
    return x.reshape(batch, channels, block, block, *x.shape[2:]).transpose(0, 1, 4, 2, 5, 3).reshape(call.shape)


@implements("SpaceToDepth", runs="host")
def space_to_depth(call: Call, x: Tensor) -> Tensor:
    height, width, block = *call.shape[2:], call["blocksize"]
    order = (0, 3, 5, 1, 2, 4) if call["mode"] == "DCR" else (0, 1, 3, 5, 2, 4)
    return x.reshape(*x.shape[:2], height, block, width, block).transpose(order).reshape(call.shape)
