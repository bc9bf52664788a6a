"""Looks for graph inputs that lead a region to the values on which it differs."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from npulab.equiv import tuning
from npulab.equiv.inputs.feeding import Case
from npulab.equiv.inputs.samples import Sample
from npulab.equiv.numeric.pair import RejectedError
from npulab.equiv.numeric.terms import Term


def towards(leaf: Term, target: float, samples: Sequence[Sample], make: Callable[[Case], Sample]) -> Iterator[Sample]:
    """Samples in which some element of the leaf takes the target, or comes as near to it as bisection gets.

    Each search runs along the line between two given samples that have that element on either side of the target.
    """
    seen = []
    for sample in samples:
        with suppress(RejectedError):
            seen.append((sample, sample[leaf].astype(np.float64).ravel()))
    brackets = [
        (float(width[place]), place, low, high)
        for low, below in seen[:12]
        for high, above in seen[:12]
        if low.case.sizes == high.case.sizes and below.shape == above.shape and below.size
        for width in [np.where((below < target) & (above > target), above - below, np.inf)]
        if np.isfinite(width[place := int(width.argmin())])
    ]
    for _, place, low, high in sorted(brackets, key=lambda bracket: bracket[0])[: tuning.BISECTIONS]:
        with suppress(RejectedError):
            yield _bisect(leaf, place, target, low.case, high.case, make)


def _bisect(leaf: Term, place: int, target: float, low: Case, high: Case, make: Callable[[Case], Sample]) -> Sample:
    start, end = 0.0, 1.0
    for _ in range(tuning.HALVINGS):
        share = (start + end) / 2
        feeds = {
            term: np.asarray((1 - share) * array.astype(float) + share * high.feeds[term].astype(float), array.dtype)
            if term.is_real
            else array
            for term, array in low.feeds.items()
        }
        sample = make(replace(low, feeds=feeds, label=f"values steered to {target:.9g} inside", generic=False))
        reached = float(sample[leaf].flat[place])
        if reached == target:
            break
        start, end = (share, end) if reached < target else (start, share)
    return sample
