"""Tells a mask in a result, such as the -1e4 on forbidden logits, from the numbers whose error it would drown."""

from __future__ import annotations

import numpy as np

from npulab.equiv import tuning
from npulab.ir import Array


def masked_elements(exact: Array, inexact: Array) -> Array:
    """The huge elements that stand far above the rest, and either are exact or repeat one of a few numbers.

    A mask is inexact where the dtype rounds it, or where it was added to the scores. `exact` must be finite.
    """
    sizes, masked = np.abs(exact), np.zeros(exact.shape, bool)
    for levels in range(tuning.MASK_LEVELS + 1):
        # Among a few numbers, one is far smaller than the others by chance.
        if np.count_nonzero(inexact) <= (levels and tuning.MASK_LEVELS):
            break
        top = float(exact.flat[np.where(inexact, sizes, -1).argmax()])
        above = sizes > max(tuning.MASK_GAP * abs(top), tuning.LEAST_MASK)
        # One element alone may be a mere outlier.
        if np.count_nonzero(above) > 1 or sizes.max() > tuning.MASK_FACTOR * abs(top):
            masked |= above
        if abs(top) < tuning.LEAST_MASK:
            break
        inexact = inexact & (np.abs(exact - top) > abs(top) / tuning.MASK_GAP)
    return masked
