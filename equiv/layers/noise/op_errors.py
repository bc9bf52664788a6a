"""How much each op may round on the way to its result."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from npulab.equiv.layers import tuning
from npulab.equiv.layers.noise.precision import unit_of
from npulab.equiv.layers.recompute import Operands
from npulab.interp.step.nodes import call_for
from npulab.ir import Array, Node, Trait
from npulab.ir.core import dtypes
from npulab.ir.core.rule_table import RuleTable


@dataclass(frozen=True)
class OpError:
    """How an op rounds on the way to one element of its first result."""

    # How many terms it adds up, in any order, in float32 or wider.
    terms: float = 1
    # The size of numbers that cancel in it, as 1 does in 1 + erf(x). Its error follows those, however small the result.
    cancelling: float | Array = 0.0
    # The like, of numbers that even a 16-bit kernel keeps in float32. Infinite where no digit may be left.
    cancelling_wide: float | Array = 0.0


OP_ERRORS: RuleTable[Callable[[Node, Array, Operands], OpError]] = RuleTable()
_FUNCTION = tuning.TERMS_OF_A_FUNCTION


@OP_ERRORS.of(
    "Add", "Sub", "Mul", "Div", "Neg", "Abs", "Relu", "Clip", "Max", "Min", "Where", "Cast", "DequantizeLinear"
)
@OP_ERRORS.of("MaxPool", "GlobalMaxPool", "ReduceMax", "ReduceMin", "TopK", "DynamicQuantizeLinear", Trait.CONTROL)
def _rounds_once(node: Node, x: Array, operands: Operands) -> OpError:
    return OpError()


@OP_ERRORS.of("HardSigmoid", "Softplus", "Elu", "Celu", "Selu")
def _cancels_a_one(node: Node, x: Array, operands: Operands) -> OpError:
    return OpError(_FUNCTION, 1.0)


@OP_ERRORS.of(
    "Sigmoid", "Tanh", "Erf", "Erfc", "Expm1", "Log1p", "Sin", "Cos", "Acos", "Asin", "Sinh", "Asinh", "Atanh"
)
def _approximated(node: Node, x: Array, operands: Operands) -> OpError:
    """Libraries bound the absolute error of these, as of a sigmoid made of a tanh, but only as float32 has it."""
    return OpError(_FUNCTION, cancelling_wide=1.0)


@OP_ERRORS.of("Swish")
def _approximated_gate(node: Node, x: Array, operands: Operands) -> OpError:
    return OpError(_FUNCTION, cancelling_wide=np.abs(x))


@OP_ERRORS.of("Gelu", "HardSwish", "Mish")
def _gated(node: Node, x: Array, operands: Operands) -> OpError:
    return OpError(_FUNCTION, np.nan_to_num(np.abs(x), posinf=0) / 2)


@OP_ERRORS.of(Trait.ELEMENTWISE)
def _function(node: Node, x: Array, operands: Operands) -> OpError:
    return OpError(_FUNCTION)


@OP_ERRORS.of("Softmax", "LogSoftmax")
def _softmax(node: Node, x: Array, operands: Operands) -> OpError:
    return OpError(_FUNCTION + x.shape[node.attrs["axis"]], float(node.op == "LogSoftmax"))


@OP_ERRORS.of("RNN", "GRU", "LSTM")
def _recurrent(node: Node, x: Array, operands: Operands) -> OpError:
    return OpError(_longest_axis(operands), 2.0)


@OP_ERRORS.of("Resize", "GridSample", "RoiAlign", "DeformConv")
def _by_coordinates(node: Node, x: Array, operands: Operands) -> OpError:
    """A coordinate is off in proportion to the axis, and not to its root."""
    finite = x[np.isfinite(x)].astype(np.float64)
    return OpError(_longest_axis(operands) ** 2, float(np.abs(finite).mean()) if finite.size else 0.0)


@OP_ERRORS.of("DFT", "STFT")
def _fourier(node: Node, x: Array, operands: Operands) -> OpError:
    """An angle reaches a turn for each sample, and the errors of all add up, even in a part that is exactly 0."""
    axis = -2 if node.op == "STFT" or len(operands) < 3 or operands[2] is None else int(operands[2])
    bins = call_for(node, operands, True).results[0].static_shape[axis]
    length = max(bins * 2 if node.attrs["onesided"] else bins, 1)
    summed = _by_coordinates(node, x, operands).cancelling * math.tau * math.sqrt(length)
    return OpError(length**2, summed / length if node.attrs.get("inverse") else summed)


@OP_ERRORS.of(Trait.CONVOLUTION)
def _convolution(node: Node, x: Array, operands: Operands) -> OpError:
    weights = operands[1]
    return OpError(1 if weights is None else math.prod(weights.shape[1:]))


@OP_ERRORS.of(Trait.MATMUL)
def _product(node: Node, x: Array, operands: Operands) -> OpError:
    return OpError(x.shape[0 if node.attrs.get("transA") else -1])


@OP_ERRORS.of("BatchNormalization")
def _batch_norm(node: Node, x: Array, operands: Operands) -> OpError:
    scale, _, mean, variance = (_per_channel(x, each) for each in operands[1:])
    if node.attrs["training_mode"]:
        return _standardizing(x, (0, *range(2, x.ndim)), scale, node.attrs["epsilon"])
    return OpError(_FUNCTION, np.abs(mean * scale) / np.sqrt(variance + node.attrs["epsilon"]))


@OP_ERRORS.of("LayerNormalization")
def _layer_norm(node: Node, x: Array, operands: Operands) -> OpError:
    axes = tuple(range(node.attrs["axis"] % x.ndim, x.ndim))
    return _standardizing(x, axes, np.asarray(operands[1], np.float64), node.attrs["epsilon"])


@OP_ERRORS.of("InstanceNormalization", "GroupNormalization")
def _group_norm(node: Node, x: Array, operands: Operands) -> OpError:
    if not x.size:
        return OpError()
    shape, scale = (len(x), node.attrs.get("num_groups", x.shape[1]), -1), _per_channel(x, operands[1])
    groups, scales = x.reshape(shape), np.broadcast_to(scale, x.shape).reshape(shape)
    found = _standardizing(groups, (2,), scales, node.attrs["epsilon"], one_pass=node.op == "GroupNormalization")
    return OpError(found.terms, *(np.reshape(each, x.shape) for each in (found.cancelling, found.cancelling_wide)))


@OP_ERRORS.of("MeanVarianceNormalization")
def _mean_variance_norm(node: Node, x: Array, operands: Operands) -> OpError:
    axes = tuple(node.attrs["axes"] or range(x.ndim))
    return _standardizing(x, axes, np.ones(()), node.attrs["epsilon"] ** 2, one_pass=True)


def _standardizing(x: Array, axes: tuple[int, ...], scale: Array, epsilon: float, one_pass: bool = False) -> OpError:
    """Most kernels compute x * gain + (bias - mean * gain), in which mean * gain cancels.

    `one_pass` is for the ops whose variance ONNX itself defines as E[x^2] - E[x]^2, in which the mean's square does.
    """
    if not x.size:
        return OpError()
    x, terms = x.astype(np.float64), _FUNCTION + math.prod(x.shape[axis] for axis in axes)
    mean, variance = x.mean(axes, keepdims=True), x.var(axes, keepdims=True) + epsilon
    gain = np.abs(scale) / np.sqrt(variance)
    if not one_pass:
        return OpError(terms, np.abs(mean) * gain, np.broadcast_to(0.0, x.shape))
    growth = math.sqrt(terms) * mean**2 / variance
    is_lost = growth * tuning.NUDGE * unit_of(dtypes.FLOAT32) > 1
    return OpError(terms, np.abs(mean) * gain, np.where(is_lost, np.inf, growth * np.abs(x - mean) * gain))


def _per_channel(x: Array, array: Array | None) -> Array:
    return np.asarray(array, np.float64).reshape(-1, *[1] * (x.ndim - 2))


@OP_ERRORS.of("ReduceLogSumExp", "ReduceLogSum")
def _logarithm_of_a_sum(node: Node, x: Array, operands: Operands) -> OpError:
    return OpError(_FUNCTION + _reduced(node, x, operands), 1.0)


@OP_ERRORS.of(Trait.REDUCTION, Trait.POOLING)
def _reduction(node: Node, x: Array, operands: Operands) -> OpError:
    return OpError(_reduced(node, x, operands))


def _reduced(node: Node, x: Array, operands: Operands) -> float:
    """How many elements go into one: a window, whole axes, or for a running sum an axis at most."""
    if window := node.attrs.get("kernel_shape"):
        return float(math.prod(window))
    result = call_for(node, operands, True).results[0]
    return x.size / result.size if result.is_static and 0 < result.size < x.size else _longest_axis([x])


def error_of(node: Node, x: Array, operands: Operands) -> OpError:
    """`x` is the first operand that is present."""
    return (OP_ERRORS.get(node) or _unknown)(node, x, operands)


def _unknown(node: Node, x: Array, operands: Operands) -> OpError:
    return OpError(_FUNCTION + _longest_axis(operands))


def _longest_axis(arrays: Operands) -> int:
    return max((size for array in arrays if array is not None for size in array.shape), default=1)
