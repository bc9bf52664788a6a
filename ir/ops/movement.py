"""Ops that rearrange, join and cut tensors."""

from __future__ import annotations

import numpy as np

from npulab.ir import dims
from npulab.ir.core.definition import Ints, Trait, define
from npulab.ir.core.dtypes import INDICES
from npulab.ir.core.graph import Value
from npulab.ir.core.types import MAX_CARRIED, TensorType
from npulab.ir.dims import Dim, Known
from npulab.ir.ops.rules import (
    carried,
    carrying,
    common_dtype,
    conflict,
    int_list,
    like,
    normal_axes,
    normal_axis,
    require,
    require_choice,
    require_same,
    require_scalar,
    same_dim,
    size_list,
    unknown_dims,
    with_dim,
)


@define("Transpose", Trait.MOVEMENT)
def transpose(x: Value, *, perm: Ints | None = None) -> TensorType:
    if x.shape is None:
        return TensorType(x.dtype, None if perm is None else unknown_dims(len(perm)))
    order = range(len(x.shape))[::-1] if perm is None else perm
    require(sorted(order) == list(range(len(x.shape))), f"{list(order)} does not permute {dims.spell(x.shape)}")
    contents = carried(x)
    return carrying(x.dtype, [x.shape[axis] for axis in order], None if contents is None else contents.transpose(order))


@define("Concat", Trait.MOVEMENT)
def concat(*inputs: Value, axis: int) -> TensorType:
    dtype = common_dtype(*inputs)
    shapes = [value.shape for value in inputs if value.shape is not None]
    if not shapes:
        return TensorType(dtype, None)
    refusal = f"cannot join {', '.join(map(dims.spell, shapes[:8]))} along axis {axis}"
    axis = normal_axis(axis, len(shapes[0]))
    common = with_dim(shapes[0], axis, None)
    for shape in shapes[1:]:
        require(len(shape) == len(common), refusal)
        common = tuple(same_dim(a, b, refusal) for a, b in zip(common, with_dim(shape, axis, None)))
    length = dims.total(None if value.shape is None else value.shape[axis] for value in inputs)
    pieces = [piece for piece in map(carried, inputs) if piece is not None]
    contents = np.concatenate(pieces, axis) if len(pieces) == len(inputs) else None
    return carrying(dtype, with_dim(common, axis, length), contents)


@define("Split", Trait.MOVEMENT, static=["split"], outputs=None)
def split(x: Value, split: Value | None = None, *, axis: int = 0, num_outputs: int | None = None) -> list[TensorType]:
    whole = None if x.shape is None else x.shape[normal_axis(axis, len(x.shape))]
    sizes = None if split is None else size_list(split)
    if sizes is None:
        require(num_outputs and num_outputs > 0, "it needs a list of sizes, or num_outputs")
        count = num_outputs or 1
        piece = None if split else dims.known(dims.ceildiv, whole, count)
        sizes = (piece,) * (count - 1) + (dims.known(lambda n, p: n - p * (count - 1), whole, piece),)
    require(not conflict(dims.total(sizes), whole), f"the sizes {dims.spell(sizes)} do not add up to {whole}")
    if x.shape is None:
        return [TensorType(x.dtype, None)] * len(sizes)
    types = [TensorType(x.dtype, with_dim(x.shape, axis % len(x.shape), size)) for size in sizes]
    contents = carried(x)
    if contents is None or not all(piece.is_static for piece in types):
        return types
    parts = np.split(contents, np.cumsum([piece.static_shape[axis] for piece in types])[:-1], axis)
    return [carrying(x.dtype, piece.shape, part) for piece, part in zip(types, parts)]


def slice_of(size: int, start: int, end: int, step: int) -> slice:
    """ONNX's bounds as a Python slice. The two differ where a backward slice starts before the axis."""
    return slice(max(start, -size) if step < 0 else start, _end(end, step), step)


def _end(end: Known, step: int) -> Known:
    """onnxruntime reads the largest int32 or int64 as "to the end" in either direction."""
    return -dims.LARGEST_SIZE - 2 if step < 0 and end in (2**31 - 1, 2**63 - 1) else end


def _position(index: Known, size: Known, low: int, high: Known) -> Dim:
    """Where a slice bound falls on an axis, once it is wrapped and clamped."""
    if isinstance(index, int) and abs(index) >= dims.LARGEST_SIZE:
        return high if index > 0 else dims.minimum(low, high)
    if dims.at_least(index, 0):
        return dims.minimum(index, high)
    return dims.minimum(dims.maximum(index + size, low), high) if dims.at_least(-1, index) else None


def _slice_length(size: Known, start: Known, end: Known, step: Known) -> Dim:
    if not isinstance(step, int):
        return None
    if isinstance(size, int) and isinstance(start, int) and isinstance(end, int):
        return len(range(size)[slice_of(size, start, end, step)])
    if step > 0:
        first, last = _position(start, size, 0, size), _position(end, size, 0, size)
    else:
        last, first = _position(start, size, 0, size - 1), _position(_end(end, step), size, -1, size - 1)
    return dims.known(lambda a, b: dims.ceildiv(dims.maximum(b - a, 0), abs(step)), first, last)


