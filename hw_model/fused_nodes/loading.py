"""The steps that are part of how the cube loads its operands: dequantizing a weight, widening, reading strided."""

from __future__ import annotations

from collections.abc import Set
from dataclasses import replace

from npulab.hw_model.allocation.sizes import is_view
from npulab.hw_model.fused_nodes.naming import what_it_does
from npulab.ir import Graph, Node, Trait, Value, has_trait
from npulab.ir.build.outlining import outlined
from npulab.ir.core.dtypes import BITS, BOOL
from npulab.ir.ops.quantize import QUANTIZED


def with_loading_inside(graph: Graph) -> Graph:
    """The graph with each matmul and the steps that load it as one node, which keeps the matmul's name."""
    if not (loads := loading_steps(graph)):
        return graph
    inside = {step for steps in loads.values() for step in steps}

    def loaded(node: Node) -> Node:
        nodes = [*loads[node], node]
        return outlined(node.name, what_it_does(nodes), nodes, node.outputs, graph.level)

    return replace(graph, nodes=tuple(loaded(n) if n in loads else n for n in graph.nodes if n not in inside))


def loading_steps(graph: Graph, compiled: bool = False) -> dict[Node, list[Node]]:
    """For each matmul or convolution, the nodes before it that serve only to load the cube, in running order.

    A compiler also takes in the dequantizers of activations and the transposes that a strided read can replace, and
    does the same for attention.
    """
    if not compiled and not any(node.operands and _unpacks(node) for node in graph.nodes):
        return {}
    weights = _made_of_constants(graph)
    results = {value.name for value in graph.outputs}
    cubes: set[Node] = set()
    # The nodes whose results reach nothing but cubes, each with whether all of those could multiply narrow factors.
    feeding: dict[Node, bool] = {}

    def is_loaded_by(reader: Node, node: Node) -> bool:
        is_mask = has_trait(reader, Trait.ATTENTION) and node.output not in reader.inputs[:3]
        return reader in feeding and not is_mask and _can_stride(node, reader, weights)

    for node in filter(lambda each: may_fuse(each, graph), reversed(graph.nodes)):
        if runs_on_cube(node) and node.output.name not in weights:
            if not (is_attention := has_trait(node, Trait.ATTENTION)) or compiled:
                cubes.add(node)
                feeding[node] = not is_attention and all(_is_widened(value, graph) for value in node.operands[:2])
        elif len(node.outputs) == 1 and node.output.name not in results:
            readers = graph.consumers[node.output.name]
            if readers and all(is_loaded_by(reader, node) for reader in readers):
                is_narrow = all(feeding[reader] for reader in readers)
                if _can_load(node, weights, is_narrow, compiled) or (compiled and _unpacks_input(node, graph)):
                    feeding[node] = is_narrow
    steps: dict[str, list[Node]] = {}
    loads = {}
    for node in graph.nodes:
        if node in feeding:
            before = list(dict.fromkeys(step for value in node.operands for step in steps.get(value.name, ())))
            if node in cubes and before:
                loads[node] = before
            elif node not in cubes and (before or _unpacks(node) or (compiled and node.op == "Transpose")):
                steps[node.output.name] = [*before, node]
    return loads


def runs_on_cube(node: Node) -> bool:
    """Attention that also gives back a cache or its scores is more than one kernel."""
    return has_trait(node, Trait.MATMUL | Trait.CONVOLUTION | Trait.ATTENTION) and len(node.outputs) == 1


def may_fuse(node: Node, graph: Graph) -> bool:
    """Whether the node has sizes, and no mark or control edge that needs it to stay a node."""
    if not node.operands or not node.outputs or node.marks or node.name in graph.pinned:
        return False
    is_sized = all(value.type.is_static for value in (*node.operands, *node.outputs))
    return is_sized and node.operands[0].type.size > 0 and node.output.type.size > 0


def is_packed(value: Value) -> bool:
    """Whether it has the type of a quantized weight. Those stay packed in memory, which is their purpose."""
    return value.dtype in QUANTIZED and BITS[value.dtype] <= 8 and (value.rank or 0) > 1


def widens(node: Node) -> bool:
    """Whether it is a Cast of 16 bits or fewer to more."""
    source = node.operands[0].dtype if node.op == "Cast" else BOOL
    return source != BOOL and BITS[source] < min(BITS[node.output.dtype], 32)


def _made_of_constants(graph: Graph) -> set[str]:
    names = set(graph.constants)
    for node in graph.nodes:
        if all(value.name in names for value in node.operands):
            names.update(value.name for value in node.outputs)
    return names


def _unpacks(node: Node) -> bool:
    x = node.operands[0]
    takes_apart = x.is_constant and is_packed(x) and not has_trait(node, Trait.MOVEMENT)
    return takes_apart or widens(node) or node.op == "DequantizeLinear"


def _unpacks_input(node: Node, graph: Graph) -> bool:
    """Quantized weights that are fed to the graph load like those that it holds."""
    if node.op != "DequantizeLinear" or not is_packed(node.operands[0]) or node.operands[0].name in graph.producers:
        return False
    return all(
        has_trait(reader, Trait.MATMUL) and reader.operands[0] is not node.output
        for reader in graph.consumers[node.output.name]
    )


def _is_widened(factor: Value, graph: Graph) -> bool:
    while (maker := graph.producers.get(factor.name)) and (maker.op == "Transpose" or has_trait(maker, Trait.VIEW)):
        factor = maker.operands[0]
    return maker is not None and (widens(maker) or maker.op == "DequantizeLinear")


def _can_load(node: Node, weights: Set[str], is_narrow: bool, compiled: bool) -> bool:
    """The cube multiplies like types, so an activation stays narrow only beside a factor that does too."""
    x = node.operands[0]
    if node.output.name in weights:
        return has_trait(node, Trait.ELEMENTWISE | Trait.MOVEMENT) or node.op == "DequantizeLinear"
    if node.op == "Transpose":  # the elements that lie side by side must stay within a matrix
        last = len(x.type.static_shape) - 1
        return last in (node.attrs["perm"] or range(last, -1, -1))[-2:]
    return is_view(node) or (is_narrow and (widens(node) or (compiled and node.op == "DequantizeLinear")))


def _can_stride(node: Node, reader: Node, weights: Set[str]) -> bool:
    """A convolution has no strided read, and a view that joins transposed axes into a matrix needs them moved."""
    if node.op != "Transpose" or node.output.name in weights:
        return True
    if is_view(reader):
        return reader.output.type.static_shape[-2:] == node.output.type.static_shape[-2:]
    return not has_trait(reader, Trait.CONVOLUTION)
