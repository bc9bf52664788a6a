"""A fused kernel as work for the vector unit, with a UB slot for each of its tensors."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, replace
from typing import NamedTuple

from npulab.hw_model.templates.vector.work import Stream, VectorKernel
from npulab.hw_model.workloads.launch import Launch, describes
from npulab.hw_model.workloads.vector import power_op
from npulab.ir import DType, Node, Value
from npulab.ir.core.dtypes import FLOAT32, FLOATS
from npulab.ir.loop_nest.nest import BROADCAST, ELEMENTWISE, FUSED, LOAD, OUTPUT, REDUCTIONS, SCALAR, STORE, LoopNest


class Round(NamedTuple):
    """Part of the work on a row that no tile holds whole."""

    short: tuple[Node, ...]  # these do not run along a reduced axis, so they are made once and kept
    sweep: tuple[Node, ...]  # and then these run on each piece of the row


@dataclass(frozen=True)
class FusedWork:
    work: VectorKernel
    # The slot ("read0", "write0", "temp0") of each value in the body. Scalars and Outputs have none, and nor has a
    # Broadcast, whose readers take its operand with stride 0. What a Store writes is computed in the Store's slot.
    slots: dict[str, str]
    sums: dict[str, str]  # for a reduction that adds up in a wider dtype, the slot in which it does
    rounds: tuple[Round, ...]


def fused_work(nest: LoopNest) -> FusedWork:
    nodes = nest.body.nodes
    loads, stores = ([node for node in nodes if node.op == op] for op in (LOAD, STORE))
    slots = {node.output.name: f"read{index}" for index, node in enumerate(loads)}
    for index, node in enumerate(stores):
        slots[node.output.name] = f"write{index}"
        source = nest.body.producers[node.operands[0].name]
        if source.op not in (SCALAR, BROADCAST) and _stream(nest, source.output) == _stream(nest, node.output):
            slots.setdefault(source.output.name, f"write{index}")
    reduced = tuple(sorted({axis for node in nodes for axis in reduced_axes(nest, node)}))
    made = [node.output for node in nodes if node.op != OUTPUT]
    long = {value.name for value in made if any(nest.view(value).repeats[axis] > 1 for axis in reduced)}
    rounds = _rounds(nest, long)
    temps = _place_temps(nest, slots, {value.name for value in made if reduced and value.name not in long})
    widened = [node for node in nodes if reduced_axes(nest, node) and sum_dtype(node) != node.output.dtype]
    sums = {node.output.name: f"temp{index}" for index, node in enumerate(widened, len(temps))}
    temps += tuple(replace(_stream(nest, node.output), dtype=sum_dtype(node)) for node in widened)
    ops = [(_op(nest, node), _stream(nest, node.output)) for node in nodes if node.op in ELEMENTWISE]
    reductions = [node for node in nodes if node.op in REDUCTIONS]
    ops += [(REDUCTIONS[node.op], _stream(nest, node.operands[0])) for node in reductions]
    ops += [("Transpose", _stream(nest, node.output)) for node in (*loads, *stores) if _is_turned(nest, node.output)]
    sweeps = [each.sweep for each in rounds if each.sweep]
    reads = tuple(replace(_in_memory(nest, node.output), sweeps=sum(node in each for each in sweeps)) for node in loads)
    writes = tuple(_in_memory(nest, node.output) for node in stores)
    work = VectorKernel(nest.sizes or (1,), reads, writes, tuple(ops), temps, reduced, len(sweeps) or 1, False)
    return FusedWork(work, slots, sums, rounds)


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


def _place_temps(nest: LoopNest, slots: dict[str, str], kept: set[str]) -> tuple[Stream, ...]:
    """Give each other tensor a slot. Unless it is `kept`, a like tensor takes that over after its last reader."""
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
        busy_until[index : index + 1] = [
            len(nest.body.nodes) if node.output.name in kept else last_read.get(node.output.name, step)
        ]
        slots[node.output.name] = f"temp{index}"
    return tuple(temps)


def reduced_axes(nest: LoopNest, node: Node) -> tuple[int, ...]:
    """The axes longer than 1 that a node reduces."""
    if node.op not in REDUCTIONS:
        return ()
    return tuple(axis for axis in nest.reduced(node) if nest.view(node.operands[0]).repeats[axis] > 1)


def sum_dtype(reduction: Node) -> DType:
    """Narrow floats are summed and multiplied in float32."""
    dtype, rounds = reduction.output.dtype, REDUCTIONS[reduction.op] not in ("ReduceMax", "ReduceMin")
    return FLOAT32 if rounds and dtype in FLOATS and dtype.itemsize < 4 else dtype


def _rounds(nest: LoopNest, long: set[str]) -> tuple[Round, ...]:
    nodes = [node for node in nest.body.nodes if node.op != OUTPUT]
    stages: dict[str, int] = defaultdict(int)  # how many sweeps must have ended before a tensor can be made
    for node in nodes:
        ready = max((stages[value.name] for value in node.operands), default=0)
        stages[node.output.name] = ready + bool(reduced_axes(nest, node))
    rounds = []
    for stage in range(max(stages.values(), default=0) + 1):
        short, needed, sweep = [], set[str](), []
        for node in reversed(nodes):
            name, reduces = node.output.name, bool(reduced_axes(nest, node))
            is_last = all(reader.op == OUTPUT for reader in nest.body.consumers[name])
            if name in needed or (stages[name] - reduces == stage and (reduces or (is_last and name in long))):
                sweep.append(node)
                needed.update(value.name for value in node.operands if value.name in long)
            elif stages[name] == stage and name not in long and not reduces:
                short.append(node)
        rounds.append(Round(tuple(short[::-1]), tuple(sweep[::-1])))
    return tuple(rounds)


@describes(FUSED)
def fused(node: Node) -> list[Launch]:
    nest = LoopNest.of(node)
    operands = {data.name: value for data, value in zip(nest.body.inputs, node.inputs)}
    reads = [operands.get(load.operands[0].name) for load in nest.body.nodes if load.op == LOAD]
    return [Launch("fused", fused_work(nest).work, reads)]
