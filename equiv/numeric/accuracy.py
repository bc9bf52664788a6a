"""How far rounding takes a result from the exact one, and when that ruins it."""

from __future__ import annotations

import math

import numpy as np

from npulab.equiv import tuning
from npulab.equiv.numeric.band import is_close
from npulab.equiv.numeric.reruns import Reruns, Runs
from npulab.equiv.numeric.runs import wide
from npulab.equiv.numeric.terms import declared
from npulab.ir import Array, DType
from npulab.ir.core import dtypes


def distance(result: Array, exact: Array, typical: bool = False) -> float:
    """The relative L2 error over the finite elements, or of integers the share that is wrong.

    With `typical` it is that of the median element, which a few flips do not move.
    """
    if result.shape != exact.shape:
        return math.inf
    if result.dtype not in dtypes.FLOATS:
        return np.count_nonzero(result != exact) / max(result.size, 1)
    result, exact = result.astype(np.float64), exact.astype(np.float64)
    finite = np.isfinite(result) & np.isfinite(exact)
    errors, sizes = np.abs(result[finite] - exact[finite]), np.abs(exact[finite])
    if not errors.any():
        return 0.0
    # A mask's huge elements are exact, and would drown the error of all the others.
    counted = sizes <= tuning.MASK_FACTOR * (sizes + errors)[errors > 0].max()
    errors, sizes = errors[counted], sizes[counted]
    error = np.median(errors) * math.sqrt(errors.size) if typical else np.linalg.norm(errors)
    return float(error / np.linalg.norm(sizes)) if sizes.any() else 0.0


def half_the_digits(dtype: DType) -> float:
    """The error at which a result has lost them. Integers have no digits to spare, so a large share must be wrong."""
    return math.sqrt(float(dtypes.info(dtype).eps)) if dtype in dtypes.FLOATS else tuning.RUINED


def ruin_of(reruns: Reruns, output: int, before: Array, after: Array, max_error: float | None) -> str | None:
    """Says so where the second result is further from the exact one than the limit, and far further than the first."""
    limit = half_the_digits(before.dtype) if max_error is None else max_error
    if before.shape != after.shape or is_close(before, after) or distance(after, before) <= limit / 2:
        return None

    def is_ruined(first: Array, second: Array, exact: Runs | None) -> bool:
        if exact is None:
            return False
        bound = max(limit, tuning.FAR_WORSE * distance(first, exact[0][output]))
        return bound < distance(second, exact[0][output], typical=reruns.pair.can_flip) < math.inf

    if reruns.wide is None or not is_ruined(before, after, reruns.wide):
        return None
    for feeds in reruns.nearby(_stirred):
        runs = reruns.attempt(feeds, declared)
        if runs is None or not is_ruined(runs[0][output], runs[1][output], reruns.attempt(feeds, wide)):
            return None
    first, second = (distance(each, reruns.wide[0][output]) for each in (before, after))
    measure = "its relative L2 error" if before.dtype in dtypes.FLOATS else "the share that it gets wrong"
    return f"rounding ruins the second graph's result: {measure} is {second:.1e}, and the first's {first:.1e}"


def _stirred(array: Array, share: float) -> Array:
    """Moves the elements by a share of their spread, and far less of their offset, which may be what does the harm."""
    finite = np.isfinite(array)
    offset = array[finite].mean() if finite.any() else 0.0
    return np.where(finite, array + share * (array - (1 - abs(share)) * offset), array)
