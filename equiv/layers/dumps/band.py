"""Whether a dumped tensor is further from its recomputed value than rounding explains. Pure functions of arrays."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from npulab.equiv.layers import tuning
from npulab.equiv.layers.dumps.rounding import unit_of
from npulab.equiv.layers.masks import masked_in_both
from npulab.equiv.layers.measures import are_same, flat
from npulab.equiv.tuning import GROSS
from npulab.ir import Array, DType
from npulab.ir.core import dtypes


@dataclass(frozen=True)
class Judgement:
    # The flat places of the elements outside their bands, and those bands.
    places: Array
    bands: Array
    # False where the noise drowns most elements, so that agreement says nothing.
    is_sharp: bool = True


def against_noise(
    expected: Array, dumped: Array, dtype: DType, perturbed: Iterable[Array], masked_in: DType | None, can_flip: bool
) -> Judgement:
    """`dtype` is what the tensor was rounded to. `perturbed` gives it from other right runs, and is read as needed.

    `masked_in` is the device's narrowest dtype, where the tensor may hold a mask.
    """
    a, b = flat(expected), flat(dumped)
    is_real = expected.dtype in dtypes.REALS
    # Float64 cannot tell large integers apart.
    agree = are_same(a, b) if is_real else (expected == dumped).reshape(-1)
    agree |= False if masked_in is None else masked_in_both(a, b, masked_in)
    gap = np.where(agree, 0, np.nan_to_num(np.abs(a - b), nan=np.inf, posinf=np.inf))
    size = np.nan_to_num(np.abs(a), posinf=0)
    if is_real:
        limits, unit = dtypes.info(dtype), unit_of(dtype)
        # Float16's subnormal numbers are large enough to matter, so those alone may be flushed, and none beside them.
        least = np.where(b == 0, float(limits.tiny), float(limits.smallest_subnormal))
        floor = 4 * unit * size + (least if dtype == dtypes.FLOAT16 else 4 * float(limits.tiny))
    else:
        unit, floor = 0, np.zeros(a.size)
        gap[~agree & (gap == 0)] = 1
    outside = np.flatnonzero(gap > floor)
    if not outside.size:
        return Judgement(outside, floor[outside])

    # A flip is a whole step however small its cause, so where flips spread, a larger nudge gives no margin.
    safety = tuning.SAFETY * (tuning.NUDGE if can_flip and is_real else 1)
    moves, band, runs = np.zeros(a.size), floor, 0
    for runs, other in enumerate(perturbed, 1):
        np.maximum(moves, _move(a, flat(other), masked_in), out=moves)
        # An algorithm that works on tiles, such as Winograd's, spreads the noise over neighbours.
        some = moves[:: max(moves.size // 1021, 1)]
        typical = np.quantile(np.nan_to_num(some, posinf=0), 0.25) if is_real else 0
        band = floor + safety * np.maximum(moves, typical / 2)
        outside = outside[gap[outside] > band[outside]]
        far = np.count_nonzero(gap[outside] > tuning.PLAIN_FAULT * band[outside])
        if runs >= tuning.RUNS_FOR_A_PLAIN_FAULT and 4 * far > max(a.size, 1024):
            break
        if runs >= tuning.FEWEST_RUNS and not outside.size:
            break
    if not runs:
        return Judgement(outside[:0], band[:0], is_sharp=False)
    largest = size.max(initial=0, where=True if masked_in is None else a > tuning.MASKED)
    drowned = np.count_nonzero(band - floor > max(GROSS, 128 * unit) * largest)
    return Judgement(outside, band[outside], bool(2 * drowned <= a.size))


def _move(expected: Array, other: Array, masked_in: DType | None) -> Array:
    """Infinite where one run has a number and the other has none, since nothing is known of that element then."""
    moves: Array = np.abs(other - expected)
    if (strange := np.flatnonzero(~np.isfinite(moves))).size:
        ours, theirs = expected[strange], other[strange]
        is_masked = False if masked_in is None else masked_in_both(ours, theirs, masked_in)
        moves[strange] = np.where(are_same(ours, theirs) | is_masked, 0, np.inf)
    return moves
