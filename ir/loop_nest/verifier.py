"""Holds a fused kernel to the rules that give it a meaning. What hardware can run is a separate, stricter matter."""

from __future__ import annotations

from weakref import WeakKeyDictionary

from npulab.ir.core.graph import Graph, Node, Value
from npulab.ir.core.limits import MAX_RANK, check_tensor_bytes
from npulab.ir.loop_nest.nest import (
    BROADCAST,
    COMPUTE_TYPES,
    LOAD,
    OUTPUT,
    REDUCTIONS,
    SCALAR,
    STORE,
    LoopNest,
    Schedule,
    View,
)
from npulab.support.errors import ShapeError

_ADDRESS_BYTES = 8
_VERIFIED: WeakKeyDictionary[Graph, object] = WeakKeyDictionary()


def verify_nest(nest: LoopNest) -> None:
    """Raise ShapeError, naming the inner node, at the first broken rule."""
    if _VERIFIED.get(nest.body) == (nest.axes, nest.sizes):
        return
    if len(set(nest.axes)) != len(nest.axes) or len(nest.axes) != len(nest.sizes) or len(nest.axes) > MAX_RANK:
        raise ShapeError(f"it needs up to {MAX_RANK} distinct axes and a size for each, not {list(nest.axes)}")
    if any(size < 1 for size in nest.sizes):
        raise ShapeError(f"its axes need sizes of 1 or more, not {list(nest.sizes)}")
    for value in nest.body.inputs:
        if not value.type.is_static:
            raise ShapeError(f"its Data {value!r} has no fixed shape")
    for node in nest.body.nodes:
        try:
            verify_node(nest, node)
        except ShapeError as error:
            raise ShapeError(f"{node!r}: {error}") from None
    for value in nest.body.outputs:
        if _maker(nest, value) != OUTPUT:
            raise ShapeError(f"its result {value.name!r} does not come from an Output")
    _VERIFIED[nest.body] = nest.axes, nest.sizes


def verify_node(nest: LoopNest, node: Node) -> None:
    if node.op not in COMPUTE_TYPES or len(node.outputs) != 1:
        raise ShapeError("a kernel holds only kernel ops, each with one output")
    schedule = _schedule(nest, node)
    _verify_sources(nest, node)
    if node.op == OUTPUT:
        for store in node.operands:
            _require_inside(nest.body.producers[store.name], node.output)
        if not nest.sole_dense_store(node):
            written = sum(store.type.size for store in node.operands)
            check_tensor_bytes(_ADDRESS_BYTES * max(written, node.output.type.size), f"addressing {node!r}")
        return
    _verify_view(nest, node.output, schedule)
    if node.op == LOAD:
        _require_inside(node, node.operands[0])
    elif node.op in REDUCTIONS:
        _verify_reduction(nest, node)
    elif node.op != SCALAR:
        _verify_repeats(nest, node)


def _maker(nest: LoopNest, value: Value) -> str:
    producer = nest.body.producers.get(value.name)
    return producer.op if producer else "Data" if value.data is None else "constant"


def _schedule(nest: LoopNest, node: Node) -> Schedule:
    if missing := [name for name in Schedule.__slots__ if name not in node.marks]:
        raise ShapeError(f"it has no {missing[0]}; make kernels with a KernelBuilder")
    schedule, expected = Schedule.of(node), Schedule.default(node.op, ())
    loops = schedule.sched_axes
    if not isinstance(loops, tuple) or loops != tuple(axis for axis in nest.axes if axis in loops):
        raise ShapeError(f"its schedule {loops!r} is not among the kernel's loops {nest.axes!r}, in their order")
    if schedule.loop_axis is not None and schedule.loop_axis not in loops:
        raise ShapeError(f"its loop axis {schedule.loop_axis!r} is not in its schedule")
    if (schedule.compute_type, schedule.api_type) != (expected.compute_type, expected.api_type):
        raise ShapeError(
            f"its compute type and API type must be {expected.compute_type} and {expected.api_type}, "
            f"not {schedule.compute_type} and {schedule.api_type}"
        )
    return schedule


