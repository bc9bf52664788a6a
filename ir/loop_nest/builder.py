"""Builds a fused kernel by hand."""

from __future__ import annotations

import difflib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from npulab.ir.analysis.inference import infer
from npulab.ir.analysis.verifier import verify as verify_graph
from npulab.ir.build.builder import Emitter, Names
from npulab.ir.core import dtypes
from npulab.ir.core.definition import OPS
from npulab.ir.core.graph import NOTHING, Graph, Node, Value
from npulab.ir.core.types import TensorType
from npulab.ir.loop_nest.nest import (
    BROADCAST,
    COMPUTE_TYPES,
    ELEMENTWISE,
    FUSED,
    LOAD,
    OUTPUT,
    REDUCTIONS,
    SCALAR,
    SCALAR_OPERANDS,
    STORE,
    LoopNest,
    Schedule,
    View,
    dense_strides,
)
from npulab.support.errors import GraphError, InputError, ShapeError, UnsupportedError

Axes = str | Sequence[str] | None
Extents = Sequence[int] | None


def kernel_node(
    name: str, op: str, inputs: Sequence[Value], view: View, schedule: Schedule, attrs: Mapping[str, Any] = NOTHING
) -> Node:
    """A node of a kernel's body, whose one output has its name, this view and the inferred dtype."""
    try:
        typed = OPS[op].read_attrs(attrs)
    except ShapeError as error:
        raise ShapeError(f"{op} node {name!r}: {error}") from None
    (result,) = infer(name, op, inputs, typed)
    output = Value(name, result) if op == OUTPUT else view.value(name, result.dtype)
    return Node(name, op, tuple(inputs), (output,), typed, marks=schedule.marks)


def scalar_attrs(value: Any, dtype: Any) -> dict[str, Any]:
    array = np.asarray(value)
    dtype = dtypes.as_dtype(dtype if dtype is not None else "float32" if type(value) is float else array.dtype)
    if dtype in dtypes.INTEGERS and not np.array_equal(array.astype(dtype), array):
        raise InputError(f"{value!r} does not fit {dtype.name}")
    return {"value": array.astype(dtype), "dtype": dtype}


def with_scalars(inputs: Sequence[Any], scalar: Callable[[Any, Any], Value]) -> list[Value]:
    """The operands, with `scalar(number, dtype)` for each number, in the dtype of the tensors beside it."""
    peers = [each.dtype for each in inputs if isinstance(each, Value) and each.dtype != dtypes.BOOL]
    return [
        each if isinstance(each, Value) else scalar(each, peers[0] if peers and np.isscalar(each) else None)
        for each in inputs
    ]


