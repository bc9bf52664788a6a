"""Rules for reductions, running totals, pools and sorting."""

from __future__ import annotations

import math
from collections.abc import Sequence

from npulab.frontends.jax.translate import Equation, Operands, Translator, rule, shape_of
from npulab.frontends.jax.views import View, sizes_of
from npulab.ir import Value
from npulab.ir.core import dtypes
from npulab.ir.ops.conv import Slide
from npulab.support.errors import UnsupportedError

_REDUCTIONS = {
    "reduce_sum": "ReduceSum", "reduce_prod": "ReduceProd", "reduce_max": "ReduceMax", "reduce_min": "ReduceMin",
    "reduce_or": "ReduceMax", "reduce_and": "ReduceMin", "argmax": "ArgMax", "argmin": "ArgMin",
}  # fmt: skip


@rule(*_REDUCTIONS)
def _reduce(t: Translator, equation: Equation, x: View) -> View:
    name, axes, order = equation.primitive.name, equation.params["axes"], x.order
    if not axes:
        return x
    if name in ("reduce_or", "reduce_and") and x.dtype != dtypes.BOOL:
        raise UnsupportedError(f"JAX primitive {name} on integers")
    value, places = t.full(x, order), sorted(map(order.index, axes))
    value = t.cast(value, "uint8") if x.dtype == dtypes.BOOL else value
    op = _REDUCTIONS[name]
    result = t.op(op, value, axis=places[0]) if name.startswith("arg") else t.op(op, value, places)
    # The reduced axes stay as spare ones, since the result is mostly broadcast back.
    kept = [axis for axis in range(x.rank) if axis not in axes]
    stored = tuple(kept.index(axis) if axis in kept else None for axis in order)
    return View(t.cast(result, equation.outvars[0].aval.dtype), stored, shape_of(equation))


@rule("cumsum", "cumprod")
def _running_total(t: Translator, equation: Equation, x: View) -> View:
    op, order = "CumSum" if equation.primitive.name == "cumsum" else "CumProd", x.order
    axis = order.index(equation.params["axis"])
    return View.of(t.op(op, t.full(x, order), axis, reverse=int(equation.params["reverse"])), order)


@rule("cummax", "cummin")
def _running_extreme(t: Translator, equation: Equation, x: View) -> View:
    axis, value = equation.params["axis"], t.full(x)
    size, reach = x.shape[axis], 1
    while reach < size:
        step = reach if equation.params["reverse"] else -reach
        earlier = t.op("Gather", value, [min(max(at + step, 0), size - 1) for at in range(size)], axis=axis)
        value, reach = t.op("Max" if equation.primitive.name == "cummax" else "Min", value, earlier), 2 * reach
    return View.of(value)


@rule("reduce_window_max", "reduce_window_min", "reduce_window_sum")
def _pool(t: Translator, equation: Equation, x: View) -> View:
    params, name = equation.params, equation.primitive.name
    if set(params["base_dilation"]) - {1} or x.dtype not in dtypes.REALS:
        raise UnsupportedError(f"JAX primitive {name} on integers or with base dilation")
    fields = zip(params["window_dimensions"], params["window_strides"], params["window_dilation"], params["padding"])
    window = [Slide._make(map(int, (*sizes, *ends, size))) for (*sizes, ends), size in zip(fields, shape_of(equation))]
    still = [axis for axis in x.order if (window[axis][:2], window[axis][3:5]) == ((1, 1), (0, 0))]
    if len(still) == x.rank:
        return x
    leading = still if len(still) <= 2 else [still[0], still[1] if x.order[:2] == still[:2] else still[-1]]
    spatial = [axis for axis in x.order if axis not in leading]
    value = t.full(x, leading + spatial)
    value = t.reshape(value, (1,) * (2 - len(leading)) + sizes_of(value))
    if name == "reduce_window_min":
        value = t.op("Neg", _pooled(t, t.op("Neg", value), [window[axis] for axis in spatial], largest=True))
    else:
        value = _pooled(t, value, [window[axis] for axis in spatial], largest=name == "reduce_window_max")
    return View(value, (*[None] * (2 - len(leading)), *leading, *spatial), shape_of(equation))


def _pooled(t: Translator, x: Value, window: Sequence[Slide], largest: bool) -> Value:
    kernel, strides, dilations, before, after, _ = zip(*window)
    attrs = {"kernel_shape": kernel, "strides": strides, "dilations": dilations if max(dilations) > 1 else None}
    if all(0 <= amount < s.kernel for s in window for amount in (s.before, s.after)):
        attrs["pads"] = before + after
    else:
        x = t.pad(x, [(0, 0), (0, 0), *zip(before, after)], -math.inf if largest else 0)
    if largest:
        return t.op("MaxPool", x, **attrs)
    return t.op("Mul", t.op("AveragePool", x, count_include_pad=1, **attrs), math.prod(kernel))


@rule("top_k")
def _top(t: Translator, equation: Equation, x: View) -> Operands:
    values, indices = t.ops("TopK", t.full(x), [equation.params["k"]], axis=equation.params["axis"], outputs=2)
    return [View.of(values), View.of(t.cast(indices, equation.outvars[1].aval.dtype))]


@rule("sort")
def _sort(t: Translator, equation: Equation, *views: View) -> Operands:
    if 0 in views[0].shape:  # ONNX's TopK takes no k of 0
        return views
    axis, values = equation.params["dimension"], [t.full(view) for view in views]
    # TopK is stable, so sorting by each key from the last to the first sorts by all.
    for key in reversed(range(equation.params["num_keys"])):
        keys = t.cast(values[key], dtypes.INT32) if values[key].dtype == dtypes.BOOL else values[key]
        _, order = t.ops("TopK", keys, [views[0].shape[axis]], axis=axis, largest=0, outputs=2)
        values = [t.op("GatherElements", value, order, axis=axis) for value in values]
    return [View.of(value) for value in values]
