"""Rules for reductions, running totals and pools."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

from jax.extend.core import Literal

from npulab.frontends.jax.elementwise import keeping_nan
from npulab.frontends.jax.translate import Equation, Translator, rule, shape_of
from npulab.frontends.jax.views import View, sizes_of
from npulab.ir import Value
from npulab.ir.core import dtypes
from npulab.ir.ops.conv import Slide
from npulab.support.errors import UnsupportedError

_REDUCTIONS = {
    "reduce_sum": "ReduceSum", "reduce_prod": "ReduceProd", "reduce_max": "ReduceMax", "reduce_min": "ReduceMin",
    "reduce_or": "ReduceMax", "reduce_and": "ReduceMin", "argmax": "ArgMax", "argmin": "ArgMin",
}  # fmt: skip
_RUNNING = {"ReduceSum": "CumSum", "ReduceProd": "CumProd"}
# What may stand between the steps of a softmax.
_BETWEEN = ("broadcast_in_dim", "convert_element_type", "max", "reshape", "select_n", "stop_gradient", "transpose")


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
    if name.startswith("arg"):
        result = _position(t, op, value, places[0])
    elif op in _RUNNING and x.dtype in dtypes.INTEGERS and value.type.size and not _holds_flags(t, value):
        result = _wrapping(t, _RUNNING[op], value, places)
    else:
        result = t.op(op, value, places)
        if op not in _RUNNING and x.dtype in dtypes.FLOATS and not _only_shifts_a_softmax(t, equation):
            result = keeping_nan(t, result, t.op("ReduceL1", value, places))
    # The reduced axes stay as spare ones, since the result is mostly broadcast back.
    kept = [axis for axis in range(x.rank) if axis not in axes]
    stored = tuple(kept.index(axis) if axis in kept else None for axis in order)
    return View(t.cast(result, equation.outvars[0].aval.dtype), stored, shape_of(equation))


def _position(t: Translator, op: str, x: Value, axis: int) -> Value:
    """JAX finds the first NaN, which ArgMax and ArgMin pass over."""
    found = t.op(op, x, axis=axis)
    if x.dtype not in dtypes.FLOATS:
        return found
    is_nan = t.cast(t.op("IsNaN", x), "uint8")
    return t.op(
        "Where", t.cast(t.op("ReduceMax", is_nan, [axis]), dtypes.BOOL), t.op("ArgMax", is_nan, axis=axis), found
    )


def _holds_flags(t: Translator, x: Value) -> bool:
    """A count of booleans cannot overflow."""
    while node := t.maker(x, "Cast") or t.maker(x, "Reshape") or t.maker(x, "Transpose"):
        x = node.operands[0]
    return x.dtype == dtypes.BOOL


def _wrapping(t: Translator, op: str, x: Value, axes: Sequence[int]) -> Value:
    """The end of a running total, which wraps round as in JAX. onnxruntime's reductions of integers saturate."""
    for axis in axes:
        x = t.slice(t.op(op, x, axis, reverse=1), {axis: range(1)})
    return x


def _only_shifts_a_softmax(t: Translator, equation: Equation) -> bool:
    """Whether this maximum is read only in sum(exp(x - max(x))), which a NaN in x reaches anyway."""

    def readers(var: Any, depth: int = 6) -> Iterator[Equation | None]:
        for each in t.readers[var]:
            if each and depth and each.primitive.name in _BETWEEN:
                yield from readers(each.outvars[0], depth - 1)
            else:
                yield each

    if equation.primitive.name != "reduce_max" or isinstance(equation.invars[0], Literal):
        return False
    steps = list(readers(largest := equation.outvars[0]))
    if len(steps) != 1 or steps[0] not in readers(equation.invars[0]):
        return False
    for name in "sub", "exp":
        steps = [later for step in steps if step and step.primitive.name == name for later in readers(step.outvars[0])]
    sums = [step.outvars[0] for step in steps if step and step.primitive.name == "reduce_sum"]
    return None not in steps and any(total.aval.size == largest.aval.size for total in sums)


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
