"""One check from start to end: whole graphs, then their changed regions, then whatever is still in doubt."""

from __future__ import annotations

import math
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, zip_longest

import numpy as np

from npulab.equiv.alone import Probing, probe_alone
from npulab.equiv.cache import Sample, ValueCache
from npulab.equiv.feeding import Case
from npulab.equiv.judge import CLEAR, PLAIN, VISIBLE, Finding, Outcome, Rules, judge
from npulab.equiv.locate import locate
from npulab.equiv.matching import Matcher
from npulab.equiv.narrow import narrowest
from npulab.equiv.pair import Pair, RejectedError
from npulab.equiv.probes import ORDINARY, SPECIAL, Domain, Probe, aimed_probes
from npulab.equiv.reach import reach, spanning, union
from npulab.equiv.regions import Alignment, Region
from npulab.equiv.settings import Settings
from npulab.equiv.sizes import RUNS_A_TRIAL, Sizes, Work, spell_sizes
from npulab.equiv.steer import towards
from npulab.equiv.stock import Stock
from npulab.equiv.terms import Side, Term, Terms, cone
from npulab.equiv.verdict import LARGE_ACCURACY_LOSS, Difference, Location, Verdict
from npulab.ir import InputError, LimitError, bind_symbols

# Shares of work, in the seconds that `Work` reckons.
_SMALL_GRAPH = 0.0045  # up to here a run is so cheap that every probe is tried on the whole graphs
_FOR_SAMPLES = 0.8
_FOR_REGIONS = 0.4
_FOR_A_DOUBT = 4.0
_FEWEST_SAMPLES = 5
_WIDENINGS = 8


class OutOfTimeError(Exception):
    pass


class _ShownError(Exception):
    """A plain counterexample ends the search."""


@dataclass(frozen=True)
class Evidence:
    case: Case
    finding: Finding


@dataclass(frozen=True, eq=False)
class Doubt:
    """A region that differs on these values of its leaves. `sample` holds graph inputs that lead there, if known."""

    region: Region
    case: Case
    finding: Finding
    sample: Sample | None = None


