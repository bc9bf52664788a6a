"""Rules for the elementwise primitives."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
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
    "asinh": "Asinh", "atan": "Atan", "atanh": "Atanh", "ceil": "Ceil", "cos": "Cos", "cosh": "Cosh", "eq": "Equal",
    "erf": "Erf", "erfc": "Erfc", "exp": "Exp", "expm1": "Expm1", "floor": "Floor", "ge": "GreaterOrEqual",
    "gt": "Greater", "le": "LessOrEqual", "log": "Log", "log1p": "Log1p", "logistic": "Sigmoid", "lt": "Less",
    "max": "Max", "min": "Min", "mul": "Mul", "neg": "Neg", "not": "BitwiseNot", "or": "BitwiseOr", "sin": "Sin",
    "sinh": "Sinh", "sqrt": "Sqrt", "sub": "Sub", "tan": "Tan", "tanh": "Tanh", "xor": "BitwiseXor",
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
        if wanted in dtypes.INTEGERS and any(value.dtype in dtypes.FLOATS for value in values):
            raise UnsupportedError(f"JAX primitive {name} of floats with an integer out_dtype")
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
        if name == "max" and _number(other) == -math.inf:
            return x
        if name == "max" and _number(other) == 0 and math.copysign(1, _number(other)) > 0:
            # Relu lets -0 through, where JAX gives 0.
            return t.op("Abs", t.op("Relu", x)) if _may_be_minus_zero(t, x) else t.op("Relu", x)
    if name == "div" and (total := t.maker(a, "ReduceSum")) and total.operands[0].type.size:
        is_mean = _number(b) == total.operands[0].type.size // a.type.size
        return t.op("ReduceMean", *total.operands, **total.attrs) if is_mean else None
    # A sum over a window is written as an average times its count.
    if name == "div" and (scaled := t.maker(a, "Mul")) and t.maker(scaled.operands[0], "AveragePool"):
        return scaled.operands[0] if _number(b) and _number(b) == _number(scaled.operands[1]) else None
    # A bias belongs next to its product, before that is split into heads.
    if name == "add" and b.is_constant and (split := t.maker(a, "Reshape")):
        product = split.operands[0]
        fits = sizes_of(a)[-len(sizes_of(b)) :] == b.shape and sizes_of(product)[-1:] == (b.type.size,)
        if fits and t.maker(product, "MatMul"):
            return t.reshape(t.op("Add", product, t.reshape(b, [b.type.size])), sizes_of(a))
    return None


def _may_be_minus_zero(t: Translator, x: Value, depth: int = 8) -> bool:
    """A sum is -0 only if all its terms are, and a product of matrices or a reduction starts from 0."""
    if x.data is not None:
        return bool((np.signbit(x.data) & (x.data == 0)).any())
    node = t.makers.get(x.name)
    if node is None or not depth:
        return True
    if node.op in ("Add", "Sub", "Reshape", "Transpose", "Slice", "Split", "MaxPool", "Relu"):
        terms = node.operands if node.op == "Add" else node.operands[:1]
        return all(_may_be_minus_zero(t, term, depth - 1) for term in terms)
    return node.op not in ("MatMul", "Conv", "ConvTranspose", "ReduceSum", "ReduceMean", "Abs")


@elementwise("div", "rem")
def _divide(t: Translator, equation: Equation, a: Value, b: Value) -> Value:
    is_quotient = equation.primitive.name == "div"
    divided = partial(t.op, "Div", a) if is_quotient else partial(t.op, "Mod", a, fmod=1)
    if a.dtype in dtypes.FLOATS:
        return _shortcut(t, equation.primitive.name, (a, b)) or divided(b)
    if b.data is not None and not np.isin(b.data, (0, -1)).any():
        return divided(b)
    # XLA defines what ONNX does not: a / 0 has all bits set, a % 0 is a, and the least integer over -1 is as over 1.
    undefined = by_zero = t.op("Equal", b, 0)
    if least := dtypes.info(a.dtype).min:
        undefined = t.op("Or", by_zero, t.op("And", t.op("Equal", a, least), t.op("Equal", b, -1)))
    all_bits = t.constant(-1 if least else dtypes.info(a.dtype).max, a.dtype)
    return where(t, by_zero, all_bits if is_quotient else a, divided(where(t, undefined, t.constant(1, a.dtype), b)))


@elementwise("sign")
def _sign(t: Translator, equation: Equation, x: Value) -> Value:
    sign = t.op("Sign", x)
    # A zero keeps its sign, which copysign and the like then read.
    return t.op("Where", t.op("Greater", t.op("Abs", x), 0), sign, x) if x.dtype in dtypes.FLOATS else sign


@elementwise("ne")
def _unequal(t: Translator, equation: Equation, a: Value, b: Value) -> Value:
    return t.op("IsNaN", a) if a is b and a.dtype in dtypes.FLOATS else t.op("Not", t.op("Equal", a, b))


def where(t: Translator, condition: Value, x: Value, y: Value) -> Value:
    if x.dtype == dtypes.BOOL:  # which onnxruntime's Where does not take
        return t.op("Or", t.op("And", condition, x), t.op("And", t.op("Not", condition), y))
    if x.dtype.name in ("int16", "uint16", "uint64"):  # nor these
        return t.cast(t.op("Where", condition, t.cast(x, dtypes.INT64), t.cast(y, dtypes.INT64)), x.dtype)
    return t.op("Where", condition, x, y)


def keeping_nan(t: Translator, extreme: Value, magnitude: Value) -> Value:
    """onnxruntime may pass over a NaN on its way to an extreme. The sum of the same elements' sizes shows one."""
    return t.op("Where", t.op("IsNaN", magnitude), magnitude, extreme)


