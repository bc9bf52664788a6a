"""Checks the arrays that a user gave against a graph's inputs."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from npulab.ir import Array, Graph, Value, bind_symbols
from npulab.ir.analysis.binding import require_known_inputs
from npulab.ir.core import dtypes
from npulab.support.errors import InputError


def read_feeds(graph: Graph, inputs: Mapping[str, Any]) -> dict[str, Array]:
    """An array for each input, in the graph's order. Lists and numbers are converted; an array's dtype must match."""
    if not isinstance(inputs, Mapping):
        raise InputError(f"inputs must map each input's name to an array, not be a {type(inputs).__name__}")
    require_known_inputs(graph, inputs)
    inputs = {**graph.defaults, **inputs}
    if missing := [value.name for value in graph.inputs if value.name not in inputs]:
        raise InputError(f"no array was given for the input {', '.join(map(repr, missing))}")
    feeds = {value.name: _as_array(value, inputs[value.name]) for value in graph.inputs}
    bind_symbols(graph, {name: array.shape for name, array in feeds.items()})
    return feeds


def _as_array(value: Value, given: Any) -> Array:
    try:
        array = np.asarray(given)
    except ValueError:
        raise InputError(f"input {value.name!r} is not a rectangular array") from None
    if not hasattr(given, "dtype") and array.dtype.kind in "biuf":
        converted = array.astype(value.dtype)
        if value.dtype in dtypes.FLOATS or np.array_equal(converted, array):
            return converted
    if array.dtype != value.dtype:
        raise InputError(f"input {value.name!r} must be {value.dtype.name}, not {array.dtype}")
    return array
