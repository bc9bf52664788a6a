"""Activations that take attributes, and Dropout. Each default is ONNX's, which is rounded to float32."""

from __future__ import annotations

from npulab.ir.core.definition import Trait, define
from npulab.ir.core.dtypes import BOOL, FLOATS, NUMBERS
from npulab.ir.core.graph import Value
from npulab.ir.core.types import TensorType
from npulab.ir.ops.rules import common_dtype, like, require, require_choice, require_scalar, require_stretches

MAP = Trait.ELEMENTWISE


def _activated(x: Value) -> TensorType:
    return like(x, common_dtype(x, among=FLOATS))


@define("Gelu", MAP)
def gelu(x: Value, *, approximate: str = "none") -> TensorType:
    require_choice("approximate", approximate, ("none", "tanh"))
    return _activated(x)


@define("PRelu", MAP)
def prelu(x: Value, slope: Value) -> TensorType:
    require_stretches(slope.shape, x.shape)
    return like(x, common_dtype(x, slope, among=NUMBERS))


@define("LeakyRelu", MAP)
def leaky_relu(x: Value, *, alpha: float = 0.009999999776482582) -> TensorType:
    return _activated(x)


@define("Elu", MAP)
@define("Swish", MAP)
@define("ThresholdedRelu", MAP | Trait.DISCONTINUOUS)
def with_alpha(x: Value, *, alpha: float = 1.0) -> TensorType:
    return _activated(x)


@define("Celu", MAP)
def celu(x: Value, *, alpha: float = 1.0) -> TensorType:
    require(alpha != 0, "alpha is 0")
    return _activated(x)


@define("Selu", MAP)
def selu(x: Value, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323) -> TensorType:
    return _activated(x)


@define("HardSigmoid", MAP)
def hard_sigmoid(x: Value, *, alpha: float = 0.20000000298023224, beta: float = 0.5) -> TensorType:
    return _activated(x)


@define("Shrink", MAP | Trait.DISCONTINUOUS)
def shrink(x: Value, *, bias: float = 0.0, lambd: float = 0.5) -> TensorType:
    return like(x, common_dtype(x, among=NUMBERS))


@define("Dropout", static=["ratio", "training_mode"])
def dropout(
    x: Value, ratio: Value | None = None, training_mode: Value | None = None, *, seed: int | None = None
) -> list[TensorType]:
    require_scalar(ratio, training_mode)
    return [_activated(x), like(x, BOOL)]