def _verify_sources(nest: LoopNest, node: Node) -> None:
    for value in node.operands:
        maker = _maker(nest, value)
        if node.op in (LOAD, OUTPUT):
            if maker != (needed := "Data" if node.op == LOAD else STORE):
                raise ShapeError(f"it must read a {needed}, but {value.name!r} is a {maker}")
        elif maker in ("Data", "constant", STORE, OUTPUT):
            raise ShapeError(f"{value.name!r} is a {maker}, which lies in global memory; use a Load or a Scalar")
        elif maker != SCALAR and node.op in (STORE, BROADCAST) and value.dtype != node.output.dtype:
            raise ShapeError(f"it cannot turn the {value.dtype.name} of {value.name!r} into {node.output.dtype.name}")
        elif value.marks != nest.body.values[value.name].marks:
            raise ShapeError(f"it reads {value.name!r} under another view than its producer gives")


def _verify_view(nest: LoopNest, value: Value, schedule: Schedule) -> None:
    axes, strides = value.marks.get("axes"), value.marks.get("strides")
    if not (isinstance(axes, tuple) and isinstance(strides, tuple) and value.type.is_static):
        raise ShapeError("its output needs axes, repeats and strides")
    if not len(axes) == len(strides) == value.rank or not all(type(stride) is int for stride in strides):
        raise ShapeError("its output needs one repeat and one whole stride for each axis")
    if any(axis not in schedule.sched_axes for axis in axes) or len(set(axes)) != len(axes):
        raise ShapeError(f"its output's axes {list(axes)} must be distinct loops of its schedule")
    view = nest.view(value)
    for axis, repeat, size in zip(nest.axes, view.repeats, nest.sizes):
        if not 1 <= repeat <= size:
            raise ShapeError(f"its output repeats {repeat} times along {axis!r}, which has size {size}")
    low, high = view.reach
    width = value.dtype.itemsize if view.is_nested else _ADDRESS_BYTES
    check_tensor_bytes(max(view.size * width, high - low), f"the kernel tensor {value.name!r}")


def _require_inside(mover: Node, buffer: Value) -> None:
    low, high = (mover.attrs["offset"] + end for end in View.of(mover.output).reach)
    if low < 0 or high >= buffer.type.size:
        subject = "it" if mover.op == LOAD else repr(mover)
        raise ShapeError(f"{subject} reaches elements {low} to {high} of {buffer.name!r}, which has {buffer.type.size}")


def _verify_reduction(nest: LoopNest, node: Node) -> None:
    before, reduced = nest.view(node.operands[0]).repeats, nest.reduced(node)
    expected = tuple(1 if index in reduced else repeat for index, repeat in enumerate(before))
    if (repeats := nest.view(node.output).repeats) != expected:
        raise ShapeError(
            f"by its strides it reduces {[nest.axes[index] for index in reduced]}, "
            f"so its repeats must be {list(expected)}, not {list(repeats)}"
        )


def _verify_repeats(nest: LoopNest, node: Node) -> None:
    """Only a Broadcast grows a tensor. Beside a whole tensor, an elementwise op may take a single element."""
    repeats = nest.view(node.output).repeats
    views = [nest.view(value) for value in node.operands]
    has_whole = any(view.repeats == repeats for view in views)
    for value, view in zip(node.operands, views):
        if node.op == BROADCAST:
            fits = all(old in (1, new) for old, new in zip(view.repeats, repeats))
        else:
            fits = view.repeats == repeats or (view.size == 1 and has_whole)
        if not fits and not (node.op == STORE and nest.is_scalar(value)):
            raise ShapeError(f"its repeats {list(repeats)} do not fit {value.name!r}, which has {list(view.repeats)}")
