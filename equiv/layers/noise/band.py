"""Whether a device's tensor is further from its recomputed value than rounding explains. Pure functions of arrays."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from npulab.equiv.layers import tuning
from npulab.equiv.layers.masks import masked_in_both
from npulab.equiv.layers.measures import are_same, flat
from npulab.equiv.layers.noise.precision import unit_of
from npulab.equiv.tuning import FEW_FLIPS, GROSS, RUINED
from npulab.ir import Array, DType
from npulab.ir.core import dtypes


@dataclass(frozen=True)
class Rounding:
    """What is known of how a tensor was computed."""

    # What it was rounded to, and the coarsest dtype on the way to it.
    dtype: DType
    coarsest: DType
    # Where it may hold a mask, the dtype to which the device must fit that.
    masked_in: DType | None
    # Whether a rounding can grow into a whole step.
    can_flip: bool


@dataclass(frozen=True)
class BandTest:
    # The flat places of the elements outside their bands, and those bands.
    places: Array
    bands: Array
    # The L2 norm of all bands over that of the tensor: a larger fault would have shown. Integers have none.
    relative_band: float | None = None
    # Whether the noise could hide a gross fault, so that agreement says nothing.
    is_drowned: bool = False
    # Whether it does hide one in some elements, which a later op may single out.
    has_strays: bool = False


def against_noise(expected: Array, given: Array, rounding: Rounding, others: Iterable[Array]) -> BandTest:
    """`others` gives the tensor from other right runs, and is read only as far as the band must widen."""
    a, b, masked_in, is_real = flat(expected), flat(given), rounding.masked_in, expected.dtype in dtypes.REALS
    # Float64 cannot tell large integers apart.
    agree = are_same(a, b) if is_real else (expected == given).reshape(-1)
    is_mask = np.zeros(a.size, bool) if masked_in is None else masked_in_both(a, b, masked_in)
    gap = np.where(agree | is_mask, 0, np.nan_to_num(np.abs(a - b), nan=np.inf, posinf=np.inf))
    size = np.where(np.isfinite(a) & ~is_mask, np.abs(a), 0)
    floor = _last_rounding(size, b, rounding.dtype) if is_real else np.zeros(a.size)
    if not is_real:
        gap[~agree & (gap == 0)] = 1
    outside = np.flatnonzero(gap > floor)
    if not outside.size:
        return BandTest(outside, floor[outside], _relative(floor, size) if is_real else None)

    # A flip is a whole step however small its cause, so where flips spread, a larger nudge gives no margin.
    safety = tuning.SAFETY * (tuning.NUDGE if rounding.can_flip and is_real else 1)
    moves, band, runs = np.zeros(a.size), floor, 0
    for runs, other in enumerate(others, 1):
        np.maximum(moves, _move(a, flat(other), masked_in), out=moves, where=~is_mask)
        typical = np.quantile(np.nan_to_num(some_of(moves), posinf=0), 0.25) if is_real else 0
        band = floor + safety * np.maximum(moves, tuning.SPREAD * typical)
        outside = outside[gap[outside] > band[outside]]
        far = np.count_nonzero(gap[outside] > tuning.PLAIN_FAULT * band[outside])
        if runs >= tuning.RUNS_FOR_A_PLAIN_FAULT and far > tuning.PLAIN_SHARE * max(a.size, tuning.SOME):
            break
        if runs >= tuning.FEWEST_RUNS and not outside.size:
            break
    if not runs:
        return BandTest(outside[:0], band[:0], is_drowned=True)

    unit = unit_of(rounding.coarsest) if is_real else 0
    widest = np.clip(tuning.DROWNING_UNITS * unit, GROSS, RUINED) * size.max(initial=0)
    is_drowned = _are_most(band - floor > widest)
    if not is_real:
        return BandTest(outside, band[outside], None, is_drowned)
    # A band is far wider than the noise that it allows for, so what it lets pass must be small as well.
    gross, excused = max(GROSS, tuning.GROSS_UNITS * unit), np.where(np.isfinite(a) & (gap > floor), gap, 0)
    strays = excused > gross * np.maximum(size, np.linalg.norm(size) / math.sqrt(a.size))
    are_few_flips = rounding.can_flip and strays.mean() <= FEW_FLIPS
    is_drowned |= _relative(excused, size) > gross and not are_few_flips
    relative_band = _relative(np.where(np.isfinite(band), band, excused), size)
    return BandTest(outside, band[outside], relative_band, is_drowned, not rounding.can_flip and bool(strays.any()))


def some_of(array: Array) -> Array:
    """Enough elements for a statistic, from all over the tensor."""
    return np.asarray(array.flat[:: max(array.size // tuning.SOME, 1)])


def _last_rounding(size: Array, given: Array, dtype: DType) -> Array:
    limits = dtypes.info(dtype)
    # Float16's subnormal numbers are large enough to matter, so those alone may be flushed, and none beside them.
    flushed = np.where(given == 0, float(limits.tiny), float(limits.smallest_subnormal))
    least = flushed if dtype == dtypes.FLOAT16 else tuning.NUDGE * float(limits.tiny)
    return np.asarray(tuning.NUDGE * unit_of(dtype) * size + least)


def _relative(errors: Array, size: Array) -> float:
    """Beside a tensor of zeros, an error counts as it would beside ones."""
    error, norm = float(np.linalg.norm(errors)), float(np.linalg.norm(size))
    return error / (norm or math.sqrt(size.size or 1))


def _are_most(flags: Array) -> bool:
    return bool(2 * np.count_nonzero(flags) > flags.size)


def _move(expected: Array, other: Array, masked_in: DType | None) -> Array:
    """Infinite where one run has a number and the other has none, since nothing is known of that element then."""
    moves: Array = np.abs(other - expected)
    if (strange := np.flatnonzero(~np.isfinite(moves))).size:
        ours, theirs = expected[strange], other[strange]
        is_masked = False if masked_in is None else masked_in_both(ours, theirs, masked_in)
        moves[strange] = np.where(are_same(ours, theirs) | is_masked, 0, np.inf)
    return moves
