"""The parts of a fused kernel: its loop nest, each node's schedule, and each tensor's view."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from npulab.ir.core import dtypes
from npulab.ir.core.dtypes import Array, DType
from npulab.ir.core.graph import Graph, Node, Value
from npulab.ir.core.types import TensorType

FUSED = "kernel.Fused"
SCALAR = "kernel.Scalar"
LOAD = "kernel.Load"
BROADCAST = "kernel.Broadcast"
STORE = "kernel.Store"
OUTPUT = "kernel.Output"

_SAME_NAME = (
    *("Abs", "Acos", "Acosh", "Add", "And", "Asin", "Asinh", "Atan", "Atanh", "BitwiseAnd", "BitwiseNot", "BitwiseOr"),
    *("BitwiseXor", "Cast", "Ceil", "Cos", "Cosh", "Div", "Equal", "Erf", "Erfc", "Exp", "Expm1", "Floor", "Gelu"),
    *("GreaterOrEqual", "HardSwish", "IsInf", "IsNaN", "Less", "LessOrEqual", "Log1p", "Mish", "Mod", "Mul", "Neg"),
    *("Not", "Or", "PRelu", "Pow", "Reciprocal", "Relu", "Round", "Sigmoid", "Sign", "Sin", "Sinh", "Softplus"),
    *("Softsign", "Sqrt", "Sub", "Tan", "Tanh", "Xor", "BitShift", "Greater"),
    *("Celu", "Elu", "HardSigmoid", "LeakyRelu", "Selu", "Shrink", "Swish", "ThresholdedRelu"),
)
# Each kernel op that computes, with the tensor op whose arithmetic it has.
ELEMENTWISE = {f"kernel.{name}": name for name in _SAME_NAME} | {
    "kernel.Ln": "Log",
    "kernel.Maximum": "Max",
    "kernel.Minimum": "Min",
    "kernel.Select": "Where",
    "kernel.MaskedFill": "Where",  # with the operands in another order
}
REDUCTIONS = {f"kernel.{name}": f"Reduce{name}" for name in ("Sum", "Mean", "Max", "Min", "Prod")} | {
    "kernel.Any": "ReduceMax",
    "kernel.All": "ReduceMin",
}
COMPUTE_TYPES: dict[str, str | None] = {
    SCALAR: None,
    OUTPUT: None,
    LOAD: "load",
    STORE: "store",
    BROADCAST: "broadcast",
    **dict.fromkeys(ELEMENTWISE, "elementwise"),
    **dict.fromkeys(REDUCTIONS, "reduce"),
}

# Where a vector instruction takes one number in place of a tensor.
SCALAR_OPERANDS: dict[str, tuple[int, ...]] = {
    **{f"kernel.{name}": (1,) for name in ("Add", "Sub", "Mul", "Div", "Maximum", "Minimum", "Pow", "PRelu")},
    **{f"kernel.{name}": (1,) for name in ("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual")},
    "kernel.Select": (1, 2),
    "kernel.MaskedFill": (2,),
    BROADCAST: (0,),
}


def dense_strides(repeats: Sequence[int]) -> tuple[int, ...]:
    """Row-major strides, with 0 where the extent is 1."""
    return tuple(0 if repeat == 1 else math.prod(repeats[index + 1 :]) for index, repeat in enumerate(repeats))


def last_writers(addresses: Array, size: int) -> Array:
    """For each address below `size`, the position of the last write to it, or -1."""
    writers = np.full(size, -1)
    np.maximum.at(writers, addresses, np.arange(addresses.size))
    return writers


def poison(dtype: DType) -> Array:
    """What an Output holds where no Store wrote, as a list of one element."""
    junk = np.nan if dtype in dtypes.FLOATS else True if dtype == dtypes.BOOL else dtypes.info(dtype).max // 3 * 2
    return np.array([junk]).astype(dtype)


@dataclass(frozen=True, slots=True)
class View:
    """How a tensor lies along named axes. Its value's shape is `repeats`; `strides` count elements."""

    axes: tuple[str, ...]
    repeats: tuple[int, ...]
    strides: tuple[int, ...]

    @staticmethod
    def of(value: Value) -> View:
        return View(value.marks["axes"], value.type.static_shape, value.marks["strides"])

    @staticmethod
    def dense(axes: Sequence[str], repeats: Sequence[int]) -> View:
        return View(tuple(axes), tuple(repeats), dense_strides(repeats))

    def value(self, name: str, dtype: DType) -> Value:
        """A tensor with this view."""
        return Value(name, TensorType(dtype, self.repeats), marks={"axes": self.axes, "strides": self.strides})

    def along(self, axes: tuple[str, ...]) -> View:
        """The same view over other axes. One that the tensor lacks has repeat 1 and stride 0."""
        if axes == self.axes:
            return self
        repeats, strides = dict(zip(self.axes, self.repeats)), dict(zip(self.axes, self.strides))
        return View(axes, tuple(repeats.get(axis, 1) for axis in axes), tuple(strides.get(axis, 0) for axis in axes))

    @property
    def size(self) -> int:
        return math.prod(self.repeats)

    @property
    def reach(self) -> tuple[int, int]:
        """The lowest and the highest address, counted from the view's offset."""
        ends = [(repeat - 1) * stride for repeat, stride in zip(self.repeats, self.strides)]
        return sum(min(end, 0) for end in ends), sum(max(end, 0) for end in ends)

    @property
    def order(self) -> list[int]:
        """The positions of the axes, by falling stride."""
        return sorted(range(len(self.axes)), key=lambda index: -self.strides[index])

    @property
    def is_dense(self) -> bool:
        """Whether the addresses are 0 to size - 1, each once, in whatever order."""
        return self.is_nested and self.reach == (0, self.size - 1)

    @property
    def is_nested(self) -> bool:
        """Whether each stride steps over all the smaller ones, which shows that no two elements share an address."""
        span = 0
        for stride, repeat in sorted(zip(map(abs, self.strides), self.repeats)):
            if repeat > 1 and stride <= span:
                return False
            span += (repeat - 1) * stride
        return True

    def addresses(self, offset: int = 0, xp: Any = np) -> Array:
        """Every element's address, in an array of the shape `repeats`."""
        total = xp.full((), offset, dtype=int)
        for repeat, stride in zip(self.repeats, self.strides):
            total = total[..., None] + xp.arange(repeat) * stride
        return total  # type: ignore[no-any-return]

    def survivors(self) -> Array:
        """For each element, the row-major position of the last one that was written to its address."""
        _, places = np.unique(self.addresses().ravel(), return_inverse=True)
        return last_writers(places, self.size)[places].reshape(self.repeats)


