"""Ops that read or write the places that an index tensor names."""

from __future__ import annotations

from npulab.ir import dims
from npulab.ir.core.definition import Trait, define
from npulab.ir.core.dtypes import BOOL, INDICES, NUMBERS
from npulab.ir.core.graph import Value
from npulab.ir.core.types import TensorType
from npulab.ir.dims import Shape
from npulab.ir.ops.rules import (
    common_dtype,
    conflict,
    like,
    normal_axis,
    require,
    require_choice,
    require_same,
    require_scalar,
    with_dim,
)


def _require_element_indices(x: Value, indices: Value, axis: int) -> None:
    common_dtype(indices, among=INDICES)
    if x.shape is None or indices.shape is None:
        return
    axis = normal_axis(axis, len(x.shape))
    others = zip(with_dim(indices.shape, axis, None), x.shape)
    require(
        x.rank == indices.rank and not any(type(a) is int and type(b) is int and a > b for a, b in others),
        f"indices of {dims.spell(indices.shape)} do not fit {dims.spell(x.shape)} along axis {axis}",
    )


def _addressed_shape(x: Value, indices: Value, batch_dims: int) -> Shape | None:
    """The shape of the slices of x that the tuples in the last axis of `indices` name."""
    common_dtype(indices, among=INDICES)
    if x.shape is None or indices.shape is None:
        return None
    refusal = f"indices of {dims.spell(indices.shape)} do not fit {dims.spell(x.shape)}"
    require(0 <= batch_dims < min(len(x.shape), len(indices.shape)), refusal)
    require(not any(map(conflict, x.shape[:batch_dims], indices.shape)), refusal)
    if not isinstance(depth := indices.shape[-1], int):
        return None
    require(batch_dims + depth <= len(x.shape), refusal)
    return indices.shape[:-1] + x.shape[batch_dims + depth :]


def _scattered(x: Value, updates: Value, reduction: str) -> TensorType:
    require_choice("reduction", reduction, ("none", "add", "mul", "max", "min", "mean"))
    require(reduction != "mean" or x.dtype != BOOL, "it cannot take the mean of bool")
    return like(x, common_dtype(x, updates))


@define("GatherElements", Trait.MOVEMENT)
def gather_elements(x: Value, indices: Value, *, axis: int = 0) -> TensorType:
    _require_element_indices(x, indices, axis)
    return TensorType(x.dtype, indices.shape)


@define("GatherND", Trait.MOVEMENT)
def gather_nd(x: Value, indices: Value, *, batch_dims: int = 0) -> TensorType:
    return TensorType(x.dtype, _addressed_shape(x, indices, batch_dims))


@define("ScatterElements")
def scatter_elements(x: Value, indices: Value, updates: Value, *, axis: int = 0, reduction: str = "none") -> TensorType:
    _require_element_indices(x, indices, axis)
    require_same(updates, indices.shape)
    return _scattered(x, updates, reduction)


@define("ScatterND")
def scatter_nd(x: Value, indices: Value, updates: Value, *, reduction: str = "none") -> TensorType:
    require_same(updates, _addressed_shape(x, indices, 0))
    return _scattered(x, updates, reduction)


@define("TensorScatter", Trait.MOVEMENT)
def tensor_scatter(
    cache: Value, update: Value, write_indices: Value | None = None, *, axis: int = -2, mode: str = "linear"
) -> TensorType:
    require_choice("mode", mode, ("linear", "circular"))
    if cache.shape is not None:
        axis = normal_axis(axis, len(cache.shape))
        require(axis > 0, "the axis must not be the batch's")
        require_same(update, with_dim(cache.shape, axis, None))
        require_same(write_indices, cache.shape[:1])
    if write_indices:
        common_dtype(write_indices, among=INDICES)
    return like(cache, common_dtype(cache, update))


@define("ReverseSequence", Trait.MOVEMENT)
def reverse_sequence(x: Value, sequence_lens: Value, *, batch_axis: int = 1, time_axis: int = 0) -> TensorType:
    require({batch_axis, time_axis} == {0, 1}, "batch_axis and time_axis must be 0 and 1, in either order")
    common_dtype(sequence_lens, among=INDICES)
    if x.shape is not None:
        require(len(x.shape) >= 2, f"it needs a rank of 2 or more, not {x.type}")
        require_same(sequence_lens, (x.shape[batch_axis],))
    return like(x)


@define("OneHot", Trait.DISCONTINUOUS, static=["depth"])
def one_hot(indices: Value, depth: Value, values: Value, *, axis: int = -1) -> TensorType:
    for operand in (indices, depth):
        common_dtype(operand, among=NUMBERS)
    require_scalar(depth)
    require_same(values, (2,))
    if indices.shape is None:
        return TensorType(values.dtype, None)
    size = depth.elements[0] if depth.elements else None
    require(not isinstance(size, int | float) or 1 <= size < 2**63, f"the depth must be positive, not {size}")
    axis = normal_axis(axis, len(indices.shape) + 1)
    size = int(size) if isinstance(size, float) else size
    return TensorType(values.dtype, (*indices.shape[:axis], size, *indices.shape[axis:]))
