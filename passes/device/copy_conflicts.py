"""Gives a copy to each tensor that would have to lie in two places."""

from __future__ import annotations

from dataclasses import dataclass, replace

from npulab.ir import Emitter, Graph, Node, Trait, Value, has_trait
from npulab.ir.analysis.inference import map_values
from npulab.ir.ops.cann import CONCATS
from npulab.passes.base import Context, Pass
from npulab.passes.device.drop_plan import unplanned_if_changed
from npulab.passes.device.no_task import is_group
from npulab.passes.rewrite import map_subgraphs


@dataclass(frozen=True)
class CopyConflicts(Pass):
    """Insert a TensorMove wherever a piece of a no-task concat or split cannot lie in its group."""

    name = "copy-conflicts"
    exact = True

    def run(self, graph: Graph, context: Context) -> Graph:
        return unplanned_if_changed(graph, copy_conflicts(graph, context))


def copy_conflicts(graph: Graph, context: Context, *, boundary: bool = True) -> Graph:
    """Without `boundary`, the graph's inputs and outputs may stay pieces: a plan can place them, a caller cannot."""
    graph = map_subgraphs(graph, lambda body: copy_conflicts(body, context, boundary=boundary))
    if not any(map(is_group, graph.nodes)):
        return graph
    copier = _Copier(graph, context, boundary)
    for node in graph.nodes:
        copier.visit(node)
    if len(copier.nodes) > len(graph.nodes):
        graph = replace(graph, nodes=tuple(copier.nodes))
    return copier.free_outputs(graph) if boundary else graph


class _Copier(Emitter):
    def __init__(self, graph: Graph, context: Context, boundary: bool) -> None:
        super().__init__(graph.values, [node.name for node in graph.nodes])
        self.context = context
        self.roots: dict[str, str] = {}  # a view's name to that of the value whose bytes it shows
        self.known = set(graph.constants)
        self.foreign = {value.name: "is a graph input" for value in graph.inputs if boundary}
        self.groups: dict[str, Node] = {}  # a piece's root to its concat or split

    def root(self, value: Value) -> str:
        return self.roots.get(value.name, value.name)

    def visit(self, node: Node) -> None:
        if is_group(node):
            node = self._with_own_pieces(node)
        elif has_trait(node, Trait.VIEW):
            self.roots[node.output.name] = self.root(node.operands[0])
        elif has_trait(node, Trait.CONTROL):
            self.foreign.update((value.name, f"comes out of {node!r}") for value in node.outputs)
        is_known = has_trait(node, Trait.SHAPE_ONLY) or all(value.name in self.known for value in node.operands)
        if is_known and node.op != "TensorMove":
            self.known.update(value.name for value in node.outputs)
        self.append(node)

    def _with_own_pieces(self, node: Node) -> Node:
        joins = node.op in CONCATS
        inputs = list(node.inputs)
        for index, value in enumerate(node.operands if joins else node.operands[:1]):
            if reason := self._conflict(node, self.root(value)):
                self.context.note(f"{node!r}: copied {value.name!r}, which {reason}")
                inputs[index] = value = self._copy(value, Value(self._name_for_copy(value), value.type))
            if joins:
                self.groups[self.root(value)] = node
        if not joins:
            self.groups.update((value.name, node) for value in node.outputs)
        return node if tuple(inputs) == node.inputs else replace(node, inputs=tuple(inputs))

    def _conflict(self, node: Node, root: str) -> str | None:
        if root in self.known:
            return "is a constant"
        holder = self.groups.get(root)
        if node.op not in CONCATS:
            return f"is a piece of {holder!r}" if holder and holder.op not in CONCATS else None
        if holder:
            return "it takes twice" if holder is node else f"is a piece of {holder!r}"
        return self.foreign.get(root)

    def free_outputs(self, graph: Graph) -> Graph:
        """Copy the outputs that are pieces. Each copy takes over the output's name."""
        renames = {}
        for value in graph.outputs:
            if holder := self.groups.get(self.root(value)):
                self.context.note(f"{holder!r}: copied {value.name!r}, which is a graph output")
                renames[value.name] = self.value_names.fresh(f"{value.name}:piece")
        if not renames:
            return graph
        inner = map_values(graph, lambda each: replace(each, name=renames[each.name]) if each.name in renames else each)
        self.nodes = list(inner.nodes)
        copies = {
            name: self._copy(inner.values[new], Value(name, inner.values[new].type)) for name, new in renames.items()
        }
        outputs = tuple(copies.get(value.name, value) for value in graph.outputs)
        return replace(inner, nodes=tuple(self.nodes), outputs=outputs)

    def _name_for_copy(self, value: Value) -> str:
        return self.value_names.fresh(f"{value.name}:copy")

    def _copy(self, source: Value, result: Value) -> Value:
        result = replace(result, type=replace(result.type, elements=None))
        return self.append(
            Node(self.node_names.fresh(f"{source.name}:copy"), "TensorMove", (source,), (result,))
        ).output
