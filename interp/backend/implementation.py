"""An op's implementation in JAX, and the call that describes one use of it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, TypeVar

import jax.numpy as jnp
import numpy as np

from npulab.ir import Array, DType, Node, TensorType, Trait, Value
from npulab.ir.analysis.inference import infer
from npulab.ir.core import dtypes
from npulab.ir.core.graph import fingerprint
from npulab.ir.core.limits import check_tensor_bytes
from npulab.ir.core.rule_table import RuleTable
from npulab.ir.ops.control import static_operands
from npulab.support.errors import ExecutionError, ShapeError

Tensor = Any  # a NumPy array, a JAX array or a tracer
Function = Callable[..., Any]
FunctionT = TypeVar("FunctionT", bound=Function)
Runs = Literal["flat", "host", "xla"]


@dataclass(frozen=True, eq=False)
class Call:
    """An op with its attributes and its results' types. Calls that compile alike are equal."""

    op: str
    attrs: Mapping[str, Any]
    # One for each output of the node. A size that depends on the data is None.
    results: tuple[TensorType, ...]
    # The values of the op's static operands, by position.
    statics: Mapping[int, Array]
    wide: bool
    # The first operand's dtype in the graph, which a wide run hides.
    declared: DType | None = None
    key: str = field(init=False)

    def __post_init__(self) -> None:
        parts = self.op, fingerprint(self.attrs), self.results, fingerprint(self.statics), self.wide, self.declared
        object.__setattr__(self, "key", repr(parts))

    def __getitem__(self, attribute: str) -> Any:
        return self.attrs[attribute]

    @cached_property
    def shape(self) -> tuple[int, ...]:
        return self.results[0].static_shape

    @cached_property
    def implementation(self) -> Implementation:
        found = IMPLEMENTATIONS.find(self.op, self.attrs)
        assert found is not None
        return found

    @property
    def dtype(self) -> DType:
        return self.results[0].dtype

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Call) and self.key == other.key

    def __repr__(self) -> str:
        return self.key


@dataclass(frozen=True)
class Implementation:
    function: Function
    runs: Runs
    guard: Function | None
    step: Function | None


IMPLEMENTATIONS: RuleTable[Implementation] = RuleTable()


def implements(
    *ops: str | Trait, runs: Runs = "xla", guard: Function | None = None, step: Function | None = None
) -> Callable[[FunctionT], FunctionT]:
    """Register `function(call, *operands)`, which gives a tensor or a sequence of them. Jit mode always traces it.

    `runs` says what step mode does with it:
      "xla"   traces it for each shape, and runs it primitive by primitive on shared programs.
      "flat"  is for elementwise ops: the operands are broadcast and cut into chunks of a few fixed sizes.
      "host"  is for data movement: it gets NumPy arrays, so it must be written over `namespace(...)`.
    A static operand always arrives as a NumPy array. Unless it is a host implementation, floats under 32 bits arrive as
    float32; every result is rounded to its dtype afterwards. `guard(call, *operands)` calls `reject` for the
    values that the op does not take, on arrays and tracers alike. `step(call, *arrays)` replaces step mode's way, to
    share compiles between shapes.
    """

    def register(function: FunctionT) -> FunctionT:
        IMPLEMENTATIONS.of(*ops)(Implementation(function, runs, guard, step))
        return function

    return register


def namespace(*tensors: Tensor) -> Any:
    """NumPy where every tensor is on the host, and jax.numpy otherwise."""
    return np if all(tensor is None or isinstance(tensor, np.ndarray | np.generic) for tensor in tensors) else jnp


def computed_dtype(dtype: DType) -> DType:
    return dtypes.FLOAT32 if dtype in dtypes.FLOATS and dtype.itemsize < 4 else dtype


def as_computed(tensor: Tensor) -> Tensor:
    return None if tensor is None else as_dtype(tensor, computed_dtype(tensor.dtype))


def make_call(node: Node, operands: Sequence[Tensor], wide: bool) -> Call:
    """Infer the node again on the operands' real shapes, which also checks what was left open until now."""
    statics = {index: np.array(operands[index]) for index in static_positions(node)}
    values: list[Value | None] = []
    for index, (value, operand) in enumerate(zip(node.inputs, operands)):
        if value and index in statics:
            statics[index].flags.writeable = False
            values.append(Value.of(value.name, statics[index].astype(value.dtype, copy=False)))
        else:
            values.append(value and Value(value.name, TensorType(value.dtype, operand.shape)))
    try:
        inferred = infer(node.name, node.op, values, node.attrs)[: len(node.outputs)]
    except ShapeError as error:
        raise ExecutionError(str(error)) from None
    results = tuple(TensorType(dtypes.widened(each.dtype) if wide else each.dtype, each.shape) for each in inferred)
    for result in results:
        if result.is_static:
            check_tensor_bytes(result.size * result.dtype.itemsize, f"the result of {node!r}")
    return Call(node.op, node.attrs, results, statics, wide, node.operands[0].dtype if node.operands else None)


def static_positions(node: Node) -> list[int]:
    return sorted(static_operands(node))


def apply(call: Call, *operands: Tensor) -> tuple[Tensor, ...]:
    """The implementation, and its guard where it is traced. Step mode has put arrays to the guard already."""
    if (guard := call.implementation.guard) and namespace(*operands) is not np:
        guard(call, *(call.statics.get(index, operand) for index, operand in enumerate(operands)))
    return unguarded(call, *operands)


def unguarded(call: Call, *operands: Tensor) -> tuple[Tensor, ...]:
    """The implementation itself, on arrays or tracers, with each result rounded to its dtype."""
    chosen = call.implementation
    arguments = [call.statics.get(index, operand) for index, operand in enumerate(operands)]
    if chosen.runs != "host":
        arguments = list(map(as_computed, arguments))
    return rounded(call, chosen.function(call, *arguments))


def rounded(call: Call, results: Any) -> tuple[Tensor, ...]:
    results = results if isinstance(results, tuple | list) else (results,)
    return tuple(as_dtype(result, wanted.dtype) for result, wanted in zip(results, call.results))


def as_dtype(tensor: Tensor, dtype: DType) -> Tensor:
    tensor = np.asarray(tensor) if isinstance(tensor, np.generic) else tensor
    return tensor if tensor.dtype == dtype else tensor.astype(dtype)
