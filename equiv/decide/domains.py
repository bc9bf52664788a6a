"""What a region's leaves can be, so that it is not blamed for values that it never gets."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np

from npulab.equiv.align.regions import Region, ancestors
from npulab.equiv.decide.plan import Plan
from npulab.equiv.inputs.feeding import Feeder
from npulab.equiv.inputs.probes import Domain, aimed_probes
from npulab.equiv.inputs.ranges import ranges_of, spanning, union
from npulab.equiv.numeric.pair import Pair, RejectedError
from npulab.equiv.numeric.terms import Term
from npulab.ir import Array
from npulab.ir.core import dtypes
from npulab.support.errors import LimitError


def possible_domains(plan: Plan, region: Region) -> dict[Term, Domain]:
    return ranges_of(region.pair.leaves, plan.pool.domains)


def likely_domains(plan: Plan, region: Region) -> dict[Term, Domain]:
    """Narrowed to what the ops right before each leaf were seen to give. Intervals miss that x * sigmoid(x) > -0.3."""
    domains = possible_domains(plan, region)
    for leaf in (term for term in region.pair.leaves if term.step):
        near = _tried_out(plan, leaf)
        if plan.tries_most_probes:
            seen = _spanning_all(_seen(plan, leaf))
            near = seen if seen.only else replace(union([near, seen]), whole=seen.whole)
        domains[leaf] &= near
    return domains


def _spanning_all(arrays: Iterable[Array]) -> Domain:
    return union([spanning(array) for array in arrays if np.isfinite(array).any()] or [Domain()])


def _seen(plan: Plan, leaf: Term) -> Iterator[Array]:
    for sample in (each for each in plan.samples() if not each.case.special):
        with suppress(RejectedError):
            yield sample[leaf]


def _tried_out(plan: Plan, leaf: Term) -> Domain:
    """What the cheap ops right before a leaf give on all probes, whatever the rest of the graph may hand them."""
    task, sample, near = plan.task, plan.pool.small, ancestors(leaf, through_products=False)
    starts = {
        term for term in near if not (term.step and near.issuperset(t for t in term.step.reads if t.data is None))
    }
    pair = Pair([leaf], [leaf], starts)
    if not pair.steps or task.is_dear(pair):
        return Domain()
    shapes = {term: array.shape for term, array in sample.values(pair.leaves).items()}
    domains = ranges_of(pair.leaves, plan.pool.domains)
    feeder = Feeder(pair, pair.leaves, task.before.values, task.settings.seed, domains, shapes)
    seen = [sample[leaf]]
    for probe in aimed_probes(feeder.slots(plan.base) or ()):
        for case in itertools.islice(feeder.cases(probe, plan.base), 1):
            with suppress(RejectedError, LimitError):
                seen += pair.run(case.feeds)[0]
    found = _spanning_all(seen)
    return Domain(found.low, found.high)


def rests_on_structure(plan: Plan, region: Region) -> bool:
    """Whether it agrees on real values but not on others in the same range, as when rows must sum to 1."""
    if all(term.step is None for term in region.read_for_values):
        return False
    task, pair, votes = plan.task, region.pair, 0
    rng = np.random.default_rng(task.settings.seed)
    for sample in itertools.islice((each for each in plan.samples() if each.case.generic), 3):
        if (real := task.on(pair, sample)) and not real.outcome.finding:
            mixed = {term: _stirred(sample[term], rng) for term in pair.leaves}
            stirred = task.alone(pair, replace(sample.case, feeds=mixed))
            votes += bool(stirred and stirred.outcome.finding)
    return votes >= 2


def _stirred(array: Array, rng: np.random.Generator) -> Array:
    shuffled = rng.permutation(array.ravel()).reshape(array.shape)
    if array.dtype not in dtypes.REALS or not np.isfinite(array).all():
        return shuffled
    share = rng.random(array.shape)
    return np.asarray(share * array + (1 - share) * shuffled).astype(array.dtype)
