"""A dump under the graph's own names: which tensors it has, in which shapes, and to what they were rounded."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from npulab.equiv.layers.dumps.names import RAW_INPUT, match_names
from npulab.equiv.layers.dumps.rounding import coarsest, unit_of
from npulab.ir import Array, DType, Graph, TensorType, Value, dims
from npulab.ir.core import dtypes
from npulab.support.errors import InputError


class Dumped(Mapping[str, Array]):
    """The tensors that can serve as operands. Only the graph's inputs are held; the rest are read when asked for."""

    def __init__(self, graph: Graph, source: Mapping[str, Any], inputs: Mapping[str, Array]) -> None:
        self.graph, self._source = graph, source
        if strange := [key for key in source if not isinstance(key, str)]:
            raise InputError(f"a dump's keys must be the names of values, not {strange[0]!r}")
        self.naming = match_names(graph, source)
        self.shapes: dict[str, tuple[int, ...]] = {}
        # What each tensor was rounded to, which may be narrower than what it is stored in.
        self.dtypes: dict[str, DType] = {}
        self._sizes: dict[str, int] = {}
        names, keys = [value.name for value in graph.inputs], self.naming.keys
        for name in (name for name in keys if name not in names):
            self._enter(name, self.stored(name))
        dumped = {name: self._input(graph.values[name]) for name in names if name in keys and name not in inputs}
        self.inputs = {**graph.defaults, **dumped, **inputs}
        for name, array in self.inputs.items():
            self._enter(name, array)
            if name in inputs and name in keys and not RAW_INPUT.fullmatch(keys[name]):
                _require_the_same(name, array, self.stored(name))

    def stored(self, name: str) -> Array:
        """The tensor as the dump has it."""
        key = self.naming.keys[name]
        try:
            array = np.asarray(self._source[key])
        except InputError:
            raise
        except (ValueError, TypeError) as error:
            raise InputError(f"the dumped tensor {key!r} is no array: {error}") from None
        array = array.astype(array.dtype.newbyteorder("="), copy=False) if not array.dtype.isnative else array
        if array.dtype not in dtypes.CODES:
            raise InputError(f"the dumped tensor {key!r} holds {array.dtype}, and not numbers")
        return array

    def shape_of(self, value: Value) -> tuple[int, ...] | None:
        """The value's shape, as far as the dump's shapes settle the graph's symbols."""
        shape = [dims.substitute(size, self._sizes) for size in value.shape or ()]
        known = tuple(size for size in shape if isinstance(size, int))
        return known if len(known) == value.rank else None

    def round_to(self, dtype: DType, names: Iterable[str]) -> None:
        """These floats count as rounded to the dtype, however they are stored."""
        self.dtypes |= {
            name: coarsest([dtype, self.dtypes[name]]) for name in names if self.dtypes[name] in dtypes.REALS
        }

    def discard(self, name: str) -> None:
        del self.shapes[name]

    def __getitem__(self, name: str) -> Array:
        array = self.inputs[name] if name in self.inputs else self.stored(name).reshape(self.shapes[name])
        dtype = self.graph.values[name].dtype
        return array if array.dtype in dtypes.REALS and dtype in dtypes.REALS else array.astype(dtype, copy=False)

    def __contains__(self, name: object) -> bool:
        return name in self.shapes

    def __iter__(self) -> Iterator[str]:
        return iter(self.shapes)

    def __len__(self) -> int:
        return len(self.shapes)

    def _enter(self, name: str, array: Array) -> None:
        value, shape = self.graph.values[name], array.shape
        self.shapes[name], self.dtypes[name] = shape, array.dtype
        if value.shape is not None and value.rank == len(shape):
            for declared, size in zip(value.shape, shape):
                if isinstance(declared, dims.SymDim):
                    self._sizes.setdefault(declared.text, size)

    def _input(self, value: Value) -> Array:
        array, key = self.stored(value.name), self.naming.keys[value.name]
        if RAW_INPUT.fullmatch(key) and key != value.name:
            array = self._from_bytes(value, array, key)
        elif array.ndim != value.rank and (shape := self.shape_of(value)) is not None and is_reshaped(array, shape):
            array = array.reshape(shape)
        if not value.type.agrees_with(TensorType(value.dtype, array.shape)):
            raise InputError(f"the input {value.name!r} is {value.type}, but its dump is {dims.spell(array.shape)}")
        if value.dtype not in dtypes.REALS and not np.array_equal(array.astype(value.dtype), array):
            raise InputError(f"the input {value.name!r} is {value.dtype.name}, which cannot hold its dump's numbers")
        return array

    def _from_bytes(self, value: Value, content: Array, key: str) -> Array:
        sizes = [dims.substitute(size, self._sizes) for size in value.shape or ()]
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
        ours, theirs = (each.astype(np.float64).ravel() for each in (given, dumped))
        rounding = 2 * unit_of(dtypes.BFLOAT16) if given.dtype in dtypes.REALS else 0
        if (np.abs(ours - theirs) > rounding * np.abs(ours).max(initial=0))[np.isfinite(theirs)].any():
            raise InputError(f"the input {name!r} that was given is not the one in the dump; leave out one of them")
