"""Lifts a suspect region's values to graph inputs, and confirms there that the whole graphs differ."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from npulab.equiv import tuning
from npulab.equiv.inputs.pool import Recipe
from npulab.equiv.inputs.probes import ORDINARY
from npulab.equiv.inputs.samples import Sample
from npulab.equiv.inputs.task import Task, Trial
from npulab.equiv.numeric.pair import Pair
from npulab.equiv.numeric.terms import Arrays, Term
from npulab.equiv.proof.prover import question_of
from npulab.equiv.witness.bisection import towards
from npulab.equiv.witness.inversion import inverted
from npulab.equiv.witness.suspect import Suspect, stems_from_rounded_leaves
from npulab.ir import Array


def confirm(task: Task, suspect: Suspect, leads: Iterable[Sample], trusting: bool = False) -> Iterator[Trial]:
    """The whole graphs, unmerged, on each lead where the region differs.

    With `trusting`, the region has shown a cause, so a gross difference counts though noise could explain it.
    """
    for sample in leads:
        inside = task.on(suspect.region.pair, sample)
        if inside and inside.outcome.finding and (trial := task.on(task.whole, sample)):
            outcome = trial.outcome
            if trusting and outcome.unexplained and not stems_from_rounded_leaves(task, suspect.region, sample):
                outcome = replace(outcome, findings=outcome.findings + outcome.unexplained)
            yield replace(trial, outcome=outcome)


def lift_directly(task: Task, suspect: Suspect) -> Iterator[Sample]:
    """The graph inputs that led there; or the region's own values, for those of its leaves that are graph inputs."""
    case = suspect.trial.case
    if suspect.trial.sample:
        yield suspect.trial.sample
    elif start := _start(task, suspect):
        yield from overlaid(task, start, case.feeds, case.label, case.special)


def lift_by_search(task: Task, suspect: Suspect, samples: Iterable[Sample]) -> Iterator[Sample]:
    """By more of the pool's samples, by the solver, by bisection, and by Newton's method."""
    yield from lift_directly(task, suspect)
    seen = []
    for sample in samples:
        seen.append(sample)
        yield sample
    pair, start = suspect.region.pair, _start(task, suspect)
    if suspect.trial.sample or start is None:
        return
    question = question_of(Pair(pair.before, pair.after), task.before.values)
    if question and (example := question.example(task.pool.domains)):
        yield from overlaid(task, start, example, "values that the solver found")
    inner = [leaf for leaf in suspect.region.read_for_values if leaf.is_real and leaf.step]
    for leaf in inner:
        yield from _steered(task, suspect, leaf, start, seen, tuning.FOR_A_SUSPECT / len(inner))


def overlaid(task: Task, start: Sample, arrays: Arrays, label: str, special: bool = False) -> Iterator[Sample]:
    """The sample with some of its inputs replaced. A single element fills a whole input."""
    feeds = start.case.feeds
    fitting = {
        term: np.broadcast_to(array, feeds[term].shape).copy()
        for term, array in arrays.items()
        if term in feeds and array.shape in ((), feeds[term].shape)
    }
    case = replace(start.case, feeds={**feeds, **fitting}, label=label, generic=False, special=special, own=False)
    yield task.pool.cache.sample(case) if fitting else start


def _start(task: Task, suspect: Suspect) -> Sample | None:
    sizes, pool = suspect.trial.case.sizes, task.pool
    if sizes == pool.small.case.sizes:
        return pool.small
    return pool.make(Recipe(ORDINARY, sizes)) if pool.work(sizes) <= tuning.FOR_A_SUSPECT else None


def _steered(
    task: Task, suspect: Suspect, leaf: Term, start: Sample, seen: Sequence[Sample], seconds: float
) -> Iterator[Sample]:
    array, index = suspect.trial.case.feeds[leaf].astype(np.float64), suspect.finding.difference.index
    if not array.size:
        return
    targets: list[Array] = [array]
    if index is not None and array.ndim == len(index):
        place = tuple(at % size for at, size in zip(index, array.shape))
        if task.work(Pair([leaf], [leaf]))(start.case.sizes) < tuning.FOR_A_SUSPECT / 100:
            yield from towards(leaf, float(array[place]), seen, task.pool.cache.sample)
        # The whole tensor may be out of reach where the one element that matters is not.
        targets.insert(0, np.full(array.shape, np.nan))
        targets[0][place] = array[place]
    for target in targets:
        yield from inverted(task, leaf, target, start, seconds / len(targets))
