"""A linear layer in each of the forms in which language models are deployed. Weights are (..., inputs, outputs)."""

from __future__ import annotations

from functools import cached_property

import numpy as np

from npulab.ir.build.builder import Emitter
from npulab.ir.core.dtypes import FLOAT32, DType, as_dtype
from npulab.ir.core.graph import Value
from npulab.ir.ops.rules import require

INT8 = as_dtype("int8")
LARGEST_INT8 = 127
_LEAST_SCALE = float(np.finfo(np.float32).tiny)  # of a row of zeros


class Rows:
    """What linear layers multiply. Those that share it also share its quantizer."""

    def __init__(self, b: Emitter, x: Value, name: str) -> None:
        self._b, self._x, self._name = b, x, name

    def times(self, name: str, weight: Value, scale: Value | None = None, block_size: int = 0) -> Value:
        """With a scale for each block of inputs only the weight is quantized. With one for each output, both are."""
        b, dtype = self._b, self._x.dtype
        if scale and block_size:
            attrs = {"axis": -2, "block_size": block_size}
            weight = b.add("DequantizeLinear", [weight, scale], attrs, name=f"{name}/dequantize").output
        if not scale or block_size:
            return b.add("MatMul", [self._x, weight], name=name).output
        require(weight.dtype == INT8, f"without a block_size a weight with a scale must be int8, not {weight.type}")
        steps, row_scale = self._quantized
        y = _cast(b, b.op("MatMulInteger", steps, weight, name=name), FLOAT32, f"{name}/sum")
        y = b.op("Mul", b.op("Mul", y, scale, name=f"{name}/by_column"), row_scale, name=f"{name}/by_row")
        return _cast(b, y, dtype, f"{name}/result")

    @cached_property
    def _quantized(self) -> tuple[Value, Value]:
        """Each row as int8, and the scale that maps 127 to its largest magnitude."""
        b, name = self._b, f"{self._name}/quantize"
        x = _cast(b, self._x, FLOAT32, f"{name}/wide")
        largest = b.op("ReduceMax", b.op("Abs", x, name=f"{name}/abs"), [-1], name=f"{name}/largest")
        step = b.op("Div", largest, LARGEST_INT8, name=f"{name}/step")
        scale = b.op("Max", step, _LEAST_SCALE, name=f"{name}/scale")
        steps = b.op("Round", b.op("Div", x, scale, name=f"{name}/steps"), name=f"{name}/round")
        return _cast(b, steps, INT8, name), scale


def _cast(b: Emitter, x: Value, dtype: DType, name: str) -> Value:
    return x if x.dtype == dtype else b.add("Cast", [x], {"to": dtype}, name=name).output
