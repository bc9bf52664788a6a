"""Solves for float graph inputs that give an inner tensor the values wanted, by Newton's method."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from npulab.equiv import tuning
from npulab.equiv.inputs.probes import Domain
from npulab.equiv.inputs.samples import Sample
from npulab.equiv.inputs.task import Task
from npulab.equiv.numeric.pair import Pair, RejectedError
from npulab.equiv.numeric.runs import wide
from npulab.equiv.numeric.terms import Term
from npulab.ir import Array
from npulab.support.errors import LimitError


def inverted(task: Task, leaf: Term, target: Array, start: Sample, seconds: float) -> Iterator[Sample]:
    """Samples in which the leaf comes ever nearer to the target. NaN in the target marks an element that is free."""
    pair, feeds = Pair([leaf], [leaf]), start.case.feeds
    free = [term for term in pair.leaves if term.is_real and feeds[term].size]
    wanted = np.isfinite(target)
    if not free or not wanted.any():
        return
    ends = np.cumsum([feeds[term].size for term in free])
    domains = [task.pool.domains.get(term, Domain()) for term in free for _ in range(feeds[term].size)]
    low, high = np.array([(each.low, each.high) for each in domains]).T

    def arrays(x: Array) -> dict[Term, Array]:
        return {term: part.reshape(feeds[term].shape) for term, part in zip(free, np.split(x, ends[:-1]))}

    def miss(x: Array) -> Array:
        try:
            reached = pair.run({**feeds, **arrays(x)}, wide)[0][0]
        except (RejectedError, LimitError):
            return np.full(int(wanted.sum()), np.inf)
        return np.asarray((reached - target)[wanted] if reached.shape == target.shape else target[wanted] + np.inf)

    x = np.concatenate([feeds[term].astype(np.float64).ravel() for term in free])
    runs = int(seconds / task.work(pair)(start.case.sizes)) if pair.steps else 0
    for _ in range(min(runs // (x.size + 8), tuning.NEWTON_STEPS)):
        here, deltas = miss(x), 2.0**-20 * np.maximum(np.abs(x), 1)
        slopes = np.stack([(miss(x + (np.arange(x.size) == i) * h) - here) / h for i, h in enumerate(deltas)], 1)
        if not np.isfinite(slopes).all():
            return
        step = np.linalg.lstsq(slopes, -here, rcond=1e-6)[0]
        tries = (np.clip(x + step / 2**halving, low, high) for halving in range(8))
        better = next((each for each in tries if np.linalg.norm(miss(each)) < np.linalg.norm(here)), None)
        if better is None:
            return
        x = better
        solved = {term: array.astype(term.value.dtype) for term, array in arrays(x).items()}
        label = "values solved for, to steer a tensor inside"
        yield task.pool.cache.sample(
            replace(start.case, feeds={**feeds, **solved}, label=label, generic=False, own=False)
        )
