"""Reads a dump under the graph's own names, with the inputs that go with it."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from npulab.equiv.layers.dumps.names import RAW_INPUT
from npulab.equiv.layers.measures import flat
from npulab.equiv.layers.noise.observed import Observed, shape_of, symbol_sizes
from npulab.equiv.layers.noise.precision import unit_of
from npulab.ir import Array, Graph, TensorType, Value, dims
from npulab.ir.core import dtypes
from npulab.support.errors import InputError


def observe(graph: Graph, source: Mapping[str, Any], keys: Mapping[str, str], given: Mapping[str, Array]) -> Observed:
    """`keys` has each value's key in the dump, and `given` the inputs that the user gave beside it."""

    def read(name: str) -> Array:
        return _stored(source, keys[name])

    shapes, kinds, inputs = {}, {}, dict(graph.defaults)
    for name in (name for name in keys if graph.values[name] not in graph.inputs):
        array = read(name)
        shapes[name], kinds[name] = array.shape, array.dtype
    sizes = symbol_sizes(graph, shapes)
    for value in (value for value in graph.inputs if value.name in keys):
        if value.name not in given:
            inputs[value.name] = _input(value, read(value.name), keys[value.name], sizes)
        elif not RAW_INPUT.fullmatch(keys[value.name]):
            _require_the_same(value.name, given[value.name], read(value.name))
    inputs |= given
    for name, array in inputs.items():
        shapes[name], kinds[name] = array.shape, array.dtype
    return Observed(inputs, read, shapes, kinds)


def _stored(source: Mapping[str, Any], key: str) -> Array:
    try:
        array = np.asarray(source[key])
    except InputError:
        raise
    except (ValueError, TypeError) as error:
        raise InputError(f"the dumped tensor {key!r} is no array: {error}") from None
    array = array.astype(array.dtype.newbyteorder("="), copy=False) if not array.dtype.isnative else array
    if array.dtype not in dtypes.CODES:
        raise InputError(f"the dumped tensor {key!r} holds {array.dtype}, and not numbers")
    return array


def _input(value: Value, array: Array, key: str, sizes: Mapping[str, int]) -> Array:
    if RAW_INPUT.fullmatch(key) and key != value.name:
        array = _from_bytes(value, array, key, sizes)
    elif array.ndim != value.rank and (shape := shape_of(value, sizes)) is not None and is_reshaped(array, shape):
        array = array.reshape(shape)
    if not value.type.agrees_with(TensorType(value.dtype, array.shape)):
        raise InputError(f"the input {value.name!r} is {value.type}, but its dump is {dims.spell(array.shape)}")
    if value.dtype not in dtypes.REALS and not np.array_equal(array.astype(value.dtype), array):
        raise InputError(f"the input {value.name!r} is {value.dtype.name}, which cannot hold its dump's numbers")
    return array


def _from_bytes(value: Value, content: Array, key: str, symbols: Mapping[str, int]) -> Array:
    sizes = [dims.substitute(size, symbols) for size in value.shape or ()]
    shape = [size if isinstance(size, int) else -1 for size in sizes]
    if value.shape is None or shape.count(-1) > 1:
        raise InputError(f"nothing in the dump gives the shape of {key}; pass {value.name!r} with --inputs")
    step = abs(math.prod(shape)) * value.dtype.itemsize
    if not step or (content.nbytes % step if -1 in shape else content.nbytes != step):
        wanted = f"{value.dtype.name}{dims.spell(tuple(sizes))}"
        raise InputError(f"{key} has {content.nbytes:,} bytes, which is no {wanted} for the input {value.name!r}")
    return content.reshape(-1).view(value.dtype).reshape(shape)


def is_reshaped(array: Array, shape: tuple[int, ...]) -> bool:
    """Whether the array has that shape but for axes of 1, or with neighbouring axes merged, as kernels see tensors."""
    if array.size != math.prod(shape):
        return False
    own, wanted = ({math.prod(sizes[:end]) for end in range(len(sizes) + 1)} for sizes in (array.shape, shape))
    return own == wanted or (array.ndim < len(shape) and own < wanted)


def _require_the_same(name: str, given: Array, dumped: Array) -> None:
    """The dump may have the input rounded, or in a device's layout, but not that of another run."""
    if is_reshaped(dumped, given.shape) and (given.dtype in dtypes.REALS) == (dumped.dtype in dtypes.REALS):
        ours, theirs = flat(given), flat(dumped)
        rounding = 2 * unit_of(dtypes.BFLOAT16) if given.dtype in dtypes.REALS else 0
        if (np.abs(ours - theirs) > rounding * np.abs(ours).max(initial=0))[np.isfinite(theirs)].any():
            raise InputError(f"the input {name!r} that was given is not the one in the dump; leave out one of them")
