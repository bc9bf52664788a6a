"""Lowers each kernel to tiles, with the tiling that the hardware model chose."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import asdict, dataclass, replace

from npulab.hw_model import Chip, Estimate, KernelCost, load_chip
from npulab.hw_model.estimator import estimate_apart
from npulab.hw_model.workloads.tile import is_as_priced
from npulab.ir import Graph, Node, Value, specialize
from npulab.ir.core import dtypes
from npulab.ir.core.layout import plain_type
from npulab.ir.tile_program import ops as tile
from npulab.ir.tile_program.verifier import verified_program
from npulab.ir.tile_program.work import work_of
from npulab.passes.base import Context, Pass
from npulab.passes.rewrite import Replacement, Rewriter
from npulab.passes.tile.builder import TileBuilder
from npulab.passes.tile.lowerings import LOWERINGS, lowering_of
from npulab.passes.tile.nest import NotTiled
from npulab.support.errors import LimitError


@dataclass(frozen=True)
class TileKernels(Pass):
    """Enter the tile level. What cannot be tiled stays whole, and the notes list it."""

    name = "tile-kernels"

    def run(self, graph: Graph, context: Context) -> Graph:
        chip = load_chip(context.chip)
        source = specialize(graph, context.shapes)
        source = source if source.level == "tile" else replace(source, level="tile")
        source = Rewriter(source, context).sweep(_prepared)
        priced = estimate_apart(source, chip)
        costs = {kernel.name: kernel.cost for kernel in priced.kernels}
        nodes, reasons = [], {}
        for node in source.nodes:
            lowering = LOWERINGS.get(type(costs[node.name].work)) if node.name in costs else None
            if lowering and node.op != tile.KERNEL and lowering.takes(node):
                try:
                    if context.special_values and lowering.changes_special_values(node):
                        raise NotTiled("its tiles would treat NaN and infinity in another way")
                    node = tiled(node, costs[node.name], chip)
                except (NotTiled, LimitError) as error:
                    reasons[node.name] = str(error)
            nodes.append(node)
        _report(priced, nodes, reasons, context)
        return source if tuple(nodes) == source.nodes else replace(source, nodes=tuple(nodes))


def tiled(node: Node, cost: KernelCost, chip: Chip) -> Node:
    """The node as a tile.Kernel with the loop nest that was priced."""
    for value in (*node.operands, *node.outputs):
        if not value.type.is_static or not value.type.size:
            raise NotTiled(f"{value.name!r} is empty, or its shape depends on data")
    if any(dtypes.BITS[v.dtype] % 8 for each in (node, *_inner(node)) for v in (*each.operands, *each.outputs)):
        raise NotTiled("it has a type of under 8 bits")
    b = TileBuilder(node.name, chip)
    inputs = [value and _input(b, value) for value in node.inputs]
    outputs = tuple(Value(b.value_names.fresh(value.name), plain_type(value.type)) for value in node.outputs)
    plain = Node(node.name, node.op, tuple(inputs), outputs, node.attrs)
    body = b.body(*LOWERINGS[type(cost.work)].build(b, plain, cost))
    verified_program(body, b.chip)
    source = Graph(node.name, body.inputs, (plain,), outputs, "kernel")
    priced = {name: size for name, size in (cost.peak_bytes | dict(cost.path_bytes)).items() if size}
    marks = {**node.marks, tile.TILING: asdict(cost.tiling), tile.PRICED: priced}
    attrs = {"body": body, "chip": b.chip, "source": source}
    kernel = replace(node, op=tile.KERNEL, inputs=node.operands, attrs=attrs, marks=marks)
    if not is_as_priced(kernel):
        raise NotTiled(f"its tiles would take {work_of(kernel)}, but the hardware model reported {priced}")
    return kernel


def _inner(node: Node) -> list[Node]:
    return [each for body in node.subgraphs.values() for each in body.nodes]


def _input(b: TileBuilder, value: Value) -> Value:
    b.inputs.append(Value(b.value_names.fresh(value.name), replace(plain_type(value.type), elements=None)))
    return b.inputs[-1]


def _prepared(node: Node, rw: Rewriter) -> Replacement:
    lowering = lowering_of(node)
    return lowering.prepare(node, rw) if lowering and lowering.prepare else None


def _report(priced: Estimate, nodes: list[Node], reasons: dict[str, str], context: Context) -> None:
    done = {node.name for node in nodes if node.op == tile.KERNEL}
    # The estimate also has launches that are no nodes, such as the conversions round a plain Conv.
    left = {node.name for node in nodes} - done
    whole: dict[str, list[str]] = defaultdict(list)
    for kernel in priced.kernels:
        if kernel.name in reasons:
            context.note(f"left whole: {kernel.op} node {kernel.name!r}: {reasons[kernel.name]}")
        elif kernel.name in left:
            whole[kernel.op].append(kernel.name)
    for op, names in whole.items():
        context.note(f"left whole: {len(names)} {op}: {', '.join(map(repr, names))}")
    if priced.kernels:
        share = sum(kernel.latency_us for kernel in priced.kernels if kernel.name in done) / priced.latency_us
        context.note(f"{len(done)} of {len(priced.kernels)} kernels are tiled, with {share:.1%} of the estimated time")
