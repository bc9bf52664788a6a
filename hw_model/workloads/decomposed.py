"""A user's op or an ONNX function as one kernel: one launch, with what passes between its vector ops kept in UB."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby
from numbers import Real

from npulab.hw_model.allocation.sizes import is_view, known_values, settle
from npulab.hw_model.target.chip import Chip
from npulab.hw_model.templates.kernel_cost import KernelCost
from npulab.hw_model.templates.search import price
from npulab.hw_model.templates.work import Matmul, Stream, VectorKernel
from npulab.hw_model.workloads.describe import describe
from npulab.hw_model.workloads.launch import DESCRIBERS, Launch, describes
from npulab.hw_model.workloads.vector import unknown
from npulab.ir import OPS, Graph, Node, Trait, Value
from npulab.ir.analysis.order import without_dead_nodes
from npulab.ir.build.inlining import inlined
from npulab.ir.core.dtypes import BFLOAT16, BITS, FLOAT16, FLOAT32, REALS
from npulab.ir.core.graph import DECOMPOSITION
from npulab.ir.ops.quantize import QUANTIZED
from npulab.support.errors import InputError

Part = tuple[Node, Launch]


@describes(Trait.DECOMPOSED)
def decomposed(node: Node) -> list[Launch]:
    assert node.decomposition is not None
    body, _ = settle(without_dead_nodes(inlined(node.decomposition)), [value.type for value in node.operands])
    outer = dict(zip((value.name for value in body.inputs), node.operands))
    body = _with_what_the_cube_absorbs(body)
    # Quantized weights stay packed in memory, which is their purpose, so no compiler works on them beforehand.
    packed = {name for name, v in outer.items() if v.dtype in QUANTIZED and BITS[v.dtype] <= 8 and (v.rank or 0) > 1}
    known = known_values(body, [name for name, value in outer.items() if value.is_constant and name not in packed])
    working = [each for each in body.nodes if not is_view(each) and not {v.name for v in each.outputs} <= known]
    parts = [(each, launch) for each in working if any(v.type.size for v in each.outputs) for launch in describe(each)]
    if not (stages := list(_stages(body, parts))):
        return []
    caveat = next((launch.caveat for _, launch in parts if launch.caveat), "")
    main = max(stages, key=lambda stage: (isinstance(stage.work, Matmul), stage.work.flops * stage.runs))
    reads = [outer.get(_stored(body, value).name) if value else None for value in main.reads]
    if len(stages) == 1 and main.runs == 1:
        return [replace(main, reads=reads, caveat=caveat, part="")]
    handed_on = [[bool(v) and _stored(body, v).name in body.producers for v in stage.reads] for stage in stages]  # type: ignore[arg-type]
    caveat = caveat or "its cube and vector parts are taken to run in turn, and to meet in L2"
    return [Launch(main.kind, main.work, reads, caveat=caveat, cost=partial(_in_turn, main, stages, handed_on))]


def use_own_cost(op: str, rule: Callable[[Node, Chip], float]) -> None:
    """Price the op by its author's rule, which gives microseconds. Its bytes and buffers still come from its body."""

    def cost(node: Node, launch: Launch, chip: Chip) -> KernelCost:
        latency = rule(node, chip)
        if not isinstance(latency, Real) or not 0 < latency < math.inf:
            raise InputError(f"the cost rule of {op} must give a time in microseconds, not {latency!r}")
        model = launch.cost(chip) if launch.cost else price(launch.work, chip)
        scale = float(latency) / model.latency_us
        pipes = {pipe: time * scale for pipe, time in model.pipe_us.items()}
        return replace(model, pipe_us=pipes, launch_us=model.launch_us * scale, latency_us=float(latency))

    def described(node: Node) -> Sequence[Launch]:
        launches = decomposed(node) if node.decomposition else unknown(node)
        if node.attrs.keys() - {DECOMPOSITION} != OPS[op].attributes.keys():
            return launches  # a file means another op by that name
        (launch,) = launches or unknown(node)
        return [replace(launch, caveat="it is priced by its own rule", cost=partial(cost, node, launch))]

    DESCRIBERS.of(op)(described)


def _with_what_the_cube_absorbs(body: Graph) -> Graph:
    """The cube transposes as it loads, sums narrow floats in float32, and scales and rounds as it stores.

    So those steps around a MatMul are dropped. The result is for pricing, not for running.
    """
    nodes = {node.name: node for node in body.nodes}
    for product in (node for node in body.nodes if node.op == "MatMul"):
        operands = [_as_loaded(body, value, through_casts=True) for value in product.operands]
        if operands[0].dtype != operands[1].dtype:
            operands = [_as_loaded(body, value, through_casts=False) for value in product.operands]
        result = product.output
        while result not in body.outputs and len(readers := body.consumers[result.name]) == 1:
            step = readers[0]
            scales = step.op == "Mul" and any(value.is_constant and value.type.size == 1 for value in step.operands)
            if not (scales or step.op in ("Cast", "Identity")) or not {result.dtype, step.output.dtype} <= REALS:
                break
            result = nodes.pop(step.name).output
        nodes[product.name] = replace(product, inputs=tuple(operands), outputs=(result,))
    return without_dead_nodes(replace(body, nodes=tuple(nodes.values())))


