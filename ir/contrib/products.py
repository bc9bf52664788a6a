"""Matrix products and convolutions that have taken in a transpose, a factor or an activation."""

from __future__ import annotations

from npulab.ir.build.builder import Emitter
from npulab.ir.contrib.activations import fast_gelu
from npulab.ir.contrib.defining import contrib, rank_of
from npulab.ir.contrib.parts import cast, channels_to_back, channels_to_front, plus, times, wide
from npulab.ir.core.definition import OPS, Floats, Ints
from npulab.ir.core.graph import Value
from npulab.ir.ops.rules import require
from npulab.support.errors import UnsupportedError

_CONV_ACTIVATIONS = ("Relu", "Tanh", "Sigmoid", "LeakyRelu", "HardSigmoid", "HardSwish")
_GEMM_ACTIVATIONS = (*_CONV_ACTIVATIONS, "Elu", "Selu", "Softplus", "Softsign", "ThresholdedRelu")


def _transposed(b: Emitter, x: Value, matrix: int, batch: int) -> Value:
    """With `batch`, the rows come first and the batch axes after them. A vector stays as it is."""
    if not (matrix or batch) or (rank := rank_of(x)) < 2:
        return x
    perm = [*range(1, rank - 1), 0, rank - 1] if batch else list(range(rank))
    return b.add("Transpose", [x], {"perm": (*perm[:-2], perm[-1], perm[-2]) if matrix else perm}).output


@contrib("FusedMatMul")
def fused_matmul(
    b: Emitter,
    left: Value,
    right: Value,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Value:
    factors = [_transposed(b, left, transA, transBatchA), _transposed(b, right, transB, transBatchB)]
    # The sums are scaled before they are rounded, which is what keeps attention scores within float16.
    product = b.op("MatMul", *(each if alpha == 1 else wide(b, each) for each in factors))
    return cast(b, times(b, product, alpha), left.dtype)


@contrib("TransposeMatMul")
def transpose_matmul(
    b: Emitter, left: Value, right: Value, *, alpha: float = 1.0, transA: int = 0, transB: int = 0
) -> Value:
    return fused_matmul(b, left, right, alpha=alpha, transA=transA, transB=transB)


@contrib("GemmFastGelu")
def gemm_fast_gelu(b: Emitter, x: Value, weights: Value, bias: Value | None = None) -> Value:
    return fast_gelu(b, b.op("MatMul", x, weights), bias)


@contrib("FusedGemm")
def fused_gemm(
    b: Emitter,
    left: Value,
    right: Value,
    bias: Value | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
) -> Value:
    y: Value = b.op("Gemm", left, right, bias, alpha=alpha, beta=beta, transA=transA, transB=transB)
    if not activation:
        return y
    if activation not in _GEMM_ACTIVATIONS:
        raise UnsupportedError(f"the activation {activation!r}")
    given = {"alpha": activation_alpha, "beta": activation_beta, "gamma": activation_gamma}
    return b.add(activation, [y], {name: given[name] for name in OPS[activation].attributes}).output


@contrib("FusedConv")
def fused_conv(
    b: Emitter,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    residual: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints | None = None,
    group: int = 1,
    kernel_shape: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
    activation: str = "",
    activation_params: Floats = (),
) -> Value:
    window = {"auto_pad": auto_pad, "dilations": dilations, "kernel_shape": kernel_shape, "pads": pads}
    y = b.add("Conv", [x, weights, bias], {**window, "strides": strides, "group": group}).output
    y = plus(b, y, residual)
    if not activation:
        return y
    if activation not in (*_CONV_ACTIVATIONS, "Clip"):
        raise UnsupportedError(f"the activation {activation!r}")
    names = ("min", "max") if activation == "Clip" else OPS[activation].attributes
    require(not names or len(activation_params) == len(names), f"{activation} needs {len(names)} activation_params")
    if activation == "Clip":
        return b.add("Clip", [y, *activation_params]).output
    return b.add(activation, [y], dict(zip(names, activation_params))).output


@contrib("NhwcConv")
def nhwc_conv(
    b: Emitter,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints | None = None,
    group: int = 1,
    kernel_shape: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Value:
    """The weights have their channels last too."""
    window = {"auto_pad": auto_pad, "dilations": dilations, "kernel_shape": kernel_shape, "pads": pads}
    operands = [channels_to_front(b, x), channels_to_front(b, weights), bias]
    return channels_to_back(b, b.add("Conv", operands, {**window, "strides": strides, "group": group}).output)
