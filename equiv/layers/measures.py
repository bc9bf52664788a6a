"""How far one tensor is from another, and how well it fits its dtype. Pure functions of arrays."""

from __future__ import annotations

import math
from dataclasses import astuple, dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from npulab.equiv.layers.masks import masked_in_both
from npulab.ir import Array, DType
from npulab.ir.core import dtypes


@dataclass(frozen=True)
class Distance:
    """Sums over the elements that are finite on both sides. Those of several samples add up."""

    count: int = 0
    reference_squares: float = 0.0
    squares: float = 0.0
    products: float = 0.0
    error_squares: float = 0.0
    errors: float = 0.0
    largest_error: float = 0.0
    # The elements that are infinite or NaN on one side, and something else on the other.
    unlike: int = 0

    @staticmethod
    def of(reference: Array, array: Array, has_mask: bool = False) -> Distance:
        a, b = flat(reference), flat(array)
        skipped = masked_in_both(a, b) if has_mask else np.zeros(a.size, bool)
        finite = np.isfinite(a) & np.isfinite(b)
        unlike = 0 if finite.all() else int(np.count_nonzero(~(finite | skipped | are_same(a, b))))
        if not (counted := finite & ~skipped).all():
            a, b = a[counted], b[counted]
        errors = np.abs(a - b)
        aa, bb, ab, ee = (float(np.einsum("i,i", x, y)) for x, y in ((a, a), (b, b), (a, b), (errors, errors)))
        return Distance(a.size, aa, bb, ab, ee, float(errors.sum()), float(errors.max(initial=0)), unlike)

    @staticmethod
    def of_labels(reference: Array, array: Array) -> Distance:
        """Indices and flags are right or wrong, so `relative` is the share that is wrong."""
        size = reference.size
        share = np.count_nonzero(reference.reshape(-1) != array.reshape(-1)) / (size or 1)
        return Distance(size, size, size, size * (1 - share), size * share**2, size * share, float(share > 0))

    def __add__(self, other: Distance) -> Distance:
        return replace(Distance(*_sums(self, other)), largest_error=max(self.largest_error, other.largest_error))

    @property
    def relative(self) -> float:
        """The L2 norm of the error over that of the reference; or over the tensor's own, where the reference is 0."""
        if self.unlike:
            return math.inf
        return self.error_squares and math.sqrt(self.error_squares / (self.reference_squares or self.squares))

    @property
    def cosine(self) -> float:
        if self.unlike:
            return math.nan
        norms = math.sqrt(self.reference_squares) * math.sqrt(self.squares)
        return min(self.products / norms, 1.0) if norms else float(not self.error_squares)


class Grid(NamedTuple):
    """For each element, the least and the greatest number that a quantizer can give, and the step between two."""

    low: Array
    high: Array
    step: Array


@dataclass(frozen=True)
class Fit:
    """A tensor's range, and how many of its elements its dtype failed. Those of several samples add up."""

    count: int = 0
    low: float = math.inf
    high: float = -math.inf
    overflows: int = 0
    underflows: int = 0
    saturations: int = 0

    @staticmethod
    def of(expected: Array, array: Array, dtype: DType, has_mask: bool = False, grid: Grid | None = None) -> Fit:
        """`expected` is what the elements should be, and `dtype` or a quantizer's `grid` what they were rounded to."""
        a, b = flat(expected), flat(array)
        counted = ~masked_in_both(a, b) if has_mask else np.ones(a.size, bool)
        finite = np.isfinite(b)
        low, high = (
            float(b.min(initial=math.inf, where=finite & counted)),
            float(b.max(initial=-math.inf, where=finite & counted)),
        )
        if dtype not in dtypes.FLOATS:
            return Fit(a.size, low, high)
        limits, size = dtypes.info(dtype), np.abs(a)
        overflows = np.isfinite(a) & ~finite
        underflows = (b == 0) & (size > 0) & (size < float(limits.tiny))
        saturations = (np.abs(b) == float(limits.max)) & (size > float(limits.max))
        if grid is not None:
            underflows = (b == 0) & (size > 0)
            saturations = ((expected < grid.low - grid.step / 2) | (expected > grid.high + grid.step / 2)).reshape(-1)
        counts = (int(np.count_nonzero(each & counted)) for each in (overflows, underflows, saturations))
        return Fit(a.size, low, high, *counts)

    def __add__(self, other: Fit) -> Fit:
        return replace(Fit(*_sums(self, other)), low=min(self.low, other.low), high=max(self.high, other.high))


def _sums(a: Distance | Fit, b: Distance | Fit) -> list[Any]:
    return [ours + theirs for ours, theirs in zip(astuple(a), astuple(b))]


def flat(array: Array) -> Array:
    return array.astype(np.float64, copy=False).reshape(-1)


def are_same(a: Array, b: Array) -> Array:
    return np.asarray((a == b) | (np.isnan(a) & np.isnan(b)))
