"""Chooses sizes for symbolic dimensions, and reckons what a run at those sizes costs."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TypeAlias

from npulab.equiv.terms import Operation, Term
from npulab.interp.backend.flat import LARGE
from npulab.ir import Dim, Trait, Value, dims, has_trait

Sizes: TypeAlias = Mapping[str, int]

_UNEQUAL = (2, 5, 3, 7, 4, 6)
_COMMON = (4, 8, 1, 12, 16, 6, 32, 24, 60, 64, 128, 224)
_RANKS = (2, 1, 3, 4)
# Rough costs in seconds. They share out the work, and no clock does, so a verdict never depends on the machine.
_A_STEP, _AN_ELEMENT, _A_PRODUCT, _A_COMPILE = 1e-4, 2e-9, 4e-11, 0.04
_A_COMPARED_ELEMENT = 1e-7
# A comparison takes about this many runs' time: two sides, declared and wide.
RUNS_A_TRIAL = 4


def symbols_of(inputs: Sequence[Value]) -> list[str]:
    """The names to bind. An unknown dimension goes by its place, and an unknown rank has a name too."""
    return list(dict.fromkeys(name for value in inputs for name in _symbols(value)))


def _symbols(value: Value) -> Iterator[str]:
    if value.shape is None:
        yield f"rank of {value.name}"
    for axis, size in enumerate(value.shape or ()):
        if not isinstance(size, int):
            yield from sorted(size.symbols) if size else [f"{value.name}[{axis}]"]


def shape_at(value: Value, sizes: Sizes) -> tuple[int, ...] | None:
    if value.shape is None:
        rank = sizes.get(f"rank of {value.name}")
        return None if rank is None else tuple(sizes.get(f"{value.name}[{i}]", 5 - i) for i in range(rank))
    shape = [
        sizes.get(f"{value.name}[{axis}]") if size is None else dims.substitute(size, sizes)
        for axis, size in enumerate(value.shape)
    ]
    fixed = tuple(size for size in shape if isinstance(size, int) and size >= 0)
    return fixed if len(fixed) == len(shape) else None


def sizes_from(inputs: Sequence[Value], shapes: Mapping[str, Sequence[int]]) -> dict[str, int]:
    sizes = {}
    for value in inputs:
        shape = shapes.get(value.name)
        if shape is not None and value.shape is None:
            sizes[f"rank of {value.name}"] = len(shape)
        for axis, size in enumerate(shape or ()):
            declared = None if value.shape is None else value.shape[axis]
            if not isinstance(declared, int):
                sizes[f"{value.name}[{axis}]" if declared is None else declared.text] = int(size)
    return sizes


def first_choices(inputs: Sequence[Value], given: Sizes, bounds: Sequence[int]) -> Iterator[Sizes]:
    """Sizes to try until the original accepts one: small and unequal at first, then ever more usual ones."""
    free = [name for name in symbols_of(inputs) if name not in given]
    ranks = [name for name in free if name.startswith("rank of ")]
    names = [name for name in free if name not in ranks]
    axes = {name: axis for value in inputs for axis in range(value.rank or 0) for name in [f"{value.name}[{axis}]"]}
    choices = [
        dict(zip(names, itertools.cycle(_UNEQUAL))),
        {name: _UNEQUAL[axes.get(name, index) % len(_UNEQUAL)] for index, name in enumerate(names)},
    ]
    for size in (*_COMMON, *(bound for bound in bounds if bound <= 1024)):
        choices += [{name: size if index else 2 for index, name in enumerate(names)}, dict.fromkeys(names, size)]
    return distinct({**given, **choice, **dict.fromkeys(ranks, rank)} for choice in choices for rank in _RANKS)


def other_choices(names: Sequence[str], base: Sizes, bounds: Sequence[int]) -> Iterator[Sizes]:
    """Sizes of 1, equal and unequal ones, those past each bound, and at last 0, which fewer runtimes accept."""
    names = [name for name in names if not name.startswith("rank of ")]
    choices = [
        dict.fromkeys(names, 1),
        dict(zip(names, itertools.cycle((3, 2, 4)))),
        *({name: size} for size in (17, 1) for name in reversed(names)),
        dict.fromkeys(names, 4),
        *({name: base[name] * factor} for factor in (2, 3) for name in names),
        *({name: bound + 1} for bound in reversed(bounds) for name in names),
        *(dict.fromkeys(names, bound + 1) for bound in reversed(bounds)),
        *({name: size} for size in (*bounds[:8], 2, 3, 33) for name in names),
        *({name: bound + 2} for bound in bounds[:4] for name in names),
        dict.fromkeys(names, 2),
        *({name: 0} for name in names),
        dict.fromkeys(names, 0),
    ]
    return (sizes for sizes in distinct({**base, **choice} for choice in choices) if sizes != base)


def distinct(choices: Iterable[Sizes]) -> Iterator[Sizes]:
    seen = set()
    for sizes in choices:
        if (key := tuple(sorted(sizes.items()))) not in seen:
            seen.add(key)
            yield sizes


def spell_sizes(sizes: Sizes) -> str:
    return ", ".join(f"{name}={size}" for name, size in sizes.items())


class Work:
    """About how many seconds one run of some steps takes, as a function of the sizes."""

    def __init__(self, steps: Sequence[Operation], values: Mapping[Term, Value]) -> None:
        self._fixed = sum(_A_STEP * (1 + sum(len(g.nodes) for g in step.node.subgraphs.values())) for step in steps)
        self._weights: dict[tuple[Dim, ...], float] = {}
        self._programs: set[tuple[str, tuple[Dim, ...]]] = set()
        self._shapes: set[tuple[Dim, ...]] = set()
        for step in steps:
            shapes = [values.get(term, term.value).shape or () for term in (*step.results[:1], *step.reads[:2])]
            self._shapes.update(shape for shape in shapes if not all(isinstance(size, int) for size in shape))
            if not has_trait(step.node, Trait.MOVEMENT | Trait.SHAPE_ONLY | Trait.FILL):
                self._programs.add((step.node.op, shapes[has_trait(step.node, Trait.REDUCTION)]))
            if has_trait(step.node, Trait.MATMUL | Trait.CONVOLUTION):
                depth = shapes[1][-1:] if has_trait(step.node, Trait.MATMUL) else shapes[-1][1:]
                self._add(shapes[0] + depth, _A_PRODUCT)
                self._add(shapes[-1], _AN_ELEMENT)
            if not has_trait(step.node, Trait.VIEW | Trait.SHAPE_ONLY):
                self._add(shapes[0], _AN_ELEMENT * (10 if step.node.subgraphs else 1))
            if has_trait(step.node, Trait.REDUCTION | Trait.POOLING):
                self._add(shapes[1], _AN_ELEMENT)

    def _add(self, shape: tuple[Dim, ...], cost: float) -> None:
        open_dims = tuple(size for size in shape if not isinstance(size, int))
        weight = cost * math.prod(size for size in shape if isinstance(size, int))
        self._weights[open_dims] = self._weights.get(open_dims, 0) + weight

    def __call__(self, sizes: Sizes) -> float:
        return self._fixed + sum(weight * _elements(shape, sizes) for shape, weight in self._weights.items())

    def affordable(self, choices: Iterable[Sizes], base: Sizes, seconds: float) -> Iterator[Sizes]:
        """Every choice that costs about as much as the base, and of the dearer ones what fits into the seconds."""
        usual, usual_compiles = 2 * self._trial(base) + 0.02, self._compiles(base)
        for sizes in choices:
            extra = max(self._trial(sizes) - usual, 0) + max(self._compiles(sizes) - usual_compiles, 0)
            if extra <= seconds:
                seconds -= extra
                yield sizes

    def _trial(self, sizes: Sizes) -> float:
        largest = max((_elements(shape, sizes) for shape in self._shapes), default=0)
        return RUNS_A_TRIAL * self(sizes) + _A_COMPARED_ELEMENT * largest

    def _compiles(self, sizes: Sizes) -> float:
        """Large tensors need programs of their own, for each new size."""
        return _A_COMPILE * sum(_elements(shape, sizes) >= LARGE for _, shape in self._programs)


def _elements(shape: Sequence[Dim], sizes: Sizes) -> int:
    fixed = (dims.substitute(size, sizes) for size in shape)
    return math.prod(abs(size) if isinstance(size, int) else max(sizes.values(), default=8) for size in fixed)