@elementwise("select_n")
def _select(t: Translator, equation: Equation, which: Value, result: Value, *cases: Value) -> Value:
    for index, case in enumerate(cases, 1):
        result = where(t, which if which.dtype == dtypes.BOOL else t.op("GreaterOrEqual", which, index), case, result)
    return result


@elementwise("integer_pow", "square")
def _power(t: Translator, equation: Equation, x: Value) -> Value:
    exponent = equation.params.get("y", 2)
    # Pow takes the exponent in x's dtype, and bfloat16 has no odd number past 256.
    if exponent == 0 or (x.dtype in dtypes.REALS and exponent not in (1, 2) and abs(exponent) <= 256):
        return t.op("Reciprocal", x) if exponent == -1 else t.op("Pow", x, exponent)
    power = x
    for bit in f"{abs(exponent):b}"[1:]:
        power = t.op("Mul", power, power)
        power = t.op("Mul", power, x) if bit == "1" else power
    return power if exponent > 0 else t.op("Reciprocal", power)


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


@elementwise("cbrt")
def _cube_root(t: Translator, equation: Equation, x: Value) -> Value:
    wide = x if x.dtype.itemsize > 2 else t.cast(x, dtypes.FLOAT32)  # 16 bits hold too little of 1/3
    return t.cast(t.op("Mul", _sign(t, equation, wide), t.op("Pow", t.op("Abs", wide), 1 / 3)), x.dtype)


@elementwise("log2")
def _log2(t: Translator, equation: Equation, x: Value) -> Value:
    """Exact at the powers of two, where a floor or a ceiling would turn the last bit into a whole step."""
    near = t.op("Div", t.op("Log", x), math.log(2))
    whole = t.op("Round", near)
    return t.op("Where", t.op("Equal", t.op("Pow", t.constant(2, x.dtype), whole), x), whole, near)


@elementwise("atan2")
def _angle(t: Translator, equation: Equation, y: Value, x: Value) -> Value:
    def is_negative(value: Value) -> Value:
        return t.op("Less", t.op("Min", value, t.op("Reciprocal", value)), 0)  # -0.0 too

    # Two zeros and two infinities have an angle, though they have no quotient.
    sizes = t.op("Abs", y), t.op("Abs", x)
    both_zero, both_infinite = t.op("Equal", t.op("Max", *sizes), 0), t.op("Equal", t.op("Min", *sizes), math.inf)
    rise, run = (t.op("Where", both_infinite, t.op("Sign", value), value) for value in (y, x))
    angle = t.op("Atan", t.op("Div", rise, t.op("Where", both_zero, 1, run)))
    turn = t.op("Where", is_negative(y), t.constant(-math.pi, y.dtype), t.constant(math.pi, y.dtype))
    return t.op("Where", is_negative(x), t.op("Add", angle, turn), angle)


@elementwise("shift_left", "shift_right_logical", "shift_right_arithmetic")
def _shift(t: Translator, equation: Equation, x: Value, places: Value) -> Value:
    name, unsigned = equation.primitive.name, np.dtype(f"u{x.dtype.itemsize}")
    if dtypes.BITS[x.dtype] < 8:
        raise UnsupportedError(f"JAX primitive {name} on {x.dtype.name}")

    def shifted(bits: Value) -> Value:
        direction = "LEFT" if name == "shift_left" else "RIGHT"
        return t.cast(t.op("BitShift", t.cast(bits, unsigned), t.cast(places, unsigned), direction=direction), x.dtype)

    if name != "shift_right_arithmetic":
        return shifted(x)
    is_negative = t.op("Less", t.cast(x, np.dtype(f"i{x.dtype.itemsize}")), 0)
    return where(t, is_negative, t.op("BitwiseNot", shifted(t.op("BitwiseNot", x))), shifted(x))


elementwise("pow")(lambda t, _, x, y: t.op("Pow", x, t.cast(y, x.dtype)))
elementwise("rsqrt")(lambda t, _, x: t.op("Reciprocal", t.op("Sqrt", x)))
elementwise("exp2")(lambda t, _, x: t.op("Pow", t.constant(2, x.dtype), x))
elementwise("is_finite")(lambda t, _, x: t.op("Less", t.op("Abs", x), math.inf))
elementwise("one_minus_square")(lambda t, _, x: t.op("Mul", t.op("Add", 1, x), t.op("Sub", 1, x)))
