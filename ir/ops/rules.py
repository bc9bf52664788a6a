"""Small rules that many ops' inference shares."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from typing import Any

import numpy as np

from npulab.ir import dims
from npulab.ir.core import dtypes
from npulab.ir.core.dtypes import Array, DType
from npulab.ir.core.graph import Value
from npulab.ir.core.limits import MAX_RANK
from npulab.ir.core.types import MAX_CARRIED, TensorType
from npulab.ir.dims import Dim, Shape
from npulab.support.errors import ShapeError


def require(condition: object, message: str) -> None:
    if not condition:
        raise ShapeError(message)


def require_choice(attribute: str, given: object, choices: Sequence[object]) -> None:
    if given not in choices:
        raise ShapeError(f"{attribute} must be one of {', '.join(map(repr, choices))}, not {given!r}")


def require_scalar(*values: Value | None) -> None:
    """Each present value has one element, whatever its rank."""
    for value in values:
        if value and any(conflict(size, 1) for size in value.shape or ()):
            raise ShapeError(f"{value.name!r} must be a scalar, not {value.type}")


def require_same(value: Value | None, shape: Shape | None) -> None:
    """The value, if it is present, could have this shape."""
    if value is None or value.shape is None or shape is None:
        return
    if len(value.shape) != len(shape) or any(map(conflict, value.shape, shape)):
        raise ShapeError(f"{value.name!r} must have the shape {dims.spell(shape)}, not {dims.spell(value.shape)}")


def common_dtype(*values: Value | None, among: Collection[DType] = dtypes.CODES) -> DType:
    """The one dtype that the present values share."""
    found = list(dict.fromkeys(value.dtype for value in values if value is not None))
    require(found, "it needs at least one input")
    if len(found) > 1:
        raise ShapeError(f"its inputs mix {' and '.join(dtype.name for dtype in found)}")
    if found[0] not in among:
        raise ShapeError(f"it does not take {found[0].name}")
    return found[0]


def like(x: Value, dtype: DType | None = None) -> TensorType:
    return TensorType(x.dtype if dtype is None else dtype, x.shape, x.type.format)


def unknown_dims(rank: int | None) -> Shape | None:
    return None if rank is None else (None,) * rank


def normal_axis(axis: int, rank: int) -> int:
    require(-rank <= axis < rank, f"axis {axis} is out of range for rank {rank}")
    return axis % rank


def normal_axes(axes: Iterable[int], rank: int) -> tuple[int, ...]:
    result = tuple(normal_axis(axis, rank) for axis in axes)
    require(len(set(result)) == len(result), f"the axes {list(result)} repeat")
    return result


def axis_set(axes: Iterable[int], rank: int) -> tuple[int, ...]:
    """Like `normal_axes`, for the ops that let an axis repeat."""
    return tuple(dict.fromkeys(normal_axis(axis, rank) for axis in axes))


def with_dim(shape: Shape, axis: int, size: Dim) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def conflict(a: Dim, b: Dim) -> bool:
    return type(a) is int and type(b) is int and a != b


def same_dim(a: Dim, b: Dim, message: str) -> Dim:
    """The better known of two sizes that must be equal."""
    require(not conflict(a, b), message)
    return b if a is None or isinstance(b, int) else a


def broadcast(*shapes: Shape | None) -> Shape | None:
    """NumPy's two-way broadcast."""
    ranked = [shape for shape in shapes if shape is not None]
    result: list[Dim] = [1] * max(map(len, ranked), default=0)
    for shape in ranked:
        for axis, b in enumerate(shape, len(result) - len(shape)):
            a = result[axis]
            if conflict(a, b) and 1 not in (a, b):
                raise ShapeError(f"the shapes {' and '.join(map(dims.spell, shapes))} do not broadcast")
            if a is None or b is None:
                result[axis] = next((size for size in (a, b) if isinstance(size, int) and size != 1), None)
            else:
                result[axis] = dims.stretched(a, b)
    return tuple(result) if len(ranked) == len(shapes) else None


def require_stretches(shape: Shape | None, target: Shape | None) -> None:
    """One-way broadcast: the shape must grow into the target, and the target stay as it is."""
    if shape is None or target is None:
        return
    if len(shape) > len(target) or any(a != 1 and conflict(a, b) for a, b in zip(shape[::-1], target[::-1])):
        raise ShapeError(f"the shape {dims.spell(shape)} does not broadcast to {dims.spell(target)}")


def size_list(value: Value) -> Shape | None:
    """The entries of an int32 or int64 list as far as they are known; None if even its length is not."""
    require(value.dtype in dtypes.INDICES, f"{value.name!r} must be int32 or int64, not {value.dtype.name}")
    require(value.rank in (None, 0, 1), f"{value.name!r} must be a list, not {value.type}")
    if value.elements is not None:
        return value.elements
    if value.data is not None:
        return tuple(value.data.tolist())
    return unknown_dims(value.type.size) if value.type.is_static and value.type.size <= 2 * MAX_RANK else None


def int_list(value: Value) -> tuple[int, ...] | None:
    """The entries of an int32 or int64 list, if all are known numbers."""
    entries = size_list(value)
    if entries is None or not all(type(entry) is int for entry in entries):
        return None
    return entries  # type: ignore[return-value]


def carried(value: Value) -> Array | None:
    """A small tensor's contents as an array of objects, with None for each unknown element."""
    if not value.type.is_static or value.type.size > MAX_CARRIED:
        return None
    array = np.empty(value.type.size, object)
    if value.elements is not None:
        array[:] = value.elements
    return array.reshape(value.type.static_shape)


def carrying(dtype: DType, shape: Sequence[Dim] | None, contents: Any) -> TensorType:
    """A type that carries the given contents (any array of objects, or None), where they are worth keeping."""
    result = TensorType(dtype, shape)
    if contents is None or not result.is_static or result.size > MAX_CARRIED:
        return result
    elements = np.asarray(contents, object).ravel().tolist()
    if elements and all(element is None for element in elements):
        return result
    return TensorType(dtype, shape, elements=[dims.as_dim(e) if isinstance(e, dims.SymDim) else e for e in elements])
