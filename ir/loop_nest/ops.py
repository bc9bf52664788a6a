"""Kernel ops. Inference gives their dtypes; each tensor's view is declared, and the kernel as a whole verified."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from npulab.ir.core.definition import OPS, Ints, Strings, Trait, define, register
from npulab.ir.core.dtypes import BOOL, NUMBERS, Array, DType
from npulab.ir.core.graph import Graph, Value
from npulab.ir.core.types import TensorType
from npulab.ir.loop_nest.nest import BROADCAST, ELEMENTWISE, FUSED, LOAD, OUTPUT, REDUCTIONS, SCALAR, STORE, LoopNest
from npulab.ir.loop_nest.verifier import verify_nest
from npulab.ir.ops import elementwise
from npulab.ir.ops.rules import common_dtype, require


@define(FUSED, outputs=None, level="kernel")
def fused(*operands: Value, axes: Strings, sizes: Ints, body: Graph) -> list[TensorType]:
    verify_nest(LoopNest(axes, sizes, body))
    require(len(operands) == len(body.inputs), f"it has {len(operands)} inputs for {len(body.inputs)} Data buffers")
    for operand, data in zip(operands, body.inputs):
        require(operand.type.agrees_with(data.type), f"its input {operand!r} does not fit its Data {data!r}")
    return [value.type for value in body.outputs]


@define(SCALAR, Trait.FILL, level="kernel")
def scalar(*, value: Array, dtype: DType) -> TensorType:
    """`value` may be wider than `dtype`, as a norm's epsilon is. Only a wide run then sees all its digits."""
    require(value.shape == (), "its value must be a single number")
    return TensorType(dtype, ())


@define(LOAD, Trait.MOVEMENT, level="kernel")
def load(data: Value, *, offset: int = 0) -> TensorType:
    return TensorType(data.dtype, None)


@define(BROADCAST, Trait.MOVEMENT, level="kernel")
def broadcast(x: Value, *, dtype: DType | None = None) -> TensorType:
    return TensorType(x.dtype if dtype is None else dtype, None)


@define(STORE, Trait.MOVEMENT, level="kernel")
def store(x: Value, *, offset: int = 0, dtype: DType | None = None) -> TensorType:
    return broadcast(x, dtype=dtype)


@define(OUTPUT, level="kernel")
def output(*stores: Value, shape: Ints) -> TensorType:
    return TensorType(common_dtype(*stores), shape)


def _shapeless(value: Value) -> Value:
    return Value(value.name, TensorType(value.dtype, None))


def _elementwise(name: str) -> None:
    tensor_op = OPS[ELEMENTWISE[name]]

    def infer(*operands: Value, **attrs: Any) -> Any:
        return tensor_op.infer(*map(_shapeless, operands), **attrs)

    record = replace(tensor_op, name=name, infer=infer, level="kernel", standard=False)
    register(replace(record, operands=("a", "b"), required=2, variadic=False) if record.variadic else record)


def _reduction(name: str) -> None:
    @define(name, Trait.REDUCTION, level="kernel")
    def infer(x: Value) -> TensorType:
        return TensorType(common_dtype(x, among={BOOL} if name in ("kernel.Any", "kernel.All") else NUMBERS), None)


for _name in ELEMENTWISE:
    if _name != "kernel.MaskedFill":  # which takes its operands in another order
        _elementwise(_name)
for _name in REDUCTIONS:
    _reduction(_name)


@define("kernel.MaskedFill", Trait.ELEMENTWISE, level="kernel")
def masked_fill(x: Value, mask: Value, value: Value) -> TensorType:
    return elementwise.where(*map(_shapeless, (mask, value, x)))
