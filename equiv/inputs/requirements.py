"""The nearest sizes that meet what a graph requires of its symbols."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property

from npulab.equiv.inputs.sizes import Sizes
from npulab.equiv.inputs.solver import Solver
from npulab.ir import Graph
from npulab.ir.analysis.requirements import Requirement, requirements
from npulab.ir.ops.control import BRANCHES, inferred_afresh
from npulab.support.errors import ShapeError


class Requirements:
    def __init__(self, graph: Graph, limits: Mapping[str, tuple[int, int]]) -> None:
        self.graph, self.limits = graph, limits

    def mended(self, wish: Sizes, first: Iterable[str] = ()) -> Iterator[Sizes]:
        """Sizes near a wish that breaks a requirement. The names in `first` are the last to give way."""
        ordered = {**{name: wish[name] for name in first}, **wish}
        for needs in self._alternatives:
            if not all(need.holds(wish) for need in needs) and (sizes := self.solve(ordered, needs)):
                yield {name: sizes[name] for name in wish}

    def solve(self, wish: Sizes, needs: Iterable[Requirement]) -> Sizes | None:
        solver = Solver()
        solver.bound(self.limits)
        claims = [
            need.relation(solver.size(need.left), solver.size(need.right))
            for need in needs
            if need.left is not None and need.right is not None
        ]
        found = solver.nearest(wish, *claims)
        return found and found[1]

    @cached_property
    def _alternatives(self) -> list[list[Requirement]]:
        """With every branch, with those of one kind, and with none, since branches may ask for opposite things."""
        graph = _with_named_axes(self.graph)
        kinds = (BRANCHES, BRANCHES[:1], BRANCHES[1:], ())
        return list(map(list, dict.fromkeys(tuple(dict.fromkeys(requirements(graph, kind))) for kind in kinds)))


def _with_named_axes(graph: Graph) -> Graph:
    """Inference loses sight of an axis that has no symbol."""
    if not any(None in (value.shape or ()) for value in graph.inputs):
        return graph
    types = [
        replace(v.type, shape=v.shape and tuple(f"{v.name}[{i}]" if n is None else n for i, n in enumerate(v.shape)))  # type: ignore[misc]
        for v in graph.inputs
    ]
    try:
        return inferred_afresh(graph, types)
    except ShapeError:
        return graph
