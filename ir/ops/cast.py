"""Conversions between element types."""

from __future__ import annotations

from npulab.ir.core.definition import Trait, define
from npulab.ir.core.dtypes import BITS, DType
from npulab.ir.core.graph import Value
from npulab.ir.core.types import TensorType
from npulab.ir.ops.elementwise import mapped
from npulab.ir.ops.rules import like, require, require_choice


@define("Cast", Trait.ELEMENTWISE)
def cast(x: Value, *, to: DType, saturate: int = 1, round_mode: str = "up") -> TensorType:
    require_choice("round_mode", round_mode, ("up", "down", "nearest"))
    return mapped(to, (x,), lambda element: element)


@define("BitCast", Trait.ELEMENTWISE | Trait.DISCONTINUOUS)
def bit_cast(x: Value, *, to: DType) -> TensorType:
    require(BITS[x.dtype] == BITS[to], f"{x.dtype.name} and {to.name} differ in width")
    return like(x, to)
