"""Reductions."""

from __future__ import annotations

from npulab.ir import dims
from npulab.ir.core.definition import Trait, define
from npulab.ir.core.dtypes import BOOL, INDICES, INT64, NUMBERS
from npulab.ir.core.graph import Value
from npulab.ir.core.types import TensorType
from npulab.ir.ops.rules import (
    axis_set,
    carrying,
    common_dtype,
    conflict,
    int_list,
    normal_axis,
    require,
)

REDUCTIONS = (
    *("ReduceSum", "ReduceMean", "ReduceProd", "ReduceMax", "ReduceMin"),
    *("ReduceL1", "ReduceL2", "ReduceSumSquare", "ReduceLogSum", "ReduceLogSumExp"),
)


def reduced_axes(rank: int, axes: tuple[int, ...], noop_with_empty_axes: int) -> tuple[int, ...]:
    return axis_set(axes if axes or noop_with_empty_axes else range(rank), rank)


def _without(shape: dims.Shape, axes: tuple[int, ...], keepdims: int) -> dims.Shape:
    return tuple(1 if axis in axes else size for axis, size in enumerate(shape) if keepdims or axis not in axes)


def _reduction(name: str) -> None:
    @define(name, Trait.REDUCTION, static=["axes"])
    def infer(x: Value, axes: Value | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> TensorType:
        common_dtype(x, among=NUMBERS | {BOOL} if name in ("ReduceMax", "ReduceMin") else NUMBERS)
        listed = () if axes is None else int_list(axes)
        if x.shape is not None and listed is None and keepdims:
            return TensorType(x.dtype, [1 if size == 1 else None for size in x.shape])
        if x.shape is None or listed is None:
            return TensorType(x.dtype, () if listed == () and not (keepdims or noop_with_empty_axes) else None)
        chosen = reduced_axes(len(x.shape), listed, noop_with_empty_axes)
        # Exporters count elements as the product of a shape.
        counts = name == "ReduceProd" and x.dtype == INT64 and len(chosen) == len(x.shape) and x.elements is not None
        count = dims.product(x.elements or ()) if counts else None
        fits = not isinstance(count, int) or abs(count) < 2**63
        return carrying(x.dtype, _without(x.shape, chosen, keepdims), [count] if counts and fits else None)


def _position_of_extreme(name: str) -> None:
    @define(name, Trait.REDUCTION | Trait.DISCONTINUOUS)
    def infer(x: Value, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> TensorType:
        common_dtype(x, among=NUMBERS)
        if x.shape is None:
            return TensorType(INT64, None)
        axis = normal_axis(axis, len(x.shape))
        require(x.shape[axis] != 0, "the axis is empty")
        return TensorType(INT64, _without(x.shape, (axis,), keepdims))


for _name in REDUCTIONS:
    _reduction(_name)
for _name in ("ArgMax", "ArgMin"):
    _position_of_extreme(_name)


@define("CumSum", Trait.REDUCTION, static=["axis"])
@define("CumProd", Trait.REDUCTION, static=["axis"])
def cumulative(x: Value, axis: Value, *, exclusive: int = 0, reverse: int = 0) -> TensorType:
    require(axis.dtype in INDICES and not conflict(dims.product(axis.shape or ()), 1), "the axis must be one integer")
    if x.shape is not None and (chosen := int_list(axis)):
        normal_axis(chosen[0], len(x.shape))
    return TensorType(common_dtype(x, among=NUMBERS), x.shape)
