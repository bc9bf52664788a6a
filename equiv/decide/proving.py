"""Decides regions for all inputs: by trying every value of a small domain, or by the solver."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from npulab.equiv.align.regions import Region
from npulab.equiv.decide.domains import likely_domains, rests_on_structure
from npulab.equiv.decide.means import Decisions, Proved, Trying
from npulab.equiv.decide.plan import Plan
from npulab.equiv.inputs.feeding import Case
from npulab.equiv.inputs.probes import Domain
from npulab.equiv.numeric.pair import Pair
from npulab.equiv.numeric.terms import Arrays, Term
from npulab.equiv.proof.formulas import FORMULAS, uninterpreted
from npulab.equiv.proof.prover import all_combinations, keeps_shape, question_of, with_rounding_unknown
from npulab.equiv.witness.suspect import Suspect, deepenings
from npulab.ir.core import dtypes


def by_proof(plan: Plan, regions: Sequence[Region]) -> Trying[Decisions]:
    decisions: Decisions = {}
    answers: dict[object, Proved | None] = {}
    for region in regions:
        for each in _candidates(plan, region):
            given = {term: plan.pool.domains[term] for term in each.pair.leaves if term in plan.pool.domains}
            form = each.form(plan.task.before), tuple(map(given.get, each.pair.leaves))
            decision = answers[form] if form in answers else (yield from _decided(plan, each, given))
            if not isinstance(decision, Suspect):  # a suspect's values belong to its own leaves
                answers[form] = decision
            if decision:
                decisions[region] = decision
                break
    return decisions


def _candidates(plan: Plan, region: Region) -> list[Region]:
    """First the region with the producers that confine its leaves, such as a cast from a byte; then the region."""

    def is_decidable(pair: Pair) -> bool:
        has_formulas = all(FORMULAS.get(step.node) and not step.reads[0].is_real for step in pair.steps)
        return has_formulas or all_combinations(pair, plan.pool.domains) is not None

    return [*[deeper for deeper in deepenings(region) if is_decidable(deeper.pair)][-1:], region]


def _decided(plan: Plan, region: Region, given: Mapping[Term, Domain]) -> Trying[Proved | Suspect | None]:
    task, pair = plan.task, region.pair
    if (every := all_combinations(pair, given)) and (trial := task.alone(pair, Case(every, "every value", plan.base))):
        yield trial
        if trial.outcome.is_identical and keeps_shape(pair, task.before.values):
            return Proved(exact=True)
        if trial.outcome.finding and (every := all_combinations(pair, likely_domains(plan, region))):
            finding = (narrowed := task.alone(pair, replace(trial.case, feeds=every))) and narrowed.outcome.finding
            if finding and finding.difference.index:
                example = {term: np.asarray(array[finding.difference.index]) for term, array in every.items()}
                return _suspect(plan, region, example, "the one in a whole small domain that differs")
    # Where nothing jumps, a difference over the reals is that of a rounded constant, or one that any input shows.
    is_smooth = all(term.is_real for term in pair.leaves) and not any(step.is_discontinuous for step in pair.steps)
    if (is_smooth and _rests_on_an_identity(pair)) or (question := question_of(pair, task.before.values)) is None:
        return None
    if question.is_refuted(given):
        if stricter := with_rounding_unknown(pair):
            question = question_of(stricter, task.before.values)
        holds = not stricter or (question and question.is_refuted(given))
        return Proved(exact=not question.encoding.is_over_the_reals) if question and holds else None
    if is_smooth or not region.stands_alone or not (model := question.example(likely_domains(plan, region))):
        return None
    return _suspect(plan, region, model, "values that the solver found")


def _rests_on_an_identity(pair: Pair) -> bool:
    """Whether one side alone has a function, such as Sqrt, of which the solver knows nothing."""
    old, new = (
        {step.node.op for step in steps if FORMULAS.get(step.node) is uninterpreted}
        for steps in (pair.old_steps, pair.new_steps)
    )
    return old != new


def _suspect(plan: Plan, region: Region, example: Arrays, label: str) -> Suspect | None:
    real = plan.pool.small.values(region.pair.leaves)
    fitting = {term: array for term, array in example.items() if term in real and array.shape in ((), real[term].shape)}
    feeds = {term: np.broadcast_to(fitting.get(term, array), array.shape).copy() for term, array in real.items()}
    trial = plan.task.alone(region.pair, Case(feeds, label, plan.base))
    if trial is None or not trial.outcome.finding:
        return None
    # Inner floats may never take the one value that the solver picked, so that is a lead and no more.
    is_free = all(term.step is None or term.value.dtype in dtypes.INTEGERS for term in region.read_for_values)
    return Suspect(region, trial, stands=is_free and not rests_on_structure(plan, region))
