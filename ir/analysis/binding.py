"""Binds a graph's symbolic dimensions to the shapes that a user gave."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

from npulab.ir import dims
from npulab.ir.analysis.inference import with_input_types
from npulab.ir.analysis.requirements import fitting_sizes
from npulab.ir.core.graph import Graph, Value
from npulab.support.errors import InputError

# An input's name to its shape, or a symbol's name to its size.
Shapes: TypeAlias = Mapping[str, Sequence[int] | int]
_EXAMPLE_SIZE = 8


def require_known_inputs(graph: Graph, names: Iterable[str]) -> None:
    inputs = dict.fromkeys(value.name for value in graph.inputs)
    for name in names:
        if name not in inputs:
            raise InputError(f"no input is named {name!r}; the inputs are {', '.join(map(repr, inputs)) or 'none'}")


def bind_symbols(graph: Graph, shapes: Shapes | None) -> dict[str, int]:
    """The size of each symbol that the shapes settle. Shapes that do not fit the inputs are refused."""
    shapes = shapes or {}
    symbols = set(graph.symbols) - {value.name for value in graph.inputs}
    require_known_inputs(graph, (name for name in shapes if name not in symbols))
    sizes = {name: _read_size(name, size) for name, size in shapes.items() if name in symbols}
    sources = {name: name for name in sizes}
    for value in graph.inputs:
        if value.name not in shapes:
            continue
        shape = _read_shape(value.name, shapes[value.name])
        if not value.type.agrees_with(replace(value.type, shape=shape)):
            raise InputError(f"input {value.name!r} has shape {dims.spell(value.shape)}, not {dims.spell(shape)}")
        for declared, size in zip(value.shape or (), shape):
            if not isinstance(declared, dims.SymDim):
                continue
            source = sources.setdefault(declared.text, value.name)
            if sizes.setdefault(declared.text, size) != size:
                raise InputError(
                    f"dimension {declared} is {sizes[declared.text]} in {source!r} but {size} in {value.name!r}"
                )
    return sizes


def input_shapes(graph: Graph, shapes: Shapes | None, default: int | None = None) -> dict[str, tuple[int, ...]]:
    """A fixed shape for every input. A dimension left unbound takes `default`, or is an error without one."""
    sizes = bind_symbols(graph, shapes)

    def fixed(value: Value) -> tuple[int, ...]:
        if shapes and value.name in shapes:
            return _read_shape(value.name, shapes[value.name])
        shape = [dims.substitute(size, sizes) for size in value.shape or ()]
        unbound = [size for size in shape if not isinstance(size, int)]
        if value.name in graph.defaults and (unbound or value.shape is None):
            return graph.defaults[value.name].shape
        if value.shape is None or (unbound and default is None):
            what = "rank" if value.shape is None else f"dimension {unbound[0] or '?'}"
            fitting = fitting_sizes(graph, sizes, _EXAMPLE_SIZE)
            example = "x".join(str(_or_example(dims.substitute(size, fitting))) for size in shape) or "1x8"
            raise InputError(
                f"the {what} of input {value.name!r} is unbound; give its shape, as in --shape {value.name}={example}"
            )
        return tuple(size if isinstance(size, int) else default or 0 for size in shape)

    return {value.name: fixed(value) for value in graph.inputs}


def _or_example(size: dims.Dim) -> int:
    return size if isinstance(size, int) else _EXAMPLE_SIZE


def specialize(graph: Graph, shapes: Shapes | None) -> Graph:
    """The graph with every input fixed to a shape, and all other shapes inferred from those."""
    fixed = input_shapes(graph, shapes)
    if all(value.type.is_static for value in graph.inputs):
        return graph
    types = [replace(value.type, shape=fixed[value.name]) for value in graph.inputs]
    return with_input_types(graph, types, bind_symbols(graph, fixed))


def _read_size(name: str, size: Any) -> int:
    sizes = _read_shape(name, size if isinstance(size, Iterable) else (size,))
    if len(sizes) != 1:
        raise InputError(f"{name!r} is a symbol, so it takes one size, not {dims.spell(sizes)}")
    return sizes[0]


def _read_shape(name: str, shape: Any) -> tuple[int, ...]:
    try:
        sizes = tuple(map(operator.index, shape))
    except TypeError:
        raise InputError(f"the shape of {name!r} must be a tuple of integers, not {shape!r}") from None
    if any(size < 0 for size in sizes):
        raise InputError(f"the shape of {name!r} has a negative size: {dims.spell(sizes)}")
    return sizes
