"""Reads the verdict off a check's trials."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from npulab.equiv import tuning
from npulab.equiv.align.regions import Alignment
from npulab.equiv.decide.coverage import coverage_of, gaps
from npulab.equiv.decide.means import Decisions, Doubtful, Proved
from npulab.equiv.decide.plan import Plan
from npulab.equiv.inputs.samples import Sample
from npulab.equiv.inputs.task import Task, Trial
from npulab.equiv.numeric.band import VISIBLE, relative_error
from npulab.equiv.numeric.deadline import OutOfTimeError
from npulab.equiv.numeric.judge import Finding
from npulab.equiv.numeric.pair import RejectedError
from npulab.equiv.verdict import Coverage, Location, Verdict
from npulab.equiv.witness.locate import first_fault, locate
from npulab.equiv.witness.rounding import roughest_node
from npulab.equiv.witness.suspect import Suspect
from npulab.support.errors import ExecutionError, LimitError

OUT_OF_REACH = "a changed region differs on values that no input was found to give it"


@dataclass(frozen=True)
class Evidence:
    """Graph inputs on which the whole graphs differ."""

    sample: Sample
    finding: Finding


@dataclass(frozen=True)
class Conclusion:
    """How a check stood when it had nothing left to try."""

    alignment: Alignment
    plan: Plan
    decisions: Decisions
    suspect: Suspect | None


def evidence_in(task: Task, trial: Trial) -> Evidence | None:
    if trial.pair is not task.whole or trial.sample is None:
        return None
    findings = trial.outcome.findings or list(filter(None, [trial.outcome.ruin]))
    return Evidence(trial.sample, max(findings, key=lambda each: each.clarity)) if findings else None


def verdict_of(task: Task, trials: Sequence[Trial], conclusion: Conclusion | None) -> Verdict | None:
    """None where the check was cut short before it showed a difference."""
    found = filter(None, (evidence_in(task, trial) for trial in trials))
    best = max(found, key=lambda each: each.finding.clarity, default=None)
    if best and (best.finding.clarity >= VISIBLE or (conclusion and not conclusion.suspect)):
        return of_evidence(task, best)
    return of_conclusion(task, conclusion, trials) if conclusion else None


def of_evidence(task: Task, evidence: Evidence) -> Verdict:
    finding, case = evidence.finding, evidence.sample.case
    difference, error, location = finding.difference, float("inf"), None
    if finding.output >= 0:
        if difference.kind != "error":
            difference = replace(difference, name=task.before.graph.outputs[finding.output].name)
        with suppress(OutOfTimeError):
            error = max(_error_on(task, sample) for sample in {evidence.sample, task.pool.main})
            location = _place_of(task, evidence)
    verdict = Verdict("different", str(difference), None, location, difference, str(case), error)
    if difference.kind == "accuracy":
        accepting = "max_error (--max-error) accepts a stated loss, and " * (task.rules.max_error is None)
        verdict = replace(verdict, notes=(f"{accepting}diff shows the loss layer by layer",))
    if finding.clarity >= VISIBLE:
        return replace(verdict, counterexample=task.before.named(case.feeds))
    reason = f"float64 shows a difference too small for the declared dtypes to show clearly: {difference}"
    return replace(verdict, status="inconclusive", reason=reason)


def _place_of(task: Task, evidence: Evidence) -> Location | None:
    if evidence.finding.difference.kind == "accuracy":
        return roughest_node(task, evidence.sample, evidence.finding.output)
    found = first_fault(task, evidence.sample)
    return found and found[1]


def _error_on(task: Task, sample: Sample) -> float:
    try:
        return max(map(relative_error, *task.whole.run(sample.case.feeds)))
    except (RejectedError, ExecutionError, LimitError):
        return float("inf")


def ordinary_error(task: Task, trials: Sequence[Trial]) -> float:
    ordinary = (trial.outcome for trial in trials if trial.sample in (task.pool.small, task.pool.main))
    return max((outcome.error for outcome in ordinary if not outcome.finding), default=0.0)


def of_conclusion(task: Task, conclusion: Conclusion, trials: Sequence[Trial]) -> Verdict:
    plan, decisions = conclusion.plan, conclusion.decisions
    coverage = coverage_of(plan, decisions, trials)
    if suspect := conclusion.suspect:
        location = locate(conclusion.alignment, suspect.region, suspect.region.pair, suspect.finding)
        how = "the outputs do not show it" if suspect.trial.sample else "no graph input was found that leads there"
        reason = f"a changed region differs on {suspect.trial.case}, but {how}"
        return Verdict("inconclusive", reason, location=location, difference=location.difference, coverage=coverage)
    if doubtful := next((each for each in decisions.values() if isinstance(each, Doubtful) and each.stands), None):
        place = doubtful.location
        return Verdict("inconclusive", doubtful.reason, location=place, difference=place.difference, coverage=coverage)
    if gap := next(gaps(plan, decisions, trials), None):
        return Verdict("inconclusive", gap.reason, location=gap.location, coverage=coverage)
    loss, outcomes = _accuracy_loss(trials), [trial.outcome for trial in trials]
    notes = {
        "NaN, infinity or the sign of zero differ; special_values=True (--special-values) counts that": any(
            outcome.special_values_differ for outcome in outcomes
        ),
        "some integers or booleans flip, where rounding noise explains it": any(
            trial.outcome.flipped for trial in trials if trial.sample and trial.case.generic
        ),
        OUT_OF_REACH: any(isinstance(each, Suspect | Doubtful) for each in decisions.values()),
    }
    proofs = [decisions.get(region) for region in plan.regions]
    is_exact = all(each == Proved(exact=True) for each in proofs)
    # Over the reals nothing is said of last bits, NaN or flips, so where those count it is no proof.
    is_in_doubt = task.rules.exact or task.rules.special_values or loss >= tuning.LARGE_ACCURACY_LOSS
    is_in_doubt |= any(trial.outcome.flipped or trial.outcome.unexplained for trial in trials if trial.case.generic)
    proved = is_exact or (all(isinstance(each, Proved) for each in proofs) and not is_in_doubt)
    return Verdict(
        "equivalent",
        _what_was_done(coverage, trials, proved, is_exact),
        error=ordinary_error(task, trials),
        accuracy_loss=loss,
        notes=tuple(note for note, holds in notes.items() if holds),
        proved=proved,
        coverage=coverage,
    )


def _accuracy_loss(trials: Sequence[Trial]) -> float:
    """Rounding is lucky now and then, so one probe alone does not count."""
    losses = defaultdict(list)
    for trial in {(trial.pair, trial.case): trial for trial in trials}.values():
        if trial.case.generic and trial.outcome.accuracy_loss:
            losses[trial.pair].append(trial.outcome.accuracy_loss)
    return max((sorted(each)[-2] for each in losses.values() if len(each) > 1), default=1.0)


def _what_was_done(coverage: Coverage, trials: Sequence[Trial], proved: bool, is_exact: bool) -> str:
    inputs = f"{coverage.inputs} input" + "s" * (coverage.inputs != 1)
    if proved:
        rounding = f" over the reals, and rounding does no harm on {inputs}"
        return "proved equal for all inputs" + ("" if is_exact else rounding)
    sizes = {tuple(trial.case.sizes.items()) for trial in trials if trial.sample}
    text = f"no difference on {inputs}" + (f" at {len(sizes)} sizes" if len(sizes) > 1 else "")
    if alone := sum(trial.sample is None for trial in trials):
        regions = f"{coverage.regions} changed regions" if coverage.regions > 1 else "changed region"
        text += f", and {alone} more on the {regions}"
    return f"{text} (a test, not a proof)"
