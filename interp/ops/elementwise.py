"""Runs the elementwise ops."""

from __future__ import annotations

from functools import reduce

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero

from npulab.interp.backend.flat import in_chunks, run_flat
from npulab.interp.backend.guards import reject
from npulab.interp.backend.implementation import Call, Function, Tensor, as_computed, implements, namespace
from npulab.interp.ops.cast import converted
from npulab.ir import Array, DType
from npulab.ir.core import dtypes


def _softplus(x: Tensor) -> Tensor:
    return jnp.logaddexp(x, 0)


def _relu(x: Tensor) -> Tensor:
    # -0 and NaN pass through, and the gradient at 0 is 0.
    return jnp.where(x > 0, x, lax.stop_gradient(jnp.where(x < 0, 0, x)))


_FORMULAS: dict[str, Function] = {
    "Abs": jnp.abs,
    "Acos": jnp.arccos,
    "Acosh": jnp.arccosh,
    "Add": jnp.add,
    "And": jnp.logical_and,
    "Asin": jnp.arcsin,
    "Asinh": jnp.arcsinh,
    "Atan": jnp.arctan,
    "Atanh": jnp.arctanh,
    "BitwiseAnd": jnp.bitwise_and,
    "BitwiseNot": jnp.bitwise_not,
    "BitwiseOr": jnp.bitwise_or,
    "BitwiseXor": jnp.bitwise_xor,
    "Ceil": jnp.ceil,
    "Cos": jnp.cos,
    "Cosh": jnp.cosh,
    "Equal": jnp.equal,
    "Erf": lax.erf,
    "Erfc": lax.erfc,
    "Exp": jnp.exp,
    "Expm1": jnp.expm1,
    "Floor": jnp.floor,
    "Greater": jnp.greater,
    "GreaterOrEqual": jnp.greater_equal,
    "HardSwish": lambda x: x * jnp.clip(x / 6 + 0.5, 0, 1),
    "IsNaN": jnp.isnan,
    "Less": jnp.less,
    "LessOrEqual": jnp.less_equal,
    "Log": jnp.log,
    "Log1p": jnp.log1p,
    "Max": lambda *xs: reduce(jnp.maximum, xs),
    "Mean": lambda *xs: reduce(jnp.add, xs) / len(xs),
    "Min": lambda *xs: reduce(jnp.minimum, xs),
    "Mish": lambda x: x * jnp.tanh(_softplus(x)),
    "Mul": jnp.multiply,
    "Neg": jnp.negative,
    "Not": jnp.logical_not,
    "Or": jnp.logical_or,
    "Reciprocal": jnp.reciprocal,
    "Relu": _relu,
    "Round": jnp.rint,
    "Sigmoid": jax.nn.sigmoid,
    "Sign": lambda x: jnp.where(x == 0, 0, jnp.sign(x)),
    "Sin": jnp.sin,
    "Sinh": jnp.sinh,
    "Softplus": _softplus,
    "Softsign": lambda x: x / (1 + jnp.abs(x)),
    "Sqrt": jnp.sqrt,
    "Sub": jnp.subtract,
    "Sum": lambda *xs: reduce(jnp.add, xs),
    "Tan": jnp.tan,
    "Tanh": jnp.tanh,
    "Xor": jnp.logical_xor,
}


@implements(*_FORMULAS, runs="flat")
def formula(call: Call, *operands: Tensor) -> Tensor:
    return _FORMULAS[call.op](*operands)


def _refuse_zero_divisor(call: Call, a: Tensor, b: Tensor) -> None:
    if b.dtype in dtypes.INTEGERS:
        reject(b == 0, "integer division by zero")


@implements("Div", runs="flat", guard=_refuse_zero_divisor)
def divide(call: Call, a: Tensor, b: Tensor) -> Tensor:
    return lax.div(*jnp.broadcast_arrays(a, b))


