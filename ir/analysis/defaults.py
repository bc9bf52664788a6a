"""Inputs that may be left out, since the graph has a value for them."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace

from npulab.ir.analysis.inference import map_values, with_input_types
from npulab.ir.core.dtypes import Array
from npulab.ir.core.graph import Graph, Value
from npulab.ir.core.marks import DEFAULTS
from npulab.ir.core.types import TensorType
from npulab.support.errors import ShapeError


def with_defaults(graph: Graph, defaults: Mapping[str, Array]) -> Graph:
    """The graph with these default values, and no others."""
    for name, array in defaults.items():
        if not (declared := graph.values[name].type).agrees_with(found := TensorType(array.dtype, array.shape)):
            raise ShapeError(f"input {name!r} is declared {declared}, but its default value is {found}")
    others = {name: item for name, item in graph.marks.items() if name != DEFAULTS}
    return replace(graph, marks={**others, DEFAULTS: defaults} if defaults else others)


def with_frozen_defaults(graph: Graph, but: Collection[str] = ()) -> Graph:
    """The graph with a constant in place of each input that has a default value."""
    frozen = {name: Value.of(name, array) for name, array in graph.defaults.items() if name not in but}
    if not frozen:
        return graph
    result = map_values(graph, lambda value: frozen.get(value.name, value))
    result = replace(result, inputs=tuple(value for value in result.inputs if value.name not in frozen))
    result = with_defaults(result, {name: array for name, array in graph.defaults.items() if name in but})
    return with_input_types(result, [value.type for value in result.inputs])
