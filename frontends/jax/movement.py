"""Rules for the primitives that rearrange, join and cut tensors."""

from __future__ import annotations

import itertools

import numpy as np

from npulab.frontends.jax.translate import Equation, Operands, Translator, rule, shape_of
from npulab.frontends.jax.views import View, sizes_of


@rule("copy", "device_put", "name", "optimization_barrier", "sharding_constraint", "stop_gradient", folds=False)
def _same(t: Translator, equation: Equation, *views: View) -> Operands:
    return views


@rule("broadcast_in_dim", folds=False)
def _broadcast(t: Translator, equation: Equation, x: View) -> View:
    return x.moved(dict(enumerate(equation.params["broadcast_dimensions"])), shape_of(equation))


@rule("transpose", folds=False)
def _transpose(t: Translator, equation: Equation, x: View) -> View:
    return x.moved({axis: place for place, axis in enumerate(equation.params["permutation"])}, shape_of(equation))


def _without(x: View, dropped: tuple[int, ...]) -> View:
    kept = [axis for axis in range(x.rank) if axis not in dropped]
    return x.moved({axis: place for place, axis in enumerate(kept)}, [x.shape[axis] for axis in kept])


@rule("squeeze", folds=False)
def _squeeze(t: Translator, equation: Equation, x: View) -> View:
    return _without(x, equation.params["dimensions"])


@rule("reshape", folds=False)
def _reshape(t: Translator, equation: Equation, x: View) -> View:
    shape, order = shape_of(equation), equation.params["dimensions"]
    old, new = ([axis for axis, size in enumerate(sizes) if size != 1] for sizes in (x.shape, shape))
    only_ones = order is None and [x.shape[axis] for axis in old] == [shape[axis] for axis in new]
    if only_ones or x.scalar is not None:
        return x.moved(dict(zip(old, new)), shape)
    return View.of(t.reshape(t.full(x, order), shape))


@rule("iota", folds=False)
def _iota(t: Translator, equation: Equation) -> View:
    shape, axis = shape_of(equation), equation.params["dimension"]
    return View(t.constant(np.arange(shape[axis]), equation.params["dtype"]), (axis,), shape)


def _cut(t: Translator, x: View, cuts: dict[int, range]) -> View:
    order = x.order
    return View.of(t.slice(t.full(x, order), {order.index(axis): cut for axis, cut in cuts.items()}), order)


@rule("slice", folds=False)
def _slice(t: Translator, equation: Equation, x: View) -> View:
    params = equation.params
    cuts = map(range, params["start_indices"], params["limit_indices"], params["strides"] or [1] * x.rank)
    return _cut(t, x, dict(enumerate(cuts)))


@rule("rev", folds=False)
def _reverse(t: Translator, equation: Equation, x: View) -> View:
    return _cut(t, x, {axis: range(x.shape[axis])[::-1] for axis in equation.params["dimensions"] if x.shape[axis]})


@rule("split", "unstack", folds=False)
def _split(t: Translator, equation: Equation, x: View) -> Operands:
    axis, order = equation.params["axis"], x.order
    sizes = [int(size) for size in equation.params.get("sizes", [1] * x.shape[axis])]
    if not x.value.is_constant and sizes:
        pieces = [View.of(each, order) for each in t.ops("Split", t.full(x, order), sizes, axis=order.index(axis))]
    else:
        ends = itertools.pairwise(itertools.accumulate(sizes, initial=0))
        pieces = [_cut(t, x, {axis: range(*pair)}) for pair in ends]
    return pieces if "sizes" in equation.params else [_without(piece, (axis,)) for piece in pieces]


@rule("concatenate", "stack")
def _join(t: Translator, equation: Equation, *views: View) -> View:
    axis = equation.params.get("dimension", equation.params.get("axis"))
    if equation.primitive.name == "stack":
        places = {old: old + (old >= axis) for old in range(views[0].rank)}
        views = tuple(view.moved(places, (*view.shape[:axis], 1, *view.shape[axis:])) for view in views)
    order = next((view for view in views if not view.value.is_constant), views[0]).order
    return View.of(t.op("Concat", *(t.full(view, order) for view in views), axis=order.index(axis)), order)


@rule("tile")
def _tile(t: Translator, equation: Equation, x: View) -> View:
    return View.of(t.op("Tile", t.full(x), np.array(equation.params["reps"], np.int64)))


@rule("pad")
def _pad(t: Translator, equation: Equation, x: View, fill: View) -> View:
    order = x.order
    value, filler = t.full(x, order), t.full(fill)
    amounts = [tuple(map(int, equation.params["padding_config"][axis])) for axis in order]
    for axis, (_, _, between) in enumerate(amounts):
        shape = sizes_of(value)
        if between and shape[axis] > 1:
            before, after = shape[:axis], shape[axis + 1 :]
            column = t.reshape(value, (*before, shape[axis], 1, *after))
            gaps = t.pad(column, [(0, between * (at == axis + 1)) for at in range(len(shape) + 1)], filler)
            length = shape[axis] * (between + 1)
            value = t.slice(t.reshape(gaps, (*before, length, *after)), {axis: range(length - between)})
    return View.of(t.pad(value, [amount[:2] for amount in amounts], filler), order)
