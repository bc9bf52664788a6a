"""The tensors of one run on someone's device."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np

from npulab.equiv.layers.noise.precision import coarsest
from npulab.equiv.layers.recompute import LazyArrays
from npulab.ir import Array, DType, Graph, Value, dims
from npulab.ir.core import dtypes

Shape: TypeAlias = tuple[int, ...]


@dataclass(frozen=True)
class Observed:
    """Only the inputs are held. The other values are read when asked for, in the shape and dtype of their storage."""

    inputs: Mapping[str, Array]
    read: Callable[[str], Array]
    # Of the inputs too. A dtype is what the tensor was rounded to, which may be narrower than what it is stored in.
    shapes: Mapping[str, Shape]
    dtypes: Mapping[str, DType]

    @staticmethod
    def of(inputs: Mapping[str, Array], results: Mapping[str, Array]) -> Observed:
        arrays = {**results, **inputs}
        shapes = {name: array.shape for name, array in arrays.items()}
        return Observed(inputs, results.__getitem__, shapes, {name: array.dtype for name, array in arrays.items()})

    @property
    def results(self) -> list[str]:
        return [name for name in self.shapes if name not in self.inputs]

    def rounded_to(self, dtype: DType, names: Iterable[str]) -> Observed:
        """These floats count as rounded to the dtype, however they are stored."""
        rounded = {name: coarsest([dtype, self.dtypes[name]]) for name in names if self.dtypes[name] in dtypes.REALS}
        return replace(self, dtypes={**self.dtypes, **rounded})


def symbol_sizes(graph: Graph, shapes: Mapping[str, Shape]) -> dict[str, int]:
    """What these values' shapes say of the graph's symbols. The first to give one counts."""
    sizes: dict[str, int] = {}
    for name, shape in shapes.items():
        if (value := graph.values.get(name)) and value.rank == len(shape):
            for declared, size in zip(value.shape or (), shape):
                if isinstance(declared, dims.SymDim):
                    sizes.setdefault(declared.text, size)
    return sizes


def shape_of(value: Value, sizes: Mapping[str, int]) -> Shape | None:
    shape = [dims.substitute(size, sizes) for size in value.shape or ()]
    known = tuple(size for size in shape if isinstance(size, int))
    return known if len(known) == value.rank else None


@dataclass(frozen=True, eq=False)
class AsOperands(LazyArrays):
    """The observed tensors that `shapes` lists, in those shapes."""

    graph: Graph
    observed: Observed
    shapes: Mapping[str, Shape]
    # With a number for each infinity and NaN: a device may go on with one that it cannot store.
    finite: bool = False

    def __getitem__(self, name: str) -> Array:
        observed, dtype = self.observed, self.graph.values[name].dtype
        array = observed.inputs[name] if name in observed.inputs else observed.read(name).reshape(self.shapes[name])
        if array.dtype not in dtypes.REALS or dtype not in dtypes.REALS:
            return array.astype(dtype, copy=False)
        if not self.finite or np.isfinite(array).all():
            return array
        end = float(dtypes.info(observed.dtypes[name]).max)
        return np.nan_to_num(array.astype(np.float64), nan=0, posinf=end, neginf=-end)
