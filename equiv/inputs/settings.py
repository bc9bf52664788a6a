"""What a user can tell the checker."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, TypeAlias

import numpy as np

from npulab.equiv.inputs.probes import Domain
from npulab.equiv.inputs.sizes import Sizes, sizes_from, symbols_of
from npulab.interp.backend.feeds import read_feeds
from npulab.ir import Array, Graph, Shapes, bind_symbols
from npulab.ir.analysis.binding import require_known_inputs
from npulab.ir.core import dtypes
from npulab.support.errors import InputError

Inputs: TypeAlias = Mapping[str, Any] | Sequence[Mapping[str, Any]]
Ranges: TypeAlias = Mapping[str, tuple[float, float]]
SizeBounds: TypeAlias = Mapping[str, tuple[int, int]]


@dataclass(frozen=True)
class Settings:
    shapes: Shapes | None = None
    inputs: Inputs | None = None
    ranges: Ranges | None = None
    seed: int = 0
    budget: float | None = None
    sizes: SizeBounds | None = None

    def __post_init__(self) -> None:
        for name, given in (("shapes", self.shapes), ("ranges", self.ranges), ("sizes", self.sizes)):
            if given and not isinstance(given, Mapping):
                raise InputError(f"{name} must be a dict with names as its keys, not {given!r}")
        if not isinstance(self.seed, int | np.integer) or self.seed < 0:
            raise InputError(f"the seed must be a whole number, 0 or more, not {self.seed!r}")
        if self.budget is not None and not (isinstance(self.budget, Real) and self.budget > 0):
            raise InputError(f"the budget must be a positive number of seconds, not {self.budget!r}")

    def validate(self, graph: Graph) -> None:
        """Refuse settings that do not fit the graph, even where nothing will need to run."""
        self.domains(graph)
        bounds, samples = self.size_bounds(graph), self.samples(graph)
        given = [sizes_from(graph.inputs, {name: array.shape for name, array in each.items()}) for each in samples]
        for sizes in (self.main_sizes(graph), *given):
            for name, (low, high) in bounds.items():
                if not low <= sizes.get(name, low) <= high:
                    raise InputError(f"{name} is given as {sizes[name]}, outside its sizes {low} to {high}")

    def for_graph(self, graph: Graph) -> Settings:
        """Lowering fixes a graph's symbols, and what the user said of those has then been used."""
        names = {*(value.name for value in graph.inputs), *symbols_of(graph.inputs)}
        shapes, sizes = (self.shapes or {}).items(), (self.sizes or {}).items()
        return replace(
            self,
            shapes={name: shape for name, shape in shapes if name in names},
            sizes={name: ends for name, ends in sizes if name in names},
        )

    def main_sizes(self, graph: Graph) -> Sizes:
        bound, given = bind_symbols(graph, self.shapes), self.shapes or {}
        shapes = {name: shape for name, shape in given.items() if not isinstance(shape, int)}
        return {**bound, **sizes_from(graph.inputs, shapes)}

    def size_bounds(self, graph: Graph) -> dict[str, tuple[int, int]]:
        symbols, bounds = symbols_of(graph.inputs), {}
        for name, ends in (self.sizes or {}).items():
            if name not in symbols:
                known = ", ".join(map(repr, symbols)) or "none"
                raise InputError(f"no symbol is named {name!r}; the symbols are {known}")
            try:
                low, high = map(operator.index, ends)
            except (TypeError, ValueError):
                raise InputError(f"the sizes of {name!r} must be two integers (low, high), not {ends!r}") from None
            if not 0 <= low <= high:
                raise InputError(f"the sizes of {name!r}, {low} to {high}, must be 0 or more, and in rising order")
            bounds[name] = low, high
        return bounds

    def samples(self, graph: Graph) -> list[dict[str, Array]]:
        """The user's own inputs, checked. A sample may leave some inputs out."""
        given = [self.inputs] if isinstance(self.inputs, Mapping) else self.inputs or []
        if not isinstance(given, Sequence) or not all(isinstance(sample, Mapping) for sample in given):
            raise InputError("inputs must map input names to arrays, or be a list of such samples")
        samples = []
        for sample in given:
            require_known_inputs(graph, sample)
            named = tuple(value for value in graph.inputs if value.name in sample)
            samples.append(read_feeds(Graph(graph.name, named, (), ()), sample))
        return samples

    def domains(self, graph: Graph) -> dict[str, Domain]:
        require_known_inputs(graph, self.ranges or {})
        domains = {}
        for name, ends in (self.ranges or {}).items():
            try:
                low, high = map(float, ends)
            except (TypeError, ValueError):
                raise InputError(f"the range of {name!r} must be a pair (low, high), not {ends!r}") from None
            dtype = graph.values[name].dtype
            least, most = (0, 1) if dtype == dtypes.BOOL else (dtypes.info(dtype).min, dtypes.info(dtype).max)
            first, last = max(low, float(least)), min(high, float(most))
            if not (low <= high and first <= (last if dtype in dtypes.FLOATS else last // 1)):
                raise InputError(f"the range of {name!r}, {low:g} to {high:g}, holds no {dtype.name} value")
            domains[name] = Domain(low, high)
        return domains
