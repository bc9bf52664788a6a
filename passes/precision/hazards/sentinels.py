"""A value that is compared with a huge number, as in x == -99999, may hold it, though no sample does."""

from __future__ import annotations

from collections.abc import Iterator

from npulab.ir import Node, Trait, Value, has_trait
from npulab.ir.core.dtypes import BOOL
from npulab.passes.precision.dataflow import LOCAL, Dataflow
from npulab.passes.precision.hazards.masks import Masks


def sentinel_nodes(flow: Dataflow, masks: Masks) -> Iterator[tuple[Node, float]]:
    """The nodes that the number passes, with its size: from where it comes in to where the comparison is used."""
    for node in flow.reads:
        if has_trait(node, Trait.DISCONTINUOUS) and node.output.dtype == BOOL:
            operands = flow.floats_read(node)
            sought = next((masks.of[value] for value in operands if value in masks.of), None)
            searched = [value for value in operands if value not in masks.of and not value.is_constant]
            if sought and searched:
                yield from ((each, sought.largest) for each in _passed(flow, node, searched))


def _passed(flow: Dataflow, comparison: Node, searched: list[Value]) -> Iterator[Node]:
    holding = flow.behind(searched, lambda node: flow.floats_read(node) if has_trait(node, Trait.MOVEMENT) else ())
    holding, informed = {value for value in holding if not value.is_constant}, set(comparison.outputs)
    yield from (flow.makers[value] for value in holding if value in flow.makers)
    for node in flow.nodes:
        operands = set(map(flow.source, node.operands))
        if knows := not informed.isdisjoint(operands):
            informed.update(node.outputs)
        if not holding.isdisjoint(operands):
            yield node
            holding.update(flow.gives.get(node, ()) if has_trait(node, LOCAL) and not knows else ())
