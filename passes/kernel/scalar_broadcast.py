"""Removes the Broadcast of a single element where every consumer can take the element itself."""

from __future__ import annotations

from dataclasses import dataclass, replace

from npulab.ir import Node, Trait, Value, has_trait
from npulab.ir.analysis.order import without_dead_nodes
from npulab.ir.loop_nest.nest import BROADCAST, SCALAR_OPERANDS, LoopNest
from npulab.passes.base import Context
from npulab.passes.kernel.base import KernelPass


@dataclass(frozen=True)
class RemoveScalarBroadcast(KernelPass):
    """Remove a chain of Broadcasts that starts from one element. Operands are swapped where that makes room for it."""

    name = "remove-scalar-broadcast"
    exact = True

    def transform(self, nest: LoopNest, context: Context) -> LoopNest:
        body = nest.body
        changed: dict[Node, Node] = {}
        for first in body.nodes:
            if first.op != BROADCAST or (source := first.operands[0]).type.size > 1:
                continue
            is_first = body.producers[source.name].op != BROADCAST
            if not is_first or source.dtype != first.output.dtype or (last := _end_of_chain(nest, first)) is None:
                continue
            readers = dict.fromkeys(body.consumers[last.output.name])
            rewired = {node: _taking(nest, changed.get(node, node), last.output, source) for node in readers}
            if all(rewired.values()):
                changed.update((old, new) for old, new in rewired.items() if new)
        if not changed:
            return nest
        nodes = tuple(changed.get(node, node) for node in body.nodes)
        return replace(nest, body=without_dead_nodes(replace(body, nodes=nodes)))


def _end_of_chain(nest: LoopNest, link: Node) -> Node | None:
    """The last Broadcast, if each before it has one consumer and none has a control edge."""
    while link.name not in nest.body.pinned:
        readers = nest.body.consumers[link.output.name]
        if not any(reader.op == BROADCAST for reader in readers):
            return link
        if len(readers) > 1:
            break
        link = readers[0]
    return None


def _taking(nest: LoopNest, node: Node, grown: Value, element: Value) -> Node | None:
    """The node with the element in place of its Broadcast, if hardware has that form."""
    repeats = nest.view(node.output).repeats
    others = [value for value in node.operands if value.name != grown.name]
    if not any(not nest.is_scalar(value) and nest.view(value).repeats == repeats for value in others):
        return None
    accepted = SCALAR_OPERANDS.get(node.op, ())
    for operands in (node.operands, node.operands[::-1])[: 2 if has_trait(node, Trait.COMMUTATIVE) else 1]:
        if all(index in accepted for index, value in enumerate(operands) if value.name == grown.name):
            return replace(node, inputs=tuple(element if value.name == grown.name else value for value in operands))
    return None
