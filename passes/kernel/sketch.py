"""Finds the loops that a run of tensor ops can share.

Each dimension of a tensor is a row-major list of loops. A reshape regroups them, a transpose reorders them, and an
elementwise op makes its operands' loops one. Any of these may first have to cut a loop in two.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from npulab.ir import DType, Value
from npulab.ir.core import dtypes
from npulab.ir.loop_nest.nest import BROADCAST, LOAD, SCALAR, dense_strides


class NoSharedLoops(Exception):
    """The ops cannot run in one loop nest."""


@dataclass(eq=False, slots=True)
class Loop:
    size: int
    # The loops that took its place, once it was cut or made one with another.
    parts: tuple[Loop, ...] = ()


Loops = tuple[Loop, ...]


def current(loops: Iterable[Loop]) -> list[Loop]:
    found, pending = [], list(loops)[::-1]
    while pending:
        loop = pending.pop()
        if loop.parts:
            pending += loop.parts[::-1]
        else:
            found.append(loop)
    return found


def _fresh(size: int) -> Loops:
    return (Loop(size),) if size > 1 else ()


def _take(loops: list[Loop], size: int) -> Loop:
    """Remove the outermost loop, cut down to `size` if it is longer."""
    loop = loops.pop(0)
    if loop.size % size and size % loop.size:
        raise NoSharedLoops
    if loop.size <= size:
        return loop
    loop.parts = Loop(size), Loop(loop.size // size)
    loops.insert(0, loop.parts[1])
    return loop.parts[0]


def _unite(first: Loops, second: Loops) -> None:
    left, right = current(first), current(second)
    while left:
        size = min(left[0].size, right[0].size)
        kept, other = _take(left, size), _take(right, size)
        if other is not kept:
            other.parts = (kept,)
        left, right = current(left), current(right)


@dataclass(frozen=True, eq=False)
class SketchNode:
    """A kernel node to be, which varies along `loops`."""

    op: str
    name: str
    inputs: tuple[SketchNode, ...]
    loops: Loops
    attrs: Mapping[str, Any] = field(default_factory=dict)
    # For a Load: the global tensor, and the stride of each loop.
    source: Value | None = None
    strides: tuple[int, ...] = ()


@dataclass(frozen=True)
class SketchTensor:
    """A step's result, seen as a tensor of some shape."""

    step: SketchNode
    dims: tuple[Loops, ...]
    dtype: DType

    @property
    def rank(self) -> int:
        return len(self.dims)

    @property
    def loops(self) -> Loops:
        return tuple(loop for dim in self.dims for loop in dim)

    def reshaped(self, shape: Sequence[int]) -> SketchTensor:
        loops, dims = current(self.loops), []
        for size in shape:
            dim: list[Loop] = []
            while size > 1:
                dim.append(_take(loops, size))
                size //= dim[-1].size
            dims.append(tuple(dim))
        return replace(self, dims=tuple(dims))

    def transposed(self, order: Sequence[int]) -> SketchTensor:
        return replace(self, dims=tuple(self.dims[axis] for axis in order))


class Sketch:
    """The steps of one kernel, in order."""

    def __init__(self) -> None:
        self.steps: list[SketchNode] = []
        self.terms: dict[str, SketchTensor] = {}
        self.made: set[str] = set()  # the tensors that come about inside the kernel
        self.prefix = ""  # the name of the tensor node that is being sketched

    def read(self, value: Value) -> SketchTensor:
        """A tensor's term. One from outside the kernel is loaded, or becomes a Scalar."""
        if value.name not in self.terms:
            shape = value.type.static_shape
            if value.data is not None and value.data.size == 1:
                self.terms[value.name] = self.scalar(value.data.reshape(()), value.dtype).reshaped(shape)
            else:
                self.terms[value.name] = self.load(value, shape, dense_strides(shape), 0)
        return self.terms[value.name]

    def load(self, value: Value, shape: Sequence[int], strides: Sequence[int], offset: int) -> SketchTensor:
        dims = tuple(map(_fresh, shape))
        loops, strides = sum(dims, ()), tuple(stride for stride, dim in zip(strides, dims) if dim)
        self.steps.append(SketchNode(LOAD, f"{value.name}/load", (), loops, {"offset": offset}, value, strides))
        return SketchTensor(self.steps[-1], dims, value.dtype)

    def scalar(self, number: Any, dtype: DType) -> SketchTensor:
        return self._add(SCALAR, (), (), dtype, {"value": np.asarray(number), "dtype": dtype})

    def op(self, op: str, *inputs: SketchTensor | float, result: DType | None = None, **attrs: Any) -> SketchTensor:
        """An elementwise kernel op, on operands that broadcast as in NumPy. It keeps the first one's dtype."""
        dtype = next(each.dtype for each in inputs if isinstance(each, SketchTensor))
        terms = [each if isinstance(each, SketchTensor) else self.scalar(each, dtype) for each in inputs]
        dims: list[Loops] = [()] * max(term.rank for term in terms)
        for term in terms:
            for axis, dim in enumerate(term.dims, len(dims) - term.rank):
                if dim and dims[axis]:
                    _unite(dims[axis], dim)
                dims[axis] = dims[axis] or dim
        return self._add(f"kernel.{op}", terms, dims, dtype if result is None else result, attrs)

    def cast(self, x: SketchTensor, dtype: DType) -> SketchTensor:
        return x if x.dtype == dtype else self.op("Cast", x, result=dtype, to=dtype)

    def computed(self, x: SketchTensor) -> SketchTensor:
        """In the dtype that a tensor op computes in: float32 for the narrower floats."""
        return self.cast(x, dtypes.FLOAT32) if x.dtype in dtypes.FLOATS and x.dtype.itemsize < 4 else x

    def reduce(self, op: str, x: SketchTensor, axes: Iterable[int]) -> SketchTensor:
        chosen = {axis % x.rank for axis in axes}
        if not any(x.dims[axis] for axis in chosen):
            return x
        return self._add(f"kernel.{op}", [x], [() if at in chosen else dim for at, dim in enumerate(x.dims)], x.dtype)

    def expand(self, x: SketchTensor, shape: Sequence[int]) -> SketchTensor:
        dims = ((),) * (len(shape) - x.rank) + x.dims
        grown = tuple(dim or _fresh(size) for dim, size in zip(dims, shape))
        return replace(x, dims=dims) if grown == dims else self._add(BROADCAST, [x], grown, x.dtype)

    def _add(
        self, op: str, inputs: Sequence[SketchTensor], dims: Sequence[Loops], dtype: DType, attrs: Any = None
    ) -> SketchTensor:
        name = f"{self.prefix}/{op.removeprefix('kernel.').lower()}"
        self.steps.append(SketchNode(op, name, tuple(term.step for term in inputs), sum(dims, ()), attrs or {}))
        return SketchTensor(self.steps[-1], tuple(dims), dtype)
