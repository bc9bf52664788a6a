"""Examines the changed regions, and follows each that differs until graph inputs show it or it proves harmless."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from npulab.equiv.alone import Probing, probe_alone
from npulab.equiv.cache import Sample
from npulab.equiv.feeding import Case, Feeder
from npulab.equiv.judge import Finding, judge
from npulab.equiv.pair import Pair, RejectedError
from npulab.equiv.probes import ORDINARY, Domain, aimed_probes
from npulab.equiv.reach import reach, spanning, union
from npulab.equiv.regions import Region, ancestors
from npulab.equiv.sizes import RUNS_A_TRIAL, Sizes, Work
from npulab.equiv.steer import towards
from npulab.equiv.terms import Term, cone
from npulab.equiv.trials import Trials
from npulab.equiv.verdict import LARGE_ACCURACY_LOSS
from npulab.ir import Array
from npulab.ir.core import dtypes
from npulab.support.errors import LimitError

# Shares of work, in the seconds that `Work` reckons.
_FOR_SAMPLES = 0.6
_FOR_REGIONS = 0.3
_FOR_A_DOUBT = 4.0
_FEWEST_SAMPLES = 5
_WIDENINGS = 8
_DEEPENINGS = 4


@dataclass(frozen=True, eq=False)
class Doubt:
    """A region that differs on these values of its leaves. `sample` holds graph inputs that lead there, if known."""

    region: Region
    case: Case
    finding: Finding
    sample: Sample | None = None


class Inquiry:
    def __init__(self, trials: Trials) -> None:
        self.trials, self.stock = trials, trials.stock
        self._probed: dict[object, Probing] = {}

    def settle(self) -> Doubt | None:
        """The first doubt that stands. A region that differs grows first, since the next ops may undo that."""
        first_doubts = doubts = self._doubts()
        for doubt in doubts[:2]:
            self._chase(doubt, thoroughly=False)
        for _ in range(_WIDENINGS):
            if not (inner := [doubt.region for doubt in doubts if not doubt.region.is_output]):
                break
            self.trials.alignment.widen(inner)
            doubts = self._doubts(doubts)
        lasting = {step for doubt in doubts for step in doubt.region.pair.steps}
        causes = [doubt for doubt in first_doubts if not lasting.isdisjoint(doubt.region.pair.steps)]
        for doubt in dict.fromkeys([*causes[:2], *doubts[:2]]):
            self._chase(doubt, thoroughly=True)
        return next(iter(causes or doubts), None)

    def _doubts(self, earlier: Sequence[Doubt] = ()) -> list[Doubt]:
        trials = self.trials
        regions, inputs = trials.alignment.regions, set(trials.before.inputs)
        doubts = {} if trials.is_small else self._on_real_values(regions)
        doubts = self._still_shown(regions, earlier) | doubts
        # Where a small graph's region starts at its inputs, every probe has been tried on it already.
        is_plain = trials.is_small and not trials.whole.can_flip
        covered = {region for region in regions if is_plain and inputs.issuperset(region.pair.leaves)}
        apart = [region for region in regions if region.stands_alone and region not in covered and region not in doubts]
        forms = {region.form(trials.before) for region in apart}
        for region in apart:
            if doubt := self._on_its_own(region, _FOR_REGIONS / len(forms)):
                doubts[region] = doubt
        return [doubts[region] for region in regions if region in doubts]

    def _still_shown(self, regions: list[Region], earlier: Sequence[Doubt]) -> dict[Region, Doubt]:
        """Try what showed a difference on the regions that grew from it, since new probes may miss it by luck."""
        doubts = {}
        for region, doubt in itertools.product(regions, earlier):
            known = {} if doubt.sample else doubt.case.feeds
            if region in doubts or known.keys().isdisjoint(region.pair.leaves):
                continue
            with suppress(RejectedError, LimitError):
                others = self.stock.small.values(term for term in region.pair.leaves if term not in known)
                case = replace(doubt.case, feeds={**others, **known})
                if finding := self.trials.judge(region.pair, case).finding:
                    doubts[region] = Doubt(region, case, finding)
        return doubts

    def _on_real_values(self, regions: list[Region]) -> dict[Region, Doubt]:
        trials, sizes, doubts = self.trials, self.stock.small.case.sizes, dict[Region, Doubt]()
        work = Work([step for region in regions for step in region.pair.steps], trials.before.values)
        seconds = _FOR_SAMPLES / (1 + RUNS_A_TRIAL * work(sizes) / self.stock.work(sizes))
        for sample in trials.samples(seconds, _FEWEST_SAMPLES):
            for region in regions:
                rules = None if sample is self.stock.small else trials.rules_for(region.pair)
                outcome = None if region in doubts else trials.on(region.pair, sample, rules)
                if outcome and outcome.finding:
                    doubts[region] = Doubt(region, sample.case, outcome.finding, sample)
                    if len(doubts) == 1:
                        trials.on_whole(sample)
        return doubts

    def _on_its_own(self, region: Region, seconds: float) -> Doubt | None:
        """Probe freely first. Only where that shows something is it worth asking what the leaves can really be."""
        for _ in range(_DEEPENINGS):
            probing = self._probe(region, seconds, {})
            if not (probing.findings and self._rests_on_structure(region)):
                break
            region = region.deepened()
        else:
            return None
        if probing.findings or max(probing.losses, default=1) >= LARGE_ACCURACY_LOSS:
            probing = self._probe(region, seconds, self._reach(region.pair.leaves))
        self.trials.special_values_differ |= probing.special_values_differ
        self.trials.losses[region.pair] += probing.losses
        return next((Doubt(region, case, each) for case, each in probing.findings if self._may_occur(case.sizes)), None)

    def _probe(self, region: Region, seconds: float, domains: dict[Term, Domain]) -> Probing:
        key = region.form(self.trials.before), tuple(domains.values())
        # A finding's arrays belong to the leaves of the region that it was made for, so it cannot serve another.
        if key not in self._probed or (domains and self._probed[key].findings):
            self._probed[key] = probe_alone(region, self.trials, seconds, domains)
        return self._probed[key]

    def _rests_on_structure(self, region: Region) -> bool:
        """Whether it agrees on real values but not on others in the same range, as when rows must sum to 1."""
        if all(term.step is None for term in region.read_for_values):
            return False
        rng, votes = np.random.default_rng(self.trials.settings.seed), 0
        for sample in [each for each in self.trials.tried.values() if each.case.generic][:3]:
            with suppress(RejectedError, LimitError):
                real = sample.values(region.pair.leaves)
                mixed = {term: _stirred(real[term], rng) for term in region.pair.leaves}
                agrees = [judge(region.pair, feeds, self.trials.rules).finding is None for feeds in (real, mixed)]
                votes += agrees == [True, False]
        return votes >= 2

    def _reach(self, leaves: list[Term]) -> dict[Term, Domain]:
        domains = reach(leaves, self.stock.domains)
        if self.trials.is_small:  # every probe has run, so what the leaves took then is the better guide
            for term in leaves:
                seen = [sample[term] for sample in self.trials.tried.values() if not sample.case.special]
                domains[term] &= union([spanning(array) for array in seen if np.isfinite(array).any()] or [Domain()])
        else:
            for term in leaves:
                domains[term] &= self._tried_out(term)
        return domains

    def _tried_out(self, leaf: Term) -> Domain:
        """What the cheap ops right before a leaf give on all probes. Intervals miss that x * sigmoid(x) > -0.3."""
        trials, near = self.trials, ancestors(leaf, through_products=False)
        starts = {
            term for term in near if not (term.step and near.issuperset(t for t in term.step.reads if t.data is None))
        }
        pair, sample = Pair([leaf], [leaf], starts), self.stock.small
        if not pair.steps or Work(pair.steps, trials.before.values)(sample.case.sizes) > _FOR_A_DOUBT / 400:
            return Domain()
        shapes = {term: array.shape for term, array in sample.values(pair.leaves).items()}
        domains = reach(pair.leaves, self.stock.domains)
        feeder = Feeder(pair, pair.leaves, trials.before.values, trials.settings.seed, domains, shapes)
        seen = [sample[leaf]]
        for probe in aimed_probes(feeder.slots(sample.case.sizes) or ()):
            for case in itertools.islice(feeder.cases(probe, sample.case.sizes), 1):
                with suppress(RejectedError, LimitError):
                    seen += pair.run(case.feeds)[0]
        found = union([spanning(array) for array in seen if np.isfinite(array).any()] or [Domain()])
        return Domain(found.low, found.high)

    def _may_occur(self, sizes: Sizes) -> bool:
        """False where the whole first graph is seen to reject these sizes, or both graphs to agree at them."""
        if sizes == self.stock.small.case.sizes:
            return True
        if self.stock.work(sizes) > _FOR_A_DOUBT:
            return self.stock.infers_at(sizes)
        sample = self.stock.accepted(self.stock.feeder.cases(ORDINARY, sizes))
        outcome = sample and self.trials.on_whole(sample)
        return bool(outcome and (outcome.findings or outcome.unexplained))

    def _chase(self, doubt: Doubt, thoroughly: bool) -> None:
        """Look for graph inputs that show a region's difference at the outputs."""
        for sample in self._leads(doubt, thoroughly):
            outcome = self.trials.on(doubt.region.pair, sample)
            if outcome and outcome.finding:
                self.trials.on_whole(sample, trusting=thoroughly)

    def _leads(self, doubt: Doubt, thoroughly: bool) -> Iterator[Sample]:
        trials, small, leaves = self.trials, self.stock.small, doubt.region.pair.leaves
        if doubt.sample:
            yield doubt.sample
        elif doubt.case.sizes == small.case.sizes and (direct := small.case.feeds.keys() & leaves):
            feeds = {**small.case.feeds, **{term: doubt.case.feeds[term] for term in direct}}
            yield trials.cache.sample(replace(doubt.case, feeds=feeds))
        if not thoroughly:
            return
        yield from trials.samples(_FOR_A_DOUBT / RUNS_A_TRIAL, 2 * _FEWEST_SAMPLES)
        index = doubt.finding.difference.index
        if index is None or doubt.sample:
            return
        for leaf in leaves:
            steering = Work(cone([leaf], lambda term: False)[0], trials.before.values)(small.case.sizes)
            array = doubt.case.feeds[leaf]
            if leaf.is_real and steering < _FOR_A_DOUBT / 100 and array.size and array.ndim == len(index):
                target = float(array[tuple(place % size for place, size in zip(index, array.shape))])
                yield from towards(leaf, target, list(trials.tried.values()), trials.cache.sample)


def _stirred(array: Array, rng: np.random.Generator) -> Array:
    shuffled = rng.permutation(array.ravel()).reshape(array.shape)
    if array.dtype not in dtypes.REALS or not np.isfinite(array).all():
        return shuffled
    share = rng.random(array.shape)
    return np.asarray(share * array + (1 - share) * shuffled).astype(array.dtype)
