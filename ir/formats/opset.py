"""The ONNX opsets in which a graph may be saved."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from npulab.ir.core.graph import Graph
from npulab.ir.core.marks import OPSET, OPSET_LIMIT
from npulab.support.errors import InputError

# Before this opset, broadcasting and training modes followed other rules.
OLDEST = 7
# For graphs that did not come from ONNX.
_USUAL = 18


class Opsets(NamedTuple):
    """A model is saved in the oldest of these that can spell it. None is no limit."""

    first: int
    last: int | None


def opsets_of(graph: Graph) -> Opsets:
    if OPSET not in graph.marks:
        return Opsets(_USUAL, None)
    first = max(graph.marks[OPSET], OLDEST)
    return Opsets(first, graph.marks.get(OPSET_LIMIT, first))


def allowing_opset(graph: Graph, opset: int | None) -> Graph:
    """The graph with this as its newest opset, which may be older than its source's too."""
    if opset is None:
        return graph
    if type(opset) is not int or opset < OLDEST:
        raise InputError(f"the opset must be a whole number from {OLDEST} up, not {opset!r}")
    return replace(graph, marks={**graph.marks, OPSET: min(opsets_of(graph).first, opset), OPSET_LIMIT: opset})
