"""Finds the reference's value that a tensor stands for: by its numbers, and by its place in the graph."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Container, Iterable, Iterator
from functools import lru_cache
from itertools import permutations
from typing import NamedTuple

import numpy as np

from npulab.equiv.layers import tuning
from npulab.equiv.layers.graphs.reference import Match, Reference
from npulab.equiv.layers.masks import masked_in_both
from npulab.equiv.layers.measures import Distance
from npulab.ir import Array
from npulab.ir.analysis.products import is_product
from npulab.ir.core import dtypes

_MOST_AXES = 5


class Place(NamedTuple):
    """Where a value stands: the reference's values from which it follows, and how many products lead to it."""

    sources: frozenset[str]
    depth: int


class Found(NamedTuple):
    match: Match
    # The chord between the two tensors' directions, and the logarithm of their lengths' ratio.
    turn: float
    stretch: float
    is_counterpart: bool

    @property
    def gap(self) -> float:
        """The relative error while that is small, but the same whichever tensor is the longer."""
        return math.hypot(self.turn, self.stretch)


class Lookup:
    def __init__(self, reference: Reference) -> None:
        self.reference, graph = reference, reference.graph
        self.order = {name: number for number, name in enumerate(reference)}
        self.depths: dict[str, int] = {}
        # Sets of values as bits: each value, and all from which it follows.
        self._ancestors: dict[str, int] = {}
        self._by_size: dict[int, dict[str, Array]] = defaultdict(dict)
        self._inputs = self._bits(value.name for value in graph.inputs)
        for name in reference:
            node = graph.producers.get(name)
            operands = [value.name for value in node.operands if value.name in reference] if node else []
            self.depths[name] = max(map(self.depths.__getitem__, operands), default=0) + bool(node and is_product(node))
            self._ancestors[name] = self._bits([name]) | self._ancestry(operands)
            if graph.values[name].dtype in dtypes.REALS:
                array = reference[name]
                self._by_size[array.size][name] = _sketch(array)

    def follows(self, name: str, sources: Collection[str]) -> bool:
        return bool(self._ancestors[name] & self._bits(sources))

    def weigh(self, match: Match, array: Array, has_mask: bool, is_counterpart: bool = False) -> Found:
        """Elements that overflowed are left out."""
        expected = match.array(self.reference, array.shape)
        if expected is None:
            return Found(match, math.inf, 0, is_counterpart)
        if array.dtype not in dtypes.REALS:
            return Found(match, Distance.of_labels(expected, array).relative, 0, is_counterpart)
        sums = Distance.of(expected, array, has_mask or match.name in self.reference.masks)
        if sums.unlike and not sums.count:
            return Found(match, math.inf, 0, is_counterpart)
        turn, stretch = _turns_and_stretches(
            *np.array([[sums.reference_squares], [sums.squares], [sums.error_squares]])
        )
        return Found(match, turn.item(), stretch.item(), is_counterpart)

    def best(
        self,
        array: Array,
        has_mask: bool,
        place: Place,
        counterparts: Collection[str],
        taken: Container[str],
        strict: bool,
    ) -> Found | None:
        """`counterparts` are the values that the reference makes in the same way. `strict` allows no others."""
        plausible = self._alike(array, None, has_mask, place, counterparts)
        if strict:
            plausible = {match: gap for match, gap in plausible.items() if match.name in counterparts}
        elif not counterparts and not any(gap < tuning.SMALL_GAP for gap in plausible.values()):
            for axes in self._layouts(array):
                plausible |= self._alike(array.transpose(axes), axes, has_mask, place, counterparts)

        def rank(match: Match, gap: float) -> tuple[float, bool, bool, bool, int]:
            name, is_counterpart = match.name, match.name in counterparts
            gap = max(gap, tuning.LEAST_GAP) * (tuning.COUNTERPART_FAVOUR if is_counterpart else 1)
            is_reshaped = self.reference.shapes[name] != array.shape
            return gap, match.axes is not None, is_reshaped, is_counterpart and name in taken, self.order[name]

        ranked = sorted(plausible, key=lambda match: rank(match, plausible[match]))
        finalists = [match for match in ranked[: tuning.FINALISTS] if plausible[match] <= 2 * plausible[ranked[0]]]
        if array.dtype not in dtypes.REALS:
            finalists = list(map(Match, counterparts))
        elif not finalists and counterparts:  # its numbers are wrong altogether
            finalists = [Match(min(counterparts, key=lambda name: (name in taken, self.order[name])))]
        found = [self.weigh(match, array, has_mask, match.name in counterparts) for match in finalists]
        return min(
            found, key=lambda each: rank(each.match, each.turn + tuning.SCALE_WEIGHT * each.stretch), default=None
        )

    def _alike(
        self, array: Array, axes: tuple[int, ...] | None, has_mask: bool, place: Place, counterparts: Collection[str]
    ) -> dict[Match, float]:
        """The values that it may stand for, with their gaps as far as sketches tell."""
        group, own = self._by_size.get(array.size, {}), self._bits(place.sources)
        earlier = self._ancestry(place.sources, strictly=True) | (
            own & ~self._bits(counterparts) if counterparts else 0
        )
        names = [
            name
            for name in group
            if (self._ancestors[name] & own if own else not self._ancestors[name] & self._inputs)
            and not earlier >> self.order[name] & 1
            and (axes is None or self.reference.shapes[name] == array.shape)
        ]
        if not names or array.dtype not in dtypes.REALS:
            return {}
        a = np.stack([group[name] for name in names])
        b = np.broadcast_to(_sketch(array), a.shape)
        masks = np.array([has_mask or name in self.reference.masks for name in names])[:, None]
        counted = np.isfinite(a) & np.isfinite(b) & ~(masks & masked_in_both(a, b))
        a, b, counts = np.where(counted, a, 0), np.where(counted, b, 0), counted.sum(1)
        turns, stretches = _turns_and_stretches(_dot(a, a), _dot(b, b), _dot(a - b, a - b))
        gaps = turns + tuning.SCALE_WEIGHT * stretches
        # Many unrelated values are all zeros, or the same whole number.
        is_telling = (np.ptp(b, axis=1) > 0) | (b % 1 != 0).any(1)
        is_aligned = _dot(a, b) > tuning.WEAK_CORRELATION * np.sqrt(_dot(a, a) * _dot(b, b))
        a, b = ((each - each.sum(1, keepdims=True) / counts[:, None]) * counted for each in (a, b))
        correlation = np.minimum(_dot(a, b) / np.sqrt(_dot(a, a) * _dot(b, b)), 1)
        is_level = np.array([self.depths[name] == place.depth for name in names])
        enough = np.where(is_level, tuning.WEAK_CORRELATION, tuning.STRONG_CORRELATION)
        correlates = (correlation > enough) & (counts > 3) & ((1 - correlation**2) ** (counts / 2 - 1) < tuning.CHANCE)
        is_counterpart = np.array([name in counterparts for name in names]) & (counts > 0) & (gaps < 1)
        chosen = np.flatnonzero((correlates & is_aligned) | is_counterpart | (is_telling & (gaps < tuning.SMALL_GAP)))
        return {Match(names[at], axes): float(gaps[at]) for at in chosen}

    def _layouts(self, array: Array) -> Iterator[tuple[int, ...]]:
        """The other orders of its axes in which some value of the reference has them."""
        shapes = {self.reference.shapes[name] for name in self._by_size.get(array.size, ())}
        seen = {tuple(axis for axis in range(array.ndim) if array.shape[axis] > 1)}
        for axes in permutations(range(array.ndim)) if array.ndim <= _MOST_AXES else ():
            moved = tuple(axis for axis in axes if array.shape[axis] > 1)
            if tuple(array.shape[axis] for axis in axes) in shapes and moved not in seen:
                seen.add(moved)
                yield axes

    def _bits(self, names: Iterable[str]) -> int:
        return sum(1 << self.order[name] for name in set(names))

    def _ancestry(self, names: Iterable[str], strictly: bool = False) -> int:
        bits = 0
        for name in names:
            bits |= self._ancestors[name] ^ (strictly << self.order[name])
        return bits


def _turns_and_stretches(reference_squares: Array, squares: Array, errors: Array) -> Array:
    a, b = np.sqrt(reference_squares), np.sqrt(squares)
    both = np.stack([np.sqrt(np.maximum(errors - (a - b) ** 2, 0) / (a * b)), np.abs(np.log(b / a))])
    return np.where(errors == 0, 0, np.nan_to_num(both, nan=np.inf, posinf=np.inf))


def _dot(a: Array, b: Array) -> Array:
    return np.asarray(np.einsum("ij,ij->i", a, b))


@lru_cache(maxsize=256)
def _places(size: int) -> Array:
    return np.sort(np.random.default_rng(0).choice(size, min(size, tuning.SKETCH), replace=False))


def _sketch(array: Array) -> Array:
    return array.flat[_places(array.size)].astype(np.float64)
