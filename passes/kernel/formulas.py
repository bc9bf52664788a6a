"""Each tensor op that can be fused, written in kernel ops."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from typing import TypeAlias

from npulab.ir import OPS, Node, Trait, Value
from npulab.ir.core import dtypes
from npulab.ir.loop_nest.nest import ELEMENTWISE, dense_strides
from npulab.ir.ops.movement import slice_of
from npulab.ir.ops.reduce import reduced_axes
from npulab.ir.ops.rules import int_list
from npulab.passes.kernel.sketch import NoSharedLoops, Sketch, SketchTensor

Formula: TypeAlias = Callable[[Sketch, Node], SketchTensor | Sequence[SketchTensor]]
FORMULAS: dict[str, Formula] = {}
_KERNEL_NAMES = {op: name.removeprefix("kernel.") for name, op in ELEMENTWISE.items() if name != "kernel.MaskedFill"}


def formula(*ops: str) -> Callable[[Formula], Formula]:
    def register(function: Formula) -> Formula:
        FORMULAS.update(dict.fromkeys(ops, function))
        return function

    return register


def sketch_of(nodes: Sequence[Node]) -> Sketch:
    sketch = Sketch()
    for node in nodes:
        sketch.prefix = node.name
        results = FORMULAS[node.op](sketch, node)
        for value, term in zip(node.outputs, [results] if isinstance(results, SketchTensor) else results):
            sketch.terms[value.name] = sketch.cast(term, value.dtype).reshaped(value.type.static_shape)
            sketch.made.add(value.name)
    return sketch


def _computed(s: Sketch, node: Node) -> list[SketchTensor]:
    """The operands as the tensor op computes with them, so that a formula of many steps still rounds only once."""
    return [s.computed(s.read(value)) for value in node.operands]


def _known(node: Node, index: int) -> tuple[int, ...]:
    value: Value | None = node.inputs[index] if index < len(node.inputs) else None
    if (entries := () if value is None else int_list(value)) is None:
        raise NoSharedLoops
    return entries


@formula(*_KERNEL_NAMES)
def elementwise(s: Sketch, node: Node) -> SketchTensor:
    return s.op(_KERNEL_NAMES[node.op], *map(s.read, node.operands), result=node.output.dtype, **node.attrs)


@formula("Max", "Min")
def extreme(s: Sketch, node: Node) -> SketchTensor:
    return reduce(lambda a, b: s.op(_KERNEL_NAMES[node.op], a, b), map(s.read, node.operands))


@formula("Sum", "Mean")
def total(s: Sketch, node: Node) -> SketchTensor:
    if node.op == "Mean" and node.output.dtype not in dtypes.FLOATS:
        raise NoSharedLoops
    result = reduce(lambda a, b: s.op("Add", a, b), _computed(s, node))
    return s.op("Div", result, len(node.inputs)) if node.op == "Mean" else result


@formula("Clip")
def clip(s: Sketch, node: Node) -> SketchTensor:
    x = s.read(node.operands[0])
    for op, bound in zip(("Maximum", "Minimum"), node.inputs[1:]):
        x = x if bound is None else s.op(op, x, s.read(bound).reshaped(()))
    return x


@formula(*(name for name, op in OPS.items() if Trait.VIEW in op.traits and op.level == "graph"))
def view(s: Sketch, node: Node) -> SketchTensor:
    return s.read(node.operands[0])


@formula("Transpose")
def transpose(s: Sketch, node: Node) -> SketchTensor:
    x = s.read(node.operands[0])
    return x.transposed(range(x.rank)[::-1] if node.attrs["perm"] is None else node.attrs["perm"])


@formula("Expand", "BroadcastTo")
def expand(s: Sketch, node: Node) -> SketchTensor:
    return s.expand(s.read(node.operands[0]), node.output.type.static_shape)


@formula("Slice")
def slice_(s: Sketch, node: Node) -> SketchTensor:
    """A Load of a window. Only a tensor in global memory has one."""
    x = node.operands[0]
    if x.name in s.made:
        raise NoSharedLoops
    shape, offset = x.type.static_shape, 0
    strides = list(dense_strides(shape))
    starts, ends, axes, steps = (_known(node, index) for index in range(1, 5))
    for axis, *bounds in zip(axes or range(len(starts)), starts, ends, steps or [1] * len(starts)):
        window = range(shape[axis])[slice_of(shape[axis], *bounds)]
        offset += window.start * strides[axis]
        strides[axis] *= window.step
    return s.load(x, node.output.type.static_shape, strides, offset)


def _reduced_axes(node: Node) -> Sequence[int]:
    rank = len(node.operands[0].type.static_shape)
    if node.op.startswith("Global"):
        return range(2, rank)
    return reduced_axes(rank, _known(node, 1), node.attrs["noop_with_empty_axes"])


@formula("ReduceSum", "ReduceMean", "ReduceProd", "ReduceMax", "ReduceMin", "GlobalAveragePool", "GlobalMaxPool")
def reduction(s: Sketch, node: Node) -> SketchTensor:
    op = {"GlobalAveragePool": "Mean", "GlobalMaxPool": "Max"}.get(node.op, node.op.removeprefix("Reduce"))
    x = s.read(node.operands[0])
    if x.dtype == dtypes.BOOL:
        if op not in ("Max", "Min"):
            raise NoSharedLoops
        op = "Any" if op == "Max" else "All"
    return s.reduce(op, x if x.dtype == dtypes.FLOAT16 and op in ("Max", "Min") else s.computed(x), _reduced_axes(node))


@formula("ReduceL1", "ReduceL2", "ReduceSumSquare", "ReduceLogSum")
def sum_of(s: Sketch, node: Node) -> SketchTensor:
    x = s.computed(s.read(node.operands[0]))
    if x.dtype not in dtypes.FLOATS:
        raise NoSharedLoops
    terms = x if node.op == "ReduceLogSum" else s.op("Abs", x) if node.op == "ReduceL1" else s.op("Mul", x, x)
    result = s.reduce("Sum", terms, _reduced_axes(node))
    last = {"ReduceL2": "Sqrt", "ReduceLogSum": "Ln"}.get(node.op)
    return s.op(last, result) if last else result


@formula("Softmax", "LogSoftmax")
def softmax(s: Sketch, node: Node) -> SketchTensor:
    (x,), axes = _computed(s, node), [node.attrs["axis"]]
    shifted = s.op("Sub", x, s.reduce("Max", x, axes))
    powers = s.op("Exp", shifted)
    sums = s.reduce("Sum", powers, axes)
    return s.op("Div", powers, sums) if node.op == "Softmax" else s.op("Sub", shifted, s.op("Ln", sums))


def _root_mean_square(s: Sketch, x: SketchTensor, first_axis: int, epsilon: float) -> SketchTensor:
    return s.op("Sqrt", s.op("Add", s.reduce("Mean", s.op("Mul", x, x), range(first_axis % x.rank, x.rank)), epsilon))


def _standardized(
    s: Sketch, x: SketchTensor, first_axis: int, epsilon: float
) -> tuple[SketchTensor, SketchTensor, SketchTensor]:
    mean = s.reduce("Mean", x, range(first_axis % x.rank, x.rank))
    centred = s.op("Sub", x, mean)
    deviation = _root_mean_square(s, centred, first_axis, epsilon)
    return s.op("Div", centred, deviation), mean, deviation


@formula("LayerNormalization")
def layer_norm(s: Sketch, node: Node) -> list[SketchTensor]:
    x, *parameters = _computed(s, node)
    result, mean, deviation = _standardized(s, x, node.attrs["axis"], node.attrs["epsilon"])
    for op, parameter in zip(("Mul", "Add"), parameters):
        result = s.op(op, result, parameter)
    return [result, mean, s.op("Reciprocal", deviation)]


@formula("RMSNormalization")
def rms_norm(s: Sketch, node: Node) -> SketchTensor:
    x, scale = _computed(s, node)
    if x.dtype != scale.dtype:
        raise NoSharedLoops
    return s.op("Mul", s.op("Div", x, _root_mean_square(s, x, node.attrs["axis"], node.attrs["epsilon"])), scale)


def _with_channel_parameters(s: Sketch, node: Node) -> list[SketchTensor]:
    x, *parameters = _computed(s, node)
    if x.rank < 2 or any(parameter.dtype != x.dtype for parameter in parameters):
        raise NoSharedLoops
    shape = (node.operands[0].type.static_shape[1], *[1] * (x.rank - 2))
    return [x, *(parameter.reshaped(shape) for parameter in parameters)]


@formula("BatchNormalization")
def batch_norm(s: Sketch, node: Node) -> SketchTensor:
    if node.attrs["training_mode"]:
        raise NoSharedLoops
    x, scale, bias, mean, variance = _with_channel_parameters(s, node)
    gain = s.op("Div", scale, s.op("Sqrt", s.op("Add", variance, node.attrs["epsilon"])))
    return s.op("Add", s.op("Mul", s.op("Sub", x, mean), gain), bias)


@formula("InstanceNormalization", "GroupNormalization")
def group_norm(s: Sketch, node: Node) -> SketchTensor:
    x, scale, bias = _with_channel_parameters(s, node)
    whole = node.output.type
    batch, groups = whole.static_shape[0], node.attrs.get("num_groups", whole.static_shape[1])
    grouped = x.reshaped((batch, groups, whole.size // batch // groups))
    result = _standardized(s, grouped, 2, node.attrs["epsilon"])[0].reshaped(whole.static_shape)
    return s.op("Add", s.op("Mul", result, scale), bias)
