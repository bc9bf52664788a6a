"""What a check works on, and what each of its trials gives. Neither changes once it is made."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import partial

from npulab.equiv import tuning
from npulab.equiv.inputs.feeding import Case
from npulab.equiv.inputs.pool import InputPool
from npulab.equiv.inputs.samples import Sample, ValueCache
from npulab.equiv.inputs.settings import Inputs, Ranges, Settings
from npulab.equiv.inputs.work import Work
from npulab.equiv.numeric.band import VISIBLE
from npulab.equiv.numeric.judge import Outcome, Provenance, Rules, judge
from npulab.equiv.numeric.pair import Pair, RejectedError
from npulab.equiv.numeric.terms import Side, Terms
from npulab.ir import Graph
from npulab.support.errors import LimitError


@dataclass(frozen=True, eq=False)
class Trial:
    """One pair judged on one case. `sample` holds the graph inputs behind it, and is None for a region on its own."""

    pair: Pair
    case: Case
    outcome: Outcome
    sample: Sample | None = None


@dataclass(frozen=True, eq=False)
class Task:
    before: Side
    after: Side
    terms: Terms
    whole: Pair
    pool: InputPool
    settings: Settings
    rules: Rules
    _trials: dict[object, Trial | None] = field(default_factory=dict, init=False)
    _works: dict[Pair, Work] = field(default_factory=dict, init=False)

    @staticmethod
    def of(before: Side, after: Side, terms: Terms, cache: ValueCache, settings: Settings, rules: Rules) -> Task:
        whole = Pair(before.outputs, after.outputs)
        return Task(before, after, terms, whole, InputPool(before, whole, settings, cache), settings, rules)

    @staticmethod
    def apart(before: Graph, after: Graph, settings: Settings, rules: Rules) -> Task:
        """A task that shares no values with any other."""
        terms = Terms()
        return Task.of(Side(before, terms), Side(after, terms), terms, ValueCache(), settings, rules)

    def within(self, before: Graph, after: Graph, inputs: Inputs, ranges: Ranges) -> Task:
        """The task of comparing two bodies."""
        return Task.apart(before, after, Settings(inputs=inputs, ranges=ranges, seed=self.settings.seed), self.rules)

    def work(self, pair: Pair) -> Work:
        if pair not in self._works:
            self._works[pair] = Work(pair.steps, self.before.values)
        return self._works[pair]

    def is_dear(self, pair: Pair) -> bool:
        """Whether its elements cost more than a cheap run, or its steps and elements twice that."""
        steps = min(tuning.A_STEP * len(pair.steps), tuning.CHEAP_RUN)
        return self.work(pair)(self.pool.small.case.sizes) - steps > tuning.CHEAP_RUN

    @property
    def outputs_differ(self) -> bool:
        """Whether a trial of the whole graphs has shown that already, if not yet plainly."""
        findings = (trial.outcome.finding for trial in self._trials.values() if trial and trial.pair is self.whole)
        return any(finding and finding.clarity >= VISIBLE for finding in findings)

    def alone(self, pair: Pair, case: Case, screened: bool = False) -> Trial | None:
        """The pair on given values of its leaves; None where the original rejects them."""
        return self._judged(pair, case, screened, Provenance(case.special, case.own, bounded=self.pool.is_bounded))

    def _judged(self, pair: Pair, case: Case, screened: bool, provenance: Provenance) -> Trial | None:
        try:
            outcome = judge(pair, case.feeds, replace(self.rules, screened=screened), provenance)
        except (RejectedError, LimitError):
            return None
        return Trial(pair, case, outcome)

    def on(self, pair: Pair, sample: Sample, screened: bool = False) -> Trial | None:
        """The pair on the values that these graph inputs lead to; None where the original rejects them."""
        key = *map(tuple, (pair.before, pair.after, pair.leaves)), sample.number, screened
        if key not in self._trials:
            try:
                case = replace(sample.case, feeds=sample.values(pair.leaves))
                recall = partial(sample.cache.results, sample.number)
                is_everyday, is_usual = sample in self.pool.everyday, case.own or case.is_ordinary
                provenance = Provenance(case.special, case.own, is_everyday, recall, is_usual, self.pool.is_bounded)
                trial = self._judged(pair, case, screened, provenance)
            except RejectedError:
                trial = None
            self._trials[key] = trial and Trial(pair, sample.case, trial.outcome, sample)
        known = self._trials[key]
        return replace(known, pair=pair) if known and known.pair is not pair else known