class KernelBuilder:
    """Builds one loop nest. The keywords are its axes with their sizes, outermost first.

    Views default to row-major ones. Where a method takes `repeats` and `strides`, they run parallel to its `axes`.
    """

    def __init__(self, name: str = "kernel", /, **axes: int) -> None:
        for axis, size in axes.items():
            if not isinstance(size, int | np.integer) or size < 1:
                raise InputError(f"the size of axis {axis!r} must be a whole number of 1 or more, not {size!r}")
        self.name = name
        self.sizes = {axis: int(size) for axis, size in axes.items()}
        self.axes = tuple(axes)
        self._names = Names()
        self._data: list[Value] = []
        self._nodes: list[Node] = []
        self._scalars: set[str] = set()
        self._grown: dict[tuple[Value, tuple[int, ...]], Value] = {}

    def data(self, name: str, dtype: Any, shape: Iterable[int]) -> Value:
        """Add a buffer in global memory, which is an input of the kernel."""
        if name in self._names.taken:
            raise GraphError(f"the name {name!r} is taken")
        self._data.append(Value(self._names.fresh(name), TensorType(dtype, shape)))
        return self._data[-1]

    def scalar(self, value: Any, dtype: Any = None, *, name: str | None = None) -> Value:
        """A single number with no buffer. A Python float is a float32 unless `dtype` says otherwise."""
        return self.add(SCALAR, [], View((), (), ()), name, **scalar_attrs(value, dtype))

    def load(
        self,
        data: Value,
        axes: Axes = None,
        *,
        repeats: Extents = None,
        strides: Extents = None,
        offset: int = 0,
        name: str | None = None,
    ) -> Value:
        """Read a buffer. `axes` says which loop walks each of its dimensions; by default, the innermost ones do."""
        shape = data.type.static_shape
        if strides is None:
            chosen = self.axes[max(len(self.axes) - len(shape), 0) :] if axes is None else self._axes(axes)
            if len(chosen) != len(shape):
                raise ShapeError(
                    f"the axes {list(chosen)} cannot walk {data!r}; give one for each dimension, or strides"
                )
            axes, strides = chosen, dense_strides(shape)
            repeats = repeats or [1 if extent == 1 else self.sizes[axis] for axis, extent in zip(chosen, shape)]
        elif repeats is None:
            repeats = [self.sizes[axis] if stride else 1 for axis, stride in zip(self._axes(axes), strides)]
        return self.add(LOAD, [data], self._view(axes, repeats, strides), name, offset=offset)

    def broadcast(
        self, x: Value, axes: Axes = None, *, repeats: Extents = None, strides: Extents = None, name: str | None = None
    ) -> Value:
        """Grow a tensor or a Scalar along these axes, or along all."""
        grown = self._view(axes, repeats, strides)
        if strides is None:
            grown = View.dense(self.axes, tuple(map(max, grown.repeats, self._repeats(x))))
        return self.add(BROADCAST, [x], grown, name)

    def op(self, op: str, /, *inputs: Any, strides: Extents = None, name: str | None = None, **attrs: Any) -> Value:
        """An elementwise op. A number becomes a Scalar, and an operand gets a Broadcast where hardware needs one."""
        op = known_op(op, ELEMENTWISE)
        operands = with_scalars(inputs, self.scalar)
        repeats = tuple(map(max, zip(*map(self._repeats, operands), [1] * len(self.axes))))
        for index, value in enumerate(operands):
            is_whole = self._repeats(value) == repeats and value.name not in self._scalars
            if not is_whole and not (value.type.size == 1 and index in SCALAR_OPERANDS.get(op, ())):
                if (value, repeats) not in self._grown:
                    self._grown[value, repeats] = self.broadcast(value, repeats=repeats, name=f"{value.name}/broadcast")
                operands[index] = self._grown[value, repeats]
        return self.add(op, operands, self._view(None, repeats, strides), name, **attrs)

    def reduce(self, op: str, x: Value, axes: Axes = None, *, name: str | None = None) -> Value:
        """Sum, Mean, Max, Min, Prod, Any or All along these axes, or along all."""
        chosen = self._axes(axes)
        repeats = [1 if axis in chosen else repeat for axis, repeat in zip(self.axes, self._repeats(x))]
        return self.add(known_op(op, REDUCTIONS), [x], View.dense(self.axes, repeats), name)

    def store(
        self,
        x: Value,
        axes: Axes = None,
        *,
        repeats: Extents = None,
        strides: Extents = None,
        offset: int = 0,
        dtype: Any = None,
        name: str | None = None,
    ) -> Value:
        """Write a tensor, row-major in the order of `axes`. A Scalar fills the whole view, in `dtype` if given."""
        x = x if isinstance(x, Value) else self.scalar(x, dtype)
        if repeats is None and x.name not in self._scalars:
            own = dict(zip(self.axes, self._repeats(x)))
            repeats = [own[axis] for axis in self._axes(axes)]
        return self.add(STORE, [x], self._view(axes, repeats, strides), name, offset=offset, dtype=dtype)

    def output(self, *stores: Value, shape: Iterable[int] | None = None, name: str | None = None) -> Value:
        """Add a result of the kernel, which these Stores write. Its shape defaults to that of the one Store."""
        if shape is None:
            if len(stores) != 1:
                raise ShapeError("an Output needs its shape, unless exactly one Store writes it")
            if "axes" not in stores[0].marks:
                raise GraphError(f"an Output takes Stores, but {stores[0].name!r} lies in global memory")
            view = View.of(stores[0])
            walked = iter(sorted((pair for pair in zip(view.strides, view.repeats) if pair[1] > 1), reverse=True))
            shape = [repeat if repeat == 1 else next(walked)[1] for repeat in view.repeats]
        return self.add(OUTPUT, stores, View((), (), ()), name, shape=tuple(shape))

    def add(self, op: str, inputs: Sequence[Value], view: View, name: str | None = None, **attrs: Any) -> Value:
        """Add any kernel op with exactly this view, scheduled inside all the loops."""
        op = known_op(op, COMPUTE_TYPES)
        name = self._names.fresh(name or op.removeprefix("kernel.").lower())
        self._nodes.append(kernel_node(name, op, inputs, view, Schedule.default(op, self.axes), attrs))
        if op == SCALAR:
            self._scalars.add(name)
        return self._nodes[-1].output

    def nest(self) -> LoopNest:
        outputs = tuple(node.output for node in self._nodes if node.op == OUTPUT)
        if not outputs:
            raise GraphError(f"the kernel {self.name!r} has no Output")
        body = Graph(self.name, tuple(self._data), tuple(self._nodes), outputs, "kernel")
        return LoopNest(self.axes, tuple(self.sizes.values()), body)

    def call(self, builder: Emitter, *operands: Any) -> Any:
        """Add the kernel to a larger graph, with an operand for each Data. Gives its result, or a tuple of them."""
        nest = self.nest()
        return builder.op(FUSED, *operands, name=self.name, **nest.attrs)

    def build(self, *, verify: bool = True) -> Graph:
        """A graph of this one kernel, whose inputs and outputs have the names of its Data and Output nodes."""
        nest = self.nest()
        node = Node(self.name, FUSED, nest.body.inputs, nest.body.outputs, nest.attrs)
        graph = Graph(self.name, nest.body.inputs, (node,), nest.body.outputs, "kernel")
        if verify:
            verify_graph(graph)
        return graph

    def _axes(self, axes: Axes) -> tuple[str, ...]:
        chosen = self.axes if axes is None else (axes,) if isinstance(axes, str) else tuple(axes)
        if unknown := [axis for axis in chosen if axis not in self.sizes]:
            raise InputError(f"the kernel has no axis {unknown[0]!r}; it has {', '.join(self.axes) or 'none'}")
        if len(set(chosen)) != len(chosen):
            raise InputError(f"the axes {list(chosen)} repeat")
        return chosen

    def _repeats(self, value: Value) -> tuple[int, ...]:
        if "axes" not in value.marks:
            raise GraphError(f"{value.name!r} lies in global memory; load it first")
        return View.of(value).along(self.axes).repeats

    def _view(self, axes: Axes, repeats: Extents, strides: Extents) -> View:
        chosen = self._axes(axes)
        repeats = [self.sizes[axis] for axis in chosen] if repeats is None else repeats
        strides = dense_strides(repeats) if strides is None else strides
        if not len(chosen) == len(repeats) == len(strides):
            raise ShapeError(f"the axes {list(chosen)} need one repeat and one stride each")
        return View(chosen, tuple(repeats), tuple(strides)).along(self.axes)


def known_op(op: str, table: Mapping[str, Any]) -> str:
    name = "kernel." + op.removeprefix("kernel.")
    if name not in table:
        close = [each for each in table if ELEMENTWISE.get(each) == op]
        close += difflib.get_close_matches(name, table, 1, 0.8)
        raise UnsupportedError(f"{name} here" + (f" (did you mean {close[0]}?)" if close else ""))
    return name
