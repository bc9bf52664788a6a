"""Elementwise ops. Those that exporters use for shape arithmetic also carry small tensors' values."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np

from npulab.ir import dims
from npulab.ir.core import dtypes
from npulab.ir.core.definition import OPS, Trait, define
from npulab.ir.core.dtypes import BOOL, FLOATS, INTEGERS, NUMBERS, DType
from npulab.ir.core.graph import Value
from npulab.ir.core.types import MAX_CARRIED, TensorType
from npulab.ir.dims import SymDim
from npulab.ir.ops.rules import (
    broadcast,
    carried,
    carrying,
    common_dtype,
    like,
    require,
    require_choice,
    require_scalar,
)

Carry = Callable[..., Any]
MAP = Trait.ELEMENTWISE
SYMMETRIC = MAP | Trait.COMMUTATIVE
JUMPS = MAP | Trait.DISCONTINUOUS


def _stored(element: Any, dtype: DType) -> Any:
    """An element as the dtype holds it, or None where that is not certain."""
    if element is None:
        return None
    if isinstance(element, SymDim):
        # A size times a huge factor may wrap round, and its formula would not.
        modest = max(map(abs, element.terms.values())) < 2 ** (dtypes.BITS[dtype] // 2)
        return element if dtype in dtypes.INDICES and modest else None
    if dtype == BOOL:
        return bool(element)
    if dtype in INTEGERS:
        limits = dtypes.info(dtype)
        return int(element) if limits.min <= element <= limits.max else None
    if dtype not in dtypes.REALS:
        return None
    with np.errstate(over="ignore"):
        return float(np.array(element).astype(dtype))


def mapped(dtype: DType, operands: tuple[Value, ...], carry: Carry | None = None) -> TensorType:
    """The type of an elementwise result, with `carry` applied to the elements that are known."""
    result = TensorType(dtype, broadcast(*(value.shape for value in operands)))
    if carry and any(value.elements for value in operands) and result.is_static and 0 < result.size <= MAX_CARRIED:
        contents = zip(*(np.broadcast_to(np.asarray(carried(value)), result.static_shape).flat for value in operands))
        return carrying(dtype, result.shape, [_stored(carry(*group), dtype) for group in contents])
    formats = [value.type.format for value in operands if value.rank == result.rank and value.type.format != "ND"]
    return replace(result, format=formats[0]) if formats else result


def _known(formula: Carry) -> Carry:
    return lambda *elements: dims.known(formula, *elements)


def _concrete(formula: Carry) -> Carry:
    return lambda *elements: (
        formula(*elements) if all(isinstance(e, int | float) and math.isfinite(e) for e in elements) else None
    )


def _divide(a: Any, b: Any) -> Any:
    if b == 0:
        return None
    if isinstance(a, float):
        return a / b
    if isinstance(a, int) and isinstance(b, int):
        return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)
    # Div truncates and // floors, so the two agree on exact quotients and on sizes.
    return a // b if a // b * b == a or (dims.at_least(a, 0) and dims.at_least(b, 0)) else None


def _exact_power(x: float, exponent: float) -> float | None:
    """Whole powers and roots of whole numbers, on which every implementation of pow agrees."""
    if x < 0 or x != int(x) or x > 2**24 or (exponent != 0.5 and exponent not in range(25)):
        return None
    result = math.sqrt(x) if exponent == 0.5 else x ** int(exponent)
    return result if result == int(result) and 0 < result <= 2**24 else None


def _comparison(compare: Callable[[Any, Any], bool]) -> Carry:
    def carry(a: Any, b: Any) -> bool | None:
        if not isinstance(a, SymDim) and not isinstance(b, SymDim):
            return compare(a, b)
        # The upper end of a symbol is a convention, so only the lower end may decide.
        low = dims.bounds(a - b)[0]
        high = -dims.bounds(b - a)[0]
        low, high = (-math.inf if low < -(2**30) else low), (math.inf if high > 2**30 else high)
        answers = {compare(low, 0), compare(high, 0), *([compare(0, 0)] if low <= 0 <= high else [])}
        return answers.pop() if len(answers) == 1 else None

    return _known(carry)


def _extreme(symbolic: Carry, concrete: Carry) -> Carry:
    def carry(*xs: Any) -> Any:
        if not isinstance(xs[0], float):
            return reduce(symbolic, xs)
        return None if xs.count(0) > 1 else _concrete(concrete)(*xs)  # the sign of a tie of zeros is open

    return _known(carry)


def _unary(name: str, among: Collection[DType] = FLOATS, traits: Trait = MAP, carry: Carry | None = None) -> None:
    @define(name, traits)
    def infer(x: Value) -> TensorType:
        return mapped(common_dtype(x, among=among), (x,), carry)


def _binary(name: str, among: Collection[DType], traits: Trait, carry: Carry | None = None) -> None:
    @define(name, traits)
    def infer(a: Value, b: Value) -> TensorType:
        dtype = common_dtype(a, b, among=among)
        return mapped(BOOL if Trait.DISCONTINUOUS in traits else dtype, (a, b), carry)


def _variadic(name: str, carry: Carry | None = None) -> None:
    @define(name, SYMMETRIC)
    def infer(*inputs: Value) -> TensorType:
        return mapped(common_dtype(*inputs, among=NUMBERS), inputs, carry)


for _name in (
    *("Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "Cos", "Cosh", "Sin", "Sinh", "Tan", "Tanh", "Erf"),
    *("Exp", "Expm1", "Log", "Log1p", "Sigmoid", "Softplus", "Softsign", "HardSwish", "Mish"),
):
    _unary(_name)
define("Erfc", Trait.ELEMENTWISE, standard=False)(OPS["Erf"].infer)
_unary("Reciprocal", carry=_concrete(lambda x: 1 / x if x else None))
_unary("Sqrt", carry=_concrete(lambda x: math.sqrt(x) if x >= 0 else None))
_unary("Floor", traits=JUMPS, carry=_concrete(lambda x: math.copysign(math.floor(x), x)))
_unary("Ceil", traits=JUMPS, carry=_concrete(lambda x: math.copysign(math.ceil(x), x)))
_unary("Round", traits=JUMPS)
_unary("Sign", NUMBERS, JUMPS)
_unary("Abs", NUMBERS, carry=_concrete(abs))
_unary("Neg", NUMBERS, carry=_known(operator.neg))
_unary("Relu", NUMBERS)
_unary("Not", {BOOL}, carry=_known(operator.not_))
_unary("BitwiseNot", INTEGERS)

_binary("Add", NUMBERS, SYMMETRIC, _known(operator.add))
_binary("Sub", NUMBERS, MAP, _known(operator.sub))
_binary("Mul", NUMBERS, SYMMETRIC, _known(operator.mul))
_binary("Div", NUMBERS, MAP, _known(_divide))
_binary("And", {BOOL}, SYMMETRIC, _known(operator.and_))
_binary("Or", {BOOL}, SYMMETRIC, _known(operator.or_))
_binary("Xor", {BOOL}, SYMMETRIC, _known(operator.xor))
for _name in ("BitwiseAnd", "BitwiseOr", "BitwiseXor"):
    _binary(_name, INTEGERS, SYMMETRIC)
_binary("Equal", dtypes.CODES, JUMPS | SYMMETRIC, _comparison(operator.eq))
_binary("Less", NUMBERS, JUMPS, _comparison(operator.lt))
_binary("LessOrEqual", NUMBERS, JUMPS, _comparison(operator.le))
_binary("Greater", NUMBERS, JUMPS, _comparison(operator.gt))
_binary("GreaterOrEqual", NUMBERS, JUMPS, _comparison(operator.ge))

_variadic("Max", _extreme(dims.maximum, lambda *xs: max(xs)))
_variadic("Min", _extreme(dims.minimum, lambda *xs: min(xs)))
_variadic("Sum")
_variadic("Mean")


@define("Pow", MAP)
def power(x: Value, exponent: Value) -> TensorType:
    common_dtype(exponent, among=NUMBERS)
    return mapped(common_dtype(x, among=NUMBERS), (x, exponent), _concrete(_exact_power))


@define("Mod", JUMPS)
def modulo(a: Value, b: Value, *, fmod: int = 0) -> TensorType:
    carry = None if fmod or a.dtype in FLOATS else _known(lambda x, y: None if y == 0 else x % y)
    return mapped(common_dtype(a, b, among=NUMBERS), (a, b), carry)


@define("Where", MAP)
def where(condition: Value, x: Value, y: Value) -> TensorType:
    require(condition.dtype == BOOL, f"the condition must be bool, not {condition.dtype.name}")
    return mapped(common_dtype(x, y), (condition, x, y), lambda c, a, b: None if c is None else a if c else b)


@define("Clip", MAP)
def clip(x: Value, min: Value | None = None, max: Value | None = None) -> TensorType:
    require_scalar(min, max)
    return like(x, common_dtype(x, min, max, among=NUMBERS))


@define("IsNaN", JUMPS)
def is_nan(x: Value) -> TensorType:
    common_dtype(x, among=FLOATS)
    return like(x, BOOL)


@define("IsInf", JUMPS)
def is_inf(x: Value, *, detect_negative: int = 1, detect_positive: int = 1) -> TensorType:
    return is_nan(x)


@define("BitShift", MAP)
def bit_shift(x: Value, places: Value, *, direction: str) -> TensorType:
    require_choice("direction", direction, ("LEFT", "RIGHT"))
    return mapped(common_dtype(x, places, among=INTEGERS), (x, places))
