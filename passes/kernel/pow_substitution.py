"""Replaces powers with small constant exponents by cheaper ops."""

from dataclasses import dataclass

import numpy as np

from npulab.ir import Node, Value
from npulab.ir.core import dtypes
from npulab.ir.loop_nest.nest import SCALAR
from npulab.passes.kernel.base import KernelPass, KernelRewriter
from npulab.passes.rewrite import Replacement

_WHOLE = (0, 1, 2, 3, 4)
_FLOAT_ONLY = (0.5, -0.5, -1, -2)


@dataclass(frozen=True)
class PowSubstitution(KernelPass):
    """Write a Pow with a Scalar exponent as products, a Sqrt or a Reciprocal. Sqrt differs at -0 and -inf."""

    name = "pow-substitution"
    changes_special_values = True

    # An exponent this near to 0.5 or -0.5 counts as that.
    tolerance: float = 1e-7

    def rewrite(self, node: Node, k: KernelRewriter) -> Replacement:
        if node.op != "kernel.Pow" or (exponent := _constant(node.operands[1], k)) is None:
            return None
        if abs(abs(exponent) - 0.5) <= self.tolerance:
            exponent = 0.5 if exponent > 0 else -0.5
        if exponent not in _allowed(node):
            return None

        def op(name: str, *inputs: Value) -> Value:
            return k.op(name, *inputs, like=node)

        if exponent == 0:
            dtype = node.output.dtype
            return op("Broadcast", k.op(SCALAR, like=node, value=np.ones((), dtype), dtype=dtype))
        power = x = k.whole(node.operands[0], node)
        if abs(exponent) == 0.5:
            power = op("Sqrt", x)
        elif abs(exponent) > 1:
            square = op("Mul", x, x)
            power = square if abs(exponent) == 2 else op("Mul", square, x if exponent == 3 else square)
        return op("Reciprocal", power) if exponent < 0 else power


def _allowed(node: Node) -> tuple[float, ...]:
    base, exponent = (value.dtype for value in node.operands)
    if base not in dtypes.FLOATS:
        # A float exponent makes the power a float, which does not wrap as a product of integers does.
        return _WHOLE if exponent in dtypes.INTEGERS else (0,)
    # In float16, x * x overflows from 256 on and loses digits below 0.008, where 1 / x^2 is still an ordinary number.
    return _WHOLE + (_FLOAT_ONLY[:-1] if base == dtypes.FLOAT16 else _FLOAT_ONLY)


def _constant(value: Value, k: KernelRewriter) -> float | None:
    chain = k.broadcast_chain(value)
    scalar = k.producer(chain[-1].operands[0] if chain else value, SCALAR)
    return scalar and float(scalar.attrs["value"].astype(scalar.output.dtype).astype(value.dtype))
