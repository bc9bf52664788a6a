"""A user's op or an ONNX function as one kernel: one launch, with what passes between its vector ops kept in UB."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby
from numbers import Real

from npulab.hw_model.target.chip import Chip
from npulab.hw_model.templates.convolution.work import Convolution
from npulab.hw_model.templates.kernel_cost import KernelCost
from npulab.hw_model.templates.matmul.work import Matmul
from npulab.hw_model.templates.search import price
from npulab.hw_model.templates.vector.work import Stream, VectorKernel
from npulab.hw_model.workloads.body import Body
from npulab.hw_model.workloads.cube import is_blocked, with_conversions
from npulab.hw_model.workloads.cube_fusion import fuse_round_cube
from npulab.hw_model.workloads.launch import DESCRIBERS, Launch, describes
from npulab.hw_model.workloads.vector import unknown
from npulab.ir import OPS, DType, Node, Trait
from npulab.ir.core.dtypes import INTEGERS, REALS
from npulab.ir.core.graph import DECOMPOSITION
from npulab.support.errors import InputError


@describes(Trait.DECOMPOSED)
def decomposed(node: Node) -> list[Launch]:
    body = Body(node)
    fuse_round_cube(body)
    caveat = next((launch.caveat for launches in body.launches.values() for launch in launches if launch.caveat), "")
    if not (stages := list(_stages(body))):
        return []
    main = max(stages, key=lambda stage: (not isinstance(stage.work, VectorKernel), stage.work.flops * stage.runs))
    launch = replace(main, reads=[body.outside(value) for value in main.reads], caveat=caveat, part="", runs=1)
    if len(stages) > 1 or main.runs > 1:
        handed_on = [[bool(value and not body.outside(value)) for value in stage.reads] for stage in stages]
        caveat = caveat or "its cube and vector parts are taken to run in turn, and to meet in L2"
        launch = replace(launch, caveat=caveat, cost=partial(_in_turn, main, stages, handed_on))
    elif isinstance(main.work, Matmul):
        blocked_a, blocked_b = (bool(value and is_blocked(value)) for value in launch.reads[:2])
        # The vendor's matmul that rescales integers takes its weights in blocks alone.
        blocked_b |= main.work.dtype in INTEGERS and main.work.out_dtype in REALS
        launch = replace(launch, work=replace(main.work, blocked_a=blocked_a, blocked_b=blocked_b))
    return with_conversions(launch, node.outputs[0]) if isinstance(main.work, Convolution) else [launch]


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
        launch = next((launch for launch in launches if not launch.part), None) or unknown(node)[0]
        return [replace(launch, caveat="it is priced by its own rule", cost=partial(cost, node, launch))]

    DESCRIBERS.of(op)(described)


def _stages(body: Body) -> Iterator[Launch]:
    """Each cube kernel by itself, and each run of vector work between them as one."""
    parts = [(node, launch) for node, launches in body.launches.items() for launch in launches]
    for is_vector, group in groupby(parts, lambda part: isinstance(part[1].work, VectorKernel) and part[1].runs == 1):
        nodes, launches = zip(*group)
        yield from [_merged(body, nodes, launches)] if is_vector and len(launches) > 1 else launches


def _merged(body: Body, nodes: Sequence[Node], launches: Sequence[Launch]) -> Launch:
    """One loop nest over the largest tensor, by rows where the reductions agree on those."""
    works = [launch.work for launch in launches if isinstance(launch.work, VectorKernel)]
    count = max(math.prod(work.shape) for work in works)
    reducing = [work for work in works if work.reduced]
    rows = {work.shape[-1] if work.reduced == (len(work.shape) - 1,) else 0 for work in reducing}
    row = rows.pop() if len(rows) == 1 else 0
    shape = (count // row, row) if row and count % row == 0 else (count,)

    def stream(dtype: DType, size: float, run: int | None = None) -> Stream:
        is_line = len(shape) == 2 and size in shape and size < count
        return Stream(dtype, (size != row, size == row)) if is_line else Stream(dtype, run=run, share=size / count)

    # As each is read, since a Gather takes only some rows of its table.
    reads = {
        body.stored(value): stream(each.dtype, each.count(work.shape), each.run)
        for launch, work in zip(launches, works)
        for value, each in zip(launch.reads, work.reads)
        if value and body.maker(value) not in nodes
    }
    stores = tuple(stream(value.dtype, value.type.size) for value in body.escaping(nodes) or nodes[-1].outputs)
    ops = tuple((op, stream(each.dtype, each.count(work.shape))) for work in works for op, each in work.ops)
    work = VectorKernel(shape, tuple(reads.values()), stores, ops, tuple(each for _, each in ops[:-1][:2]))
    if len(shape) == 2:
        # Each reduction needs a sweep, and so does a result as long as the row.
        sweeps = sum(max(each.sweeps - 1, 1) for each in reducing) + any(each.along(1) for each in stores)
        work = replace(work, reduced=(1,), sweeps=sweeps)
    normalizes = any(launch.kind == "normalization" for launch in launches)
    return Launch("quantizer" if work.quantizes else "normalization" if normalizes else "fused", work, list(reads))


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
