"""Runs the trials of one check on whole-graph inputs, and keeps the record of what they showed."""

from __future__ import annotations

import math
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, zip_longest

from npulab.equiv.cache import Sample, ValueCache
from npulab.equiv.feeding import Case
from npulab.equiv.judge import PLAIN, Finding, Outcome, Rules, judge
from npulab.equiv.matching import Matcher
from npulab.equiv.pair import Pair, RejectedError
from npulab.equiv.probes import ORDINARY, SPECIAL, Probe, aimed_probes
from npulab.equiv.regions import Alignment
from npulab.equiv.settings import Settings
from npulab.equiv.sizes import Sizes, Work
from npulab.equiv.stock import Stock
from npulab.equiv.terms import Side, Terms
from npulab.support.errors import LimitError

# Up to this many seconds of work a run is so cheap that every probe is tried on the whole graphs.
_SMALL_GRAPH = 0.0045


class OutOfTimeError(Exception):
    pass


class ShownError(Exception):
    """A plain counterexample ends the search."""


@dataclass(frozen=True)
class Evidence:
    case: Case
    finding: Finding


class Trials:
    def __init__(
        self, before: Side, after: Side, terms: Terms, cache: ValueCache, settings: Settings, rules: Rules
    ) -> None:
        self.before, self.after, self.terms, self.cache = before, after, terms, cache
        self.settings, self.rules = settings, rules
        self.deadline = math.inf
        self.whole = Pair(before.outputs, after.outputs)
        self.stock = Stock(before, self.whole, settings, cache)
        self.best: Evidence | None = None
        self.tried: dict[int, Sample] = {}
        self.count = 0
        self.error = 0.0
        self.compared: dict[Pair, set[int]] = defaultdict(set)
        self.losses: dict[Pair, list[float]] = defaultdict(list)
        self.special_values_differ = self.flipped = False
        self._is_dear: dict[Pair, bool] = {}
        self.outcomes: dict[tuple[Pair, int, Rules], Outcome] = {}

    @cached_property
    def is_small(self) -> bool:
        return self.stock.work(self.stock.small.case.sizes) <= _SMALL_GRAPH

    @cached_property
    def alignment(self) -> Alignment:
        return Alignment(self.before, self.after, self.terms, Matcher(self.before, self.stock.small).match)

    def samples(self, seconds: float = math.inf, fewest: int = 0) -> Iterator[Sample]:
        """Whole-graph inputs that the original accepts, for about so many seconds of work."""
        stock = self.stock
        assert stock.main
        yield from map(self.cache.sample, stock.own_cases)
        yield from dict.fromkeys((stock.small, stock.main))
        plan = self._plan()
        if self.rules.special_values and stock.feeder.has_floats and not self.is_small:
            plan = chain([(SPECIAL[0], stock.small.case.sizes)], plan)
        for number, (probe, sizes) in enumerate(plan, 1):
            seconds -= stock.work(sizes)
            if seconds < 0 and number >= fewest:
                return
            self._check_time()
            cases = stock.feeder.cases(probe, sizes)
            if self.is_small:  # the judge finds out whether the original accepts it
                sample = next(filter(self.on_whole, map(self.cache.sample, cases)), None)
            else:
                sample = stock.accepted(cases)
            if sample:
                yield sample

    def _plan(self) -> Iterator[tuple[Probe, Sizes]]:
        """Other values and other sizes by turns, so that even a short list has both."""
        feeder, base = self.stock.feeder, self.stock.small.case.sizes
        probes = list(feeder.distinct(aimed_probes(feeder.slots(base) or ())))
        changed = [step for each in self.alignment.regions for step in each.pair.changed_steps]
        others = list(self.stock.other_sizes(changed))
        filled = [(ORDINARY, sizes) for sizes in others if 0 not in sizes.values()]
        yield from filter(None, chain.from_iterable(zip_longest([(probe, base) for probe in probes], filled)))
        if feeder.has_floats:
            yield from ((probe, base) for probe in SPECIAL[: None if self.rules.special_values else 2])
        yield from ((probe, sizes) for sizes in others[:3] for probe in probes[:4])
        yield from ((ORDINARY, sizes) for sizes in others if 0 in sizes.values())

    def rules_for(self, pair: Pair) -> Rules:
        """The rules for every trial of a region but its first."""
        if pair not in self._is_dear:
            self._is_dear[pair] = Work(pair.steps, self.before.values)(self.stock.small.case.sizes) > _SMALL_GRAPH
        return replace(self.rules, screened=self._is_dear[pair])

    def judge(self, pair: Pair, case: Case, rules: Rules | None = None) -> Outcome:
        self._check_time()
        outcome = judge(pair, case.feeds, rules or self.rules, case.special, case.own)
        self.count += 1
        return outcome

    def on(self, pair: Pair, sample: Sample, rules: Rules | None = None) -> Outcome | None:
        """The pair on the values that these graph inputs lead to; None where the original rejects them."""
        key, case = (pair, sample.number, rules or self.rules), sample.case
        if key not in self.outcomes:
            try:
                outcome = self.judge(pair, replace(case, feeds=sample.values(pair.leaves)), rules)
            except (RejectedError, LimitError):
                return None
            self.outcomes[key], self.tried[sample.number] = outcome, sample
            self.special_values_differ |= outcome.special_values_differ
            is_main = sample in (self.stock.small, self.stock.main)
            if is_main or 0 not in case.sizes.values():
                self.compared[pair] |= outcome.compared
            self.flipped |= case.generic and outcome.flipped
            if case.generic and outcome.accuracy_loss:
                self.losses[pair].append(outcome.accuracy_loss)
            if is_main and not outcome.finding:
                self.error = max(self.error, outcome.error)
        return self.outcomes[key]

    def on_whole(self, sample: Sample, rules: Rules | None = None, trusting: bool = False) -> Outcome | None:
        """With `trusting`, a region has shown a cause, so a gross difference counts though noise could explain it."""
        outcome = self.on(self.whole, sample, rules)
        for finding in outcome.findings + (outcome.unexplained if trusting else []) if outcome else ():
            self.record(sample.case, finding)
        if outcome and outcome.ruin and sample in (self.stock.small, self.stock.main):
            self.record(sample.case, outcome.ruin)
        return outcome

    def record(self, case: Case, finding: Finding) -> None:
        if self.best is None or finding.clarity > self.best.finding.clarity:
            self.best = Evidence(case, finding)
        if finding.clarity >= PLAIN:
            raise ShownError

    def _check_time(self) -> None:
        if time.monotonic() > self.deadline:
            raise OutOfTimeError
