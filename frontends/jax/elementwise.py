"""Rules for the elementwise primitives."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np

from npulab.frontends.jax.translate import Equation, Translator, rule, shape_of
from npulab.frontends.jax.views import View, sizes_of
from npulab.ir import Value
from npulab.ir.core import dtypes
from npulab.support.errors import UnsupportedError

Formula = Callable[..., Value]

_OPS = {
    "abs": "Abs", "acos": "Acos", "acosh": "Acosh", "add": "Add", "add_any": "Add", "and": "BitwiseAnd", "asin": "Asin",
    "asinh": "Asinh", "atan": "Atan", "atanh": "Atanh", "ceil": "Ceil", "cos": "Cos", "cosh": "Cosh", "div": "Div",
    "eq": "Equal", "erf": "Erf", "exp": "Exp", "expm1": "Expm1", "floor": "Floor", "ge": "GreaterOrEqual",
    "gt": "Greater", "le": "LessOrEqual", "log": "Log", "log1p": "Log1p", "logistic": "Sigmoid", "lt": "Less",
    "max": "Max", "min": "Min", "mul": "Mul", "neg": "Neg", "not": "BitwiseNot", "or": "BitwiseOr", "pow": "Pow",
    "sign": "Sign", "sin": "Sin", "sinh": "Sinh", "sqrt": "Sqrt", "sub": "Sub", "tan": "Tan", "tanh": "Tanh",
    "xor": "BitwiseXor", "erfc": "Erfc",
}  # fmt: skip
_ON_BOOLEANS = {"and": "And", "eq": "Equal", "max": "Or", "min": "And", "not": "Not", "or": "Or", "xor": "Xor"}


def _mapped(formula: Formula, t: Translator, equation: Equation, *views: View) -> View:
    values, axes = t.aligned(views, shape_of(equation))
    result = formula(t, equation, *values)
    # A formula may leave out an operand, and with it some leading axes.
    return View(result, axes[len(axes) - len(sizes_of(result)) :], shape_of(equation))


def elementwise(*primitives: str) -> Callable[[Formula], Formula]:
    """Register `formula(translator, equation, *values)`, whose values broadcast against each other."""

    def register(formula: Formula) -> Formula:
        rule(*primitives)(partial(_mapped, formula))
        return formula

    return register


def _number(value: Value) -> Any:
    return value.data.item() if value.data is not None and value.rank == 0 else None


@elementwise(*_OPS)
def _plain(t: Translator, equation: Equation, *values: Value) -> Value:
    name = equation.primitive.name
    if (wanted := equation.params.get("out_dtype")) is not None:
        values = tuple(t.cast(value, wanted) for value in values)
    if values[0].dtype != dtypes.BOOL:
        return _shortcut(t, name, values) or t.op(_OPS[name], *values)
    if name in _ON_BOOLEANS:
        return t.op(_ON_BOOLEANS[name], *values)
    return t.op(_OPS[name], *(t.cast(value, dtypes.INT32) for value in values))


def _shortcut(t: Translator, name: str, values: tuple[Value, ...]) -> Value | None:
    """The op that JAX has spelled in pieces."""
    if len(values) != 2 or values[0].dtype not in dtypes.REALS:
        return None
    a, b = values
    for x, other in (a, b), (b, a):
        if name == "max" and _number(other) in (0, -math.inf):
            return t.op("Relu", x) if _number(other) == 0 else x
    if name == "div" and (total := t.maker(a, "ReduceSum")) and total.operands[0].type.size:
        is_mean = _number(b) == total.operands[0].type.size // a.type.size
        return t.op("ReduceMean", *total.operands, **total.attrs) if is_mean else None
    # A sum over a window is written as an average times its count.
    if name == "div" and (scaled := t.maker(a, "Mul")) and t.maker(scaled.operands[0], "AveragePool"):
        return scaled.operands[0] if _number(b) and _number(b) == _number(scaled.operands[1]) else None
    # A bias belongs next to its product, before that is split into heads.
    if name == "add" and b.data is not None and (split := t.maker(a, "Reshape")):
        product = split.operands[0]
        fits = sizes_of(a)[-b.data.ndim :] == b.data.shape and sizes_of(product)[-1:] == (b.data.size,)
        if fits and t.maker(product, "MatMul"):
            return t.reshape(t.op("Add", product, t.reshape(b, [b.data.size])), sizes_of(a))
    return None


@elementwise("ne")
def _unequal(t: Translator, equation: Equation, a: Value, b: Value) -> Value:
    return t.op("IsNaN", a) if a is b and a.dtype in dtypes.FLOATS else t.op("Not", t.op("Equal", a, b))


@elementwise("lt_to", "le_to")
def _in_sorted_order(t: Translator, equation: Equation, a: Value, b: Value) -> Value:
    """Searching compares as sorting does, with NaN last. JAX has taken the sign off zeros and NaNs beforehand."""
    is_strict = equation.primitive.name == "lt_to"
    if a.dtype == dtypes.BOOL:
        a, b = t.cast(a, dtypes.INT32), t.cast(b, dtypes.INT32)
    plain = t.op("Less" if is_strict else "LessOrEqual", a, b)
    if a.dtype not in dtypes.FLOATS:
        return plain
    last = t.op("IsNaN", b)
    return t.op("Or", plain, t.op("And", last, t.op("Not", t.op("IsNaN", a))) if is_strict else last)


def where(t: Translator, condition: Value, x: Value, y: Value) -> Value:
    if x.dtype == dtypes.BOOL:  # which onnxruntime's Where does not take
        return t.op("Or", t.op("And", condition, x), t.op("And", t.op("Not", condition), y))
    return t.op("Where", condition, x, y)


@elementwise("select_n")
def _select(t: Translator, equation: Equation, which: Value, result: Value, *cases: Value) -> Value:
    for index, case in enumerate(cases, 1):
        result = where(t, which if which.dtype == dtypes.BOOL else t.op("GreaterOrEqual", which, index), case, result)
    return result


@elementwise("convert_element_type")
def _convert(t: Translator, equation: Equation, x: Value) -> Value:
    return t.cast(x, equation.params["new_dtype"])


@elementwise("integer_pow", "square")
def _power(t: Translator, equation: Equation, x: Value) -> Value:
    exponent = equation.params.get("y", 2)
    if exponent == 0 or (x.dtype in dtypes.FLOATS and exponent not in (1, 2)):
        return t.op("Reciprocal", x) if exponent == -1 else t.op("Pow", x, exponent)
    return reduce(partial(t.op, "Mul"), [x] * exponent)


@elementwise("round")
def _round(t: Translator, equation: Equation, x: Value) -> Value:
    even = t.op("Round", x)
    if equation.params["rounding_method"].name == "TO_NEAREST_EVEN":
        return even
    is_tie = t.op("Equal", t.op("Abs", t.op("Sub", x, even)), 0.5)
    return t.op("Where", is_tie, t.op("Add", x, t.op("Mul", t.op("Sign", x), 0.5)), even)


@elementwise("clamp")
def _clamp(t: Translator, equation: Equation, low: Value, x: Value, high: Value) -> Value:
    return t.op("Clip", x, low, high) if low.rank == high.rank == 0 else t.op("Min", t.op("Max", x, low), high)


@elementwise("atan2")
def _angle(t: Translator, equation: Equation, y: Value, x: Value) -> Value:
    def is_negative(value: Value) -> Value:
        return t.op("Less", t.op("Min", value, t.op("Reciprocal", value)), 0)  # -0.0 too

    angle = t.op("Where", t.op("Equal", y, 0), y, t.op("Atan", t.op("Div", y, x)))
    turn = t.op("Where", is_negative(y), t.constant(-math.pi, y.dtype), t.constant(math.pi, y.dtype))
    return t.op("Where", is_negative(x), t.op("Add", angle, turn), angle)


@elementwise("shift_left", "shift_right_logical", "shift_right_arithmetic")
def _shift(t: Translator, equation: Equation, x: Value, places: Value) -> Value:
    name, unsigned = equation.primitive.name, np.dtype(f"u{x.dtype.itemsize}")

    def shifted(bits: Value) -> Value:
        direction = "LEFT" if name == "shift_left" else "RIGHT"
        return t.cast(t.op("BitShift", t.cast(bits, unsigned), t.cast(places, unsigned), direction=direction), x.dtype)

    if name != "shift_right_arithmetic":
        return shifted(x)
    is_negative = t.op("Less", t.cast(x, np.dtype(f"i{x.dtype.itemsize}")), 0)
    return t.op("Where", is_negative, t.op("BitwiseNot", shifted(t.op("BitwiseNot", x))), shifted(x))


@elementwise("bitcast_convert_type")
def _bitcast(t: Translator, equation: Equation, x: Value) -> Value:
    if dtypes.BITS[equation.params["new_dtype"]] != dtypes.BITS[x.dtype]:
        raise UnsupportedError("JAX primitive bitcast_convert_type between widths")
    return t.op("BitCast", x, to=equation.params["new_dtype"])


@elementwise("reduce_precision")
def _reduce_precision(t: Translator, equation: Equation, x: Value) -> Value:
    bits = equation.params["exponent_bits"], equation.params["mantissa_bits"]
    for dtype in dtypes.REALS:
        if (dtypes.info(dtype).nexp, dtypes.info(dtype).nmant) == bits:
            return t.cast(t.cast(x, dtype), x.dtype)
    raise UnsupportedError("JAX primitive reduce_precision to the bits of no float type")


elementwise("rem")(lambda t, _, a, b: t.op("Mod", a, b, fmod=1))
elementwise("rsqrt")(lambda t, _, x: t.op("Reciprocal", t.op("Sqrt", x)))
elementwise("cbrt")(lambda t, _, x: t.op("Mul", t.op("Sign", x), t.op("Pow", t.op("Abs", x), 1 / 3)))
elementwise("exp2")(lambda t, _, x: t.op("Pow", t.constant(2, x.dtype), x))
elementwise("log2")(lambda t, _, x: t.op("Div", t.op("Log", x), math.log(2)))
elementwise("is_finite")(lambda t, _, x: t.op("Less", t.op("Abs", x), math.inf))
elementwise("one_minus_square")(lambda t, _, x: t.op("Mul", t.op("Add", 1, x), t.op("Sub", 1, x)))
