"""Reads what a runtime returns as the graph's outputs."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np

from npulab.ir import Array, Graph
from npulab.ir.core import dtypes
from npulab.support.errors import InputError

# It takes the inputs by name, and gives the outputs by name, in order, or as the one array.
Runtime: TypeAlias = Callable[[dict[str, Array]], Any]


def outputs_of(graph: Graph, returned: object) -> list[Array]:
    names = [value.name for value in graph.outputs]
    if isinstance(returned, Mapping):
        if lacking := [name for name in names if name not in returned]:
            raise InputError(f"the runtime gave no output named {lacking[0]!r}, but {list(returned)}")
        items = [returned[name] for name in names]
    else:
        items = list(returned) if isinstance(returned, list | tuple) else [returned]
    if len(items) != len(names):
        raise InputError(f"the graph's outputs are {names}, but the runtime gave {len(items)}")
    return [_as_array(name, item) for name, item in zip(names, items)]


def _as_array(name: str, item: object) -> Array:
    try:
        array = np.asarray(item)
    except (TypeError, ValueError, RuntimeError) as error:  # as a tensor on a device raises
        raise InputError(f"the runtime's {name!r} cannot be read as a NumPy array: {error}") from None
    if array.dtype not in dtypes.CODES:
        raise InputError(f"the runtime's {name!r} is a {type(item).__name__}, and no array of numbers")
    return array