@implements("Mod", runs="flat", guard=_refuse_zero_divisor)
def modulo(call: Call, a: Tensor, b: Tensor) -> Tensor:
    if call["fmod"]:
        return jnp.fmod(a, b)
    rest = jnp.mod(a, b)
    return jnp.copysign(rest, b) if a.dtype in dtypes.FLOATS else rest


def _square(_: None, x: Tensor) -> tuple[Tensor]:
    return (x * x,)


def _power_step(call: Call, x: Array, exponent: Array) -> Tensor:
    if x.dtype in dtypes.FLOATS and exponent.size == 1 and exponent.item() == 2:
        return in_chunks(_square, None, [as_computed(x)], call.shape, call.dtype)
    return run_flat(call, [x, exponent])


@jax.custom_jvp
def _real_power(x: Tensor, exponent: Tensor) -> Tensor:
    # Squares are by far the commonest power, and a product is correctly rounded where pow need not be.
    return jnp.where(exponent == 2, x * x, jnp.power(x, exponent))


def _power_tangent(primals: tuple[Tensor, Tensor], tangents: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    """A product has no slope in the exponent. That slope is NaN for a negative base, so it counts only if asked for."""
    (x, exponent), result = primals, _real_power(*primals)
    slopes = exponent * jnp.power(x, jnp.where(exponent == 0, 1, exponent - 1)), result * jnp.log(x + (x == 0))
    return result, sum(slope * each for slope, each in zip(slopes, tangents) if not isinstance(each, SymbolicZero))


_real_power.defjvp(_power_tangent, symbolic_zeros=True)


@implements("Pow", runs="flat", step=_power_step)
def power(call: Call, x: Tensor, exponent: Tensor) -> Tensor:
    if x.dtype in dtypes.FLOATS:
        return _real_power(x, exponent.astype(x.dtype))
    if exponent.dtype in dtypes.FLOATS:
        return converted(jnp.power(x.astype(jnp.float64), exponent.astype(jnp.float64)), x.dtype)
    # A negative power truncates to 0, except that of 1 and -1, where only its parity counts.
    # Past 63 every other base has overflowed, and JAX reads only six bits of an exponent.
    unit = jnp.abs(x) == 1
    whole = jnp.power(x, jnp.where(unit, exponent & 1, jnp.clip(exponent, 0, 63)).astype(x.dtype))
    return jnp.where((exponent < 0) & ~unit, 0, whole)


@implements("Where", runs="host")
def where(call: Call, condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    return namespace(condition, x, y).where(condition, x, y)


def _bounds(dtype: DType, low: Tensor = None, high: Tensor = None) -> list[Tensor]:
    """An absent bound is the dtype's largest finite number."""
    ends = np.array([dtypes.info(dtype).min, dtypes.info(dtype).max], dtype)
    return [as_computed(ends[side, ...]) if bound is None else bound for side, bound in enumerate((low, high))]


def _clip_step(call: Call, x: Array, *bounds: Array | None) -> Tensor:
    return run_flat(call, [x, *(bound.reshape(()) for bound in _bounds(call.dtype, *bounds))])


@implements("Clip", runs="flat", step=_clip_step)
def clip(call: Call, x: Tensor, *bounds: Tensor) -> Tensor:
    low, high = _bounds(call.dtype, *bounds)
    raised = jnp.where(x < low, low, x)
    return jnp.where(raised > high, high, raised).reshape(x.shape)


@implements("IsInf", runs="flat")
def is_inf(call: Call, x: Tensor) -> Tensor:
    return (jnp.isposinf(x) & bool(call["detect_positive"])) | (jnp.isneginf(x) & bool(call["detect_negative"]))


@implements("BitShift", runs="flat")
def bit_shift(call: Call, x: Tensor, places: Tensor) -> Tensor:
    return jnp.left_shift(x, places) if call["direction"] == "LEFT" else jnp.right_shift(x, places)