def _as_loaded(body: Graph, operand: Value, through_casts: bool) -> Value:
    """The tensor that a factor is read from, in the factor's shape."""
    source = operand
    while (maker := body.producers.get(source.name)) and maker.op in ("Cast", "Identity", "Transpose"):
        x = maker.operands[0]
        if maker.op != "Transpose":
            widens = x.dtype in (FLOAT16, BFLOAT16) and source.dtype == FLOAT32
            is_absorbed = x.dtype == source.dtype or (through_casts and widens)
        else:  # the elements that lie side by side must stay within a matrix
            last = len(x.type.static_shape) - 1
            is_absorbed = last in (maker.attrs["perm"] or range(last, -1, -1))[-2:]
        if not is_absorbed:
            break
        source = x
    return operand if source is operand else replace(source, type=replace(operand.type, dtype=source.dtype))


def _stored(body: Graph, value: Value) -> Value:
    """The tensor whose bytes a value is a view of."""
    while (maker := body.producers.get(value.name)) and is_view(maker):
        value = maker.operands[0]
    return value


def _stages(body: Graph, parts: Sequence[Part]) -> Iterator[Launch]:
    """Each matmul by itself, and each run of vector work between them as one."""
    last_read = {_stored(body, value).name: at for at, (node, _) in enumerate(parts) for value in node.operands}
    last_read |= {_stored(body, value).name: len(parts) for value in body.outputs}
    end = 0
    for is_vector, group in groupby(parts, lambda part: isinstance(part[1].work, VectorKernel) and part[1].runs == 1):
        run = list(group)
        end += len(run)
        if not is_vector or len(run) == 1:
            yield from (launch for _, launch in run)
            continue
        made = {value.name: value for node, _ in run for value in node.outputs}
        writes = [value for name, value in made.items() if last_read.get(name, 0) >= end] or list(made.values())[-1:]
        yield _merged(body, [launch for _, launch in run], made.keys(), writes)


def _merged(body: Graph, launches: Sequence[Launch], made: Collection[str], writes: Sequence[Value]) -> Launch:
    works = [launch.work for launch in launches if isinstance(launch.work, VectorKernel)]
    count = max(math.prod(work.shape) for work in works)

    def flat(stream: Stream, work: VectorKernel) -> Stream:
        return Stream(stream.dtype, run=stream.run, share=stream.count(work.shape) / count)

    # As each is read, since a Gather takes only some rows of its table.
    reads = {
        _stored(body, value): flat(stream, work)
        for launch, work in zip(launches, works)
        for value, stream in zip(launch.reads, work.reads)
        if value and _stored(body, value).name not in made
    }
    stores = tuple(Stream(value.dtype, share=value.type.size / count) for value in writes)
    ops = tuple((op, flat(stream, work)) for work in works for op, stream in work.ops)
    temps = tuple(stream for _, stream in ops[:-1][:2])
    return Launch("fused", VectorKernel((count,), tuple(reads.values()), stores, ops, temps), list(reads))


def _in_turn(main: Launch, stages: Sequence[Launch], handed_on: Sequence[Sequence[bool]], chip: Chip) -> KernelCost:
    costs = []
    for stage, inner in zip(stages, handed_on):
        warm = tuple(float(flag and size <= chip.l2_bytes) for flag, size in zip(inner, stage.work.read_bytes))
        costs.append((price(stage.work, chip, warm=warm), stage.runs))
    paths, pipes = Counter[str](), defaultdict[str, float](float)
    for cost, runs in costs:
        paths.update({path: size * runs for path, size in cost.path_bytes.items()})
        for pipe, time in cost.pipe_us.items():
            pipes[pipe] += time * runs
    first = costs[stages.index(main)][0]
    # The stages take turns in the buffers too.
    fullest = {name: max((cost for cost, _ in costs), key=lambda c: c.peak_bytes[name]) for name in first.peak_bytes}
    return replace(
        first,
        slots=tuple(slot for name, cost in fullest.items() for slot in cost.slots if slot.buffer == name),
        path_bytes=dict(paths),
        pipe_us=dict(pipes),
        latency_us=first.launch_us + sum((cost.latency_us - cost.launch_us) * runs for cost, runs in costs),
        memory_bytes=sum(cost.memory_bytes * runs for cost, runs in costs),
        roofline_us=sum(cost.roofline_us * runs for cost, runs in costs),
    )
