"""How far rounding takes a result from the exact one, and when that ruins it."""

from __future__ import annotations

import math

import numpy as np

from npulab.equiv import tuning
from npulab.equiv.numeric.band import is_close
from npulab.equiv.numeric.masks import masked_elements
from npulab.equiv.numeric.reruns import Reruns, Runs
from npulab.equiv.numeric.runs import wide
from npulab.equiv.numeric.terms import declared
from npulab.ir import Array, DType
from npulab.ir.core import dtypes


def distance(result: Array, exact: Array) -> float:
    """The error at an output: relative L2 over the finite elements, or of indices and flags the share that is wrong.

    A mask's huge elements would drown the error of the rest, so that is also taken alone, and the worse counts.
    """
    if result.shape != exact.shape:
        return math.inf
    if _are_labels(exact):
        return np.count_nonzero(result != exact) / max(result.size, 1)
    result, exact = result.astype(np.float64), exact.astype(np.float64)
    finite = np.isfinite(result) & np.isfinite(exact)
    exact, errors = exact[finite], result[finite] - exact[finite]

    def relative(counted: Array | slice) -> float:
        return float(np.linalg.norm(errors[counted]) / np.linalg.norm(exact[counted])) if exact[counted].any() else 0.0

    masked = masked_elements(exact, errors != 0)
    return max(relative(slice(None)), relative(~masked) if masked.any() else 0.0)


def output_error(result: Array, exact: Array) -> float:
    """`distance`, but infinite where one side alone has a number, and 1 where zeros became something else."""
    if result.shape == exact.shape and exact.dtype in dtypes.FLOATS:
        a, b = result.astype(np.float64), exact.astype(np.float64)
        finite = np.isfinite(a) & np.isfinite(b)
        if not np.array_equal(a[~finite], b[~finite], equal_nan=True):
            return math.inf
        if not b[finite].any():
            return float(a[finite].any())
    return distance(result, exact)


def half_the_digits(dtype: DType) -> float:
    """The error at which a result has lost them. Integers have no digits to spare, so a large share must be wrong."""
    return math.sqrt(float(dtypes.info(dtype).eps)) if dtype in dtypes.FLOATS else tuning.RUINED


def excess_over(max_error: float, before: Array, after: Array) -> str | None:
    """Says so where the results are further apart than the user allows."""
    if before.shape != after.shape or not max_error < (error := output_error(after, before)) < math.inf:
        return None
    return f"the second graph is less accurate than the {max_error:g} allowed: {_measure(before)} is {error:.1e}"


def ruin_of(reruns: Reruns, output: int, before: Array, after: Array) -> str | None:
    """Says so where the second result has lost half its digits, and far more of them than the first."""
    limit = half_the_digits(before.dtype)
    if before.shape != after.shape or is_close(before, after) or distance(after, before) <= limit / 2:
        return None

    def is_ruined(first: Array, second: Array, exact: Runs | None) -> bool:
        if exact is None or not first.shape == second.shape == (true := exact[0][output]).shape:
            return False
        if not max(limit, tuning.FAR_WORSE * distance(first, true)) < distance(second, true):
            return False
        may_be_luck = reruns.pair.can_flip and second.dtype in dtypes.FLOATS
        return not may_be_luck or _usual_error(second, true) > tuning.FAR_WORSE * _usual_error(first, true)

    if reruns.wide is None or not is_ruined(before, after, reruns.wide):
        return None
    for feeds in reruns.nearby(_stirred):
        runs = reruns.attempt(feeds, declared)
        if runs is None or not is_ruined(runs[0][output], runs[1][output], reruns.attempt(feeds, wide)):
            return None
    first, second = (distance(each, reruns.wide[0][output]) for each in (before, after))
    return f"the second graph rounds far worse: {_measure(before)} is {second:.1e}, and the first's is {first:.1e}"


def _measure(result: Array) -> str:
    return "the share that it gets wrong" if _are_labels(result) else "its relative L2 error"


def _are_labels(array: Array) -> bool:
    """Narrower integers, such as pixels and quantized values, are numbers."""
    return array.dtype in dtypes.INDICES or array.dtype == dtypes.BOOL


def _usual_error(result: Array, exact: Array) -> float:
    """The median error of the inexact elements, which a few flips do not move. Where few are inexact, those flipped."""
    errors = np.abs(result.astype(np.float64) - exact)
    errors = errors[np.isfinite(errors) & (errors > 0)]
    return float(np.median(errors)) if errors.size > tuning.FEW_FLIPS * result.size else 0.0


def _stirred(array: Array, share: float) -> Array:
    """Moves the elements by a share of their spread, and far less of their offset, which may be what does the harm."""
    finite = np.isfinite(array)
    offset = array[finite].mean() if finite.any() else 0.0
    return np.where(finite, array + share * (array - (1 - abs(share)) * offset), array)
