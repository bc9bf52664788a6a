"""Rules for sorting and searching. ONNX gives NaN no place in an order, so no TopK here is given one."""

from __future__ import annotations

from npulab.frontends.jax.elementwise import elementwise
from npulab.frontends.jax.translate import Equation, Operands, Translator, rule
from npulab.frontends.jax.views import View
from npulab.ir import Value
from npulab.ir.core import dtypes


def _comparable(t: Translator, x: Value) -> Value:
    return t.cast(x, dtypes.INT32) if x.dtype == dtypes.BOOL else x


def _rank(t: Translator, x: Value) -> Value:
    """Integers in the floats' total order: -NaN, -inf, ..., -0, 0, ..., inf, NaN."""
    real, whole = (dtypes.FLOAT64, dtypes.INT64) if x.dtype == dtypes.FLOAT64 else (dtypes.FLOAT32, dtypes.INT32)
    bits = t.op("BitCast", t.cast(x, real), to=whole)
    return t.op("Where", t.op("Less", bits, 0), t.op("BitwiseXor", bits, dtypes.info(whole).max), bits)


@rule("top_k")
def _top(t: Translator, equation: Equation, view: View) -> Operands:
    x, axis = t.full(view), equation.params["axis"]
    keys = _rank(t, x) if x.dtype in dtypes.FLOATS else _comparable(t, x)
    best, indices = t.ops("TopK", keys, [equation.params["k"]], axis=axis, outputs=2)
    values = best if keys is x else t.op("GatherElements", x, indices, axis=axis)
    return [View.of(values), View.of(t.cast(indices, equation.outvars[1].aval.dtype))]


@rule("sort")
def _sort(t: Translator, equation: Equation, *views: View) -> Operands:
    axis, values = equation.params["dimension"], [t.full(view) for view in views]

    def sorted_by(keys: Value) -> list[Value]:
        _, order = t.ops("TopK", _comparable(t, keys), [views[0].shape[axis]], axis=axis, largest=0, outputs=2)
        return [t.op("GatherElements", value, order, axis=axis) for value in values]

    # TopK is stable, so sorting by each key from the last to the first sorts by all.
    for key in reversed(range(equation.params["num_keys"])):
        if values[key].dtype in dtypes.FLOATS:  # unlike in top_k, zeros tie and every NaN comes last
            values = sorted_by(t.op("Where", t.op("IsNaN", values[key]), 0, values[key]))
            values = sorted_by(t.op("IsNaN", values[key]))
        else:
            values = sorted_by(values[key])
    return [View.of(value) for value in values]


@elementwise("lt_to", "le_to")
def _in_sorted_order(t: Translator, equation: Equation, a: Value, b: Value) -> Value:
    """Searching compares as sorting does, with NaN last. JAX has taken the sign off zeros and NaNs beforehand."""
    is_strict = equation.primitive.name == "lt_to"
    plain = t.op("Less" if is_strict else "LessOrEqual", _comparable(t, a), _comparable(t, b))
    if a.dtype not in dtypes.FLOATS:
        return plain
    last = t.op("IsNaN", b)
    return t.op("Or", plain, t.op("And", last, t.op("Not", t.op("IsNaN", a))) if is_strict else last)
