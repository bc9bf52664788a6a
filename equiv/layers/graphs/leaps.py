"""Finds where a small error becomes a large one though no layer adds it, as at a TopK that picks other elements."""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import NamedTuple

from npulab.equiv.layers import tuning
from npulab.equiv.layers.graphs.measuring import Measured
from npulab.equiv.layers.rows import Layer, spell_error
from npulab.ir.core import dtypes


class Leap(NamedTuple):
    row: Layer
    # The largest error so far among the values that the layer reads.
    before: float
    flips: bool

    def __str__(self) -> str:
        row = self.row
        why = row.note or ("a small error flips what it decides" if self.flips else "it amplifies what it is given")
        sizes = f"from {spell_error(self.before)} to {spell_error(row.error)}"
        return f"the error leaps {sizes} at {row.label} ({row.op}): {why}"


def find_leap(measured: Collection[Measured], output: str) -> Leap | None:
    """The steepest on the way to the output, of those that come near the output's own error."""
    behind, way = {output}, []
    for each in reversed(list(measured)):
        if each.row.value in behind:
            behind |= each.sources
            way.append((each, each.filled_row()))
    errors = {row.value: _as_l2(row) for _, row in way}
    least = errors.get(output, 0) / tuning.LEAP
    is_explained = any((row.added or 0) >= least for _, row in way)
    leaps = []
    for each, row in reversed(way):
        before, after = max((errors.get(source, 0) for source in each.sources), default=0), errors[row.value]
        is_steep = before > 0 and after >= least and after > tuning.LEAP * max(before, row.added or 0)
        # A mean near zero is far off too, and does no harm.
        if is_steep and (each.can_flip or row.value == output or not is_explained):
            leaps.append(Leap(row, before, each.can_flip))
    return max(leaps, key=lambda leap: errors[leap.row.value] / leap.before, default=None)


def _as_l2(row: Layer) -> float:
    """Where a share of the indices is wrong, what they pick is off by about its root."""
    return (row.error or 0) if dtypes.as_dtype(row.dtype) in dtypes.FLOATS else math.sqrt(row.error or 0)
