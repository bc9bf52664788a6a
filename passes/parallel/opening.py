"""An op that has a body and no rule is sharded through its body, and closed again if it needs no collective inside."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from npulab.ir import Emitter, Graph, Node, TensorType, Trait, Value, has_trait
from npulab.ir.analysis.inference import map_values
from npulab.ir.build.inlining import inlined, splice
from npulab.ir.core.graph import DECOMPOSITION
from npulab.ir.core.marks import MADE_FOR
from npulab.ir.ops.control import with_typed_bodies
from npulab.passes.parallel.factors import FACTORS


def _has_no_rule(node: Node) -> bool:
    return node.decomposition is not None and FACTORS.get(node) is None


class Opened:
    """A graph with those ops spelled out, and the nodes that stand for each."""

    def __init__(self, graph: Graph) -> None:
        b = Emitter(graph.values, [node.name for node in graph.nodes])
        self.members: dict[Node, list[Node]] = {}
        for node in graph.nodes:
            if _has_no_rule(node):
                start = len(b.nodes)
                splice(node, inlined(with_typed_bodies(node).subgraphs[DECOMPOSITION], _has_no_rule), b)
                self.members[node] = b.nodes[start:]
            else:
                b.append(node)
        self.graph = replace(graph, nodes=tuple(b.nodes)) if self.members else graph


def closed(holder: Node, nodes: Sequence[Node], operands: Sequence[Value], results: Sequence[Value]) -> Node | None:
    """The holder on a device's operands with these nodes as its body, if they need nothing else and no other device."""
    made = {value.name for node in nodes for value in node.outputs}
    given = made | {value.name for value in operands}
    if not made.issuperset(value.name for value in results) or any(
        has_trait(node, Trait.COLLECTIVE) or any(v.name not in given and not v.is_constant for v in node.operands)
        for node in nodes
    ):
        return None
    inner = tuple(replace(node, after=(), origin=None) for node in nodes)
    formal = [
        Value(f"{holder.name}/operand {index}", TensorType(each.dtype, each.shape, elements=each.elements))
        for index, each in enumerate(operands)
    ]
    renamed = {each.name: new for each, new in zip(operands, formal)}
    body = map_values(Graph(holder.op, tuple(operands), inner, tuple(results)), lambda v: renamed.get(v.name, v))
    marks = {MADE_FOR: holder.attrs[DECOMPOSITION].marks.get(MADE_FOR, {})}
    present = iter(operands)
    return replace(
        holder,
        inputs=tuple(value and next(present) for value in holder.inputs),
        outputs=tuple(results),
        attrs={**holder.attrs, DECOMPOSITION: replace(body, inputs=tuple(formal), marks=marks)},
    )
