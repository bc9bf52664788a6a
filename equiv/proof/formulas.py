"""One element of each elementwise op as a z3 formula: integers are bit-vectors, and floats are reals."""

from __future__ import annotations

import operator
from collections.abc import Callable
from fractions import Fraction
from functools import reduce
from typing import Any

import z3

from npulab.equiv.inputs.solver import Formula
from npulab.equiv.numeric.terms import Operation
from npulab.ir import DType, Trait
from npulab.ir.core import dtypes
from npulab.ir.core.graph import fingerprint
from npulab.ir.core.rule_table import RuleTable

# A rule is given the step and an element of each operand, which is None where the operand is absent.
FORMULAS: RuleTable[Callable[..., Formula]] = RuleTable()


def sort_of(dtype: DType, context: z3.Context) -> Any:
    if dtype in dtypes.INTEGERS:
        return z3.BitVecSort(dtypes.BITS[dtype], context)
    return z3.BoolSort(context) if dtype == dtypes.BOOL else z3.RealSort(context)


def literal(number: Any, dtype: DType, context: z3.Context) -> Formula:
    if dtype in dtypes.INTEGERS:
        return z3.BitVecVal(int(number), dtypes.BITS[dtype], context)
    if dtype == dtypes.BOOL:
        return z3.BoolVal(bool(number), context)
    return z3.RealVal(str(Fraction(float(number))), context)


def is_unsigned(dtype: DType) -> bool:
    return dtype in dtypes.INTEGERS and dtypes.info(dtype).min == 0


def less(dtype: DType, a: Formula, b: Formula) -> Formula:
    return z3.ULT(a, b) if is_unsigned(dtype) else a < b


def _given(step: Operation) -> DType:
    return step.reads[0].value.dtype


@FORMULAS.of(Trait.ELEMENTWISE)
def uninterpreted(step: Operation, *operands: Formula) -> Formula:
    """All that is known is that equal operands give equal results."""
    present = [each for each in operands if each is not None]
    name = repr((step.node.op, fingerprint(step.node.attrs), [term and term.value.dtype for term in step.operands]))
    result = sort_of(step.results[0].value.dtype, present[0].ctx)
    return z3.Function(name, *(each.sort() for each in present), result)(*present)


def _plain(formula: Callable[..., Formula], *ops: str) -> None:
    FORMULAS.of(*ops)(lambda step, *operands: formula(*operands))


def _ordered(formula: Callable[..., Formula], op: str) -> None:
    """`formula` is given the dtype's own "less than" first."""
    FORMULAS.of(op)(lambda step, *operands: formula(lambda a, b: less(_given(step), a, b), *operands))


_plain(lambda *xs: reduce(operator.add, xs), "Add", "Sum")
_plain(operator.sub, "Sub")
_plain(operator.mul, "Mul")
_plain(operator.neg, "Neg")
_plain(operator.eq, "Equal")
_plain(operator.and_, "BitwiseAnd")
_plain(operator.or_, "BitwiseOr")
_plain(operator.xor, "BitwiseXor")
_plain(operator.invert, "BitwiseNot")
_plain(z3.And, "And")
_plain(z3.Or, "Or")
_plain(operator.ne, "Xor")
_plain(z3.Not, "Not")
_plain(z3.If, "Where")
_ordered(lambda lt, a, b: lt(a, b), "Less")
_ordered(lambda lt, a, b: lt(b, a), "Greater")
_ordered(lambda lt, a, b: z3.Not(lt(b, a)), "LessOrEqual")
_ordered(lambda lt, a, b: z3.Not(lt(a, b)), "GreaterOrEqual")
_ordered(lambda lt, *xs: reduce(lambda a, b: z3.If(lt(a, b), b, a), xs), "Max")
_ordered(lambda lt, *xs: reduce(lambda a, b: z3.If(lt(b, a), b, a), xs), "Min")
_ordered(lambda lt, x: z3.If(lt(x, 0), -x, x), "Abs")
_ordered(lambda lt, x: z3.If(lt(x, 0), 0, x), "Relu")


@FORMULAS.of("Clip")
def _clip(step: Operation, x: Formula, low: Formula = None, high: Formula = None) -> Formula:
    raised = x if low is None else z3.If(less(_given(step), x, low), low, x)
    return raised if high is None else z3.If(less(_given(step), high, raised), high, raised)


@FORMULAS.of("Reciprocal")
def _reciprocal(step: Operation, x: Formula) -> Formula:
    """Of a variable it is uninterpreted, so that x / x is not taken for 1."""
    if z3.is_rational_value(x) and x.as_fraction():
        return z3.RealVal(str(1 / x.as_fraction()), x.ctx)
    return z3.Function("reciprocal", x.sort(), x.sort())(x)


@FORMULAS.of("Div")
def _divide(step: Operation, a: Formula, b: Formula) -> Formula:
    if z3.is_real(a):
        return a * _reciprocal(step, b)
    return z3.UDiv(a, b) if is_unsigned(_given(step)) else a / b


@FORMULAS.of("Mod")
def _modulo(step: Operation, a: Formula, b: Formula) -> Formula:
    if z3.is_real(a):
        return uninterpreted(step, a, b)
    return z3.URem(a, b) if is_unsigned(_given(step)) else z3.SRem(a, b) if step.node.attrs["fmod"] else a % b


@FORMULAS.of("Pow")
def _power(step: Operation, x: Formula, exponent: Formula) -> Formula:
    if z3.is_real(x) and z3.is_rational_value(exponent) and exponent.as_fraction() in (1, 2, 3, 4):
        return reduce(operator.mul, [x] * int(exponent.as_fraction()))
    return uninterpreted(step, x, exponent)


@FORMULAS.of("BitShift")
def _shift(step: Operation, x: Formula, places: Formula) -> Formula:
    if step.node.attrs["direction"] == "LEFT":
        return x << places
    return z3.LShR(x, places) if is_unsigned(_given(step)) else x >> places


@FORMULAS.of("Cast")
def _cast(step: Operation, x: Formula) -> Formula:
    """A cast that rounds is uninterpreted: over the reals it would vanish, and with it what it does."""
    source, target = _given(step), step.results[0].value.dtype
    if source == target:
        return x
    if source == dtypes.BOOL and (target in dtypes.INTEGERS or target in dtypes.REALS):
        return z3.If(x, literal(1, target, x.ctx), literal(0, target, x.ctx))
    if target == dtypes.BOOL:
        return x != 0
    if source in dtypes.INTEGERS and target in dtypes.INTEGERS:
        extra = dtypes.BITS[target] - dtypes.BITS[source]
        if extra <= 0:
            return z3.Extract(dtypes.BITS[target] - 1, 0, x)
        return z3.ZeroExt(extra, x) if is_unsigned(source) else z3.SignExt(extra, x)
    if source in dtypes.REALS and target in dtypes.REALS and target.itemsize > source.itemsize:
        return x
    return uninterpreted(step, x)
