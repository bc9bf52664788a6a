"""Lowers matmuls and fused kernels to tiles, with the tilings that the hardware model chose."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import asdict, dataclass, replace

from npulab.hw_model import Chip, Estimate, KernelCost, estimate, load_chip
from npulab.hw_model.workloads.tile import is_as_priced
from npulab.ir import Graph, Node, Trait, Value, has_trait, specialize
from npulab.ir.core import dtypes
from npulab.ir.core.layout import plain_type
from npulab.ir.loop_nest.builder import KernelBuilder
from npulab.ir.loop_nest.nest import FUSED
from npulab.ir.tile_program import ops as tile
from npulab.ir.tile_program.verifier import verified_program
from npulab.ir.tile_program.work import work_of
from npulab.passes.base import Context, Pass
from npulab.passes.rewrite import Replacement, Rewriter
from npulab.passes.tile.builder import TileBuilder
from npulab.passes.tile.lower_fused import lower_fused
from npulab.passes.tile.lower_matmul import lower_matmul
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
        source = Rewriter(source, context).sweep(_split_addend)
        priced = estimate(source, chip)
        costs = {kernel.name: kernel.cost for kernel in priced.kernels}
        nodes, reasons = [], {}
        for node in source.nodes:
            if node.name in costs and (node.op == FUSED or has_trait(node, Trait.MATMUL)):
                try:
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
    body = b.body(*(lower_fused if node.op == FUSED else lower_matmul)(b, plain, cost))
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


def _split_addend(node: Node, rw: Rewriter) -> Replacement:
    """The cube adds one row to all, so any other addend of a Gemm gets a vector kernel of its own."""
    if node.op != "Gemm" or len(node.operands) < 3 or node.output.dtype not in dtypes.REALS:
        return None
    *factors, addend = node.operands
    types = [plain_type(value.type) for value in (addend, node.output)]
    if not all(each.is_static and each.size for each in types) or types[0].static_shape[:-1] in ((), (1,)):
        return None
    product = rw.add("Gemm", factors, node.attrs, name=f"{node.name}_product").output
    if node.attrs["beta"] == 0:
        return product
    rows, columns = types[1].static_shape
    k = KernelBuilder(f"{node.name}_add", rows=rows, columns=columns)
    left, right = (k.load(k.data(name, addend.dtype, each.static_shape)) for name, each in zip("pc", types[::-1]))
    right = right if node.attrs["beta"] == 1 else k.op("Mul", right, node.attrs["beta"])
    k.output(k.store(k.op("Add", left, right)))
    return k.call(rw, product, addend)  # type: ignore[no-any-return]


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