@dataclass(frozen=True, slots=True)
class Schedule:
    """Where a node runs, and as what. A node keeps these in its marks."""

    sched_axes: tuple[str, ...]  # the enclosing loops, outermost first
    loop_axis: str | None  # the innermost loop that is really emitted, once that has been chosen
    compute_type: str | None
    api_type: str

    @staticmethod
    def of(node: Node) -> Schedule:
        return Schedule(*(node.marks[name] for name in Schedule.__slots__))

    @staticmethod
    def default(op: str, axes: Sequence[str], loop_axis: str | None = None) -> Schedule:
        kind = COMPUTE_TYPES[op]
        return Schedule(tuple(axes), loop_axis, kind, "compute") if kind else Schedule((), None, None, "buffer")

    @property
    def marks(self) -> Mapping[str, Any]:
        return {name: getattr(self, name) for name in Schedule.__slots__}


@dataclass(frozen=True)
class LoopNest:
    """What a kernel.Fused node holds. The body's inputs are its Data buffers, one for each operand of the node."""

    axes: tuple[str, ...]
    sizes: tuple[int, ...]
    body: Graph

    @staticmethod
    def of(node: Node) -> LoopNest:
        return LoopNest(**node.attrs)

    @property
    def attrs(self) -> dict[str, Any]:
        return {"axes": self.axes, "sizes": self.sizes, "body": self.body}

    def with_nodes(self, nodes: Sequence[Node]) -> LoopNest:
        return replace(self, body=replace(self.body, nodes=tuple(nodes)))

    def view(self, value: Value) -> View:
        """A tensor's view along all the axes, in the order of the loops."""
        return View.of(value).along(self.axes)

    def reduced(self, node: Node) -> tuple[int, ...]:
        """The positions of the axes that a reduction removes: it has a stride there on its input and none after."""
        before, after = self.view(node.operands[0]), self.view(node.output)
        return tuple(index for index, (old, new) in enumerate(zip(before.strides, after.strides)) if old and not new)

    def is_scalar(self, value: Value) -> bool:
        """Whether the value comes straight from a Scalar, and so has no buffer."""
        return value.name in self.body.producers and self.body.producers[value.name].op == SCALAR

    def sole_dense_store(self, output: Node) -> View | None:
        """The view of an Output's one Store, if that writes each element exactly once."""
        view = self.view(output.operands[0])
        return view if len(output.operands) == 1 and view.is_dense and view.size == output.output.type.size else None

    def stored_addresses(self, output: Node) -> Array:
        """Every address that an Output's Stores write, in the order of writing."""
        stores = [self.body.producers[value.name] for value in output.operands]
        return np.concatenate([self.view(store.output).addresses(store.attrs["offset"]).ravel() for store in stores])

    @property
    def is_regular(self) -> bool:
        """Whether every tensor spans each axis wholly or not at all, as in all kernels that fusion makes."""
        views = [self.view(node.output) for node in self.body.nodes if node.op != OUTPUT]
        return all(repeat in (1, size) for view in views for repeat, size in zip(view.repeats, self.sizes))
