"""Runs the ops that read, change or stretch a shape. Inference has already found the result's shape."""

from __future__ import annotations

import math

import numpy as np

from npulab.interp.backend.implementation import Call, Tensor, implements, namespace


@implements("Shape", runs="host")
def shape_of(call: Call, x: Tensor) -> Tensor:
    return np.array(x.shape[call["start"] : call["end"]], np.int64)


@implements("Size", runs="host")
def size_of(call: Call, x: Tensor) -> Tensor:
    return np.array(math.prod(x.shape), np.int64)


@implements("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", runs="host")
def view(call: Call, x: Tensor, *_: Tensor) -> Tensor:
    return x.reshape(call.shape)


@implements("Expand", "BroadcastTo", runs="host")
def stretch(call: Call, x: Tensor, *_: Tensor) -> Tensor:
    shape = call.results[0].shape or ()
    # An unknown size in BroadcastTo's attribute can only be x's own, or 1 in a new leading place.
    padded = (1,) * (len(shape) - x.ndim) + x.shape
    return namespace(x).broadcast_to(x, [have if size is None else size for have, size in zip(padded, shape)])
