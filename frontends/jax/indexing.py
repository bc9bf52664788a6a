"""Rules for the primitives that read or write at computed indices."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import partial, reduce

import numpy as np

from npulab.frontends.jax.elementwise import keeping_nan, where
from npulab.frontends.jax.translate import Equation, Translator, rule, shape_of
from npulab.frontends.jax.views import View, sizes_of
from npulab.ir import Array, Value
from npulab.ir.core import dtypes
from npulab.support.errors import UnsupportedError

_SCATTERS = {
    "scatter": "none",
    "scatter-add": "add",
    "scatter-sub": "add",
    "scatter-mul": "mul",
    "scatter-max": "max",
    "scatter-min": "min",
}


def _as_index(t: Translator, index: Value) -> Value:
    # A large uint64 must not come out negative.
    index = t.op("Min", index, dtypes.info(dtypes.INT64).max) if index.dtype == np.uint64 else index
    return t.cast(index, dtypes.INT64)


def _clipped(t: Translator, index: Value, highest: int) -> Value:
    if index.data is not None:
        return t.constant(index.data.astype(np.float64).clip(0, highest), dtypes.INT64)
    return t.op("Clip", _as_index(t, index), 0, highest)


def _along(axis: int, rank: int, entries: Array) -> Array:
    return entries.reshape([len(entries) if at == axis else 1 for at in range(rank)])


def _starts(t: Translator, indices: View) -> list[Value]:
    """The entries of the index vectors, which lie along the last axis."""
    *batch, count = indices.shape
    if count == 1:
        return [t.full(indices.moved({axis: axis for axis in range(len(batch))}, batch))]
    vectors = t.full(indices)
    return [t.reshape(t.slice(vectors, {len(batch): range(at, at + 1)}), batch) for at in range(count)]


def _positions(
    t: Translator,
    batch: Sequence[int],
    starts: Mapping[int, Value],
    batched: Mapping[int, int],
    sizes: Mapping[int, int],
    window: Mapping[int, int],
) -> tuple[Value, Value]:
    """Flat positions in the axes of `sizes`, of shape [*batch, *window], and whether each window was in range.

    `batched` maps an axis to the axis of the batch that counts along it.
    """
    axes, rank = list(sizes), len(batch) + len(sizes)
    strides = {axis: math.prod(sizes[later] for later in axes[at + 1 :]) for at, axis in enumerate(axes)}
    fixed = np.zeros((1,) * rank, np.int64)
    for at, axis in enumerate(axes):
        place, count = (batched[axis], sizes[axis]) if axis in batched else (len(batch) + at, window[axis])
        fixed = fixed + _along(place, rank, np.arange(count) * strides[axis])
    positions, checks = t.constant(fixed), []
    for axis, start in starts.items():
        start = _as_index(t, t.reshape(start, (*batch, *[1] * len(axes))))
        clipped = _clipped(t, start, sizes[axis] - window[axis])
        positions = t.op("Add", positions, clipped if strides[axis] == 1 else t.op("Mul", clipped, strides[axis]))
        checks.append(t.op("Equal", start, clipped))
    whole = View(positions, tuple(range(rank)), (*batch, *(window[axis] for axis in axes)))
    return t.full(whole), reduce(partial(t.op, "And"), checks) if checks else t.constant(True)


def _unwrapped(t: Translator, index: Value, size: int) -> Value | None:
    """The index before JAX wrapped the negative ones round, which Gather does by itself."""
    choice = t.maker(index, "Where")
    if choice is None:
        return None
    is_negative, wrapped, plain = choice.operands
    for value, op, number in (is_negative, "Less", 0), (wrapped, "Add", size):
        node = t.maker(value, op)
        if not node or node.operands[0] is not plain or node.operands[1].elements != (number,):
            return None
    return plain


def _lookup(t: Translator, table: Value, index: Value, axis: int, fill: Value | None) -> Value:
    """One Gather, as in an embedding. An index out of range reads `fill`, or without one the nearest entry."""
    size = sizes_of(table)[axis]
    if index.data is not None:
        nearest = _clipped(t, index, size - 1)
        fill = None if np.array_equal(index.data, np.asarray(nearest.data)) else fill
        index = _as_index(t, index)
    else:
        plain = _unwrapped(t, index, size)
        index = plain or index
        index = index if index.dtype in dtypes.INDICES else _as_index(t, index)
        nearest = t.op("Clip", index, -size if plain else 0, size - 1)
    found = t.op("Gather", table, nearest, axis=axis)
    if fill is None:
        return found
    inside = t.reshape(t.op("Equal", index, nearest), sizes_of(index) + (1,) * (len(sizes_of(table)) - axis - 1))
    return where(t, inside, found, fill)


@rule("gather")
def _gather(t: Translator, equation: Equation, x: View, indices: View) -> View:
    numbers, fills = equation.params["dimension_numbers"], equation.params["mode"].name == "FILL_OR_DROP"
    fill = t.constant(equation.params["fill_value"], x.dtype) if fills else None
    if fills and indices.dtype.itemsize == 8 and max(x.shape, default=0) < 2**31:
        # JAX narrows the indices before it tests them.
        indices = View(t.cast(indices.value, dtypes.INT32), indices.axes, indices.shape)
    window, batch, shape = dict(enumerate(equation.params["slice_sizes"])), indices.shape[:-1], shape_of(equation)
    starts = dict(zip(numbers.start_index_map, _starts(t, indices)))
    batched = dict(zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims))
    shown = [axis for axis in range(x.rank) if axis not in (*numbers.collapsed_slice_dims, *batched)]
    places = dict(zip(shown, numbers.offset_dims))
    batch_places = [place for place in range(len(shape)) if place not in numbers.offset_dims]
    picked = sorted({*starts, *batched})
    rest = [axis for axis in range(x.rank) if axis not in picked]
    source = View.of(t.slice(t.full(x), {axis: range(window[axis]) for axis in rest}))
    if len(starts) == 1 and not batched and window[axis := picked[0]] == 1:
        stored = (*map(places.get, range(axis)), *batch_places, *map(places.get, range(axis + 1, x.rank)))
        return View(_lookup(t, source.value, starts[axis], axis, fill), stored, shape)
    positions, inside = _positions(t, batch, starts, batched, {axis: x.shape[axis] for axis in picked}, window)
    found = t.op("Gather", t.grouped(source, picked, *([axis] for axis in rest)), positions, axis=0)
    if fill and starts:
        found = where(t, t.reshape(inside, sizes_of(inside) + (1,) * len(rest)), found, fill)
    return View(found, (*batch_places, *map(places.get, (*picked, *rest))), shape)


@rule(*_SCATTERS)
def _scatter(t: Translator, equation: Equation, x: View, indices: View, updates: View) -> View:
    name, numbers, size = equation.primitive.name, equation.params["dimension_numbers"], math.prod(x.shape)
    if name == "scatter" and equation.params["update_jaxpr"] is not None:
        raise UnsupportedError("JAX primitive scatter with a function of its own")
    starts = dict(zip(numbers.scatter_dims_to_operand_dims, _starts(t, indices)))
    batched = dict(zip(numbers.operand_batching_dims, numbers.scatter_indices_batching_dims))
    shown = [axis for axis in range(x.rank) if axis not in (*numbers.inserted_window_dims, *batched)]
    window = dict.fromkeys(range(x.rank), 1) | {a: updates.shape[b] for a, b in zip(shown, numbers.update_window_dims)}
    positions, inside = _positions(t, indices.shape[:-1], starts, batched, dict(enumerate(x.shape)), window)
    if equation.params["mode"].name != "CLIP":
        positions = t.op("Where", inside, positions, size)
    batch_axes = [axis for axis in range(updates.rank) if axis not in numbers.update_window_dims]
    values = t.grouped(updates, [*batch_axes, *numbers.update_window_dims])
    values = t.op("Neg", values) if name == "scatter-sub" else values
    # One more element takes the updates that are out of range.
    flat = t.op("Concat", t.grouped(x, range(x.rank)), np.zeros(1, x.dtype), axis=0)
    positions, reduction = t.reshape(positions, sizes_of(values)), _SCATTERS[name]
    if x.dtype == dtypes.BOOL:  # of which onnxruntime takes only the sum and the product
        reduction = {"max": "add", "min": "mul"}.get(reduction, reduction)
    written = t.op("ScatterElements", flat, positions, values, reduction=reduction)
    if reduction in ("max", "min") and x.dtype in dtypes.FLOATS:
        old, new = (t.cast(t.op("Abs", each), dtypes.FLOAT32) for each in (flat, values))
        magnitude = t.op("ScatterElements", old, positions, new, reduction="add")
        written = keeping_nan(t, written, t.cast(magnitude, x.dtype))
    return View.of(t.reshape(t.slice(written, {0: range(size)}), x.shape))


@rule("dynamic_slice")
def _dynamic_slice(t: Translator, equation: Equation, x: View, *starts: View) -> View:
    value = t.full(x)
    for axis, (start, size, length) in enumerate(zip(starts, x.shape, shape_of(equation))):
        first = _clipped(t, t.full(start), size - length)
        if first.data is not None:
            value = t.slice(value, {axis: range(first.data.item(), first.data.item() + length)})
        elif length < size:
            # Not a Slice, whose result's shape would depend on the data.
            value = t.op("Gather", value, t.op("Add", first, np.arange(length)), axis=axis)
    return View.of(value)


@rule("dynamic_update_slice")
def _dynamic_update(t: Translator, equation: Equation, x: View, update: View, *starts: View) -> View:
    if 0 in update.shape:
        return x
    cut = [axis for axis, (size, length) in enumerate(zip(x.shape, update.shape)) if length < size]
    if not cut:
        return update
    # A scatter of whole rows, which a compiler can do in place. Each axis adds its own entry of every index.
    depth, places = cut[-1] + 1, []
    for axis, (start, size, length) in enumerate(zip(starts, x.shape[:depth], update.shape)):
        entry = np.eye(depth, dtype=np.int64)[axis]
        places.append(t.constant(np.arange(length).reshape(length, *[1] * (depth - axis)) * entry))
        if axis in cut:
            places.append(t.op("Mul", _clipped(t, t.full(start), size - length), entry))
    return View.of(t.op("ScatterND", t.full(x), reduce(partial(t.op, "Add"), places), t.full(update)))
