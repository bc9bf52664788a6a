"""A graph under construction, and the random choices that all motifs make."""

from __future__ import annotations

import math
import random
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np

from npulab.ir import Array, Dim, DType, GraphBuilder, Value
from npulab.ir.core import dtypes
from npulab.support.errors import ShapeError

T = TypeVar("T")

# Few sizes, since each new shape costs a compile. They are odd and even, and often equal, so that a wrong axis fits.
SIZES = (1, 2, 2, 3, 3, 4, 5)
SYMBOLS = ("n", "n", "m")
FLOATS = ("float32",) * 6 + ("float16", "float64")
INTEGERS = ("int32", "int64")
_MOST_INPUTS = 4


class Draw:
    def __init__(self, seed: int | str, name: str) -> None:
        self.random = random.Random(seed)
        self.builder = GraphBuilder(name)
        self.is_symbolic = self.chance(0.3)
        # What later motifs may read, which is how producers come to be shared.
        self.values: list[Value] = []
        self._constants: list[Value] = []

    def chance(self, share: float) -> bool:
        return self.random.random() < share

    def pick(self, *choices: T) -> T:
        return self.random.choice(choices)

    def usually(self, usual: T, *near_misses: T) -> T:
        return usual if self.chance(0.8) else self.pick(*near_misses)

    def either_way(self, a: Any, b: Any) -> tuple[Any, Any]:
        return self.pick((a, b), (b, a))

    def op(self, op: str, /, *inputs: Any, **attrs: Any) -> Value:
        self.values += self.builder.add(op, inputs, attrs).outputs
        return self.values[-1]

    def size(self) -> int | str:
        return self.pick(*SYMBOLS) if self.is_symbolic and self.chance(0.4) else self.pick(*SIZES)

    def axis(self, rank: int) -> int:
        require(rank > 0)
        return self.random.randrange(-rank, rank)

    def axes(self, rank: int) -> list[int]:
        require(rank > 0)
        chosen = self.random.sample(range(rank), self.pick(1, 1, self.random.randint(1, rank)))
        return [axis - rank * self.chance(0.4) for axis in chosen]

    def input(self, dtype: Any, shape: Sequence[Any]) -> Value:
        self.values.append(self.builder.input(f"x{len(self.builder.inputs)}", dtype, shape))
        return self.values[-1]

    def numbers(self, dtype: DType, shape: Sequence[int], positive: bool = False) -> Array:
        count = math.prod(shape)
        if dtype in dtypes.FLOATS:
            items = [self.random.uniform(0.25, 2) for _ in range(count)]
        else:
            items = [self.random.randint(dtype != dtypes.BOOL, 1 if dtype == dtypes.BOOL else 5) for _ in range(count)]
        signs = [1 if positive or dtype.kind in "ub" else self.pick(1, -1) for _ in range(count)]
        return np.multiply(items, signs).astype(dtype).reshape(shape)

    def weights(self, like: Value, *shape: int, positive: bool = False) -> Value:
        """A constant of this shape, now and then one that another node reads too."""
        fitting = [
            value
            for value in self._constants
            if (value.dtype, value.shape) == (like.dtype, shape) and not (positive and np.any(data_of(value) <= 0))
        ]
        if fitting and self.chance(0.25):
            return self.pick(*fitting)
        self._constants.append(self.builder.constant(self.numbers(like.dtype, shape, positive), name="w"))
        return self._constants[-1]

    def filled(self, like: Value, number: float) -> Value:
        """One number throughout: as a scalar, or in a shape that broadcasts against `like` and may stretch it."""
        shape = self.pick((), self.broadcast_shape(like))
        return self.builder.constant(np.full(shape, number).astype(like.dtype))

    def broadcast_shape(self, like: Value) -> tuple[int, ...]:
        def size(dim: Dim) -> int:
            if dim == 1:
                return self.usually(1, 2, 3)
            return self.pick(1, dim) if isinstance(dim, int) else 1

        shape = [size(dim) for dim in (1, *shape_of(like))]
        return tuple(shape[self.usually(self.random.randint(1, len(shape)), 0) :])

    def partner(self, like: Value) -> Value:
        """A value of the same dtype that broadcasts against `like` at every size of the symbols."""
        fitting = [v for v in self.values if v is not like and v.dtype == like.dtype and _broadcast(v, like)]
        if fitting and self.chance(0.4):
            return self.pick(*fitting)
        if len(self.builder.inputs) < _MOST_INPUTS and self.chance(0.3):
            known = {size for value in self.builder.inputs for size in shape_of(value)}
            shape = [size if size in known and self.chance(0.7) else 1 for size in shape_of(like)]
            return self.input(like.dtype, shape[self.usually(0, len(shape) // 2) :])
        return self.weights(like, *self.broadcast_shape(like))

    def floating(self, x: Value) -> Value:
        return x if x.dtype in dtypes.FLOATS else self.op("Cast", x, to="float32")

    def numeric(self, x: Value) -> Value:
        """In a dtype that runtimes do arithmetic in."""
        return x if x.dtype.name in (*FLOATS, *INTEGERS) else self.op("Cast", x, to=self.pick("float32", *INTEGERS))


# It puts a few nodes behind a value and gives the last, or raises ShapeError where the value does not suit it.
Motif: TypeAlias = Callable[[Draw, Value], Value]


def require(condition: object) -> None:
    if not condition:
        raise ShapeError("the value does not suit the motif")


def shape_of(value: Value) -> tuple[Dim, ...]:
    require(value.shape is not None and None not in value.shape)
    return tuple(value.shape or ())


def rank_of(value: Value) -> int:
    return len(shape_of(value))


def fixed(size: Dim) -> int:
    if not isinstance(size, int):
        raise ShapeError("the motif needs a fixed size")
    return size


def data_of(constant: Value) -> Array:
    return np.asarray(constant.data)


def _broadcast(a: Value, b: Value) -> bool:
    if a.shape is None or b.shape is None or None in a.shape:
        return False
    return all(p == q or 1 in (p, q) for p, q in zip(a.shape[::-1], b.shape[::-1]))
