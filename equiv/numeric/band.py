"""The noise band: whether two float results differ by more than rounding explains. Pure functions of arrays."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from npulab.equiv import tuning
from npulab.ir import Array, DType
from npulab.ir.core import dtypes

# How plainly the declared dtypes show a difference. From CLEAR on, any runtime shows it; below VISIBLE, none does.
FAINT, VISIBLE, CLEAR, PLAIN = 0.0, 0.5, 1.0, 2.0


@dataclass(frozen=True)
class Results:
    """Both sides' finite elements as flat float64 arrays: computed in `dtype`, and computed wide."""

    dtype: DType
    before: Array
    after: Array
    wide_before: Array
    wide_after: Array

    @cached_property
    def visible(self) -> Array:
        return np.asarray(np.abs(self.before - self.after))

    @cached_property
    def gap(self) -> Array:
        return np.asarray(np.abs(self.wide_before - self.wide_after))

    @cached_property
    def size(self) -> Array:
        return np.asarray(np.maximum(np.abs(self.before), np.abs(self.after)))

    @cached_property
    def errors(self) -> tuple[Array, Array]:
        """What rounding did to each side."""
        return np.abs(self.before - self.wide_before), np.abs(self.after - self.wide_after)


@dataclass(frozen=True)
class Excess:
    """The element that lies most plainly outside its band."""

    place: int
    band: float
    clarity: float


@dataclass(frozen=True)
class Judgement:
    excess: Excess | None
    # False where the noise drowns most elements, so that agreement says nothing.
    is_sharp: bool


def against_band(
    results: Results, perturbed: Iterable[tuple[Array, Array]], cancelled: float = 0.0, can_flip: bool = False
) -> Judgement:
    """`perturbed` gives both sides' elements from wide runs that round another way, and is read only as needed.

    `cancelled` is what a sum that is exactly 0 may have lost. With `can_flip`, a rare perturbation may move a lot.
    """
    limits, visible, gap, size = dtypes.info(results.dtype), results.visible, results.gap, results.size
    eps, largest, rounding = float(limits.eps), float(size.max()), results.errors[0] + results.errors[1]
    # What lies far below the declared dtypes' own rounding can never show in them.
    typical = np.nan_to_num(np.quantile(rounding[:: max(rounding.size // 1024, 1)], 0.25), posinf=0)
    floor = 2 * eps * size + rounding / 4 + 4 * typical + float(limits.smallest_subnormal)
    floor += np.finfo(np.float32).tiny if results.dtype != dtypes.FLOAT64 else np.finfo(np.float64).tiny
    if cancelled:
        floor += np.where((results.wide_before == 0) | (results.wide_after == 0), cancelled, 0)
    outside = np.flatnonzero((gap > floor) & (visible > gap / 8))
    blurred = int(np.count_nonzero((visible > tuning.GROSS * size) & ~(rounding < tuning.GROSS * largest)))
    band = floor[outside]
    for count, (before, after) in enumerate(perturbed if outside.size else (), 1):
        signed_gap = results.wide_before[outside] - results.wide_after[outside]
        moved = np.abs((before[outside] - after[outside]).astype(np.float64) - signed_gap)
        band = np.maximum(band, floor[outside] + tuning.SAFETY * np.nan_to_num(moved, nan=np.inf, posinf=np.inf))
        stays = gap[outside] > band
        blurred += int(np.count_nonzero(band[~stays] > max(tuning.GROSS, 64 * eps) * largest))
        outside, band = outside[stays], band[stays]
        if not outside.size or (count >= 4 and not can_flip and (gap[outside] > 30 * band).any()):
            break
    is_sharp = 2 * blurred <= size.size
    if not outside.size:
        return Judgement(None, is_sharp)
    shown = np.minimum(visible[outside], gap[outside])
    margins = shown / (tuning.CLOSE * eps * largest + 2 * rounding[outside])
    own_margins = shown / (8 * eps * size[outside] + 4 * rounding[outside])
    best = int(margins.argmax() if margins.max() >= CLEAR else own_margins.argmax())
    clarity = float(margins[best]) if margins[best] >= CLEAR else VISIBLE if own_margins[best] >= 1 else FAINT
    return Judgement(Excess(int(outside[best]), float(band[best]), clarity), is_sharp)


def is_close(a: Array, b: Array) -> bool:
    """Whether two float32 or float64 results are as near as rounding leaves them, so that no wide run is needed."""
    if a.size == 0 or a.dtype not in (dtypes.FLOAT32, dtypes.FLOAT64):
        return False
    # A few huge elements, such as a mask's, must not set the scale for the rest.
    some, largest = np.abs(a.flat[:: max(a.size // 1021, 1)]), max(float(a.max()), -float(a.min()))
    scale = min(largest, tuning.MASK_FACTOR * float(np.quantile(some[some > 0], 0.25))) if (some > 0).any() else 0
    return float(np.abs(a - b).max()) <= tuning.CLOSE * float(dtypes.info(a.dtype).eps) * scale


def relative_error(a: Array, b: Array) -> float:
    """The largest difference as a share of the largest value. Infinite where the shapes or the finite places differ."""
    if a.shape != b.shape:
        return math.inf
    a, b = a.astype(np.float64), b.astype(np.float64)
    if not np.array_equal(finite := np.isfinite(a), np.isfinite(b)):
        return math.inf
    a, b = a[finite], b[finite]
    error = float(np.abs(a - b).max(initial=0))
    return error and error / float(max(np.abs(a).max(), np.abs(b).max()))
