"""What a check works on, and what each of its trials gives. Neither changes once it is made."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import partial

from npulab.equiv import tuning
from npulab.equiv.inputs.cropping import Crop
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
    _crops: dict[Pair, Crop] = field(default_factory=dict, init=False)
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

    def crop(self, pair: Pair) -> Crop | None:
        """How to make its images small, if it only slides over them and that saves much."""
        if not self.pool.is_heavy:
            return None
        if pair not in self._crops:
            self._crops[pair] = Crop(pair.steps, pair.leaves)
        return self._crops[pair] if self._crops[pair].covers([*pair.before, *pair.after]) else None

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
                trial = self._judged(pair, case, screened, self._provenance(sample))
            except RejectedError:
                trial = None
            self._trials[key] = trial and Trial(pair, sample.case, trial.outcome, sample)
        known = self._trials[key]
        return replace(known, pair=pair) if known and known.pair is not pair else known

    def on_cropped(self, pair: Pair, sample: Sample, screened: bool) -> Trial | None:
        """As `on`, but on small images where those will do. Whatever they show is looked at in full."""
        if not (crop := self.crop(pair)):
            return self.on(pair, sample, screened)
        # Everyday samples run in full in the declared dtypes, which shows any fault that hangs on the size.
        is_everyday = sample in self.pool.everyday
        full = self.on(pair, sample, screened=True) if is_everyday else None
        if is_everyday and (screened or not full or full.outcome.is_identical):
            return full
        small = self._on_small_images(pair, sample, crop, screened)
        if not (small and small.is_calm and small.compared and (not full or full.outcome.is_calm)):
            return self.on(pair, sample, screened)
        return Trial(pair, sample.case, replace(small, error=full.outcome.error) if full else small, sample)

    def _on_small_images(self, pair: Pair, sample: Sample, crop: Crop, screened: bool) -> Outcome | None:
        try:
            feeds = self.pool.cropped(sample, pair.leaves).values(pair.leaves)
            case = replace(sample.case, feeds=crop.of(feeds if crop.fits(feeds) else sample.values(pair.leaves)))
        except RejectedError:
            return None
        trial = self._judged(pair, case, screened, self._provenance(sample))
        return trial.outcome if trial else None

    def _provenance(self, sample: Sample) -> Provenance:
        case, recall = sample.case, partial(sample.cache.results, sample.number)
        is_everyday, is_usual = sample in self.pool.everyday, case.own or case.is_ordinary
        return Provenance(case.special, case.own, is_everyday, recall, is_usual, self.pool.is_bounded)
