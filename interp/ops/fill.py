"""Runs the ops that make a tensor from a few scalars. All their operands are static, so none is traced."""

from __future__ import annotations

import numpy as np

from npulab.interp.backend.implementation import Call, Tensor, as_dtype, computed_dtype, implements
from npulab.ir import Array


@implements("ConstantOfShape", runs="host")
def constant_of_shape(call: Call, shape: Array) -> Array:
    fill = np.zeros(()) if call["value"] is None else call["value"].reshape(())
    return np.broadcast_to(as_dtype(fill, call.dtype), call.shape)


@implements("Range", runs="host")
def range_(call: Call, start: Array, limit: Array, delta: Array) -> Array:
    dtype = computed_dtype(call.dtype)
    result: Array = start.astype(dtype).ravel() + np.arange(*call.shape).astype(dtype) * delta.astype(dtype).ravel()
    return result


@implements("EyeLike", runs="host")
def eye_like(call: Call, x: Tensor) -> Array:
    return np.eye(call.shape[0], call.shape[1], call["k"], bool)