@define("Slice", Trait.MOVEMENT, static=["starts", "ends", "axes", "steps"])
def slice_(x: Value, starts: Value, ends: Value, axes: Value | None = None, steps: Value | None = None) -> TensorType:
    first, last = size_list(starts), size_list(ends)
    if x.shape is None or first is None or last is None:
        return TensorType(x.dtype, unknown_dims(x.rank))
    chosen = range(len(first)) if axes is None else int_list(axes)
    strides = (1,) * len(first) if steps is None else size_list(steps)
    if chosen is None or strides is None:
        return TensorType(x.dtype, unknown_dims(x.rank))
    require(len(first) == len(last) == len(chosen) == len(strides), "starts, ends, axes and steps differ in length")
    require(0 not in strides, "a step is 0")
    shape, contents = list(x.shape), carried(x)
    for axis, *bounds in zip(normal_axes(chosen, len(shape)), first, last, strides):
        if contents is not None and all(type(bound) is int for bound in bounds):
            window = slice_of(contents.shape[axis], *bounds)  # type: ignore[arg-type]
            contents = contents.take(np.arange(contents.shape[axis])[window], axis)
        else:
            contents = None
        shape[axis] = dims.known(_slice_length, shape[axis], *bounds)
    return carrying(x.dtype, shape, contents)


@define("Gather", Trait.MOVEMENT)
def gather(x: Value, indices: Value, *, axis: int = 0) -> TensorType:
    require(indices.dtype in INDICES, f"indices must be int32 or int64, not {indices.dtype.name}")
    if x.shape is None or indices.shape is None:
        return TensorType(x.dtype, None)
    axis = normal_axis(axis, len(x.shape))
    shape = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
    contents, chosen = carried(x), indices.elements
    if contents is None or not chosen:
        return TensorType(x.dtype, shape)
    size = contents.shape[axis]
    in_range = all(type(index) is int and -size <= index < size for index in chosen)
    return carrying(x.dtype, shape, np.take(contents, chosen, axis) if in_range else None)


@define("Pad", Trait.MOVEMENT, static=["pads", "axes"])
def pad(
    x: Value, pads: Value, constant_value: Value | None = None, axes: Value | None = None, *, mode: str = "constant"
) -> TensorType:
    require_choice("mode", mode, ("constant", "reflect", "edge", "wrap"))
    require_scalar(constant_value)
    dtype, amounts = common_dtype(x, constant_value), size_list(pads)
    chosen = range(x.rank or 0) if axes is None else int_list(axes)
    if x.shape is None or amounts is None or chosen is None:
        return TensorType(dtype, unknown_dims(x.rank))
    require(len(amounts) == 2 * len(chosen), f"{len(chosen)} axes need {2 * len(chosen)} pads, not {len(amounts)}")
    shape = list(x.shape)
    for axis, before, after in zip(normal_axes(chosen, len(shape)), amounts, amounts[len(chosen) :]):
        shape[axis] = dims.total([before, shape[axis], after])
    return TensorType(dtype, shape, x.type.format)


@define("Tile", Trait.MOVEMENT, static=["repeats"])
def tile(x: Value, repeats: Value) -> TensorType:
    counts = size_list(repeats)
    if x.shape is None or counts is None:
        return TensorType(x.dtype, unknown_dims(x.rank if counts is None else len(counts)))
    require(
        len(counts) == len(x.shape) and not any(isinstance(count, int) and count < 0 for count in counts),
        f"cannot repeat {dims.spell(x.shape)} by {dims.spell(counts)}",
    )
    result = TensorType(x.dtype, map(dims.product, zip(x.shape, counts)))
    if x.elements and result.is_static and 0 < result.size <= MAX_CARRIED:
        return carrying(x.dtype, result.shape, np.tile(carried(x), counts))  # type: ignore[arg-type]
    return result


@define("Trilu", Trait.MOVEMENT)
def triangle(x: Value, k: Value | None = None, *, upper: int = 1) -> TensorType:
    require(x.rank is None or x.rank >= 2, f"it takes matrices, not {x.type}")
    require(k is None or k.dtype in INDICES, "k must be int32 or int64")
    require_scalar(k)
    return like(x)


def _image(x: Value, blocksize: int, mode: str) -> dims.Shape:
    require_choice("mode", mode, ("DCR", "CRD"))
    require(blocksize > 0, "blocksize must be positive")
    require_same(x, (None,) * 4)
    return x.shape or (None,) * 4


def _divided(size: Dim, parts: int) -> Dim:
    require(not isinstance(size, int) or size % parts == 0, f"the size {size} is not a multiple of {parts}")
    return None if size is None else size // parts


@define("DepthToSpace", Trait.MOVEMENT)
def depth_to_space(x: Value, *, blocksize: int, mode: str = "DCR") -> TensorType:
    batch, channels, *sides = _image(x, blocksize, mode)
    return TensorType(
        x.dtype, (batch, _divided(channels, blocksize**2), *(dims.product([n, blocksize]) for n in sides))
    )


@define("SpaceToDepth", Trait.MOVEMENT)
def space_to_depth(x: Value, *, blocksize: int, mode: str = "DCR") -> TensorType:
    batch, channels, *sides = _image(x, blocksize, mode)
    return TensorType(
        x.dtype, (batch, dims.product([channels, blocksize**2]), *(_divided(n, blocksize) for n in sides))
    )