class Comparison:
    def __init__(
        self,
        before: Side,
        after: Side,
        terms: Terms,
        cache: ValueCache,
        settings: Settings,
        rules: Rules,
        deadline: float,
    ) -> None:
        self.before, self.after, self.terms, self.cache = before, after, terms, cache
        self.settings, self.rules, self.deadline = settings, rules, deadline
        self.whole = Pair(before.outputs, after.outputs)
        self.stock = Stock(before, self.whole, settings, cache)
        self.best: Evidence | None = None
        self.tried: list[Sample] = []
        self.trials = 0
        self.error = 0.0
        self.compared: set[int] = set()
        self.losses: dict[Pair, list[float]] = defaultdict(list)
        self.special_values_differ = False
        self._judged: dict[tuple[Pair, int], Outcome] = {}
        self._probed: dict[object, Probing] = {}

    def decide(self, end_to_end: bool) -> Verdict:
        doubts: list[Doubt] = []
        with suppress(_ShownError):
            self._compare_accepted_shapes()
            if self.whole.before == self.whole.after:
                return Verdict("equivalent", "both have the very same structure, once constants are evaluated")
            if self.stock.main is None:
                return Verdict("inconclusive", f"the first graph rejects every input tried: {self.stock.refusal}")
            if self.is_small:
                for sample in self._samples():
                    self._judge_whole(sample)
            if not self._is_shown:
                doubts = self._settle_regions()
            if end_to_end and not self.is_small:
                self._judge_whole(self.stock.main, replace(self.rules, amplified_only=True))
        if self.best and self._is_shown:
            return self._different(self.best)
        return self._without_counterexample(doubts)

    def compare_ends(self) -> Verdict:
        """The one unmerged comparison that ends a pipeline, whose passes have each been checked."""
        if self.whole.before != self.whole.after and self.stock.main:
            with suppress(_ShownError):
                self._judge_whole(self.stock.main, replace(self.rules, amplified_only=True))
        if self.best and self.best.finding.clarity >= CLEAR:
            return self._different(self.best)
        return Verdict("equivalent", "the last graph agrees with the first, run side by side", error=self.error)

    def hand_on_values(self) -> None:
        """Let the next check find the second graph's values under those of the first that they matched."""
        if self.whole.before != self.whole.after:
            for own, old in self.alignment.partners.items():
                if own is not old and own not in self.alignment.uncut and own not in self.before.values:
                    own.stand_in = old.stand_in or old

    @cached_property
    def is_small(self) -> bool:
        return self.stock.work(self.stock.small.case.sizes) <= _SMALL_GRAPH

    @cached_property
    def alignment(self) -> Alignment:
        return Alignment(self.before, self.after, self.terms, Matcher(self.before, self.stock.small).match)

    @property
    def _is_shown(self) -> bool:
        return self.best is not None and self.best.finding.clarity >= VISIBLE

    def _compare_accepted_shapes(self) -> None:
        """A second graph whose inputs are fixed, or tied to each other, refuses shapes that the first takes."""
        old, new = ({value.name: value.shape for value in side.graph.inputs} for side in (self.before, self.after))
        if all(old[name] == shape for name, shape in new.items()) or self.stock.main is None:
            return
        for sizes in (self.stock.main.case.sizes, self.stock.small.case.sizes, *self.stock.other_sizes(())):
            slots = self.stock.feeder.slots(sizes) or ()
            try:
                bind_symbols(self.after.graph, {name: slot.shape for name, slot in zip(old, slots) if name in new})
            except InputError as error:
                if sample := self.stock.accepted(self.stock.feeder.cases(ORDINARY, sizes)):
                    refusal = Difference("signature", f"only the second graph refuses these shapes: {error}")
                    self._record(sample.case, Finding(-1, refusal, math.inf))

    def _plan(self) -> Iterator[tuple[Probe, Sizes]]:
        """Other values and other sizes by turns, so that even a short list has both."""
        feeder, sizes = self.stock.feeder, self.stock.small.case.sizes
        probes = list(feeder.distinct(aimed_probes(feeder.slots(sizes) or ())))
        pairs = [region.pair for region in self.alignment.regions]
        others = list(self.stock.other_sizes([step for pair in pairs for step in pair.old_steps + pair.new_steps]))
        later = [(ORDINARY, each) for each in others if 0 in each.values()]
        turns = zip_longest(
            ((probe, sizes) for probe in probes), ((ORDINARY, s) for s in others if 0 not in s.values())
        )
        yield from (each for turn in turns for each in turn if each)
        if feeder.has_floats:
            yield from ((probe, sizes) for probe in SPECIAL[: None if self.rules.special_values else 2])
        yield from later
        yield from ((probe, each) for each in others[:3] for probe in probes[:4])

    def _samples(self, seconds: float = math.inf, fewest: int = 0) -> Iterator[Sample]:
        """Whole-graph inputs that the original accepts, for about so many seconds of work."""
        stock = self.stock
        assert stock.main
        yield from map(self.cache.sample, stock.own_cases)
        yield from dict.fromkeys((stock.small, stock.main))
        plan = self._plan()
        if self.rules.special_values and stock.feeder.has_floats and not self.is_small:
            plan = chain([(SPECIAL[0], stock.small.case.sizes)], plan)
        for number, (probe, sizes) in enumerate(plan):
            seconds -= stock.work(sizes)
            if seconds < 0 and number + 1 >= fewest:
                return
            self._check_time()
            if self.is_small:  # the judge will find out whether the original accepts it
                cases = stock.feeder.cases(probe, sizes)
                sample = next((each for each in map(self.cache.sample, cases) if self._judge_whole(each)), None)
            else:
                sample = stock.accepted(stock.feeder.cases(probe, sizes))
            if sample:
                yield sample

    def _judge(self, pair: Pair, case: Case, rules: Rules | None = None) -> Outcome:
        self._check_time()
        outcome = judge(pair, case.feeds, rules or self.rules)
        self.trials += 1
        return outcome

    def _judge_on(self, pair: Pair, sample: Sample, rules: Rules | None = None) -> Outcome | None:
        """The pair on the values that these graph inputs lead to; None where the original rejects them."""
        key = pair, sample.number
        if key not in self._judged or rules:
            case = sample.case
            try:
                outcome = self._judge(pair, replace(case, feeds=sample.values(pair.leaves)), rules)
            except (RejectedError, LimitError):
                return None
            self.special_values_differ |= outcome.special_values_differ
            if case.generic and outcome.accuracy_loss:
                self.losses[pair].append(outcome.accuracy_loss)
            if sample in (self.stock.small, self.stock.main) and not outcome.finding:
                self.error = max(self.error, outcome.error)
            if all(sample.number != each.number for each in self.tried):
                self.tried.append(sample)
            if rules:
                return outcome
            self._judged[key] = outcome
        return self._judged[key]

    def _judge_whole(self, sample: Sample, rules: Rules | None = None, trusting: bool = False) -> Outcome | None:
        """With `trusting`, a region has shown a cause, so a gross difference counts though noise could explain it."""
        outcome = self._judge_on(self.whole, sample, rules)
        if outcome:
            self.compared |= outcome.compared
            for finding in outcome.findings + (outcome.unexplained if trusting else []):
                self._record(sample.case, finding)
        return outcome

    def _record(self, case: Case, finding: Finding) -> None:
        if self.best is None or finding.clarity > self.best.finding.clarity:
            self.best = Evidence(case, finding)
        if finding.clarity >= PLAIN:
            raise _ShownError

    def _settle_regions(self) -> list[Doubt]:
        """Look at every region. One that differs grows, since the next ops may undo that; the rest is chased."""
        first_doubts = doubts = self._doubts()
        for doubt in doubts[:2]:
            self._chase(doubt, thoroughly=False)
        for _ in range(_WIDENINGS):
            if not (inner := [doubt.region for doubt in doubts if not doubt.region.is_output]):
                break
            self.alignment.widen(inner)
            doubts = self._doubts()
        if not doubts:
            return []
        for doubt in dict.fromkeys([*first_doubts[:2], *doubts[:2]]):
            self._chase(doubt, thoroughly=True)
        return first_doubts

    def _doubts(self) -> list[Doubt]:
        regions, doubts = self.alignment.regions, {}
        if not self.is_small:
            work = Work([step for region in regions for step in region.pair.steps], self.before.values)
            sizes = self.stock.small.case.sizes
            seconds = _FOR_SAMPLES / (1 + RUNS_A_TRIAL * work(sizes) / self.stock.work(sizes))
            for sample in self._samples(seconds, _FEWEST_SAMPLES):
                for region in regions:
                    outcome = None if region in doubts else self._judge_on(region.pair, sample)
                    if outcome and outcome.finding:
                        doubts[region] = Doubt(region, sample.case, outcome.finding, sample)
                        if len(doubts) == 1:
                            self._judge_whole(sample)
        inputs = set(self.before.inputs)
        # Where a small graph's region starts at its inputs, every probe has been tried on it already.
        apart = [
            each for each in regions if each.stands_alone and not (self.is_small and inputs >= {*each.pair.leaves})
        ]
        forms = {region: region.form(self.before) for region in apart if region not in doubts}
        for region, form in forms.items():
            probing = self._probe(region, form, _FOR_REGIONS / len(set(forms.values())))
            self.special_values_differ |= probing.special_values_differ
            self.losses[region.pair] += probing.losses
            if probing.findings:
                doubts[region] = Doubt(region, *probing.findings[0])
        return [doubts[region] for region in regions if region in doubts]

    def _probe(self, region: Region, form: object, seconds: float) -> Probing:
        def probing(domains: dict[Term, Domain]) -> Probing:
            key = form, tuple(domains.values())
            if key not in self._probed:
                self._probed[key] = probe_alone(
                    region,
                    self.before,
                    self.stock.small,
                    self._judge,
                    seed=self.settings.seed,
                    seconds=seconds,
                    special_values=self.rules.special_values,
                    domains=domains,
                )
            return self._probed[key]

        free = probing({})
        if not free.findings and max(free.losses, default=1) < LARGE_ACCURACY_LOSS:
            return free
        bounded = probing(self._reach(region.pair.leaves))
        return replace(bounded, findings=[each for each in bounded.findings if self._may_occur(each[0].sizes)])

    def _reach(self, leaves: list[Term]) -> dict[Term, Domain]:
        domains = reach(leaves, self.stock.domains)
        if self.is_small:  # every probe has run, so what the leaves took then is the better guide
            for term in leaves:
                seen = [sample[term] for sample in self.tried if not sample.case.special]
                domains[term] &= union([spanning(array) for array in seen if np.isfinite(array).any()] or [Domain()])
        return domains

    def _may_occur(self, sizes: Sizes) -> bool:
        """False where the whole first graph is seen to reject these sizes, or both graphs to agree at them."""
        if sizes == self.stock.small.case.sizes:
            return True
        if self.stock.work(sizes) > _FOR_A_DOUBT:
            return self.stock.infers_at(sizes)
        sample = self.stock.accepted(self.stock.feeder.cases(ORDINARY, sizes))
        return sample is not None and bool((outcome := self._judge_whole(sample)) and outcome.unexplained)

    def _chase(self, doubt: Doubt, thoroughly: bool) -> None:
        """Look for graph inputs that show a region's difference at the outputs."""
        for sample in self._leads(doubt, thoroughly):
            outcome = self._judge_on(doubt.region.pair, sample)
            if outcome and outcome.finding:
                self._judge_whole(sample, trusting=thoroughly)

    def _leads(self, doubt: Doubt, thoroughly: bool) -> Iterator[Sample]:
        small, leaves = self.stock.small, doubt.region.pair.leaves
        if doubt.sample:
            yield doubt.sample
        elif doubt.case.sizes == small.case.sizes and (direct := small.case.feeds.keys() & leaves):
            feeds = {**small.case.feeds, **{term: doubt.case.feeds[term] for term in direct}}
            yield self.cache.sample(replace(doubt.case, feeds=feeds))
        if not thoroughly:
            return
        yield from self._samples(_FOR_A_DOUBT / RUNS_A_TRIAL, 2 * _FEWEST_SAMPLES)
        index = doubt.finding.difference.index
        for leaf in leaves if index is not None and not doubt.sample else ():
            steering = Work(cone([leaf], lambda term: False)[0], self.before.values)(small.case.sizes)
            array = doubt.case.feeds[leaf]
            if leaf.is_real and steering < _FOR_A_DOUBT / 100 and array.ndim == len(index or ()):
                target = float(array[tuple(i % size for i, size in zip(index or (), array.shape))])
                yield from towards(leaf, target, list(self.tried), self.cache.sample)

    def _check_time(self) -> None:
        if time.monotonic() > self.deadline:
            raise OutOfTimeError

    def _different(self, evidence: Evidence) -> Verdict:
        self.deadline = math.inf  # what is left is to say where
        case, (output, difference) = evidence.case, (evidence.finding.output, evidence.finding.difference)
        location = None
        if output >= 0:
            location = self._location(self.cache.sample(case))
            difference = difference if difference.kind == "error" else replace(difference, name=self._output(output))
        feeds = self.before.named(case.feeds)
        return Verdict("different", str(difference), feeds, location, difference, str(case))

    def core(self, sample: Sample) -> tuple[Pair, Location] | None:
        """Cut the graphs on the counterexample itself, and narrow the first region that differs there."""
        alignment = Alignment(self.before, self.after, self.terms, Matcher(self.before, sample).match)

        def differs(pair: Pair, trusting: bool = False) -> Finding | None:
            outcome = self._judge_on(pair, sample)
            return outcome and (outcome.finding or next(iter(outcome.unexplained if trusting else ()), None))

        for trusting in (False, True):
            for region in alignment.regions:
                if finding := differs(region.pair, trusting):
                    pair, finding = narrowest(alignment, region.pair, differs) or (region.pair, finding)
                    return pair, locate(alignment, region, pair, finding)
        return None

    def _location(self, sample: Sample) -> Location | None:
        return core[1] if (core := self.core(sample)) else None

    def _without_counterexample(self, doubts: list[Doubt]) -> Verdict:
        if doubts:
            doubt = doubts[0]
            location = locate(self.alignment, doubt.region, doubt.region.pair, doubt.finding)
            how = "but the outputs do not show it" if doubt.sample else "but no graph input was found that leads there"
            reason = f"a changed region differs on {doubt.case}, {how}"
            return Verdict("inconclusive", reason, location=location, difference=location.difference)
        if self.best:
            case, finding = self.best.case, self.best.finding
            difference = replace(finding.difference, name=self._output(finding.output))
            reason = f"float64 shows a difference too small for the declared dtypes to show clearly: {difference}"
            return Verdict("inconclusive", reason, None, self._location(self.cache.sample(case)), difference, str(case))
        if self.is_small:
            blind = [self._output(place) for place in range(len(self.whole.before)) if place not in self.compared]
        else:
            seen = {pair for (pair, _), outcome in self._judged.items() if outcome.compared}
            blind = [self.after.values[each.end].name for each in self.alignment.regions if each.pair not in seen]
        if blind:
            return Verdict("inconclusive", f"{blind[0]} was NaN, or lost in noise, on every input tried")
        return self._equivalent()

    def _equivalent(self) -> Verdict:
        sizes = {spell_sizes(sample.case.sizes) for sample in self.tried}
        reason = f"no difference on {len(self.tried)} inputs" + (f" at {len(sizes)} sizes" if len(sizes) > 1 else "")
        if alone := self.trials - len(self._judged):
            regions = len(self.alignment.regions)
            reason += (
                f", and {alone} more on the {regions} changed regions"
                if regions > 1
                else f", and {alone} more on the changed region"
            )
        # Rounding is lucky now and then, so one probe alone does not count.
        loss = max((sorted(each)[-2] for each in self.losses.values() if len(each) > 1), default=1.0)
        notes = ("NaN, infinity or the sign of zero differ; special_values=True counts that",)
        return Verdict(
            "equivalent",
            f"{reason} (a test, not a proof)",
            error=self.error,
            accuracy_loss=loss,
            notes=notes if self.special_values_differ else (),
        )

    def _output(self, place: int) -> str:
        return self.before.graph.outputs[place].name
