"""A fused kernel as work for the vector unit, with a UB slot for each of its tensors."""

from __future__ import annotations

from dataclasses import dataclass, replace

from npulab.hw_model.describe_vector import power_op
from npulab.hw_model.launch import Launch, describes
from npulab.hw_model.work import Stream, VectorKernel
from npulab.ir import Node, Value
from npulab.ir.loop_nest import BROADCAST, ELEMENTWISE, FUSED, LOAD, OUTPUT, REDUCTIONS, SCALAR, STORE, LoopNest


@dataclass(frozen=True)
class FusedWork:
    work: VectorKernel
    # The slot ("read0", "write0", "temp0") of each value in the body. Scalars and Outputs have none, and nor has a
    # Broadcast, whose readers take its operand with stride 0. What a Store writes is computed in the Store's slot.
    slots: dict[str, str]


def fused_work(nest: LoopNest) -> FusedWork:
    nodes = nest.body.nodes
    loads, stores = ([node for node in nodes if node.op == op] for op in (LOAD, STORE))
    slots = {node.output.name: f"read{index}" for index, node in enumerate(loads)}
    for index, node in enumerate(stores):
        slots[node.output.name] = f"write{index}"
        source = nest.body.producers[node.operands[0].name]
        if source.op not in (SCALAR, BROADCAST) and _stream(nest, source.output) == _stream(nest, node.output):
            slots.setdefault(source.output.name, f"write{index}")
    temps = _place_temps(nest, slots)
    ops = [(_op(nest, node), _stream(nest, node.output)) for node in nodes if node.op in ELEMENTWISE]
    reductions = [node for node in nodes if node.op in REDUCTIONS]
    ops += [(REDUCTIONS[node.op], _stream(nest, node.operands[0])) for node in reductions]
    ops += [("Transpose", _stream(nest, node.output)) for node in (*loads, *stores) if _is_turned(nest, node.output)]
    reads, writes = (tuple(_in_memory(nest, node.output) for node in group) for group in (loads, stores))
    reduced = tuple(sorted({axis for node in reductions for axis in nest.reduced(node)}))
    work = VectorKernel(nest.sizes or (1,), reads, writes, tuple(ops), temps, reduced, _sweeps(nest, reduced))
    return FusedWork(work, slots)


def _stream(nest: LoopNest, value: Value) -> Stream:
    spans = tuple(repeat > 1 or size == 1 for repeat, size in zip(nest.view(value).repeats, nest.sizes))
    return Stream(value.dtype, spans or None)


def _op(nest: LoopNest, node: Node) -> str:
    if ELEMENTWISE[node.op] == "Pow" and nest.is_scalar(node.operands[1]):
        return power_op(Value.of("exponent", nest.body.producers[node.operands[1].name].attrs["value"]))
    return ELEMENTWISE[node.op]


def _steps(nest: LoopNest, value: Value) -> list[tuple[int, int]]:
    view = nest.view(value)
    return [(abs(stride), repeat) for stride, repeat in zip(view.strides, view.repeats) if repeat > 1 and stride]


def _is_turned(nest: LoopNest, value: Value) -> bool:
    steps = _steps(nest, value)
    return bool(steps) and steps[-1] != min(steps)


def _in_memory(nest: LoopNest, value: Value) -> Stream:
    """The stream of a Load or a Store, with the stretch of elements that its strides leave unbroken."""
    steps, run = _steps(nest, value), 1
    for stride, repeat in [min(steps)] if _is_turned(nest, value) else steps[::-1]:
        if stride != run:
            break
        run *= repeat
    else:
        if not _is_turned(nest, value):
            return _stream(nest, value)
    return replace(_stream(nest, value), run=run)


def _place_temps(nest: LoopNest, slots: dict[str, str]) -> tuple[Stream, ...]:
    """Give each other tensor a slot, which a like tensor takes over once its last reader has run."""
    holder: dict[str, str] = {}
    last_read: dict[str, int] = {}
    for step, node in enumerate(nest.body.nodes):
        for value in node.operands:
            last_read[holder.get(value.name, value.name)] = step
        if node.op == BROADCAST:
            holder[node.output.name] = holder.get(node.operands[0].name, node.operands[0].name)
    temps: list[Stream] = []
    busy_until: list[int] = []
    for step, node in enumerate(nest.body.nodes):
        if node.op in (SCALAR, BROADCAST, OUTPUT) or node.output.name in slots:
            continue
        stream = _stream(nest, node.output)
        index = next((i for i, temp in enumerate(temps) if temp == stream and busy_until[i] < step), len(temps))
        temps[index : index + 1] = [stream]
        busy_until[index : index + 1] = [last_read.get(node.output.name, step)]
        slots[node.output.name] = f"temp{index}"
    return tuple(temps)


def _sweeps(nest: LoopNest, reduced: tuple[int, ...]) -> int:
    """One more than the longest chain of reductions whose result is spread over the reduced axes again."""
    depth: dict[str, int] = {}
    sweeps = 1
    for node in nest.body.nodes:
        before = max((depth.get(value.name, 0) for value in node.operands), default=0)
        depth[node.output.name] = before + (node.op in REDUCTIONS)
        if node.op != OUTPUT and any(nest.view(node.output).repeats[axis] > 1 for axis in reduced):
            sweeps = max(sweeps, depth[node.output.name] + 1)
    return sweeps


@describes(FUSED)
def fused(node: Node) -> list[Launch]:
    nest = LoopNest.of(node)
    operands = {data.name: value for data, value in zip(nest.body.inputs, node.inputs)}
    reads = [operands.get(load.operands[0].name) for load in nest.body.nodes if load.op == LOAD]
    return [Launch("fused", fused_work(nest).work, reads)]
