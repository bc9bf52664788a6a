"""Tells a tensor that was dumped in a device's layout or encoding from a wrong one."""

from __future__ import annotations

import numpy as np

from npulab.equiv.layers import tuning
from npulab.equiv.layers.measures import Distance, flat
from npulab.equiv.tuning import GROSS, RUINED
from npulab.ir import Array
from npulab.ir.core import dtypes


def is_encoded(array: Array, expected: Array) -> bool:
    """Whether a float was dumped as codes or bits. A mask or a count may be stored as integers."""
    if expected.dtype not in dtypes.REALS or array.dtype in dtypes.REALS:
        return False
    return not np.array_equal(flat(array), flat(expected))


def layout_of(array: Array, expected: Array) -> str | None:
    """What the device seems to have done to a tensor that is wrong as it stands."""
    if expected.ndim > 3 and array.shape == (moved := np.moveaxis(expected, 1, -1)).shape:
        is_cube = array.shape == expected.shape
        if not is_cube or (_is_near(array, moved) and Distance.of(expected, array).relative > RUINED):
            return "its channels are last"
    if array.ndim != expected.ndim:
        return "it has other axes" if array.size >= expected.size else None
    grown = [(size, wanted) for size, wanted in zip(array.shape, expected.shape) if size != wanted]
    if grown and all(size > wanted and size % tuning.LEAST_ALIGNMENT == 0 for size, wanted in grown):
        return "it is padded" if _is_near(array[tuple(map(slice, expected.shape))], expected) else None
    return None


def _is_near(array: Array, expected: Array) -> bool:
    return Distance.of(expected, array).relative <= GROSS
