"""Ops that read a shape, give the same elements another one, or stretch them to it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from npulab.ir import dims
from npulab.ir.core.definition import Ints, Trait, define
from npulab.ir.core.dtypes import INT64
from npulab.ir.core.graph import Value
from npulab.ir.core.types import MAX_CARRIED, TensorType
from npulab.ir.dims import Dim, Shape
from npulab.ir.ops.rules import (
    broadcast,
    carried,
    carrying,
    conflict,
    int_list,
    normal_axes,
    require,
    require_stretches,
    size_list,
    unknown_dims,
)
from npulab.support.errors import ShapeError

VIEW = Trait.VIEW | Trait.MOVEMENT


def _viewed(x: Value, shape: Sequence[Dim] | None) -> TensorType:
    return carrying(x.dtype, shape, x.elements)


def _stretched(x: Value, shape: Shape | None) -> TensorType:
    result = TensorType(x.dtype, shape)
    if not x.elements or not result.is_static or result.size > MAX_CARRIED:
        return result
    return carrying(x.dtype, shape, np.broadcast_to(carried(x), result.static_shape))  # type: ignore[arg-type]


def _if_size(entry: Dim) -> Dim:
    """A computed entry that may be negative could be a -1, so it says nothing."""
    return None if isinstance(entry, dims.SymDim) and not dims.at_least(entry, 0) else entry


@define("Shape", Trait.SHAPE_ONLY)
def shape_of(x: Value, *, start: int = 0, end: int | None = None) -> TensorType:
    if x.shape is None:
        return TensorType(INT64, (None,))
    sizes = x.shape[start:end]
    return carrying(INT64, (len(sizes),), sizes)


@define("Size", Trait.SHAPE_ONLY)
def size_of(x: Value) -> TensorType:
    return carrying(INT64, (), None if x.shape is None else [dims.product(x.shape)])


@define("Identity", VIEW)
def identity(x: Value) -> TensorType:
    return replace(x.type, origin=None)


@define("Reshape", VIEW, static=["shape"])
def reshape(x: Value, shape: Value, *, allowzero: int = 0) -> TensorType:
    target = size_list(shape)
    if target is None:
        return TensorType(x.dtype, None)
    refusal = f"cannot reshape {dims.spell(x.shape)} to {dims.spell(target)}"
    sizes = [_if_size(entry) for entry in target]
    require(sizes.count(-1) <= 1 and not any(isinstance(size, int) and size < -1 for size in sizes), refusal)
    for axis, size in enumerate(sizes):
        if size == 0 and not allowzero:
            require(x.shape is None or axis < len(x.shape), refusal)
            sizes[axis] = None if x.shape is None else x.shape[axis]
    count = None if x.shape is None else dims.product(x.shape)
    if -1 in sizes:
        axis = sizes.index(-1)
        rest = dims.product(sizes[:axis] + sizes[axis + 1 :])
        require(rest != 0, refusal)
        sizes[axis] = dims.known(lambda a, b: a // b, count, rest)
    require(not conflict(count, dims.product(sizes)), refusal)
    return _viewed(x, sizes)


@define("Flatten", VIEW)
def flatten(x: Value, *, axis: int = 1) -> TensorType:
    if x.shape is None:
        return TensorType(x.dtype, (None, None))
    require(abs(axis) <= len(x.shape), f"axis {axis} is out of range for rank {len(x.shape)}")
    return _viewed(x, (dims.product(x.shape[:axis]), dims.product(x.shape[axis:])))


@define("Squeeze", VIEW, static=["axes"])
def squeeze(x: Value, axes: Value | None = None) -> TensorType:
    if x.shape is None:
        return TensorType(x.dtype, None)
    chosen = () if axes is None else int_list(axes)
    if chosen is None:
        count = size_list(axes) if axes else None
        return TensorType(x.dtype, unknown_dims(len(x.shape) - len(count)) if count else None)
    if not chosen:
        # A symbolic size may be 1 when it runs, so even the rank is open.
        return _viewed(x, [size for size in x.shape if size != 1] if x.type.is_static else None)
    chosen = normal_axes(chosen, len(x.shape))
    if any(conflict(x.shape[axis], 1) for axis in chosen):
        raise ShapeError(f"cannot squeeze the axes {list(chosen)} of {dims.spell(x.shape)}")
    return _viewed(x, [size for axis, size in enumerate(x.shape) if axis not in chosen])


@define("Unsqueeze", VIEW, static=["axes"])
def unsqueeze(x: Value, axes: Value) -> TensorType:
    entries, chosen = size_list(axes), int_list(axes)
    if x.shape is None or entries is None:
        return TensorType(x.dtype, None)
    rank = len(x.shape) + len(entries)
    if chosen is None:
        return TensorType(x.dtype, unknown_dims(rank))
    new, old = normal_axes(chosen, rank), iter(x.shape)
    return _viewed(x, [1 if axis in new else next(old) for axis in range(rank)])


@define("Expand", Trait.MOVEMENT, static=["shape"])
def expand(x: Value, shape: Value) -> TensorType:
    return _stretched(x, broadcast(x.shape, size_list(shape)))


@define("BroadcastTo", Trait.MOVEMENT, static=["shape"], standard=False)
def broadcast_to(x: Value, shape: Value | None = None, *, _shape_values: Ints = ()) -> TensorType:
    """CANN's one-way broadcast. In the tensor -1 keeps x's size; in the attribute it is an unknown size."""
    try:
        target = _shape_values if shape is None else size_list(shape)
    except ShapeError as error:
        given = dims.spell(shape.elements) if shape and shape.elements else "a target"
        raise ShapeError(f"cannot broadcast {dims.spell(x.shape)} to {given}: {error}") from None
    if target is None:
        return TensorType(x.dtype, None)
    refusal = f"cannot broadcast {dims.spell(x.shape)} to {dims.spell(target)}"
    require(not any(isinstance(size, int) and size < -1 for size in target), f"{refusal}: a size is below -1")
    require((x.rank or 0) <= len(target), f"{refusal}: the target has the lower rank")
    have: Shape = (None,) * len(target) if x.shape is None else (1,) * (len(target) - len(x.shape)) + x.shape
    sizes: list[Dim] = []
    for size, wanted in zip(have, map(_if_size, target)):
        if wanted == -1:
            sizes.append(None if shape is None else size)
        else:
            sizes.append(size if wanted is None and conflict(size, 1) else wanted)
    try:
        require_stretches(x.shape, tuple(sizes))
    except ShapeError:
        raise ShapeError(f"{refusal}: only a size of 1 can grow") from None
    return _stretched(x, tuple(sizes))
