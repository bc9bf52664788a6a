"""Steps that many bodies share."""

from __future__ import annotations

from typing import Any

import numpy as np

from npulab.ir.build.builder import Emitter
from npulab.ir.contrib.defining import rank_of
from npulab.ir.core.dtypes import BFLOAT16, FLOAT16, FLOAT32, DType
from npulab.ir.core.graph import Value


def cast(b: Emitter, x: Value, dtype: DType) -> Value:
    return x if x.dtype == dtype else b.add("Cast", [x], {"to": dtype}).output


def wide(b: Emitter, x: Value) -> Value:
    """A fused kernel keeps what passes between its steps in float32."""
    return cast(b, x, FLOAT32) if x.dtype in (FLOAT16, BFLOAT16) else x


def plus(b: Emitter, x: Value, *terms: Value | None) -> Value:
    """The sum with those terms that are present, in the dtype of x."""
    for term in filter(None, terms):
        x = b.op("Add", x, cast(b, term, x.dtype))
    return x


def times(b: Emitter, x: Value, factor: float) -> Value:
    return x if factor == 1 else b.add("Mul", [x, factor]).output


def size(b: Emitter, x: Value, axis: int) -> Value:
    """One size of x, as a list of one."""
    return b.add("Shape", [x], {"start": axis, "end": axis + 1 or None}).output


def fixed_size(x: Value, axis: int) -> int | None:
    found = x.shape[axis] if x.shape else None
    return found if isinstance(found, int) else None


def listed(b: Emitter, *sizes: Value | int) -> Value:
    """A shape, from numbers and lists."""
    return b.add("Concat", [[each] if isinstance(each, int) else each for each in sizes], {"axis": 0}).output


def scalar(b: Emitter, x: Value) -> Value:
    return x if x.rank == 0 else b.add("Reshape", [x, np.zeros(0, np.int64)]).output


def counting(b: Emitter, length: Value) -> Value:
    """0, 1, and so on, for a length that is a list of one."""
    return b.add("Range", [0, scalar(b, length), 1]).output


def below(b: Emitter, x: Value, limit: Value, rule: str) -> Value:
    """x, by way of a lookup that rejects it unless 0 <= x < limit. The error names the rule."""
    places = b.op("Max", x, b.op("Mul", x, b.op("Neg", limit)))  # a lookup would count a negative place from the end
    return b.add("Gather", [counting(b, limit), places], name=rule).output


def not_negative(b: Emitter, x: Value, rule: str) -> Value:
    """x, by way of a lookup that rejects it if any element is negative. The error names the rule."""
    least = b.op("ReduceMin", b.op("Clip", x, -1, 0), keepdims=0)
    zero = b.add("Gather", [b.constant([0], x.dtype), b.op("Mul", b.op("Min", least, 0), 2)], name=rule).output
    return b.add("Add", [x, zero]).output


def part(b: Emitter, x: Value, axis: int, start: Any, end: Any) -> Value:
    bounds = ([each] if isinstance(each, int) else each for each in (start, end))
    return b.add("Slice", [x, *bounds, [axis]]).output


def channels_to_front(b: Emitter, x: Value, are_last: int = 1) -> Value:
    return b.add("Transpose", [x], {"perm": (0, rank_of(x) - 1, *range(1, rank_of(x) - 1))}).output if are_last else x


def channels_to_back(b: Emitter, x: Value, go_last: int = 1) -> Value:
    return b.add("Transpose", [x], {"perm": (0, *range(2, rank_of(x)), 1)}).output if go_last else x
