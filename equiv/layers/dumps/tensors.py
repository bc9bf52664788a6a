"""A dump under the graph's own names: which tensors it has, in which shapes, and to what they were rounded."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from npulab.equiv.layers import tuning
from npulab.equiv.layers.dumps.names import RAW_INPUT, match_names
from npulab.ir import Array, DType, Graph, TensorType, Value, dims
from npulab.ir.core import dtypes
from npulab.support.errors import InputError


class Dumped(Mapping[str, Array]):
    """The tensors that can serve as operands. Only the graph's inputs are held; the rest are read when asked for."""

    def __init__(
        self, graph: Graph, source: Mapping[str, Any], inputs: Mapping[str, Array], as_stored: bool = False
    ) -> None:
        """With `as_stored`, no tensor counts as narrower than its dtype."""
        self.graph, self._source = graph, source
        if strange := [key for key in source if not isinstance(key, str)]:
            raise InputError(f"a dump's keys must be the names of values, not {strange[0]!r}")
        self.naming = match_names(graph, source)
        self.shapes: dict[str, tuple[int, ...]] = {}
        # What each tensor was rounded to, which may be narrower than what it is stored in.
        self.dtypes: dict[str, DType] = {}
        self.widened: list[str] = []
        self._sizes: dict[str, int] = {}
        names, keys = [value.name for value in graph.inputs], self.naming.keys
        self._survey([name for name in keys if name not in names], as_stored)
        dumped = {name: self._input(graph.values[name]) for name in names if name in keys and name not in inputs}
        self.inputs = {**graph.defaults, **dumped, **inputs}
        for name, array in self.inputs.items():
            self.shapes[name], self.dtypes[name] = array.shape, array.dtype
            self._bind(graph.values[name], array.shape)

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

    def _survey(self, names: list[str], as_stored: bool) -> None:
        """Tools often store 16-bit results as float32. That is believed of a dump, and never of a few tensors in it."""
        fitting: dict[str, list[DType]] = {}
        votes: list[DType] = []
        for name in names:
            array, value = self.stored(name), self.graph.values[name]
            self.shapes[name], self.dtypes[name] = array.shape, array.dtype
            self._bind(value, array.shape)
            if array.dtype in dtypes.REALS and array.itemsize > 2 and not value.is_constant and not as_stored:
                fitting[name] = [dtype for dtype in (dtypes.BFLOAT16, dtypes.FLOAT16) if _fits(array, dtype)]
                some = array.flat[:: max(array.size // 1021, 1)]
                if np.unique(some[some % 1 > 0]).size >= tuning.TELLING_FRACTIONS:
                    votes.append([*fitting[name], array.dtype][0])
        for dtype in (dtypes.BFLOAT16, dtypes.FLOAT16):
            if 2 * votes.count(dtype) > len(votes):
                self.widened = [name for name, narrower in fitting.items() if dtype in narrower]
                self.dtypes.update(dict.fromkeys(self.widened, dtype))

    def _bind(self, value: Value, shape: tuple[int, ...]) -> None:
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


def _fits(array: Array, dtype: DType) -> bool:
    return all(np.array_equal(part.astype(dtype).astype(part.dtype), part, True) for part in (array.flat[:64], array))
