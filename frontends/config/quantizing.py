"""The types in which a model is deployed, and its weights rounded to them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from npulab.ir import Array, DType, TensorType
from npulab.ir.core import dtypes
from npulab.support.errors import InputError, UnsupportedError

# The type of the weights, and how many inputs share a scale. With 0 all do, and the activations are quantized too.
_QUANTIZED = {"w8a8": ("int8", 0), "w8a16": ("int8", 128), "w4a16": ("int4", 128)}
_OTHER_NAMES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16", "int4": "w4a16", "w4": "w4a16"}


@dataclass(frozen=True)
class Precision:
    name: str
    activations: DType  # and all weights that are not quantized
    quantized: DType | None = None
    block_size: int = 0

    def scale_type(self, shape: tuple[int, ...]) -> TensorType:
        *stack, inputs, outputs = shape
        if self.block_size:
            return TensorType(self.activations, (*stack, -(-inputs // self.block_size), outputs))
        return TensorType(dtypes.FLOAT32, (*stack, 1, outputs) if stack else (outputs,))

    def quantize(self, weight: Array) -> tuple[Array, Array]:
        """Steps and scales, by rounding to the nearest step of a range that is symmetric about zero."""
        assert self.quantized is not None
        weight, inputs, most = weight.astype(np.float32), weight.shape[-2], dtypes.info(self.quantized).max
        block, kind = self.block_size or inputs, self.scale_type(weight.shape)
        scale = (np.maximum.reduceat(np.abs(weight), range(0, inputs, block), axis=-2) / most).astype(kind.dtype)
        step = np.where(scale == 0, 1, scale.astype(np.float32)).repeat(block, axis=-2)[..., :inputs, :]
        steps = np.rint(weight / step).clip(-most, most).astype(np.int8)
        return steps.astype(self.quantized), scale.reshape(kind.static_shape)


def read_precision(dtype: Any, activations: Any, published: str) -> Precision:
    """`published` is the name of the model's own type."""
    name = _name(dtype)
    if name not in _QUANTIZED:
        real = _real(name, f"dtype must be float32, float16, bfloat16, {', '.join(_QUANTIZED)}")
        if activations is not None and _name(activations) != name:
            raise InputError(f"activations goes with a quantized dtype, and {name} is none")
        return Precision(name, real)
    between = _name(activations) if activations is not None else "float16" if published == "float16" else "bfloat16"
    weights, block_size = _QUANTIZED[name]
    return Precision(name, _real(between, "activations must be a float type"), dtypes.as_dtype(weights), block_size)


def _name(spec: Any) -> str:
    text = spec.lower() if isinstance(spec, str) else spec
    try:
        return _OTHER_NAMES.get(str(text)) or dtypes.as_dtype(text).name
    except UnsupportedError:
        return str(text)


def _real(name: str, rule: str) -> DType:
    if name not in (dtype.name for dtype in dtypes.REALS):
        raise InputError(f"{rule}, not {name!r}")
    return dtypes.as_dtype(name)
